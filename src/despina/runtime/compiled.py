"""A compiled kernel: what a launch returns, and what can be launched again without a look-up."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from despina.compiler.lowered import LoweredKernel, Note, SizeCheck
from despina.core import settings
from despina.core.errors import OutOfResources, TargetError
from despina.core.overlap import Overlap
from despina.runtime.arguments.arrays import CPU, reachable_bytes
from despina.runtime.arguments.binding import slot_types
from despina.runtime.arguments.conformity import check_conformity
from despina.runtime.arguments.parameters import checked_grid
from despina.runtime.arguments.signature import ASTSource
from despina.runtime.backends import ptx
from despina.runtime.backends.base import Program
from despina.runtime.backends.selection import backend_for
from despina.runtime.direct_run import complete, generate_run
from despina.runtime.errors import AssemblerError, warn
from despina.runtime.gpu import assembler, cuda, register_cap
from despina.runtime.gpu.assembler import Assembly
from despina.runtime.gpu.launcher import Launch
from despina.runtime.hooks import LazyDict, hooks
from despina.runtime.listings import Listings, dump, explanation, format_note
from despina.runtime.metadata import metadata_of
from despina.runtime.variant import Variant

if TYPE_CHECKING:
    from despina.ir import Function
    from despina.runtime.accesses import Accesses

_loading = threading.RLock()


class _Handles:
    """What is made on first use. It belongs to one process, so it is pickled as empty."""

    def __init__(self) -> None:
        self.accesses: Accesses | None = None
        self.steps: list[tuple[str, str]] | None = None
        self.programs: dict[int, Program] = {}
        self.device: int | None = None
        self.run: Callable[..., None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handles, ()


class CompiledKernel:
    """`ir` is the front end's. `lowered` has the PTX, the ledger and the notes; it is None without a target.

    `function`, `n_regs` and `n_spills` (in 32-bit words) are known once the kernel is assembled or loaded. `report` is
    the simulator's, from the latest launch there.
    """

    def __init__(self, variant: Variant, function: Function | None = None, device: int = CPU) -> None:
        current = settings.current()
        self.ir = function or variant.build_ir()
        self.variant, self.hash = variant, variant.key(self.ir)
        self.src = ASTSource.describing(variant.kernel, variant.arguments)
        self.slot_types = tuple(slot_types(variant.arguments))
        self.lowered = backend_for(device, variant.target).lower(variant, self.ir)
        self.name = self.lowered.name if self.lowered else variant.name()
        self.assembly: Assembly | None = None
        self.module: int | None = None
        self.function: int | None = None
        self.n_regs = self.n_spills = 0
        self.n_max_threads = 1024
        self.report: Any = None
        self.notes = self.lowered.notes if self.lowered else ()
        self._handles = _Handles()
        self.fallbacks: dict[tuple[Overlap, ...], CompiledKernel] = {}
        self._widened: dict[tuple[int, ...], CompiledKernel] = {}
        self._size_check = self.lowered.size_check if self.lowered else None
        self._machine = ""
        self.metadata = metadata_of(self.name, self.hash, variant, self.lowered)
        if self.lowered is None:
            return
        self._announce()
        if current.dump_dir:
            # Explaining assembles, which may change the choice that the other two show.
            files = {"txt": self.explain(), "ir": self.asm["passes"], "ptx": self.lowered.ptx}
            dump(current.dump_dir, self.name, self.hash, files)
            self.assemble()

    def _announce(self) -> None:
        options = self.variant.options
        if options.compile.guarded and not options.compile.overlaps:
            for note in self.notes:
                if note.kind == "fitted":
                    warn(f"`{self.name}` was {format_note(note)}")
        if options.num_ctas > 1:
            text = f"num_ctas={options.num_ctas} runs each program on one block, with the same results"
            self.notes += (Note("emulated", text),)
            warn(f"`{self.name}`: {text}")

    def __repr__(self) -> str:
        return f"CompiledKernel({self.name} for {self.variant.target.name if self.variant.target else 'the CPU'})"

    def result(self, ignore_errors: bool = False) -> CompiledKernel:
        """Callers treat what `warmup` gives under `AsyncCompileMode` as a future, and it is already the kernel."""
        return self

    def explain(self) -> str:
        """The compiler's decisions, register spills, and the owners of shared and tensor memory."""
        if self.lowered and not self.assembly:
            # Only ptxas knows of spills. PTX that it refuses still deserves an explanation.
            with contextlib.suppress(AssemblerError):
                self.assemble()
        return explanation(self)

    @property
    def packed_metadata(self) -> tuple[int, int, int]:
        return self.metadata.num_warps, self.metadata.num_ctas, self.metadata.shared

    @packed_metadata.setter
    def packed_metadata(self, packed: Sequence[int]) -> None:
        """Helion changes this to launch in clusters. A launch here does not read it, and would go wrong unnoticed."""
        if tuple(packed) != self.packed_metadata:
            raise TargetError(
                f"`{self.name}` launches with the warps, cluster size and shared memory {self.packed_metadata} that it "
                f"was compiled for, and not with {tuple(packed)}; choose a configuration without clusters"
            )

    @property
    def kernel(self) -> bytes:
        """The cubin."""
        cubin: bytes = self.asm["cubin"]
        return cubin

    @property
    def asm(self) -> Mapping[str, Any]:
        return Listings(self)

    def steps(self) -> list[tuple[str, str]]:
        """The name of each pass, and the IR that it left. Nothing keeps those, so this compiles the kernel again."""
        if self._handles.steps is None:
            self._handles.steps = ptx.trace_variant(self.variant, self.ir)
        return self._handles.steps

    def accesses(self) -> Accesses:
        from despina.runtime.accesses import accesses_of

        if self._handles.accesses is None:
            self._handles.accesses = accesses_of(self.ir)
        return self._handles.accesses

    def fallback(self, overlaps: tuple[Overlap, ...] = ()) -> CompiledKernel:
        """The variant for launches that have these `overlaps` or, with none, for those that fail this one's guard."""
        if overlaps not in self.fallbacks:
            self.fallbacks[overlaps] = self._sibling(self.variant.relaxed(overlaps), self.ir)
        return self.fallbacks[overlaps]

    @property
    def size_check(self) -> SizeCheck:
        if self._size_check is None:
            from despina.compiler.transforms.wide_offsets import size_check

            self._size_check = size_check(self.ir)
        return self._size_check

    def widened(self, sources: Sequence[Any]) -> CompiledKernel | None:
        """The variant with 64-bit offsets, if one of these arrays is large. `sources` has an entry for each slot."""
        arguments = [source for source, dtype in zip(sources, self.slot_types) if dtype is not None]
        limits = self.size_check.limits
        large = tuple(index for index, limit in limits if reachable_bytes(arguments[index]) >= limit)
        if large and large not in self._widened:
            from despina.compiler.transforms.wide_offsets import widen_offsets

            self._widened[large] = self._sibling(self.variant, widen_offsets(self.ir, large))
        return self._widened.get(large)

    def _sibling(self, variant: Variant, function: Function) -> CompiledKernel:
        """It takes only launches that this kernel hands on, whose sizes are already checked."""
        sibling = CompiledKernel(variant, function)
        sibling._size_check = SizeCheck()
        return sibling

    def assemble(self, gpu: cuda.Device | None = None) -> Assembly | None:
        """Run ptxas, for `gpu` or for the kernel's own target. None if there is no compatible ptxas."""
        if self.lowered is None or self.variant.target is None:
            raise TargetError(f"`{self.name}` was compiled for the CPU; choose a target, such as sm_90")
        machine = assembler.machine_of(self.variant.target, gpu.target.sm if gpu else None)
        if machine != self._machine and (gpu or not self._machine):
            self._keep(self.choose(lambda lowered: assembler.assemble(lowered.ptx, machine, settings.current())))
            self._machine = machine
        return self.assembly

    def choose(self, build: Callable[[LoweredKernel], Assembly | None]) -> Assembly | None:
        """Builds the kernel, and perhaps a second form that the first's registers suggest. It becomes the better."""
        assert self.lowered is not None
        first = build(self.lowered)
        if first is None:
            return None
        return (
            self._with_more_registers(first, build) if first.is_troubled else self._with_fewer_registers(first, build)
        )

    def _with_fewer_registers(self, first: Assembly, build: Callable[[LoweredKernel], Assembly | None]) -> Assembly:
        assert self.lowered is not None and self.variant.target is not None
        lowered = register_cap.capped(self.lowered, self.variant.target, first.registers)
        try:
            second = build(lowered) if lowered and not self.variant.options.compile.exact_warps else None
        except AssemblerError:
            # A wgmma needs its whole accumulator in registers, so under a low cap ptxas refuses and does not spill.
            return first
        if second is None or second.troubles > first.troubles:
            return first
        text = f"it is held to {second.registers} registers, since with {first.registers} an SM would fit fewer blocks"
        self.lowered, self.notes = lowered, (*self.notes, Note("chosen", text))
        return second

    def _with_more_registers(self, first: Assembly, build: Callable[[LoweredKernel], Assembly | None]) -> Assembly:
        assert self.lowered is not None
        if (variant := self.variant.after_spilling()) is None:
            return first
        try:
            lowered = ptx.lower_variant(variant, settings.current(), self.ir)
        except OutOfResources:
            return first
        second = build(lowered) if lowered.ptx != self.lowered.ptx else None
        messages, spilled = first.troubles
        if second is None or second.troubles >= (messages, spilled // 2):
            return first
        self.notes = (*lowered.notes, *(note for note in self.notes if note not in self.lowered.notes))
        self.variant, self.lowered, self._handles.steps = variant, lowered, None
        self.metadata = metadata_of(self.name, self.hash, variant, lowered)
        return second

    def _keep(self, assembly: Assembly | None) -> None:
        self.assembly = assembly
        if assembly is None:
            return
        stack = re.search(r"(\d+) bytes stack frame", assembly.log)
        self.n_regs, self.n_spills = assembly.registers, int(stack[1]) // 4 if stack else 0
        self.notes = tuple(note for note in self.notes if note.kind != "spilled")
        stored, loaded = assembly.spilled_bytes
        if stored:
            text = (
                f"{self.n_regs} registers are too few, so each thread stores {stored} bytes to local memory and loads "
                f"{loaded}; smaller tiles or more warps need fewer"
            )
            self.notes += (Note("spilled", text),)
        for message in assembly.performance_messages:
            warn(f"ptxas reports lost performance in `{self.name}`: {message}")
        if directory := settings.current().dump_dir:
            binary = {"cubin": assembly.cubin} if assembly.cubin else {}
            dump(directory, self.name, self.hash, {"log": assembly.log, **binary})

    def program(self, device: int) -> Program:
        """The kernel, loaded on a GPU's index or on `CPU`."""
        programs = self._handles.programs
        if device not in programs:
            with _loading:
                if device not in programs:
                    programs[device] = backend_for(device, self.variant.target).load(self)
        return programs[device]

    def launcher(self, device: int | None = None) -> Launch:
        """The direct launch on a GPU: by default the one that the kernel is loaded on, or else the current one."""
        if device is None:
            device = cuda.current_device() if self.device is None else self.device
        launch = self.program(device).direct_launch
        assert launch is not None
        return launch

    @property
    def device(self) -> int | None:
        """The GPU that the kernel is loaded on."""
        return self._handles.device

    def note_loaded(self, device: int, loaded: assembler.LoadedFunction) -> None:
        if loaded.assembly is not self.assembly:
            self._keep(loaded.assembly)
        self.module, self.function, self._handles.device = int(loaded.module), int(loaded.handle), device
        self.n_regs, self.n_spills, self.n_max_threads = loaded.registers, loaded.local_bytes // 4, loaded.max_threads

    def _init_handles(self) -> None:
        """Load the kernel, or with no GPU assemble it, so that `n_regs` is known."""
        if self.lowered is not None and cuda.device_count():
            self.launcher()
        elif self.lowered is not None:
            self.assemble()

    def launch_metadata(self, grid: Sequence[int], stream: int | None, *values: Any) -> LazyDict | None:
        """What the launch hooks receive, or None while there are none."""
        if not hooks.watch_launches:
            return None
        metadata = LazyDict({"name": self.name, "function": self.function, "stream": stream})
        kernel = self.variant.kernel
        if describe := getattr(kernel, "launch_metadata", None):
            metadata.add(describe, (grid, self.metadata, dict(zip(kernel.arg_names, complete(self, values)))))
        return metadata

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        sizes, run, kernel = checked_grid(grid), self.run, self.variant.kernel

        def launch(*values: Any, stream: int | None = None) -> None:
            check_conformity(self.name, kernel.arg_names, self.variant.arguments, complete(self, values))
            metadata = self.launch_metadata(sizes, stream, *values)
            run(*sizes, stream, None, None, metadata, hooks.launch_enter_hook, hooks.launch_exit_hook, *values)

        return launch

    @property
    def run(self) -> Callable[..., None]:
        """Takes the grid's three sizes, the stream, two ignored values, the launch metadata, the enter and exit hooks,
        and the kernel's arguments. This is Inductor's entry, which proves for itself that they suit the kernel.
        """
        if self._handles.run is None:
            self._handles.run = generate_run(self)
        return self._handles.run
