"""Keeping a virtual machine's CPUs from halting, while a benchmark runs in real time."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

# It ends by itself if the benchmark is killed.
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]):\n    os.sched_yield()"


@contextlib.contextmanager
def cpus_awake() -> Iterator[None]:
    """A hypervisor gives a halted CPU to other guests, and can take milliseconds to bring it back.
    So each CPU gets a loop at idle priority, which a thread that wakes preempts. Across
    scheduling groups it still takes time from a thread that never sleeps, so it is no use for a
    load whose speed the host sets."""
    with contextlib.ExitStack() as stack:
        for cpu in os.sched_getaffinity(0):
            command = [sys.executable, "-c", _SPIN, str(os.getpid())]
            spinner = stack.enter_context(subprocess.Popen(command))
            stack.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, {cpu})
            os.sched_setscheduler(spinner.pid, os.SCHED_IDLE, os.sched_param(0))
        yield
