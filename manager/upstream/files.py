"""Tencent's --extra-config and --volume-config files."""

import json
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from vcuda.common.errors import UserError

T = TypeVar("T")

# These came with upstream's image, so a stock command line may name them where they are absent.
_STOCK = {"/etc/gpu-manager/extra-config.json", "/etc/gpu-manager/volume.conf"}


class _Extra(msgspec.Struct):
    devices: list[str] = []


class _Components(msgspec.Struct):
    binaries: list[str] = []
    libraries: list[str] = []


class _Volume(msgspec.Struct):
    components: _Components = msgspec.field(default_factory=_Components)


class _Volumes(msgspec.Struct):
    volume: list[_Volume] = []


def extra_devices(file: str) -> list[Path]:
    config = _read("--extra-config", file, dict[str, _Extra])
    devices = [Path(os.path.normpath(path)) for path in config.get("default", _Extra()).devices]
    for device in devices:
        if Path("/dev") not in device.parents:
            raise UserError(f"--extra-config names {device}; name only devices under /dev")
    return devices


def extra_driver_files(file: str) -> list[str]:
    """Programs by name, and libraries by the start of theirs."""
    parts = [volume.components for volume in _read("--volume-config", file, _Volumes).volume]
    names = sorted({name for part in parts for name in part.binaries + part.libraries})
    for name in names:
        if not name or "/" in name or not name.isprintable():
            raise UserError(f"--volume-config names {name[:80]!r}; give file names, not paths")
    return names


def _read(flag: str, file: str, kind: type[T]) -> T:
    try:
        is_absent = not file or (file in _STOCK and not Path(file).exists())
        # Python's reader takes whatever encoding an editor chose.
        return msgspec.convert({} if is_absent else json.loads(Path(file).read_bytes()), kind)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"cannot read {flag} {file} ({error}); correct or drop it") from None
