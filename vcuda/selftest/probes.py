"""What the selftest runs on the card: `python -m vcuda.selftest.probes NAME JSON_ARGUMENTS`.

A probe says `ready`, waits for a line of input, and prints its findings as JSON.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from vcuda.common.errors import UserError, exit_on_user_error
from vcuda.common.sizes import MIB
from vcuda.host.cuda import NOT_SUPPORTED, CudaError, Driver, MissingCallError
from vcuda.selftest import routes
from vcuda.workload import Spinner

PIECE = 64 * MIB
WARM_UP_SECONDS = 0.5
_QUEUED_STEPS = 20_000_000

Findings = dict[str, Any]


def memory(driver: Driver, route: str, cap: int) -> Findings:
    free, total = driver.free_and_total()
    try:
        first = routes.fill(driver, routes.ROUTES[route], PIECE, cap)
    except MissingCallError:
        return {"supported": False}
    first.release(driver)
    again = routes.fill(driver, routes.linear, PIECE, cap)
    return {
        "supported": first.error != NOT_SUPPORTED,
        "free": free,
        "total": total,
        "granted": first.granted,
        "error": first.error,
        "granted_again": again.granted,
    }


def speed(driver: Driver) -> Findings:
    return {"steps_per_second": Spinner(driver).steps_per_second()}


def work(driver: Driver, steps: int, seconds: float) -> Findings:
    """Kernels finished a second. It carries on past the end, for neighbours that started late."""
    launch, count = Spinner(driver).launcher(steps), math.ceil(_QUEUED_STEPS / steps)

    def kernels_a_second(duration: float) -> float:
        start, done = time.monotonic(), 0
        while time.monotonic() - start < duration:
            for _ in range(count):
                launch()
            driver.call("cuCtxSynchronize")
            done += count
        return done / (time.monotonic() - start)

    return {"rate": [kernels_a_second(d) for d in (WARM_UP_SECONDS, seconds, WARM_UP_SECONDS)][1]}


def allocation_time(driver: Driver) -> Findings:
    driver.get("cuMemAlloc_v2", 512)  # keeps a page for the others to share
    times = []
    for _ in range(20):
        start = time.perf_counter()
        for _ in range(200):
            routes.linear(driver, 512)()
        times.append((time.perf_counter() - start) / 200)
    return {"seconds": min(times)}


PROBES: dict[str, Callable[..., Findings]] = {
    probe.__name__: probe for probe in (memory, speed, work, allocation_time)
}


@exit_on_user_error
def main() -> None:
    driver = Driver()
    try:
        driver.open_card()
        print("ready", flush=True)
        sys.stdin.readline()
        print(json.dumps(PROBES[sys.argv[1]](driver, **json.loads(sys.argv[2]))))
    except CudaError as error:
        raise UserError(str(error)) from None


if __name__ == "__main__":
    main()
