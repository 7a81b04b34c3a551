/* NVML: who uses a card's memory and time. */
#include "nvml_devices.h"
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Stands in for a host PID that nobody has read yet; above any that Linux gives out. */
#define UNREAD_HOST_PIDS (1 << 22)
#define FIRST_DRIVER_WITH_LIMITS 615

struct process {
    unsigned pid;
    unsigned percent;
    uint64_t memory;
};

static unsigned list_processes(struct sim_card *card, struct process *list) {
    unsigned count = 0;
    /* It costs CPU time, by which the manager paces itself. A test may change it in mid-call. */
    for (int64_t began = node_now();
         node_now() - began < __atomic_load_n(&extension->nvml_ns, __ATOMIC_RELAXED);)
        ;
    card_enter(card);
    card_reap(card, true);
    for (uint32_t index = 0; index < card->clients_used; index++) {
        const struct sim_client *client = &card->clients[index];
        if (!client->contexts)
            continue;
        unsigned pid = client->host_pid ? (unsigned)client->host_pid : UNREAD_HOST_PIDS + index;
        struct process process = {pid, client->percent[0], client->memory};
        if (node->model.local_pids && !node_in_host_namespace())
            process = (struct process){client_pid(client), client->percent[0], 0};
        if ((int)process.pid > 0)
            list[count++] = process;
    }
    card_leave(card);
    return count;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    NVML_CARD(device, memory);
    if (!memory || memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    card_enter(card);
    card_reap(card, true);
    memory->total = card->total;
    memory->reserved = card->reserved;
    memory->used = card->memory;
    memory->free = card->total - card->reserved - card->memory;
    card_leave(card);
    return NVML_SUCCESS;
}

/* Through the symbol table, as NVIDIA's does: an interposer must not apply its cap twice. */
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    nvmlMemory_v2_t full = {.version = nvmlMemory_v2};
    NVML_TRY(nvmlDeviceGetMemoryInfo_v2(device, memory ? &full : NULL));
    *memory = (nvmlMemory_t){full.total, full.free, full.used + full.reserved};
    return NVML_SUCCESS;
}

#define PROCESS_LISTS(suffix, type, ...)                                                           \
    nvmlReturn_t nvmlDeviceGetComputeRunningProcesses##suffix(nvmlDevice_t device,                 \
                                                              unsigned *count, type infos[]) {     \
        NVML_CARD(device, count);                                                                  \
        struct process list[SIM_MAX_CLIENTS];                                                      \
        unsigned room = *count;                                                                    \
        *count = list_processes(card, list);                                                       \
        if (*count > room)                                                                         \
            return NVML_ERROR_INSUFFICIENT_SIZE;                                                   \
        for (unsigned i = 0; i < *count; i++)                                                      \
            infos[i] = (type){list[i].pid, list[i].memory, __VA_ARGS__};                           \
        return NVML_SUCCESS;                                                                       \
    }                                                                                              \
    nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses##suffix(nvmlDevice_t device,                \
                                                               unsigned *count, type infos[]) {    \
        NVML_CARD(device, count);                                                                  \
        (void)infos;                                                                               \
        *count = 0;                                                                                \
        return NVML_SUCCESS;                                                                       \
    }

PROCESS_LISTS(, nvmlProcessInfo_v1_t, )
PROCESS_LISTS(_v2, nvmlProcessInfo_v2_t, UINT32_MAX, UINT32_MAX)
PROCESS_LISTS(_v3, nvmlProcessInfo_t, UINT32_MAX, UINT32_MAX)

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *utilization) {
    NVML_CARD(device, utilization);
    card_enter(card);
    *utilization = (nvmlUtilization_t){.gpu = card->percent[0]};
    card_leave(card);
    return NVML_SUCCESS;
}

/* When the sample on show was taken, in microseconds of wall-clock time. */
static unsigned long long sample_stamp(const struct sim_card *card) {
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    int64_t age = node_now() - card->sampled_at + node->model.sample_ns;
    int64_t stamp = wall.tv_sec * 1000 * MILLISECOND + wall.tv_nsec - age;
    return stamp / (10 * MILLISECOND) * 10000;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                             nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, unsigned long long seen) {
    NVML_CARD(device, count);
    if (node->model.no_process_utilization || card->mig)
        return NVML_ERROR_NOT_SUPPORTED;
    struct process list[SIM_MAX_CLIENTS];
    unsigned listed = list_processes(card, list), room = samples ? *count : 0;
    unsigned long long stamp = sample_stamp(card);
    *count = 0;
    for (unsigned i = 0; i < listed && stamp > seen; i++)
        if (list[i].percent && (*count)++ < room)
            samples[*count - 1] = (nvmlProcessUtilizationSample_t){
                .pid = list[i].pid, .timeStamp = stamp, .smUtil = list[i].percent};
    if (!*count)
        return NVML_ERROR_NOT_FOUND;
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

/* The limit is recorded for tests to read; the simulated driver does not enforce it. */
nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t device, nvmlSetMemoryLimits_v1_t *limits) {
    NVML_CARD(device, limits);
    if (node->model.driver_major < FIRST_DRIVER_WITH_LIMITS)
        return NVML_ERROR_FUNCTION_NOT_FOUND;
    size_t length = strlen(limits->nameSpace);
    bool cleared = limits->hardLimit == NVML_DEVICE_MEMORY_LIMIT_MAX;
    if (limits->softLimit > limits->hardLimit || (limits->hardLimit > card->total && !cleared) ||
        length >= sizeof card->limits->cgroup)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (access(limits->nameSpace, R_OK))
        return NVML_ERROR_OPERATING_SYSTEM;
    card_enter(card);
    struct sim_limit *chosen = NULL;
    for (struct sim_limit *limit = card->limits; limit < card->limits + SIM_MAX_LIMITS; limit++)
        if (!strcmp(limit->cgroup, limits->nameSpace) || (!chosen && access(limit->cgroup, F_OK)))
            chosen = limit;
    if (chosen) {
        *chosen = (struct sim_limit){.soft = limits->softLimit, .hard = limits->hardLimit};
        memcpy(chosen->cgroup, limits->nameSpace, cleared ? 0 : length);
    }
    card_leave(card);
    return chosen ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}
