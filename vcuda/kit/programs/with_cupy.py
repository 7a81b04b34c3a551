"""CuPy's program: cuFFT, cuBLAS, a sort, and a kernel that it compiles itself."""

import cupy

from vcuda.kit.programs import Program
from vcuda.kit.programs.harness import profiled


def sees_a_card() -> bool:
    return bool(cupy.cuda.is_available())


def transforms(_: str) -> Program:
    image = (cupy.arange(2048 * 2048, dtype=cupy.float64) % 7).reshape(2048, 2048)
    corner = image[:512, :512].copy()
    square = cupy.ElementwiseKernel("float64 x", "float64 y", "y = x * x", "square")

    def run() -> float:
        back = cupy.fft.ifft2(cupy.fft.fft2(image)).real
        parts = (square(back), corner @ corner, cupy.sort(corner) * corner)
        return float(sum(cupy.log(part.sum()) for part in parts))

    return Program(run, lambda: cupy.cuda.runtime.memGetInfo()[1], profiled(run, sync=True))
