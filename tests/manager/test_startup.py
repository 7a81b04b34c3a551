"""What cannot work is refused in one line that names the fix."""

import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from manager.containers.state import State
from manager.main import Daemon
from manager.settings import parse_settings
from manager.web import WebServer
from vcuda.common.errors import UserError
from vcuda.common.sizes import GIB


@pytest.mark.parametrize(
    ("flag", "fix"),
    [
        ("--compute-policy=fair", "turns, cap or off"),
        ("--node-labels=gpu", "key=value"),
        ("--node-labels=a=b c", "key=value"),
        ("--query-port=70000", "0 to 65535"),
        ("--sample-period=nan", "0.01 to 60"),
        ("--sample-period=soon", "--sample-period"),
        ("--extra-config=/absent.json", "correct or drop it"),
        ("--volume-config=/dev/null", "correct or drop it"),
        ("--virtual-manager-path=", "give a directory"),
        ("--virtual-manager-path=/dev/null/state", "--virtual-manager-path"),
        (f"--device-plugin-path=/{'x' * 100}", "shorten"),
        ("--kubeconfig=/absent", "pass --kubeconfig"),
        ("--no-such-flag", "--help"),
    ],
)
def test_a_bad_flag_names_its_fix(tmp_path: Path, flag: str, fix: str) -> None:
    with pytest.raises(UserError, match=fix) as caught:
        Daemon(parse_settings([f"--virtual-manager-path={tmp_path}", flag]))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("bit", "word"), [(os.ST_RDONLY, "read-only"), (os.ST_NOEXEC, "noexec")])
def test_an_unusable_state_directory_is_refused(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, bit: int, word: str
) -> None:
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=bit))
    with pytest.raises(UserError, match=f"{word} file system; mount it"):
        State(tmp_path / "state").check()


def test_upstreams_flags_and_variables_are_taken(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    stock = {"NODE_NAME": "Node-A", "LOG_LEVEL": "4", "FIND_BASE": "/usr/local/host"}
    for name, value in (stock | {"EXTRA_FLAGS": "--logtostderr=false  --query_port=9"}).items():
        monkeypatch.setenv(name, value)
    words = """
        --extra-config=/etc/gpu-manager/extra-config.json --log-dir=/var/log/gpu-manager
        --volume-config=/etc/gpu-manager/volume.conf --share-mode=true --query-port 1
        --checkpoint-path=/c --driver=nvidia --allocation-check-period=30 --addr=x
        --container-runtime-endpoint=x --docker-endpoint=x --cgroup-driver=systemd
        --runtime-request-timeout=5s --wait-timeout=1m --sample-period=2
        -logtostderr -mps -query-kubelet=false --kubelet-address=x --kubelet-port=10250
        --client-cert= --client-key= --token= --timeout=10 -health-check=false --memory-unit=TiB
    """
    found = parse_settings(words.split())
    assert (found.node, found.verbosity, found.query_port) == ("node-a", 4, 9)
    assert (found.driver_root, found.health_check) == (Path("/usr/local/host"), False)
    assert found.memory_unit == GIB
    assert "neither GiB nor MiB" in caplog.text


def test_help_leaves_out_the_flags_that_do_nothing(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        parse_settings(["--help"])
    text = capsys.readouterr().out
    assert "--memory-unit" in text
    assert not any(flag in text for flag in ("--mps", "--cgroup-driver", "--logtostderr"))


def test_a_port_in_use_is_named() -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UserError, match="--query-port"),
    ):
        WebServer(*taken.getsockname(), {})
