"""Quantised linear maps and their gradients.

Each of y = x w', dx = dy w and dw = dy' x sums over another axis. Tensor cores want that axis contiguous and scales in
blocks along it, so x, w and dy are each quantised twice, by rows and by columns. Only x's copy by columns waits for the
backward pass. The weight's is made there, so that no copy outlives FSDP's gathered weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from despina import ops
from despina.nn.operands import Operand, Source
from despina.nn.step import Step
from despina.nn.weights import CachedWeight, WeightCache
from despina.ops.quantization.tensor import flatten_operand, unflatten_operand


class Product(NamedTuple):
    """Matmul `number` of a layer. Its weight is the rows of `weights`, one after another."""

    number: int
    weights: tuple[torch.Tensor, ...]
    bias: torch.Tensor | None


class Call(NamedTuple):
    """Without a `cache`, weights are quantised anew. `into_main_grad` is the layer's `fuse_wgrad_accumulation`."""

    step: Step
    cache: WeightCache | None
    is_first_microbatch: bool | None
    into_main_grad: bool


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def chain(
    call: Call, x: torch.Tensor, products: Sequence[Product], activation: ops.Activation | None = None
) -> torch.Tensor:
    """The products in turn, with the activation between them. It is fused into the casts on either side."""
    tensors = [tensor for product in products for tensor in (product.bias, *product.weights)]
    out = _Chain.apply(
        call, products, activation, torch.is_grad_enabled(), x.flatten(0, -2) if x.ndim > 1 else x[None], *tensors
    )
    return out.view(*x.shape[:-1], out.shape[1])


class _Stage:
    """One product of one call. It holds no activation: those go through autograd, where checkpointing can drop them."""

    def __init__(self, call: Call, product: Product, dtype: torch.dtype, of_input: bool, differentiates: bool) -> None:
        self.call, self.product, self.dtype, self.of_input = call, product, dtype, of_input
        self.of_weight = differentiates and any(weight.requires_grad for weight in product.weights)
        self.of_bias = differentiates and product.bias is not None and product.bias.requires_grad
        self.recipe = call.step.region.recipe
        self.override = self.recipe and self.recipe.backward_override
        self.weight_quantizer = call.step.for_weight(2 * product.number + 1, dtype)
        self.cached: CachedWeight | None = None
        self.descriptor = ""

    def _matmul(self, name: str, a: Operand, b: Operand, dtype: torch.dtype, bias: Any = None) -> torch.Tensor:
        is_fast = self.recipe is not None and not getattr(self.recipe, f"fp8_gemm_{name}").use_split_accumulator
        return ops.matmul(a, b.mT, bias, out_dtype=dtype, fast_accumulation=is_fast)

    def _rowwise_weight(self) -> Operand:
        return self.weight_quantizer(Source(joined(self.product.weights)), True, False).rowwise

    def forward(self, source: Source) -> tuple[torch.Tensor, list[Any]]:
        """Returns the result, and what `backward` needs."""
        (step, cache, is_first, _), (number, weights, bias) = self.call, self.product
        step.observe(2 * number, source)
        if self.override == "high_precision":
            source = Source(source.values())
        x, kept, _ = step.for_input(2 * number, self.dtype)(source, True, self.of_weight and not self.override)
        if self.of_weight and self.override:
            kept = (source.matrix if self.override == "high_precision" else x).mT
        if cache is not None and self.recipe is not None:
            self.cached = cache.entry(number, weights, self.recipe, bool(is_first), self._rowwise_weight)
        weight = self._rowwise_weight() if self.cached is None else self.cached.rowwise
        out = self._matmul("fprop", x, weight, self.dtype, None if bias is None else bias.to(self.dtype))
        parts, self.descriptor = flatten_operand(kept)
        is_needed = self.of_input and self.override == "dequantized"
        weight_parts, self.weight_descriptor = flatten_operand(weight if is_needed else None)
        return out, [*parts, *weight_parts, getattr(weight, "scale", None), *weights]

    def backward(self, source: Source, saved: Sequence[Any]) -> tuple[torch.Tensor | None, list[Any]]:
        """Returns the input's gradient, and those of the bias and the weights."""
        x, (scale, *weights) = unflatten_operand(saved[:4], self.descriptor), saved[8:]
        quantizer = self.call.step.for_gradient(self.product.number, self.dtype, source.matrix.device)
        rowwise, columnwise, sums = quantizer(source, self.of_input, self.of_weight, self.of_bias)
        of_input, of_weights = None, [None] * len(weights)
        if self.of_input:
            if self.override == "dequantized":
                turned = unflatten_operand(saved[4:8], self.weight_descriptor).dequantize(self.dtype).mT
            else:
                turned = self._columnwise_weight(weights, scale)
            of_input = self._matmul("dgrad", rowwise, turned, self.dtype)
        if self.of_weight:
            x = x.dequantize(self.dtype) if self.override == "dequantized" else x
            dtype = torch.float32 if self.call.into_main_grad else weights[0].dtype
            of_weights = self._matmul("wgrad", columnwise, x, dtype).split([len(weight) for weight in weights])
            if self.call.into_main_grad:
                of_weights = [self._accumulated(*pair) for pair in zip(self.product.weights, of_weights)]
        return of_input, [sums, *of_weights]

    def _columnwise_weight(self, weights: Sequence[torch.Tensor], scale: torch.Tensor | None) -> Operand:
        if self.override:
            return joined(weights).to(self.dtype).mT
        turned = self.cached and self.cached.columnwise
        if turned is None:
            turned = self.weight_quantizer.columnwise_of(joined(weights), scale)
        if self.cached:
            self.cached.columnwise = turned
        return turned

    def _accumulated(self, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor | None:
        """Megatron's wrapper, which sets `grad_added_to_main_grad`, needs some gradient for its hooks to fire."""
        if not weight.requires_grad:
            return None
        (weight.main_grad.copy_ if self.call.is_first_microbatch else weight.main_grad.add_)(gradient)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        return weight.new_zeros(()).expand_as(weight)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        products: Sequence[Product],
        activation: ops.Activation | None,
        differentiates: bool,
        x: torch.Tensor,
        *parameters: Any,
    ) -> torch.Tensor:
        """`parameters` repeats those of the products, for autograd to see."""
        ctx.stages, ctx.activation = [], activation
        saved: list[Any] = []
        source, of_input = Source(x), differentiates and x.requires_grad
        for product in products:
            stage = _Stage(call, product, x.dtype, of_input, differentiates)
            out, kept = stage.forward(source)
            kept.insert(0, source.matrix if source.activation and of_input else None)
            ctx.stages.append((stage, slice(len(saved), len(saved) + len(kept))))
            saved += kept
            source, of_input = Source(out, activation), of_input or stage.of_weight or stage.of_bias
        if differentiates:
            ctx.save_for_backward(*saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        saved, source, of_input = ctx.saved_tensors, Source(gradient), gradient
        gradients: list[Any] = []
        for stage, place in reversed(ctx.stages):
            if of_input is None:
                gradients[:0] = [None] * (1 + len(stage.product.weights))
                continue
            before_activation, *kept = saved[place]
            of_input, gradients[:0] = stage.backward(source, kept)
            source = Source(before_activation, ctx.activation, of_input)
        return None, None, None, None, of_input, *gradients
