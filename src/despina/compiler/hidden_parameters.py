"""The parameters that the compiler appends to a kernel's own. The PTX declares them and launchers pack them from this
one list, so a new one is added here, with its value in `in_order`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

# CUtensorMap's size and alignment, from the CUDA driver API.
TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
# The address of four zeroed, host-visible uint32. An assertion that fails stores its index plus one and the program id
# there, and traps.
STATUS_PARAMETER = "assertion_status"


class HiddenParameter(NamedTuple):
    """An unsigned integer, or, where it is larger than its alignment, an array of bytes."""

    name: str
    size: int
    alignment: int

    @property
    def is_integer(self) -> bool:
        return self.size == self.alignment


def map_parameter(number: int) -> str:
    return f"tensor_map_{number}"


def grid_parameter(axis: int) -> str:
    """A persistent kernel is launched on a line of blocks, so it is told the caller's grid."""
    return f"grid_{'xyz'[axis]}"


def hidden_parameters(tensor_maps: int, has_assertions: bool, is_persistent: bool) -> list[HiddenParameter]:
    parameters = [
        HiddenParameter(map_parameter(number), TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT) for number in range(tensor_maps)
    ]
    if has_assertions:
        parameters.append(HiddenParameter(STATUS_PARAMETER, 8, 8))
    if is_persistent:
        parameters += [HiddenParameter(grid_parameter(axis), 4, 4) for axis in range(3)]
    return parameters


def in_order(parameters: Sequence[HiddenParameter], maps: Sequence[Any], status: Any, grid: Sequence[Any]) -> list[Any]:
    """The value of each parameter in one launch."""
    values = {map_parameter(number): encoded for number, encoded in enumerate(maps)}
    values |= {grid_parameter(axis): extent for axis, extent in enumerate(grid)}
    values[STATUS_PARAMETER] = status
    return [values[parameter.name] for parameter in parameters]
