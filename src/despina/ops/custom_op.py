"""The one way in which an operator is registered with PyTorch, and called.

`torch.library.custom_op` is what lets `torch.compile`, autograd, fake tensors and `vmap` see an operator. Its
dispatcher takes longer than a small kernel does, so a call that none of them watches goes straight to the function.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# A look-up tells these from a tensor faster than `isinstance` can.
_CONSTANTS = frozenset({bool, int, float, str, torch.dtype})


class CustomOp:
    """`torch.ops.despina.NAME`. It takes positional arguments only.

    Without a `schema`, PyTorch infers one from the function's annotations.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], *, mutates_args: Sequence[str] = (), schema: str | None = None
    ) -> None:
        self.function = function
        self.registered = torch.library.custom_op(
            f"despina::{name}", function, mutates_args=mutates_args, schema=schema
        )
        self.register_fake = self.registered.register_fake
        self.register_autograd = self.registered.register_autograd

    def __call__(self, *arguments: Any) -> Any:
        if runs_directly(*arguments):
            return self.function(*arguments)
        return self.registered(*arguments)


def custom_op(
    name: str, *, mutates_args: Sequence[str] = (), schema: str | None = None
) -> Callable[[Callable[..., Any]], CustomOp]:
    """`CustomOp` as a decorator."""
    return lambda function: CustomOp(name, function, mutates_args=mutates_args, schema=schema)


def runs_directly(*arguments: Any) -> bool:
    """Whether nothing traces or differentiates a call with these arguments, which may hold lists of tensors."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return False
    return _are_plain(arguments, torch.is_grad_enabled())


def _are_plain(arguments: Iterable[Any], grad_enabled: bool) -> bool:
    for argument in arguments:
        if argument is None:
            continue
        kind = type(argument)
        if kind in _CONSTANTS:
            continue
        if kind in _PLAIN_TENSORS:
            if argument.is_meta or (grad_enabled and argument.requires_grad):
                return False
        elif isinstance(argument, (list, tuple)):
            if not _are_plain(argument, grad_enabled):
                return False
        elif isinstance(argument, torch.Tensor):
            # A subclass, such as a fake or a distributed tensor, has its own way through the dispatcher.
            return False
    return True
