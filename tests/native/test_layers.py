"""Each of the library's layers includes only its own headers and those of layers below it.

A function cannot be called without its header, so the calls keep the same order.
"""

import re

import pytest

from native.build import NATIVE

MAY_INCLUDE = {
    "hooks": {"memory", "slicing", "report", "core"},
    "memory": {"report", "core"},
    "slicing": {"report", "core"},
    "report": {"core"},
    "core": set(),
}


def upward_includes(root):
    for path in sorted(root.rglob("*.*")):
        layer = path.relative_to(root).parts[0]
        for name in re.findall(r'#\s*include "(.*)"', path.read_text()):
            # Where the compiler looks: beside the file, then at the top.
            found = next((p for p in (path.parent / name, root / name) if p.exists()), None)
            other = found.resolve().relative_to(root).parts[0] if found else layer
            if other != layer and other not in MAY_INCLUDE[layer]:
                yield f"{path.relative_to(root)} includes {name}"


def test_no_layer_includes_one_above_or_beside_it():
    root = NATIVE / "interposer"
    assert {path.name for path in root.iterdir()} == MAY_INCLUDE.keys()
    assert list(upward_includes(root)) == []


@pytest.mark.parametrize("name", ["slicing/slicer.h", "../slicing/slicer.h"])
def test_the_check_can_fail(tmp_path, name):
    for path, text in {"slicing/slicer.h": "", "memory/cap.c": f'#include "{name}"'}.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(text)
    assert list(upward_includes(tmp_path.resolve())) == [f"memory/cap.c includes {name}"]
