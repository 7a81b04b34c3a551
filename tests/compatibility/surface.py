"""What a release offers to programs and scripts, as a list of facts, and which of them still hold.

A fact is a line of `NAME ASPECT DETAIL` under a section, which is a module or a command:

    [import vcuda.sizes]
    parse_size call (text)

released.txt is what `python -m tests.compatibility.surface` prints.
"""

import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tests import released
from tests.compatibility import flags, names, structs

FROZEN = Path(__file__).with_name("released.txt")

# Each has `facts(root)`, which yields sections, and `problem(section, name, aspect, detail)`.
KINDS = {"import": names, "cffi": structs, "run": flags}


class Fact(NamedTuple):
    kind: str
    section: str
    name: str
    aspect: str
    detail: str


def describe(root: Path) -> str:
    """The facts of the checkout at `root`, which must be the one that Python imports."""
    sections = (
        "\n".join([f"[{kind} {section}]", *(" ".join(fact).rstrip() for fact in facts)])
        for kind, module in KINDS.items()
        for section, facts in module.facts(root)
    )
    return "\n\n".join(sections) + "\n"


def describe_the_release() -> str:
    # Only `tests` is today's: the release's own directory of that name must not be found.
    script = (
        "import sys, types; sys.modules['tests'] = tests = types.ModuleType('tests'); "
        f"tests.__path__ = [{str(released.ROOT / 'tests')!r}]; "
        "from tests.compatibility.surface import describe, released; "
        "print(describe(released.tree()), end='')"
    )
    return subprocess.check_output(released.python("-c", script), text=True)


def parse(text: str) -> Iterator[Fact]:
    for heading, *lines in map(str.splitlines, text.split("\n\n")):
        kind, section = heading.strip("[]").split(" ", 1)
        for line in lines:
            name, aspect, detail = f"{line} ".split(" ", 2)
            yield Fact(kind, section, name, aspect, detail.strip())


def broken(facts: Iterable[Fact]) -> list[str]:
    """A line for each fact that does not hold of the code that Python imports."""
    return [
        f"{fact.section} {fact.name}: {problem}"
        for fact in facts
        if (problem := KINDS[fact.kind].problem(*fact[1:]))
    ]


if __name__ == "__main__":
    print(describe_the_release(), end="")
