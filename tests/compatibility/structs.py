"""The constants and the layouts of the C headers, as `native._formats` gives them to Python."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULE = "native._formats"
_PADDING = ("spare", "unused")  # fields that a later release may put to use


def facts(_root: Path) -> Iterator[tuple[str, list[tuple[str, str, str]]]]:
    formats = importlib.import_module(MODULE)
    found = [(name, "is", _constant(formats, name)) for name in dir(formats.lib)]
    for name in formats.ffi.list_types()[1]:
        found.append((name, "layout", " ".join(_layout(formats.ffi, name))))
    yield MODULE, found


def _constant(formats: Any, name: str) -> str:
    value = getattr(formats.lib, name)
    return str(value) if isinstance(value, int) else formats.ffi.string(value).decode()


def _layout(ffi: Any, name: str) -> Iterator[str]:
    """The size, then `offset:field:type`."""
    kind = ffi.typeof(f"struct {name}")
    yield str(ffi.sizeof(kind))
    for field_name, field in kind.fields:
        if field_name not in _PADDING:
            yield f"{field.offset}:{field_name}:{field.type.cname.removeprefix('struct ')}"


def problem(module: str, name: str, aspect: str, detail: str) -> str | None:
    formats = importlib.import_module(module)
    try:
        now = [_constant(formats, name)] if aspect == "is" else list(_layout(formats.ffi, name))
    except (AttributeError, formats.ffi.error):
        return "is gone"
    lost = [part for part in detail.split() if part not in now]
    return f"had {' '.join(lost)} and has {' '.join(now)}" if lost else None
