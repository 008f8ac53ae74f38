"""What the simulator objects to."""

from despina.core.errors import DespinaError


class SimulatorError(DespinaError):
    """The base of every objection of the simulator."""


class InvalidPtx(SimulatorError):
    """The text is not PTX that an assembler would take."""


class UnknownInstruction(InvalidPtx):
    """An instruction, or a form of one, that the simulator does not model."""


class InvalidLaunch(SimulatorError):
    """The driver would refuse this launch or tensor map."""


class RaceError(SimulatorError):
    """Two accesses conflict, and nothing orders them."""


class MissingWait(RaceError):
    """Something was touched while an asynchronous operation still owned it."""


class MissingFence(RaceError):
    """An asynchronous operation reads what was written with no fence between."""


class UninitializedRead(SimulatorError):
    """Shared memory, or an operand in tensor memory, was read before anything wrote it."""


class BadAddress(SimulatorError):
    """An address is misaligned, or outside the memory that the kernel may touch."""


class Deadlock(SimulatorError):
    """No thread can make progress."""


class Trap(SimulatorError):
    """The kernel executed `trap` or failed an assertion."""


class UndefinedBehavior(SimulatorError):
    """An instruction was used in a way to which PTX gives no meaning."""
