#include "table.h"
#include <stdlib.h>

#define FIRST_CAPACITY 64

static size_t home(const struct table *table, uint64_t key) {
    return key * 0x9e3779b97f4a7c15 >> (__builtin_clzll(table->capacity) + 1);
}

static struct entry *probe(const struct table *table, uint64_t key) {
    size_t index = home(table, key);
    while (table->entries[index].key && table->entries[index].key != key)
        index = (index + 1) & (table->capacity - 1);
    return &table->entries[index];
}

struct entry *table_find(const struct table *table, uint64_t key) {
    struct entry *entry = table->count ? probe(table, key) : NULL;
    return entry && entry->key ? entry : NULL;
}

static bool grow(struct table *table) {
    struct table larger = {.capacity = table->capacity ? table->capacity * 2 : FIRST_CAPACITY,
                           .count = table->count};
    larger.entries = calloc(larger.capacity, sizeof *larger.entries);
    if (!larger.entries)
        return false;
    for (size_t index = 0; index < table->capacity; index++)
        if (table->entries[index].key)
            *probe(&larger, table->entries[index].key) = table->entries[index];
    free(table->entries);
    *table = larger;
    return true;
}

bool table_put(struct table *table, struct entry entry) {
    if (!entry.key || (table->count >= table->capacity / 4 * 3 && !grow(table)))
        return false;
    struct entry *place = probe(table, entry.key);
    table->count += !place->key;
    *place = entry;
    return true;
}

/* Later entries of the run move back, so that no search stops short at the hole. */
void table_remove(struct table *table, struct entry *entry) {
    size_t mask = table->capacity - 1, hole = entry - table->entries;
    for (size_t index = (hole + 1) & mask; table->entries[index].key; index = (index + 1) & mask) {
        if (((index - home(table, table->entries[index].key)) & mask) >= ((index - hole) & mask)) {
            table->entries[hole] = table->entries[index];
            hole = index;
        }
    }
    table->entries[hole].key = 0;
    table->count--;
}

struct entry table_take(struct table *table, uint64_t key) {
    struct entry *entry = table_find(table, key), copy = entry ? *entry : (struct entry){0};
    if (entry)
        table_remove(table, entry);
    return copy;
}

void table_remove_owned(struct table *table, const void *owner,
                        void (*visit)(const struct entry *)) {
    for (size_t index = 0; index < table->capacity; index++) {
        while (table->entries[index].key && table->entries[index].owner == owner) {
            visit(&table->entries[index]);
            table_remove(table, &table->entries[index]);
        }
    }
}
