"""Building small C programs with the compiler that builds the library."""

import platform
import subprocess
import sys

from native import build


def compile_c(output, source, *flags, libc=f"gnu.{build.OLDEST_GLIBC}"):
    """`source` is a path, or the text itself."""
    if isinstance(source, str):
        output.with_suffix(".c").write_text(source)
        source = output.with_suffix(".c")
    target = f"{platform.machine()}-linux-{libc}"
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-O2", "-s"]
    subprocess.run([*compiler, *build.c_flags(), source, *flags, "-o", output], check=True)
    return output
