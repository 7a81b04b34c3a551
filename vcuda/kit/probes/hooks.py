"""Whether NVIDIA's own code reaches the library's hooks."""

import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

from vcuda.common.libraries import INTERPOSER
from vcuda.host.cuda import Driver
from vcuda.kit.probes.kernels import BIG_GLOBAL_PTX, RUNTIME_SOURCE
from vcuda.kit.server import Skipped

_VERSIONS = [2000, 3020, 4000, 7000, *(1000 * a + 10 * b for a in range(9, 14) for b in range(10))]
_TOOLKIT = Path("/usr/local/cuda")


def _owner(address: int | None) -> tuple[bool, str]:
    """Whether an address is the library's, and the name of the export there, if any."""
    found = (ctypes.c_char_p * 4)()  # Dl_info: file, base, symbol, address
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
    return INTERPOSER.name.encode() in (found[0] or b""), (found[2] or b"").decode()


def look_ups() -> dict[str, object]:
    """Ask cuGetProcAddress for each hooked name, at every version, after a context is made."""
    Driver().open_card()
    cuda = ctypes.CDLL("libcuda.so.1")

    def is_hooked(name: str) -> bool:
        return hasattr(cuda, name) and _owner(ctypes.cast(cuda[name], ctypes.c_void_p).value)[0]

    mentioned = {name.decode() for name in re.findall(rb"cu[A-Z]\w+", INTERPOSER.read_bytes())}
    names = {re.sub(r"(_v\d)?(_pt[sd][sz])?$", "", name) for name in filter(is_hooked, mentioned)}
    forms = [cuda.cuGetProcAddress, cuda.cuGetProcAddress_v2]
    answers, count = set(), 0
    for form, name, version, flags in itertools.product(forms, names, _VERSIONS, (0, 1, 2)):
        address = ctypes.c_void_p()
        form(name.encode(), ctypes.byref(address), version, ctypes.c_uint64(flags), None)
        if address.value:
            answers.add((name, address.value))
            count += 1
    owners = [(name, *_owner(address)) for name, address in answers]
    escaped = {
        name for name, ours, export in owners if not ours and (not export or is_hooked(export))
    }
    return {"answers": count, "escaped": sorted(escaped)}


def find_shared_runtime() -> str:
    """The libcudart of this Python's packages, or else of the toolkit."""
    found = [path for root in sys.path for path in Path(root).glob("nvidia/*/lib/libcudart.so.1?")]
    found += _TOOLKIT.glob("lib64/libcudart.so.1?")
    if not found:
        raise Skipped("there is no libcudart")
    return str(found[0].absolute())


def compile_static_runtime(architecture: str) -> str:
    nvcc = shutil.which("nvcc") or shutil.which(_TOOLKIT / "bin" / "nvcc")
    if not nvcc:
        raise Skipped("there is no nvcc")
    source, library = Path("runtime.cu").absolute(), Path("runtime.so").absolute()
    source.write_text(RUNTIME_SOURCE)
    flags = [f"-arch={architecture}", "-shared", "-Xcompiler", "-fPIC"]
    subprocess.run([nvcc, *flags, source, "-o", library], check=True)
    return str(library)


_library = functools.cache(ctypes.CDLL)


def _check(code: int) -> None:
    if code:
        raise RuntimeError(f"the runtime returned error {code}")


def make_context(path: str, static: bool) -> None:
    _check(_library(path).make_context() if static else _library(path).cudaFree(None))


def load_big_module(path: str, static: bool) -> None:
    runtime, module, address = _library(path), ctypes.c_void_p(), ctypes.c_void_p()
    if static:
        _check(runtime.launch(1))
    elif hasattr(runtime, "cudaLibraryLoadData"):
        no_options = (None, None, 0)
        _check(runtime.cudaLibraryLoadData(ctypes.byref(module), BIG_GLOBAL_PTX, *no_options * 2))
        _check(runtime.cudaLibraryGetGlobal(ctypes.byref(address), None, module, b"big"))
    else:
        raise Skipped("this libcudart is older than 12.8, and cannot load a module by hand")


def allocate(path: str, static: bool, size: int) -> int:
    """Returns the runtime's error code."""
    runtime, address, wide = _library(path), ctypes.c_void_p(), ctypes.c_size_t(size)
    return int(
        runtime.allocate(wide) if static else runtime.cudaMalloc(ctypes.byref(address), wide)
    )


def launch(path: str, count: int) -> None:
    _check(_library(path).launch(count))


def nvidia_smi(*words: str) -> tuple[int, str]:
    """Its status and output."""
    if not shutil.which("nvidia-smi"):
        raise Skipped("there is no nvidia-smi")
    done = subprocess.run(["nvidia-smi", *words], stdout=subprocess.PIPE, text=True, check=False)
    return done.returncode, done.stdout
