"""The harness itself: what the other tests take for granted."""

import pytest

from tests.e2e.harness import Cluster, container, pod, scheduler_config


@pytest.mark.also_on_old_kubernetes
def test_a_chosen_scheduler_configuration_takes_effect(cluster: Cluster) -> None:
    absent = {"urlPrefix": "http://127.0.0.1:1/absent", "filterVerb": "filter"}
    cluster.use_scheduler(scheduler_config(absent))
    created = cluster.create(pod("plain", container("main", command=["/sbin/ldconfig", "-p"])))
    assert "/absent/filter" in cluster.wait_event(created, "FailedScheduling")["message"]
    cluster.use_scheduler(None)
    cluster.wait_phase("plain", "Succeeded")
    assert "libc.so.6" in cluster.output("plain")
