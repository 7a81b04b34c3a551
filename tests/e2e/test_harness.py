"""The harness itself: what the other tests take for granted."""

from tests.e2e.harness import Cluster, container, pod, scheduler_config


def test_a_chosen_scheduler_configuration_takes_effect(cluster: Cluster) -> None:
    cluster.use_scheduler({**scheduler_config(), "profiles": [{"schedulerName": "chosen"}]})
    lister = container("main", command=["/sbin/ldconfig", "-p"])
    cluster.create(pod("plain", lister, schedulerName="chosen"))
    cluster.wait_phase("plain", "Succeeded")
    assert "libc.so.6" in cluster.output("plain")
