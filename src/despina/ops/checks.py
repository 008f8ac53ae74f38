"""Checks of an operator's arguments. Each error names the argument, what it is and what it should be.

The values of offsets and indices are checked here only for CPU tensors. Reading a GPU's would make the host wait, so
there the kernels assert the same rules. Those kernels have `debug=True`, which keeps `tl.device_assert`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from despina.core.errors import DespinaError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)


class OperandError(DespinaError, ValueError):
    """An argument of an operator has the wrong shape, dtype, device or value."""


def check_tensor(name: str, tensor: torch.Tensor, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise OperandError(f"`{name}` must be a torch.Tensor, but it is a {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        wanted = ", ".join(str(dtype) for dtype in dtypes)
        raise OperandError(f"`{name}` has dtype {tensor.dtype}; convert it to one of {wanted}")


def check_shape(name: str, shape: Sequence[int], wanted: Sequence[int | None], meaning: str) -> None:
    """None in `wanted` stands for any length. `meaning` spells the axes, as in "[tokens, hidden]"."""
    if len(shape) != len(wanted) or any(size is not None and size != got for got, size in zip(shape, wanted)):
        spelled = ", ".join("any" if size is None else str(size) for size in wanted)
        raise OperandError(f"`{name}` has shape {list(shape)}, and must be {meaning}, here [{spelled}]")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise OperandError(f"`{name}` is {value!r}; choose from {', '.join(repr(choice) for choice in choices)}")


def check_offsets(name: str, offsets: torch.Tensor, end: int) -> None:
    bounded = [0, *offsets.tolist(), end]
    if sorted(bounded) != bounded:
        raise OperandError(f"the {name} offsets are {offsets.tolist()}, and must rise within 0 to {end}")


def check_indices(name: str, indices: torch.Tensor, count: int, things: str) -> None:
    """A negative index is padding."""
    if indices.numel() and (largest := int(indices.max())) >= count:
        raise OperandError(f"`{name}` holds {largest}, and there are {count} {things}; use -1 for padding")


def common_device(**tensors: torch.Tensor | None) -> torch.device:
    """The device of the first tensor, which all the others must share."""
    (first, device), *others = [(name, tensor.device) for name, tensor in tensors.items() if tensor is not None]
    for name, other in others:
        if other != device:
            raise OperandError(
                f'`{name}` is on {other} and `{first}` is on {device}; move it with `{name}.to("{device}")`'
            )
    return device
