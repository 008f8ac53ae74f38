"""Weights that are held in low precision alone, and `quantized_model_init`, which has layers make them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from despina import ops
from despina.nn.arguments import Unsupported
from despina.nn.context import get_default_recipe
from despina.nn.recipe import Float8BlockScaling, Format, MXFP8BlockScaling, NVFP4BlockScaling, Recipe
from despina.ops import OperandError


class Encoding(NamedTuple):
    """A format, and the options of `ops.quantize`."""

    format: str
    options: dict[str, Any]

    @classmethod
    def of_weights(cls, recipe: Recipe) -> Encoding:
        """What the forward matmul reads under `recipe`. A stored weight has its own amax, so no scale is delayed."""
        element = "e5m2" if recipe.fp8_format is Format.E5M2 else "e4m3"
        if isinstance(recipe, Float8BlockScaling):
            block = (128 if recipe.w_block_scaling_dim == 2 else 1, 128)
            return cls("fp8_block", {"element": element, "block": block, "power_of_two": not recipe.use_f32_scales})
        if isinstance(recipe, MXFP8BlockScaling):
            return cls("mxfp8", {"element": element, "block": (32 if recipe.enable_2d_quantization else 1, 32)})
        if isinstance(recipe, NVFP4BlockScaling):
            return cls("nvfp4", {"block": (1 if recipe.disable_2d_quantization else 16, 16)})
        return cls("fp8", {"element": element, "power_of_two": getattr(recipe, "use_power_2_scales", False)})

    def encode(self, values: torch.Tensor) -> ops.QuantizedTensor:
        return ops.quantize(values, self.format, layout="plain", **self.options)


@dataclasses.dataclass(eq=False)
class _Storage:
    """What a weight and its views share. Its arrays change in place, so a CUDA graph can hold them."""

    encoding: Encoding
    quantized: ops.QuantizedTensor

    def write(self, new: ops.QuantizedTensor) -> None:
        for own, part in zip(self.quantized.parts, new.parts):
            if own is not None:
                own.copy_(part)


class QuantizedWeight(torch.Tensor):
    """A tensor of `dtype` to PyTorch, whose memory holds only codes and scales.

    A view shares that memory. An operation in place decodes the whole weight, and encodes it again with new scales.
    Any other operation reads the decoded values, and gives an ordinary tensor. So does the gradient.
    """

    _shared: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, shared: _Storage, view: torch.Tensor | None = None) -> QuantizedWeight:
        """`view` is a meta tensor, whose strides and offset are into the decoded weight."""
        quantized = shared.quantized
        geometry = {} if view is None else {"strides": view.stride(), "storage_offset": view.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            KINDS[quantized.format],
            quantized.shape if view is None else view.shape,
            dtype=quantized.dtype,
            device=quantized.device,
            **geometry,
        )
        self._shared = shared
        return self

    @staticmethod
    def encoded(values: torch.Tensor, encoding: Encoding) -> QuantizedWeight:
        return QuantizedWeight.holding(encoding.encode(values), encoding)

    @staticmethod
    def holding(quantized: ops.QuantizedTensor, encoding: Encoding) -> QuantizedWeight:
        return QuantizedWeight(_Storage(encoding, quantized))

    @property
    def encoding(self) -> Encoding:
        return self._shared.encoding

    @property
    def quantized(self) -> ops.QuantizedTensor | None:
        """The codes and scales, or None if this is a view of a part of them or in another order."""
        whole = self._shared.quantized
        return whole if self.shape == whole.shape and self.is_contiguous() else None

    def dequantize(self, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        return _Dequantize.apply(self, dtype or self.dtype)

    def float(self) -> torch.Tensor:
        return self.dequantize(dtype=torch.float32)

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def converted(self, like: torch.Tensor) -> QuantizedWeight:
        """The same codes, with the device and the dtype of `like`. A weight that leaves the meta device is zero."""
        if (like.device, like.dtype) == (self.device, self.dtype):
            return self
        if self.is_meta and not like.is_meta:
            return QuantizedWeight.encoded(like.new_zeros(self.shape), self.encoding)
        moved = dataclasses.replace(self._shared.quantized.to(like.device), dtype=like.dtype)
        return QuantizedWeight(_Storage(self.encoding, moved), self._geometry())

    def _view_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _geometry(self) -> torch.Tensor:
        return self._view_of(torch.empty(self._shared.quantized.shape, dtype=self.dtype, device="meta"))

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if not isinstance(values, QuantizedWeight):
            if values.shape != self.shape:
                raise Unsupported(
                    f"a quantised weight of shape {list(self.shape)} cannot become a view of other memory, as FSDP1 "
                    "and flat buffers need; build the model outside `quantized_model_init`"
                )
            values = QuantizedWeight.encoded(values, self.encoding)
        torch.Tensor.data.__set__(self, values)
        self._shared = values._shared

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        # Under `inference_mode`, an operation such as `to`, which may or may not give a view, arrives whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(first, QuantizedWeight):
            if torch.Tag.inplace_view in func.tags or func is torch.ops.aten.view.dtype:
                raise Unsupported(f"`{func}` cannot be applied to a quantised weight; call `dequantize()` first")
            if func.is_view:
                views = func(first._geometry(), *args[1:], **kwargs)
                with torch.inference_mode(first.is_inference()):
                    return pytree.tree_map(functools.partial(QuantizedWeight, first._shared), views)
            if func is torch.ops.aten.copy_.default and first.quantized is not None and args[1].shape == first.shape:
                first._assign(args[1])
                return first
        return _on_decoded(func, args, kwargs)

    def _assign(self, source: torch.Tensor) -> None:
        """Codes are copied as they are, and a master weight is rounded only once."""
        if isinstance(source, QuantizedWeight) and source.encoding == self.encoding and source.quantized is not None:
            self._shared.write(source.quantized)
        else:
            self._shared.write(self.encoding.encode(dense(source).to(self.device, torch.float32)))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        geometry = tuple(self.shape), self.stride(), self.storage_offset()
        flags = self.requires_grad, isinstance(self, torch.nn.Parameter)
        return rebuild_weight, (*self._shared.quantized.flatten(), *self.encoding, geometry, *flags)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        rebuild, arguments = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(arguments, memo))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype}, {self.device})"


class Float8Tensor(QuantizedWeight):
    """FP8 with one scale."""


class Float8BlockwiseQTensor(QuantizedWeight):
    """FP8 with a scale for each block of 128."""


class MXFP8Tensor(QuantizedWeight):
    """FP8 with a power of two for each block of 32."""


class NVFP4Tensor(QuantizedWeight):
    """E2M1 with an E4M3 scale for each block of 16."""


KINDS = {"fp8": Float8Tensor, "fp8_block": Float8BlockwiseQTensor, "mxfp8": MXFP8Tensor, "nvfp4": NVFP4Tensor}


# Users' checkpoints hold this module's name, this function's and its arguments, so none of these may change.
def rebuild_weight(
    parts: list[torch.Tensor | None],
    descriptor: str,
    format: str,
    options: dict[str, Any],
    geometry: tuple[Any, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> torch.Tensor:
    quantized = ops.QuantizedTensor.unflatten(parts, descriptor)
    view = torch.empty(quantized.shape, device="meta").as_strided(*geometry)
    weight = QuantizedWeight(_Storage(Encoding(format, options), quantized), view)
    return torch.nn.Parameter(weight, requires_grad) if is_parameter else weight.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([rebuild_weight])


def _on_decoded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operation on decoded values, and encodes those that its schema says that it writes."""
    decoded: dict[_Storage, torch.Tensor] = {}
    originals: dict[int, QuantizedWeight] = {}

    def decode(weight: QuantizedWeight) -> torch.Tensor:
        if weight._shared not in decoded:
            decoded[weight._shared] = weight._shared.quantized.dequantize()
        view = weight._view_of(decoded[weight._shared])
        originals[id(view)] = weight
        return view

    dense_args, dense_kwargs = pytree.tree_map_only(QuantizedWeight, decode, (args, kwargs))
    result = func(*dense_args, **dense_kwargs)
    declared = func._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args)} | kwargs
    written = [given.get(each.name) for each in declared if each.alias_info is not None and each.alias_info.is_write]
    for shared in {leaf._shared for leaf in pytree.tree_leaves(written) if isinstance(leaf, QuantizedWeight)}:
        shared.write(shared.encoding.encode(decoded[shared]))
    return pytree.tree_map(lambda leaf: originals.get(id(leaf), leaf), result)


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: QuantizedWeight, dtype: torch.dtype) -> torch.Tensor:
        whole = weight._shared.quantized.dequantize(dtype)
        return whole if weight.quantized is not None else weight._view_of(whole).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return gradient, None


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that kernels can read."""
    return tensor.dequantize() if isinstance(tensor, QuantizedWeight) else tensor


def stored_operand(weights: tuple[torch.Tensor, ...], recipe: Recipe | None) -> ops.QuantizedTensor | None:
    """A matmul's weight, if it is already stored as `recipe` wants it."""
    weight = weights[0]
    if isinstance(weight, QuantizedWeight) and len(weights) == 1 and recipe is not None:
        return weight.quantized if weight.encoding == Encoding.of_weights(recipe) else None
    return None


class WeightFormat(NamedTuple):
    """What `quantized_model_init` asks of the layers that are made inside it."""

    encoding: Encoding
    keeps_initial_values: bool

    def parameter(self, initial: torch.Tensor) -> torch.nn.Parameter:
        parameter = torch.nn.Parameter(QuantizedWeight.encoded(initial, self.encoding), initial.requires_grad)
        if self.keeps_initial_values:
            # Megatron asks whether a parameter has these methods, so the class cannot have them.
            kept = {"values": initial.detach().cpu()}
            parameter.get_high_precision_init_val = functools.partial(kept.get, "values")
            parameter.clear_high_precision_init_val = kept.clear
        return parameter


class _ThisThread(threading.local):
    weight_format: WeightFormat | None = None


initializing = _ThisThread()


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Layers that are made inside hold the weights of their matmuls only in the format of `recipe`.

    With `preserve_high_precision_init_val`, each has `get_high_precision_init_val()`, a copy on the host from before
    the rounding, and `clear_high_precision_init_val()`.
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise OperandError(f"`recipe` is {recipe!r}, and must be a recipe such as `recipe.DelayedScaling()`")
    chosen = WeightFormat(Encoding.of_weights(recipe or get_default_recipe()), preserve_high_precision_init_val)
    outer, initializing.weight_format = initializing.weight_format, chosen if enabled else None
    try:
        yield
    finally:
        initializing.weight_format = outer
