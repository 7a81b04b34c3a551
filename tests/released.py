"""The last release, built from git, for tests that run it beside today's code.

`python -m tests.released` builds it under .tools, as .ci/tools does. It shares .venv's packages.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

COMMIT = "572a7d2c382be43e0da86ea8186c088c7509ebda"
ROOT = Path(__file__).resolve().parents[1]
_BUILT = ROOT / ".tools" / f"released-{COMMIT[:7]}"


def tree() -> Path:
    """Its checkout, built in place. Without it the calling test is skipped, or in CI fails."""
    if not _BUILT.is_dir():
        reason = f"no build of release {COMMIT[:7]}: run `make released`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return _BUILT


def interposer() -> Path:
    return tree() / "native/lib/libvcuda.so"


def simulator_libraries() -> Path:
    """The directory of its libcuda.so.1 and libnvidia-ml.so.1."""
    return tree() / "native/lib/simulator"


def environment() -> dict[str, str]:
    """Variables that make Python import the release, whatever the working directory."""
    return {"PYTHONPATH": str(tree()), "PYTHONSAFEPATH": "1"}


def python(*words: str | Path) -> list[str]:
    """The command line of a Python that imports the release: `python("-c", "import vcuda")`."""
    variables = (f"{name}={value}" for name, value in environment().items())
    return ["env", *variables, sys.executable, *map(str, words)]


def command(name: str, *words: str | Path) -> list[str]:
    """The command line of one of its programs: `command("gpu-manager", "--simulate=1x16GiB")`."""
    scripts = tomllib.loads((tree() / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = scripts[name].split(":")
    start = f"import sys, {module}; sys.argv[0] = {name!r}; {module}.{function}()"
    return python("-c", start, *words)


def build() -> None:
    if _BUILT.is_dir():
        return
    git = ("git", "-C", ROOT)
    if subprocess.run([*git, "cat-file", "-e", COMMIT], check=False).returncode:  # a shallow clone
        subprocess.run([*git, "fetch", "--quiet", "origin", COMMIT], check=True)
    draft = _BUILT.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    archive = subprocess.check_output([*git, "archive", COMMIT])
    subprocess.run(["tar", "-x"], input=archive, cwd=draft, check=True)
    setup = (sys.executable, "setup.py", "--quiet", "build_ext", "--inplace")
    subprocess.run(setup, cwd=draft, check=True)
    draft.rename(_BUILT)


if __name__ == "__main__":
    build()
