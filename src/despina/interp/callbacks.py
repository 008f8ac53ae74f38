"""`callback`: Python that is handed a program's values, to print them or to show them in a debugger."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from despina.core.dtypes import DType
from despina.interp.formats import Array, bits_of, widen
from despina.interp.frame import Frame, Step
from despina.ir import Op


class Tile(np.ndarray[Any, Any]):
    """A tensor's values. They cannot be written, since the program would not see the change."""

    @property
    def handle(self) -> SimpleNamespace:
        """In Triton's interpreter, the array is `x.handle.data`."""
        return SimpleNamespace(data=self.view(np.ndarray))

    def __repr__(self) -> str:
        return str(self)


def _tile(values: Array, dtype: DType) -> Tile:
    if dtype.kind == "pointer":
        values = bits_of(values)
    elif dtype.kind == "float" and dtype.name != "fp16":
        values = widen(values, dtype)
    tile = np.asarray(values).view(Tile)
    tile.flags.writeable = False
    return tile


def callback_step(op: Op) -> Step:
    def step(frame: Frame) -> None:
        op.attrs["function"]([_tile(frame.values[operand], operand.dtype) for operand in op.operands])

    return step
