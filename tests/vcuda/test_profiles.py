import json

import pytest

from vcuda.common.errors import UserError
from vcuda.simulator.node import Model
from vcuda.simulator.profiles import Profile, load_profile

MODEL = {"slice_ns": 1_024_000, "switch_ns": 0, "eager_events": 1}
PROFILE = {"version": 1, "name": "NVIDIA H100", "multiprocessors": 132, "model": MODEL}


@pytest.fixture
def load(tmp_path):
    def load_one(content):
        text = content if isinstance(content, str) else json.dumps(PROFILE | content)
        (tmp_path / "profile.json").write_text(text)
        return load_profile(tmp_path / "profile.json")

    return load_one


def test_fields_not_given_keep_their_defaults_and_unknown_ones_are_ignored(load):
    profile = load({"model": MODEL | {"warp_drive_ns": "soon"}, "note": "mine"})
    model = Model(slice_ns=1_024_000, switch_ns=0, eager_events=True)
    assert profile == Profile("NVIDIA H100", model, 132)
    assert profile.model.eager_events is True


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 2, "model": None}, "has version 2 and this release reads 1"),
        ({"version": "1"}, 'version is "1"'),
        ({"name": None}, 'needs a text as "name"'),
        ({"model": []}, 'an object as "model"'),
        ({"multiprocessors": 0}, "multiprocessors is 0; give a whole number from 1 to 1024"),
        ({"model": {"slice_ns": 0}}, "slice_ns is 0; give a whole number from 1000 to"),
        ({"model": {"switch_ns": -1}}, "switch_ns is -1"),
        ({"model": {"launch_ns": 2.5}}, "launch_ns is 2.5"),
        ({"model": {"launch_ns": 2**63}}, "launch_ns is 9223"),
        ({"model": {"context_bytes": 2**40}}, "context_bytes is 1099"),
        ({"model": {"eager_events": 2}}, "eager_events is 2; give a whole number from 0 to 1"),
        ("{}", "version is missing"),
        ("[]", "not a JSON object"),
        ('{"version": 1,', r"not JSON \(.*line 1"),
        ("[" * 60_000, "not JSON"),
        (" " * 70_000, "larger than a profile's 64 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_faulty_profile_is_refused_with_the_fix(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_a_missing_profile_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*No such file.*or the profile\.json"):
        load_profile(tmp_path / "absent")
