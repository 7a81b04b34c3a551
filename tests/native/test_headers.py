"""NVIDIA's cuda.h declares no way to take memory or card time that nobody has thought about."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from native import build
from tests.native.addresses import plain_name
from tests.native.programs import symbols
from vcuda.common.libraries import INTERPOSER

TELLING = re.compile(
    "Alloc|Create|Launch|Load|Instantiate|Upload|Memcpy|Memset|Cpy|Import|Map|Bind|Retain|Open"
    "|Register|Prefetch|Add(?!ress)|Reserve|Limit|Resize|Grow|Decompress|Clone|Restore|Batch|Wait"
)
REASONS = tomllib.loads(Path(__file__).with_name("harmless_calls.toml").read_text())
HARMLESS = {name for names in REASONS.values() for name in names.split()}


@pytest.fixture(scope="module")
def declared():
    """Every form of every call, as the library's own build sees the header."""
    source = build.NATIVE / "interposer" / "core" / "driver.c"
    command = [sys.executable, "-m", "ziglang", "cc", "-E", "-P", *build.c_flags(), source]
    return set(
        re.findall(r"\bCUresult\s+(cu[A-Z]\w+)\s*\(", subprocess.check_output(command, text=True))
    )


def unaccounted(declared):
    hooked = symbols(INTERPOSER)[0]
    families = {plain_name(name) for name in hooked}
    return {
        name
        for name in declared - hooked - HARMLESS
        if plain_name(name) in families
        or (TELLING.search(name) and plain_name(name) not in HARMLESS)
    }


def test_each_allocating_or_launching_call_is_hooked_or_listed_as_harmless(declared):
    assert len(declared) > 600
    assert unaccounted(declared) == set()


def test_a_new_call_or_a_new_form_would_be_noticed(declared):
    new = {"cuMemAllocHuge", "cuLaunchKernel_v2", "cuMemFree_v3", "cuMemsetD8_v3"}
    assert unaccounted(declared | new) == new


def test_the_list_of_harmless_calls_is_current(declared):
    assert declared - symbols(INTERPOSER)[0] >= HARMLESS
