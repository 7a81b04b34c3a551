"""The last commit, installed as users would, outside the checkout: `make test-install`."""

import functools
import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from elftools.elf.elffile import ELFFile

from native import build
from tests.native.programs import glibc_versions, symbols
from tests.native.rig import ROOT
from vcuda.common.libraries import INTERPOSER

SOURCES = ("wheel", "sdist", "git")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def install(directory, source):
    clone, built, environment = (directory / source / name for name in ("clone", "dist", "venv"))
    run("git", "clone", "--quiet", ROOT, clone)
    if source == "wheel":
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", built, clone)
    if source == "sdist":
        backend = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
        run(sys.executable, "-c", backend, built, cwd=clone, stdout=subprocess.DEVNULL)
    what = f"git+{clone.as_uri()}" if source == "git" else next(built.iterdir())
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    pinned = ("--constraint", ROOT / "constraints.txt", "--no-compile")
    run(*PIP, "--python", environment / "bin/python", "install", *pinned, what)
    clone.rename(clone.with_name("gone"))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: install(directory, source), SOURCES))
    return directory


@pytest.mark.parametrize("source", SOURCES)
def test_the_commands_start_and_the_selftest_passes(installed, source, tmp_path):
    commands = installed / source / "venv/bin"
    options = {"cwd": tmp_path, "env": {"PATH": os.defpath}}
    for name in ("gpu-manager", "gpu-admission", "kubectl-vcuda"):
        run(commands / name, "--help", **options, stdout=subprocess.DEVNULL)
    run(commands / "vcuda", "replay", "serving", "--core", "30", "--seconds", "1", **options)
    run(commands / "vcuda", "selftest", "--simulate", "--seconds", "2", "--json", "out", **options)
    report = json.loads((tmp_path / "out").read_text())
    assert report["simulated"]
    assert {result["verdict"] for result in report["results"]} == {"pass"}


def test_the_wheel_keeps_the_promise_of_its_manylinux_tag(installed, tmp_path):
    (wheel,) = (installed / "wheel/dist").iterdir()
    assert "-cp311-abi3-manylinux_2_17_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    libraries = [*tmp_path.rglob("*.so*"), *tmp_path.rglob("virtual-time")]
    assert len(libraries) == 6
    assert max(version for each in libraries for version in glibc_versions(each)) <= (2, 17)


def test_the_library_builds_for_aarch64(tmp_path):
    build.build_interposer(tmp_path, functools.partial(build.link_library, machine="aarch64"))
    library = tmp_path / INTERPOSER.name
    with library.open("rb") as file:
        assert ELFFile(file).get_machine_arch() == "AArch64"
    assert symbols(library)[0] == symbols(INTERPOSER)[0]
    assert max(glibc_versions(library)) <= (2, 17)
