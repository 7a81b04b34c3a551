"""Which builder deploy/build-image calls, and how. `make e2e` runs it with the real buildah."""

import shutil
import subprocess

import pytest

import vcuda
from tests.deploy.tools import DEPLOY, ROOT


@pytest.fixture
def build(tmp_path):
    for name in ("bash", "dirname", "readlink", "rm", "sed"):
        (tmp_path / name).symlink_to(shutil.which(name))

    def run(statuses, **variables):
        for name, status in statuses.items():
            (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {status}\n')
            (tmp_path / name).chmod(0o755)
        variables["PATH"] = str(tmp_path)
        return subprocess.run(
            [DEPLOY / "build-image"], env=variables, capture_output=True, text=True
        )

    return run


def test_a_docker_client_with_no_engine_is_passed_over(build):
    done = build({"docker": 1, "podman": 0}, REPOSITORY="localhost:5000/gpu", BASE="mine")
    image = f"localhost:5000/gpu:{vcuda.__version__}"
    call = done.stdout.splitlines()[0]
    assert call.startswith(f"podman build --tag {image} ")
    assert call.endswith(f" --build-arg BASE=mine {ROOT}")


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({}, "found no working docker, podman or buildah"),
        ({"REPOSITORY": "vcuda:1"}, "leave the tag out"),
        ({"BUILDER": "kaniko"}, "use docker, podman or buildah"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(build, variables, complaint):
    done = build({"docker": 1}, **variables)
    assert (done.returncode, complaint in done.stderr) == (2, True)
