"""Quantised linear maps and their gradients.

A training step has three GEMMs, and each sums over another axis:

    fprop    y  = x @ w.T      rowwise x,      rowwise w
    dgrad    dx = dy @ w       rowwise dy,     columnwise w
    wgrad    dw = dy.T @ x     columnwise dy,  columnwise x

Tensor cores want that axis contiguous and scales in blocks along it, so x, w and dy are each quantised twice. Only x's
columnwise copy waits for the backward pass. The weight's is made there, so that none outlives FSDP's gathered weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from despina import ops
from despina.nn.operands import Operand, Source
from despina.nn.quantized_weight import dense, stored_operand
from despina.nn.step import Step
from despina.nn.weights import CachedWeight, WeightCache
from despina.ops.quantization.tensor import flatten_operand, unflatten_operand


class Gemm(NamedTuple):
    """GEMM `number` of a layer. Its weight is the rows of `weights`, one after another."""

    number: int
    weights: tuple[torch.Tensor, ...]
    bias: torch.Tensor | None


class Call(NamedTuple):
    """`into_main_grad` is the layer's `fuse_wgrad_accumulation`, and `saves_input` its `save_original_input`."""

    step: Step
    cache: WeightCache
    into_main_grad: bool
    saves_input: bool = False


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return dense(parts[0]) if len(parts) == 1 else torch.cat(list(parts))


def chain(call: Call, x: torch.Tensor, gemms: Sequence[Gemm], activation: ops.Activation | None = None) -> torch.Tensor:
    """The GEMMs in turn, with the activation between them. It is fused into the casts on either side."""
    parameters = [tensor for gemm in gemms for tensor in (gemm.bias, *gemm.weights)]
    matrix = x.flatten(0, -2) if x.ndim > 1 else x[None]
    out = _Chain.apply(call, gemms, activation, torch.is_grad_enabled(), matrix, *parameters)
    return out.view(*x.shape[:-1], out.shape[1])


def restart_main_grad(weight: torch.Tensor) -> None:
    """The next gradient replaces `main_grad`. It need not be the first microbatch's: backward passes come in any order.

    The mark is on the weight, which several layers may share.
    """
    weight.main_grad_is_stale = True


def _accumulate_in_main_grad(weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor | None:
    """Megatron's wrapper, which sets `grad_added_to_main_grad`, needs some gradient for its hooks to fire."""
    if not weight.requires_grad:
        return None
    if vars(weight).pop("main_grad_is_stale", False):
        weight.main_grad.copy_(gradient)
    else:
        weight.main_grad.add_(gradient)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return weight.new_zeros(()).expand_as(weight)


class _Stage:
    """One GEMM of one call. It holds no activation: those go through autograd, where checkpointing can drop them."""

    def __init__(self, call: Call, gemm: Gemm, dtype: torch.dtype, needs_dgrad: bool, differentiates: bool) -> None:
        self.call, self.gemm, self.dtype = call, gemm, dtype
        self.needs_dgrad = needs_dgrad
        self.needs_wgrad = differentiates and any(weight.requires_grad for weight in gemm.weights)
        self.needs_bgrad = differentiates and gemm.bias is not None and gemm.bias.requires_grad
        self.recipe = call.step.region.recipe
        self.override = None if self.recipe is None else self.recipe.backward_override
        self.saves_input = call.saves_input and self.needs_wgrad and not self.override
        self.input_quantizer = call.step.for_input(2 * gemm.number, dtype)
        self.weight_quantizer = call.step.for_weight(2 * gemm.number + 1, dtype)
        self.cached: CachedWeight | None = None
        self.input_descriptor = self.weight_descriptor = ""

    def _matmul(
        self, name: str, a: Operand, b: Operand, dtype: torch.dtype, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        is_fast = self.recipe is not None and not getattr(self.recipe, f"fp8_gemm_{name}").use_split_accumulator
        return ops.matmul(a, b.mT, bias, out_dtype=dtype, fast_accumulation=is_fast)

    def forward(self, source: Source) -> tuple[torch.Tensor, list[Any]]:
        """Returns the result, and what `backward` needs."""
        step, (number, weights, bias) = self.call.step, self.gemm
        step.observe(2 * number, source)
        if self.override == "high_precision" or self.saves_input:
            source = Source(source.values())
        is_cast_now = self.needs_wgrad and not self.override and not self.saves_input
        x, x_columnwise, _ = self.input_quantizer(source, rowwise=True, columnwise=is_cast_now)
        if self.needs_wgrad and self.override:
            x_columnwise = source.matrix.mT if self.override == "high_precision" else x.mT
        if step.cached_weights is not None and self.recipe is not None:
            self.cached = self.call.cache.entry(step.cached_weights, number, weights, self.recipe, self._rowwise_weight)
        weight = self._rowwise_weight() if self.cached is None else self.cached.rowwise
        out = self._matmul("fprop", x, weight, self.dtype, None if bias is None else bias.to(self.dtype))

        input_parts, self.input_descriptor = flatten_operand(x_columnwise)
        if self.saves_input:
            # With one scale for the tensor, both copies hold the same codes.
            input_parts = [source.matrix, None, x.scale if getattr(x, "format", None) == "fp8" else None, None]
        dgrad_reads_it = self.needs_dgrad and self.override == "dequantized"
        weight_parts, self.weight_descriptor = flatten_operand(weight if dgrad_reads_it else None)
        return out, [*input_parts, *weight_parts, getattr(weight, "scale", None), *weights]

    def backward(self, source: Source, saved: Sequence[Any]) -> tuple[torch.Tensor | None, list[Any]]:
        """Returns the input's gradient, and those of the bias and the weights."""
        input_parts, weight_parts, weight_scale, weights = saved[:4], saved[4:8], saved[8], saved[9:]
        quantizer = self.call.step.for_gradient(self.gemm.number, self.dtype, source.matrix.device)
        gradient = quantizer(source, self.needs_dgrad, self.needs_wgrad, self.needs_bgrad)
        dgrad, wgrads = None, [None] * len(weights)
        if self.needs_dgrad:
            if self.override == "dequantized":
                weight = unflatten_operand(weight_parts, self.weight_descriptor).dequantize(self.dtype).mT
            else:
                weight = self._columnwise_weight(weights, weight_scale)
            dgrad = self._matmul("dgrad", gradient.rowwise, weight, self.dtype)
        if self.needs_wgrad:
            x = unflatten_operand(input_parts, self.input_descriptor)
            if self.override == "dequantized":
                x = x.dequantize(self.dtype)
            elif self.saves_input:
                x = self.input_quantizer.columnwise_of(input_parts[0], input_parts[2])
            dtype = torch.float32 if self.call.into_main_grad else weights[0].dtype
            wgrads = self._matmul("wgrad", gradient.columnwise, x, dtype).split([len(weight) for weight in weights])
            if self.call.into_main_grad:
                wgrads = [_accumulate_in_main_grad(*pair) for pair in zip(self.gemm.weights, wgrads)]
        return dgrad, [gradient.column_sums, *wgrads]

    def _rowwise_weight(self) -> Operand:
        if (stored := stored_operand(self.gemm.weights, self.recipe)) is not None:
            return stored
        return self.weight_quantizer(Source(joined(self.gemm.weights)), rowwise=True, columnwise=False).rowwise

    def _columnwise_weight(self, weights: Sequence[torch.Tensor], scale: torch.Tensor | None) -> Operand:
        if self.override:
            return joined(weights).to(self.dtype).mT
        if self.cached is None:
            return self.weight_quantizer.columnwise_of(joined(weights), scale)
        if self.cached.columnwise is None:
            self.cached.columnwise = self.weight_quantizer.columnwise_of(joined(weights), scale)
        return self.cached.columnwise


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        gemms: Sequence[Gemm],
        activation: ops.Activation | None,
        differentiates: bool,
        x: torch.Tensor,
        *parameters: torch.Tensor | None,
    ) -> torch.Tensor:
        """`parameters` repeats those of the GEMMs, for autograd to see."""
        ctx.stages, ctx.activation = [], activation
        saved: list[Any] = []
        source, needs_dgrad = Source(x), differentiates and x.requires_grad
        for gemm in gemms:
            stage = _Stage(call, gemm, x.dtype, needs_dgrad, differentiates)
            out, kept = stage.forward(source)
            before_activation = source.matrix if source.activation and needs_dgrad else None
            start = len(saved)
            saved += [before_activation, *kept]
            ctx.stages.append((stage, slice(start, len(saved))))
            source = Source(out, activation)
            needs_dgrad = needs_dgrad or stage.needs_wgrad or stage.needs_bgrad
        if differentiates:
            ctx.save_for_backward(*saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        saved, source, dgrad = ctx.saved_tensors, Source(gradient), gradient
        of_parameters: list[Any] = []
        for stage, place in reversed(ctx.stages):
            of_stage: list[Any] = [None] * (1 + len(stage.gemm.weights))
            if dgrad is not None:
                before_activation, *kept = saved[place]
                dgrad, of_stage = stage.backward(source, kept)
                source = Source(before_activation, ctx.activation, dgrad)
            of_parameters = of_stage + of_parameters
        return None, None, None, None, dgrad, *of_parameters
