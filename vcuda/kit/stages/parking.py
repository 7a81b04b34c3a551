"""One small process of our own, checkpointed and restored by the driver."""

import time

from vcuda.kit.probes import parking
from vcuda.kit.stages.watching import Observer
from vcuda.kit.steps import Lab, Step

# NVML is reported to list a parked process for about a second more.
_NVML_LAG_SECONDS = 3


def park_and_wake(lab: Lab) -> None:
    observer, process = Observer(lab), lab.start()
    process.call(parking.fill)
    lab.record(resident_bytes=observer.added_bytes())
    lab.record(lock=process.call(parking.move, "Lock"))
    lab.record(checkpoint=process.call(parking.move, "Checkpoint"))

    start = time.monotonic()
    while observer.added_bytes() > 0 and time.monotonic() - start < _NVML_LAG_SECONDS:
        time.sleep(0.05)
    lab.record(parked_bytes=observer.added_bytes(), nvml_lag_seconds=time.monotonic() - start)
    lab.record(restore=process.call(parking.move, "Restore"))
    lab.record(unlock=process.call(parking.move, "Unlock"))
    lab.record(intact=process.call(parking.is_intact))

    # A second round, since a blocked call might keep the restore from ever returning.
    process.call(parking.move, "Lock")
    process.call(parking.move, "Checkpoint")
    lab.record(call_blocks=process.call(parking.call_meanwhile, 0.5))
    process.call(parking.move, "Restore")
    process.call(parking.move, "Unlock")
    lab.record(call_error=process.call(parking.outcome_of_call))


STEPS = [Step("parking/self", park_and_wake, 90)]
