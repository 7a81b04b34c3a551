"""Objects that are hard to read: text from all of Unicode, and values on which a parser raises."""

import random
import sys
import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache

import msgspec

from tests.fakes import objects
from tests.fakes.objects import Json
from vcuda.kube import client, decoding, watch

TRAP = "a parser raises on this"
CORE_LIMIT = "tencent.com/vcuda-core-limit"
INIT_CARDS = "vcuda.io/init-cards"
FOREIGN = "scheduler.framework.gpushare.allocation"
WISHES = {
    CORE_LIMIT: "80",
    "vcuda.io/policy": "binpack",
    "vcuda.io/card-models": "T4,A10",
    "vcuda.io/exclude-card-models": "A100",
    "vcuda.io/card-uuids": "GPU-0,GPU-1",
    "vcuda.io/exclude-card-uuids": "GPU-9",
}


def every_annotation(node: str) -> dict[str, str]:
    """A sound value for each annotation that we read on a pod, which name card 1."""
    return WISHES | {
        objects.CARDS_0: "1",
        objects.IDX: "1",
        objects.ASSIGNED: "true",
        "ALIYUN_COM_GPU_MEM_ASSIGNED": "true",
        objects.PREDICATE_NODE: node,
        objects.PREDICATE_TIME: str(time.time_ns()),
        INIT_CARDS: '{"version":1,"containers":{"init":[1]}}',
        FOREIGN: '{"0":{"1":2}}',
    }


class _Trap:
    """Stands for a bug that is yet to be found: it can be compared, but not parsed or printed."""

    def __repr__(self) -> str:
        raise RuntimeError("a bug\x1b[2J")


def lay_traps(patch: Callable[[object, str, object], None] = setattr) -> None:
    """From now on, TRAP in a map of an object from the API server makes its parser raise."""
    for module in (client, watch):
        patch(module, "decode", lambda data, kind: trapped(decoding.decode(data, kind)))


def trapped(value):
    if isinstance(value, dict):
        value.update({key: _Trap() for key, inner in value.items() if inner == TRAP})
    elif isinstance(value, list | msgspec.Struct):
        for inner in value if isinstance(value, list) else msgspec.structs.astuple(value):
            trapped(inner)
    return value


@cache
def kinds_of_character() -> list[list[str]]:
    """All of Unicode, grouped by what parsers can tell apart."""
    found = defaultdict(list)
    for one in map(chr, range(sys.maxunicode + 1)):
        found[unicodedata.category(one), one.isascii(), one.isspace(), one.isdigit()].append(one)
    return list(found.values())


def odd_text(chance: random.Random, sound: str) -> str:
    """`sound` after a few edits. Each kind of character is as likely as another.

    Otherwise the few spaces, digits and controls would be lost among a million others.
    """
    text = list(sound)
    for _ in range(chance.randint(1, 3)):
        place = chance.choice((0, len(text), chance.randint(0, len(text))))
        piece = chance.choice(chance.choice(kinds_of_character()))
        if chance.random() < 0.2:
            piece = chance.choice("0123456789") * chance.choice((1, 20, 400, 4299, 5000))
        text[place : place + chance.choice((0, 0, 1))] = [piece]
    return "".join(text)


def with_odd_text(chance: random.Random, sound: dict[str, str]) -> Json:
    odd = chance.sample(list(sound), min(len(sound), 2))
    return sound | {key: odd_text(chance, sound[key]) for key in odd}
