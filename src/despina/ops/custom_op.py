"""The one way in which an operator is registered with PyTorch, and called.

`torch.library.custom_op` is what lets `torch.compile`, fake tensors and `vmap` see an operator. Its dispatcher takes
longer than a small kernel does, so a call that none of them watches goes straight to the function, or to an autograd
function around it. Either way, a repeated call is replayed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from despina.ops.replay import called_each_time, is_recording, replayed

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
        self.function = replayed(function)
        schema = schema or torch.library.infer_schema(function, mutates_args=mutates_args)
        self.registered = torch.library.custom_op(
            f"despina::{name}", self.function, mutates_args=mutates_args, schema=schema
        )
        self.register_fake = self.registered.register_fake
        self._name = name
        self._differentiated: Callable[..., Any] = self.registered

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Callable[..., None]) -> None:
        """As in `torch.library`. `backward` is replayed too, by what `setup_context` left in `ctx`."""
        self.registered.register_autograd(backward, setup_context=setup_context)
        self._differentiated = _with_autograd(self._name, self.function, setup_context, backward)

    def __call__(self, *arguments: Any) -> Any:
        if runs_directly(*arguments):
            return self.function(*arguments)
        # Autograd would not see a tensor in a list.
        lists = [argument for argument in arguments if isinstance(argument, (list, tuple))]
        if _is_watched() or not (_are_plain(arguments, False) and _are_plain(lists, True)):
            return self.registered(*arguments)
        return self._differentiated(*arguments)


def _with_autograd(
    name: str, function: Callable[..., Any], setup_context: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """The operator as an autograd function, which is given as its inputs only the tensors that require a gradient."""

    def gradients(state: dict[str, Any], saved: Any, needed: tuple[bool, ...], given: Any) -> tuple[Any, ...]:
        found = backward(SimpleNamespace(**state, saved_tensors=saved, needs_input_grad=needed), *given)
        return None, None, *[gradient for gradient, is_needed in zip(found, needed) if is_needed]

    gradients.__qualname__ = f"gradients of {name}"
    replayed_gradients = replayed(gradients)

    def forward_pass(ctx: Any, arguments: tuple[Any, ...], needed: tuple[bool, ...], *inputs: torch.Tensor) -> Any:
        output = function(*arguments)
        setup_context(ctx, arguments, output)
        ctx.state, ctx.needed = dict(vars(ctx)), needed
        return output

    def backward_pass(ctx: Any, *given: torch.Tensor | None) -> tuple[Any, ...]:
        return replayed_gradients(ctx.state, ctx.saved_tensors, ctx.needed, given)

    methods = {"forward": staticmethod(forward_pass), "backward": staticmethod(backward_pass)}
    node: Any = type(f"despina_{name}_", (torch.autograd.Function,), methods)
    # `Function.apply` adds only what functorch's transforms need, and calls under those do not come here.
    apply = called_each_time(super(torch.autograd.Function, node).apply)

    def call(*arguments: Any) -> Any:
        needed = tuple([type(argument) in _PLAIN_TENSORS and argument.requires_grad for argument in arguments])
        return apply(arguments, needed, *itertools.compress(arguments, needed))

    return call


def custom_op(
    name: str, *, mutates_args: Sequence[str] = (), schema: str | None = None
) -> Callable[[Callable[..., Any]], CustomOp]:
    """`CustomOp` as a decorator."""
    return lambda function: CustomOp(name, function, mutates_args=mutates_args, schema=schema)


def runs_directly(*arguments: Any) -> bool:
    """Whether nothing traces or differentiates a call with these arguments, which may hold lists of tensors."""
    return not _is_watched() and _are_plain(arguments, torch.is_grad_enabled())


def _is_watched() -> bool:
    """The recorder of a replay is a dispatch mode too, and it is there to see the launches."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return True
    return bool(torch._C._len_torch_dispatch_stack() > is_recording())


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
