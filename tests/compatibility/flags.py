"""The commands and their flags, read from the parser that each builds on its way to `--help`."""

import argparse
import enum
import importlib
import os
import sys
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from unittest import mock

from tests.released import ROOT

# These are reached without a subparser, or without a script.
_OTHER_COMMANDS = ("gpu-admission simulate", "manager.demo", "vcuda.workload")
_TAKES_NO_FLAGS = "gpushare-sche-extender"  # it would start, whatever its arguments
_ONE_OR_NONE = "?"


class _HelpAskedError(Exception):
    pass


def facts(root: Path) -> Iterator[tuple[str, Iterator[tuple[str, str, str]]]]:
    for command in (*_scripts(root), *_OTHER_COMMANDS):
        for words, parser in _with_verbs(command, _parser(root, command)):
            yield words, parser_facts(parser)


def parser_facts(parser: argparse.ArgumentParser) -> Iterator[tuple[str, str, str]]:
    yield "-", "requires", " ".join(_required(parser))
    for name, action in _arguments(parser).items():
        yield name, "takes", " ".join(_traits(action))


def _scripts(root: Path) -> dict[str, str]:
    return tomllib.loads((root / "pyproject.toml").read_text())["project"]["scripts"]


def _with_verbs(
    command: str, parser: argparse.ArgumentParser
) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    yield command, parser
    for verb, inner in _verbs(parser).items():
        yield from _with_verbs(f"{command} {verb}", inner)


def _verbs(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return next((a.choices for a in parser._actions if a.nargs == argparse.PARSER), {})


@cache
def _parser(root: Path, command: str) -> argparse.ArgumentParser:
    """Raises LookupError if there is no such command."""
    program, *verbs = command.split()
    module, function = (f"{program}:main" if "." in program else _scripts(root)[program]).split(":")
    main = getattr(importlib.import_module(module), function)
    if program == _TAKES_NO_FLAGS:
        return argparse.ArgumentParser(add_help=False)

    def stop(parser: argparse.ArgumentParser, *_: object) -> None:
        raise _HelpAskedError(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", stop),
        mock.patch.object(sys, "argv", [program, *verbs, "--help"]),
        mock.patch.dict(os.environ, clear=True),  # some defaults come from there
    ):
        try:
            main()
        except _HelpAskedError as asked:
            (parser,) = asked.args
        except SystemExit:
            raise LookupError(command) from None
    if verbs and not parser.prog.endswith(verbs[-1]):
        raise LookupError(command)
    return parser


def _arguments(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Flags by each of their spellings, and other arguments by their place, as `#1`."""
    actions = [action for action in parser._actions if action.nargs != argparse.PARSER]
    found = {flag: action for action in actions for flag in action.option_strings}
    positional = (action for action in actions if not action.option_strings)
    return found | {f"#{place}": action for place, action in enumerate(positional, 1)}


def _required(parser: argparse.ArgumentParser) -> list[str]:
    arguments = _arguments(parser).items()  # Python versions differ on whether a remainder is
    return [name for name, one in arguments if one.required and one.nargs != argparse.REMAINDER]


def _traits(action: argparse.Action) -> Iterator[str]:
    """What a caller may rely on. A later release may add to these."""
    if action.nargs in (0, _ONE_OR_NONE):
        yield "nothing"
    if action.nargs != 0:
        yield "value" if action.nargs in (None, _ONE_OR_NONE) else "values"
        yield from (f"choice={choice}" for choice in action.choices or ())
    default = action.default.value if isinstance(action.default, enum.Enum) else action.default
    if action.help != argparse.SUPPRESS and default not in (argparse.SUPPRESS, None):
        yield f"default={default:g}" if type(default) is float else f"default={default}"


def problem(command: str, name: str, aspect: str, detail: str) -> str | None:
    try:
        return parser_problem(_parser(ROOT, command), name, aspect, detail)
    except (LookupError, ImportError, AttributeError):
        return "the command is gone"


def parser_problem(
    parser: argparse.ArgumentParser, name: str, aspect: str, detail: str
) -> str | None:
    if aspect == "requires":
        added = [one for one in _required(parser) if one not in detail.split()]
        return f"now requires {' '.join(added)}" if added else None
    if (action := _arguments(parser).get(name)) is None:
        return "is gone"
    now = list(_traits(action))
    if action.choices and "choice=" not in detail:
        return "took any value and takes only some"
    relied_on = [t for t in detail.split() if action.choices or not t.startswith("choice=")]
    return None if set(relied_on) <= set(now) else f"took {detail} and takes {' '.join(now)}"
