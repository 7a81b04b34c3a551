"""What becomes of a pod, node or ConfigMap that we cannot read.

Anyone who may create a pod chooses the text that we parse, so a slip in a parser must cost that
pod alone. Each function that interprets an object is therefore a `reader`: whatever goes wrong
inside it, its caller sees a UserError, as it does for any invalid request.
"""

import functools
import logging
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from vcuda.common.errors import UserError, printable
from vcuda.kube.objects import Object
from vcuda.model.requests import InvalidRequestError

Subject = TypeVar("Subject", bound=Object)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_REPORT = 500  # characters
REMEMBERED_REPORTS = 4096

log = logging.getLogger(__name__)


class UnreadableError(InvalidRequestError):
    """We do not know what the object says. Unlike an invalid request, it may well be running."""


def reader(
    read: Callable[Concatenate[Subject, Arguments], Result],
) -> Callable[Concatenate[Subject, Arguments], Result]:
    """Makes an unforeseen failure an UnreadableError, and logs it under the object's name."""

    @functools.wraps(read)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return read(*args, **kwargs)  # type: ignore[arg-type]
        except UserError:
            raise
        except Exception as error:
            subject = next(one for one in (*args, *kwargs.values()) if isinstance(one, Object))
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(place.filename).name}:{place.lineno}"
            cause = f"cannot be read ({type(error).__name__} at {where}: {str(error)[:200]})"
            report(subject, cause)
            fix = "undo the last change to it, and report this as a bug"
            raise UnreadableError(f"{name_of(subject)} {cause}", fix) from error

    return guarded  # type: ignore[return-value]


def name_of(subject: Object) -> str:
    """As in "pod default/train-0"."""
    kind = next(k for k in type(subject).__mro__ if Object in k.__bases__).__name__.lower()
    about = subject.metadata
    return f"{kind} {about.namespace}/{about.name}" if about.namespace else f"{kind} {about.name}"


def report(subject: Object, problem: str) -> None:
    """Logs the rest of a sentence that begins with the object's name, once however often read."""
    _log_once(subject.metadata.uid, f"{name_of(subject)} {problem}"[:MAX_REPORT])


@functools.lru_cache(maxsize=REMEMBERED_REPORTS)
def _log_once(_uid: str, text: str) -> None:
    log.warning("%s", printable(text))  # a command has no formatter to escape it
