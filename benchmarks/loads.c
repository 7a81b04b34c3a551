/* loads CASE ROUNDS: prints the nanoseconds that the case's call takes in each round. The case
 * `exit` prints the time at which main returns instead. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define MODULES_AT_EXIT 10
#define PAUSE_MICROSECONDS 10000

#define CHECK(call)                                                                                \
    do {                                                                                           \
        if (call)                                                                                  \
            _exit(1);                                                                              \
    } while (0)
/* Makes the call, and prints its time if it is the one of the chosen case. */
#define STEP(name, call)                                                                           \
    do {                                                                                           \
        long long start = now();                                                                   \
        CHECK(call);                                                                               \
        if (is(name))                                                                              \
            printf("%lld\n", now() - start);                                                       \
    } while (0)

static const char *chosen;
static CUmodule modules[MODULES_AT_EXIT];

static int is(const char *name) {
    return !strcmp(chosen, name);
}

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void use_module(void) {
    CUmodule module;
    size_t free_bytes, total;
    STEP("load", cuModuleLoadData(&module, ""));
    usleep(PAUSE_MICROSECONDS / 10);
    STEP("unload", cuModuleUnload(module));
    if (is("look"))
        STEP("look", cuMemGetInfo(&free_bytes, &total));
}

static CUmemGenericAllocationHandle export_new(size_t size) {
    CUmemAllocationProp where = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
    CUmemGenericAllocationHandle handle;
    int descriptor;
    STEP("reuse", cuMemCreate(&handle, size, &where, 0));
    CHECK(cuMemExportToShareableHandle(&descriptor, handle, where.requestedHandleTypes, 0));
    close(descriptor);
    return handle;
}

/* The one before, as a program that replaces a shared buffer does. */
static void release_older(void) {
    static CUmemGenericAllocationHandle older;
    CUmemGenericAllocationHandle newer = export_new(2 * MIB);
    if (older)
        STEP("release", cuMemRelease(older));
    older = newer;
}

static void unload_all(void) {
    for (int i = 0; i < MODULES_AT_EXIT; i++)
        CHECK(cuModuleUnload(modules[i]));
}

int main(int count, char **words) {
    CUcontext context;
    CUgraph graph;
    CUgraphExec executable;
    CUgraphExecUpdateResultInfo outcome;
    CUdeviceptr address;
    size_t free_bytes, total;
    CHECK(count != 3);
    chosen = words[1];
    /* Before cuInit, as a library's destructor is, so it runs after the interposer's handler. */
    if (is("exit"))
        CHECK(atexit(unload_all));
    CHECK(cuInit(0) || cuCtxCreate(&context, NULL, 0, 0) || cuGraphCreate(&graph, 0) ||
          cuGraphInstantiate(&executable, graph, 0) || cuMemGetInfo(&free_bytes, &total));
    for (int i = 0; is("exit") && i < MODULES_AT_EXIT; i++)
        CHECK(cuModuleLoadData(&modules[i], ""));
    /* A library that rations its waits has spent some on the calls above. */
    if (is("exit") || is("load") || is("update"))
        sleep(5);
    if (is("exit")) {
        printf("%lld\n", now());
        return 0;
    }
    for (long round = strtol(words[2], NULL, 10); round > 0; round--) {
        usleep(PAUSE_MICROSECONDS);
        if (is("update"))
            STEP("update", cuGraphExecUpdate(executable, graph, &outcome));
        else if (is("poll"))
            STEP("poll", cuMemGetInfo(&free_bytes, &total));
        else if (is("refusal"))
            STEP("refusal", cuMemAlloc(&address, total) != CUDA_ERROR_OUT_OF_MEMORY);
        else if (is("release"))
            release_older();
        else if (is("reuse")) /* two of these do not fit in the cap */
            CHECK(cuMemRelease(export_new(1024 * MIB)));
        else
            use_module();
    }
    return 0;
}
