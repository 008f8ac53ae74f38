"""A compiled kernel: what a launch returns, and what can be launched again without a look-up."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from despina.compiler.lowered import LoweredKernel, Note
from despina.core import settings
from despina.core.errors import OutOfResources, TargetError
from despina.language.arguments import ConstantArgument, ScalarArgument
from despina.runtime.arguments.arrays import CPU
from despina.runtime.arguments.binding import Binding, slot_types
from despina.runtime.arguments.parameters import Grid, checked_grid
from despina.runtime.arguments.placement import place_of
from despina.runtime.arguments.signature import ASTSource, GPUTarget
from despina.runtime.errors import ArgumentError, AssemblerError, warn, without_compiler_frames
from despina.runtime.gpu import assembler, cuda
from despina.runtime.gpu.assembler import Assembly
from despina.runtime.gpu.launcher import Launch, Launcher, generate
from despina.runtime.hooks import LazyDict, hooks
from despina.runtime.variant import Variant, dump, format_note, lower_variant, warn_of_fitting

if TYPE_CHECKING:
    from despina.ir import Function
    from despina.runtime.accesses import Accesses

_TRITON_DEFAULT_STAGES = 3
# A captured dependent launch becomes a programmatic edge, which graphs have from CUDA 12.3 on.
_DRIVER_WITH_PROGRAMMATIC_EDGES = 12030
_loading = threading.RLock()


class KernelMetadata(NamedTuple):
    """`shared` is in bytes. `threads` exceeds 32 * `num_warps` where the compiler added a producer."""

    name: str
    hash: str
    target: GPUTarget
    num_warps: int
    num_stages: int
    num_ctas: int
    threads: int
    shared: int
    maxnreg: int | None
    debug: bool
    enable_fp_fusion: bool
    launch_pdl: bool
    launch_cooperative_grid: bool
    cluster_dims: tuple[int, int, int] = (1, 1, 1)
    warp_size: int = 32
    tmem_size: int = 0
    global_scratch_size: int = 0


class _Handles:
    """What is made on first use. It belongs to one process, so it is pickled as empty."""

    def __init__(self) -> None:
        self.accesses: Accesses | None = None
        self.host: Any = None
        self.device: int | None = None
        self.launch: Launch | None = None
        self.run: Callable[..., None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handles, ()


class CompiledKernel:
    """`lowered` has the PTX, the ledger and the notes; it is None on the interpreter.

    `function`, `n_regs` and `n_spills` (in 32-bit words) are known once the kernel is assembled or loaded. `report` is
    the simulator's, from the latest launch there.
    """

    def __init__(self, variant: Variant, function: Function | None = None) -> None:
        current = settings.current()
        self.ir = function or variant.build_ir()
        self.variant, self.hash = variant, variant.key(self.ir)
        self.src = ASTSource.describing(variant.kernel, variant.arguments)
        self.slot_types = tuple(slot_types(variant.arguments))
        self.lowered: LoweredKernel | None = lower_variant(variant, current, self.ir) if variant.target else None
        self.name = self.lowered.name if self.lowered else variant.name()
        self.assembly: Assembly | None = None
        self.module: int | None = None
        self.function: int | None = None
        self.n_regs = self.n_spills = 0
        self.n_max_threads = 1024
        self.report: Any = None
        self.notes = self.lowered.notes if self.lowered else ()
        self._handles = _Handles()
        self._fallback: CompiledKernel | None = None
        self._machine = ""
        self.metadata = self._metadata()
        self.packed_metadata = (self.metadata.num_warps, self.metadata.num_ctas, self.metadata.shared)
        if self.lowered is None:
            return
        self._announce()
        if current.dump_dir:
            dump(
                current.dump_dir,
                self.name,
                self.hash,
                {"ptx": self.lowered.ptx, "txt": self.explain()},
            )
            self.assemble()

    def _metadata(self) -> KernelMetadata:
        (options, num_ctas, cooperative), target = self.variant.options, self.variant.target
        return KernelMetadata(
            name=self.name,
            hash=self.hash,
            target=GPUTarget("cuda", target.sm, 32) if target else GPUTarget("cpu", 0, 32),
            num_warps=options.num_warps,
            num_stages=options.num_stages or _TRITON_DEFAULT_STAGES,
            num_ctas=num_ctas,
            threads=self.lowered.threads if self.lowered else 32 * options.num_warps,
            shared=self.lowered.shared_bytes if self.lowered else 0,
            maxnreg=options.maxnreg,
            debug=options.debug,
            enable_fp_fusion=options.enable_fp_fusion,
            launch_pdl=options.launch_pdl,
            launch_cooperative_grid=cooperative,
        )

    def _announce(self) -> None:
        options = self.variant.options
        if options.compile.guarded and options.compile.noalias:
            warn_of_fitting(self.name, self.notes)
        if options.num_ctas > 1:
            text = f"num_ctas={options.num_ctas} runs each program on one block, with the same results"
            self.notes += (Note("emulated", text),)
            warn(f"`{self.name}`: {text}")

    def __repr__(self) -> str:
        return (
            f"CompiledKernel({self.name} for {self.variant.target.name if self.variant.target else 'the interpreter'})"
        )

    def result(self, ignore_errors: bool = False) -> CompiledKernel:
        """Callers treat what `warmup` gives under `AsyncCompileMode` as a future, and it is already the kernel."""
        return self

    def explain(self) -> str:
        """The compiler's decisions, register spills, and the owners of shared and tensor memory."""
        if self.lowered and not self.assembly:
            # Only the assembler knows of spills. PTX that it refuses still deserves an explanation.
            with contextlib.suppress(AssemblerError):
                self.assemble()
        lines = [f"{self!r}: {self.metadata.threads} threads, {self.metadata.shared} bytes of shared memory"]
        lines += [f"  {format_note(note)}" for note in self.notes]
        ledger = self.lowered.ledger if self.lowered else ()
        lines += [f"  {entry.memory} {entry.offset:>7} +{entry.size:<7} {entry.owner}" for entry in ledger]
        return "\n".join(lines) + "\n"

    @property
    def asm(self) -> Mapping[str, Any]:
        return _Listings(self)

    def accesses(self) -> Accesses:
        from despina.runtime.accesses import accesses_of

        if self._handles.accesses is None:
            self._handles.accesses = accesses_of(self.ir)
        return self._handles.accesses

    def fallback(self) -> CompiledKernel:
        """The variant for launches that fail this one's guard."""
        if self._fallback is None:
            variant = self.variant.unguarded(bool(self.lowered and self.lowered.disjoint))
            self._fallback = CompiledKernel(variant, self.ir)
        return self._fallback

    def assemble(self, card: cuda.Card | None = None) -> Assembly | None:
        """Run ptxas, for `card` or for the kernel's own target. None if there is no compatible ptxas."""
        if self.lowered is None or self.variant.target is None:
            raise TargetError(f"`{self.name}` was compiled for the interpreter; choose a target, such as sm_90")
        machine = assembler.machine_of(self.variant.target, card.target.sm if card else None)
        if machine != self._machine and (card or not self._machine):
            self._keep(assembler.assemble(self.lowered.ptx, machine, settings.current()))
            self._machine = machine
        return self.assembly

    def _keep(self, assembly: Assembly | None) -> None:
        self.assembly = assembly
        if assembly is None:
            return
        registers = re.search(r"[Uu]sed (\d+) registers", assembly.log)
        stack = re.search(r"(\d+) bytes stack frame", assembly.log)
        self.n_regs, self.n_spills = int(registers[1]) if registers else 0, int(stack[1]) // 4 if stack else 0
        self.notes = tuple(note for note in self.notes if note.kind != "spilled")
        stored, loaded = assembly.spilled_bytes
        if stored:
            text = (
                f"{self.n_regs} registers are too few, so each thread stores {stored} bytes to local memory and loads "
                f"{loaded}; smaller tiles or more warps need fewer"
            )
            self.notes += (Note("spilled", text),)
        for message in assembly.performance_messages:
            warn(f"the assembler reports lost performance in `{self.name}`: {message}")
        if directory := settings.current().dump_dir:
            binary = {"cubin": assembly.cubin} if assembly.cubin else {}
            dump(directory, self.name, self.hash, {"log": assembly.log, **binary})

    def launcher(self, card: cuda.Card | None = None) -> Launch:
        """Load the kernel, on `card` or the current one, and give the function that launches it there."""
        handles = self._handles
        if handles.launch is None:
            card = card or cuda.current_card()
            card.target_for(self.variant.target)
            self.assemble(card)
            with _loading:
                handles.launch = handles.launch or self._load(card)
        return handles.launch

    def _load(self, card: cuda.Card) -> Launch:
        lowered, target, options = self.lowered, self.variant.target, self.variant.options
        assert lowered is not None and target is not None
        if lowered.shared_bytes > card.target.shared_limit:
            raise OutOfResources(lowered.shared_bytes, card.target.shared_limit, "shared memory")
        if hooks.kernel_load_start_hook:
            hooks.kernel_load_start_hook(None, None, self.name, {}, self.hash)
        loaded = assembler.load(card, lowered, self.assembly if self.assembly and self.assembly.cubin else None)
        if loaded.assembly is not self.assembly:
            self._keep(loaded.assembly)
        if lowered.threads > loaded.most_threads:
            raise OutOfResources(lowered.threads, loaded.most_threads, "threads", remedy="lower num_warps or maxnreg")
        self.module, self.function, self._handles.device = int(loaded.module), int(loaded.handle), card.index
        self.n_regs, self.n_spills, self.n_max_threads = loaded.registers, loaded.local_bytes // 4, loaded.most_threads
        if hooks.kernel_load_end_hook:
            hooks.kernel_load_end_hook(self.module, self.function, self.name, {}, self.hash)
        # With "pdl" every kernel waits for the one before it itself, so its launch can overlap that one.
        overlaps_by_default = not options.cooperative and cuda.driver_version() >= _DRIVER_WITH_PROGRAMMATIC_EDGES
        return Launcher(
            card,
            loaded.handle,
            lowered,
            self.slot_types,
            dependent=target.has("pdl") and (options.compile.launch_pdl or overlaps_by_default),
            cooperative=options.cooperative,
            fallback=lambda: (self._fallback or without_compiler_frames(self.fallback)()).launcher(card),
        ).launch

    def _init_handles(self) -> None:
        """Load the kernel, or with no GPU assemble it, so that `n_regs` is known."""
        if self.lowered is not None and cuda.device_count():
            self.launcher()
        elif self.lowered is not None:
            self.assemble()

    def execute(self, grid: Grid, binding: Binding, device: int, stream: int | None = None) -> None:
        """Run on a GPU's index or on `CPU`."""
        if device == CPU or self.lowered is None:
            if all(grid):
                self._execute_on_host(grid, binding)
            return
        card = cuda.card(device)
        launch = self.launcher(card)
        if self._handles.device != device:
            raise ArgumentError(f"this `{self.name}` is loaded on another GPU; compile it again for cuda:{device}")
        producers = list(dict.fromkeys(array.stream for _, array in binding.arrays.values() if array.stream))
        if stream is None:
            stream = cuda.current_stream(device) or next(iter(producers), 0)
        others = [producer for producer in producers if producer != stream]
        card.adopt_thread()
        for other in others:
            cuda.order_streams(other, stream)
        launch(*grid, stream, *binding.slots, binding.sources)
        for other in others:
            cuda.order_streams(stream, other)

    def _execute_on_host(self, grid: Grid, binding: Binding) -> None:
        from despina import interp
        from despina.runtime.host import Simulation, on_host

        handles = self._handles
        with on_host(binding, self.slot_types, self.accesses) as launch:
            if self.lowered is None:
                handles.host = handles.host or interp.Interpreter(self.ir, self.variant.options.compile)
                handles.host.launch(grid, launch.parameters, [interp.Region(*region) for region in launch.regions])
                return
            handles.host = handles.host or Simulation(self.lowered, list(filter(None, self.slot_types)))
            self.report = handles.host.launch(grid, launch)
        if self.report is None:
            self.fallback()._execute_on_host(grid, binding)
            self.report = self.fallback().report

    def launch_metadata(self, grid: Sequence[int], stream: int | None, *values: Any) -> LazyDict | None:
        """What the launch hooks receive, or None while there are none."""
        if not hooks.watch_launches:
            return None
        metadata = LazyDict({"name": self.name, "function": self.function, "stream": stream})
        kernel = self.variant.kernel
        if describe := getattr(kernel, "launch_metadata", None):
            metadata.add(describe, (grid, self.metadata, dict(zip(kernel.arg_names, self._complete(values)))))
        return metadata

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        sizes, run = checked_grid(grid), self.run

        def launch(*values: Any, stream: int | None = None) -> None:
            metadata = self.launch_metadata(sizes, stream, *values)
            run(*sizes, stream, None, None, metadata, hooks.launch_enter_hook, hooks.launch_exit_hook, *values)

        return launch

    @property
    def run(self) -> Callable[..., None]:
        """Takes the grid's three sizes, the stream, two ignored values, the launch metadata, the enter and exit hooks,
        and the kernel's arguments. Nothing checks that they are what the kernel was specialised on.
        """
        if self._handles.run is None:
            self._handles.run = self._generate_run()
        return self._handles.run

    def _generate_run(self) -> Callable[..., None]:
        arguments = self.variant.arguments
        lines = ["def run(x, y, z, stream, function, packed, metadata, enter, leave, *values):"]

        def load_and_launch(*slots: Any) -> None:
            scope["launch"] = self.launcher()
            scope["launch"](*slots)

        scope: dict[str, Any] = {"run_checked": self._run_checked, "launch": load_and_launch}
        flat = all(isinstance(argument, (ScalarArgument, ConstantArgument)) for argument in arguments)
        pointers = [f"a{at}" for at, dtype in enumerate(self.slot_types) if dtype and dtype.kind == "pointer"]
        if flat and pointers and self.lowered is not None:
            names = [f"a{at}" for at in range(len(arguments))]
            slots = ", ".join(f"{name}.data_ptr()" if name in pointers else name for name in names)
            lines += [
                "  try:",
                f"    [{', '.join(names)}] = values",
                f"    direct = metadata is None and stream is not None and {'.is_cuda and '.join(pointers)}.is_cuda",
                "  except (ValueError, AttributeError): direct = False",
                f"  if direct: return launch(x, y, z, stream, {slots}, values)",
            ]
        lines.append("  run_checked((x, y, z), stream, metadata, enter, leave, values)")
        return generate("run", lines, scope)  # type: ignore[no-any-return]

    @without_compiler_frames
    def _run_checked(
        self, grid: Any, stream: int | None, metadata: LazyDict | None, enter: Any, leave: Any, values: Sequence[Any]
    ) -> None:
        binding = Binding(self.variant.kernel.arg_names, self.variant.arguments, self._complete(values))
        device = place_of(binding, settings.current()._replace(target=None)).device
        if metadata is not None and enter:
            enter(metadata)
        self.execute(checked_grid(grid), binding, device, stream)
        if metadata is not None and leave:
            leave(metadata)

    def _complete(self, values: Sequence[Any]) -> Sequence[Any]:
        """A value for every parameter. Callers may leave out all the `tl.constexpr` ones."""
        params, arguments = self.variant.kernel.params, self.variant.arguments
        if len(values) == len(params):
            return values
        if len(values) != sum(not param.is_constexpr for param in params):
            raise ArgumentError(f"`{self.name}` takes {len(params)} arguments, and was given {len(values)}")
        given = iter(values)
        constants = (getattr(argument, "value", None) for argument in arguments)
        return [constant if param.is_constexpr else next(given) for param, constant in zip(params, constants)]


class _Listings(Mapping[str, Any]):
    """The forms of a kernel, each made when it is asked for. Triton's names for its IRs all give the tile IR."""

    _IR_NAMES = ("ir", "source", "ttir", "ttgir", "llir")

    def __init__(self, kernel: CompiledKernel) -> None:
        self._kernel = kernel

    def __iter__(self) -> Iterator[str]:
        yield from self._IR_NAMES
        if self._kernel.lowered:
            yield "ptx"
            if (assembly := self._kernel.assemble()) and assembly.cubin:
                yield "cubin"

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return any(name == listed for listed in self)

    def __getitem__(self, name: str) -> Any:
        from despina.ir import format_function

        kernel = self._kernel
        if name in self._IR_NAMES:
            return format_function(kernel.ir)
        if name == "ptx" and kernel.lowered:
            return kernel.lowered.ptx
        if name in ("cubin", "sass") and kernel.lowered:
            assembly = kernel.assemble()
            if not assembly or not assembly.cubin:
                raise AssemblerError("only ptxas makes a cubin, and no compatible one was found; put one on the PATH")
            return assembly.cubin if name == "cubin" else assembler.disassemble(assembly.cubin)
        raise KeyError(f"{kernel!r} has no {name!r}; it has {', '.join(self)}")
