/* Calls that PyTorch will not start without, and does not make to allocate or launch. */
#include "cuda_driver.h"

#define UNMODELLED(name)                                                                           \
    EXPORT CUresult unmodelled_##name(void) __asm__(#name);                                        \
    LISTED(name, unmodelled_##name);                                                               \
    CUresult unmodelled_##name(void) {                                                             \
        return CUDA_ERROR_NOT_SUPPORTED;                                                           \
    }

UNMODELLED(cuMemGetAddressRange_v2)
UNMODELLED(cuMemGetAllocationPropertiesFromHandle)
UNMODELLED(cuStreamWriteValue32)
