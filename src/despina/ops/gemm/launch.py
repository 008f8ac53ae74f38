"""Runs a product as kernels, on a GPU or in the simulator."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import Any

import torch

import despina.language as tl
from despina.compiler.lowered import LoweredKernel
from despina.ops.device import KERNEL_DTYPES, DeviceInfo, launching_on
from despina.ops.gemm import describing
from despina.ops.gemm.kernels import tiles
from despina.ops.gemm.kernels.arguments import Ending, Finish, Operand, Tiling, Work
from despina.ops.gemm.kernels.ending import sum_and_finish
from despina.ops.gemm.kernels.product import multiply
from despina.ops.gemm.planner import make_plan
from despina.ops.gemm.plans import Choice, Plan, Problem
from despina.ops.gemm.request import Matrix, Request
from despina.ops.quantization.formats import FOUR_BIT
from despina.ops.quantization.tensor import QuantizedTensor
from despina.runtime.ahead import lower_launch
from despina.runtime.helpers import next_power_of_2

_MOST_PLANS = 4096
_plans: dict[Hashable, Plan] = {}
_NOTHING_MORE = Finish(tl.float32)
_FINISHING_COLUMNS = 128
_FINISHING_ROWS = 8


def unwritten_rows(request: Request) -> torch.Tensor:
    """The result, as it is in the rows that no row of the product reaches."""
    if request.residual is not None:
        return request.residual.to(request.out_dtype, memory_format=torch.contiguous_format, copy=True)
    return torch.zeros(request.out_shape, dtype=request.out_dtype, device=request.a.device)


def _has_gaps(request: Request) -> bool:
    return request.ragged_m is not None or request.scatter is not None


def _has_work(request: Request) -> bool:
    return bool(math.prod(request.out_shape) and request.rows and (request.ragged_m is None or request.b.shape[0]))


def compute(request: Request, gpu: DeviceInfo) -> torch.Tensor:
    if _has_gaps(request):
        out = unwritten_rows(request)
    else:
        out = torch.empty(request.out_shape, dtype=request.out_dtype, device=request.a.device)
    _write(request, gpu, out)
    return out


def compute_quantized(request: Request, gpu: DeviceInfo, scale: torch.Tensor | None) -> QuantizedTensor:
    assert request.out_scheme is not None
    out = QuantizedTensor.empty(request.out_shape, request.out_scheme, request.out_dtype, request.a.device)
    if scale is not None and out.scale is not None:
        out.scale.copy_(scale.reshape(()))
    for part in (out.data, out.block_scales) if _has_gaps(request) else ():
        if part is not None:
            part.zero_()
    _write(request, gpu, out)
    return out


def _write(request: Request, gpu: DeviceInfo, out: Matrix) -> None:
    if _has_work(request):
        launch = Launch(request, gpu, out)
        with launching_on(out.device):
            launch.run(_tabulated(request, launch.plan.block_m))


def table_for(groups: int, rows: int, block_m: int, device: torch.device) -> torch.Tensor:
    """Room for the tiles of a ragged M."""
    return torch.empty(tiles.ENTRY_WORDS * (1 + groups + rows // block_m), dtype=torch.int32, device=device)


def _tabulated(request: Request, block_m: int) -> torch.Tensor | None:
    if request.ragged_m is None:
        return None
    groups = request.b.shape[0]
    table = table_for(groups, request.rows, block_m, request.a.device)
    tiles.tabulate[(groups,)](
        request.ragged_m.contiguous(), table, groups, request.rows, block_m, next_power_of_2(groups)
    )
    return table


def _bits(matrix: Matrix) -> float:
    if not isinstance(matrix, QuantizedTensor):
        return float(8 * matrix.element_size())
    scales = 0 if matrix.block_scales is None else 16 if matrix.format == "int4" else 8
    return (4 if matrix.format in FOUR_BIT else 8) + scales / (matrix.block[0] * matrix.block[1])


def _outline(operands: tuple[Operand, Operand], ending: Ending) -> Hashable:
    """What decides, beside the problem, how the compiler moves the tiles and so how much memory it needs."""
    arrays = [(*operand.data[1:], operand.data.at.data_ptr() & 15) for operand in operands]
    return *arrays, ending.bias is None, ending.residual is None, ending.scatter is None, len(ending.extra)


class Launch:
    """A product that is planned, and ready to write `out`."""

    def __init__(self, request: Request, gpu: DeviceInfo, out: Matrix) -> None:
        self.request, self.device = request, out.device
        self.a, self.b, self.work, batch = describing.describe(request)
        self.ending = describing.ending_of(request, out, batch)
        halves = describing.takes_halves(request)
        pairs_halves = halves and describing.can_pair_halves(self.b.storage, self.work.n)
        self.needs_second_pass = halves and not pairs_halves
        ragged = "m" if request.ragged_m is not None else "k" if request.ragged_k is not None else ""
        self.problem = Problem(
            gpu,
            *self.work[:4],
            ragged,
            request.b.shape[0] if ragged == "m" else self.work.matrices,
            self.a.storage,
            self.b.storage,
            _bits(request.a),
            _bits(request.b),
            _bits(out) * out.shape[-1] / max(1, self.work.n),
            describing.arithmetic_of(request, self.a, self.b, gpu.target),
            pairs_halves,
            request.gather is not None,
            describing.least_part_n(request),
        )
        outline = _outline((self.a.operand, self.b.operand), self.ending)
        key = self.problem, request.constraints, _finish_of(request), request.epilogue, outline
        if (plan := _plans.get(key)) is None:
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            plan = _plans[key] = make_plan(self.problem, request.constraints, self._allocate)
        self.plan = plan

    def _partials(self, choice: Choice, device: torch.device | str) -> torch.Tensor | None:
        if choice.split_k == 1 and not self.needs_second_pass:
            return None
        shape = choice.split_k * self.work.matrices, self.work.m, -(-self.work.n // 16) * 16
        return torch.empty(shape, dtype=torch.float32, device=device)

    def _arguments(self, choice: Choice, work: Work, partials: torch.Tensor | None) -> tuple[Any, ...]:
        ending, finish, epilogue = self.ending, _finish_of(self.request), self.request.epilogue
        if partials is not None:
            ending = Ending(describing.stacked(partials, ()), work.m)
            finish, epilogue = _NOTHING_MORE, None
        constants = _constants(self.problem, choice)
        return self.a.operand, self.b.operand, work, ending, *constants, finish, epilogue

    def _allocate(self, choice: Choice, stages: int, strict: bool = False) -> LoweredKernel:
        work = self.work
        if self.problem.ragged == "m":
            work = work._replace(row_tiles=torch.empty(0, dtype=torch.int32, device="meta"))
        arguments = self._arguments(choice, work, self._partials(choice, "meta"))
        return lower_launch(
            multiply, arguments, self.problem.gpu.target, strict, num_warps=choice.warps, num_stages=stages
        )

    def run(self, row_tiles: torch.Tensor | None) -> None:
        """Where M is ragged, `row_tiles` lists tiles of the plan's `block_m`."""
        plan, choice = self.plan, self.plan.choice
        work = self.work if row_tiles is None else self.work._replace(row_tiles=row_tiles)
        partials = self._partials(choice, self.device)
        multiply[(plan.programs,)](
            *self._arguments(choice, work, partials), num_warps=plan.warps, num_stages=plan.stages
        )
        if partials is not None:
            _sum_and_finish(partials, work, self.ending, self.request, plan.block_m, plan.split_k)


@functools.lru_cache(maxsize=_MOST_PLANS)
def _constants(problem: Problem, choice: Choice) -> tuple[Any, ...]:
    """The same objects each time, which a launch then knows without looking into them."""
    return problem.a, problem.b, choice.tiling(problem.halves), problem.arithmetic


_finish = functools.cache(Finish)
_tiling = functools.cache(Tiling)


def _finish_of(request: Request) -> Finish:
    return _finish(KERNEL_DTYPES[request.out_dtype], request.activation, request.out_scheme)


def _sum_and_finish(
    partials: torch.Tensor, work: Work, ending: Ending, request: Request, block_m: int, split_k: int
) -> None:
    halves = describing.takes_halves(request)
    rows = min(_FINISHING_ROWS, next_power_of_2(work.m))
    block_m = rows if work.row_tiles is None else block_m
    columns = max(_FINISHING_COLUMNS, describing.least_part_n(request))
    tiling = _tiling(rows, columns, 1, 1 + halves, False, split_k, halves)
    programs = work.matrices * -(-work.m // rows) * -(-work.n // (columns * tiling.parts))
    arguments = describing.stacked(partials, ()), work, ending, block_m, tiling
    sum_and_finish[(programs,)](*arguments, _finish_of(request), request.epilogue)


def finish_alone(product: torch.Tensor, request: Request) -> torch.Tensor:
    """Ends a product that PyTorch computed on the CPU. The interpreter runs the user's epilogue."""
    out = unwritten_rows(request)
    if _has_work(request):
        *_, work, batch = describing.describe(request)
        work = work._replace(row_tiles=_tabulated(request, _FINISHING_ROWS))
        partials = product.reshape(work.matrices, work.m, work.n)
        _sum_and_finish(partials, work, describing.ending_of(request, out, batch), request, _FINISHING_ROWS, 1)
    return out
