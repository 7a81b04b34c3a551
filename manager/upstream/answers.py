"""The Allocate answers of upstream's plugins, which the kubelet keeps for pods left running."""

from collections.abc import Iterable

from manager.driver.nvml import Gpu
from manager.kubelet import wire
from manager.wiring import NO_DEVICES, VISIBLE_DEVICES


def is_upstreams(answer: wire.Message) -> bool:
    return _visible_devices(answer) != [NO_DEVICES]


def given_minors(answer: wire.Message, gpus: Iterable[Gpu]) -> tuple[int, ...]:
    """The cards that the container really got. To NVIDIA's runtime, a number is NVML's index."""
    visible = _visible_devices(answer)
    return tuple(gpu.minor for gpu in gpus if gpu.uuid in visible or str(gpu.index) in visible)


def _visible_devices(answer: wire.Message) -> list[str]:
    values = {variable.name: variable.value for variable in answer.variables}
    return str(values.get(VISIBLE_DEVICES, NO_DEVICES)).split(",")
