"""`vcuda run`: a command and its children as one tenant, with no Kubernetes and no daemon."""

import contextlib
import fcntl
import os
import shutil
import signal
import stat
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn

import pynvml

from vcuda.common.errors import UserError
from vcuda.common.libraries import INTERPOSER
from vcuda.common.sizes import format_size
from vcuda.host.nvml import start_nvml
from vcuda.simulator.node import DEFAULT_CARDS, Simulator
from vcuda.simulator.profiles import BUILT_IN, Profile
from vcuda.tenants.directory import CONTAINER_CONFIG, TENANT_VARIABLE, TURNS, Tenant, tenants_in
from vcuda.tenants.pages import MAX_TENANT_CARDS, CardQuota, Quota

STATE_VARIABLE = "VCUDA_STATE_DIR"
_PREFIX = "run-"
_LONGEST_NAME = 60
_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # as a shell says


@dataclass(frozen=True)
class Limits:
    core: int
    memory: int
    core_limit: int | None = None
    devices: Sequence[int] | None = None  # as NVML numbers them; None for all


def state_directory() -> Path:
    if chosen := os.environ.get(STATE_VARIABLE):
        return Path(chosen).absolute()
    if (runtime := os.environ.get("XDG_RUNTIME_DIR")) and os.access(runtime, os.W_OK):
        return Path(runtime) / "vcuda"
    return Path(tempfile.gettempdir()) / f"vcuda-{os.getuid()}"


def open_state_directory() -> Path:
    state = state_directory()
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.environ.get(STATE_VARIABLE) and state.lstat().st_uid != os.getuid():
        raise UserError(f"{state} belongs to another user: set {STATE_VARIABLE} to another place")
    with contextlib.suppress(FileExistsError):
        (state / TURNS).mkdir()
        (state / TURNS).chmod(stat.S_IMODE(state.stat().st_mode))  # for users who share it
    return state


def open_simulator(state: Path, cards: str, profile: Profile | None = None) -> Simulator:
    """With no `cards`, whichever node the other tenants use. A profile changes it for them too."""
    directory = state / "simulator"
    if not cards and (directory / "node" / "cards").exists():
        simulator = Simulator(directory)
    else:
        multiprocessors = (profile or BUILT_IN["plain"]).multiprocessors
        simulator = Simulator.create(
            directory, cards or DEFAULT_CARDS, multiprocessors=multiprocessors
        )
    if profile:
        simulator.configure(**asdict(profile.model))
    return simulator


def quota_for(limits: Limits, simulator: Simulator | None) -> Quota:
    start_nvml(simulator.nvml_library if simulator else None)
    try:
        count = pynvml.nvmlDeviceGetCount()
        devices = range(count) if limits.devices is None else limits.devices
        if not count:
            raise UserError("NVML finds no card: check `nvidia-smi`, or try --simulate")
        if len(devices) > MAX_TENANT_CARDS:
            raise UserError(
                f"a tenant has at most {MAX_TENANT_CARDS} cards: choose some with --device"
            )
        return Quota(tuple(_card_quota(limits, index, count) for index in devices))
    except pynvml.NVMLError as error:
        raise UserError(f"NVML cannot describe the cards ({error}): check `nvidia-smi`") from None
    finally:
        pynvml.nvmlShutdown()


def _card_quota(limits: Limits, index: int, count: int) -> CardQuota:
    if index >= count:
        raise UserError(f"there is no card {index}: give --device numbers from 0 to {count - 1}")
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    total = pynvml.nvmlDeviceGetMemoryInfo(card).total
    if limits.memory > total:
        raise UserError(
            f"card {index} has {format_size(total)}, not {format_size(limits.memory)}: "
            "lower --memory, or choose cards with --device"
        )
    return CardQuota(pynvml.nvmlDeviceGetUUID(card), limits.core, limits.memory, limits.core_limit)


def admit(state: Path, name: str, quota: Quota) -> tuple[Tenant, int]:
    """A new tenant, and a descriptor that keeps it from being swept while anyone holds it."""
    tenant = Tenant(Path(tempfile.mkdtemp(dir=state, prefix=_PREFIX)))
    tenant.directory.chmod(0o755)
    lifeline = os.open(tenant.directory, os.O_RDONLY)
    fcntl.flock(lifeline, fcntl.LOCK_SH)
    tenant.prepare(name, quota)
    return tenant, lifeline


def environment_of(tenant: Tenant, inherited: dict[str, str]) -> dict[str, str]:
    library = str(INTERPOSER)
    if " " in library or ":" in library:
        raise UserError(f"LD_PRELOAD cannot name {library}: install vcuda in a path without spaces")
    preload = " ".join(filter(None, [library, inherited.get("LD_PRELOAD")]))
    return {**inherited, "LD_PRELOAD": preload, TENANT_VARIABLE: str(tenant.directory)}


def sweep(state: Path) -> None:
    """Remove the tenants whose processes have all ended. Nobody stays behind to do it for them."""
    import psutil  # only here and in `run`: the kit for real cards uses the rest without it

    suspects = [t for t in tenants_in(state) if t.directory.name.startswith(_PREFIX) and _unheld(t)]
    if not suspects:
        return
    # A daemon may have closed the descriptor that it inherited, and not have started CUDA yet.
    in_use = {
        (process.info["environ"] or {}).get(TENANT_VARIABLE)
        for process in psutil.process_iter(["environ"])
    }
    for tenant in suspects:
        if str(tenant.directory) not in in_use:
            shutil.rmtree(tenant.directory, ignore_errors=True)


def _unheld(tenant: Tenant) -> bool:
    try:
        lifeline = os.open(tenant.directory, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(lifeline, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.fstat(lifeline).st_uid == os.getuid() and not tenant.is_in_use()
    except OSError:
        return False
    finally:
        os.close(lifeline)


def refuse_inside_a_tenant() -> None:
    if CONTAINER_CONFIG.exists():
        raise UserError("this container already has a quota: run the command directly")
    if os.environ.get(TENANT_VARIABLE):
        raise UserError("this is already inside `vcuda run`: run the command directly")


def run(
    command: Sequence[str], limits: Limits, simulate: str | None, profile: Profile | None = None
) -> NoReturn:
    """Become the command, so that its signals, terminal and exit status are its own."""
    import psutil

    refuse_inside_a_tenant()
    environment = psutil.Process().environ()  # as it was before Python added to it
    try:
        state = open_state_directory()
        sweep(state)
        simulator = None if simulate is None else open_simulator(state, simulate, profile)
        name = f"{Path(command[0]).name[:_LONGEST_NAME]}[{os.getpid()}]"
        tenant, lifeline = admit(state, name, quota_for(limits, simulator))
    except OSError as error:
        raise UserError(
            f"cannot keep state in {state_directory()} ({error.strerror}): "
            f"set {STATE_VARIABLE} to a writable directory"
        ) from None
    environment |= simulator.environment() if simulator else {}
    os.set_inheritable(lifeline, True)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment_of(tenant, environment))
    except (OSError, ValueError) as error:
        shutil.rmtree(tenant.directory, ignore_errors=True)
        cause = error.strerror if isinstance(error, OSError) else "it has no name"
        failure = UserError(f"cannot run {command[0]!r} ({cause}): check the command")
        failure.exit_status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        raise failure from None
