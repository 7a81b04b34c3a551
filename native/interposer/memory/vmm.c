/* Virtual memory management. Memory is charged to its creator, on the card that it names, until its
 * references, its mappings and its exported descriptors are all gone. */
#include "memory.h"
#include "monitor.h"
#include <stdlib.h>
#include <sys/stat.h>

struct memory {
    CUmemGenericAllocationHandle handle;
    int card;
    int64_t bytes;
    unsigned holds;
    bool lent;
};

/* The program closes an exported descriptor without telling the driver's API, so we look. */
struct export {
    int descriptor;
    dev_t device;
    ino_t inode;
    struct memory *memory;
    struct export *next;
};

/* Held across the driver's calls, which are brief, so that a reused handle is never confused. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table memories, mappings; /* by handle; by address */
static struct export *exports;

void vmm_after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    memories = mappings = (struct table){0};
    exports = NULL;
}

static struct memory *find(CUmemGenericAllocationHandle handle) {
    struct entry *entry = table_find(&memories, handle + 1);
    return entry ? entry->owner : NULL;
}

/* `measure` is monitor_measure, unless an allocation is waiting. */
static void let_go(struct memory *memory, bool (*measure)(int card)) {
    if (!memory || --memory->holds)
        return;
    if (find(memory->handle) == memory)
        table_take(&memories, memory->handle + 1);
    /* An importer or a sparse array may still hold it, so NVML has the last word if it has one. */
    if (memory->lent) {
        books_hide(memory->card, memory->bytes);
        if (!measure(memory->card))
            books_unhide(memory->card, memory->bytes);
    } else {
        cap_settle(memory->card, 0, -memory->bytes);
    }
    free(memory);
}

void vmm_lend(CUmemGenericAllocationHandle handle) {
    HOLD(&lock);
    struct memory *memory = find(handle);
    if (memory)
        memory->lent = true;
}

void vmm_sweep_exports(void) {
    HOLD(&lock);
    for (struct export **link = &exports, *export; (export = *link);) {
        struct stat file;
        if (!fstat(export->descriptor, &file) && file.st_dev == export->device &&
            file.st_ino == export->inode) {
            link = &export->next;
            continue;
        }
        *link = export->next;
        let_go(export->memory, monitor_measure_here);
        free(export);
    }
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    int card = NO_CARD;
    if (properties && properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        TRY(card_to_charge(properties->location.id, &card));
    if (card == NO_CARD)
        return DRIVER(cuMemCreate, handle, size, properties, flags);
    int64_t bytes = as_bytes(size);
    if (!cap_reserve(card, bytes))
        return cap_refuse(card, bytes);
    CUresult result = DRIVER(cuMemCreate, handle, size, properties, flags);
    cap_settle(card, bytes, result ? 0 : bytes);
    struct memory *memory = result ? NULL : malloc(sizeof *memory);
    if (memory) {
        *memory = (struct memory){*handle, card, bytes, 1, false};
        HOLD(&lock);
        if (!table_put(&memories, (struct entry){.key = *handle + 1, .owner = memory}))
            free(memory);
    }
    return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    HOLD(&lock);
    TRY(DRIVER(cuMemRelease, handle));
    let_go(find(handle), monitor_measure);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    HOLD(&lock);
    TRY(DRIVER(cuMemRetainAllocationHandle, handle, address));
    struct memory *memory = find(*handle);
    if (memory)
        memory->holds++;
    return CUDA_SUCCESS;
}

/* Imported memory is recorded too, with no owner, so that an unmap can step over it. */
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    HOLD(&lock);
    TRY(DRIVER(cuMemMap, address, size, offset, handle, flags));
    struct memory *memory = find(handle);
    table_put(&mappings, (struct entry){.key = address, .bytes = as_bytes(size), .owner = memory});
    if (memory)
        memory->holds++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    HOLD(&lock);
    TRY(DRIVER(cuMemUnmap, address, size));
    for (uint64_t offset = 0; offset < size && mappings.count;) {
        struct entry mapping = table_take(&mappings, address + offset);
        offset += mapping.key ? mapping.bytes : PAGE;
        let_go(mapping.owner, monitor_measure);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    vmm_sweep_exports(); /* the new descriptor may get a closed one's number */
    HOLD(&lock);
    TRY(DRIVER(cuMemExportToShareableHandle, shareable, handle, type, flags));
    struct memory *memory = find(handle);
    struct stat file;
    if (memory)
        memory->lent = true;
    if (!memory || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
        fstat(*(int *)shareable, &file))
        return CUDA_SUCCESS;
    memory->holds++;
    struct export *export = malloc(sizeof *export);
    if (export) {
        *export = (struct export){*(int *)shareable, file.st_dev, file.st_ino, memory, exports};
        exports = export;
    }
    return CUDA_SUCCESS;
}
