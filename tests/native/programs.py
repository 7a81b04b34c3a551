"""Building small C programs with the compiler that builds the library, and looking into them."""

import platform
import re
import subprocess
import sys

from elftools.elf.elffile import ELFFile

from native import build


def compile_c(output, source, *flags, libc=f"gnu.{build.OLDEST_GLIBC}"):
    """`source` is a path, or the text itself."""
    if isinstance(source, str):
        output.with_name(f"{output.name}.c").write_text(source)
        source = output.with_name(f"{output.name}.c")
    target = f"{platform.machine()}-linux-{libc}"
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-O2", "-s"]
    subprocess.run([*compiler, *build.c_flags(), source, *flags, "-o", output], check=True)
    return output


def symbols(path):
    """The names that a library exports, and those that it imports."""
    with path.open("rb") as file:
        table = [s for s in ELFFile(file).get_section_by_name(".dynsym").iter_symbols() if s.name]
    imported = {symbol.name for symbol in table if symbol["st_shndx"] == "SHN_UNDEF"}
    return {symbol.name for symbol in table} - imported, imported


def glibc_versions(path):
    with path.open("rb") as file:
        needs = ELFFile(file).get_section_by_name(".gnu.version_r")
        names = [
            v.name for _, versions in (needs.iter_versions() if needs else []) for v in versions
        ]
    return [tuple(map(int, re.findall(r"\d+", name))) for name in names]
