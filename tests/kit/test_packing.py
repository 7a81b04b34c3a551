"""The packed kit reads and writes the same bytes without cffi as vcuda does with it."""

import subprocess
import sys
import zipfile

import pytest

from vcuda.kit.packing.build import build

PROGRAM = """
import dataclasses, pathlib, sys
from vcuda import _formats
from vcuda.simulator.node import Model, Simulator
from vcuda.tenants import pages
from vcuda.tenants.directory import Tenant

print(_formats.__file__.endswith(".py"), file=sys.stderr)
place = pathlib.Path(sys.argv[1])
cards = [pages.CardQuota(pages.uuid_text(bytes([n] * 16)), 30, 2**33 + n, 70) for n in (0, 200)]
quota = pages.Quota(tuple(cards), pages.ComputePolicy.CAP, managed=True, records=((7, b"more"),))
print(pages.encode_quota(quota), pages.empty_ledger(2))
tenant = Tenant(place / "tenant")
tenant.prepare("name", quota)
print(tenant.quota(), tenant.usage())
simulator = Simulator.create(place / "node", "2x3GiB", Model(eager_events=True), minors=[5, 2])
simulator.configure(nvml_error=-7)
simulator.raise_xid(1, 79)
print([dataclasses.replace(card, uuid="", time_ns=0) for card in simulator.counts()])
node, ffi = simulator._node, _formats.ffi
print([bytes(ffi.buffer(ffi.addressof(part))) for part in (node.model, node.xids[0])])
print(list(node.cards[1].ancestor), ffi.string(node.cards[1].name))
"""


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    build(path := tmp_path_factory.mktemp("kit") / "kit.pyz")
    return path


def test_the_stand_in_for_cffi_agrees_with_it(kit, tmp_path):
    with zipfile.ZipFile(kit) as archive:
        archive.extractall(tmp_path / "unpacked")
    packed, installed = (
        subprocess.run(
            [sys.executable, flag, "-c", PROGRAM, tmp_path / flag],
            cwd=tmp_path / "unpacked",
            capture_output=True,
            text=True,
        )
        for flag in ("-S", "-P")  # no packages; no importing from the working directory
    )
    assert (packed.stderr, installed.stderr) == ("True\n", "False\n")
    assert packed.stdout == installed.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seconds", "nan"], "--seconds is out of range; give 0.5 to 5"),
        (["--frameworks", "/absent"], "cannot run /absent; give --frameworks a Python's path"),
        (["--device", "3"], "there is no card 3"),
        (["everything"], "there is no stage or step 'everything'"),
    ],
)
def test_a_wrong_command_line_gets_one_line(kit, tmp_path, words, message):
    command = [sys.executable, "-I", "-S", kit, "--out", tmp_path, "--simulate", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith(f"kit.pyz: {message}")
    assert done.stderr.count("\n") == 1
