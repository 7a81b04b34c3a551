"""Fixtures for tests on a real cluster. `tests/e2e/run` starts one and runs pytest inside it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.e2e.harness import Cluster, Daemon


@pytest.fixture(scope="session")
def running_cluster() -> Cluster:
    """For fixtures wider than one test; tests take `cluster`."""
    directory = os.environ.get("CLUSTER_INSIDE")
    if not directory:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs a real cluster: run `make e2e`")
    return Cluster(Path(str(directory)))


@pytest.fixture
def cluster(running_cluster: Cluster) -> Iterator[Cluster]:
    """The cluster, emptied of pods afterwards.

    The scheduler keeps its configuration from test to test, so a test that creates pods
    says which it needs with `cluster.use_scheduler`.
    """
    yield running_cluster
    running_cluster.delete_pods()


@pytest.fixture
def start_daemon(running_cluster: Cluster) -> Iterator[Callable[..., Daemon]]:
    """Starts a program on the node for this test: `start_daemon("gpu-admission", "--v=4")`."""
    with ExitStack() as running:

        def start(*argv: str | Path) -> Daemon:
            daemon = running_cluster.daemon(*argv)
            running.callback(daemon.stop)
            return daemon

        yield start
