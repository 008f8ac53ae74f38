"""The front end's IR, run by NumPy. This defines what a kernel means."""

from __future__ import annotations

from typing import TYPE_CHECKING

from despina.compiler.lowered import NARROW_REACH
from despina.runtime.arguments.arrays import CPU, reachable_bytes
from despina.runtime.backends.base import Backend, Program
from despina.runtime.backends.host import on_host

if TYPE_CHECKING:
    from despina.ir import Function
    from despina.runtime.arguments.binding import Binding
    from despina.runtime.arguments.parameters import Grid
    from despina.runtime.compiled import CompiledKernel
    from despina.runtime.variant import Variant


class InterpreterBackend(Backend):
    def lower(self, variant: Variant, function: Function) -> None:
        return None

    def load(self, kernel: CompiledKernel) -> Program:
        return _Interpreted(kernel)


class _Interpreted(Program):
    def __init__(self, kernel: CompiledKernel) -> None:
        from despina import interp

        self._kernel = kernel
        self._interpreter = interp.Interpreter(kernel.ir, kernel.variant.options.compile)

    def launch(self, grid: Grid, binding: Binding, stream: int | None) -> None:
        from despina import interp

        # Few launches come near the limit, and the others need not wait for the analysis.
        may_be_large = any(reachable_bytes(array.source) >= NARROW_REACH for _, array in binding.arrays.values())
        if may_be_large and (widened := self._kernel.widened(binding.sources)):
            widened.program(CPU).launch(grid, binding, stream)
        elif all(grid):
            with on_host(binding, self._kernel.slot_types, self._kernel.accesses) as launch:
                regions = [interp.Region(*region) for region in launch.regions]
                self._interpreter.launch(grid, launch.parameters, regions)
