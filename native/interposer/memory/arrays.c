/* Arrays and mipmapped arrays. The driver tells the size only of an array that has no memory yet,
 * so we ask about a twin of that kind first. */
#include "memory.h"

#define WITHOUT_MEMORY (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)
#define MAX_LEVELS 32

static struct table arrays; /* by handle, under usage_lock */

static void after_fork(void) {
    arrays = (struct table){0};
}

LISTENER(.after_fork = after_fork);

/* `levels` is 0 for a plain array. Returns 0 before CUDA 11.6, or on a card without the feature. */
static int64_t size_by_driver(CUDA_ARRAY3D_DESCRIPTOR shape, unsigned levels, CUdevice device) {
    CUDA_ARRAY_MEMORY_REQUIREMENTS needs = {0};
    CUarray array;
    CUmipmappedArray mipmap;
    shape.Flags |= CUDA_ARRAY3D_DEFERRED_MAPPING;
    if (!HAS(CUDA, cuArrayGetMemoryRequirements))
        return 0;
    if (!levels && !DRIVER(cuArray3DCreate_v2, &array, &shape)) {
        DRIVER(cuArrayGetMemoryRequirements, &needs, array, device);
        DRIVER(cuArrayDestroy, array);
    } else if (levels && !DRIVER(cuMipmappedArrayCreate, &mipmap, &shape, levels)) {
        DRIVER(cuMipmappedArrayGetMemoryRequirements, &needs, mipmap, device);
        DRIVER(cuMipmappedArrayDestroy, mipmap);
    }
    return as_bytes(needs.size);
}

/* The elements without padding, which NVML's reading adds later. Rare formats count as widest. */
static int64_t size_of_elements(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    CUarray_format format = shape->Format;
    int64_t channel = 4, size = 0;
    if (format == CU_AD_FORMAT_UNSIGNED_INT8 || format == CU_AD_FORMAT_SIGNED_INT8)
        channel = 1;
    if (format == CU_AD_FORMAT_UNSIGNED_INT16 || format == CU_AD_FORMAT_SIGNED_INT16 ||
        format == CU_AD_FORMAT_HALF)
        channel = 2;
    bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    for (unsigned level = 0; level < clamp(levels, 1, MAX_LEVELS); level++) {
        int64_t bytes = product(channel * shape->NumChannels, (shape->Width >> level) ?: 1);
        bytes = product(bytes, (shape->Height >> level) ?: 1);
        size = as_bytes(size + product(bytes, (shape->Depth >> (layered ? 0 : level)) ?: 1));
    }
    return size;
}

static CUresult begin_creation(struct entry *array, CUDA_ARRAY3D_DESCRIPTOR shape,
                               unsigned levels) {
    struct context *context;
    TRY(context_to_charge(NULL, &context));
    int64_t size = 0;
    if (!(shape.Flags & WITHOUT_MEMORY))
        size = size_by_driver(shape, levels, context->device) ?: size_of_elements(&shape, levels);
    *array =
        (struct entry){.bytes = size > PAGE / 2 ? round_up(size, PAGE) : size, .owner = context};
    return cap_reserve(context->card, array->bytes) ? CUDA_SUCCESS
                                                    : cap_refuse(context->card, size);
}

/* Ends a creation or a destruction: `exists` says whether there is an array now. */
static void finish(struct entry array, bool exists) {
    HOLD(&usage_lock);
    if (exists)
        table_put(&arrays, array);
    usage_commit(((struct context *)array.owner)->card, array.bytes, exists ? array.bytes : 0);
}

#define CREATE(name, parameters, depth, flags, mip_levels, ...)                                    \
    CUresult name parameters {                                                                     \
        if (!shape)                                                                                \
            return DRIVER(name, __VA_ARGS__);                                                      \
        struct entry array;                                                                        \
        CUDA_ARRAY3D_DESCRIPTOR full = {shape->Width,  shape->Height,      depth,                  \
                                        shape->Format, shape->NumChannels, flags};                 \
        TRY(begin_creation(&array, full, mip_levels));                                             \
        CUresult result = DRIVER(name, __VA_ARGS__);                                               \
        array.key = result ? 0 : (uintptr_t)*handle;                                               \
        finish(array, !result);                                                                    \
        return result;                                                                             \
    }
#define CREATE_PLAIN(name, type, depth, flags)                                                     \
    CREATE(name, (CUarray * handle, const type *shape), depth, flags, 0, handle, shape)

CREATE_PLAIN(cuArrayCreate, CUDA_ARRAY_DESCRIPTOR_v1, 0, 0)
CREATE_PLAIN(cuArrayCreate_v2, CUDA_ARRAY_DESCRIPTOR, 0, 0)
CREATE_PLAIN(cuArray3DCreate, CUDA_ARRAY3D_DESCRIPTOR_v1, shape->Depth, shape->Flags)
CREATE_PLAIN(cuArray3DCreate_v2, CUDA_ARRAY3D_DESCRIPTOR, shape->Depth, shape->Flags)
CREATE(cuMipmappedArrayCreate,
       (CUmipmappedArray * handle, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels),
       shape->Depth, shape->Flags, levels ?: 1, handle, shape, levels)

static struct entry begin_destruction(void *handle) {
    HOLD(&usage_lock);
    struct entry array = table_take(&arrays, (uintptr_t)handle);
    if (array.key)
        usage_begin_free(((struct context *)array.owner)->card, array.bytes);
    return array;
}

#define DESTROY(name, type)                                                                        \
    CUresult name(type handle) {                                                                   \
        struct entry array = begin_destruction(handle);                                            \
        CUresult result = DRIVER(name, handle);                                                    \
        if (array.key)                                                                             \
            finish(array, result != CUDA_SUCCESS);                                                 \
        return result;                                                                             \
    }

DESTROY(cuArrayDestroy, CUarray)
DESTROY(cuMipmappedArrayDestroy, CUmipmappedArray)

static void refund(const struct entry *array) {
    usage_commit(((struct context *)array->owner)->card, 0, -array->bytes);
}

void arrays_forget(struct context *context) {
    table_remove_owned(&arrays, context, refund);
}
