/* What the files of the simulated NVML share. */
#pragma once
#include "node.h"
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#pragma GCC visibility push(default)
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include <nvml.h>
#pragma GCC visibility pop

/* Why no call can be served now, if so. */
nvmlReturn_t nvml_status(void);
/* The same for a call about one card, whose result goes to `output`. */
nvmlReturn_t nvml_card_status(nvmlDevice_t device, const void *output);

#define NVML_TRY(call)                                                                             \
    do {                                                                                           \
        nvmlReturn_t status_ = (call);                                                             \
        if (status_ != NVML_SUCCESS)                                                               \
            return status_;                                                                        \
    } while (0)

/* Declares `card`, or returns the reason why the call fails. */
#define NVML_CARD(device, output)                                                                  \
    NVML_TRY(nvml_card_status(device, output));                                                    \
    struct sim_card *card __attribute__((unused)) = (struct sim_card *)(device)
