"""The release's routes and metrics, asked of running daemons.

Each test runs against the release too, which proves these lists right. The lists of metrics and of
the manager's routes must also be all that it has.
"""

import re
import sys
from pathlib import Path

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests import released
from tests.e2e.harness import Daemon
from tests.e2e.tenant import build_tenant, fetch
from tests.fakes import objects
from tests.fakes.apiserver import ApiServer
from tests.fakes.certificates import self_signed
from tests.manager.rig import Rig, gpu_pod
from tests.waiting import wait_for
from vcuda.common.sizes import GIB
from vcuda.tenants.directory import Tenant
from vcuda.tenants.pages import CardQuota, Quota

STATUS_ROUTES = ("/healthz", "/readyz", "/version", "/metrics")
MANAGER_ROUTES = (*STATUS_ROUTES, "/metric", "/usage", "/graph")
INSPECT_ROUTES = tuple(f"/gpushare-scheduler/inspect{node}" for node in ("", "/", "/a"))
VERBS = (
    *(f"/scheduler/{verb}" for verb in ("predicates", "filter", "prioritize", "bind", "preempt")),
    *(f"/gpushare-scheduler/{verb}" for verb in ("filter", "bind")),
)


def metrics(prefix, kind, labels, names):
    return {prefix + name: (kind, set(labels.split())) for name in names.split()}


CONTAINER = "namespace pod container card uuid"
TENCENTS = "pod_name namespace node container_name"
ADMISSION_METRICS = {
    **metrics("vcuda_admission_", "histogram", "verb le", "call_seconds"),
    **metrics("vcuda_admission_", "counter", "verb", "errors"),
    **metrics("vcuda_admission_", "gauge", "", "ready placing reservations"),
    **metrics("vcuda_admission_", "gauge", "", "cards unhealthy_cards overbooked_cards"),
    **metrics("vcuda_admission_", "gauge", "", "booked_cards memory_bytes booked_memory_bytes"),
    **metrics("process_", "counter", "", "cpu_seconds"),
    **metrics("process_", "gauge", "", "virtual_memory_bytes resident_memory_bytes"),
    **metrics("process_", "gauge", "", "start_time_seconds open_fds max_fds"),
}
MANAGER_METRICS = {
    **metrics("vcuda_card_", "gauge", "card uuid model", "healthy memory_bytes memory_used_bytes"),
    **metrics("vcuda_card_", "gauge", "card uuid model", "busy_ratio processes_without_quota"),
    **metrics("vcuda_container_", "gauge", CONTAINER, "memory_quota_bytes memory_used_bytes"),
    **metrics("vcuda_container_share_", "gauge", CONTAINER, "quota_ratio limit_ratio used_ratio"),
    **metrics("vcuda_container_", "counter", CONTAINER, "busy_seconds throttled_seconds refusals"),
    **metrics("vcuda_container_", "counter", f"{CONTAINER} kind", "violations"),
}
TENCENTS_METRICS = {
    **metrics("container_", "gauge", f"{TENCENTS} gpu", "gpu_utilization"),
    **metrics("container_", "gauge", f"{TENCENTS} gpu_memory", "gpu_memory_total"),
    **metrics("container_", "gauge", f"{TENCENTS} req_of_gpu", "request_gpu_utilization"),
    **metrics("container_", "gauge", f"{TENCENTS} req_of_gpu_memory", "request_gpu_memory"),
}


def scrape(port, route):
    """Each family that has a sample, with its type and labels."""
    return {
        family.name: (family.type, {label for sample in family.samples for label in sample.labels})
        for family in text_string_to_metric_families(fetch(port, route).text)
        if family.samples and not family.name.endswith("_created")  # the client library's own
    }


def lost(frozen, found):
    return [
        name
        for name, (kind, labels) in frozen.items()
        if name not in found or found[name][0] != kind or not labels <= found[name][1]
    ]


def check_metrics(port, route, frozen, is_release):
    try:  # some have a sample only once NVML has been read a few times
        wait_for("every metric", lambda: not lost(frozen, scrape(port, route)), timeout=30)
    except TimeoutError:
        pytest.fail(f"{route} has lost {lost(frozen, scrape(port, route))}")
    assert not is_release or scrape(port, route) == frozen


@pytest.fixture(params=[False, True], ids=["today", "the release"])
def is_release(request, monkeypatch):
    for name, value in released.environment().items() if request.param else ():
        monkeypatch.setenv(name, value)
    return request.param


def check_build(daemon, is_release):
    """The release's daemons both load its compiled module."""
    loaded = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert ("/.tools/released-" in loaded) == is_release


def test_the_managers_routes_and_metrics(is_release, tmp_path):
    with Rig(program=build_tenant(tmp_path)) as rig:
        check_build(rig.start().manager, is_release)
        tenant = rig.run_pod(gpu_pod("p", 5, 4, card="0"))
        # A process that obeys a larger quota than its pod's, so that a violation is counted too.
        larger = Tenant(rig.directory / "larger")
        larger.prepare("larger", Quota((CardQuota(rig.uuids[0], 20, 8 * GIB),), managed=True))
        larger.socket.symlink_to(tenant.socket)
        rig.run(larger, "alloc", "3000", "spin", "600")
        check_metrics(rig.port, "/metrics", MANAGER_METRICS, is_release)
        check_metrics(rig.port, "/metric", TENCENTS_METRICS, is_release)
        wait_for("gpu-manager to be ready", lambda: fetch(rig.port, "/readyz").ok)
        assert [route for route in MANAGER_ROUTES if not fetch(rig.port, route).ok] == []
        unknown = fetch(rig.port, "/unknown")
        assert unknown.status_code == 404
        assert not is_release or set(re.findall(r"/\w+", unknown.text)) == set(MANAGER_ROUTES)


def test_the_extenders_routes_and_metrics(is_release, tmp_path, request):
    api = ApiServer()
    request.addfinalizer(api.close)
    api.put("nodes", objects.share_node("a", objects.cards(16)))
    certificate, key = self_signed(tmp_path, "webhook")
    argv = [Path(sys.executable).with_name("gpu-admission"), "--scheduler-name=ours"]
    argv += [f"--{name}address=127.0.0.1:0" for name in ("", "webhook-", "status-")]
    argv += ["--webhook-cert-file", certificate, "--webhook-private-key-file", key]
    daemon = Daemon([*argv, "--kubeconfig", api.kubeconfig(tmp_path / "config")], tmp_path / "log")
    request.addfinalizer(daemon.kill)

    def port(name):
        pattern = rf"{name} listens on 127\.0\.0\.1:(\d+)"
        return int(wait_for(name, lambda: re.search(pattern, daemon.log.read_text()))[1])

    http = urllib3.PoolManager(ca_certs=certificate, retries=False, timeout=30)
    extender, status = (f"http://127.0.0.1:{port(name)}" for name in ("extender", "status"))
    webhook = f"https://127.0.0.1:{port('webhook')}"
    wait_for("gpu-admission to be ready", lambda: fetch(port("status"), "/readyz").ok)
    check_build(daemon, is_release)

    pod = api.put("pods", objects.pod("p"))
    asked = {"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": pod}
    body = {"Pod": pod, "NodeNames": ["a"], "request": asked}  # enough for any verb to answer
    calls = [
        ("GET", base + route) for base in (extender, webhook, status) for route in STATUS_ROUTES
    ]
    calls += [("GET", extender + route) for route in INSPECT_ROUTES]
    calls += [("POST", extender + verb) for verb in VERBS] + [("POST", f"{webhook}/webhook")]
    calls += [unknown := ("POST", f"{extender}/scheduler/unknown")]
    assert [call for call in calls if http.request(*call, json=body).status != 200] == [unknown]
    check_metrics(port("status"), "/metrics", ADMISSION_METRICS, is_release)


@pytest.mark.parametrize(
    ("found", "is_lost"),
    [
        ({"m": ("gauge", {"pod", "added"}), "added": ("gauge", set())}, False),
        ({"renamed": ("gauge", {"pod"})}, True),
        ({"m": ("counter", {"pod"})}, True),
        ({"m": ("gauge", {"pod_name"})}, True),
    ],
)
def test_a_metric_may_gain_labels_but_must_keep_its_name_type_and_labels(found, is_lost):
    assert lost({"m": ("gauge", {"pod"})}, found) == ["m"] * is_lost
