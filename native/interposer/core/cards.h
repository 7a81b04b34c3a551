/* From the driver's names for a card to its position in the quota. */
#pragma once
#include "tenant.h"

#define UUID_TEXT_SIZE 41

enum { NO_CARD = -1, FOREIGN_CARD = -2 };

void card_uuid(int card, char text[static UUID_TEXT_SIZE]);
int card_with_uuid(const char *text);
/* NO_CARD if the driver knows no such device, FOREIGN_CARD if it is not the tenant's. */
int card_of_device(CUdevice device);
/* Refuses a foreign card. NO_CARD leaves the error to the driver. */
CUresult card_to_charge(CUdevice device, int *card);
/* CU_DEVICE_CPU, which is NO_CARD, for memory that is not on a card. */
CUdevice device_at(const CUmemLocation *location);
