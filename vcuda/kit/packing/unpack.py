"""The kit's `__main__`. A library cannot be loaded from a zip file, so it unpacks itself first.

Old Pythons must be able to parse this file, to be told that they are too old.
"""

import os
import platform
import sys
import tempfile
import zipfile
from pathlib import Path

OLDEST_PYTHON = (3, 11)


def refuse(problem: str) -> None:
    print(f"{Path(sys.argv[0]).name}: {problem}", file=sys.stderr)
    raise SystemExit(2)


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        refuse(f"this is Python {platform.python_version()}; run it with 3.11 or later")
    if os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC:
        refuse(f"nothing may run from {tempfile.gettempdir()}; set TMPDIR to another directory")
    with tempfile.TemporaryDirectory(prefix="vcuda-kit-", ignore_cleanup_errors=True) as root:
        with zipfile.ZipFile(Path(__file__).parent) as archive:
            processor = archive.read("processor").decode()
            for member in archive.infolist():  # extracting alone forgets which files may be run
                Path(archive.extract(member, root)).chmod(member.external_attr >> 16 & 0o777)
        if processor != platform.machine():
            refuse(f"it was built for {processor}; run `make gpu-kit` on {platform.machine()}")
        sys.path[0] = root
        from vcuda.kit import command

        command.main()


if __name__ == "__main__":
    main()
