/* NVML as the tenant sees it: its own cards in the quota's order, its cap, its own processes. */
#include "core/cards.h"

#define ENTER(name, ...)                                                                           \
    if (nvml_depth)                                                                                \
        return MANAGEMENT(name, __VA_ARGS__);                                                      \
    if (!tenant_open())                                                                            \
        return NVML_ERROR_NO_PERMISSION;                                                           \
    INSIDE_NVML()

static int card_of(nvmlDevice_t device) {
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    if (MANAGEMENT(nvmlDeviceGetUUID, device, uuid, sizeof uuid))
        return NO_CARD;
    return card_with_uuid(uuid);
}

static bool is_capped(int card) {
    return card >= 0 && card_cap(card) != UNCAPPED;
}

#define COUNT(name)                                                                                \
    nvmlReturn_t name(unsigned *count) {                                                           \
        ENTER(name, count);                                                                        \
        TRY(MANAGEMENT(name, count));                                                              \
        *count = least(*count, tenant.quota.card_count);                                           \
        return NVML_SUCCESS;                                                                       \
    }
COUNT(nvmlDeviceGetCount)
COUNT(nvmlDeviceGetCount_v2)

#define BY_INDEX(name)                                                                             \
    nvmlReturn_t name(unsigned index, nvmlDevice_t *device) {                                      \
        ENTER(name, index, device);                                                                \
        if (index >= tenant.quota.card_count)                                                      \
            return MANAGEMENT(name, UINT_MAX, device);                                             \
        char uuid[UUID_TEXT_SIZE];                                                                 \
        card_uuid((int)index, uuid);                                                               \
        return MANAGEMENT(nvmlDeviceGetHandleByUUID, uuid, device);                                \
    }
BY_INDEX(nvmlDeviceGetHandleByIndex)
BY_INDEX(nvmlDeviceGetHandleByIndex_v2)

#define BY_NAME(name)                                                                              \
    nvmlReturn_t name(const char *text, nvmlDevice_t *device) {                                    \
        ENTER(name, text, device);                                                                 \
        TRY(MANAGEMENT(name, text, device));                                                       \
        return card_of(*device) == FOREIGN_CARD ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;             \
    }
BY_NAME(nvmlDeviceGetHandleByPciBusId)
BY_NAME(nvmlDeviceGetHandleByPciBusId_v2)
BY_NAME(nvmlDeviceGetHandleByUUID)

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
    ENTER(nvmlDeviceGetIndex, device, index);
    TRY(MANAGEMENT(nvmlDeviceGetIndex, device, index));
    int card = card_of(device);
    *index = card >= 0 ? (unsigned)card : *index;
    return NVML_SUCCESS;
}

#define MEMORY_INFO(name, type, also)                                                              \
    nvmlReturn_t name(nvmlDevice_t device, type *memory) {                                         \
        ENTER(name, device, memory);                                                               \
        TRY(MANAGEMENT(name, device, memory));                                                     \
        int card = card_of(device);                                                                \
        if (is_capped(card)) {                                                                     \
            tenant_reap_for_display();                                                             \
            int64_t used = least(tenant_used(card), card_cap(card));                               \
            memory->total = card_cap(card);                                                        \
            memory->used = used;                                                                   \
            memory->free = least(card_cap(card) - used, (int64_t)memory->free);                    \
            also;                                                                                  \
        }                                                                                          \
        return NVML_SUCCESS;                                                                       \
    }
MEMORY_INFO(nvmlDeviceGetMemoryInfo, nvmlMemory_t, )
MEMORY_INFO(nvmlDeviceGetMemoryInfo_v2, nvmlMemory_v2_t, memory->reserved = 0)

/* From the ledger, so the PIDs are those that the container knows. It holds no graphics. */
#define PROCESSES(name, type, in_ledger, ...)                                                      \
    nvmlReturn_t name(nvmlDevice_t device, unsigned *count, type *list) {                          \
        ENTER(name, device, count, list);                                                          \
        int card = count ? card_of(device) : NO_CARD;                                              \
        if (!is_capped(card))                                                                      \
            return MANAGEMENT(name, device, count, list);                                          \
        tenant_reap_for_display();                                                                 \
        unsigned room = list ? *count : 0;                                                         \
        *count = 0;                                                                                \
        for (int slot = 0; (in_ledger) && slot < VCUDA_MAX_PROCESSES; slot++) {                    \
            uint64_t held = PEEK(tenant.cards[card].held[slot]);                                   \
            if (held && (*count)++ < room)                                                         \
                list[*count - 1] = (type){PEEK(tenant.ledger->pids[slot]), held, __VA_ARGS__};     \
        }                                                                                          \
        return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;                        \
    }
#define PROCESS_LISTS(name, in_ledger)                                                             \
    PROCESSES(name, nvmlProcessInfo_v1_t, in_ledger, )                                             \
    PROCESSES(name##_v2, nvmlProcessInfo_v2_t, in_ledger, UINT_MAX, UINT_MAX)                      \
    PROCESSES(name##_v3, nvmlProcessInfo_t, in_ledger, UINT_MAX, UINT_MAX)
PROCESS_LISTS(nvmlDeviceGetComputeRunningProcesses, true)
PROCESS_LISTS(nvmlDeviceGetGraphicsRunningProcesses, false)

/* An exclusive mode would lock the neighbours out. */
nvmlReturn_t nvmlDeviceSetComputeMode(nvmlDevice_t device, nvmlComputeMode_t mode) {
    ENTER(nvmlDeviceSetComputeMode, device, mode);
    if (is_capped(card_of(device)))
        return NVML_ERROR_NOT_SUPPORTED;
    return MANAGEMENT(nvmlDeviceSetComputeMode, device, mode);
}
