"""Errors that a user can fix, and how they and other people's text reach a terminal."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class UserError(Exception):
    """One line that names the cause and the fix. A caller with a better fix takes `cause`."""

    exit_status = 2

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.fix = cause, fix


class FormatError(UserError):
    """Something stored or sent is damaged, or of a version that this release does not know."""


class UnknownVersionError(FormatError):
    pass


def check_version(what: str, found: int, known: int, *, oldest: int = 1) -> None:
    """A release reads every version from the first to the newest that it knows."""
    if not oldest <= found <= known:
        raise UnknownVersionError(
            f"{what} has version {found} and this release reads {known}",
            "use the release that wrote it, or a later one",
        )


def printable(text: str) -> str:
    """The text with line breaks and control characters escaped, so that it stays text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def exit_on_user_error(main: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a command end with one line and its status on a UserError, and quietly on Ctrl-C."""

    @functools.wraps(main)
    def command(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return main(*args, **kwargs)
        except UserError as error:
            print(f"{Path(sys.argv[0]).name}: {printable(str(error))}", file=sys.stderr)
            raise SystemExit(error.exit_status) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None

    return command
