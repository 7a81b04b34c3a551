from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

from tests.admission.scheduler import Scheduler
from tests.fakes.apiserver import ApiServer


@pytest.fixture
def api() -> Iterator[ApiServer]:
    server = ApiServer()
    yield server
    server.close()


@pytest.fixture
def start(api: ApiServer) -> Iterator[Callable[..., Scheduler]]:
    """Starts an extender on `api`, and returns its caller."""
    with ExitStack() as running:
        yield lambda **options: running.enter_context(Scheduler.of_new_extender(api, **options))
