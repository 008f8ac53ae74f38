"""A PTX simulator that runs a kernel on host memory and objects to races, missing waits and bad addresses."""

from despina.sim.errors import (
    BadAddress,
    Deadlock,
    InvalidLaunch,
    InvalidPtx,
    MissingFence,
    MissingWait,
    RaceError,
    SimulatorError,
    Trap,
    UndefinedBehavior,
    UninitializedRead,
    UnknownInstruction,
)
from despina.sim.global_memory import Region
from despina.sim.grid import LaunchReport, launch
from despina.sim.program import Program, load
from despina.sim.tensor_map import encode_tensor_map

__all__ = [
    "BadAddress",
    "Deadlock",
    "InvalidLaunch",
    "InvalidPtx",
    "LaunchReport",
    "MissingFence",
    "MissingWait",
    "Program",
    "RaceError",
    "Region",
    "SimulatorError",
    "Trap",
    "UndefinedBehavior",
    "UninitializedRead",
    "UnknownInstruction",
    "encode_tensor_map",
    "launch",
    "load",
]
