"""PTX, assembled and run on an NVIDIA GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from despina.compiler.lowered import LoweredKernel
from despina.core.errors import OutOfResources
from despina.runtime.backends.base import Program
from despina.runtime.backends.ptx import PtxBackend
from despina.runtime.errors import ArgumentError, without_compiler_frames
from despina.runtime.gpu import assembler, cuda
from despina.runtime.gpu.launcher import Launch, Launcher
from despina.runtime.hooks import hooks

if TYPE_CHECKING:
    from despina.runtime.arguments.binding import Binding
    from despina.runtime.arguments.parameters import Grid
    from despina.runtime.compiled import CompiledKernel

# A captured dependent launch becomes a programmatic edge, which graphs have from CUDA 12.3 on.
_DRIVER_WITH_PROGRAMMATIC_EDGES = 12030


class GpuBackend(PtxBackend):
    def __init__(self, index: int) -> None:
        self._gpu = cuda.get_device(index)

    def prepare(self, kernel: CompiledKernel) -> None:
        self._gpu.target_for(kernel.variant.target)
        kernel.assemble(self._gpu)

    def load(self, kernel: CompiledKernel) -> Program:
        gpu, lowered, target, options = self._gpu, kernel.lowered, kernel.variant.target, kernel.variant.options
        assert lowered is not None and target is not None
        # Callers read one `function` from a kernel, and a function belongs to one GPU.
        if kernel.device not in (None, gpu.index):
            raise ArgumentError(f"this `{kernel.name}` is loaded on another GPU; compile it again for cuda:{gpu.index}")
        if lowered.shared_bytes > gpu.target.shared_limit:
            raise OutOfResources(lowered.shared_bytes, gpu.target.shared_limit, "shared memory")
        self.prepare(kernel)
        if hooks.kernel_load_start_hook:
            hooks.kernel_load_start_hook(None, None, kernel.name, {}, kernel.hash)
        lowered, loaded = self._load_best(kernel)
        if lowered.threads > loaded.max_threads:
            raise OutOfResources(lowered.threads, loaded.max_threads, "threads", remedy="lower num_warps or maxnreg")
        kernel.note_loaded(gpu.index, loaded)
        if hooks.kernel_load_end_hook:
            hooks.kernel_load_end_hook(kernel.module, kernel.function, kernel.name, {}, kernel.hash)
        # With "pdl" every kernel waits for the one before it itself, so its launch can overlap that one.
        overlaps_by_default = not options.cooperative and cuda.driver_version() >= _DRIVER_WITH_PROGRAMMATIC_EDGES

        def widened(sources: Sequence[Any]) -> Launch | None:
            other = kernel.widened(sources)
            return None if other is None else other.launcher(gpu.index)

        launcher = Launcher(
            gpu,
            loaded.handle,
            lowered._replace(size_check=kernel.size_check),
            kernel.slot_types,
            dependent=target.has("pdl") and (options.compile.launch_pdl or overlaps_by_default),
            cooperative=options.cooperative,
            fallback=without_compiler_frames(lambda overlaps: kernel.fallback(overlaps).launcher(gpu.index)),
            widened=without_compiler_frames(widened),
        )
        return _Loaded(gpu, launcher)

    def _load_best(self, kernel: CompiledKernel) -> tuple[LoweredKernel, assembler.LoadedFunction]:
        """Without a ptxas, only loading a kernel tells whether it spills."""
        loaded: dict[str, assembler.LoadedFunction] = {}

        def load(lowered: LoweredKernel, assembly: assembler.Assembly | None = None) -> assembler.Assembly:
            loaded[lowered.ptx] = assembler.load(self._gpu, lowered, assembly)
            return loaded[lowered.ptx].assembly

        assert kernel.lowered is not None
        if kernel.assembly and kernel.assembly.cubin:
            load(kernel.lowered, kernel.assembly)
        else:
            kernel.choose(load)
        return kernel.lowered, loaded[kernel.lowered.ptx]


class _Loaded(Program):
    direct_launch: Launch

    def __init__(self, gpu: cuda.Device, launcher: Launcher) -> None:
        self._gpu, self.launcher, self.direct_launch = gpu, launcher, launcher.launch

    def launch(self, grid: Grid, binding: Binding, stream: int | None) -> None:
        """An array may name the stream that its producer works on, and the launch is then ordered with that."""
        producers = list(dict.fromkeys(array.stream for _, array in binding.arrays.values() if array.stream))
        if stream is None:
            stream = cuda.current_stream(self._gpu.index) or next(iter(producers), 0)
        others = [producer for producer in producers if producer != stream]
        self._gpu.adopt_thread()
        for other in others:
            cuda.order_streams(other, stream)
        self.direct_launch(*grid, stream, *binding.slots, binding.sources)
        for other in others:
            cuda.order_streams(stream, other)
