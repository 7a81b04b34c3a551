"""What several test files ask of a tenant's process."""

from vcuda.common.sizes import MIB
from vcuda.host.cuda import OUT_OF_MEMORY, CudaError

CONTEXT = 300 * MIB
PAGE = 2 * MIB


def code_of(process, name, *arguments, output=True):
    """The call's result code. With `output`, its first parameter is supplied."""
    try:
        (process.get if output else process.call)(name, *arguments)
    except CudaError as error:
        return error.code
    return 0


def fits(process, size):
    """Whether that much can be allocated now. It is freed again."""
    try:
        process.call("cuMemFree_v2", process.get("cuMemAlloc_v2", size))
    except CudaError as error:
        assert error.code == OUT_OF_MEMORY
        return False
    return True


def room_is(process, size):
    return fits(process, size) and not fits(process, size + PAGE)
