"""Recipes: which format each operand of a matmul takes, and where its scale comes from."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any, NamedTuple

import torch

from despina.nn.arguments import check_count, refuse
from despina.ops import OperandError
from despina.ops.checks import check_choice

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
    "StaticScaling",
]


class _Largest(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """HYBRID is E4M3 for inputs and weights, and E5M2 for gradients."""

    E2M1 = _Largest(6, 6)
    E4M3 = _Largest(448, 448)
    E5M2 = _Largest(57344, 57344)
    HYBRID = _Largest(448, 57344)


@dataclass(frozen=True)
class MMParams:
    """With a split accumulator, partial sums leave Hopper's tensor cores, which keep only about 14 bits."""

    use_split_accumulator: bool = True


class Recipe:
    """The base of all recipes."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None
    fp8_gemm_fprop = MMParams(use_split_accumulator=False)
    fp8_gemm_dgrad = MMParams()
    fp8_gemm_wgrad = MMParams()

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """`autocast` calls this too, since fields may be assigned."""
        check_choice("fp8_format", self.fp8_format, (Format.E4M3, Format.HYBRID, Format.E5M2))
        check_choice("backward_override", self.backward_override, (None, "high_precision", "dequantized"))
        name = type(self).__name__
        refuse(name, fp8_mha=self.fp8_mha, fp8_dpa=self.fp8_dpa and not self.float8_per_tensor_scaling())
        margin = getattr(self, "margin", 0)
        if not isinstance(margin, (int, float)) or not (math.isfinite(margin) and 0 <= margin <= 32):
            raise OperandError(f"`margin` is {margin!r}, and must be 0 to 32: the powers of two kept above the amax")

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return isinstance(self, (DelayedScaling, Float8CurrentScaling, StaticScaling))

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)

    def custom(self) -> bool:
        return False


@dataclass
class DelayedScaling(Recipe):
    """One scale for a tensor, from the amaxes of earlier steps. A tensor that outgrows it is cast again.

    `amax_compute_algo` may be a function of the history, [steps, tensors] with the newest in row 0.
    `scaling_factor_compute_algo(amax, scale, fp8_max, recipe)` returns the factor that a tensor is multiplied by.
    """

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[torch.Tensor], torch.Tensor] = "max"
    scaling_factor_compute_algo: Callable[..., torch.Tensor] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    # TransformerEngine once had the first two. Frameworks still pass them, and Megatron adds its layers' keywords.
    _: KW_ONLY
    interval: InitVar[int] = 1
    override_linear_precision: InitVar[tuple[bool, bool, bool]] = (False, False, False)
    params_dtype: InitVar[Any] = None
    device: InitVar[Any] = None

    def __post_init__(self, interval: int, overrides: tuple[bool, ...], *of_layers: Any) -> None:  # type: ignore[override]
        refuse("DelayedScaling", interval=interval != 1, override_linear_precision=any(overrides))
        self.check()

    def check(self) -> None:
        super().check()
        check_count("amax_history_len", self.amax_history_len)
        if not callable(self.amax_compute_algo):
            check_choice("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        if self.scaling_factor_compute_algo is not None and not callable(self.scaling_factor_compute_algo):
            raise OperandError("`scaling_factor_compute_algo` must be a function or None")


@dataclass
class Float8CurrentScaling(Recipe):
    """One scale for a tensor, from its own amax."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = Recipe.fp8_gemm_fprop
    fp8_gemm_dgrad: MMParams = Recipe.fp8_gemm_dgrad
    fp8_gemm_wgrad: MMParams = Recipe.fp8_gemm_wgrad
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclass
class StaticScaling(Recipe):
    """An input's scale is the one found under `autocast(calibrating=True)`, and larger values saturate.

    A token's result then does not depend on its batch. Weights and gradients are scaled by their own amax.
    """

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclass
class Float8BlockScaling(Recipe):
    """A scale for each run of 128 (dimension 1) or each tile of 128 x 128 (dimension 2)."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = field(default_factory=MMParams)
    fp8_gemm_dgrad: MMParams = Recipe.fp8_gemm_dgrad
    fp8_gemm_wgrad: MMParams = Recipe.fp8_gemm_wgrad
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def check(self) -> None:
        super().check()
        for name in ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim"):
            check_choice(name, getattr(self, name), (1, 2))


@dataclass
class MXFP8BlockScaling(Recipe):
    """A power-of-two scale for each run of 32, or with `enable_2d_quantization` for each 32 x 32 of a weight."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def check(self) -> None:
        super().check()
        refuse("MXFP8BlockScaling", margin=self.margin or None)


@dataclass
class NVFP4BlockScaling(Recipe):
    """E2M1 with an E4M3 scale for each run of 16, and an FP32 one for the tensor.

    Weights are scaled in tiles of 16 x 16, so that both passes see the same values. Gradients are rounded
    stochastically. Both operands of the weight gradient go through a Hadamard transform, which spreads outliers.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def check(self) -> None:
        super().check()
        check_choice("fp4_format", self.fp4_format, (Format.E2M1,))
        check_choice("fp8_format", self.fp8_format, (Format.E4M3,))
        refuse(
            "NVFP4BlockScaling",
            row_scaled_activation=self.row_scaled_activation,
            nvfp4_4over6=self.nvfp4_4over6 != "none",
        )
