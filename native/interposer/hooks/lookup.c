/* Symbol look-up: dlsym and cuGetProcAddress. Both ask for the real answer, then swap it for the
 * hook of the export at that address: so the driver, not we, decides which variant a name and
 * version mean. */
#include "core/driver.h"
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

/* The product is built with clang. Optimising, gcc jumps too, which does for its sanitizers. */
#if __has_attribute(musttail)
#define JUMP __attribute__((musttail))
#else
#define JUMP
#endif

static const struct hook {
    const char *name;
    void *ours;
    void **theirs;
    enum library library;
} hooks[] = {
#define HOOK(name) {#name, (void *)name, (void **)&real.name, CUDA},
#define NVML_HOOK(name) {#name, (void *)name, (void **)&real.name, NVML},
#include "core/hooks.def"
};

#define FOR_EACH_HOOK(hook)                                                                        \
    for (const struct hook *hook = hooks; hook < hooks + sizeof hooks / sizeof *hooks; hook++)

static const struct hook *hook_named(const char *name) {
    bool cuda = name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
    if (cuda || (name[0] == 'n' && name[1] == 'v' && name[2] == 'm'))
        FOR_EACH_HOOK (hook)
            if (same_text(hook->name, name))
                return hook;
    return NULL;
}

static void *look_up_hooked(void *handle, const struct hook *hook) {
    void *theirs = library_find(hook->library, false) ? PEEK(*hook->theirs) : NULL;
    if (theirs && handle == RTLD_NEXT)
        return hook->ours;
    void *found = PEEK(real_dlsym)(handle, hook->name);
    /* Without us there would be somebody else's, or none. Old glibc sets no dlerror for RTLD_NEXT,
     * so a name that cannot exist does that. */
    if (found == hook->ours && !theirs) {
        char absent[96];
        snprintf(absent, sizeof absent, "%s ", hook->name);
        return PEEK(real_dlsym)(RTLD_NEXT, hook->name) ?: PEEK(real_dlsym)(handle, absent);
    }
    return found && found == theirs ? hook->ours : found;
}

EXPORT void *dlsym(void *restrict handle, const char *restrict name) {
    find_real_dlsym();
    const struct hook *hook = hook_named(name);
    if (hook)
        return look_up_hooked(handle, hook);
    /* A jump, not a call: the real one answers RTLD_NEXT and RTLD_DEFAULT by its return address. */
    JUMP return PEEK(real_dlsym)(handle, name);
}

static void swap_for_hook(const char *name, int version, void **address) {
    /* No NVIDIA driver gives two exports one address. If one did, the later form is the wider. */
    const struct hook *found = NULL;
    FOR_EACH_HOOK (hook)
        if (*address == PEEK(*hook->theirs) && (!found || !strstr(hook->name, "_pt")))
            found = hook;
    /* An older hook would have the wrong signature, so an unknown form has to pass through. */
    static atomic_bool warned;
    if (found)
        *address = found->ours;
    else if (hook_named(name) && !atomic_exchange(&warned, true))
        complain("this form of %s (CUDA %d) is unknown and is not limited: upgrade vcuda", name,
                 version);
}

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags) {
    TRY(DRIVER(cuGetProcAddress, name, address, version, flags));
    if (*address)
        swap_for_hook(name, version, address);
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    TRY(DRIVER(cuGetProcAddress_v2, name, address, version, flags, status));
    if (*address)
        swap_for_hook(name, version, address);
    return CUDA_SUCCESS;
}
