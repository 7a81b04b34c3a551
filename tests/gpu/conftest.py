"""`make gpu-check`: what only hardware can tell. With SIMULATE=1 it is a rehearsal."""

import dataclasses
import json
import os

import pytest

from tests.native.rig import Process
from vcuda.errors import UserError
from vcuda.selftest.command import open_bench
from vcuda.sizes import GIB

FIGURES = {}


@pytest.fixture(scope="session")
def simulated():
    return bool(os.environ.get("SIMULATE"))


@pytest.fixture(scope="session")
def bench(simulated):
    try:
        with open_bench(0, "" if simulated else None) as (opened, machine):
            FIGURES.update(machine)
            yield dataclasses.replace(opened, cap=min(6 * GIB, machine["memory"] // 2))
    except UserError as error:
        pytest.exit(f"{error} (here: SIMULATE=1)", 2)


@pytest.fixture
def start(bench, tmp_path):
    """A process with a share, or with None no library."""
    started = []

    def start_one(core):
        started.append(Process(bench.environment(core), tmp_path / f"stderr-{len(started)}"))
        return started[-1]

    yield start_one
    for process in started:
        process.kill()


@pytest.fixture
def figures():
    return FIGURES


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    terminalreporter.write_line(json.dumps(FIGURES, indent=2))
