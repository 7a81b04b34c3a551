"""Asking cuGetProcAddress for everything, and telling whose each answer is."""

import ctypes
import re

VERSIONS = [2000, 3020, 4000, 7000, *(1000 * a + 10 * b for a in range(9, 14) for b in range(10))]


def plain_name(export):
    """What cuGetProcAddress calls it."""
    return re.sub(r"(_v\d)?(_pt[sd][sz])?$", "", export)


def owner(address):
    """The file and the export at an address."""
    found = (ctypes.c_char_p * 4)()
    if not address or not ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found):
        return None
    return "ours" if b"libvcuda" in found[0] else "theirs", found[2] and found[2].decode()


def look_up_all(_, names):
    library, answers = ctypes.CDLL("libcuda.so.1"), {}
    for form in ("cuGetProcAddress", "cuGetProcAddress_v2"):
        for name, version, flags in [(n, v, f) for n in names for v in VERSIONS for f in (0, 1, 2)]:
            address, status = ctypes.c_void_p(), ctypes.c_int()
            arguments = (
                ctypes.byref(address),
                version,
                ctypes.c_uint64(flags),
                ctypes.byref(status),
            )
            code = library[form](name.encode(), *arguments)
            answers[form, name, version, flags] = (code, status.value, address.value)
    owners = {address: owner(address) for address in {answer[2] for answer in answers.values()}}
    return {
        key: (code, status, owners[address]) for key, (code, status, address) in answers.items()
    }
