"""A Triton kernel, with its autotuner."""

import torch
import triton
import triton.language as tl
import triton.testing

from vcuda.kit.programs import Program
from vcuda.kit.programs.harness import profiled
from vcuda.kit.programs.with_torch import card_size, sees_a_card

__all__ = ["autotuned", "sees_a_card"]

_BLOCKS = (256, 512, 1024, 2048, 4096)


# Triton's compiler reads these annotations, so its own are the only ones allowed.
def _double(numbers, doubled, block: tl.constexpr):  # type: ignore[no-untyped-def]
    places = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(doubled + places, tl.load(numbers + places) * 2)


def autotuned(device: str) -> Program:
    # With one candidate nothing is timed, which the CPU could not do.
    count, blocks = (1 << 26, _BLOCKS) if device == "cuda" else (1 << 12, _BLOCKS[-1:])
    candidates = [triton.Config({"block": block}) for block in blocks]
    kernel = triton.autotune(candidates, key=[])(triton.jit(_double))
    numbers = torch.rand(count, device=device)
    doubled = torch.empty_like(numbers)

    def launch() -> None:
        kernel[lambda chosen: (count // chosen["block"],)](numbers, doubled)

    def run() -> float:
        for _ in range(10):
            launch()
        return float(doubled.sum())

    def tuned_ms() -> float:
        return float(triton.testing.do_bench(launch))

    return Program(run, card_size, profiled(run), tuned_ms)
