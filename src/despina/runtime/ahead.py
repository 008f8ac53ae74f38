"""Compiling ahead of a launch, and assembling several kernels at once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from despina.compiler.lowered import LoweredKernel
from despina.core import settings
from despina.core.errors import OutOfResources, TargetError
from despina.core.targets import TARGETS, Target, target_named, target_of_card
from despina.runtime.arguments.arrays import CPU
from despina.runtime.arguments.binding import argument_key, specialize
from despina.runtime.arguments.placement import default_device, place_on
from despina.runtime.arguments.signature import ASTSource, GPUTarget
from despina.runtime.backends.ptx import lower_variant
from despina.runtime.backends.selection import backend_for
from despina.runtime.compiled import CompiledKernel
from despina.runtime.errors import ArgumentError, without_compiler_frames
from despina.runtime.jit import JITFunction, Prepared, warmup_listener
from despina.runtime.options import known_options, parse_options
from despina.runtime.variant import Variant

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

_REMEMBERED_VARIANTS = 1024
# For a variant that does not fit, the fields of its error. The error itself would keep the caller's frames alive.
_lowered: dict[Hashable, LoweredKernel | tuple[Any, ...]] = {}


def resolve_target(target: GPUTarget | Target | str | None) -> Target | None:
    """None stands for the CPU. Given None, this answers for the place where a kernel would run now."""
    current = settings.current()
    if target is None:
        return place_on(default_device(current), current).target
    if isinstance(target, GPUTarget):
        if target.backend == "cpu":
            return place_on(CPU, current).target
        if target.backend != "cuda":
            raise TargetError(f"Despina compiles for NVIDIA GPUs only, not for {target}; use Triton for that target")
        # A card that is newer than every known one is assumed to have the least shared memory of any.
        sm, least_shared = int(target.arch), min(known.shared_limit for known in TARGETS.values())
        target = TARGETS.get(f"sm_{sm}") or target_of_card("the target", *divmod(sm, 10), least_shared)
    return (target_named(target) if isinstance(target, str) else target).without(current.disable)


@without_compiler_frames
def compile(
    src: ASTSource, target: GPUTarget | Target | str | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    """Compile and assemble one variant. With an explicit `target` this needs no GPU, and does not initialise CUDA."""
    if not isinstance(src, ASTSource):
        raise ArgumentError(f"Despina compiles an ASTSource, and cannot read files of Triton's IR such as {src!r}")
    known = known_options(options or {})
    parsed = parse_options({"debug": getattr(src.fn, "debug", None), **known}, settings.current())
    compiled = CompiledKernel(Variant(src.fn, src.arguments(), parsed, resolve_target(target)))
    compiled.src = src
    if compiled.lowered is not None:
        compiled.assemble()
        # The result may be pickled to a process that lacks the kernel's Python function.
        if compiled.lowered.guard:
            compiled.fallback()
    return compiled


def lower_launch(
    kernel: JITFunction[Any], values: Sequence[Any], target: Target, strict: bool = False, **options: Any
) -> LoweredKernel:
    """What a launch with these values would run on `target`. Only their types and alignments are read.

    A planner asks the same of many shapes, so the answer is remembered, and so is that a variant does not fit.
    """
    current = settings.current()
    arguments = tuple(map(specialize, kernel.params, values))
    parsed = parse_options(options, current._replace(strict=strict or current.strict))
    key = kernel.checked_key(), tuple(map(argument_key, arguments)), parsed, target, current, settings.epoch
    if (lowered := _lowered.get(key)) is None:
        try:
            lowered = lower_variant(Variant(kernel, arguments, parsed, target), current)
        except OutOfResources as error:
            lowered = error.required, error.limit, error.name, error.detail
        if len(_lowered) >= _REMEMBERED_VARIANTS:
            _lowered.clear()
        _lowered[key] = lowered
    if not isinstance(lowered, LoweredKernel):
        raise OutOfResources(*lowered)
    return lowered


class AsyncCompileMode:
    """Inside this, `warmup` leaves assembly to `executor`, and the end waits for it. `prepared` lists the launches."""

    def __init__(self, executor: Executor, *, ignore_errors: bool = False) -> None:
        self._executor, self._ignore_errors = executor, ignore_errors
        self._futures: dict[CompiledKernel, Future[Any]] = {}
        self.prepared: list[Prepared] = []

    def _submit(self, prepared: Prepared) -> None:
        self.prepared.append(prepared)
        compiled, _, device = prepared
        if compiled not in self._futures:
            backend = backend_for(device, compiled.variant.target)
            self._futures[compiled] = self._executor.submit(backend.prepare, compiled)

    def __enter__(self) -> AsyncCompileMode:
        self._token = warmup_listener.set(self._submit)
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        warmup_listener.reset(self._token)
        errors = [error for future in self._futures.values() if (error := future.exception())]
        if errors and kind is None and not self._ignore_errors:
            raise errors[0]
