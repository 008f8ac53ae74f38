"""`FusedAdam`, which keeps its state in FP32 whatever the weights are in, and the helpers that Megatron expects."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from despina.nn.arguments import Unsupported, refuse
from despina.nn.kernels.adam import adam_kernel
from despina.nn.quantized_weight import QuantizedWeight, dense
from despina.ops import OperandError
from despina.ops.checks import check_choice, check_shape, check_tensor
from despina.ops.device import has_kernels, launching_on
from despina.runtime.helpers import cdiv

__all__ = ["FusedAdam", "FusedSGD", "multi_tensor_applier", "multi_tensor_l2norm", "multi_tensor_scale"]

_BLOCK = 2048


class _Arrays(NamedTuple):
    """The first arguments of `adam_kernel`."""

    weight: Tensor
    rounded: Tensor | None
    remainders: Tensor | None
    gradient: Tensor
    first: Tensor
    second: Tensor


class FusedAdam(torch.optim.Optimizer):
    """AdamW, or without `adam_w_mode` Adam, as one kernel for each parameter. A group counts its own steps.

    `master_weights` keeps an FP32 copy of each parameter, which 16-bit and quantised ones need for small updates to
    add up. With `store_param_remainders`, the copy of a BF16 parameter is only the 16 bits that it lacks.
    `use_decoupled_grad` reads `decoupled_grad`, which may have any dtype. `capturable` keeps the step and the learning
    rate on the device, for a CUDA graph.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        refuse(
            "FusedAdam", amsgrad=amsgrad, master_weight_dtype=master_weights and master_weight_dtype != torch.float32
        )
        if {exp_avg_dtype, exp_avg_sq_dtype} - {torch.float32, torch.bfloat16}:
            raise Unsupported("Despina's FusedAdam has no scaled moments; keep them in torch.float32 or torch.bfloat16")
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise OperandError(
                "`lr`, `eps` and `weight_decay` cannot be negative, and `betas` must be from 0 to below 1"
            )
        self.adam_w_mode, self.capturable, self.master_weights = adam_w_mode, capturable, master_weights
        self.use_decoupled_grad, self.set_grad_none = use_decoupled_grad, set_grad_none
        self.store_param_remainders = store_param_remainders and master_weights
        self.name_to_dtype_map = {
            "exp_avg": exp_avg_dtype,
            "exp_avg_sq": exp_avg_sq_dtype,
            "master_param": torch.float32,
        }
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch's would drop the options, which are not in the groups."""
        options = {name: value for name, value in vars(self).items() if not name.startswith("_") and name != "step"}
        return options | super().__getstate__()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._place_scalars(self.param_groups[-1])

    def _place_scalars(self, group: dict[str, Any]) -> None:
        if self.capturable and group["params"]:
            device = group["params"][0].device
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device).clone()
            group["step"] = torch.as_tensor(group.get("step", 0), dtype=torch.int32, device=device).clone()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        set_to_none = self.set_grad_none is not False if set_to_none is None else set_to_none
        super().zero_grad(set_to_none)
        for parameter in self._parameters() if self.use_decoupled_grad else ():
            gradient = getattr(parameter, "decoupled_grad", None)
            parameter.decoupled_grad = None if set_to_none or gradient is None else gradient.zero_()

    def _parameters(self) -> Iterable[Tensor]:
        return itertools.chain.from_iterable(group["params"] for group in self.param_groups)

    def _dtype_of(self, param: Tensor, state_name: str) -> torch.dtype:
        has_remainders = self.store_param_remainders and param.dtype == torch.bfloat16
        if state_name == "master_param" and has_remainders and not isinstance(param, QuantizedWeight):
            return torch.int16
        return self.name_to_dtype_map[state_name]

    @torch.no_grad()
    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Creates what a parameter's state lacks. The optimiser's own `store_param_remainders` decides its form."""
        state = self.state[param]
        for name in ("exp_avg", "exp_avg_sq"):
            if name not in state:
                state[name] = self._zeros(param, name)
        if self.master_weights and "master_param" not in state:
            state["master_param"] = master = self._zeros(param, "master_param")
            if master.is_floating_point():
                master.copy_(param.dequantize(dtype=torch.float32) if isinstance(param, QuantizedWeight) else param)

    def _zeros(self, param: Tensor, state_name: str) -> Tensor:
        return torch.zeros_like(param, dtype=self._dtype_of(param, state_name), memory_format=torch.contiguous_format)

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """This rank's part of a state, in FP32 unless it holds remainders."""
        state = _local(self.state[param][state_name])
        return state.float() if state.is_floating_point() else state

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        # Megatron's checkpoints pass their own flag along with the states.
        if state_name == "padding":
            return
        self.initialize_state(param)
        check_choice("state_name", state_name, self.state[param])
        state = self.state[param][state_name]
        if state.is_floating_point() != unscaled_state.is_floating_point():
            raise OperandError(
                f"`{state_name}` is {unscaled_state.dtype} and the optimiser keeps {state.dtype}; "
                "give it the `store_param_remainders` that the state was made with"
            )
        check_shape(state_name, _local(unscaled_state).shape, _local(state).shape, "shaped like its parameter")
        _local(state).copy_(_local(unscaled_state))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's would round each state to its parameter's dtype."""
        super().load_state_dict({**state_dict, "state": {}})
        keys = itertools.chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        states = iter([state_dict["state"].get(key, {}) for key in keys])
        for group in self.param_groups:
            for parameter, stored in zip(group["params"], states):
                for name in self.name_to_dtype_map:
                    if stored.get(name) is not None and (name != "master_param" or self.master_weights):
                        self.set_scaled_state(parameter, name, stored[name])
                # PyTorch's own Adam counts for each parameter.
                if "step" in stored:
                    group.setdefault("step", int(stored["step"]))
            for name, value in self.defaults.items():
                group.setdefault(name, value)
            self._place_scalars(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not self.capturable and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise OperandError("a CUDA graph would repeat this step's rates for ever; pass `capturable=True`")
        for group in self.param_groups:
            group.setdefault("step", 0)
            group["step"] += 1
            rates: dict[torch.device, Tensor] = {}
            for parameter in group["params"]:
                gradient = getattr(parameter, "decoupled_grad", None) if self.use_decoupled_grad else parameter.grad
                if gradient is not None:
                    if parameter.device not in rates:
                        rates[parameter.device] = _rates(group, parameter.device)
                    self._update(parameter, gradient, rates[parameter.device], group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, rates: Tensor, group: dict[str, Any]) -> None:
        check_tensor("a parameter", parameter)
        check_tensor("a gradient", gradient)
        if gradient.is_sparse or gradient.shape != parameter.shape or gradient.device != parameter.device:
            raise OperandError("FusedAdam needs a dense gradient, with its parameter's shape and device")
        if isinstance(parameter, QuantizedWeight) and parameter.quantized is None:
            raise Unsupported(
                "FusedAdam cannot update a part of a quantised weight, whose scale the other parts share; "
                "in Megatron, leave `use_precision_aware_optimizer` off with `fp8_param_gather`"
            )
        self.initialize_state(parameter)
        state, own = self.state[parameter], _local(parameter)
        # Megatron makes the moments itself, with the parameter's strides.
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = state[name].contiguous()
        master = _local(state["master_param"]) if self.master_weights else None
        is_in_place = own.is_contiguous() and not isinstance(own, QuantizedWeight)
        others = _local(gradient).contiguous(), _local(state["exp_avg"]), _local(state["exp_avg_sq"])
        if master is not None and master.is_floating_point():
            arrays = _Arrays(master, own if is_in_place else None, None, *others)
        else:
            arrays = _Arrays(dense(own).contiguous(), None, master, *others)
        (beta1, beta2), eps, decay = group["betas"], group["eps"], group["weight_decay"]
        constants = tuple([float(value) for value in (beta1, 1 - beta1, beta2, 1 - beta2, eps, decay)])
        if not has_kernels(own.device):
            _adam_on_cpu(arrays, rates, constants, bool(self.adam_w_mode))
        elif count := own.numel():
            with launching_on(own.device):
                adam_kernel[(cdiv(count, _BLOCK),)](*arrays, rates, constants, count, bool(self.adam_w_mode), _BLOCK)
        if not is_in_place:
            own.copy_(arrays.weight)
        torch.autograd.graph.increment_version(parameter)


def _local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _rates(group: dict[str, Any], device: torch.device) -> Tensor:
    step = group["step"].double() if isinstance(group["step"], Tensor) else group["step"]
    rates = torch.empty(3, dtype=torch.float32, device=device)
    corrections = [1 - beta**step if group["bias_correction"] else 1.0 for beta in group["betas"]]
    for rate, value in zip(rates, (group["lr"], *corrections)):
        rate.fill_(value.reshape(()).to(device) if isinstance(value, Tensor) else value)
    return rates


def _adam_on_cpu(arrays: _Arrays, rates: Tensor, constants: Sequence[float], decouples_decay: bool) -> None:
    beta1, rest1, beta2, rest2, eps, decay = constants
    weight = arrays.weight.float()
    if arrays.remainders is not None:
        weight = (weight.view(torch.int32) + arrays.remainders.int()).view(torch.float32)
    gradient = arrays.gradient.float() if decouples_decay else arrays.gradient.float() + decay * weight
    first = beta1 * arrays.first.float() + rest1 * gradient
    second = beta2 * arrays.second.float() + rest2 * gradient * gradient
    update = first / rates[1] / ((second / rates[2]).sqrt() + eps)
    weight = weight - rates[0] * (update + decay * weight if decouples_decay else update)
    arrays.first.copy_(first)
    arrays.second.copy_(second)
    if arrays.remainders is not None:
        bits = torch.where(weight.isnan(), 0x7FC00000, weight.view(torch.int32))
        arrays.remainders.copy_(bits)
        weight = ((bits + 0x8000) & -0x10000).view(torch.float32)
    arrays.weight.copy_(weight)
    if arrays.rounded is not None:
        arrays.rounded.copy_(weight)


class FusedSGD(torch.optim.SGD):
    """PyTorch's SGD, under TransformerEngine's name."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
    ) -> None:
        refuse("FusedSGD", wd_after_momentum=wd_after_momentum, materialize_master_grads=not materialize_master_grads)
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)


def multi_tensor_applier(
    op: Callable[..., Any], overflow: Tensor, lists: Sequence[Sequence[Tensor]], *args: Any
) -> Any:
    """The functions that it applies are PyTorch's `foreach` operations, which need no size of chunk."""
    return op(None, overflow, [[_local(tensor) for tensor in tensors] for tensors in lists], *args)


def multi_tensor_l2norm(
    chunk_size: int | None, overflow: Tensor, lists: Sequence[Sequence[Tensor]], per_tensor: bool = False
) -> tuple[Tensor, Tensor]:
    """The FP32 norm of all the tensors, as one element, and with `per_tensor` that of each."""
    norms = _flagged_norms(lists[0], overflow, 2)
    return torch.linalg.vector_norm(norms).reshape(1), norms if per_tensor else norms[:0]


def multi_tensor_scale(
    chunk_size: int | None, overflow: Tensor, lists: Sequence[Sequence[Tensor]], scale: float | Tensor
) -> None:
    """Sets the second list to the first times `scale`."""
    sources, targets = (list(tensors) for tensors in lists)
    _flagged_norms(sources, overflow, float("inf"))
    scale = scale.reshape(()) if isinstance(scale, Tensor) else scale
    if sources and all(source is target for source, target in zip(sources, targets, strict=True)):
        torch._foreach_mul_(targets, scale)
        return
    # The product is in FP32, since either side alone might not hold it.
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source.float() * scale)


def _flagged_norms(tensors: Sequence[Tensor], overflow: Tensor, order: float) -> Tensor:
    """`overflow` is set if any is not finite."""
    filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    if not filled:
        return overflow.new_zeros(0, dtype=torch.float32)
    norms = torch.stack(torch._foreach_norm(filled, order, dtype=torch.float32))
    overflow.masked_fill_(~norms.isfinite().all(), 1)
    return norms
