"""Device nodes: the host's, and the copies that a container gets."""

import contextlib
import logging
import os
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from vcuda.common.errors import UserError
from vcuda.host.device_nodes import (
    HOST_DEVICES,
    drivers_and_minor,
    link_by_number,
    node_names,
    nodes_directory,
)

KERNEL_DEVICES = Path("/proc/devices")
LOAD_MODULE_SECONDS = 10

_MODESET = "nvidia-modeset"

log = logging.getLogger(__name__)


class Devices:
    def __init__(
        self, driver_root: Path, extra: Sequence[Path] = (), host: Path = HOST_DEVICES
    ) -> None:
        self._driver_root = driver_root
        self._extra = extra
        self._directory = nodes_directory(driver_root, host)
        self._host = host

    def copy_into(self, directory: Path, minors: Sequence[int]) -> None:
        """Makes `directory`, with those cards' nodes and the shared ones. Raises UserError."""
        sources = {name: self._host_node(name) for name in node_names(minors)}
        if (self._directory / _MODESET).exists():
            sources[_MODESET] = self._directory / _MODESET
        sources |= {str(path.relative_to("/dev")): path for path in self._extra}
        for name, source in sources.items():
            if not source.is_char_device():
                raise UserError(f"{source} is not a character device; correct or remove it")
            number = source.stat().st_rdev
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            _make_node(directory / name, number)
            if not source.is_symlink():
                self._make_link(source, number)

    def _host_node(self, name: str) -> Path:
        """A machine with no display makes these nodes only when root first uses CUDA."""
        path = self._directory / name
        if path.is_symlink():
            return path  # someone chose where it leads
        drivers, minor = drivers_and_minor(name)
        major = _major(drivers)
        if major is None and not path.exists():
            self._load_uvm()
            major = _major(drivers)
        if major is None:
            if path.exists():
                return path
            raise UserError(
                f"{path} is missing and the {drivers[0]} kernel module is not loaded; "
                f"run `modprobe {drivers[0]}` on the node"
            )
        number = os.makedev(major, minor)
        if path.exists() and path.stat().st_rdev != number:
            path.unlink(missing_ok=True)  # nvidia-uvm's major changes when it is reloaded
        if not path.exists():
            with contextlib.suppress(FileExistsError):
                _make_node(path, number)
        return path

    def _load_uvm(self) -> None:
        inside = [] if self._driver_root == Path("/") else ["chroot", str(self._driver_root)]
        for command in ([*inside, "nvidia-modprobe", "-u"], [*inside, "modprobe", "nvidia-uvm"]):
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                subprocess.run(
                    command, capture_output=True, timeout=LOAD_MODULE_SECONDS, check=True
                )
                return

    def _make_link(self, node: Path, number: int) -> None:
        link = link_by_number(number, self._host)
        if link.exists():
            return
        try:
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(node, link.parent))
        except FileExistsError:
            pass
        except OSError as error:
            log.warning("cannot make %s (%s); mount the host's /dev writable", link, error.strerror)


def _major(drivers: Sequence[str]) -> int | None:
    characters = KERNEL_DEVICES.read_text().partition("Block devices:")[0]
    rows = (line.split() for line in characters.splitlines()[1:])
    return next((int(row[0]) for row in rows if row and row[-1] in drivers), None)


def _make_node(path: Path, number: int) -> None:
    try:
        os.mknod(path, stat.S_IFCHR | 0o666, number)
    except PermissionError:
        raise UserError(f"cannot make {path}; run gpu-manager as root, with CAP_MKNOD") from None
    path.chmod(0o666)  # the runtime copies the mode
