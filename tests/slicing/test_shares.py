"""Shares of time in virtual time, at the tolerances that docs/time-slicing.md promises."""

import dataclasses

import pytest

from tests import released
from tests.slicing import programs
from tests.slicing.programs import OUTLINES, record_like
from tests.slicing.promises import MODELS, ODD_MODEL, broken_promises, check, run, tenant
from vcuda.replay import shapes
from vcuda.replay.outcomes import Party, percentile, simulate
from vcuda.replay.programs import MS, US, from_launches
from vcuda.replay.shapes import flood

PLAIN, H100, SLOW_SWITCHING = MODELS.values()
both_profiles = pytest.mark.parametrize("model", [PLAIN, SLOW_SWITCHING], ids=["plain", "H100"])
# What is measured against a short run of the same program is steady, and needs no minute.
STEADY = 5


def recorded(name, model, host_scale=1):
    return from_launches(record_like(OUTLINES[name]), model, host_scale)


@pytest.mark.parametrize("name", [*OUTLINES, "serving", "host work"])
def test_alone_and_within_its_limit_a_program_keeps_its_speed(name):
    others = {"serving": shapes.serving(), "host work": shapes.training()}
    program = others.get(name) or recorded(name, H100, 0.5)
    check(H100, tenant(40, program, limit=100), seconds=STEADY)


@pytest.mark.parametrize(
    "program",
    [
        flood(30 * US),
        flood(200 * MS),
        programs.alternating(500 * US, streams=16),
        programs.launch_and_wait(100 * US),
        programs.new_shapes(100 * US),
        programs.changing_at_random([50 * US, 500 * US, 10 * MS]),
        programs.changing_in_phases([50 * US, 20 * MS]),
        recorded("eager LLM", H100, 0.25),
        programs.after_one_thread(5 * US, 80 * US),
    ],
    ids=["short", "long", "streams", "waits", "new shapes", "random", "phases", "sparse", "one"],
)
def test_alone_a_program_gets_its_share_whatever_its_kernels(program):
    check(H100, tenant(20, program))


def test_a_host_may_run_a_fifth_of_a_second_ahead():
    step = [*flood() * 300, shapes.WAIT._replace(host_ns=200 * MS)]
    check(H100, tenant(30, step, limit=100), seconds=20)


def test_a_short_kernel_that_a_tuner_times_is_charged_in_full():
    check(H100, tenant(30, [shapes.kernel(10 * US), *programs.tuner(10 * US)]), seconds=STEADY)


def test_the_shortest_kernels_are_charged_their_own_time_and_not_the_hosts():
    """Launched as fast as the host can, they leave the card idle a third of the time."""
    model = dataclasses.replace(H100, launch_ns=4_600, gap_ns=0)
    (result,) = check(model, tenant(30, flood(3 * US)), seconds=STEADY)
    assert result.need < 70
    assert result.got.busy == pytest.approx(30, abs=1)


@pytest.mark.parametrize("model", [PLAIN, SLOW_SWITCHING, ODD_MODEL], ids=["plain", "H100", "odd"])
def test_floods_get_their_shares_whatever_their_kernels(model):
    check(model, tenant(20, flood(50 * MS)), tenant(30, flood(2 * MS)), tenant(50, flood(200 * US)))


@pytest.mark.parametrize(("streams", "length"), [(2, 3 * MS), (8, 100 * US)])
def test_streams_that_run_side_by_side_count_once(streams, length):
    program = programs.alternating(length, streams)
    check(H100, tenant(30, program, limit=100), seconds=STEADY)
    check(H100, tenant(70, program), tenant(30, flood()), seconds=STEADY)
    check(H100, tenant(70, program), tenant(30, recorded("eager LLM", H100)), seconds=STEADY)


@both_profiles
@pytest.mark.parametrize("program", [shapes.serving(), shapes.training()], ids=["serving", "train"])
def test_a_program_that_works_on_the_host_behind_its_queue_gets_its_share(model, program):
    (result, _) = check(model, tenant(70, program), tenant(30, flood()))
    assert result.keeps_work_queued


@pytest.mark.parametrize(("count", "core"), [(4, 25), (2, 20)])
def test_small_models_side_by_side_keep_their_speed(count, core):
    results = check(H100, *[tenant(core, recorded("vision", H100))] * count, seconds=10)
    assert all(17 < result.need < 20 and result.speed >= 0.95 for result in results)


@both_profiles
def test_light_tenants_pay_for_the_switches_that_they_cause(model):
    light = [tenant(10, recorded("eager LLM", model))] * 3
    flooding, *others = check(model, tenant(70, flood()), *light)
    assert flooding.got.busy >= 69
    assert all(each.switches > 0.5 for each in others)


def test_a_tenant_that_waits_for_each_kernel_is_not_crowded_out_by_a_burster():
    waiting = tenant(50, programs.launch_and_wait(200 * US))
    result, _ = check(PLAIN, waiting, tenant(50, flood(2 * MS), limit=100), seconds=20)
    assert result.unlimited.busy < 10 < 40 < result.got.busy


def test_a_stream_that_waits_keeps_neither_the_turn_nor_a_charge():
    loader = tenant(30, programs.behind_callbacks(40 * MS, 2 * MS))
    check(PLAIN, loader, tenant(70, flood()))


def test_one_very_long_kernel_leaves_the_card_no_time_idle():
    others = [tenant(30, flood(2 * MS))] * 2
    check(PLAIN, tenant(30, flood(900 * MS)), *others, seconds=300)


@pytest.mark.parametrize(("count", "length"), [(20, 2 * MS), (20, 100 * MS), (100, 2 * MS)])
def test_a_crowd_that_starts_together_keeps_the_card_busy(count, length):
    crowd = [tenant(100 // count, flood(length))] * count
    assert sum(each.busy for each in simulate(SLOW_SWITCHING, crowd, seconds=5)) >= 95


@both_profiles
@pytest.mark.parametrize("neighbour", [200 * US, 50 * MS])
@pytest.mark.parametrize("request_length", [MS, 10 * MS])
def test_a_light_server_does_not_wait_for_a_busy_neighbour(model, neighbour, request_length):
    server = shapes.server([shapes.kernel(request_length)], 10 * request_length)
    parties = [tenant(30, server), tenant(70, flood(neighbour))]
    unlimited = [dataclasses.replace(party, core=None) for party in parties]
    ours, theirs = (simulate(model, each, 60, warm_up=0.5)[0] for each in (parties, unlimited))
    assert percentile(ours.samples, 99) <= 1.25 * percentile(theirs.samples, 99)


@pytest.mark.parametrize("behind_delay", [False, True], ids=["cuDNN", "XLA"])
@pytest.mark.parametrize(
    ("length", "kernels"), [(50 * US, 1), (6 * MS, 1), (2 * MS, 3), (100 * US, 100)]
)
def test_an_autotuner_measures_what_it_would_with_no_limiter(behind_delay, length, kernels):
    (result,), _ = run(H100, [tenant(30, programs.tuner(length, kernels, behind_delay))], STEADY)
    usual = percentile(result.unlimited.samples, 50)
    assert result.speed < 0.6  # so it was held back, somewhere
    assert all(sample == pytest.approx(usual, rel=0.1) for sample in result.got.samples)


@pytest.mark.parametrize(
    "program",
    [
        programs.alternating(5 * US),
        programs.behind_event_waits(5 * US),
        programs.behind_event_waits(5 * US, timing=True),
        programs.launch_and_wait(5 * US),
    ],
    ids=["alternating", "event waits", "timing events", "each waited for"],
)
def test_tiny_kernels_that_keep_changing_course_are_neither_slowed_nor_let_off(program):
    (free,), _ = run(H100, [tenant(50, program, limit=100)], seconds=1)
    assert free.speed >= 0.9
    check(H100, tenant(10, program), seconds=STEADY)


def test_a_burster_takes_what_an_owner_leaves_and_bursters_divide_it_evenly():
    burster, _ = check(PLAIN, tenant(20, flood(2 * MS), limit=80), tenant(60, flood(2 * MS)))
    assert burster.use == pytest.approx(40, abs=1)
    results = check(PLAIN, *(tenant(1, flood(length), 100) for length in (2 * MS, 50 * MS)))
    assert [result.use for result in results] == pytest.approx([50, 50], abs=1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((50, flood(200 * US)), (50, flood(50 * MS))),
        ((30, flood()), (70, shapes.serving())),
        ((70, flood()), (30, shapes.server([shapes.kernel(MS)], 10 * MS))),
        ((30, shapes.server([shapes.kernel(MS)], 10 * MS)), (70, flood())),
        ((20, flood(), 100), (60, flood())),
        ((60, flood()), (20, flood(), 100)),
    ],
    ids=["floods", "serving", "new server", "old server", "old burster", "new burster"],
)
def test_the_released_library_and_todays_share_a_card(old, new):
    check(PLAIN, dataclasses.replace(tenant(*old), library=released.interposer()), tenant(*new))


def test_the_released_library_breaks_the_promises_that_these_tests_check():
    def broken(*tenants):
        parties = [Party(*each, library=released.interposer()) for each in tenants]
        return " ".join(broken_promises(*run(H100, parties, seconds=STEADY)))

    assert "is slowed, though alone" in broken((50, shapes.serving(), 100))
    assert "misses its share" in broken((70, shapes.serving()), (30, flood()))
    assert "gets less than its due" in broken((10, recorded("vision", H100)))
    assert "stood idle" in broken(*[(10, flood(100 * MS))] * 10)
