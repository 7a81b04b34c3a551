"""Every name, struct and flag of the release still works, and the check of that can fail."""

import argparse
import importlib
import sys

import pytest

from tests.compatibility import flags, names, surface
from tests.compatibility.surface import FROZEN, Fact, broken, parse


def test_all_that_the_release_offered_is_still_offered():
    assert broken(parse(FROZEN.read_text())) == []


def test_the_frozen_list_is_the_releases_own():
    """So a failure of the test above cannot be mended by editing the list."""
    assert FROZEN.read_text().splitlines() == surface.describe_the_release().splitlines()


SAMPLE = """
import enum
from typing import NamedTuple

KEY = "vcuda.io/key"
SECONDS = 5

def place(pod, node, unit=1024, *more, claim=False): ...

async def serve(port): ...

class NoRoomError(ValueError): ...

class Role(enum.Enum):
    APP = "app"

class Usage(NamedTuple):
    core: int
    memory: int

class Books:
    def __init__(self, policy):
        self.grants = {}

    def release(self, uid): ...
"""


@pytest.fixture
def broken_by(tmp_path, monkeypatch):
    """Freezes SAMPLE, edits it, and returns the names that the check objects to."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "sample").mkdir()
    source = tmp_path / "sample" / "__init__.py"

    def check(old, new):
        assert SAMPLE.count(old) == 1
        source.write_text(SAMPLE)
        importlib.invalidate_caches()
        ((module, found),) = names.facts(tmp_path, ("sample",))
        facts = [Fact("import", module, *fact) for fact in found]
        source.write_text(SAMPLE.replace(old, new))
        del sys.modules["sample"]
        return {fact.name for fact in facts if broken([fact])}

    yield check
    del sys.modules["sample"]


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("SECONDS = 5", "", "SECONDS"),
        ("SECONDS = 5", "SECONDS = '5s'", "SECONDS"),
        ("vcuda.io/key", "vcuda.io/other", "KEY"),
        ("def place", "def put", "place"),
        ("pod, node,", "node, pod,", "place"),
        ("pod, node,", "pod, host,", "place"),
        ("pod, node,", "pod, node, /,", "place"),
        ("unit=1024,", "cards=None, unit=1024,", "place"),
        ("unit=1024", "unit", "place"),
        ("unit=1024", "unit=1", "place"),
        ("*more,", "*,", "place"),
        (", claim=False", "", "place"),
        ("claim=False", "claim=False, clock", "place"),
        ("async def", "def", "serve"),
        ("serve(port)", "serve(*, port)", "serve"),
        ("(ValueError)", "(Exception)", "NoRoomError"),
        ('APP = "app"', 'APP = "main"', "Role"),
        ("memory: int", "memory: int\n    count: int = 1", "Usage"),
        ("self, policy", "self, policy, state", "Books"),
        ("self.grants", "self._grants", "Books"),
        ("def release", "def unprepare", "Books.release"),
    ],
)
def test_a_change_that_would_break_a_program_fails(broken_by, old, new, name):
    assert broken_by(old, new) == {name}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SECONDS = 5", "SECONDS = 6\nMINUTES = 1"),
        ("claim=False", "claim=False, clock=None"),
        ("serve(port)", "serve(port=80, host=None)"),
        ("serve(port)", "serve(*arguments, **options)"),
        ('APP = "app"', 'APP = "app"\n    INIT = "init"'),
        ("class NoRoomError(ValueError): ...", "class Full(ValueError): ...\nNoRoomError = Full"),
        ("self.grants = {}", "pass\n\n    @property\n    def grants(self): ..."),
        ("    def release(self, uid): ...", "    def end(self, uid): ...\n    release = end"),
    ],
)
def test_an_addition_or_an_alias_passes(broken_by, old, new):
    assert broken_by(old, new) == set()


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ({}, True),
        ({"choices": ["turns", "cap", "off"]}, True),
        ({"choices": None}, True),
        ({"nargs": "?"}, True),
        ({"choices": ["turns"]}, False),
        ({"default": "cap"}, False),
        ({"required": True}, False),
        ({"nargs": 2}, False),
    ],
)
def test_a_flag_may_take_more_than_it_did_and_never_less(change, passes):
    old, new = argparse.ArgumentParser(), argparse.ArgumentParser()
    settings = {"choices": ["turns", "cap"], "default": "turns"}
    old.add_argument("--policy", **settings)
    new.add_argument("--policy", **settings | change)
    new.add_argument("--added")
    assert passes != any(flags.parser_problem(new, *fact) for fact in flags.parser_facts(old))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[import vcuda.sizes]", "[import vcuda.amounts]"),
        ("VCUDA_QUOTA_VERSION is 1", "VCUDA_QUOTA_VERSION is 0"),
        ("VCUDA_QUOTA_NAME is", "VCUDA_LIMITS_NAME is"),
        ("vcuda_turn_slot layout 48", "vcuda_turn_slot layout 40"),
        ("vcuda_message layout", "vcuda_packet layout"),
        ("24:core:uint32_t 28:core_limit", "28:core:uint32_t 24:core_limit"),
        ("[run kubectl-vcuda]", "[run kubectl-gpu]"),
        ("[run vcuda top]", "[run vcuda watch]"),
        ("[run gpu-admission simulate]", "[run gpu-admission replay]"),
        ("--pprofAddress takes", "--profile takes"),
        ("--once takes nothing", "--once takes value"),
    ],
)
def test_what_todays_code_lacks_is_noticed(old, new):
    frozen = FROZEN.read_text()
    differing = set(parse(frozen.replace(old, new))) - set(parse(frozen))
    assert differing and len(broken(differing)) == len(differing)
