"""A card's profile: the figures that make the simulated card behave like it.

It is a JSON object, as the kit for real cards writes it:
{"version": 1, "name": "NVIDIA H100", "multiprocessors": 132, "model": {"slice_ns": 2048000}}
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vcuda.common.errors import FormatError, UserError, check_version
from vcuda.common.sizes import GIB, KIB, MIB
from vcuda.simulator.node import Model

PROFILE_VERSION = 1
LARGEST_FILE = 64 * KIB
_MULTIPROCESSORS = range(1, 1025)
_LONGEST_NS = 60 * 10**9
_FIX = "give plain, h100, or the profile.json that the kit for real cards wrote"


@dataclass(frozen=True)
class Profile:
    name: str
    model: Model
    multiprocessors: int


# The middle of each published range. No source gives the cost of a switch or of a query.
H100 = Profile(
    "H100",
    Model(
        slice_ns=1_024_000,
        switch_ns=50_000,
        launch_ns=4_100,
        launch_ex_ns=6_700,
        start_ns=6_400,
        gap_ns=1_400,
        event_ns=4_250,
        query_ns=1_000,
        nvml_ns=4_500_000,
        context_bytes=560 * MIB,
    ),
    multiprocessors=132,
)
BUILT_IN = {"plain": Profile("plain card", Model(), multiprocessors=80), "h100": H100}


def find_profile(name: str) -> Profile:
    """A built-in profile, or the one in that file."""
    return BUILT_IN.get(name) or load_profile(name)


def load_profile(path: Path | str) -> Profile:
    """Fields that it lacks keep the Model's defaults. Those of a later release are ignored."""
    document = _read(Path(path))
    check_version(str(path), _whole(path, document, "version", range(2**31)), PROFILE_VERSION)
    name, given = document.get("name"), document.get("model")
    if not isinstance(name, str) or not isinstance(given, dict):
        raise FormatError(f'{path} needs a text as "name" and an object as "model"', _FIX)
    fields: dict[str, Any] = {
        field: type(default)(_whole(path, given, field, _range_of(field, default)))
        for field, default in dataclasses.asdict(Model()).items()
        if field in given
    }
    multiprocessors = _whole(path, document, "multiprocessors", _MULTIPROCESSORS)
    return Profile(name, Model(**fields), multiprocessors)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})", _FIX) from None
    if len(data) > LARGEST_FILE:
        raise FormatError(f"{path} is larger than a profile's {LARGEST_FILE // KIB} KiB", _FIX)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON ({error})", _FIX) from None
    if not isinstance(document, dict):
        raise FormatError(f"{path} is not a JSON object", _FIX)
    return document


def _range_of(field: str, default: int) -> range:
    if isinstance(default, bool):
        return range(2)
    if field in ("slice_ns", "sample_ns"):  # the simulated card advances by these periods
        return range(1000, _LONGEST_NS + 1)
    if field.endswith("_ns"):
        return range(_LONGEST_NS + 1)
    return range(16 * GIB + 1) if field.endswith("_bytes") else range(2**31)


def _whole(path: Path | str, values: dict[str, Any], key: str, allowed: range) -> int:
    value = values.get(key)
    if not isinstance(value, int) or int(value) not in allowed:
        found = json.dumps(value)[:30] if key in values else "missing"
        raise FormatError(
            f"{path}: {key} is {found}", f"give a whole number from {allowed[0]} to {allowed[-1]}"
        )
    return value
