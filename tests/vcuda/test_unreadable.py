"""No pod, node or ConfigMap ends a command, and no text in an annotation trips a reader."""

import json
import random
import sys
from contextlib import suppress

import pytest

from admission.cache.cluster import Cache
from admission.verbs.inspection import inspect
from admission.verbs.webhook import Webhook
from tests.fakes import objects, odd
from tests.fakes.apiserver import ApiServer
from tests.fakes.objects import CORE, GPU_MEM, cards, container, pod, share, share_node, withdrawal
from tests.fakes.odd import TRAP
from vcuda import main as vcuda
from vcuda.dialects import gpushare, recorded_placement, request_of, tencent
from vcuda.doctor import scheduler
from vcuda.kube import Node, Pod, connect
from vcuda.kube.client import NODES, PODS
from vcuda.kube.unreadable import UnreadableError
from vcuda.kubectl import inspect_gpushare
from vcuda.kubectl import main as kubectl_vcuda
from vcuda.model.cards import CARDS_ANNOTATION
from vcuda.model.requests import InvalidRequestError

READERS = request_of, recorded_placement, gpushare.foreign_allocation, tencent.recorded_time_ns
FUZZED_PODS = 600
FUZZED_NODES = 150


@pytest.fixture
def api(tmp_path, monkeypatch):
    server = ApiServer()
    monkeypatch.setenv("KUBECONFIG", server.kubeconfig(tmp_path / "config"))
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 0)
    odd.lay_traps(monkeypatch.setattr)
    for name in "ab":
        server.put("nodes", share_node(name, cards(16, 16)))
    server.put("pods", objects.placed_pod("sound", 30, 4, "b", 0))
    server.put("pods", pod("waiting", 10, 1))
    yield server
    server.close()


@pytest.fixture
def run_every_command(monkeypatch, capsys):
    def run():
        """What each printed. Each must have dealt with the sound node and pod."""

        def output(command, *words):
            command(words)
            return capsys.readouterr().out

        def doctor(words):
            monkeypatch.setattr(sys, "argv", ["vcuda", "doctor", "--only=cluster", *words])
            with suppress(SystemExit):  # no scheduler answers its test pod
                vcuda.main()

        said = {
            "nodes": output(kubectl_vcuda.main, "nodes"),
            "nodes as JSON": output(kubectl_vcuda.main, "nodes", "-o", "json"),
            "pods": output(kubectl_vcuda.main, "pods"),
            "pods as JSON": output(kubectl_vcuda.main, "pods", "-o", "json"),
            "why": output(kubectl_vcuda.main, "why", "waiting"),
            "inspect": output(inspect_gpushare.main),
            "inspect -d": output(inspect_gpushare.main, "-d"),
            "doctor": output(doctor, "--node=a"),
        }
        assert "30%" in said["nodes"] and "would fit" in said["why"] and "\nb " in said["inspect"]
        assert all("sound" in said[key] for key in ("pods", "pods as JSON", "inspect -d"))
        assert " scheduler " in said["doctor"]
        for_people = "".join(text for key, text in said.items() if "JSON" not in key)
        assert for_people.replace("\n", "").isprintable()
        return said

    return run


def gpu_pod(name, in_gpushare, annotations, **spec):
    init, app = (share(2, n) if in_gpushare else container(20, 8, n) for n in ("init", "main"))
    return pod(name, annotations=annotations, containers=[app], initContainers=[init], **spec)


def booked_core(said):
    (node,) = (one for one in json.loads(said["nodes as JSON"])["nodes"] if one["name"] == "a")
    return [card["booked_core"] for card in node["cards"]]


@pytest.mark.parametrize("in_gpushare", [False, True])
@pytest.mark.parametrize("key", odd.every_annotation("a"))
def test_commands_pass_over_a_pod_whose_annotation_makes_a_reader_raise(
    api, run_every_command, key, in_gpushare
):
    annotations = odd.every_annotation("a") | {key: TRAP}
    api.put("pods", gpu_pod("odd", in_gpushare, annotations, nodeName="a"))
    api.put("pods", gpu_pod("unbound", in_gpushare, annotations | {objects.PREDICATE_NODE: "c"}))
    said = run_every_command()
    is_record = key in ([objects.IDX] if in_gpushare else [objects.CARDS_0, odd.INIT_CARDS])
    assert booked_core(said) == ([100, 100] if is_record else [0, 1 if in_gpushare else 20])
    assert " odd " in said["pods"]


@pytest.mark.parametrize(
    ("amount", "booked"), [(TRAP, [100, 100]), ([20], [100, 100]), ("1e30", [0, 0])]
)
def test_commands_pass_over_a_pod_whose_limit_cannot_be_read(
    api, run_every_command, caplog, amount, booked
):
    spoilt = objects.placed_pod("odd", 20, 4, "a", 1)
    spoilt["spec"]["containers"][0]["resources"]["limits"][CORE] = amount
    api.put("pods", spoilt)
    said = run_every_command()
    assert booked_core(said) == booked
    assert "pod default/odd " in caplog.text
    assert api.writes == []  # on a node that may be full, the doctor's pod could evict another


@pytest.mark.parametrize("value", [TRAP, "1e30", [1]])
@pytest.mark.parametrize(
    ("section", "field", "key"),
    [
        ("metadata", "annotations", CARDS_ANNOTATION),
        ("status", "allocatable", CORE),
        ("status", "allocatable", GPU_MEM),
        ("status", "allocatable", "cpu"),
        ("status", "capacity", GPU_MEM),
    ],
)
def test_commands_pass_over_a_node_that_cannot_be_read(
    api, run_every_command, section, field, key, value
):
    api.patch("nodes", "a", {section: {field: {key: value}}})
    said = run_every_command()
    if key in (CARDS_ANNOTATION, CORE):
        assert "FAILED   resources" in said["doctor"]
    if key != CORE:  # which the doctor alone reads
        assert "\na " not in said["inspect"]


def test_commands_show_an_unreadable_withdrawal_as_the_whole_node(api, run_every_command):
    api.put("configmaps", withdrawal("a", TRAP))
    assert run_every_command()["nodes"].count("Unhealthy") == 2


@pytest.mark.parametrize("key", odd.every_annotation("a"))
def test_no_kind_of_character_in_or_beside_a_sound_value_trips_a_reader(key):
    """The guard of the tests above is for bugs not yet found, so here it must have no work."""
    chance, sound = random.Random(key), odd.every_annotation("a")
    pods = [objects.as_pod(gpu_pod("p", either, sound, nodeName="a")) for either in (False, True)]
    for kind in odd.kinds_of_character():
        for character in chance.sample(kind, min(len(kind), 10)):
            value = sound[key]
            for text in (character, character + value, value + character, value[:-1] + character):
                for one in pods:
                    one.metadata.annotations[key] = text
                    for read in READERS:
                        try:
                            read(one)
                        except InvalidRequestError as error:
                            assert not isinstance(error, UnreadableError), ascii(text)


def test_no_text_in_annotations_trips_the_commands_or_the_extender(api, run_every_command, caplog):
    chance, cache = random.Random(1), Cache("priced")
    webhook = Webhook("ours", cache.never_fits)
    for number in range(FUZZED_NODES):
        one = share_node(f"node-{number}", cards(16, 16))
        one["metadata"]["annotations"] = odd.with_odd_text(chance, one["metadata"]["annotations"])
        api.put("nodes", one)
        api.put("configmaps", withdrawal(f"node-{number}", odd.odd_text(chance, "0,1")))
    for number in range(FUZZED_PODS):
        node = chance.choice(("a", f"node-{number % FUZZED_NODES}"))
        annotations = odd.with_odd_text(chance, odd.every_annotation(node))
        one = gpu_pod(f"p{number}", number % 2, annotations, nodeName=chance.choice((node, "")))
        asked = {"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": one}
        body = json.dumps({"request": asked}, ensure_ascii=False).encode(errors="replace")
        webhook.review(body)
        api.put("pods", one)
    run_every_command()

    client = connect()
    for one in client.items(NODES, Node):
        cache.see_node(one)
    for one in client.items(PODS, Pod):
        cache.see_pod(one)
        if one.spec.node_name and one.metadata.name != "sound":
            assert cache.residents(one.spec.node_name)[one.metadata.uid].request.containers
    cache.learn()
    json.dumps(inspect(cache, None))
    assert "has an invalid request" in caplog.text  # the text is odd enough to be noticed
    assert "cannot be read" not in caplog.text


def test_amounts_too_long_to_print_in_aliyuns_record_are_ignored(api, run_every_command):
    record = {odd.FOREIGN: f'{{"0":{{"1":{"9" * 4299}}}}}', objects.IDX: "1"}
    api.put("pods", gpu_pod("odd", True, record, nodeName="a"))
    assert run_every_command()["inspect"].splitlines()[1].split()[2:] == ["0/16", "2/16", "2/32"]
