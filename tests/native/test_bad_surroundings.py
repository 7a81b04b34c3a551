"""Pages full of garbage, disks that are full or read-only, and too many processes."""

import fcntl
import json
import os
import random
import struct
import subprocess
import sys
import zlib

import pytest

from tests.native import loads
from tests.native.checks import code_of
from vcuda.common.sizes import GIB, MIB
from vcuda.host.cuda import CudaError

EXTREMES = [0, 1, 2, 100, 101, 2**31, 2**32 - 1]


def use_the_card(program):
    """Any CUDA error will do, but not a crash."""
    try:
        program.open(kernels=True)
        loads.kernel(program, 1000)()
        program.driver.get("cuMemAlloc_v2", MIB)
        return bool(program.driver.free_and_total())
    except CudaError:
        return False


def test_no_quota_with_a_true_checksum_crashes_a_program(node):
    def try_in_children(program, path, pages):
        statuses = []
        for page in pages:
            path.write_bytes(page)
            if not (child := os.fork()):
                os._exit(use_the_card(program))
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return set(statuses)

    guest, chance, pages = node.tenant(50), random.Random(5), []
    path = guest.tenant.config / "quota"
    for _ in range(40):
        page = bytearray(path.read_bytes()[:-4])
        for at in chance.sample([4, 8, 12, 16, 32, 36, 40, 44, len(page) - 4], 2):
            struct.pack_into("<I", page, at, chance.choice(EXTREMES))
        pages.append(page + struct.pack("<I", zlib.crc32(page)))
    assert guest.start().run(try_in_children, path, pages) == {0, 1}


def test_a_tenant_that_scribbles_on_its_ledger_crashes_nothing(node):
    guest, chance = node.tenant(50, limit=100), random.Random(6)
    process = guest.open(kernels=True)
    with (guest.tenant.shared / "ledger").open("r+b", buffering=0) as ledger:
        for _ in range(100):
            at = chance.choice([12, 16, *range(4112, 4200, 8)])
            os.pwrite(ledger.fileno(), chance.randbytes(8), at)
            assert code_of(process, "cuMemAlloc_v2", MIB) in (0, 2)
            process.run(lambda program: loads.kernel(program, 300 * loads.US)())
    assert process.free_and_total()[1] == GIB


def test_the_1025th_process_is_told_the_limit(node):
    guest = node.tenant()
    with (guest.tenant.shared / "ledger").open("r+b") as ledger:
        fcntl.lockf(ledger, fcntl.LOCK_EX, 1023)
        guest.open()
        process = guest.start()
        with pytest.raises(CudaError, match="cuInit"):
            process.open()
    assert "at most 1024 processes" in process.log.read_text()


def workload_after(node, spoiling):
    """Runs with the tenant's files on a small disk of its own, which `spoiling` gets at first."""
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs user namespaces")
    guest = node.tenant(30)
    script = f"""
        cp -r . ../copy && mount -t tmpfs -o size=64k none "$PWD" && cd "$PWD" && cp -r ../copy/* .
        {spoiling}
        exec env "$@" -m vcuda.workload --seconds 1 --allocate 1GiB"""
    variables = [f"{name}={value}" for name, value in (node.variables | guest.variables).items()]
    command = ["unshare", "-Urm", "sh", "-c", script, "sh", *variables, sys.executable]
    return subprocess.run(command, cwd=guest.tenant.directory, capture_output=True, text=True)


def test_the_limits_hold_on_a_full_disk(node):
    done = workload_after(node, "cat /dev/zero >filler 2>/dev/null")
    _, allocation, end = map(json.loads, done.stdout.splitlines())
    assert (done.stderr, allocation["granted"]) == ("", False)
    assert 0 < end["kernels"] / end["seconds"] < 360


def test_a_read_only_ledger_fails_cuinit_with_the_cause(node):
    done = workload_after(node, 'mount -o remount,bind,ro "$PWD"')
    assert "ledger cannot be opened for writing" in done.stderr
    assert "cuInit returned CUDA error 800" in done.stderr
