"""`python -m vcuda.kit.packing.build FILE` packs this build of vcuda as the kit."""

import json
import platform
import sys
import zipfile
from pathlib import Path
from typing import Any

import pynvml

import vcuda
from vcuda._formats import ffi, lib
from vcuda.common.libraries import INTERPOSER, SIMULATED_CUDA, SIMULATED_NVML

_HERE = Path(__file__).resolve().parent
_SIGNED = ("int", "long", "short", "signed")


def describe_formats() -> dict[str, Any]:
    """The constants and structs of native/include, as the C compiler laid them out."""
    constants = {name: getattr(lib, name) for name in dir(lib)}
    structs = [ffi.typeof(f"struct {name}") for name in ffi.list_types()[1]]
    return {
        "constants": {
            name: value if isinstance(value, int) else ffi.string(value).decode()
            for name, value in constants.items()
        },
        "structs": {
            struct.cname: {
                "size": ffi.sizeof(struct),
                "fields": [[name, f.offset, _describe(f.type)] for name, f in struct.fields],
            }
            for struct in structs
        },
    }


def _describe(kind: Any) -> Any:
    """A struct's name, the name of a ctypes type, or for an array [item, length]."""
    if kind.kind == "array":
        return [_describe(kind.item), kind.length]
    if kind.kind == "struct":
        return kind.cname
    if kind.cname in ("char", "float", "double"):
        return f"c_{kind.cname}"
    return f"c_{'' if kind.cname.startswith(_SIGNED) else 'u'}int{8 * ffi.sizeof(kind)}"


def build(output: Path) -> None:
    root = Path(vcuda.__file__).resolve().parents[1]
    libraries = [INTERPOSER, SIMULATED_CUDA, SIMULATED_NVML]
    sources = root.glob("vcuda/**/*.py")
    files = {str(path.relative_to(root)): path for path in sorted([*sources, *libraries])}
    files |= {
        "__main__.py": _HERE / "unpack.py",
        "vcuda/_formats.py": _HERE / "formats.py",
        "pynvml.py": Path(pynvml.__file__),  # its licence is at its top
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("wb") as file:
        file.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for name, path in files.items():
                archive.write(path, name)
            archive.writestr("vcuda/_formats.json", json.dumps(describe_formats()))
            archive.writestr("processor", platform.machine())
    output.chmod(0o755)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
