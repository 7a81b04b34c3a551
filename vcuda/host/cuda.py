"""The CUDA driver API through ctypes, for programs that must run wherever the driver is."""

import ctypes
import enum
import re
from typing import Any

from vcuda.common.errors import UserError

OUT_OF_MEMORY = 2
NOT_READY = 600
NOT_SUPPORTED = 801
_LOOKUP_VERSION = 12000
_PER_THREAD_FLAG = 2


class Lookup(enum.Enum):
    """The ways in which a program finds a driver call."""

    DLSYM = "dlsym"
    SYMBOLS = "linked symbols"
    PROC_ADDRESS = "cuGetProcAddress"


class CudaError(Exception):
    def __init__(self, call: str, code: int) -> None:
        super().__init__(call, code)
        self.call, self.code = call, code

    def __str__(self) -> str:
        return f"{self.call} returned CUDA error {self.code}"


class MissingCallError(AttributeError):
    """The driver is too old to have the call."""

    def __init__(self, call: str) -> None:
        super().__init__(f"the driver has no {call}")


class Driver:
    """Calls go by their exported names. Integers are passed as 64 bits, which suits all sizes."""

    def __init__(self, lookup: Lookup = Lookup.DLSYM, *, per_thread: bool = False) -> None:
        mode = ctypes.RTLD_GLOBAL if lookup is Lookup.SYMBOLS else ctypes.RTLD_LOCAL
        try:
            self._library = ctypes.CDLL("libcuda.so.1", mode)
        except OSError as error:
            raise UserError(
                f"cannot load CUDA ({error}): install NVIDIA's driver, or try --simulate"
            ) from None
        if lookup is Lookup.SYMBOLS:
            self._library = ctypes.CDLL(None)
        self._lookup, self._per_thread = lookup, per_thread
        self._functions: dict[str, Any] = {}

    def function(self, name: str) -> Any:
        """Raises MissingCallError if the driver is too old to have it."""
        if name not in self._functions:
            self._functions[name] = self._find(name)
        return self._functions[name]

    def call(self, name: str, *arguments: Any) -> None:
        wide = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        code = self.function(name)(*wide)
        if code:
            raise CudaError(name, code)

    def get(self, name: str, *arguments: Any) -> int:
        """The result of a call whose first parameter points to it."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def open_card(self, device: int = 0) -> int:
        """Make the device's primary context current, and return it."""
        self.call("cuInit", 0)
        context = self.get("cuDevicePrimaryCtxRetain", device)
        self.call("cuCtxSetCurrent", context)
        return context

    def free_and_total(self) -> tuple[int, int]:
        total = ctypes.c_uint64()
        return self.get("cuMemGetInfo_v2", ctypes.byref(total)), total.value

    def _find(self, name: str) -> Any:
        if self._lookup is not Lookup.PROC_ADDRESS:
            forms = [f"{name}_ptsz", f"{name}_ptds"] if self._per_thread else []
            for form in (*forms, name):
                if hasattr(self._library, form):
                    return self._library[form]
            raise MissingCallError(name)
        address = ctypes.c_void_p()
        self._library.cuGetProcAddress_v2(
            re.sub(r"_v\d$", "", name).encode(),
            ctypes.byref(address),
            _LOOKUP_VERSION,
            ctypes.c_uint64(_PER_THREAD_FLAG if self._per_thread else 0),
            None,
        )
        if not address.value:
            raise MissingCallError(name)
        return type(self._library.cuInit)(address.value)
