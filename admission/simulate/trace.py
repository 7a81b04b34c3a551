"""Node and pod lists in the CSV format of Alibaba's GPU trace, however a spreadsheet saved them."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vcuda.common.errors import UserError
from vcuda.common.sizes import GIB, MIB
from vcuda.model.cards import MAX_CARD_SIZE, MAX_CARDS, Card
from vcuda.model.requests import ANY_CARD, WHOLE_CARD, CardSelector, ContainerRequest, PodRequest

MAX_FILE_SIZE = 256 * MIB
MAX_TITLE_LINES = 20
MAX_NUMBER = 10**12
DEFAULT_CARD_SIZE = 16 * GIB
MILLI = 1000
CONTAINER = "main"

NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")
POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
TIME_COLUMNS = ("creation_time", "deletion_time")


@dataclass(frozen=True, slots=True)
class TraceNode:
    name: str
    cpu: int
    ram: int
    cards: tuple[Card, ...]


@dataclass(frozen=True, slots=True)
class TracePod:
    name: str
    request: PodRequest
    gpu_milli: int  # over all its cards
    start: int = 0  # seconds
    end: int = 0


def make_node(
    name: str, cpu: int, ram: int, count: int, model: str = "", size: int = DEFAULT_CARD_SIZE
) -> TraceNode:
    cards = tuple(Card(minor=minor, size=size, model=model) for minor in range(count))
    return TraceNode(name, cpu, ram, cards)


def make_pod(
    name: str,
    cpu: int,
    ram: int,
    gpu_milli: int,
    *,
    gpu_memory: int = 0,
    models: tuple[str, ...] = (),
    times: tuple[int, int] = (0, 0),
) -> TracePod:
    core = -(-gpu_milli * WHOLE_CARD // MILLI)  # quotas are whole percents, so round up
    containers = (ContainerRequest.from_total(CONTAINER, core, gpu_memory),) if core else ()
    selector = CardSelector(models) if models else ANY_CARD
    return TracePod(name, PodRequest(containers, selector, None, cpu, ram), gpu_milli, *times)


def read_nodes(path: Path) -> list[TraceNode]:
    nodes: dict[str, TraceNode] = {}
    for row in _rows(path, NODE_COLUMNS):
        name = row.name("sn")
        if name in nodes:
            raise row.error(f"node {name!r} is listed twice; give each node its own name")
        nodes[name] = make_node(
            name,
            row.number("cpu_milli"),
            row.number("memory_mib") * MIB,
            row.number("gpu", most=MAX_CARDS),
            row.text("model"),
            row.number("gpu_memory_mib", most=MAX_CARD_SIZE // MIB, blank=0) * MIB
            or DEFAULT_CARD_SIZE,
        )
    if not any(node.cards for node in nodes.values()):
        raise UserError(f"{path} lists no GPU; add a node whose gpu column is above 0")
    return list(nodes.values())


def read_pods(path: Path, *, timed: bool = False) -> list[TracePod]:
    rows = _rows(path, POD_COLUMNS + TIME_COLUMNS if timed else POD_COLUMNS)
    pods = [_pod(row, timed) for row in rows]
    if not pods:
        raise UserError(f"{path} lists no pods; add rows below the header")
    return pods


def _pod(row: "_Row", timed: bool) -> TracePod:
    count, each = row.number("num_gpu", most=MAX_CARDS), row.number("gpu_milli", most=MILLI)
    if (count > 1 and each < MILLI) or (count == 0) != (each == 0):
        raise row.error(
            f"num_gpu is {count} and gpu_milli is {each}; use 0 and 0 for no GPU, "
            f"1 and 1 to {MILLI} for one card, or {MILLI} with several cards"
        )
    start, end = map(row.number, TIME_COLUMNS) if timed else (0, 0)
    if end < start:
        raise row.error("deletion_time is before creation_time; correct one of them")
    return make_pod(
        row.name("name"),
        row.number("cpu_milli"),
        row.number("memory_mib") * MIB,
        count * each,
        gpu_memory=row.number("gpu_memory_mib", blank=0) * MIB,
        models=tuple(filter(None, map(str.strip, row.text("gpu_spec").split("|")))),
        times=(start, end),
    )


@dataclass(frozen=True, slots=True)
class _Row:
    path: Path
    line: int
    cells: Mapping[str, str]

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {problem}")

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def name(self, column: str) -> str:
        if not self.text(column):
            raise self.error(f"{column} is empty; give it a name")
        return self.text(column)

    def number(self, column: str, *, most: int = MAX_NUMBER, blank: int | None = None) -> int:
        text = self.text(column)
        if not text and blank is not None:
            return blank
        # "12,000" and "12.000" are 12 in one country and 12000 in the next, so neither is taken.
        plain = re.fullmatch(r"\+?([0-9]{1,15})(?:[.,]0{1,2})?", text)
        if plain and int(plain[1]) <= most:
            return int(plain[1])
        raise self.error(
            f"{column} is {text[:40]!r}; write a whole number from 0 to {most}, "
            "with no unit, exponent or thousands separator"
        )


def _rows(path: Path, required: Sequence[str]) -> Iterator[_Row]:
    text = _read_text(path)
    header_line, delimiter, header = _find_header(path, text, required)
    source = io.StringIO(text)
    for _ in range(header_line):
        source.readline()
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            row = _Row(path, header_line + reader.line_num, dict(zip(header, cells, strict=False)))
            if any(cells[len(header) :]):
                raise row.error(f"more cells than the header; quote any that hold {delimiter!r}")
            if re.fullmatch(r"(grand |sub)?totals?:?|sum:?", row.text(required[0]).lower()):
                raise row.error("this looks like a row of totals; remove it")
            if any(cells):
                yield row
    except csv.Error as error:
        line = header_line + reader.line_num
        raise UserError(f"{path}, line {line}: {error}; check its quotes") from error


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(data) > MAX_FILE_SIZE:
        raise UserError(f"{path} is larger than {MAX_FILE_SIZE // MIB} MiB; replay a part of it")
    # Not guessed from the text, which can take valid UTF-8 for something else.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        # What Excel calls plain "CSV".
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError(f"{path} is not a text file; save it as CSV in UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter, and its column names in lower case."""
    fewest_missing = list(required)
    for number, line in enumerate(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            header = [_column_name(cell) for cell in line.split(delimiter)]
            missing = [column for column in required if column not in header]
            if not missing:
                if twice := [column for column in required if header.count(column) > 1]:
                    raise UserError(f"{path} has two columns named {twice[0]}; remove one")
                return number, delimiter, header
            fewest_missing = min(fewest_missing, missing, key=len)
    raise UserError(
        f"{path} has no column {', '.join(fewest_missing)}; one of its first {MAX_TITLE_LINES} "
        f"lines must be a header that names {', '.join(required)}"
    )


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip("\"'").strip().lower())
