"""What one call did, as straight-line Python. This is `rms_norm(x, weight)`:

    def replay(t0, t1):
      if is_capturing(): return MISS
      if t0.untyped_storage().nbytes() >= 2147483648: return MISS
      stream = current_stream(device)
      t3 = empty_strided(c2, c3, dtype=c4, device=c5)
      t5 = empty_strided(c6, c7, dtype=c8, device=c9)
      c10(stream, t0.data_ptr(), t1.data_ptr(), t5.data_ptr(), t3.data_ptr())
      del t5
      return t3

The views and the empty tensors that the operator made on its way are gone, since nothing reads them.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from despina.runtime.gpu import cuda
from despina.runtime.gpu.launcher import generate

# What a script returns, having done nothing, if it was recorded for other circumstances than these.
MISS = object()
_TENSOR = re.compile(r"\bt\d+\b")


class _Statement(NamedTuple):
    """It is dropped if it has no effect and no later one reads its `targets`."""

    targets: str
    expression: str
    has_effect: bool


class Script:
    """Tensors are named "t0", "t1" and so on, the inputs first. Constants are named too, and never spelled out."""

    def __init__(self, inputs: int) -> None:
        self.inputs = [f"t{index}" for index in range(inputs)]
        self._tensor_count = inputs
        self._constants: dict[str, Any] = {}
        self._misses: dict[str, None] = {}
        self._statements: list[_Statement] = []

    def new_tensor(self) -> str:
        self._tensor_count += 1
        return f"t{self._tensor_count - 1}"

    def constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def miss_if(self, condition: str) -> None:
        """It may read only the inputs, and is tested before anything is done."""
        self._misses[condition] = None

    def keep_distance(self, name: str, other_name: str, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """Two inputs must lie as these two do: in storages apart, or else as far from each other."""
        self.miss_if(f"distance({name}, {other_name}) != {_distance(tensor, other)}")

    def add(self, targets: str, expression: str, has_effect: bool) -> None:
        self._statements.append(_Statement(targets, expression, has_effect))

    def compile(self, result: str, device: int) -> Callable[..., Any]:
        """A function of the input tensors."""
        inputs = ", ".join(self.inputs)
        lines = ["if is_capturing(): return MISS"]
        if cuda.device_count() > 1:
            lines += ["if current_device() != device:", f"  with on_device(device): return replay({inputs})"]
        lines += [f"if {condition}: return MISS" for condition in self._misses]
        lines += ["stream = current_stream(device)", *self._body(result), f"return {result}"]
        current_device, current_stream = cuda.torch_readers(torch)
        scope = self._constants | {
            "MISS": MISS,
            "device": device,
            "current_device": current_device,
            "current_stream": current_stream,
            "on_device": torch.cuda.device,
            "is_capturing": torch.cuda.is_current_stream_capturing,
            "distance": _distance,
            "empty_strided": torch.empty_strided,
        }
        text = [f"def replay({inputs}):", *[f"  {line}" for line in lines]]
        return generate("replay", text, scope)  # type: ignore[no-any-return]

    def _body(self, result: str) -> list[str]:
        """Walks backwards. A temporary is freed after its last use, so that the next one can have its memory."""
        live, lines = {*self.inputs, *_TENSOR.findall(result)}, []
        for targets, expression, has_effect in reversed(self._statements):
            made, read = _TENSOR.findall(targets), _TENSOR.findall(expression)
            if not (has_effect or live.intersection(made)):
                continue
            if last_used := [name for name in dict.fromkeys(made + read) if name not in live]:
                lines.append(f"del {', '.join(last_used)}")
            lines.append(f"{targets} = {expression}" if targets else expression)
            live.update(read)
        return lines[::-1]


def _distance(tensor: torch.Tensor, other: torch.Tensor) -> int | None:
    storage, other_storage = tensor.untyped_storage(), other.untyped_storage()
    if -other_storage.nbytes() < other_storage.data_ptr() - storage.data_ptr() < storage.nbytes():
        return other.data_ptr() - tensor.data_ptr()
    return None
