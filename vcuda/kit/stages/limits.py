"""The programs under limits, alone and in company.

A share is judged from outside the library: it is passes a second, times the card time of a pass
with no library. The library's own account is recorded beside it.
"""

import functools
import time
from collections.abc import Sequence

from vcuda.kit.programs import harness
from vcuda.kit.stages import running
from vcuda.kit.stages.running import Running
from vcuda.kit.steps import Lab, Step

CORE = 30
_COMPANIES = {
    "four-berts": [("bert", 25)] * 4,
    "decode-beside-flood": [("decode", 70), ("spin-flood", 30)],
    "four-spin-requests": [("spin-request", 25)] * 4,
    "spin-decode-beside-flood": [("spin-decode", 70), ("spin-flood", 30)],
}
_ALONE = (
    *("spin-request", "spin-decode", "training", "bert", "generate"),
    *("decode", "triton", "cupy", "jax", "compiled"),
)


def _speeds(lab: Lab, group: Sequence[Running]) -> list[float]:
    seconds = lab.setting.seconds
    waits = [each.process.begin(harness.passes_a_second, seconds, len(group) > 1) for each in group]
    return [wait() for wait in waits]


def _measure(lab: Lab, tenants: Sequence[tuple[str, int]]) -> None:
    unlimited, limited = running.start(lab, tenants)
    for each in unlimited:
        each.load()
    lab.record(cores=[core for _, core in tenants], unlimited_speeds=_speeds(lab, unlimited))
    for each in limited:
        each.load()
    lab.record(**limited[0].against(unlimited[0]))

    before, start = [each.process.usage().busy_ns for each in limited], time.monotonic_ns()
    speeds = _speeds(lab, limited)
    spent = time.monotonic_ns() - start
    charged = [
        each.process.usage().busy_ns - was for each, was in zip(limited, before, strict=True)
    ]
    lab.record(speeds=speeds, charged_percent=[100 * busy / spent for busy in charged])
    if not all(each.on_card for each in limited):
        return

    if len(limited) == 1:
        _alone(lab, unlimited[0], limited[0])
    lab.record(library_said=[line for each in limited for line in each.said()])
    one_of_each = {each.name: each for each in unlimited}
    pass_us = {
        name: sum(launch.card_us for launch in each.launches() if launch.call in running.CHARGED)
        / harness.RECORDED_PASSES
        for name, each in one_of_each.items()
    }
    lab.record(card_us_a_pass=[pass_us[name] for name, _ in tenants])


def _alone(lab: Lab, unlimited: Running, limited: Running) -> None:
    if (tuned := unlimited.process.call(harness.tuned_ms)) is not None:
        lab.record(tuned_ms=[tuned, limited.process.call(harness.tuned_ms)])
    limited.process.set_core_limit(100)  # it follows within the next measure's warm-up
    lab.record(speed_with_limit_100=limited.speed())


STEPS = [
    *(
        Step(f"limits/{name}", functools.partial(_measure, tenants=tenants), 100)
        for name, tenants in _COMPANIES.items()
    ),
    *(
        Step(f"limits/{name}", functools.partial(_measure, tenants=[(name, CORE)]), 120)
        for name in _ALONE
    ),
]
