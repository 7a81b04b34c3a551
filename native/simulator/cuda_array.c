/* Arrays. Rows and heights are padded, so an array takes more than its elements. */
#include "cuda_driver.h"

#define ROW_STEP 512
#define HEIGHT_STEP 8
#define ALIGNMENT ((uint64_t)64 << 10)
#define LARGEST_EXTENT (1 << 17)

struct array {
    uint64_t taken; /* first, for free_allocation */
    uint64_t size;
    bool deferred;
};

static uint64_t channel_bytes(CUarray_format format) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2;
    default:
        return 4;
    }
}

static uint64_t extent_at(size_t extent, unsigned level) {
    return extent >> level ? extent >> level : 1;
}

static CUresult create(void *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    ENTER_CONTEXT(context);
    REQUIRE(handle && shape && shape->Width && shape->NumChannels && shape->NumChannels <= 4);
    REQUIRE((shape->Width | shape->Height | shape->Depth) < 2 * LARGEST_EXTENT);
    TRY(unsafe_during_capture());
    bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t size = 0, element = channel_bytes(shape->Format) * shape->NumChannels;
    for (unsigned level = 0; level < levels && level < 18; level++)
        size += round_up(extent_at(shape->Width, level) * element, ROW_STEP) *
                round_up(extent_at(shape->Height, level), shape->Height ? HEIGHT_STEP : 1) *
                extent_at(shape->Depth, layered ? 0 : level);
    size = round_up(size, ALIGNMENT);
    uint64_t taken = size > PAGE / 2 ? round_up(size, PAGE) : size;
    if (shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
        taken = 0;
    TRY(device_take(context->device, taken));
    struct array *array = zeroed(sizeof *array);
    *array = (struct array){taken, size, shape->Flags & CUDA_ARRAY3D_DEFERRED_MAPPING};
    track((struct allocation){(CUdeviceptr)array, 1, ARRAY, context->device, array, {0}}, context);
    *(void **)handle = array;
    return CUDA_SUCCESS;
}

static CUresult destroy(void *handle) {
    ENTER();
    return free_allocation((CUdeviceptr)handle, NULL) ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

static CUresult requirements(CUDA_ARRAY_MEMORY_REQUIREMENTS *needs, const struct array *array) {
    REQUIRE(needs && array && array->deferred);
    *needs = (CUDA_ARRAY_MEMORY_REQUIREMENTS){.size = array->size, .alignment = ALIGNMENT};
    return CUDA_SUCCESS;
}

#define CREATE_AS_3D(name, type, depth, flags)                                                     \
    API(name, CUarray *array, const type *shape) {                                                 \
        REQUIRE(shape);                                                                            \
        CUDA_ARRAY3D_DESCRIPTOR full = {shape->Width,  shape->Height,      depth,                  \
                                        shape->Format, shape->NumChannels, flags};                 \
        return create(array, &full, 1);                                                            \
    }

CREATE_AS_3D(cuArrayCreate, CUDA_ARRAY_DESCRIPTOR_v1, 0, 0)
CREATE_AS_3D(cuArrayCreate_v2, CUDA_ARRAY_DESCRIPTOR, 0, 0)
CREATE_AS_3D(cuArray3DCreate, CUDA_ARRAY3D_DESCRIPTOR_v1, shape->Depth, shape->Flags)
CREATE_AS_3D(cuArray3DCreate_v2, CUDA_ARRAY3D_DESCRIPTOR, shape->Depth, shape->Flags)

API(cuMipmappedArrayCreate, CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
    unsigned levels) {
    return create(array, shape, levels ? levels : 1);
}

API(cuArrayDestroy, CUarray array) {
    return destroy(array);
}
API(cuMipmappedArrayDestroy, CUmipmappedArray array) {
    return destroy(array);
}

API(cuArrayGetMemoryRequirements, CUDA_ARRAY_MEMORY_REQUIREMENTS *needs, CUarray array,
    CUdevice ordinal) {
    (void)ordinal;
    return requirements(needs, (struct array *)array);
}

API(cuMipmappedArrayGetMemoryRequirements, CUDA_ARRAY_MEMORY_REQUIREMENTS *needs,
    CUmipmappedArray array, CUdevice ordinal) {
    (void)ordinal;
    return requirements(needs, (struct array *)array);
}
