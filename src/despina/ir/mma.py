"""The four ways to run a dot, each with its limits, its accumulator's layout and the places of its operands."""

from __future__ import annotations

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.core.targets import TENSOR_COLUMNS, Target
from despina.layout import fragments
from despina.layout.bits import Shape
from despina.layout.fragments import MMA_K_BYTES, WARPGROUP_WARPS, WGMMA_ROWS, Split
from despina.layout.registers import Layout
from despina.layout.tensor_memory import TENSOR_LANES, accumulator_columns, tensor_accumulator


class MmaKind:
    """The emitter has a module of the same `name` for each."""

    name: str
    # Whether the instruction runs on while the threads do other work, and owns its accumulator until a wait.
    asynchronous = False
    # The operands, of "a" and "b", that it can take from registers. Any other lies in shared memory.
    register_operands = ""
    accumulates_in_tensor_memory = False
    # The capability with which it applies block scales itself, if it ever does.
    scaling_capability = ""

    def takes(self, shape: Shape, dtype: DType, warps: int) -> bool:
        """Whether it can give a result of this shape and dtype."""
        return True

    def takes_scaled(self, shape: Shape, warps: int) -> bool:
        return False

    def accumulator(self, shape: Shape, warps: int, split: Split | None = None) -> Layout:
        """Where it has the choice, its warps share out the axis that `split` names."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


class _Fma(MmaKind):
    """Plain multiply-adds, for exact FP32 and FP64, and for a K shorter than one matrix instruction's."""

    name = "fma"

    def accumulator(self, shape: Shape, warps: int, split: Split | None = None) -> Layout:
        return fragments.fma_accumulator(shape, warps)


class _MmaSync(MmaKind):
    """One warp multiplies 16 rows by 8 columns, all from registers (PTX ISA 9.7.14.5)."""

    name = "mma_sync"
    register_operands = "ab"
    scaling_capability = "block_scale"

    def takes_scaled(self, shape: Shape, warps: int) -> bool:
        rows, columns = shape
        return rows >= 16 and columns >= 8

    def accumulator(self, shape: Shape, warps: int, split: Split | None = None) -> Layout:
        return fragments.mma_accumulator(shape, warps, split)


class _Wgmma(MmaKind):
    """Hopper: four warps multiply 64 rows by up to 256 columns (PTX ISA 9.7.15.5)."""

    name = "wgmma"
    asynchronous = True
    register_operands = "a"

    def takes(self, shape: Shape, dtype: DType, warps: int) -> bool:
        return len(shape) == 2 and warps % WARPGROUP_WARPS == 0 and shape[0] >= WGMMA_ROWS and shape[1] >= 8

    def accumulator(self, shape: Shape, warps: int, split: Split | None = None) -> Layout:
        return fragments.wgmma_accumulator(shape, warps)


class _Tcgen05(MmaKind):
    """Blackwell: one thread starts 128 rows by up to 256 columns, which sum in tensor memory (PTX ISA 9.7.16.10)."""

    name = "tcgen05"
    asynchronous = True
    accumulates_in_tensor_memory = True
    scaling_capability = "tcgen05"

    def takes(self, shape: Shape, dtype: DType, warps: int) -> bool:
        if len(shape) != 2 or warps % WARPGROUP_WARPS or dtype is not dtypes.float32:
            return False
        return shape[0] >= TENSOR_LANES and shape[1] >= 16 and accumulator_columns(shape) <= TENSOR_COLUMNS

    def takes_scaled(self, shape: Shape, warps: int) -> bool:
        # The scales need columns of tensor memory too, so the accumulator gets at most half.
        fits = accumulator_columns(shape) <= TENSOR_COLUMNS // 2
        return self.takes(shape, dtypes.float32, warps) and shape[1] >= 32 and fits

    def accumulator(self, shape: Shape, warps: int, split: Split | None = None) -> Layout:
        return tensor_accumulator(shape, warps)


FMA, MMA_SYNC, WGMMA, TCGEN05 = _Fma(), _MmaSync(), _Wgmma(), _Tcgen05()


def fastest_mma(target: Target) -> MmaKind:
    if target.has("tcgen05"):
        return TCGEN05
    return WGMMA if target.has("wgmma") else MMA_SYNC


def suits_tensor_cores(dtype: DType, k_size: int, precision: str | None) -> bool:
    """Whether any matrix instruction can multiply such operands."""
    exact = dtype is dtypes.float64 or (dtype is dtypes.float32 and precision != "tf32")
    return not exact and k_size * dtype.bytes >= MMA_K_BYTES
