"""The release's own tests of its Python, run on today's code.

They are the largest program that was written against the released names.
"""

import shutil
import subprocess
import sys
import tempfile

from tests import released

FOLDERS = ("tests/admission", "tests/manager", "tests/vcuda")
# It replaces the `time` that reports.py imports by a stand-in that has no `thread_time`.
TIED_TO_THE_INSIDE = (
    "tests/manager/test_reports.py::test_a_flood_is_read_no_faster_than_its_allowance"
)


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="vcuda-released-") as copy:
        for name in ("tests", "benchmarks", "deploy", "examples"):
            shutil.copytree(released.tree() / name, f"{copy}/{name}")
        shutil.copy(released.tree() / "pyproject.toml", copy)
        options = ("--quiet", "--numprocesses=2", "--deselect", TIED_TO_THE_INSIDE)
        return subprocess.call([sys.executable, "-m", "pytest", *options, *FOLDERS], cwd=copy)


if __name__ == "__main__":
    sys.exit(main())
