/* NVML: waiting for Xid errors. */
#include "nvml_devices.h"
#include <stdlib.h>

struct nvmlEventSet_st {
    uint64_t seen;
    uint32_t cards;
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    NVML_TRY(nvml_status());
    *set = calloc(1, sizeof **set);
    if (!*set)
        return NVML_ERROR_MEMORY;
    (*set)->seen = node->xid_count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
    NVML_CARD(device, types);
    *types = nvmlEventTypeXidCriticalError;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set) {
    NVML_CARD(device, set);
    if (types & ~nvmlEventTypeXidCriticalError)
        return NVML_ERROR_NOT_SUPPORTED;
    set->cards |= 1U << (card - node->cards);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned timeout_ms) {
    for (int64_t deadline = node_now() + timeout_ms * MILLISECOND;; node_sleep(20 * MILLISECOND)) {
        NVML_TRY(nvml_status());
        while (set->seen < __atomic_load_n(&node->xid_count, __ATOMIC_ACQUIRE)) {
            struct sim_xid xid = node->xids[set->seen++ % SIM_MAX_XIDS];
            if (set->cards >> xid.card & 1) {
                *data = (nvmlEventData_t){(nvmlDevice_t)&node->cards[xid.card],
                                          nvmlEventTypeXidCriticalError, xid.code, UINT32_MAX,
                                          UINT32_MAX};
                return NVML_SUCCESS;
            }
        }
        if (node_now() >= deadline)
            return NVML_ERROR_TIMEOUT;
    }
}
