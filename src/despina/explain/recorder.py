"""Takes the place of launches: each is compiled for the target and recorded, and small ones are also interpreted."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from despina.core.errors import CompileTimeAssertionFailure, DespinaError, KernelError, OutOfResources
from despina.core.options import CompileOptions
from despina.explain import describe
from despina.explain.findings import Kernel, Remark
from despina.explain.handlers import program_catches_out_of_resources
from despina.explain.results import Results
from despina.runtime.arguments.arrays import CPU, view_span
from despina.runtime.arguments.binding import Binding, argument_key
from despina.runtime.arguments.overlap import overlap_finder
from despina.runtime.arguments.parameters import Conditions, Grid, checked_number
from despina.runtime.autotune.autotuner import Autotuner
from despina.runtime.autotune.config import Config
from despina.runtime.backends.base import Program
from despina.runtime.backends.ptx import PtxBackend
from despina.runtime.backends.selection import run_ptx_on_cpu_with
from despina.runtime.compiled import CompiledKernel
from despina.runtime.hooks import hooks
from despina.runtime.options import LaunchOptions, option_keywords
from despina.runtime.variant import Variant

_DEFAULT_OPTIONS = option_keywords(LaunchOptions(CompileOptions()))


class _Entry(NamedTuple):
    found: Kernel
    outcome: CompiledKernel | KernelError


class _Recorded(Program):
    def __init__(self, execute: Callable[[Grid, Binding], None]) -> None:
        self._execute = execute

    def launch(self, grid: Grid, binding: Binding, stream: int | None) -> None:
        self._execute(grid, binding)


class Recorder(PtxBackend):
    """A back end that takes the simulator's place. `install` sends every launch of this process here, for good."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._entries: dict[Hashable, _Entry] = {}
        self._unhandled: set[Hashable] = set()
        self._choices: dict[Hashable, Config | None] = {}
        self._interpreted: dict[CompiledKernel, CompiledKernel] = {}
        # The settings that an autotuner gave the present launch, and whether that is only a trial.
        self._candidate: dict[str, str] | None = None
        self._trying = False
        self._refused: list[Hashable] = []

    def install(self) -> None:
        run_ptx_on_cpu_with(self)
        hooks.refusal_hook, hooks.autotune_hook = self._refuse, self._tune_and_launch

    def prepare(self, kernel: CompiledKernel) -> None:
        """`warmup` asks for a kernel that may never be launched."""
        self._record(kernel.variant, kernel)

    def load(self, kernel: CompiledKernel) -> Program:
        return _Recorded(functools.partial(self._execute, kernel))

    def kernels(self, dump: bool) -> list[Kernel]:
        """Everything that was recorded, in order. This is when ptxas runs, and the search for what would fit."""
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            jobs = []
            for key, (found, outcome) in self._entries.items():
                if isinstance(outcome, CompiledKernel):
                    jobs.append(executor.submit(describe.measure, found, outcome, dump))
                else:
                    found.failure = describe.failure_of(outcome, handled=key not in self._unhandled)
            for job in jobs:
                job.result()
        return [entry.found for entry in self._entries.values()]

    def _record(self, variant: Variant, outcome: CompiledKernel | KernelError) -> Hashable:
        kernel, arguments, options = variant.kernel, variant.arguments, variant.options
        key = kernel.cache_key, tuple(map(argument_key, arguments)), options
        if key not in self._entries:
            given = {name: value for name, value in option_keywords(options).items() if value != _DEFAULT_OPTIONS[name]}
            found = describe.identify(kernel, arguments, given, self._candidate)
            if options.compile.overlaps or not options.compile.guarded:
                cause = "tensors overlap" if options.compile.guarded else "sizes, strides or grid fail the TMA guard"
                found.notes.append(Remark("declined", f"this launch runs a more general variant, as its {cause}"))
            self._entries[key] = _Entry(found, outcome)
        return key

    def _refuse(self, variant: Variant, error: KernelError) -> bool:
        """A kernel that is refused is recorded and passed over, so that those after it are explained too."""
        key = self._record(variant, error)
        if self._trying and isinstance(error, (OutOfResources, CompileTimeAssertionFailure)):
            self._refused.append(key)
            return False
        if isinstance(error, OutOfResources) and program_catches_out_of_resources():
            return False
        self._unhandled.add(key)
        self._results.abandon(f"`{variant.kernel.__name__}` cannot run")
        return True

    def _execute(self, compiled: CompiledKernel, grid: Grid, binding: Binding) -> None:
        try:
            while all(grid) and (fallback := _fallback_for(compiled, grid, binding)):
                compiled = fallback
        except KernelError as error:
            if self._refuse(compiled.variant, error):
                return
            raise
        self._record(compiled.variant, compiled)
        nbytes = sum(span.nbytes for _, array in binding.arrays.values() if (span := view_span(array)))
        if self._trying or not self._results.admit(f"`{compiled.name}`", nbytes, math.prod(grid)):
            return
        try:
            if compiled not in self._interpreted:
                self._interpreted[compiled] = CompiledKernel(compiled.variant._replace(target=None))
            self._interpreted[compiled].program(CPU).launch(grid, binding, None)
        except DespinaError as error:
            self._results.abandon(f"`{compiled.name}` failed on the interpreter: {str(error).splitlines()[0]}")

    def _tune_and_launch(self, tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        """Any candidate may win on the card, so all are recorded. The first that compiles is the one launched."""
        key = tuner, tuner._key(args, kwargs)
        if key not in self._choices:
            self._choices[key] = self._try_candidates(tuner, args, kwargs)
        if (config := self._choices[key]) is None:
            return None
        tuner.best_config = config
        return self._run_candidate(tuner, config, args, kwargs)

    def _try_candidates(self, tuner: Autotuner, args: Sequence[Any], kwargs: dict[str, Any]) -> Config | None:
        tuner.nargs = dict(zip(tuner.arg_names, args))
        usable, refusal = [], None
        self._refused, self._trying, earlier = [], True, len(self._entries)
        try:
            for config in tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs:
                try:
                    self._run_candidate(tuner, config, args, kwargs)
                    usable.append(config)
                except (OutOfResources, CompileTimeAssertionFailure) as error:
                    refusal = refusal or error
        finally:
            tuner.nargs, self._trying = None, False
        _move_derived_constants([entry.found for entry in self._entries.values()][earlier:])
        if usable:
            return usable[0]
        if isinstance(refusal, OutOfResources) and program_catches_out_of_resources():
            raise refusal
        self._unhandled.update(self._refused)
        self._results.abandon(f"`{tuner.base_fn.__name__}` cannot run")
        return None

    def _run_candidate(self, tuner: Autotuner, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        keywords = config.all_kwargs()
        if config.pre_hook:
            config.pre_hook({**dict(zip(tuner.arg_names, args)), **kwargs, **keywords})
        shown = {name: value for name, value in keywords.items() if (name, value) != ("num_ctas", 1)}
        self._candidate = {name: describe.spelled(value) for name, value in shown.items()}
        try:
            return tuner.fn.run(*args, **kwargs, **keywords)
        finally:
            self._candidate = None


def _move_derived_constants(candidates: Sequence[Kernel]) -> None:
    """What a heuristic derives from a candidate's settings belongs to that candidate, and not to the launch."""
    names = dict.fromkeys(name for found in candidates for name in found.constants)
    varying = [name for name in names if len({found.constants.get(name) for found in candidates}) > 1]
    for found in candidates:
        derived = {name: found.constants.pop(name) for name in varying if name in found.constants}
        found.candidate = (found.candidate or {}) | derived


def _fallback_for(compiled: CompiledKernel, grid: Grid, binding: Binding) -> CompiledKernel | None:
    lowered = compiled.lowered
    assert lowered is not None
    slots = [(at, dtype) for at, dtype in enumerate(compiled.slot_types) if dtype is not None]
    conditions, sources = Conditions(lowered), binding.sources
    parameters = [checked_number(binding.slots[at], dtype) for at, dtype in slots]
    if overlaps := overlap_finder(lowered.separations, len(slots))(parameters, grid, [sources[at] for at, _ in slots]):
        return compiled.fallback(overlaps)
    passes = conditions.encode(conditions.select(parameters, grid), lambda *geometry: b"") is not None
    return None if passes else compiled.fallback()
