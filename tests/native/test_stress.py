import subprocess
from pathlib import Path

from tests.native.programs import compile_c
from vcuda.common.libraries import SIMULATED_CUDA
from vcuda.common.sizes import GIB, MIB


def test_racing_threads_in_two_tenants_stay_within_their_limits(make_node, tmp_path):
    source = Path(__file__).with_name("stress.c")
    program = compile_c(tmp_path / "stress", source, SIMULATED_CUDA)
    # Modules are free here, since the driver may take their memory past a cap.
    node = make_node(context_bytes=16 * MIB, module_bytes=0)
    guests = [node.tenant(core, GIB // 2) for core in (30, 60)]
    before = node.simulator.counts()
    children = [subprocess.Popen([program], env=guest.environment()) for guest in guests]
    try:
        assert [child.wait(60) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    for guest, child in zip(guests, children, strict=True):
        guest.pids.append(child.pid)
    small, large = node.shares_since(before, guests)
    assert 0 < small < 36
    assert 0 < large < 66
    peaks = [process.peak_memory for process in node.simulator.counts()[0].processes]
    assert GIB // 4 < max(peaks) <= GIB // 2
