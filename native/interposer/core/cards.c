#include "cards.h"
#include "process.h"
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define MAX_DEVICES 64

void card_uuid(int card, char text[static UUID_TEXT_SIZE]) {
    const uint8_t *b = tenant.quota.cards[card].uuid;
    snprintf(text, UUID_TEXT_SIZE,
             "GPU-%02x%02x%02x%02x-%02x%02x-%02x%02x-%02x%02x-%02x%02x%02x%02x%02x%02x", b[0], b[1],
             b[2], b[3], b[4], b[5], b[6], b[7], b[8], b[9], b[10], b[11], b[12], b[13], b[14],
             b[15]);
}

int card_with_uuid(const char *text) {
    for (int card = 0; card < (int)tenant.quota.card_count; card++) {
        char own[UUID_TEXT_SIZE];
        card_uuid(card, own);
        if (!strncasecmp(own, text, strlen(text)))
            return card;
    }
    return FOREIGN_CARD;
}

int card_of_device(CUdevice device) {
    static int cards_plus_one[MAX_DEVICES];
    if (device < 0 || device >= MAX_DEVICES)
        return NO_CARD;
    int card = PEEK(cards_plus_one[device]) - 1;
    if (card >= 0)
        return card;
    CUuuid uuid;
    if (DRIVER(cuDeviceGetUuid, &uuid, device))
        return NO_CARD;
    if (!tenant_join())
        return FOREIGN_CARD;
    for (card = 0; card < (int)tenant.quota.card_count; card++) {
        if (!memcmp(tenant.quota.cards[card].uuid, uuid.bytes, sizeof uuid.bytes)) {
            POKE(cards_plus_one[device], card + 1);
            return card;
        }
    }
    return FOREIGN_CARD;
}

CUresult card_to_charge(CUdevice device, int *card) {
    *card = card_of_device(device);
    if (*card == FOREIGN_CARD || (*card != NO_CARD && !process_ready()))
        return CUDA_ERROR_NOT_PERMITTED;
    return CUDA_SUCCESS;
}

CUdevice device_at(const CUmemLocation *location) {
    if (location->type == CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN)
        return location->localized.deviceId;
    return location->type == CU_MEM_LOCATION_TYPE_DEVICE ? location->id : CU_DEVICE_CPU;
}
