"""One object that does not decode costs only its own odd fields."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fakes.objects import CORE, as_pod, placed_pod
from vcuda.kube import Pod
from vcuda.kube.client import Page
from vcuda.kube.decoding import decode, tamed


def listing(*pods):
    return json.dumps({"metadata": {"resourceVersion": "7"}, "items": pods}).encode()


@pytest.mark.parametrize(
    "path",
    [
        ("metadata", "deletionTimestamp"),
        ("metadata", "annotations", "note"),
        ("spec", "priority"),
        ("spec", "containers", 0, "env"),
        ("spec", "containers", 0, "resources", "limits", "cpu"),
    ],
)
def test_a_field_of_the_wrong_type_is_left_out_and_named(path, caplog):
    sound, odd = placed_pod("sound", 10, 1, "a", 0), placed_pod("odd", 10, 1, "a", 1)
    expected, parent = as_pod(odd), odd
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = {"of": "a later Kubernetes"}
    expected.lost_fields = (".".join(map(str, path)),)
    for _ in range(2):
        page = decode(listing(odd, sound), Page[Pod])
        assert (page.metadata.version, page.items) == ("7", [expected, as_pod(sound)])
    said = f"pod default/odd is read without {expected.lost_fields[0]}, which cannot be decoded"
    assert caplog.messages == [said]


@pytest.mark.parametrize(
    "value",
    [b'{"f:a":' * 9990 + b'"]}"' + b"}" * 9990, rb'"\ud800"', b'"\xff"', b"null"],
    ids=["deep", "half a surrogate pair", "not UTF-8", "null"],
)
def test_a_field_that_we_do_not_read_loses_nothing(value):
    odd = placed_pod("odd", 10, 1, "a", 1)
    expected = as_pod(odd)
    odd["metadata"] |= {"managedFields": "HERE", "labels": None}
    (found,) = decode(listing(odd).replace(b'"HERE"', value), Page[Pod]).items
    assert found == expected
    assert found.spec.containers[0].resources.limits[CORE] == "10"


@pytest.mark.parametrize(
    "data", [b"<html>", b"[]", b"{}", b'{"metadata":{},"items":[3]}', b'{"x":' + b"[" * 10**6]
)
def test_what_is_no_listing_at_all_is_refused(data):
    with pytest.raises(msgspec.DecodeError):
        decode(data, Page[Pod])


TEXT = st.text(st.sampled_from('[]{}"\\u,:é😀\n'))


@settings(derandomize=True, deadline=None)
@given(
    st.recursive(TEXT | st.integers(), lambda one: st.lists(one) | st.dictionaries(TEXT, one)),
    st.booleans(),
)
def test_taming_changes_nothing_in_ordinary_json(value, escaped):
    assert json.loads(tamed(json.dumps(value, ensure_ascii=escaped).encode())) == value
