"""Building tenant.c, and reading what it and the manager print."""

import subprocess
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

from native.build import nvidia_header
from vcuda.common.libraries import SIMULATED_CUDA


def build_tenant(directory: Path) -> Path:
    header = nvidia_header("nvidia-cuda-runtime", "cuda.h")
    source, program = Path(__file__).with_suffix(".c"), directory / "tenant"
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-isystem", header.parent]
    subprocess.run(["cc", *flags, "-o", program, source, SIMULATED_CUDA], check=True)
    return program


def printed(output: str, verb: str) -> list[list[str]]:
    """The words after `verb`, for each line that begins with it."""
    return [line.split()[1:] for line in output.splitlines() if line.startswith(f"{verb} ")]


def seen_cards(output: str) -> list[tuple[str, int]]:
    """Each card's UUID and MiB."""
    return [(uuid, int(size)) for uuid, size in printed(output, "card")]


def fetch(port: int, path: str) -> requests.Response:
    with requests.Session() as session:
        session.trust_env = False
        return session.get(f"http://127.0.0.1:{port}{path}", timeout=30)


def metric(port: int, name: str, **labels: str) -> float | None:
    families = text_string_to_metric_families(fetch(port, "/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return next((s.value for s in samples if labels.items() <= s.labels.items()), None)
