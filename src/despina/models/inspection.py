"""What a module's code does with its layers, read from bytecode, which a class has even where it has no source file."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

# Stands for a layer that the code reaches other than by its name: by a loop, an index, a call or a variable.
ANY_LAYER = "*"
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# A quantised tensor has these too.
_METADATA = ("dtype", "device", "shape", "ndim")
# transformers has `kernels` wrap its blocks, so that a kernel from the Hub can stand for a function.
_STOCK = ("transformers.", "torch.", "kernels.")


def reached_from_forward(kind: type) -> list[FunctionType]:
    """A class's `forward`, the methods and the functions of its file that this names, and so on from those."""
    classes = [each for each in kind.__mro__ if each is not nn.Module and not _is_framework(each)]
    found: dict[FunctionType, None] = {}
    pending = [vars(each).get("forward") for each in classes]
    while pending:
        function: Any = pending.pop()
        function = function.fget if isinstance(function, property) else getattr(function, "__func__", function)
        if not isinstance(function, FunctionType) or function in found:
            continue
        found[function] = None
        pending.append(getattr(function, "__wrapped__", None))
        if any(function.__globals__.get("__name__") == each.__module__ for each in classes):
            for name in {name for code in _codes(function.__code__) for name in code.co_names} - {"__init__"}:
                pending += [function.__globals__.get(name), *(vars(each).get(name) for each in classes)]
    return list(found)


def _is_framework(kind: type) -> bool:
    """The bases that all of transformers' models share, whose methods load, initialise and generate."""
    return kind.__module__.startswith("transformers.") and not kind.__module__.startswith("transformers.models.")


def _codes(code: CodeType) -> Iterator[CodeType]:
    """With the comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def is_stock(kind: type) -> bool:
    """Whether a class runs only code of transformers and PyTorch, so is neither a user's own nor patched by one."""
    homes = [str(function.__globals__.get("__name__")) for function in reached_from_forward(kind)]
    return all(home.startswith(_STOCK) for home in (kind.__module__, *homes))


def weights_read_by(kind: type) -> set[str]:
    """The layers whose weights a class uses as tensors, as Mamba's mixer does, instead of calling them."""
    return {name for function in reached_from_forward(kind) for name in _weights_read_in(function.__code__)}


@functools.cache
def _weights_read_in(function: CodeType) -> frozenset[str]:
    names = set()
    for code in _codes(function):
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for owner, load, use in zip(instructions, instructions[1:], instructions[2:]):
            if load.opname not in _ATTRIBUTE_LOADS or load.argval != "weight":
                continue
            if use.opname in _ATTRIBUTE_LOADS and use.argval in _METADATA:
                continue
            # Since Python 3.13 one instruction may load two variables.
            name = owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval
            if owner.opname in _ATTRIBUTE_LOADS:
                names.add(name)
            elif name != "self":
                names.add(ANY_LAYER)
    return frozenset(names)


def strings_in(kind: type) -> set[str]:
    """The string constants of the code that transformers or a user wrote for this class."""
    functions = [each for each in reached_from_forward(kind) if each.__globals__.get("__name__") == kind.__module__]
    constants = [each for function in functions for code in _codes(function.__code__) for each in code.co_consts]
    groups = [each if isinstance(each, (tuple, frozenset)) else [each] for each in constants]
    return {each for group in groups for each in group if isinstance(each, str)}
