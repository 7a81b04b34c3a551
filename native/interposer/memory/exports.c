/* NVIDIA's kernel driver exports only to an open of /dev/nvidiactl, so all exports have one inode,
 * and a closed export's number soon comes back with that inode. We cannot keep a copy to compare
 * with, since it would keep the memory alive. So each export is tagged with a lock on a byte of its
 * own. The lock belongs to the open file, and goes when that is closed. */
#include "exports.h"
#include "core/basics.h"
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

struct export {
    int descriptor;
    dev_t device;
    ino_t inode;
    int64_t tag; /* the locked byte; 0 if the file takes no lock, and only the inode can tell */
    struct export *next;
};

/* Other processes tag the same file. The clock keeps their bytes apart from ours. */
static int64_t new_tag(void) {
    static _Atomic int64_t made;
    return clock_now() + ++made;
}

void exports_add(struct export **list, int descriptor) {
    exports_forget_closed(list);
    struct stat file;
    struct export *export = fstat(descriptor, &file) ? NULL : malloc(sizeof *export);
    if (!export)
        return;
    struct flock tag = {.l_type = F_RDLCK, .l_start = new_tag(), .l_len = 1};
    bool tagged = fcntl(descriptor, F_OFD_SETLK, &tag) == 0;
    *export =
        (struct export){descriptor, file.st_dev, file.st_ino, tagged ? tag.l_start : 0, *list};
    *list = export;
}

static bool is_open(const struct export *export) {
    struct stat file;
    if (fstat(export->descriptor, &file) || file.st_dev != export->device ||
        file.st_ino != export->inode)
        return false;
    /* F_GETLK asks as the process, so it sees the lock even through the file that holds it. */
    struct flock tag = {.l_type = F_WRLCK, .l_start = export->tag, .l_len = 1};
    return !export->tag || fcntl(export->descriptor, F_GETLK, &tag) || tag.l_type != F_UNLCK;
}

void exports_forget_closed(struct export **list) {
    for (struct export *export; (export = *list);) {
        if (is_open(export)) {
            list = &export->next;
        } else {
            *list = export->next;
            free(export);
        }
    }
}
