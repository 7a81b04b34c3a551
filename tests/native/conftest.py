import contextlib
import itertools
import os

import cloudpickle
import pytest

from tests.native.rig import ROOT, Node


@pytest.fixture(autouse=True)
def send_test_code_whole(request):
    """By name, each process would import the test's module and pytest, in a third of a second."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture
def make_node(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda *cards, **model: stack.enter_context(
            Node(tmp_path / str(next(numbers)), *cards, **model)
        )


@pytest.fixture
def node(make_node):
    return make_node()


@pytest.fixture(scope="session")
def tool():
    """The first file that matches a pattern under .tools. CI must have them all."""

    def find(pattern):
        found = next((ROOT / ".tools").glob(pattern), None)
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {pattern}: run .ci/tools")
        return found

    return find
