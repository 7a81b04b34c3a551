"""Runs the tests of the C code on builds with gcc's sanitizers: `make sanitize`."""

import functools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from native import build

RUNTIMES = {"address,undefined": "libasan.so", "thread": "libtsan.so"}
# The runtime calls dlsym before it is ready to be called back.
BEFORE_THE_RUNTIME = {"lookup.c", "real_dlsym.c"}
# Left out: tests of the library as it is shipped, and those that need a process to be quick, quiet
# or one of hundreds.
CHOSEN = (
    "not (test_loading or test_real_driver or test_headers or never_woken or killed_at_any"
    " or two_hundred or 100000 or every_way)"
)


def link(sanitizers, output, sources, *flags):
    output.parent.mkdir(exist_ok=True)
    gcc = ["gcc", *build.c_flags(), "-w", "-O2", "-g", "-fPIC", "-fvisibility=hidden", *flags]
    objects = [
        output.with_name(f"{output.name}-{source.parent.name}-{source.stem}.o")
        for source in sources
    ]

    def compile_one(source, into):
        checks = [] if source.name in BEFORE_THE_RUNTIME else [f"-fsanitize={sanitizers}"]
        subprocess.run([*gcc, *checks, "-c", source, "-o", into], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, sources, objects))
    library = ("-shared", f"-Wl,-soname,{output.name}", "-Wl,-z,nodelete", "-o", output)
    subprocess.run([*gcc, f"-fsanitize={sanitizers}", *objects, *library], check=True)
    for each in objects:
        each.unlink()


def passes(sanitizers, directory, words):
    build.build_interposer(directory, functools.partial(link, sanitizers), checked=True)
    build.build_simulator(directory, functools.partial(link, sanitizers))
    runtime = subprocess.check_output(
        ["gcc", f"-print-file-name={RUNTIMES[sanitizers]}"], text=True
    )
    log = f"log_path={directory}/report"
    environment = {
        **os.environ,
        "VCUDA_SANITIZED": f"{directory}:{runtime.strip()}",
        "ASAN_OPTIONS": f"{log} detect_leaks=0",  # Python keeps much until it exits
        "UBSAN_OPTIONS": f"{log} halt_on_error=1 print_stacktrace=1",
        "TSAN_OPTIONS": f"{log} die_after_fork=0 report_thread_leaks=0 report_signal_unsafe=0",
    }
    # ThreadSanitizer cannot cope with every random address layout.
    pytest = ["setarch", "-R", sys.executable, "-m", "pytest", "-q", "tests/native", "-k", CHOSEN]
    status = subprocess.run([*pytest, *words], env=environment, check=False).returncode
    reports = sorted(directory.glob("report.*"))
    for report in reports:
        print(report.read_text())
    print(f"-fsanitize={sanitizers}: {len(reports)} reports", flush=True)
    return not status and not reports


def main():
    for sanitizers in RUNTIMES:
        with tempfile.TemporaryDirectory(prefix="vcuda-sanitize-") as name:
            if not passes(sanitizers, Path(name), sys.argv[1:]):
                sys.exit(1)


if __name__ == "__main__":
    main()
