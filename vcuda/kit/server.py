"""The program that every process of a step runs: it calls the functions that it is sent.

A request is a line of JSON, [module, function, arguments, options]. The answer is a line with one
of the keys `value`, `skipped` and `failed`.
"""

import faulthandler
import importlib
import json
import os
import select
import signal
import threading
import traceback
from typing import Any

from vcuda.host.cuda import NOT_SUPPORTED, CudaError, MissingCallError


class Skipped(Exception):
    """The machine lacks something that the step needs."""


def _answer(request: str) -> dict[str, Any]:
    module, function, arguments, options = json.loads(request)
    try:
        return {"value": getattr(importlib.import_module(module), function)(*arguments, **options)}
    except (Skipped, MissingCallError) as error:
        return {"skipped": str(error)}
    except Exception as error:
        if isinstance(error, CudaError) and error.code == NOT_SUPPORTED:
            return {"skipped": f"the driver does not support {error.call}"}
        traceback.print_exc()
        return {"failed": f"{type(error).__name__}: {error}"}


def _end_with_the_kit(requests: int) -> None:
    """If the kit is killed, leave nothing on the card, even from a call that never returns."""
    hang_up = select.poll()
    hang_up.register(requests, select.POLLHUP)
    hang_up.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


def serve() -> None:
    # Frameworks print, and their workers read. Keep the two pipes out of their way.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # asked for when a step runs out of time
    threading.Thread(target=_end_with_the_kit, args=[requests.fileno()]).start()
    for request in requests:
        print(json.dumps(_answer(request)), file=answers, flush=True)
