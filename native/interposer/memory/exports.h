/* The descriptors to which memory has been exported, and whether the program has closed them. */
#pragma once

struct export;

/* Lists are not locked. An empty one is NULL. */
void exports_add(struct export **list, int descriptor);
void exports_forget_closed(struct export **list);
