/* As much of an NVML as the library needs to measure itself. It passes calls on to
 * real-nvml.so, but spins before it lists processes, for $NVML_SPIN_NS at first. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <dlfcn.h>
#include <nvml.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

/* The program may change it, even in the middle of a spin. */
_Atomic int64_t spin_ns;

__attribute__((constructor)) static void read_spin(void) {
    spin_ns = strtoll(getenv("NVML_SPIN_NS") ?: "0", NULL, 10);
}

#define REAL(name) ((__typeof__(name) *)dlsym(dlopen("real-nvml.so", RTLD_NOW), #name))

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

nvmlReturn_t nvmlInit_v2(void) {
    return REAL(nvmlInit_v2)();
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    return REAL(nvmlDeviceGetHandleByUUID)(uuid, device);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_v2_t *list) {
    for (int64_t start = now(); now() - start < spin_ns;)
        ;
    return REAL(nvmlDeviceGetComputeRunningProcesses_v2)(device, count, list);
}
