"""GPTQ: rounds a matrix one input at a time, and moves the weights that remain so as to cancel the error so far.

With E = W - Q and the Hessian H = x.T @ x of the inputs, the squared error of the outputs is trace(E @ H @ E.T).
Factor H as L @ D @ L.T, where L is lower triangular with ones on its diagonal. The error is then a sum over inputs k,

    D[k] * |E[:, k] + carried[k]|**2,    where carried[k] = sum(E[:, j] * L[j, k] for j > k),

so going from the last input to the first, each term is least when Q[:, k] is W[:, k] + carried[k], rounded. This form
of the method needs no inverse of H. The inputs are first sorted so that the largest are rounded first, while the most
weights remain to make up for them. They move by whole blocks and within blocks, so that a block's scale can be chosen
when its turn comes, for its weights as they are by then. The result is in the original order.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from despina.models.calibration.grids import GRIDS, Grid
from despina.models.weights import Scheme
from despina.ops import QuantizedTensor

# The Hessian's diagonal is raised by these shares of its mean and of itself, which keeps the weights from being fitted
# to chance correlations of the text. The second of each pair is for each input, over the number of tokens.
_DAMPING_BY_MEAN = 0.01, 0.05
_DAMPING_BY_SELF = 0.1, 0.25
# Fewer inputs than this pass their errors on one by one, and more as a matmul.
_ONE_BY_ONE = 16
_ATTEMPTS = 4


def rounded(weights: torch.Tensor, hessians: torch.Tensor, tokens: Sequence[int], scheme: Scheme) -> QuantizedTensor:
    """`weights` are [matrices, out, in], in whole blocks. Each has a Hessian, which sums over some number of tokens."""
    grid = GRIDS[scheme.format](scheme, weights)
    order = _order(hessians.diagonal(0, 1, 2), grid.width)
    sorted_hessians = _rows(hessians, order).gather(2, order[:, None].expand_as(hessians))
    solver = _Solver(grid, _rows(weights.mT, order).float(), _cholesky(sorted_hessians, tokens))
    solver.round(0, weights.shape[-1])
    blocks = order[:, :: grid.width] // grid.width
    return grid.packed(_rows(solver.codes, order.argsort()), _rows(solver.scales, blocks.argsort()))


def _rows(matrices: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Each matrix's rows in its own order."""
    starts = torch.arange(len(order), device=order.device)[:, None] * order.shape[1]
    return matrices.contiguous().flatten(0, 1).index_select(0, (order + starts).flatten()).view(matrices.shape)


def _order(energies: torch.Tensor, width: int) -> torch.Tensor:
    """The inputs from the least to the largest within each block, and the blocks by their largest."""
    within = energies.unflatten(1, (-1, width)).sort(stable=True)
    inputs = within.indices + torch.arange(0, energies.shape[1], width, device=energies.device)[:, None]
    return _rows(inputs, within.values[..., -1].argsort(stable=True)).flatten(1)


def _cholesky(hessians: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
    """Damps the Hessians in place. One of zeros, as for an expert that no token chose, becomes a multiple of I."""
    diagonal = hessians.diagonal(0, 1, 2)
    hessians /= diagonal.mean(1).clamp(min=torch.finfo(torch.float32).tiny)[:, None, None]
    scarcity = diagonal.shape[1] / diagonal.new_tensor(tokens).clamp(min=1)[:, None]
    by_mean, by_self = (least + more * scarcity for least, more in (_DAMPING_BY_MEAN, _DAMPING_BY_SELF))
    for _ in range(_ATTEMPTS):
        diagonal += by_mean + by_self * diagonal
        factor, failures = torch.linalg.cholesky_ex(hessians)
        if not failures.any():
            return factor
        # Rounding has made a Hessian indefinite.
        by_mean, by_self = 4 * by_mean, 4 * by_self
    raise FloatingPointError("a layer's inputs are too large to square")


class _Solver:
    """All arrays are [matrices, in, out]. `errors` holds what is carried to an input, and then its own error."""

    def __init__(self, grid: Grid, weights: torch.Tensor, factor: torch.Tensor) -> None:
        self.grid, self.weights = grid, weights
        roots = factor.diagonal(0, 1, 2).clone()
        self.importance, self.carrying = roots.square(), factor.div_(roots[:, None]).mT
        self.errors = torch.zeros_like(weights)
        self.codes = torch.empty_like(weights, dtype=torch.uint8)
        self.scales = weights.new_empty(len(weights), weights.shape[1] // grid.width, weights.shape[2])

    def round(self, start: int, end: int) -> None:
        """Rounds these inputs, to which the errors of all later ones have been carried."""
        if end - start == self.grid.width:
            self._choose_scales(start, end)
        if end - start == _ONE_BY_ONE:
            self._round_each(start, end)
            return
        unit = self.grid.width if end - start > self.grid.width else _ONE_BY_ONE
        middle = start + (end - start) // unit // 2 * unit
        self.round(middle, end)
        self.errors[:, start:middle].baddbmm_(self.carrying[:, start:middle, middle:end], self.errors[:, middle:end])
        self.round(start, middle)

    def _choose_scales(self, start: int, end: int) -> None:
        """For each row, the candidate with the least error, in which each input counts by its D."""
        block = slice(start, end)
        identity = torch.eye(end - start, device=self.weights.device)
        inverse = torch.linalg.solve_triangular(self.carrying[:, block, block], identity, upper=True)
        # The weights that would cancel all that is carried, if they needed no rounding.
        ideal = torch.baddbmm(self.weights[:, block], inverse, self.errors[:, block])
        importance = self.importance[:, None, block].contiguous()
        first, *others = self.grid.candidates(ideal.abs().amax(1, keepdim=True))

        def cost(scale: torch.Tensor) -> torch.Tensor:
            quotients = ideal / scale
            # Relative to the first candidate, so that the square of a tiny scale cannot underflow.
            return (importance @ self.grid.nearest(quotients).sub_(quotients).square_()) * (scale / first).square()

        best, least = first, cost(first)
        for scale in others:
            own = cost(scale)
            best, least = scale.where(own < least, best), own.minimum(least)
        self.scales[:, start // self.grid.width] = best[:, 0]

    def _round_each(self, start: int, end: int) -> None:
        block = slice(start, end)
        scale = self.scales[:, start // self.grid.width].contiguous()
        errors = self.weights[:, block].transpose(0, 1).clone(memory_format=torch.contiguous_format)
        values = errors + self.errors[:, block].transpose(0, 1)
        # As [from, to, matrices, 1].
        carrying = self.carrying[:, block, block].permute(2, 1, 0)[..., None].contiguous()
        for k in reversed(range(end - start)):
            values[k] = self.grid.nearest(values[k] / scale)
            errors[k].addcmul_(values[k], scale, value=-1)
            values[:k].addcmul_(carrying[k, :k], errors[k])
        self.errors[:, block] = errors.transpose(0, 1)
        self.codes[:, block] = self.grid.codes(values).transpose(0, 1)
