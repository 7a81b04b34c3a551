"""The daemons' endless loops. Each repeats one finite step, and survives its failures."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from vcuda.common.errors import UserError

STUCK_SECONDS = 120
REPEAT_COMPLAINT_SECONDS = 60
RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)


def run_each(*steps: Callable[[], object]) -> None:
    """Runs the steps in order, each even if an earlier one fails. Raises the last failure."""
    with ExitStack() as stack:
        for step in reversed(steps):
            stack.callback(step)


class Loop:
    """Runs `step` every `period`, or sooner when woken, but always `rest` after the last run."""

    def __init__(self, name: str, step: Callable[[], None], period: float, rest: float = 0) -> None:
        self.name = name
        self.problem: str | None = None  # why the last step failed
        self._step = step
        self._period = period
        self._rest = rest
        self._woken = threading.Event()
        self._stopped = False
        self._began_at = time.monotonic()
        self._complained_at = 0.0
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def stuck(self) -> bool:
        return time.monotonic() - self._began_at > self._period + STUCK_SECONDS

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopped:
            self._began_at = time.monotonic()
            self._woken.clear()
            self.run_once()
            if self._rest:
                time.sleep(self._rest)
            if self._period and not self._stopped:
                self._woken.wait(min(self._period, RETRY_SECONDS) if self.problem else self._period)

    def run_once(self) -> None:
        try:
            self._step()
            self.problem = None
        except Exception as error:
            repeated = str(error) == self.problem
            if not repeated or self._began_at - self._complained_at > REPEAT_COMPLAINT_SECONDS:
                is_our_bug = not isinstance(error, UserError | OSError)
                log.warning("%s: %s", self.name, error, exc_info=is_our_bug)
                self._complained_at = self._began_at
            self.problem = str(error)
