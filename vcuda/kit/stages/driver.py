"""The driver itself: what the library and the simulated card assume of it."""

import functools
import statistics
import time

from vcuda.common.sizes import GIB, KIB, MIB, format_size
from vcuda.kit.probes import card, clocks, costs, gate, hooks, memory, neighbours, selftest
from vcuda.kit.process import Process
from vcuda.kit.server import Skipped
from vcuda.kit.stages.watching import Observer
from vcuda.kit.steps import Lab, Step

# The library charges what the driver takes by itself within a second.
_SETTLING_SECONDS = 1.5
_FLOOD_US = 20_000
# An event that waits for a flood's slice takes longer than this.
_EAGER_NS = 200_000
_RUNG = 256 * MIB
_LADDER = [
    *(("linear", size) for size in (512, 512 * KIB, 1536 * KIB, 2560 * KIB, 33 * MIB, _RUNG)),
    *((route, _RUNG) for route in ("async", "pool", "VMM", "graph node", "captured")),
]


def _ready(lab: Lab) -> Process:
    process = lab.start()
    process.call(card.get_ready)
    return process


def _needs_hardware(lab: Lab) -> None:
    if lab.setting.simulated:
        raise Skipped("it cannot run on the simulated card")


def describe(lab: Lab) -> None:
    lab.record(driver_major=int(lab.setting.report.machine["driver"].partition(".")[0]))
    lab.record(**lab.start().call(costs.attributes))


def run_selftest(lab: Lab) -> None:
    process, bench, results = lab.start(), lab.setting.bench, []
    arguments = (str(bench.state), bench.card, max(2 * lab.setting.seconds, 1))
    while result := process.call(selftest.next_result, *arguments):
        results.append(result)
        lab.record(results=results)
    lab.record(complete=True)


def call_costs(lab: Lab) -> None:
    process = _ready(lab)
    lab.record(**process.call(costs.on_the_host))
    lab.record(**process.call(costs.on_the_card))
    lab.record(launch_ex_ns=process.call(costs.launch_ex_ns))


def slices(lab: Lab, full: bool) -> None:
    """Both contexts have the same shape, so that a switch costs the same in both directions."""
    watcher, neighbour = _ready(lab), _ready(lab)
    neighbour.call(neighbours.start_flood, _FLOOD_US, full)
    # The timer is the finer method, so it comes last and has the last word.
    methods = {"events": neighbours.gaps_by_events, "globaltimer": neighbours.gaps_by_timer}
    for method, find_gaps in methods.items():
        gaps = watcher.call(find_gaps, full)
        found = neighbours.slice_and_switch(gaps)
        lab.record(**{f"by_{method}": {"gaps": len(gaps), **found}})
        if found:
            lab.record(method=method, **found)


def switched_out(lab: Lab) -> None:
    timer, neighbour = _ready(lab), _ready(lab)
    lab.record(alone_ns=timer.call(neighbours.kernel_ns, _FLOOD_US, 9))
    neighbour.call(neighbours.start_flood, _FLOOD_US)
    lab.record(beside_ns=timer.call(neighbours.kernel_ns, _FLOOD_US, 9))
    lab.record(kernel_wait_ns=timer.call(neighbours.round_trip_ns, 50))
    event_wait = timer.call(neighbours.round_trip_ns, 50, kernel=False)
    lab.record(event_wait_ns=event_wait, eager_events=event_wait < _EAGER_NS)


def hand_over(lab: Lab) -> None:
    """An empty kernel's round trip, after a neighbour's and after one's own."""
    process, neighbour = _ready(lab), _ready(lab)
    stayed, handed = [], []
    for _ in range(300):
        neighbour.call(neighbours.round_trip_ns)
        handed.append(process.call(neighbours.round_trip_ns))
        neighbour.call(neighbours.stay_off_the_card)
        stayed.append(process.call(neighbours.round_trip_ns))
    own = statistics.median(stayed)
    lab.record(round_trip_ns=own, hand_over_ns=statistics.median(handed) - own)


def gate_timing(lab: Lab) -> None:
    process = _ready(lab)
    lab.record(**process.call(gate.costs))
    lab.record(short_hold=process.call(gate.release, 100e-6, 200))
    lab.record(long_hold=process.call(gate.release, 0.02, 20))
    for microseconds in (3, 10):
        lab.record(**{f"kernel_{microseconds}_us": process.call(gate.accuracy, microseconds)})


def gate_neighbour(lab: Lab) -> None:
    holder, neighbour, seconds = _ready(lab), _ready(lab), lab.setting.seconds / 2
    holder.call(gate.costs)
    neighbour.call(neighbours.start_flood, 5000)
    lab.record(rate_alone=neighbour.call(neighbours.flood_rate, seconds))
    holder.call(gate.hold)
    lab.record(rate_beside=neighbour.call(neighbours.flood_rate, seconds))
    holder.call(gate.let_go)


def streams(lab: Lab) -> None:
    lab.record(**lab.start().call(clocks.across_streams))


def drift(lab: Lab) -> None:
    lab.record(**lab.start().call(clocks.drift, 2 * lab.setting.seconds))


def queries(lab: Lab) -> None:
    process = lab.start()
    for chore in ("allocates", "loads"):
        lab.record(**{chore: process.call(costs.query_latency, chore, lab.setting.seconds / 2)})


def nvml(lab: Lab) -> None:
    observer, process = Observer(lab), lab.start()
    lab.record(context_ns=process.call(memory.make_context))
    lab.record(our_pids=process.pid in observer.pids(), nvml_ns=observer.listing_ns())
    if (context := observer.added_bytes()) > 0:  # some drivers give a container no sizes
        process.call(memory.load_module)
        lab.record(context_bytes=context, module_bytes=observer.added_bytes() - context)


def ladder(lab: Lab) -> None:
    """How NVML's figure moves as memory is taken and given back, with no library."""
    observer, process, rungs = Observer(lab), lab.start(), {}
    process.call(memory.make_context)
    for route, size in _LADDER:
        before = observer.added_bytes()
        try:
            process.call(memory.take, route, size)
        except Skipped:
            continue
        taken = observer.added_bytes() - before
        process.call(memory.give_back)
        rung = {"asked": size, "taken": taken, "kept": observer.added_bytes() - before}
        rungs[f"{route}, {format_size(size)}"] = rung
        lab.record(rungs=rungs)


def context_charge(lab: Lab) -> None:
    observer, process = Observer(lab), lab.start(50)
    process.call(memory.make_context)
    context = observer.added_bytes()
    process.call(memory.take, "linear", _RUNG)
    lab.record(listed_bytes=context, charged_bytes=process.usage().memory - _RUNG)


def exports(lab: Lab) -> None:
    process = lab.start()
    process.call(memory.make_context)
    lab.record(**process.call(memory.exports))


def look_ups(lab: Lab) -> None:
    lab.record(**lab.start(50).call(hooks.look_ups))


def runtime(lab: Lab, static: bool) -> None:
    """A context, a module and an allocation through NVIDIA's runtime, under the library."""
    _needs_hardware(lab)
    if static:
        found = lab.start().call(costs.attributes)
        architecture = f"sm_{found['capability_major']}{found['capability_minor']}"
        path = lab.start().call(hooks.compile_static_runtime, architecture)
    else:
        path = lab.start(python=lab.setting.frameworks).call(hooks.find_shared_runtime)
    process = lab.start(50)
    process.call(hooks.make_context, path, static)
    time.sleep(_SETTLING_SECONDS)
    lab.record(context_bytes=(context := process.usage().memory))
    lab.record(past_the_cap=process.call(hooks.allocate, path, static, lab.setting.bench.cap + GIB))
    process.call(hooks.load_big_module, path, static)
    time.sleep(_SETTLING_SECONDS)
    lab.record(module_bytes=process.usage().memory - context)
    if static and (before := process.launches()) is not None:
        process.call(hooks.launch, path, 1000)
        lab.record(launched=1000, hooked=(process.launches() or 0) - before)


def nvidia_smi(lab: Lab) -> None:
    _needs_hardware(lab)
    query = ["--format=csv,noheader,nounits", f"--id={lab.setting.bench.card}"]
    query += ["--query-gpu=uuid,name,memory.total"]
    lab.record(cap_mib=lab.setting.bench.cap // MIB)
    lab.record(query=lab.start().call(hooks.nvidia_smi, *query))
    limited = lab.start(50)
    lab.record(limited_query=limited.call(hooks.nvidia_smi, *query))
    lab.record(limited_table=limited.call(hooks.nvidia_smi))


STEPS = [
    Step("driver/card", describe),
    Step("driver/selftest", run_selftest, 200),
    Step("driver/costs", call_costs),
    Step("driver/slice-one-warp", functools.partial(slices, full=False)),
    Step("driver/slice-full-card", functools.partial(slices, full=True)),
    Step("driver/switched-out", switched_out),
    Step("driver/hand-over", hand_over),
    Step("driver/gate", gate_timing),
    Step("driver/gate-neighbour", gate_neighbour),
    Step("driver/streams", streams),
    Step("driver/drift", drift),
    Step("driver/queries", queries),
    Step("driver/nvml", nvml),
    Step("driver/ladder", ladder),
    Step("driver/context", context_charge),
    Step("driver/exports", exports),
    Step("driver/look-ups", look_ups),
    Step("driver/shared-runtime", functools.partial(runtime, static=False)),
    Step("driver/static-runtime", functools.partial(runtime, static=True), 90),
    Step("driver/nvidia-smi", nvidia_smi),
]
