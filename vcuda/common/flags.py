"""Command lines in the style of the Go daemons that ours replace, and their logging flags."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from vcuda.common.errors import UserError, printable

DEBUG_VERBOSITY = 4

# The spellings that Go's strconv.ParseBool takes.
_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class FlagParser(argparse.ArgumentParser):
    """Takes one dash or two, `_` for `-`, `=value` or a separate value; the last repeat wins."""

    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **options)
        self._bare_values: dict[str, str] = {}

    def add_switch(self, flag: str, *, default: bool = False, help: str) -> None:
        """A boolean: bare, `=true` or `=false`."""
        self._bare_values[flag] = "true"
        self.add_argument(
            flag, type=_boolean, nargs="?", default=default, metavar="true|false", help=help
        )

    def add_version(self, version: str) -> None:
        """`--version` and `--version=raw` print it and exit."""

        class PrintVersion(argparse.Action):
            def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
                print(parser.prog, version)
                parser.exit()

        self._bare_values["--version"] = "true"
        self.add_argument(
            "--version", action=PrintVersion, nargs="?", metavar="raw", help="print the version"
        )

    def ignore(self, *flags: str, switches: Sequence[str] = ()) -> None:
        """Accept upstream's flags that mean nothing here, and keep them out of --help."""
        for flag in flags:
            self.add_argument(flag, help=argparse.SUPPRESS)
        for flag in switches:
            self.add_switch(flag, help=argparse.SUPPRESS)

    def add_credential_flags(self) -> None:
        """As kubectl has them."""
        add = self.add_argument
        add("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, or ~/.kube/config")
        add("--context", metavar="NAME", help="default: the kubeconfig's current one")

    def add_logging_flags(self, *, hidden: bool = False) -> None:
        """`-v`, stored as `verbosity`. Logs always go to stderr."""
        meaning = f"log detail; {DEBUG_VERBOSITY} and above log every decision"
        self.add_argument(
            "-v",
            "--v",
            dest="verbosity",
            type=int,
            default=0,
            metavar="LEVEL",
            help=argparse.SUPPRESS if hidden else meaning,
        )
        self.ignore(
            "--stderrthreshold",
            "--vmodule",
            "--log-dir",
            "--log-backtrace-at",
            "--log-flush-frequency",
            switches=("--logtostderr", "--alsologtostderr"),
        )

    def parse(self, arguments: Sequence[str] | None = None) -> argparse.Namespace:
        """Raises UserError. Empty words are dropped: upstream's start script passes one."""
        words = sys.argv[1:] if arguments is None else arguments
        kept = [
            word
            for before, word in zip(["", *words], words, strict=False)
            if word or self._awaits_value(before)
        ]
        return self.parse_intermixed_args([self._normalise(word) for word in kept])

    def _awaits_value(self, word: str) -> bool:
        return self._normalise(word) in self._option_string_actions

    def _normalise(self, word: str) -> str:
        name, equals, value = word.partition("=")
        flag = "--" + name.lstrip("-").replace("_", "-")
        if not name.startswith("-") or flag not in self._option_string_actions:
            return word
        if not equals and flag in self._bare_values:
            return f"{flag}={self._bare_values[flag]}"
        return flag + equals + value

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


def with_environment(arguments: Sequence[str]) -> list[str]:
    """The arguments between $LOG_LEVEL and $EXTRA_FLAGS, as Tencent's images pass them."""
    level = os.environ.get("LOG_LEVEL", "")
    verbosity = [f"--v={level}"] if level.isdecimal() else []
    return [*verbosity, *arguments, *os.environ.get("EXTRA_FLAGS", "").split()]


def is_port(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 6 and int(text) < 1 << 16


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return _BOOLEANS[text.lower()]


class _OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def start_logging(verbosity: int) -> None:
    """Log to stderr. Text from users cannot forge a line or steer the terminal."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLineFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    level = logging.DEBUG if verbosity >= DEBUG_VERBOSITY else logging.INFO
    logging.basicConfig(level=level, handlers=[handler], force=True)
    for library in ("urllib3", "asyncio", "grpc", "kubernetes"):
        logging.getLogger(library).setLevel(logging.WARNING)
