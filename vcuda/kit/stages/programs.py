"""Each program with no quota, kept as a list of launches, and again under the library."""

import functools

from vcuda.kit.programs import PROGRAMS, harness
from vcuda.kit.stages import running
from vcuda.kit.steps import Lab, Step

_COMPILERS = ("jax", "compiled")


def compare(lab: Lab, name: str) -> None:
    [unlimited], [limited] = running.start(lab, [(name, 50)])
    unlimited.load()
    limited.load()
    lab.record(**limited.against(unlimited))
    if not limited.on_card:
        return
    sizes = [each.process.call(harness.card_size) for each in (unlimited, limited)]
    busy_ns = limited.process.usage().busy_ns
    lab.record(card_sizes=sizes, cap=lab.setting.bench.cap, charged_ns=busy_ns)

    launches = unlimited.launches()
    lab.setting.report.add_launches(name, launches)
    lab.record(passes=harness.RECORDED_PASSES, calls=len(launches))

    # Both counts are of the same passes, since another process's tuner may choose other kernels.
    before = limited.process.launches()
    lab.record(launched=sum(launch.call in running.CHARGED for launch in limited.launches()))
    if before is not None:
        lab.record(hooked=(limited.process.launches() or 0) - before)


STEPS = [
    Step(
        f"programs/{name}",
        functools.partial(compare, name=name),
        180 if name in _COMPILERS else 120,
    )
    for name in PROGRAMS
]
