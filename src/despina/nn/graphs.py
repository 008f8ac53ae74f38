"""`make_graphed_callables`: PyTorch's, with a recipe, keyword arguments, and a warm-up that leaves no trace."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from despina.nn import context
from despina.nn.arguments import refuse, refuse_others
from despina.nn.layer import Layer
from despina.nn.recipe import Recipe
from despina.ops import OperandError

_EARLIER_NAMES = {
    "fp8_enabled": "enabled",
    "fp8_calibrating": "calibrating",
    "fp8_recipe": "recipe",
    "fp8_group": "amax_reduction_group",
    "fp8_weight_caching": "cache_quantized_params",
}
_NOT_IMPLEMENTED = (
    "_order _num_layers_per_chunk _reuse_graph_input_output_buffers pre_warmup_hook post_warmup_hook "
    "capture_time_hooks retain_graph_in_backward"
)


def make_graphed_callables(
    modules: Any,
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    *,
    enabled: bool | tuple[bool, ...] = False,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool = False,
    pool: Any = None,
    clone_param_grads_on_return: bool = True,
    **others: Any,
) -> Any:
    """Has a module, or each of a tuple that run in that order, replay its two passes as CUDA graphs.

    They compute under `autocast(enabled, recipe=recipe)` whatever region they are later called in, and each call is a
    step of delayed scaling. Arguments that are not tensors are fixed, but for `is_first_microbatch`. Weights are
    quantised at each call and gradients are copied out, whatever the two options for those say.
    """
    region: dict[str, Any] = {"enabled": enabled, "calibrating": calibrating, "recipe": recipe}
    region |= {"amax_reduction_group": amax_reduction_group, "cache_quantized_params": cache_quantized_params}
    for earlier, name in _EARLIER_NAMES.items():
        if (value := others.pop(earlier, None)) is not None:
            region[name] = value
    refuse_others("make_graphed_callables", others, _NOT_IMPLEMENTED)
    refuse("make_graphed_callables", calibrating=bool(region["calibrating"]))
    if not torch.cuda.is_available():
        raise OperandError("`make_graphed_callables` records CUDA graphs, and there is no GPU; call the module itself")
    is_one = not isinstance(modules, tuple)
    if is_one:
        modules, sample_args, sample_kwargs = (modules,), (sample_args,), (sample_kwargs,)
    switches = region["enabled"] if isinstance(region["enabled"], tuple) else (region["enabled"],) * len(modules)
    keywords = sample_kwargs or (None,) * len(modules)
    if not len(modules) == len(sample_args) == len(keywords) == len(switches):
        raise OperandError(
            f"`sample_args`, `sample_kwargs` and `enabled` need an entry for each of {len(modules)} modules"
        )
    graphed = [
        _Graphed(module, args, kwargs or {}, bool(switch), region["recipe"], region["amax_reduction_group"])
        for module, args, kwargs, switch in zip(modules, sample_args, keywords, switches)
    ]
    # A weight that accumulates in `main_grad` gets no gradient from autograd.
    allow_unused_input = allow_unused_input or any(each.accumulating for each in graphed)
    with _state_restored(graphed):
        replays = torch.cuda.make_graphed_callables(
            tuple(each.run for each in graphed),
            tuple((*each.samples, *each.parameters) for each in graphed),
            # The first step makes the histories, and the second is the first to use them.
            max(2, num_warmup_iters),
            allow_unused_input,
            pool,
        )
    for each, replay in zip(graphed, replays):
        each.module.forward = functools.partial(each.forward, replay, each.module.forward)
    return modules[0] if is_one else modules


class _Graphed:
    """A module's call as a function of tensors alone, which is what PyTorch can record."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        enabled: bool,
        recipe: Recipe | None,
        group: Any,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise OperandError(f"`modules` holds a {type(module).__name__}, and takes only torch.nn.Module")
        self.module, self.is_training = module, module.training
        self.region = functools.partial(context.autocast, enabled, False, recipe, group)
        self.parameters = tuple(module.parameters())
        self.layers = [layer for layer in module.modules() if isinstance(layer, Layer)]
        self.accumulating = [
            getattr(layer, name)
            for layer in self.layers
            if layer.fuse_wgrad_accumulation
            for name in layer._matmul_weights
            if hasattr(getattr(layer, name), "main_grad")
        ]
        self.takes_microbatch = "is_first_microbatch" in kwargs
        self.defaults = {name: each.default for name, each in inspect.signature(module.forward).parameters.items()}
        self.leaves, self.structure = self._flattened(args, kwargs)
        self.samples = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.calls = 0

    def _flattened(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        """A keyword at its default is the same as none."""
        given = [
            name for name, value in kwargs.items() if value is not self.defaults.get(name, inspect.Parameter.empty)
        ]
        named = {name: kwargs[name] for name in sorted(given) if name != "is_first_microbatch"}
        return pytree.tree_flatten((tuple(args), named))

    def run(self, *tensors: torch.Tensor) -> Any:
        """The tensors are the samples and the parameters, which the module reads for itself."""
        args, kwargs = pytree.tree_unflatten(self.leaves, self.structure)
        if self.takes_microbatch:
            kwargs["is_first_microbatch"] = None
        # The region must be the outermost, so that the graph holds the scales' advance.
        outer, context.ambient.pending = context.ambient.pending, None
        try:
            with self.region():
                return self.module.forward(*args, **kwargs)
        finally:
            context.ambient.pending = outer

    def forward(self, replay: Callable[..., Any], eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.module.training != self.is_training:
            return eager(*args, **kwargs)
        leaves, structure = self._flattened(args, kwargs)
        if structure != self.structure or not all(map(_is_like, leaves, self.leaves)):
            raise OperandError(
                f"this {type(self.module).__name__} was recorded with the arguments "
                f"{_described(self.leaves, self.structure)}, and is called with {_described(leaves, structure)}"
            )
        if kwargs.get("is_first_microbatch") and torch.is_grad_enabled():
            for weight in self.accumulating:
                weight.main_grad.zero_()
        self.calls += 1
        tensors = [*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), *self.parameters]
        differentiated = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
        if differentiated:
            copying = iter(_CopiedGradients.apply(weakref.ref(self), self.calls, *differentiated))
            tensors = [next(copying) if tensor.requires_grad else tensor for tensor in tensors]
        return replay(*tensors)


def _is_like(given: Any, sample: Any) -> bool:
    if not isinstance(sample, torch.Tensor):
        return not isinstance(given, torch.Tensor) and (given is sample or given == sample)
    if not isinstance(given, torch.Tensor) or (given.shape, given.dtype) != (sample.shape, sample.dtype):
        return False
    return sample.requires_grad or not (given.requires_grad and torch.is_grad_enabled())


def _described(leaves: list[Any], structure: Any) -> Any:
    def of_tensor(tensor: torch.Tensor) -> str:
        return f"{tensor.dtype}{list(tensor.shape)}{' that needs a gradient' if tensor.requires_grad else ''}"

    return pytree.tree_map_only(torch.Tensor, of_tensor, pytree.tree_unflatten(leaves, structure))


class _CopiedGradients(torch.autograd.Function):
    """A graph writes gradients to the same buffers each time. Autograd would adopt one as `grad`, and lose a sum."""

    @staticmethod
    def forward(ctx: Any, graphed: Any, call: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.graphed, ctx.call = graphed, call
        ctx.set_materialize_grads(False)
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        if (graphed := ctx.graphed()) is not None and graphed.calls != ctx.call:
            raise OperandError(
                "a graphed module was called again before its backward pass, which overwrote the activations; "
                "run each call's backward pass before the next call"
            )
        return None, None, *(None if gradient is None else gradient.clone() for gradient in gradients)


@contextlib.contextmanager
def _state_restored(graphed: Sequence[_Graphed]) -> Iterator[None]:
    """The warm-up runs on sample inputs and arbitrary gradients. Graphs hold addresses, so all is reset in place."""
    states = {layer.scale_state: copy.deepcopy(layer.scale_state) for each in graphed for layer in each.layers}
    tensors = [weight.main_grad for each in graphed for weight in each.accumulating]
    tensors += [buffer for each in graphed if each.is_training for buffer in each.module.buffers()]
    before = [tensor.cpu() for tensor in tensors]
    with torch.random.fork_rng([torch.cuda.current_device()]):
        try:
            yield
        finally:
            with torch.no_grad():
                for tensor, values in zip(tensors, before):
                    tensor.copy_(values)
                for state, earlier in states.items():
                    state.rewind_to(earlier)
