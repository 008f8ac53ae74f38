"""Checks of a layer's or a recipe's arguments. What is not implemented is refused, and never ignored."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from despina.core.errors import DespinaError
from despina.ops import OperandError


class Unsupported(DespinaError, NotImplementedError):
    """TransformerEngine has this argument or name, and Despina does not implement it."""


# The keywords with which TransformerEngine's layers overlap communication and computation.
OVERLAPS = (
    "ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad ub_name symmetric_ar_type "
    "delay_wgrad_compute"
)

_OVERLAP = "collectives do not overlap with matmuls here"
_CONTEXT = "there is no context parallelism"
_FP8_EDGES = "layers take and return 16- or 32-bit tensors"
_SCORES = "pass `core_attention_bias` to change the scores"
_REASONS = {
    "ub_": _OVERLAP,
    "symmetric_ar_type": "all-reduces are torch.distributed's own",
    "delay_wgrad_compute": "weight gradients are computed in the backward pass",
    "cp_": _CONTEXT,
    "fp8_output": _FP8_EDGES,
    "fp8_grad": _FP8_EDGES,
    "fp8_mha": f"{_FP8_EDGES}; `fp8_dpa` runs attention itself in FP8",
    "score_mod": _SCORES,
    "override_linear_precision": "`backward_override` keeps both backward matmuls in high precision",
    "interval": "scales advance at every step",
    "sm_margin": "kernels use every SM",
}


def refuse(owner: str, **arguments: object) -> None:
    """Each of these must be off, which is None or False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            reason = next((f" ({text})" for start, text in _REASONS.items() if name.startswith(start)), "")
            raise Unsupported(f"Despina's {owner} does not implement `{name}`{reason}; leave it at its default")


def refuse_others(owner: str, given: Mapping[str, object], known: str) -> None:
    """`given` holds the keywords that `owner` does not name. TransformerEngine's are in `known`, and must be off."""
    if unknown := [name for name in given if name not in known.split()]:
        raise TypeError(f"{owner} got an unexpected keyword argument {unknown[0]!r}")
    # It only names the buffer of an overlap, and Megatron passes it with none.
    refuse(owner, **{name: value for name, value in given.items() if name != "ub_name"})


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise OperandError(f"`{name}` is {value!r}, and must be an integer of at least {minimum}")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise OperandError(f"`{name}` is {value!r}, and must be at least 0 and less than 1")


def require(condition: torch.Tensor, message: str) -> None:
    """A GPU asserts it, so that the host does not wait."""
    if not condition.is_cuda and not condition:
        raise OperandError(message)
    torch._assert_async(condition, message)


def share_of(name: str, total: int, ranks: int) -> int:
    """One rank's part of `total`."""
    check_count(name, total, 0)
    if total % ranks:
        raise OperandError(f"`{name}` is {total}, which {ranks} ranks cannot share; make it a multiple of {ranks}")
    return total // ranks
