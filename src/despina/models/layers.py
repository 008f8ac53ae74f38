"""The modules that take the places of a model's linear layers, norms and experts."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from despina import ops
from despina.models.errors import ModelError
from despina.models.weights import ARRAYS, Weight, format_of
from despina.ops import QuantizedTensor


def put(module: nn.Module, name: str, value: Weight | None) -> None:
    """Sets a parameter, for which a quantised tensor may stand."""
    if hasattr(module, name):
        delattr(module, name)
    if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(module, name, value)


def is_trained(value: Weight | None) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def is_untouched(module: nn.Module, kind: type) -> bool:
    """Whether a call of this module runs the `forward` of exactly this class, and nothing else."""
    hooked = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return type(module) is kind and not hooked and "forward" not in module.__dict__


class WeakMethod:
    """A method for one module. A bound one would put the module in a cycle, and its weights would outlive `del`."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module, self.function = weakref.ref(module), function

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if (module := self.module()) is None:
            raise ModelError("this method's model has been freed; keep the model in a variable while you call it")
        return self.function(module, *arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a method of its own."""
        return WeakMethod, (self.module(), self.function)


class _Retired(nn.Parameter):
    """A parameter that the model no longer uses. An optimiser that holds it would otherwise skip it in silence."""

    @property
    def grad(self) -> torch.Tensor | None:
        raise ModelError("despina.models.optimize has replaced this parameter; create the optimiser after that call")


def succeed(originals: Sequence[Weight], value: Weight | None) -> Weight | None:
    """Makes `value`, which holds the same numbers in another order, the parameter that is trained in their place."""
    if not isinstance(value, torch.Tensor) or not is_trained(originals[0]):
        return value
    for original in originals:
        original.__class__ = _Retired
    # What is made under `torch.inference_mode` could never get a gradient.
    with torch.inference_mode(False):
        return nn.Parameter(value.clone() if value.is_inference() else value.detach())


def autocast(*operands: Any) -> Sequence[Any]:
    """The operands of a matmul in the dtype that `torch.autocast` asks for. A quantised weight meets any dtype."""
    device = operands[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return operands
    dtype = torch.get_autocast_dtype(device)
    return [each.to(dtype) if isinstance(each, torch.Tensor) else each for each in operands]


class Layer(nn.Module):
    """A module whose quantised weights follow it to a device or a dtype, and into its `state_dict`."""

    def __init__(self, **parameters: Weight | None) -> None:
        # A subclass may also be one of PyTorch's layers, whose constructor would allocate weights.
        nn.Module.__init__(self)
        for name, value in parameters.items():
            put(self, name, value)
        self.arrange()

    def quantized(self) -> dict[str, QuantizedTensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, QuantizedTensor)}

    def arrange(self) -> None:
        """Puts the weights in the order that their device multiplies fastest."""
        for name, weight in self.quantized().items():
            setattr(self, name, weight.in_layout("auto"))

    def describe(self) -> str:
        return type(self).__name__

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Layer:
        for name, weight in self.quantized().items():
            converted = convert(torch.empty(0, dtype=weight.dtype, device=weight.device))
            if converted.device != weight.device:
                weight = weight.to(converted.device).in_layout("auto")
            setattr(self, name, dataclasses.replace(weight, dtype=converted.dtype))
        super()._apply(convert, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self.quantized().items():
            for array, tensor in _arrays(weight.in_layout("plain")).items():
                destination[f"{prefix}{name}.{array}"] = tensor

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing, _, errors = rest
        for name, weight in self.quantized().items():
            plain, arrays = weight.in_layout("plain"), {}
            for array, held in _arrays(plain).items():
                if (given := state.pop(key := f"{prefix}{name}.{array}", None)) is None:
                    missing.append(key)
                elif (given.shape, given.dtype) != (held.shape, held.dtype):
                    errors.append(f"{key} is {given.dtype} {list(given.shape)}, not {held.dtype} {list(held.shape)}")
                else:
                    arrays[array] = given.to(held.device, copy=True)
            setattr(self, name, dataclasses.replace(plain, **arrays).in_layout("auto"))
        super()._load_from_state_dict(state, prefix, *rest)


def _arrays(weight: QuantizedTensor) -> dict[str, torch.Tensor]:
    return {array: getattr(weight, array) for array in ARRAYS if getattr(weight, array) is not None}


class _FrozenLinear(torch.autograd.Function):
    """`ops.linear` by a quantised weight, whose gradients need no tensor of the forward pass.

    The operator saves its input regardless. Saving nothing frees that memory, and lets gradient checkpointing stop
    before a block's last matmul when it runs the block again.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, residual: torch.Tensor | None, product: Callable[..., Any], _: Any) -> torch.Tensor:
        return product(x, residual=residual)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.input_gradient = inputs[3]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_input, for_residual = ctx.needs_input_grad[:2]
        return ctx.input_gradient(gradient) if for_input else None, gradient if for_residual else None, None, None


class Projection(Layer):
    """With `columns`, the weight's column j belongs to input `columns[j]`, as GPTQ's activation order has it."""

    is_expanded = False

    def __init__(self, weight: Weight, bias: torch.Tensor | None, columns: torch.Tensor | None = None) -> None:
        super().__init__(weight=weight, bias=bias)
        self.out_features, self.in_features = weight.shape
        self.register_buffer("columns", columns)

    def forward(self, x: torch.Tensor, **fused: Any) -> torch.Tensor:
        """`fused` may be the `activation`, `residual` or `out_dtype` of `ops.linear`."""
        if self.columns is not None:
            x = x.index_select(-1, self.columns)
        x, weight, bias = autocast(x, self.weight, self.bias)
        if self.is_expanded:
            weight = weight.to(x.dtype)
        if torch.is_grad_enabled() and isinstance(weight, QuantizedTensor) and not torch.compiler.is_compiling():
            residual = fused.get("residual")
            if fused.keys() <= {"residual"} and not is_trained(bias) and (x.requires_grad or is_trained(residual)):
                product = functools.partial(ops.linear, weight=weight, bias=bias)
                return _FrozenLinear.apply(x, residual, product, functools.partial(ops.matmul, b=weight))
        return ops.linear(x, weight, bias, **fused)

    def values(self) -> torch.Tensor:
        """The weight as a tensor, with its columns in the order of the inputs."""
        if not isinstance(self.weight, QuantizedTensor):
            return self.weight
        values = self.weight.dequantize()
        return values if self.columns is None else values[:, self.columns.argsort()]

    def expand(self) -> None:
        """Puts a tensor of the same values in the place of a quantised weight. Like that, it meets any dtype."""
        if isinstance(self.weight, QuantizedTensor):
            with torch.inference_mode(False):
                put(self, "weight", self.values())
            self.columns, self.is_expanded = None, True

    def describe(self) -> str:
        return f"linear, {format_of(self.weight)}"

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {format_of(self.weight)}, bias={self.bias is not None}"


class Linear(Projection, nn.Linear):
    """In place of one `nn.Linear`, and a subclass of it, since transformers and PEFT find layers by their class."""


class Experts(Layer):
    """`gate_up_proj` is [experts, 2 * inner or inner, hidden] and `down_proj` is [experts, hidden, inner]."""

    def __init__(
        self,
        weights: tuple[Weight, Weight],
        biases: tuple[torch.Tensor | None, torch.Tensor | None],
        activation: ops.Activation,
    ) -> None:
        super().__init__(gate_up_proj=weights[0], down_proj=weights[1], gate_up_bias=biases[0], down_bias=biases[1])
        self.activation, self.num_experts = activation, weights[0].shape[0]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor, **fused: Any
    ) -> torch.Tensor:
        x, gate_up, down = autocast(hidden_states, self.gate_up_proj, self.down_proj)
        biases = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        out = ops.experts(x, top_k_index, top_k_weights, gate_up, down, activation=self.activation, **biases, **fused)
        return out.to(hidden_states.dtype)

    def describe(self) -> str:
        return f"experts, {format_of(self.gate_up_proj)}"

    def extra_repr(self) -> str:
        return f"{self.num_experts}, {format_of(self.gate_up_proj)}, {self.activation.name}"


class RMSNorm(Layer):
    """With `zero_centered`, the gain is 1 + weight.

    Where the input's dtype is not the weight's, the result has the dtype of the "input", the "weight" or the "wider".
    """

    def __init__(self, weight: torch.Tensor, eps: float, zero_centered: bool, dtype_of: str) -> None:
        super().__init__(weight=weight)
        self.eps, self.zero_centered, self.dtype_of = eps, zero_centered, dtype_of

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dtype = x.dtype
        if dtype != self.weight.dtype and self.dtype_of != "input":
            dtype = self.weight.dtype if self.dtype_of == "weight" else torch.float32
        return ops.rms_norm(x, self.weight, eps=self.eps, zero_centered=self.zero_centered, out_dtype=dtype)


class LayerNorm(Layer, nn.LayerNorm):
    def __init__(self, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float) -> None:
        super().__init__(weight=weight, bias=bias)
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # On a GPU, `torch.autocast` gives a layer norm's result in FP32.
        dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
        return ops.layer_norm(x, self.weight, self.bias, eps=self.eps, out_dtype=dtype)
