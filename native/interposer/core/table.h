/* A hash table from a driver's handle or address, never 0, to what we know of it. Not locked. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct entry {
    uint64_t key;
    int64_t bytes;
    void *owner;
    uint32_t count;
    uint32_t kind;
};

struct table {
    struct entry *entries;
    size_t capacity, count;
};

/* A pointer into the table lasts until the next put or remove. */
struct entry *table_find(const struct table *table, uint64_t key);
/* Replaces any entry with that key. False if the host is out of memory. */
bool table_put(struct table *table, struct entry entry);
void table_remove(struct table *table, struct entry *entry);
/* Removes the entry and gives a copy of it; its key is 0 if there was none. */
struct entry table_take(struct table *table, uint64_t key);
/* Removes the entries of an owner, showing each to `visit` first. */
void table_remove_owned(struct table *table, const void *owner,
                        void (*visit)(const struct entry *));
