"""What a program asked of a card, call by call: read from a launch list or a profiler's trace.

A launch list is a CSV file with the fields of `Launch` as its columns. A trace is what PyTorch's
`export_chrome_trace` writes, and is reduced to the same rows. Either may be gzipped, as `NAME.gz`,
or lie in a zip file, as `launches.zip/NAME.csv`.
"""

import csv
import gzip
import io
import json
import math
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from vcuda.common.errors import UserError
from vcuda.common.sizes import MIB, format_size

CALLS = ("kernel", "memset", "copy", "upload", "download", "wait")

# Limits on a file, after unzipping. A parsed value takes far more memory than its text, so values
# are counted too. Nesting is limited by Python's parser, to 900 levels or more; a trace has five.
LARGEST_FILE = 512 * MIB
MOST_VALUES = 40_000_000
LONGEST_US = 3600e6
_LARGEST_COUNT = 2**63 - 1

_RECORD_LESS = "record fewer steps"
_RECORD_THE_CARD = (
    "record it on a GPU with torch.profiler.profile(activities=[ProfilerActivity.CUDA]), "
    "and save it with export_chrome_trace"
)
# PyTorch's profiler renamed its categories in 1.13. Both spellings are here, in lower case.
_HOST_CATEGORIES = {"cuda_runtime", "cuda_driver", "runtime"}
_CARD_CATEGORIES = {"kernel", "gpu_memset", "memset", "gpu_memcpy", "memcpy"}
_WAITING_CALL = re.compile(r"(cuda|cu|hip)(Device|Thread|Ctx|Stream|Event)Synchronize")
# A launch that takes longer than this was blocked, by a full queue or by loading its kernel.
_LONGEST_LAUNCH_US = 1000


class Launch(NamedTuple):
    """One call. Its host time runs from the previous call's return to its own return, or for a
    call that blocks, to its start."""

    host_us: float
    call: str  # one of CALLS: `copy` is within the card, and `wait` is for all earlier work
    function: int  # a number for the kernel's name; 0 for other calls
    blocks: int  # the size of the kernel's grid; 0 for other calls, or if it is not known
    card_us: float


_WAIT = Launch(0.0, "wait", 0, 0, 0.0)


def read_launches(path: Path | str) -> list[Launch]:
    """The calls in a launch list or a trace, at least one of which uses the card."""
    text = _read_text(Path(path))
    try:
        if re.match(r"\s*[{\[]", text):
            return _reduce(_trace_events(text))
        return _parse_list(text)
    except UserError as error:
        raise UserError(f"{path}: {error.cause}", error.fix) from None


def write_launches(path: Path | str, launches: Iterable[Launch]) -> None:
    """Write a launch list, with times to the nanosecond."""
    opener = gzip.open if Path(path).suffix == ".gz" else open
    with opener(path, "wt", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Launch._fields)
        for host_us, call, function, blocks, card_us in launches:
            kernel = (function, blocks) if call == "kernel" else ("", "")
            writer.writerow((round(host_us, 3), call, *kernel, round(card_us, 3)))


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    if path.parent.suffix == ".zip" and path.parent.is_file():
        with zipfile.ZipFile(path.parent) as archive:
            if path.name not in (names := archive.namelist()):
                raise UserError(
                    f"{path.parent} holds no {path.name}", f"give one of {', '.join(names[:20])}"
                )
            return archive.open(path.name)
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


def _read_text(path: Path) -> str:
    try:
        with _open(path) as file:
            data = file.read(LARGEST_FILE + 1)
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error, RuntimeError) as error:
        raise UserError(
            f"cannot unzip {path} ({error})", "copy it again, or if it is not zipped, drop `.gz`"
        ) from None
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})", "check the path") from None
    if len(data) > LARGEST_FILE:
        raise UserError(f"{path} holds more than {format_size(LARGEST_FILE)}", _RECORD_LESS)
    if sum(map(data.count, b",[{")) > MOST_VALUES:
        raise UserError(f"{path} holds more than {MOST_VALUES:,} values", _RECORD_LESS)
    return data.decode("utf-8-sig", errors="replace")


# ---- Launch lists


def _parse_list(text: str) -> list[Launch]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    try:
        header = [name.lower() for name in next(rows, [])]
        if any(header.count(name) != 1 for name in Launch._fields):
            raise UserError(
                f"the header is {','.join(header)[:60]!r}",
                f"give a PyTorch profiler trace, or UTF-8 that starts {','.join(Launch._fields)}",
            )
        launches = [_parse_row(header, row) for row in rows]
    except csv.Error as error:
        raise UserError(f"line {reader.line_num} is not CSV ({error})", "mend it") from None
    except UserError as error:
        raise UserError(f"line {max(reader.line_num, 1)}: {error.cause}", error.fix) from None
    if all(launch.call == "wait" for launch in launches):
        raise UserError("no row uses the card", "add one, such as 5.0,kernel,0,128,20.0")
    return launches


def _parse_row(header: list[str], row: list[str]) -> Launch:
    if len(row) != len(header):
        raise UserError(
            f"it has {len(row)} cells and the header {len(header)}",
            "give each column one, with a point for decimals",
        )
    cells = dict(zip(header, row, strict=True))
    call = cells["call"].lower()
    if call not in CALLS:
        raise UserError(f"call is {cells['call'][:20]!r}", f"give one of {', '.join(CALLS)}")
    if call == "wait" and not cells["card_us"]:
        cells["card_us"] = "0"
    host_us, card_us = (_microseconds(name, cells[name]) for name in ("host_us", "card_us"))
    function, blocks = (_count(name, cells[name]) for name in ("function", "blocks"))
    return Launch(host_us, call, function, blocks, card_us)


def _microseconds(column: str, cell: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    if not 0 <= value <= LONGEST_US:
        raise UserError(
            f"{column} is {cell[:20]!r}", "give microseconds from 0 to an hour's, such as 12.5"
        )
    return value


def _count(column: str, cell: str) -> int:
    # A data frame writes whole numbers as `12.0` in a column that has empty cells.
    match = re.fullmatch(r"([0-9]{0,19})(\.0)?", cell)
    if not match or int(match[1] or 0) > _LARGEST_COUNT:
        raise UserError(f"{column} is {cell[:20]!r}", "give a whole number, or leave it empty")
    return int(match[1] or 0)


# ---- Traces


class _Event(NamedTuple):
    """A call on the host, or the work that it caused on the card. They share `correlation`."""

    category: str
    name: str
    correlation: int
    start_us: float
    length_us: float
    device: int
    blocks: int


def _trace_events(text: str) -> list[_Event]:
    def keep_little(entry: dict[str, Any]) -> Any:
        """Most of a trace describes operators and Python frames. Drop those as they are parsed."""
        if "ph" not in entry:
            return entry
        category = str(entry.get("cat")).lower()
        wanted = entry["ph"] == "X" and category in _HOST_CATEGORIES | _CARD_CATEGORIES
        return _event(category, entry) if wanted else None

    try:
        # The profiler does not escape the control characters in names.
        trace = json.loads(text, object_hook=keep_little, strict=False)
    except ValueError as error:
        raise UserError(f"it is not JSON ({error})", "save the trace again") from None
    except RecursionError:
        raise UserError("it is nested more than 900 levels deep", _RECORD_THE_CARD) from None
    events = trace.get("traceEvents") if isinstance(trace, dict) else trace
    if not isinstance(events, list):
        raise UserError("it has no list of traceEvents", _RECORD_THE_CARD)
    return [event for event in events if isinstance(event, _Event)]


def _event(category: str, entry: dict[str, Any]) -> _Event:
    try:
        details = entry["args"]
        event = _Event(
            category,
            str(entry["name"]),
            int(details["correlation"]),
            float(entry["ts"]),
            float(entry["dur"]),
            int(details.get("device", 0)),
            math.prod(int(side) for side in details.get("grid", [0])[:3]),
        )
    except KeyError as error:
        problem = f"has no {error}"
    except (TypeError, ValueError, OverflowError):
        problem = "has a field that is not a number"
    else:
        timely = math.isfinite(event.start_us) and 0 <= event.length_us <= LONGEST_US
        if timely and 0 <= event.blocks <= _LARGEST_COUNT:
            return event
        problem = "has a time or a grid out of range"
    name, start = str(entry.get("name"))[:40], str(entry.get("ts"))[:24]
    raise UserError(f"the event {name!r} at ts {start} {problem}", "save the trace again")


def _reduce(events: list[_Event]) -> list[Launch]:
    """Merge all threads and streams into one, in the order of the calls."""
    work = _work_by_call(events)
    if not work:
        raise UserError("the trace has no GPU activity", _RECORD_THE_CARD)
    # Where the runtime's call and the driver's call inside it are both recorded, keep the outer.
    on_the_host = (event for event in events if event.category in _HOST_CATEGORIES)
    calls = {call.correlation: call for call in sorted(on_the_host, key=lambda c: c.length_us)}
    if not work.keys() & calls.keys():
        raise UserError("the trace has none of the calls that launched its work", _RECORD_THE_CARD)
    waits = {number for number, call in calls.items() if _WAITING_CALL.match(call.name)}
    # Correlation numbers rise from call to call, so they also place work whose call is missing.
    first = min(work)
    numbers = sorted(number for number in work.keys() | waits if number >= first)
    return list(_rows((calls.get(number), work.get(number)) for number in numbers))


def _work_by_call(events: list[_Event]) -> dict[int, list[_Event]]:
    """The work on the busiest card. NCCL's kernels are left out: they mostly wait for peers."""
    on_cards = [
        event
        for event in events
        if event.category in _CARD_CATEGORIES and not re.match(r"(void )?nccl", event.name)
    ]
    busy: Counter[int] = Counter()
    for event in on_cards:
        busy[event.device] += round(event.length_us * 1000)
    busiest = max(busy, key=busy.__getitem__, default=None)
    work = defaultdict(list)
    for event in on_cards:
        if event.device == busiest:
            work[event.correlation].append(event)
    return dict(work)


def _rows(steps: Iterable[tuple[_Event | None, list[_Event] | None]]) -> Iterator[Launch]:
    functions: dict[tuple[str, ...], int] = {}
    returned_at, kind, wait_owed = None, "wait", False
    for call, work in steps:
        kind = _kind(work) if work else "wait"
        if wait_owed and kind != "wait":
            yield _WAIT
        wait_owed = bool(call and work and _copy_blocks(kind, call, work[0]))

        host_us = 0.0  # work that was launched before the profiler started has no call
        if call:
            ended_at = call.start_us + call.length_us
            returned_at = call.start_us if returned_at is None else returned_at
            blocked = kind == "wait" or wait_owed or call.length_us > _LONGEST_LAUNCH_US
            until = call.start_us if blocked else ended_at
            host_us = min(max(until - returned_at, 0.0), LONGEST_US)  # threads overlap
            returned_at = max(returned_at, ended_at)

        function = blocks = 0
        if work and kind == "kernel":
            names = tuple(sorted(event.name for event in work))
            function = functions.setdefault(names, len(functions))
            blocks = max(event.blocks for event in work)
        card_us = min(sum(event.length_us for event in work or ()), LONGEST_US)
        yield Launch(round(host_us, 3), kind, function, blocks, round(float(card_us), 3))
    if kind != "wait":  # a pass is over when its work is
        yield _WAIT


def _kind(work: list[_Event]) -> str:
    """A graph's launch causes many pieces of work, and counts as one kernel."""
    if any(event.category == "kernel" for event in work):
        return "kernel"
    if "memset" in work[0].category:
        return "memset"
    if "Hto" in work[0].name:
        return "upload"
    return "download" if "toH" in work[0].name else "copy"


def _copy_blocks(kind: str, call: _Event, copy: _Event) -> bool:
    """Even an asynchronous copy returns only when it is done, if it fills pageable memory."""
    synchronous = "Memcpy" in call.name and "Async" not in call.name
    return kind in ("upload", "download") and (synchronous or "-> Pageable" in copy.name)
