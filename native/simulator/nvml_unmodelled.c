/* Calls that PyTorch will not start without. A card with no NVSwitch answers them like this. */
#include "node.h"

#define NOT_SUPPORTED 3

EXPORT int nvmlDeviceGetGpuFabricInfoV(void) {
    return NOT_SUPPORTED;
}

EXPORT int nvmlDeviceGetNvLinkRemoteDeviceType(void) {
    return NOT_SUPPORTED;
}
