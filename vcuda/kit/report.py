"""The files that the kit writes. Each is whole at every moment, so a run may be cut short."""

import json
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vcuda.common.errors import UserError
from vcuda.common.sizes import KIB
from vcuda.kit import summary
from vcuda.kit.assumptions import Figures
from vcuda.replay.launches import Launch, write_launches
from vcuda.simulator.profiles import PROFILE_VERSION

REPORT_VERSION = 1
_LONGEST_LOG = 32 * KIB  # of one process
_SAME_MACHINE = ("vcuda", "simulated", "card", "driver")

# Where the profile's fields come from: a step, and its figure of the same name.
_MODEL_SOURCES = {
    "driver/card": ("driver_major",),
    "driver/costs": (
        *("launch_ns", "launch_ex_ns", "event_ns", "query_ns"),
        *("event_card_ns", "gap_ns", "start_ns"),
    ),
    "driver/slice-full-card": ("slice_ns", "switch_ns"),
    "driver/switched-out": ("eager_events",),
    "driver/nvml": ("nvml_ns", "context_ns", "context_bytes", "module_bytes"),
}


class Report:
    """A run's records. It adds to those of an earlier run in the same directory."""

    def __init__(self, directory: Path, machine: dict[str, Any]) -> None:
        self.directory, self.machine = directory, machine
        self.launches = directory / "launches.zip"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self.steps: dict[str, dict[str, Any]] = self._earlier_steps()
            self.save()
        except OSError as error:
            raise UserError(
                f"cannot write in {directory} ({error.strerror})", "give --out another directory"
            ) from None

    def figures(self) -> dict[str, Figures]:
        return {name: step["figures"] for name, step in self.steps.items()}

    def summary(self) -> str:
        return summary.render(self.machine, self.steps)

    def save(self) -> None:
        report = {"version": REPORT_VERSION, "machine": self.machine, "steps": self.steps}
        self._write("report.json", json.dumps(report, indent=1))
        self._write("summary.txt", self.summary())
        if profile := self._profile():
            self._write("profile.json", json.dumps(profile, indent=1))

    def add_log(self, step: str, log: Path) -> None:
        if text := log.read_bytes()[-_LONGEST_LOG:]:
            with (self.directory / "log.txt").open("ab") as file:
                file.write(f"==== {step}, {log.stem}\n".encode() + text + b"\n")

    def add_launches(self, name: str, launches: Sequence[Launch]) -> None:
        """The lists share one file, as some machines hand back only a few."""
        with tempfile.TemporaryDirectory() as lists:
            if self.launches.exists():
                with zipfile.ZipFile(self.launches) as archive:
                    archive.extractall(lists)
            write_launches(Path(lists, f"{name}.csv"), launches)
            with zipfile.ZipFile(self._draft, "w", zipfile.ZIP_DEFLATED) as archive:
                for path in sorted(Path(lists).iterdir()):
                    archive.write(path, path.name)
        self._draft.replace(self.launches)

    def _earlier_steps(self) -> dict[str, dict[str, Any]]:
        path = self.directory / "report.json"
        if not path.exists():
            return {}
        try:
            earlier = json.loads(path.read_bytes())
            same = all(earlier["machine"][key] == self.machine[key] for key in _SAME_MACHINE)
            if same and earlier["version"] == REPORT_VERSION:
                return {
                    name: {key: step[key] for key in ("status", "note", "seconds", "figures")}
                    for name, step in earlier["steps"].items()
                }
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        raise UserError(
            f"{path} is not a report of this card, driver and release",
            "remove it, or give --out another directory",
        )

    def _profile(self) -> dict[str, Any] | None:
        figures = self.figures()
        if "multiprocessors" not in figures.get("driver/card", {}):
            return None
        return {
            "version": PROFILE_VERSION,
            "name": self.machine["card"],
            "multiprocessors": figures["driver/card"]["multiprocessors"],
            "model": {
                # A cost too small to measure can come out below zero.
                field: max(round(figures[step][field]), 0)
                for step, fields in _MODEL_SOURCES.items()
                for field in fields
                if field in figures.get(step, {})
            },
        }

    @property
    def _draft(self) -> Path:
        return self.directory / "draft"

    def _write(self, name: str, text: str) -> None:
        self._draft.write_text(text + "\n", encoding="utf-8")
        self._draft.replace(self.directory / name)
