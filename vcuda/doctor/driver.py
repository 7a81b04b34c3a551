"""The driver, its device nodes, and the links by which systemd knows them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pynvml

from vcuda.doctor.findings import Finding, failed, ok, warning
from vcuda.errors import UserError
from vcuda.nvml import start_nvml

NVML = "libnvidia-ml.so"
HOST_DEVICES = Path("/dev")
# The host's root as the chart mounts it, the GPU Operator's, and GKE's.
USUAL_ROOTS = tuple(map(Path, ("/host", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia")))
_LIBRARY_DIRECTORIES = ("usr/lib/*/nvidia/current", "usr/lib/*", "usr/lib64", "lib64")
_SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
_NOT_YET = "gpu-manager makes them when the first GPU pod starts"


class Driver(NamedTuple):
    devices: Path  # the directory of its nodes
    nodes: dict[str, bool]  # by name: whether a running process depends on it


def find_nvml(root: Path | None, manager: int | None) -> Path | None:
    """The file under `root`, else the one that gpu-manager runs on. None: ask the loader."""
    if manager and not root:
        with suppress(psutil.Error):
            for mapping in psutil.Process(manager).memory_maps():
                if (path := Path(mapping.path)).name.startswith(NVML):
                    return path if path.exists() else Path(f"/proc/{manager}/root{path}")
    for candidate in [root] if root else USUAL_ROOTS:
        for directory in _LIBRARY_DIRECTORIES:
            for path in candidate.glob(f"{directory}/{NVML}.*"):
                if not path.is_symlink() and "i386" not in path.parent.as_posix():
                    return path
    return root / f"{NVML}.1" if root else None


def check_driver(library: Path | None) -> tuple[Driver | None, Finding]:
    try:
        start_nvml(library)
        version = pynvml.nvmlSystemGetDriverVersion()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        busy = {
            f"nvidia{pynvml.nvmlDeviceGetMinorNumber(card)}": bool(
                pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            )
            for card in cards
        }
    except UserError as error:
        return None, failed(
            str(error).rpartition("):")[0] + ")",
            "install NVIDIA's driver, or reboot if it was just upgraded; if it is not under /, "
            "set --driver-root here and manager.driverRoot in the chart",
        )
    except pynvml.NVMLError as error:
        return None, failed(
            f"a card does not answer NVML ({error})",
            "look for an Xid in `dmesg`; drain the node, then reset the card or reboot",
        )
    if not busy:
        return None, failed(f"{version} finds no card", "check `lspci -d 10de:` and `dmesg`")
    # A driver that runs in a container keeps its nodes under its own root.
    own = (parent / "dev" for parent in (library.parents if library else ()))
    devices = next((path for path in own if (path / "nvidiactl").exists()), HOST_DEVICES)
    nodes = busy | dict.fromkeys(_SHARED_NODES, any(busy.values()))
    where = f", from {library}" if library else ""
    return Driver(devices, nodes), ok(f"{version} with {len(busy)} card(s){where}")


def check_nodes(driver: Driver) -> Finding:
    wrong = [name for name in driver.nodes if not (driver.devices / name).is_char_device()]
    if others := [name for name in wrong if os.path.lexists(driver.devices / name)]:
        return failed(
            f"not character devices in {driver.devices}: {', '.join(others)}",
            "remove them, and run `nvidia-modprobe -u -c 0` on the node",
        )
    if not wrong:
        return ok(f"{len(driver.nodes)} in {driver.devices}")
    text = f"missing from {driver.devices}: {', '.join(wrong)}"
    fix = "run `modprobe nvidia-uvm` and `nvidia-modprobe -u -c 0` on the node"
    if any(driver.nodes[name] for name in wrong):
        return failed(text, fix)
    return warning(text, f"{_NOT_YET}; if it cannot, {fix}")


def check_links(driver: Driver, links: Path = HOST_DEVICES / "char") -> Finding:
    missing = {}
    for name in driver.nodes:
        node = driver.devices / name
        if node.is_char_device() and not node.is_symlink():
            number = node.stat().st_rdev
            link = links / f"{os.major(number)}:{os.minor(number)}"
            if not (link.is_char_device() and link.stat().st_rdev == number):
                missing[name] = link.name
    if not missing:
        return ok("no link is missing")
    text = "no link to " + ", ".join(f"{name} ({number})" for name, number in missing.items())
    fix = "run `nvidia-ctk system create-dev-char-symlinks --create-all` on the node"
    if any(driver.nodes[name] for name in missing):
        return failed(f"{text}, so reloading systemd would take cards from running pods", fix)
    return warning(text, f"{_NOT_YET}; or {fix}")
