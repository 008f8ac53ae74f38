"""A NumPy interpreter of the tile IR. It runs kernels on CPU tensors, and it defines what the IR means."""

from despina.interp.errors import DeadlockError, DeviceAssertionError, MemoryAccessError
from despina.interp.interpreter import Interpreter
from despina.interp.memory import Region

__all__ = [
    "DeadlockError",
    "DeviceAssertionError",
    "Interpreter",
    "MemoryAccessError",
    "Region",
]
