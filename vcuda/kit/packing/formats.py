"""The kit's `vcuda._formats`: as much of cffi as vcuda uses, made of ctypes.

The structs come from `_formats.json`, which `build.py` writes from the real module. A pointer to a
struct is here the struct itself, as a view of the same memory. Any other pointer is an integer.
"""

import ctypes
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any


class _Struct(ctypes.Structure):
    def __setattr__(self, name: str, value: Any) -> None:
        """As in cffi, a list fills an array, a dict fills a struct, and a wrong name fails."""
        field = getattr(self, name)
        if isinstance(value, dict):
            for key, item in value.items():
                setattr(field, key, item)
        elif isinstance(value, list):
            field[: len(value)] = value
        else:
            super().__setattr__(name, value)


class _Interface:
    def __init__(self, structs: dict[str, Any]) -> None:
        self._structs = structs
        self._types: dict[str, Any] = {}

    def sizeof(self, name: str) -> int:
        return ctypes.sizeof(self._type(name))

    def offsetof(self, name: str, field: str) -> int:
        return int(getattr(self._type(name), field).offset)

    def new(self, pointer: str) -> Any:
        return self._type(pointer.removesuffix(" *"))()

    def cast(self, name: str, value: Any) -> Any:
        address = value if isinstance(value, int) else ctypes.addressof(value)
        if name.startswith("struct "):
            return self._type(name.removesuffix(" *")).from_address(address)
        if name not in ("uintptr_t", "char *"):
            raise NotImplementedError(f"a cast to {name}")
        return address

    def from_buffer(self, pointer: str, buffer: Any) -> Any:
        """By address, since a view that ctypes knew of would keep an mmap from being closed."""
        return self.cast(pointer, ctypes.c_char.from_buffer(buffer))

    def release(self, _: Any) -> None:
        """`from_buffer` holds nothing."""

    def addressof(self, struct: Any) -> Any:
        return struct

    def buffer(self, struct: Any) -> memoryview:
        return memoryview((ctypes.c_ubyte * ctypes.sizeof(struct)).from_buffer(struct)).cast("B")

    def memmove(self, struct: Any, data: bytes, size: int) -> None:
        self.buffer(struct)[:size] = data[:size]

    def string(self, text: bytes) -> bytes:
        """ctypes has already cut a char array at its first zero."""
        return text

    def _type(self, described: Any) -> Any:
        if isinstance(described, list):
            return self._type(described[0]) * described[1]
        if described not in self._structs:
            return getattr(ctypes, described)
        if described not in self._types:
            size, fields = (self._structs[described][key] for key in ("size", "fields"))
            typed = [(name, self._type(kind)) for name, _, kind in fields]
            struct: Any = type(described, (_Struct,), {"_fields_": typed})
            moved = any(getattr(struct, name).offset != offset for name, offset, _ in fields)
            if moved or ctypes.sizeof(struct) != size:
                raise TypeError(f"ctypes lays out {described} differently from the C compiler")
            self._types[described] = struct
        return self._types[described]


_described = json.loads(Path(__file__).with_suffix(".json").read_text())
ffi = _Interface(_described["structs"])
lib = SimpleNamespace(
    **{
        name: value.encode() if isinstance(value, str) else value
        for name, value in _described["constants"].items()
    }
)
