"""The policy is pure, its invariants are checked, and virtual time repeats itself."""

import pytest

from native import build
from tests.native.programs import symbols
from tests.native.rig import CHECKED
from tests.slicing import mixes
from tests.slicing.promises import tenant
from vcuda.common.libraries import INTERPOSER
from vcuda.host.cuda import CudaError
from vcuda.replay import shapes
from vcuda.replay.outcomes import simulate
from vcuda.simulator.node import Model


def test_the_policy_calls_nothing_outside_itself_and_keeps_no_state(tmp_path):
    interposer, library = build.NATIVE / "interposer", tmp_path / "policy.so"
    sources = sorted(interposer.glob("slicing/policy/*.c"))
    build.link_library(library, sources, f"-I{interposer}", "-fvisibility=default")
    offered, needed = symbols(library)
    assert "policy_decide" in offered
    assert {name for name in needed if not name.startswith("_")} <= {"memcpy", "memset"}
    for source in sources:
        statics = [line for line in source.read_text().splitlines() if line.startswith("static ")]
        assert all("(" in line or line.startswith("static const") for line in statics)


def test_only_the_checked_build_can_abort():
    assert "__assert_fail" in symbols(CHECKED)[1]
    assert not {"__assert_fail", "abort"} & symbols(INTERPOSER)[1]


def test_a_seed_gives_the_same_outcome_every_time_and_another_seed_another():
    _, model, tenants = mixes.draw(0)
    first, again, other = (simulate(model, tenants, 1, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_program_that_fails_is_not_taken_for_an_idle_one():
    with pytest.raises(CudaError, match="cuLaunchKernel"):
        simulate(Model(), [tenant(50, [shapes.kernel(1)._replace(blocks=0)])], 1)
