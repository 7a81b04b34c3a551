#include "driver.h"
#include <dlfcn.h>

struct real_calls real;
THREAD_LOCAL int nvml_depth;

/* Racing threads store the same values. A lock could deadlock with the loader's own. */
bool library_find(enum library library, bool load) {
    static atomic_bool found[2];
    if (found[library])
        return true;
    find_real_dlsym();
    /* Clients load the driver locally, where RTLD_NEXT does not see it. The handle is kept, so
     * that the program cannot unload the driver under our threads. */
    const char *soname = library == CUDA ? "libcuda.so.1" : "libnvidia-ml.so.1";
    void *handle = dlopen(soname, RTLD_LAZY | (load ? 0 : RTLD_NOLOAD));
#define FIND(name) POKE(real.name, (__typeof__(name) *)PEEK(real_dlsym)(handle, #name));
    if (handle && library == CUDA) {
#define USES FIND
#define HOOK FIND
#include "hooks.def"
        /* cuda.h now names only the later forms of these, which take the same arguments. */
#define OR_LATER(name)                                                                             \
    if (!PEEK(real.name))                                                                          \
    POKE(real.name, (__typeof__(name) *)PEEK(real_dlsym)(handle, #name "_v2"))
        OR_LATER(cuDeviceGetUuid);
        OR_LATER(cuEventElapsedTime);
    } else if (handle) {
#define NVML_USES FIND
#define NVML_HOOK FIND
#include "hooks.def"
    }
    dlerror(); /* an older driver lacks some, which is not the program's error */
    if (handle)
        found[library] = true;
    return handle != NULL;
}

bool stream_is_capturing(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = DRIVER(cuStreamIsCapturing, stream, &status);
    return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

struct context_visit visit_context(CUcontext context) {
    struct context_visit visit = {0};
    DRIVER(cuCtxGetCurrent, &visit.before);
    visit.switched = visit.before != context && DRIVER(cuCtxSetCurrent, context) == CUDA_SUCCESS;
    return visit;
}

void end_visit(const struct context_visit *visit) {
    if (visit->switched)
        DRIVER(cuCtxSetCurrent, visit->before);
}

CUstreamCaptureMode relax_capture_mode(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
    return mode;
}

void restore_capture_mode(CUstreamCaptureMode *mode) {
    if (*mode != CU_STREAM_CAPTURE_MODE_RELAXED)
        DRIVER(cuThreadExchangeStreamCaptureMode, mode);
}
