"""The checks. A share is work done against work done unlimited, never the library's own account."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vcuda.common.sizes import format_size
from vcuda.host.cuda import OUT_OF_MEMORY
from vcuda.selftest.bench import Bench, Probe, ProbeError
from vcuda.selftest.probes import PIECE
from vcuda.selftest.routes import ROUTES

SHARE_MARGIN = 3.0
LEAST_SPEED = 0.9
MOST_ADDED_MICROSECONDS = 5.0
_UNLIMITED_SECONDS = 1.5

Verdict = Literal["pass", "FAIL", "skip"]


@dataclass(frozen=True)
class Result:
    check: str
    expected: str
    found: str
    verdict: Verdict


def _verdict(passed: bool) -> Verdict:
    return "pass" if passed else "FAIL"


class Checks:
    def __init__(self, bench: Bench, seconds: float) -> None:
        self._bench, self._seconds = bench, seconds
        self._unlimited_rates: dict[float, float] = {}

    def results(self) -> Iterator[Result]:
        for route in ROUTES:
            yield self._attempt(f"memory: {route}", self._memory, route)
        for name, tenants in {
            "share alone, 0.2 ms kernels": [(30, 0.2)],
            "share alone, 20 ms kernels": [(50, 20)],
            "shares in contention": [(20, 20), (30, 2), (50, 0.2)],
        }.items():
            yield self._attempt(name, self._shares, tenants)
        yield self._attempt("overhead: 50 us kernels", self._launch_overhead)
        yield self._attempt("overhead: allocate and free", self._allocation_overhead)

    def _attempt(
        self, name: str, check: Callable[..., tuple[str, str, Verdict]], *arguments: object
    ) -> Result:
        try:
            result = Result(name, *check(*arguments))
            if result.verdict == "FAIL" and check != self._memory:  # a busy host spoils timings
                self._unlimited_rates.clear()
                result = Result(name, *check(*arguments))
            return result
        except ProbeError as error:
            return Result(name, "it runs", str(error), "FAIL")

    def _memory(self, route: str) -> tuple[str, str, Verdict]:
        cap = self._bench.cap
        found = self._bench.alone(Probe("memory", {"route": route, "cap": cap}, core=100))
        if not found["supported"]:
            return "", "this driver or card lacks it", "skip"
        # A piece may be lost to rounding, and one to what the driver keeps beside the pieces.
        enough = found["free"] - 2 * PIECE
        problems = {
            f"error {found['error']}": found["error"] not in (0, OUT_OF_MEMORY),
            "past the cap": found["granted"] > min(found["free"], cap),
            "too early": found["granted"] < enough,
            "not given back": found["granted_again"] < enough,
            f"total shows {format_size(found['total'])}": found["total"] != cap,
        }
        said = [format_size(found["granted"]), *(text for text, wrong in problems.items() if wrong)]
        expected = f"stops at {format_size(min(found['free'], cap))}"
        return expected, ", ".join(said), _verdict(len(said) == 1)

    @functools.cached_property
    def _steps_per_millisecond(self) -> float:
        return float(self._bench.alone(Probe("speed"))["steps_per_second"]) / 1000

    def _work(
        self, milliseconds: float, seconds: float, core: int | None, limit: int | None = None
    ) -> Probe:
        steps = max(round(milliseconds * self._steps_per_millisecond), 1)
        return Probe("work", {"steps": steps, "seconds": seconds}, core, limit)

    def _unlimited_rate(self, milliseconds: float) -> float:
        if milliseconds not in self._unlimited_rates:
            probe = self._work(milliseconds, min(self._seconds, _UNLIMITED_SECONDS), None)
            self._unlimited_rates[milliseconds] = self._bench.alone(probe)["rate"]
        return self._unlimited_rates[milliseconds]

    def _shares(self, tenants: Sequence[tuple[int, float]]) -> tuple[str, str, Verdict]:
        asked = [core for core, _ in tenants]
        found = self._bench.together(*(self._work(ms, self._seconds, c) for c, ms in tenants))
        got = [
            100 * each["rate"] / self._unlimited_rate(milliseconds)
            for each, (_, milliseconds) in zip(found, tenants, strict=True)
        ]
        return (
            f"{'/'.join(map(str, asked))} % within {SHARE_MARGIN:.0f}",
            f"{'/'.join(f'{share:.1f}' for share in got)} %",
            _verdict(all(abs(a - g) <= SHARE_MARGIN for a, g in zip(asked, got, strict=True))),
        )

    def _launch_overhead(self) -> tuple[str, str, Verdict]:
        """A tenant that may burst to 100 is timed like any other, and never held back."""
        probe = self._work(0.05, min(self._seconds, _UNLIMITED_SECONDS), 50, 100)
        speed = self._bench.alone(probe)["rate"] / self._unlimited_rate(0.05)
        return f"{LEAST_SPEED} of the speed", f"{speed:.3f}", _verdict(speed >= LEAST_SPEED)

    def _allocation_overhead(self) -> tuple[str, str, Verdict]:
        ours, bare = (self._bench.alone(Probe("allocation_time", core=c)) for c in (50, None))
        added = (ours["seconds"] - bare["seconds"]) * 1e6
        expected = f"under {MOST_ADDED_MICROSECONDS:.0f} us more"
        return expected, f"{added:+.2f} us", _verdict(added < MOST_ADDED_MICROSECONDS)
