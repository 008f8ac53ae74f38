"""Watches one call as it runs, and writes a script that repeats it on other tensors of the same signature.

PyTorch reports each of its operators, as to a dispatch mode, and the runtime reports each launch. So every tensor can
be traced to a *root*: an input, or a result that has a storage of its own. An address is a root's plus a constant.

Where the call does something that a script could not repeat, the recorder refuses, and the call goes on unharmed.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from despina.ops.replay.script import Script
from despina.ops.replay.signature import CONSTANTS, Constant, is_record
from despina.runtime.arguments.parameters import Grid
from despina.runtime.gpu import cuda
from despina.runtime.gpu.bound_launch import BoundLaunch, bind_launch
from despina.runtime.hooks import hooks
from despina.runtime.jit import Prepared, launch_listeners

Function = TypeVar("Function", bound=Callable[..., Any])

_ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
# A result that depends on the values, or a view that is not where its base and its strides say.
_REFUSED_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_REFUSED_OPERATORS = {"as_strided"}
_VALUES = (*CONSTANTS, Constant, bool, float, torch.layout, torch.memory_format, enum.Enum, type)
# No count or stride of a kernel's is mistaken for an address below this.
_LEAST_ADDRESS = 1 << 32


class Refusal(Exception):
    """Its text says what the call did that cannot be replayed."""


class _Traced(NamedTuple):
    """Holding the tensor keeps its `id` from naming another. `address` is what it was when the tensor appeared."""

    tensor: Tensor
    name: str
    address: int
    root: _Traced | None = None


def is_recording() -> bool:
    return threading.get_ident() in launch_listeners


def called_each_time(function: Function) -> Function:
    """A replay calls this function again, instead of repeating what it did. It may then keep state, as a workspace for
    each stream. Arguments of one signature must give results of one signature, which overlap no other tensor.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        recorder = None if torch.compiler.is_compiling() else launch_listeners.get(threading.get_ident())
        return recorder.call(function, args) if isinstance(recorder, Recorder) else function(*args)

    return call  # type: ignore[return-value]


class Recorder:
    """`inputs` are the tensors of the call's signature, which are all on the GPU `device`."""

    def __init__(self, inputs: Sequence[Tensor], device: int) -> None:
        self.refusal = ""
        self._device, self._stream = device, cuda.current_stream(device)
        self._thread, self._grad_enabled = threading.get_ident(), torch.is_grad_enabled()
        self._has_gradients = any(tensor.requires_grad for tensor in inputs)
        self._script = Script(len(inputs))
        self._traced: dict[int, _Traced] = {}
        for name, tensor in zip(self._script.inputs, inputs):
            if id(tensor) in self._traced:
                self._script.miss_if(f"{name} is not {self._traced[id(tensor)].name}")
            else:
                self._traced[id(tensor)] = _Traced(tensor, name, tensor.data_ptr())

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[..., Any] | None]:
        """The function's result, and its script unless there is a `refusal`."""
        self._start()
        try:
            result = function()
        finally:
            self._stop()
        with self._refusing():
            if not self.refusal:
                return result, self._script.compile(self._spelled(result), self._device)
        return result, None

    def _start(self) -> None:
        launch_listeners[self._thread] = self
        # `TorchDispatchMode` would import TorchDynamo, and set flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(self)

    def _stop(self) -> None:
        torch._C._pop_torch_dispatch_stack(None)
        del launch_listeners[self._thread]

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.refusal = self.refusal or str(refusal)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        with self._refusing():
            self._note_operator(operator, args, kwargs or {}, result)
        return result

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Runs the function unwatched, as one statement of the script."""
        self._stop()
        try:
            result = function(*args)
        finally:
            self._start()
        with self._refusing():
            self._note_call(function, args, {}, result, may_be_view=False)
        return result

    def __call__(self, launch: Prepared, grid: Grid) -> None:
        """Is told of each launch, after it was made."""
        with self._refusing():
            if all(grid) and not self.refusal:
                self._note_launch(launch, grid)

    def _note_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        namespace, _, name = operator._schema.name.partition("::")
        results = result if isinstance(result, (tuple, list)) else [result]
        if namespace != "aten" or name in _REFUSED_OPERATORS or _REFUSED_TAGS.intersection(operator.tags):
            raise Refusal(f"it calls {operator}")
        if threading.get_ident() != self._thread:
            raise Refusal("it runs a backward pass, whose launches are another thread's")
        if not all(item is None or isinstance(item, Tensor) for item in results):
            raise Refusal(f"it reads the result of {operator} on the host")
        if name in _ALLOCATIONS and not kwargs.get("pin_memory") and "out" not in kwargs:
            shape, strides, dtype, device = map(
                self._script.constant, (tuple(result.shape), result.stride(), result.dtype, result.device)
            )
            expression = f"empty_strided({shape}, {strides}, dtype={dtype}, device={device})"
            self._script.add(self._named(result, []), expression, has_effect=False)
        else:
            self._note_call(operator, args, kwargs, result, may_be_view=not operator._schema.is_mutable)

    def _note_call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, may_be_view: bool
    ) -> None:
        self._check_modes()
        arguments = [*map(self._spelled, args), *[f"{key}={self._spelled(value)}" for key, value in kwargs.items()]]
        operands = [self._find(value) for value in args if isinstance(value, Tensor)]
        results = result if isinstance(result, (tuple, list)) else [result]
        names = [self._named(item, operands) if isinstance(item, Tensor) else "_" for item in results]
        targets = f"[{', '.join(names)}]" if results is result else names[0]
        is_view = may_be_view and all(self._is_view(item, operands) for item in results)
        self._script.add(targets, f"{self._script.constant(function)}({', '.join(arguments)})", not is_view)

    def _is_view(self, result: Tensor | None, operands: Sequence[_Traced]) -> bool:
        return result is not None and any(_share_storage(result, operand.tensor) for operand in operands)

    def _named(self, tensor: Tensor, operands: Sequence[_Traced]) -> str:
        """The target to which a statement assigns this result."""
        if id(tensor) in self._traced:
            return "_"
        base = next((operand for operand in operands if _share_storage(tensor, operand.tensor)), None)
        if gpu_of(tensor) != self._device and not tensor.is_meta:
            raise Refusal(f"it makes a tensor on {tensor.device}")
        name = self._script.new_tensor()
        self._traced[id(tensor)] = _Traced(tensor, name, tensor.data_ptr(), base and (base.root or base))
        return name

    def _find(self, tensor: Any) -> _Traced:
        traced = self._traced.get(id(tensor))
        if traced is None:
            raise Refusal("it uses a tensor that is no argument, and that it did not make")
        if tensor.data_ptr() != traced.address:
            raise Refusal("it moves a tensor's storage")
        return traced

    def _check_modes(self) -> None:
        if cuda.current_stream(self._device) != self._stream:
            raise Refusal("it changes the stream")
        if self._has_gradients and torch.is_grad_enabled() != self._grad_enabled:
            raise Refusal("it turns gradients on or off")

    def _note_launch(self, launch: Prepared, grid: Grid) -> None:
        kernel, binding, device = launch
        self._check_modes()
        if device != self._device or hooks.watch_launches or getattr(kernel.variant.kernel, "pre_run_hooks", None):
            raise Refusal(f"`{kernel.name}` runs elsewhere, or has hooks")
        for slot, number in enumerate(binding.slots):
            if slot not in binding.arrays and isinstance(number, int) and self._is_address(number):
                raise Refusal(f"`{kernel.name}` is given an address as a number")
        bound = bind_launch(kernel, grid, binding, device)
        if bound is None:
            raise Refusal(f"the guard of `{kernel.name}` reads an address")
        arrays = [self._find(array) for array in bound.arrays]
        roots = [array.root or array for array in arrays]
        self._guard_storages(bound, roots)
        addresses = [
            f"{root.name}.data_ptr()"
            + (f" + {self._script.constant(array.address - root.address)}" if array.address != root.address else "")
            for array, root in zip(arrays, roots)
        ]
        expression = f"{self._script.constant(bound.launch)}({', '.join(['stream', *addresses])})"
        self._script.add("", expression, has_effect=True)

    def _is_address(self, number: int) -> bool:
        if number < _LEAST_ADDRESS:
            return False
        storages = [traced.tensor.untyped_storage() for traced in self._traced.values()]
        return any(0 <= number - storage.data_ptr() <= storage.nbytes() for storage in storages)

    def _guard_storages(self, bound: BoundLaunch, roots: Sequence[_Traced]) -> None:
        """A signature tells nothing of the storages behind the inputs. Those that the call makes are always alike."""
        inputs, script = self._script.inputs, self._script
        for index, limit in sorted(bound.size_limits):
            if (root := roots[index]).name in inputs:
                is_large = root.tensor.untyped_storage().nbytes() >= limit
                script.miss_if(f"{root.name}.untyped_storage().nbytes() {'<' if is_large else '>='} {limit}")
        for first, second in sorted(bound.separations):
            one, other = roots[first], roots[second]
            if one is not other and one.name in inputs and other.name in inputs:
                script.keep_distance(one.name, other.name, one.tensor, other.tensor)

    def _spelled(self, value: Any) -> str:
        """An expression that gives the like of this value in a replay."""
        kind, constant = type(value), self._script.constant
        if isinstance(value, Tensor):
            return self._find(value).name
        if _is_constant(value):
            return constant(value)
        if kind is list:
            return f"[{', '.join(map(self._spelled, value))}]"
        if kind is dict:
            return f"{{{', '.join([f'{constant(key)}: {self._spelled(item)}' for key, item in value.items()])}}}"
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = f"({''.join([f'{self._spelled(item)}, ' for item in value])})"
            return items if kind is tuple else f"{constant(tuple.__new__)}({constant(kind)}, {items})"
        if is_record(kind):
            return f"{constant(_record_of)}({constant(kind)}, {self._spelled(vars(value))})"
        raise Refusal(f"it passes or returns a {kind.__name__}")


def gpu_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _VALUES)


def _share_storage(tensor: Tensor, other: Tensor) -> bool:
    return bool(torch._C._is_alias_of(tensor, other))


def _record_of(kind: type, fields: dict[str, Any]) -> Any:
    """A frozen dataclass's own constructor takes several times as long."""
    record: Any = object.__new__(kind)
    vars(record).update(fields)
    return record
