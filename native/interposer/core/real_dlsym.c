/* Finds the next dlsym after ours by reading symbol tables. dlvsym would be shorter, but musl
 * lacks it, and a preloaded library with one unresolved symbol kills every musl program.
 *
 * Sanitizers and other interposers call dlsym to find the very functions that they replace, so on
 * glibc nothing here calls one that they do. */
#include "driver.h"
#include <dlfcn.h>
#include <link.h>

#pragma weak dladdr1

void *(*real_dlsym)(void *handle, const char *name);

extern ElfW(Dyn) _DYNAMIC[] __attribute__((visibility("hidden")));

#define DLSYM_GNU_HASH 0x0f4dc4aeU

static void *dlsym_in(ElfW(Addr) base, const ElfW(Dyn) * dynamic) {
    const uint32_t *hash = NULL;
    const ElfW(Sym) *symbols = NULL;
    const char *names = NULL;
    if (!dynamic || dynamic == _DYNAMIC)
        return NULL;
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
        if (symbols[index].st_shndx != SHN_UNDEF &&
            same_text(names + symbols[index].st_name, "dlsym"))
            return (void *)(base + symbols[index].st_value);
        if (chain[index - first_hashed] & 1)
            break;
    }
    return NULL;
}

/* The first after ours. If we were not preloaded, the last before it. */
static void *in_glibc(void) {
    Dl_info unused;
    struct link_map *ours = NULL;
    void *found = NULL;
    dladdr1(_DYNAMIC, &unused, (void **)&ours, RTLD_DL_LINKMAP);
    for (const struct link_map *each = ours; each && !found; each = each->l_next)
        found = dlsym_in(each->l_addr, each->l_ld);
    for (const struct link_map *each = ours; each && !found; each = each->l_prev)
        found = dlsym_in(each->l_addr, each->l_ld);
    return found;
}

/* Keeps the last, which is musl's own. */
static int in_musl(struct dl_phdr_info *object, size_t size, void *result) {
    (void)size;
    void **found = (void **)result;
    ElfW(Addr) base = object->dlpi_addr;
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == PT_DYNAMIC)
            *found = dlsym_in(base, (void *)(base + object->dlpi_phdr[i].p_vaddr)) ?: *found;
    return 0;
}

void find_real_dlsym(void) {
    if (PEEK(real_dlsym))
        return;
    void *found = NULL;
    if (dladdr1)
        found = in_glibc();
    else
        dl_iterate_phdr(in_musl, (void *)&found);
    POKE(real_dlsym, (__typeof__(real_dlsym))found);
}
