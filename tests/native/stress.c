/* Threads that use much of the driver at once, with no interpreter's lock to keep them in order. */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define THREADS 6
#define SECONDS 2
#define MIB ((size_t)1 << 20)
#define CHECK(call) check(call, #call)

static CUcontext primary;

/* Says whether the call succeeded. Only a refusal of memory is allowed. */
static int check(CUresult result, const char *call) {
    if (result && result != CUDA_ERROR_OUT_OF_MEMORY) {
        fprintf(stderr, "%s returned %d\n", call, result);
        _Exit(1);
    }
    return !result;
}

static void use_memory(CUstream stream, size_t size) {
    CUdeviceptr address;
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp where = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
    if (CHECK(cuMemAlloc(&address, size % MIB + 1)))
        CHECK(cuMemFree(address));
    if (CHECK(cuMemAllocAsync(&address, size, stream)))
        CHECK(cuMemFreeAsync(address, stream));
    if (CHECK(cuMemCreate(&handle, (size / MIB + 1) * 2 * MIB, &where, 0)))
        CHECK(cuMemRelease(handle));
    CHECK(cuMemGetInfo(&size, NULL));
}

static void launch(CUfunction spin, CUstream stream, unsigned blocks, int count) {
    unsigned long long length = 10000ULL * blocks * blocks;
    while (count--)
        CHECK(cuLaunchKernel(spin, blocks, 1, 1, 1, 1, 1, 0, stream, (void *[]){&length}, NULL));
}

static void use_graph(CUfunction spin, CUstream stream) {
    CUgraph graph;
    CUgraphExec executable;
    CUdeviceptr address;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    CHECK(cuMemAllocAsync(&address, 40 * MIB, stream));
    launch(spin, stream, 1, 3);
    CHECK(cuMemFreeAsync(address, stream));
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&executable, graph, 0));
    CHECK(cuGraphLaunch(executable, stream));
    CHECK(cuGraphExecDestroy(executable));
    CHECK(cuGraphDestroy(graph));
}

static void use_context(unsigned *seed) {
    CUmodule module;
    CUfunction spin;
    CUstream stream;
    if (!CHECK(cuModuleLoadData(&module, "spin")))
        return;
    CHECK(cuModuleGetFunction(&spin, module, "spin"));
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    for (int step = 0; step < 12; step++) {
        int choice = rand_r(seed) % 8;
        if (choice < 4)
            launch(spin, choice ? stream : CU_STREAM_PER_THREAD, 1 + rand_r(seed) % 6, 9);
        else if (choice < 6)
            use_memory(stream, rand_r(seed) % (200 * MIB) + 1);
        else if (choice == 6)
            use_graph(spin, stream);
        else
            CHECK(cuStreamSynchronize(stream));
    }
    CHECK(cuStreamDestroy(stream));
    CHECK(cuModuleUnload(module));
}

static void *work(void *number) {
    unsigned seed = (unsigned)(size_t)number;
    for (time_t end = time(NULL) + SECONDS; time(NULL) < end;) {
        CUcontext own;
        if (rand_r(&seed) % 2) {
            CHECK(cuCtxSetCurrent(primary));
            use_context(&seed);
        } else if (CHECK(cuCtxCreate(&own, NULL, 0, 0))) {
            use_context(&seed);
            CHECK(cuCtxDestroy(own));
        }
    }
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    if (!CHECK(cuInit(0)) || !CHECK(cuDevicePrimaryCtxRetain(&primary, 0)))
        return 1;
    for (size_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, (void *)i);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return 0;
}
