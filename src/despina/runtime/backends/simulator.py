"""PTX, run on the CPU by the simulator."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from despina.compiler.hidden_parameters import in_order
from despina.core.tensor_map import TensorMap, without_large_tensor_bit
from despina.runtime.arguments.arrays import CPU
from despina.runtime.arguments.overlap import overlap_finder
from despina.runtime.arguments.parameters import Conditions, Grid, packable, parameter_layout, with_inputs
from despina.runtime.backends.base import Program
from despina.runtime.backends.host import HostLaunch, on_host
from despina.runtime.backends.ptx import PtxBackend
from despina.runtime.gpu import assertions

if TYPE_CHECKING:
    from despina.runtime.arguments.binding import Binding
    from despina.runtime.compiled import CompiledKernel

# So few that even on a small grid, each block of a persistent kernel runs several programs.
_PERSISTENT_BLOCKS = 2


class SimulatorBackend(PtxBackend):
    def load(self, kernel: CompiledKernel) -> Program:
        return _Simulated(kernel)


class _Simulated(Program):
    """Each launch leaves the simulator's report in the kernel's `report`."""

    def __init__(self, kernel: CompiledKernel) -> None:
        from despina import sim

        assert kernel.lowered is not None
        self._kernel, self._lowered = kernel, kernel.lowered
        self._types = [dtype for dtype in kernel.slot_types if dtype is not None]
        self._program = sim.load(self._lowered.ptx)
        self._conditions = Conditions(self._lowered)
        self._find_overlaps = overlap_finder(self._lowered.separations, len(self._types))
        self._format = "<" + parameter_layout(self._types, self._lowered).codes

    def launch(self, grid: Grid, binding: Binding, stream: int | None) -> None:
        if not all(grid):
            return
        kernel = self._kernel
        other = None if self._takes_shortcut(grid, binding) else kernel.widened(binding.sources)
        if other is None:
            with on_host(binding, kernel.slot_types, kernel.accesses) as launch:
                overlaps = self._find_overlaps(launch.parameters, grid, launch.sources)
                kernel.report = None if overlaps else self._run(grid, launch)
            other = kernel.fallback(overlaps) if kernel.report is None else None
        if other is not None:
            other.program(CPU).launch(grid, binding, stream)
            kernel.report = other.report

    def _takes_shortcut(self, grid: Grid, binding: Binding) -> bool:
        parameters = [slot for slot, dtype in zip(binding.slots, self._kernel.slot_types) if dtype is not None]
        shortcut = with_inputs(self._kernel.size_check.shortcut, parameters, grid)
        return bool(shortcut and eval(shortcut, {}))

    def _run(self, grid: Grid, launch: HostLaunch) -> Any:
        """The simulator's report, or None if the guard fails and nothing was run."""
        from despina import sim

        lowered = self._lowered
        maps = self._conditions.encode(self._conditions.select(launch.parameters, grid), _encode)
        if maps is None:
            return None
        record = assertions.Record()
        hidden = in_order(lowered.hidden_parameters, maps, ctypes.addressof(record), grid)
        fields = [*packable(launch.parameters, self._types), *hidden]
        regions = [sim.Region(*region) for region in launch.regions]
        if lowered.assertions:
            regions.append(sim.Region("the record of assertions", ctypes.addressof(record), ctypes.sizeof(record)))
        if lowered.resident:
            grid = min(math.prod(grid), _PERSISTENT_BLOCKS), 1, 1
        buffer = struct.pack(self._format, *fields)
        x, y, z, threads = lowered.blocks_for(*grid)
        try:
            return sim.launch(self._program, (x, y, z), threads, lowered.shared_bytes, buffer, regions)
        except sim.SimulatorError:
            if failure := assertions.describe_failure(lowered.name, lowered.assertions, list(record)):
                raise assertions.assertion_error(failure) from None
            raise


def _encode(tensor_map: TensorMap, base: int, dims: Sequence[int], strides: Sequence[int]) -> bytes:
    from despina import sim

    box, swizzle_bytes, kind = tensor_map.box, tensor_map.swizzle_bytes, tensor_map.kind
    encoded = sim.encode_tensor_map(base, tensor_map.element_bytes, dims, strides, box, swizzle_bytes, kind=kind)
    return without_large_tensor_bit(encoded)
