/* Virtual memory management. Memory is charged to its creator, on the card that it names, until its
 * references, its mappings and its exported descriptors are all gone. */
#include "core/activity.h"
#include "exports.h"
#include "memory.h"
#include "report/monitor.h"
#include <stdlib.h>

/* No valid unmap is longer, and we walk the range before the driver has judged it. */
#define LONGEST_RANGE (MIB * MIB * 16)
#define SWEEP_PERIOD (250 * MILLISECOND)

struct memory {
    int card;
    int64_t bytes;
    unsigned holds; /* references and mappings */
    bool lent;
    struct export *exports;
    struct memory *next; /* among the orphans */
};

/* Never held across a driver call. So a record goes before the driver frees what it describes, and
 * comes after the driver has made it: another thread may get a freed handle's value at once. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Only handles that the program still has references to, with their count: a released one's value
 * may come back as a handle that we never see made, such as an import's. */
static struct table handles;
static struct table mappings; /* by address */
/* Memory that only exported descriptors keep. The program closes those without telling the driver's
 * API, so we look. */
static struct memory *orphans;
static int64_t sweep_at; /* the monitor thread's */

static void after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    handles = mappings = (struct table){0};
    orphans = NULL;
}

static struct memory *find(CUmemGenericAllocationHandle handle) {
    struct entry *entry = table_find(&handles, handle + 1);
    return entry ? entry->owner : NULL;
}

static struct memory *mapped_at(CUdeviceptr address) {
    const struct entry *mapping = table_find(&mappings, address);
    for (size_t index = 0; !mapping && index < mappings.capacity; index++) {
        const struct entry *each = &mappings.entries[index];
        if (each->key && address - each->key < (uint64_t)each->bytes)
            mapping = each;
    }
    return mapping ? mapping->owner : NULL;
}

static bool count_reference(CUmemGenericAllocationHandle handle, struct memory *memory) {
    const struct entry *known = table_find(&handles, handle + 1);
    uint32_t count = known ? known->count + 1 : 1;
    return table_put(&handles, (struct entry){.key = handle + 1, .owner = memory, .count = count});
}

static bool add_reference(CUmemGenericAllocationHandle handle, struct memory *memory) {
    bool counted = count_reference(handle, memory);
    memory->holds += counted;
    return counted;
}

/* The reference's hold on the memory passes to the caller. */
static struct memory *take_reference(CUmemGenericAllocationHandle handle) {
    HOLD(&lock);
    struct entry *known = table_find(&handles, handle + 1);
    struct memory *memory = known ? known->owner : NULL;
    if (known && !--known->count)
        table_remove(&handles, known);
    return memory;
}

static void refund(struct memory *memory) {
    if (memory->lent)
        hidden_release_lent(memory->card, memory->bytes);
    else
        cap_commit(memory->card, 0, -memory->bytes);
    free(memory);
}

/* The kernel driver files an exported object under a client of its own, so NVML's reading for the
 * process may leave an orphan out. That must not pass for a refund. */
static void count_orphan(const struct memory *memory, int change) {
    HOLD(&usage_lock);
    usage_count_uncertain(memory->card, change * memory->bytes);
    usage_commit(memory->card, 0, 0);
}

/* Ends a hold. The caller holds the lock. */
static void let_go(struct memory *memory) {
    if (!memory || --memory->holds)
        return;
    exports_forget_closed(&memory->exports);
    if (!memory->exports) {
        refund(memory);
        return;
    }
    memory->next = orphans;
    orphans = memory;
    count_orphan(memory, 1);
    activity_wake();
}

void vmm_lend(CUmemGenericAllocationHandle handle) {
    HOLD(&lock);
    struct memory *memory = find(handle);
    if (memory)
        memory->lent = true;
}

void vmm_sweep_exports(void) {
    HOLD(&lock);
    for (struct memory **link = &orphans, *memory; (memory = *link);) {
        exports_forget_closed(&memory->exports);
        if (memory->exports) {
            link = &memory->next;
            continue;
        }
        *link = memory->next;
        count_orphan(memory, -1);
        refund(memory);
    }
}

static void watch_exports(int64_t now, int64_t *next) {
    if (now >= sweep_at) {
        vmm_sweep_exports();
        sweep_at = now + SWEEP_PERIOD;
    }
    HOLD(&lock);
    *next = least(*next, orphans ? sweep_at : NEVER);
}

LISTENER(.tick = watch_exports, .after_fork = after_fork);

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    int card = NO_CARD;
    if (properties)
        TRY(card_to_charge(device_at(&properties->location), &card));
    if (card == NO_CARD)
        return DRIVER(cuMemCreate, handle, size, properties, flags);
    int64_t bytes = as_bytes(size);
    if (!cap_reserve(card, bytes))
        return cap_refuse(card, bytes);
    CUresult result = DRIVER(cuMemCreate, handle, size, properties, flags);
    cap_commit(card, bytes, result ? 0 : bytes);
    struct memory *memory = result ? NULL : malloc(sizeof *memory);
    if (memory) {
        *memory = (struct memory){.card = card, .bytes = bytes};
        HOLD(&lock);
        if (!add_reference(*handle, memory))
            free(memory);
    }
    return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    struct memory *memory = take_reference(handle);
    CUresult result = DRIVER(cuMemRelease, handle);
    HOLD(&lock);
    if (!result)
        let_go(memory);
    else if (memory)
        count_reference(handle, memory);
    return result;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    TRY(DRIVER(cuMemRetainAllocationHandle, handle, address));
    HOLD(&lock);
    struct memory *memory = find(*handle) ?: mapped_at((uintptr_t)address);
    if (memory)
        add_reference(*handle, memory);
    return CUDA_SUCCESS;
}

/* Imported memory is recorded too, with no owner, so that an unmap can step over it. */
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    TRY(DRIVER(cuMemMap, address, size, offset, handle, flags));
    HOLD(&lock);
    struct memory *memory = find(handle);
    table_put(&mappings, (struct entry){.key = address, .bytes = as_bytes(size), .owner = memory});
    if (memory)
        memory->holds++;
    return CUDA_SUCCESS;
}

static struct table take_mappings(CUdeviceptr address, size_t size) {
    HOLD(&lock);
    struct table taken = {0};
    for (int64_t offset = 0; offset < least(as_bytes(size), LONGEST_RANGE) && mappings.count;) {
        struct entry mapping = table_take(&mappings, address + offset);
        offset += mapping.key ? mapping.bytes : PAGE;
        table_put(&taken, mapping);
    }
    return taken;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    struct table taken = take_mappings(address, size);
    CUresult result = DRIVER(cuMemUnmap, address, size);
    for (size_t index = 0; index < taken.capacity; index++) {
        struct entry mapping = taken.entries[index];
        if (!mapping.key)
            continue;
        HOLD(&lock);
        if (result)
            table_put(&mappings, mapping);
        else
            let_go(mapping.owner);
    }
    free(taken.entries);
    return result;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    TRY(DRIVER(cuMemExportToShareableHandle, shareable, handle, type, flags));
    HOLD(&lock);
    struct memory *memory = find(handle);
    if (!memory)
        return CUDA_SUCCESS;
    memory->lent = true;
    if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        exports_add(&memory->exports, *(int *)shareable);
    return CUDA_SUCCESS;
}
