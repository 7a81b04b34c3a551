"""The driver's binding, from when a way to look up a symbol was called a door."""

from vcuda.host import cuda

Door = cuda.Lookup


class Driver(cuda.Driver):
    def __init__(self, door: Door = Door.DLSYM, *, per_thread: bool = False) -> None:
        super().__init__(door, per_thread=per_thread)
