/* Finds the next dlsym after ours by reading symbol tables. dlvsym would be shorter, but musl
 * lacks it, and a preloaded library with one unresolved symbol kills every musl program. */
#include "driver.h"
#include <link.h>
#include <string.h>

void *(*real_dlsym)(void *handle, const char *name);

extern ElfW(Dyn) _DYNAMIC[] __attribute__((visibility("hidden")));

#define DLSYM_GNU_HASH 0x0f4dc4aeU

static void *dlsym_in(ElfW(Addr) base, const ElfW(Dyn) * dynamic) {
    const uint32_t *hash = NULL;
    const ElfW(Sym) *symbols = NULL;
    const char *names = NULL;
    for (; dynamic->d_tag != DT_NULL; dynamic++) {
        /* glibc has relocated these addresses; musl and the vDSO have not. */
        const void *table = (void *)(dynamic->d_un.d_ptr + (dynamic->d_un.d_ptr < base ? base : 0));
        hash = dynamic->d_tag == DT_GNU_HASH ? table : hash;
        symbols = dynamic->d_tag == DT_SYMTAB ? table : symbols;
        names = dynamic->d_tag == DT_STRTAB ? table : names;
    }
    if (!hash || !symbols || !names || !hash[0])
        return NULL;
    const uint32_t bucket_count = hash[0], first_hashed = hash[1], bloom_words = hash[2];
    const uint32_t *buckets = (const uint32_t *)((const ElfW(Addr) *)(hash + 4) + bloom_words);
    const uint32_t *chain = buckets + bucket_count;
    for (uint32_t index = buckets[DLSYM_GNU_HASH % bucket_count]; index; index++) {
        if (symbols[index].st_shndx != SHN_UNDEF && !strcmp(names + symbols[index].st_name, "dlsym"))
            return (void *)(base + symbols[index].st_value);
        if (chain[index - first_hashed] & 1)
            break;
    }
    return NULL;
}

struct search {
    bool past_us;
    void *found;
};

/* Stops at the first after ours. If we were not preloaded, settles for the last before it. */
static int visit(struct dl_phdr_info *object, size_t size, void *argument) {
    (void)size;
    struct search *search = argument;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        if (object->dlpi_phdr[i].p_type != PT_DYNAMIC)
            continue;
        const ElfW(Dyn) *dynamic = (void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
        search->past_us |= dynamic == _DYNAMIC;
        void *found = dynamic == _DYNAMIC ? NULL : dlsym_in(object->dlpi_addr, dynamic);
        if (found) {
            search->found = found;
            return search->past_us;
        }
    }
    return 0;
}

void find_real_dlsym(void) {
    if (PEEK(real_dlsym))
        return;
    struct search search = {0};
    dl_iterate_phdr(visit, &search);
    POKE(real_dlsym, (__typeof__(real_dlsym))search.found);
}
