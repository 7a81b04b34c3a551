"""The node's core by itself: no kubelet, no API server and no pod."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from manager.containers.state import State
from manager.core.grants import Owner
from manager.core.node import NodeCore
from manager.core.stored import decode_grant, encode_grant
from vcuda.common.errors import FormatError, UserError
from vcuda.common.sizes import GIB
from vcuda.model.cards import Card
from vcuda.model.requests import ContainerRequest, PodRequest, Usage
from vcuda.placement import NoRoomError, place
from vcuda.tenants.pages import CardQuota, ComputePolicy

# Frozen: every later release must still read this.
GRANT_V1 = (
    b'{"uid":"u","namespace":"n","pod":"p","shares":[{"container":"c","role":"app","core":50,'
    b'"memory":268435456,"cards":["GPU-1"],"token":"0123456789abcdef"}],"core_limit":80,'
    b'"inherited":false,"version":1}'
)
TOKEN = "0123456789abcdef"
CARDS = tuple(
    Card(minor=n, size=gib * GIB, uuid=f"GPU-{n:08}-0000-0000-0000-000000000000")
    for n, gib in enumerate((8, 16))
)
WORKING = {card.uuid: card.minor for card in CARDS}
HALF = ContainerRequest("c", 1, 50, GIB)


class TenantFiles:
    """Stands in for ContainerFiles, with no driver or device to copy."""

    def write(self, tenant, name, quota, minors, old):
        tenant.prepare(name, quota)


@pytest.fixture
def state(tmp_path):
    (made := State(tmp_path)).create()
    return made


def started(state):
    (core := NodeCore(state, TenantFiles(), ComputePolicy.TURNS)).load()
    return core


def grant(core, asked, uid="u", **owner):
    request = PodRequest((asked,))
    choose = lambda used: place(request, CARDS, used)  # noqa: E731
    return core.grant(Owner(uid, "n", "p", **owner), request, CARDS, choose)


def test_each_step_of_an_owners_life_can_be_repeated(state):
    core = started(state)
    assert grant(core, HALF) == grant(core, HALF)
    tenancy = core.prepare("u", "c", TOKEN, WORKING)
    assert core.prepare("u", "c", TOKEN, WORKING) == tenancy
    assert core.used(CARDS) == {0: Usage(50, GIB)}
    for _ in range(2):
        core.set_limit("u", 80)
        core.write_quotas()
        assert tenancy.tenant.quota().cards == (CardQuota(CARDS[0].uuid, 50, GIB, 80),)
    for _ in range(2):
        core.unprepare("u")
        assert (core.used(CARDS), state.stored_grants()) == ({}, [])
    with pytest.raises(UserError, match="has no cards on this node"):
        core.prepare("u", "c", TOKEN, WORKING)


def test_a_snapshot_never_changes(state):
    core = started(state)
    grant(core, HALF)
    before = core.snapshot
    core.prepare("u", "c", TOKEN, WORKING)
    core.unprepare("u")
    assert (list(before.grants), dict(before.tenancies)) == (["u"], {})
    with pytest.raises(TypeError):
        before.grants["other"] = None


def test_whatever_a_front_end_chooses_is_checked_again(state):
    core, request = started(state), PodRequest((HALF._replace(core_per_card=30),))

    def take_the_first_card(number):
        with suppress(NoRoomError):
            core.grant(Owner(str(number), "n", "p"), request, CARDS, lambda _: {"c": (0,)})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(take_the_first_card, range(40)))
    assert core.used(CARDS) == {0: Usage(90, 3 * GIB)}


@pytest.mark.parametrize(
    ("asked", "core_and_caps"),
    [
        (HALF, [(50, GIB)]),
        (ContainerRequest("c", 2, preferred_memory=GIB), [(100, None)] * 2),
        (ContainerRequest("c", 2, 30, GIB), [(30, GIB)] * 2),
        (ContainerRequest("c", 2, 30, memory_percent=50), [(30, 4 * GIB), (30, 8 * GIB)]),
        (ContainerRequest("c", 2, 100, GIB), [(100, GIB)] * 2),
        (ContainerRequest("c", 1, 100, memory_percent=25), [(100, 2 * GIB)]),
    ],
)
def test_every_kind_of_request_gets_its_quota_and_outlives_the_manager(state, asked, core_and_caps):
    grant(core := started(state), asked)
    quota = core.prepare("u", "c", TOKEN, WORKING).tenant.quota()
    assert [(card.core, card.memory) for card in quota.cards] == core_and_caps
    assert started(state).snapshot == core.snapshot


def test_a_slow_start_holds_up_no_other_and_misses_no_resize(state, monkeypatch):
    grant(core := started(state), HALF)
    write = TenantFiles.write

    def write_while_others_work(*arguments):
        with ThreadPoolExecutor(1) as other:
            other.submit(grant, core, HALF, "other").result(timeout=30)
            other.submit(core.set_limit, "u", 80).result(timeout=30)
            other.submit(core.write_quotas).result(timeout=30)
        write(*arguments)

    monkeypatch.setattr(TenantFiles, "write", write_while_others_work)
    tenant = core.prepare("u", "c", TOKEN, WORKING).tenant
    core.write_quotas()
    assert tenant.quota().cards[0].ceiling == 80


def test_a_quota_that_cannot_be_written_holds_up_no_other(state):
    core, tenants = started(state), []
    for uid in "01234567":
        grant(core, HALF._replace(core_per_card=10), uid)
        tenants.append(core.prepare(uid, "c", uid * 16, WORKING).tenant)
        core.set_limit(uid, 80)
    for spoilt in tenants[::2]:
        (spoilt.config / "quota").unlink()
        (spoilt.config / "quota").mkdir()
    with pytest.raises(IsADirectoryError):
        core.write_quotas()
    assert [tenant.quota().cards[0].ceiling for tenant in tenants[1::2]] == [80] * 4


def test_a_damaged_grant_that_cannot_be_set_aside_does_not_stop_the_node(state):
    (state.grants / "u").write_bytes(GRANT_V1)
    (state.grants / "damaged").touch()
    state.unreadable.touch()  # in the directory's place
    assert list(started(state).snapshot.grants) == ["u"]


def test_a_claims_grant_is_stored_apart_from_the_pods(state):
    grant(core := started(state), HALF, is_claim=True)
    core.prepare("u", "c", TOKEN, WORKING)
    assert not list(state.grants.iterdir())
    assert started(state).snapshot.grants["u"].owner.is_claim
    core.unprepare("u")
    assert not started(state).snapshot.grants


def test_a_released_grant_loads_and_a_newer_one_is_named_and_kept(state, caplog):
    (state.grants / "u").write_bytes(GRANT_V1)
    (state.grants / "newer").write_bytes(b'{"version":2}')
    (state.grants / ".draft").write_bytes(GRANT_V1[:9])
    (tenancy,) = started(state).snapshot.tenancies.values()
    assert (tenancy.name, tenancy.tenant) == ("n/p/c", state.tenant(TOKEN))
    assert tenancy.quota.cards == (CardQuota("GPU-1", 50, GIB // 4, 80),)
    assert [path.name for path in state.grants.iterdir()] == ["u"]
    state.empty_trash()
    (kept,) = state.unreadable.iterdir()
    assert kept.read_bytes() == b'{"version":2}'
    assert f"newer is set aside as {kept}: the grant has version 2" in caplog.text


def test_a_stored_grant_is_written_back_as_it_was():
    assert json.loads(encode_grant(decode_grant(GRANT_V1))) == json.loads(GRANT_V1) | {
        "static": False
    }
    static = GRANT_V1.replace(b'"version"', b'"static":true,"version"')
    assert decode_grant(static).owner.is_static
    assert encode_grant(decode_grant(static)) == static


@pytest.mark.parametrize(
    "data",
    [b"", GRANT_V1.replace(b'"GPU-1"', b""), GRANT_V1.replace(b'"token"', b'"caps":[],"token"')],
)
def test_a_damaged_grant_is_refused(data):
    with pytest.raises(FormatError, match="damaged"):
        decode_grant(data)
