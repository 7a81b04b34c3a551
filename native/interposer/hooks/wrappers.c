/* The hooks that hooks.def makes from an action: its BEFORE_ part, the driver's call, and its
 * AFTER_ part. Actions see the call's parameters by name, and AFTER_ may change `result`. */
#include "memory/memory.h"
#include "slicing/slicer.h"

/* A smaller copy to or from the host is over too soon to be worth ending a batch for. */
#define LARGE_HOST_COPY (32 << 10)

static uint64_t configured_shape(const CUlaunchConfig *config) {
    if (!config)
        return 0;
    return shape_of(config->gridDimX, config->gridDimY, config->gridDimZ,
                    (uint64_t)config->blockDimX * config->blockDimY * config->blockDimZ);
}

/* Sizes within an eighth of each other count as one kernel. */
static uint64_t size_class(uint64_t size) {
    int shift = (int)most(60 - __builtin_clzll(size | 1), 0);
    return size >> shift << shift;
}

static bool is_on_card(CUmemorytype type, CUdeviceptr address) {
    unsigned found = type;
    if (type == CU_MEMORYTYPE_UNIFIED &&
        DRIVER(cuPointerGetAttribute, &found, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address))
        return false;
    return found != CU_MEMORYTYPE_HOST;
}

static bool within_card(CUdeviceptr to, CUdeviceptr from) {
    return is_on_card(CU_MEMORYTYPE_UNIFIED, to) && is_on_card(CU_MEMORYTYPE_UNIFIED, from);
}

static uint64_t batch_size(const size_t *sizes, size_t count) {
    uint64_t total = 0;
    for (size_t i = 0; sizes && i < count; i++)
        total += sizes[i];
    return total;
}

static bool operand_on_card(const CUmemcpy3DOperand *operand) {
    return operand->type != CU_MEMCPY_OPERAND_TYPE_POINTER ||
           is_on_card(CU_MEMORYTYPE_UNIFIED, operand->op.ptr.ptr);
}

static uint64_t boxes_size(const CUDA_MEMCPY3D_BATCH_OP *boxes, size_t count) {
    uint64_t total = 0;
    for (size_t i = 0; boxes && i < count; i++)
        total += boxes[i].extent.width * boxes[i].extent.height * boxes[i].extent.depth;
    return total;
}

static struct permit before_transfer(CUstream stream, bool on_card, uint64_t size) {
    if (on_card)
        return slicer_before_launch(stream, NULL, size_class(size));
    if (size >= LARGE_HOST_COPY)
        slicer_stream_waits(stream);
    return (struct permit){0};
}

#define STREAM plain_stream(stream, per_thread)
#define PERMITTED(call)                                                                            \
    struct permit permit = call;                                                                   \
    TRY(permit.refusal)

#define BEFORE_WORKS(in, what, shape)                                                              \
    PERMITTED(slicer_before_launch(plain_stream(in, per_thread), what, shape))
#define AFTER_WORKS(in, what, shape) slicer_after_launch(permit, result)

#define BEFORE_MOVES(on_card, size)                                                                \
    PERMITTED(before_transfer(STREAM, !PEEK(slicer_off) && (on_card), size))
#define AFTER_MOVES(on_card, size) slicer_after_launch(permit, result)

#define BEFORE_MOVES_BOX(depth)                                                                    \
    BEFORE_MOVES(copy &&is_on_card(copy->srcMemoryType, copy->srcDevice) &&                        \
                     is_on_card(copy->dstMemoryType, copy->dstDevice),                             \
                 copy ? copy->WidthInBytes * copy->Height * (depth) : 0)
#define AFTER_MOVES_BOX(depth) AFTER_MOVES(, )

/* A batch is taken to be of the same kind as its first copy. */
#define BEFORE_MOVES_BATCH                                                                         \
    BEFORE_MOVES(count && to && from && within_card(*to, *from), batch_size(sizes, count))
#define AFTER_MOVES_BATCH AFTER_MOVES(, )

#define BEFORE_MOVES_BOXES(count)                                                                  \
    BEFORE_MOVES((count) && boxes && operand_on_card(&boxes->src) && operand_on_card(&boxes->dst), \
                 boxes_size(boxes, count))
#define AFTER_MOVES_BOXES(count) AFTER_MOVES(, )

#define BEFORE_WITHOUT_STREAM(action)                                                              \
    CUstream stream = NULL;                                                                        \
    BEFORE_##action
#define AFTER_WITHOUT_STREAM(action) AFTER_##action

#define BEFORE_UPLOADS                                                                             \
    struct graph_request request;                                                                  \
    TRY(graphs_begin_backing(&request, graph, STREAM))
#define AFTER_UPLOADS result = graphs_end_backing(&request, result, STREAM)

/* The slicer goes first, so that the reserves are not locked while the launch is held back. */
#define BEFORE_LAUNCHES_GRAPH                                                                      \
    BEFORE_WORKS(stream, graph, 0);                                                                \
    struct graph_request request;                                                                  \
    CUresult refusal = graphs_begin_backing(&request, graph, STREAM);                              \
    if (refusal) {                                                                                 \
        slicer_after_launch(permit, refusal);                                                      \
        return refusal;                                                                            \
    }
#define AFTER_LAUNCHES_GRAPH                                                                       \
    request.launches = true;                                                                       \
    AFTER_UPLOADS;                                                                                 \
    AFTER_WORKS(, , )

#define BEFORE_ALLOCATES_FROM(pool)                                                                \
    struct pool_request request;                                                                   \
    TRY(pools_begin_allocation(&request, pool, size, STREAM))
#define AFTER_ALLOCATES_FROM(pool) result = pools_end_allocation(&request, result, address)

#define BEFORE_FREES struct entry allocation = linear_begin_free_in(STREAM, address)
#define AFTER_FREES result = linear_end_free(allocation, result)

#define BEFORE_LENDS(handle) vmm_lend(handle)
#define AFTER_LENDS(handle)

#define BEFORE_MAPS_ARRAYS                                                                         \
    for (unsigned i = 0; list && i < count; i++)                                                   \
        if (list[i].memOperationType == CU_MEM_OPERATION_TYPE_MAP)                                 \
    vmm_lend(list[i].memHandle.memHandle)
#define AFTER_MAPS_ARRAYS

#define BEFORE_LOADS struct load load = hidden_begin_load()
#define AFTER_LOADS hidden_end_load(load, result)

#define BEFORE_UNLOADS BEFORE_LOADS
#define AFTER_UNLOADS hidden_end_unload(load, result)

#define BEFORE_SWITCHES_TO(next)                                                                   \
    if (launcher.context != (next))                                                                \
    slicer_end_batch()
#define AFTER_SWITCHES_TO(next)

#define BEFORE_MAKES_EVENT
#define AFTER_MAKES_EVENT                                                                          \
    if (!result)                                                                                   \
    slicer_event_made(*event, flags)

#define BEFORE_DESTROYS_EVENT slicer_event_made(event, CU_EVENT_DISABLE_TIMING)
#define AFTER_DESTROYS_EVENT

#define BEFORE_RECORDS bool ends_section = slicer_event_comes(event, STREAM)
#define AFTER_RECORDS                                                                              \
    if (ends_section)                                                                              \
    slicer_section_ended()

#define BEFORE_WAITS struct lane *waiting = slicer_host_waits()
#define AFTER_WAITS slicer_host_waited(waiting)

/* A copy to memory that is not pinned returns only when it is done. */
#define BEFORE_DOWNLOADS                                                                           \
    BEFORE_WAITS;                                                                                  \
    BEFORE_HOLDS_STREAM
#define AFTER_DOWNLOADS AFTER_WAITS

#define BEFORE_HOLDS_STREAM slicer_stream_waits(STREAM)
#define AFTER_HOLDS_STREAM

/* Pools give back their excess at a synchronize. */
#define BEFORE_SYNCHRONIZES BEFORE_WAITS
#define AFTER_SYNCHRONIZES                                                                         \
    AFTER_WAITS;                                                                                   \
    pools_synchronized()

#define BEFORE_DESTROYS_STREAM                                                                     \
    slicer_leave_stream(stream);                                                                   \
    pools_leave_stream(stream)
#define AFTER_DESTROYS_STREAM

#define BEFORE_BEGINS_CAPTURE slicer_capture_begins()
#define AFTER_BEGINS_CAPTURE                                                                       \
    if (result)                                                                                    \
    slicer_capture_ended()

/* An invalidated capture ends with an error; other errors leave it going. */
#define BEFORE_ENDS_CAPTURE bool was_capturing = STREAM && stream_is_capturing(STREAM)
#define AFTER_ENDS_CAPTURE                                                                         \
    if (was_capturing && (!result || !stream_is_capturing(STREAM)))                                \
    slicer_capture_ended()

#define WRAP(name, parameters, arguments, per_thread_default, action)                              \
    CUresult name parameters {                                                                     \
        __attribute__((unused)) const bool per_thread = per_thread_default;                        \
        if (!HAS(CUDA, name))                                                                      \
            return CUDA_ERROR_NOT_SUPPORTED;                                                       \
        BEFORE_##action;                                                                           \
        CUresult result = PEEK(real.name) arguments;                                               \
        AFTER_##action;                                                                            \
        return result;                                                                             \
    }
#include "core/hooks.def"

CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *list, unsigned count,
                                              unsigned flags) {
    struct permit permits[VCUDA_MAX_CARDS];
    CUresult result = CUDA_SUCCESS;
    unsigned permitted = 0;
    while (list && permitted < least(count, VCUDA_MAX_CARDS) && !result) {
        const CUDA_LAUNCH_PARAMS *item = &list[permitted];
        /* Never a batch, which the next card's permit would close before the launch. */
        permits[permitted] = slicer_before_launch_slowly(
            plain_stream(item->hStream, false), item->function,
            shape_of(item->gridDimX, item->gridDimY, item->gridDimZ, 0), false);
        result = permits[permitted++].refusal;
    }
    if (!result)
        result = DRIVER(cuLaunchCooperativeKernelMultiDevice, list, count, flags);
    while (permitted)
        slicer_after_launch(permits[--permitted], result);
    return result;
}
