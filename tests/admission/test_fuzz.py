"""Seeded damage to real bodies and objects: anything but a UserError is a fault."""

import copy
import json
import random
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import pytest

from admission.cache.cluster import Cache
from admission.cache.pending import PendingPods
from admission.verbs.extender import Extender
from admission.verbs.inspection import inspect
from admission.verbs.webhook import Webhook
from tests.fakes import objects
from tests.fakes.objects import as_node, as_pod, cards, container, pod, share, share_node
from vcuda.common.errors import UserError
from vcuda.dialects import request_of
from vcuda.kube import Node, Pod

ROUNDS = 1500
ODD_VALUES = (
    *(None, True, 0, -1, 1.5, 2**63, 2**70, 1e308, [], {}, [None], {"": None}),
    *("", " ", "0", "-1", "1,1", "0,1", "255", "256", "9" * 5000, "1e18", "1e400", "1e-400"),
    *("0.5", "500m", "8Ei", "NaN", "sNaN", "inf", "٣", "²", "\0", "\ud800", "%s\n\x1b[2J"),
    *("[" * 3000, '{"version":1}', '{"version":1,"cards":[{"minor":0,"size":0}]}'),
    '{"version":1,"containers":{"init":[-1,99999999999999999999]}}',
)


def damaged(chance, document):
    """A copy with up to three values replaced or removed."""
    document = copy.deepcopy(document)
    for _ in range(chance.randint(1, 3)):
        if places := list(_places(document)):
            parent, key = chance.choice(places)
            if chance.random() < 0.15:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return document


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def some_pod(chance, **spec):
    annotations = {
        objects.CARDS_0: "0",
        objects.IDX: "1",
        objects.PREDICATE_NODE: "a",
        objects.PREDICATE_TIME: str(10**18),
        "tencent.com/vcuda-core-limit": "80",
        "vcuda.io/init-cards": '{"version":1,"containers":{"init":[0]}}',
        "vcuda.io/policy": chance.choice(("priced", "binpack", "spread")),
        "vcuda.io/card-models": "T4",
        "vcuda.io/exclude-card-uuids": "GPU-9",
    }
    make = chance.choice((lambda name: container(20, 4, name), lambda name: share(2, name)))
    init, app = make("init"), make("main")
    app["resources"]["requests"] = {"cpu": "500m", "memory": "1Gi"}
    return pod("p", annotations=annotations, containers=[app], initContainers=[init], **spec)


@pytest.fixture
def cache():
    cache = Cache("priced", lambda: 10**18)
    cache.see_node(as_node(share_node("a", cards(16, 16))))
    return cache


def test_damaged_bodies_get_an_answer_or_a_user_error(cache):
    chance, answered = random.Random(1), 0
    client = SimpleNamespace(open=lambda *_, **__: None, get_pod=lambda *_: as_pod(pod("other")))
    extender = Extender(client, cache, PendingPods(client, cache), lambda: None)
    webhook = Webhook("ours", cache.never_fits)
    for _ in range(ROUNDS):
        one = some_pod(chance)
        uid = one["metadata"]["uid"]
        by_name = {"Pod": one, "Nodes": None, "NodeNames": ["a", "b"]}
        in_full = {"Pod": one, "Nodes": {"items": [{"metadata": {"name": "a"}}]}}
        victims = {"a": {"Pods": [{"UID": "x"}, {"metadata": {"uid": "y"}}], "NumPDBViolations": 0}}
        asked = {"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": one}
        order = {"PodName": "p", "PodNamespace": "default", "PodUID": uid, "Node": "a"}
        calls = (
            (extender.predicates, in_full),
            (extender.filter, by_name),
            (extender.gpushare_filter, by_name),
            (extender.prioritize, in_full),
            (extender.preempt, {"Pod": one, "NodeNameToVictims": victims}),
            (webhook.review, {"request": asked}),
        )
        verb, body = chance.choice(calls)
        for call, sent in ((verb, damaged(chance, body)), (extender.bind, order)):
            with suppress(UserError):
                msgspec.json.encode(call(json.dumps(sent).encode()))
                answered += 1
        cache.forget_pods([uid])
    assert answered > ROUNDS / 4  # the damage must get past the decoder often


def test_damaged_pods_and_nodes_never_spoil_the_cache(cache):
    chance, decoded = random.Random(2), 0
    for _ in range(ROUNDS):
        for manifest, kind, see in (
            (share_node("a", cards(16, 16), published=chance.random() < 0.5), Node, cache.see_node),
            (some_pod(chance, nodeName=chance.choice(("a", ""))), Pod, cache.see_pod),
        ):
            try:
                # As the API server would send it: valid JSON of the right types.
                seen = msgspec.json.decode(json.dumps(damaged(chance, manifest)), type=kind)
            except msgspec.DecodeError:
                continue
            decoded += 1
            see(seen)
        cache.learn()
        msgspec.json.encode(inspect(cache, "a"))
        cache.has_room(request_of(as_pod(some_pod(chance))), ["a"])
        if chance.random() < 0.2:
            cache.forget_pods(cache.pod_uids())
    assert decoded > ROUNDS / 2
    cache.forget_pods(cache.pod_uids())
    assert not any(state.used for state in cache.states().values())
