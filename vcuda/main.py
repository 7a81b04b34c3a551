"""The `vcuda` command. Each verb imports what it needs, so that `run` starts quickly."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path
from typing import NoReturn

from vcuda import __version__, doctor, run
from vcuda.errors import UserError, exit_on_user_error
from vcuda.simulator import DEFAULT_CARDS
from vcuda.sizes import parse_size
from vcuda.tenants import NODE_STATE_DIRECTORY


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}: see `{self.prog} --help`")


def _percent(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,3}", text) or not 1 <= int(text) <= 100:
        raise argparse.ArgumentTypeError(f"{text[:20]!r} is not a whole percent from 1 to 100")
    return int(text)


def _device(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,3}", text):
        raise argparse.ArgumentTypeError(f"{text[:20]!r} is not a card's number, such as 0")
    return int(text)


def _devices(text: str) -> list[int]:
    return list(dict.fromkeys(map(_device, text.split(","))))


def _add_simulate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulate",
        nargs="?",
        const="",
        metavar="CARDS",
        help=f"use simulated cards ({DEFAULT_CARDS} unless given)",
    )


def _run(arguments: argparse.Namespace) -> None:
    if not arguments.command:
        raise UserError("there is no command to run: put it after `--`")
    if (arguments.core_limit or 100) < arguments.core:
        raise UserError("--core-limit is below --core: raise it, or leave it out")
    limits = run.Limits(arguments.core, arguments.memory, arguments.core_limit, arguments.device)
    run.run(arguments.command, limits, arguments.simulate)


def _top(arguments: argparse.Namespace) -> None:
    from vcuda import top

    directories = [arguments.state_dir or run.state_directory()]
    if arguments.state_dir and not os.access(arguments.state_dir, os.R_OK | os.X_OK):
        raise UserError(f"cannot read {arguments.state_dir}: check the path, or run as root")
    if not arguments.state_dir and not os.environ.get(run.STATE_VARIABLE):
        directories.append(NODE_STATE_DIRECTORY)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    run.sweep(directories[0])
    top.show(directories, once=arguments.once, as_json=arguments.json)


def _selftest(arguments: argparse.Namespace) -> None:
    from vcuda.selftest import command

    if not 1 <= arguments.seconds <= 600:
        raise UserError("--seconds is out of range: give 1 to 600")
    command.run(arguments.device, arguments.seconds, arguments.simulate, arguments.json)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("vcuda", description="Fractional NVIDIA GPUs, with quotas that hold.")
    parser.add_argument("--version", action="version", version=f"vcuda {__version__}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    verb = verbs.add_parser(
        "run",
        help="run a command and its children under a quota",
        usage="vcuda run --core N --memory SIZE [options] -- COMMAND...",
        epilog=f"Tenants that share {run.STATE_VARIABLE} take turns on a card.",
    )
    verb.set_defaults(verb=_run)
    verb.add_argument(
        "--core", type=_percent, required=True, metavar="N", help="percent of each card's time"
    )
    verb.add_argument(
        "--memory", type=parse_size, required=True, metavar="SIZE", help="on each card: 7.5GiB"
    )
    verb.add_argument(
        "--core-limit", type=_percent, metavar="N", help="percent to use while the card is idle"
    )
    verb.add_argument(
        "--device", type=_devices, metavar="I,...", help="cards as NVML numbers them (default all)"
    )
    _add_simulate(verb)
    verb.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    verb = verbs.add_parser("top", help="show quota beside use")
    verb.set_defaults(verb=_top)
    verb.add_argument("--once", action="store_true", help="measure for a second, print and end")
    verb.add_argument("--json", action="store_true", help="print one JSON object a line")
    verb.add_argument(
        "--state-dir",
        type=Path,
        metavar="DIR",
        help=f"default: that of `vcuda run`, and {NODE_STATE_DIRECTORY}",
    )

    verb = verbs.add_parser("selftest", help="check that the limits hold on this card")
    verb.set_defaults(verb=_selftest)
    verb.add_argument("--device", type=_device, default=0, metavar="I", help="default 0")
    verb.add_argument("--seconds", type=float, default=8, help="for each share (default 8)")
    verb.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")
    _add_simulate(verb)

    doctor.add_verb(verbs)
    return parser


@exit_on_user_error
def main() -> None:
    words = sys.argv[1:]
    own = words.index("--") if "--" in words else len(words)
    arguments = _parser().parse_args(words[:own])
    if "command" in arguments:
        arguments.command += words[own if arguments.command else own + 1 :]
    arguments.verb(arguments)


if __name__ == "__main__":
    main()
