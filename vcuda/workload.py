"""A plain CUDA program that keeps a card busy: `python -m vcuda.workload --help`.

It prints JSON lines: one once it is ready, then one for each report.
"""

import argparse
import ctypes
import json
import math
import time
from collections.abc import Callable
from typing import Any

from vcuda.common.errors import UserError, exit_on_user_error
from vcuda.common.sizes import parse_size
from vcuda.host.cuda import OUT_OF_MEMORY, CudaError, Driver

# It counts rather than watching a clock, so time spent switched out gets no work done. The
# barrier keeps the compiler from removing the loop.
SPIN_PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 steps) {
    .reg .pred %more;
    .reg .u64 %left;
    ld.param.u64 %left, [steps];
again:
    .pragma "nounroll";
    bar.sync 0;
    sub.s64 %left, %left, 16;
    setp.gt.s64 %more, %left, 0;
    @%more bra again;
    ret;
}
"""
_CALIBRATION_STEPS = 500_000
_QUEUED_SECONDS = 0.05


class Spinner:
    """Launches a kernel that takes a chosen number of steps, each of about a nanosecond."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        module = driver.get("cuModuleLoadData", SPIN_PTX)
        self.function = driver.get("cuModuleGetFunction", module, b"spin")

    def launcher(self, steps: int, stream: int = 0, blocks: int = 1) -> Callable[[], None]:
        """One launch, with its arguments made ready beforehand."""
        value = ctypes.c_uint64(steps)
        parameters = (ctypes.POINTER(ctypes.c_uint64) * 1)(ctypes.pointer(value))
        function, in_stream = ctypes.c_void_p(self.function), ctypes.c_void_p(stream)
        launch_kernel = self.driver.function("cuLaunchKernel")

        def launch() -> None:
            code = launch_kernel(function, blocks, 1, 1, 32, 1, 1, 0, in_stream, parameters, None)
            if code:
                raise CudaError("cuLaunchKernel", code)

        return launch

    def steps_per_second(self) -> float:
        """The best of several short runs, since a neighbour or a quota can only slow one down."""
        launch = self.launcher(_CALIBRATION_STEPS)
        start, end = (self.driver.get("cuEventCreate", 0) for _ in range(2))
        milliseconds, best = ctypes.c_float(), math.inf
        for _ in range(8):
            self.driver.call("cuEventRecord", start, 0)
            launch()
            self.driver.call("cuEventRecord", end, 0)
            self.driver.call("cuEventSynchronize", end)
            self.driver.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
            best = min(best, milliseconds.value / 1000)
        return _CALIBRATION_STEPS / max(best, 1e-6)


def try_to_allocate(driver: Driver, size: int) -> bool:
    """Take and keep the memory; False if it is refused."""
    try:
        driver.get("cuMemAlloc_v2", size)
    except CudaError as error:
        if error.code != OUT_OF_MEMORY:
            raise
        return False
    return True


def say(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def keep_busy(driver: Driver, kernel_seconds: float, seconds: float, asks: list[Any]) -> None:
    """Launch for so long, and ask for memory at the times in `asks`, which are (time, size)."""
    spinner = Spinner(driver)
    launch = spinner.launcher(int(kernel_seconds * spinner.steps_per_second()))
    start, kernels = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        while asks and asks[0][0] <= elapsed:
            size = asks.pop(0)[1]
            say(event="allocation", asked=size, granted=try_to_allocate(driver, size))
        for _ in range(math.ceil(_QUEUED_SECONDS / kernel_seconds)):
            launch()
            kernels += 1
        driver.call("cuCtxSynchronize")
    say(event="done", kernels=kernels, seconds=time.monotonic() - start)


def _ask(text: str) -> tuple[float, int]:
    size, _, when = text.partition("@")
    return float(when or 0), parse_size(size)


@exit_on_user_error
def main() -> None:
    parser = argparse.ArgumentParser("python -m vcuda.workload", description="Keep a card busy.")
    parser.add_argument("--seconds", type=float, default=10, help="default 10")
    parser.add_argument("--kernel-ms", type=float, default=1, help="default 1")
    parser.add_argument(
        "--allocate",
        type=_ask,
        action="append",
        default=[],
        metavar="SIZE[@SECONDS]",
        help="ask for memory, at the start or later, and keep it; may be repeated",
    )
    arguments = parser.parse_args()
    if not 0.001 <= arguments.kernel_ms <= 10_000:
        raise UserError("--kernel-ms is out of range: give 0.001 to 10000")
    driver = Driver()
    try:
        driver.open_card()
        free, total = driver.free_and_total()
        say(event="ready", cards=driver.get("cuDeviceGetCount"), free=free, total=total)
        keep_busy(driver, arguments.kernel_ms / 1000, arguments.seconds, sorted(arguments.allocate))
    except CudaError as error:
        raise UserError(str(error)) from None


if __name__ == "__main__":
    main()
