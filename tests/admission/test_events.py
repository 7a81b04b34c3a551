"""An invalid pod gets its one event, whatever the API server does meanwhile."""

import pytest

from tests.fakes.apiserver import StatusError
from tests.fakes.objects import pod
from tests.waiting import eventually


def pods_with_events(api):
    return sorted(event["involvedObject"]["name"] for event in api.all("events"))


@pytest.mark.parametrize(("status", "expected"), [(503, "ab"), (429, "ab"), (403, "b")])
def test_an_event_is_sent_again_if_that_may_help(api, start, status, expected):
    failures = [StatusError(status)]

    def fail_once(method, path):
        if path.endswith("/events") and failures:
            raise failures.pop()

    api.before = fail_once
    for name in "ab":
        api.put("pods", pod(name, 150))
    start()
    eventually(lambda: pods_with_events(api) == list(expected))
