"""The faults that the interpreter finds in a running kernel."""

from despina.core.errors import KernelError


class MemoryAccessError(KernelError):
    """An access is out of bounds or misaligned."""


class DeadlockError(KernelError):
    """Every unfinished program is in a loop that nothing can end."""


class DeviceAssertionError(KernelError, AssertionError):
    """A `tl.device_assert` was false."""
