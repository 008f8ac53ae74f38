"""One variant of a kernel, and its way through the compiler and the disk cache."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from despina.compiler.lowered import LoweredKernel, Note
from despina.core.errors import KernelError, OutOfResources
from despina.core.settings import Settings
from despina.core.targets import Target
from despina.language.arguments import Argument, ConstantArgument
from despina.language.source import KernelFunction
from despina.runtime import cache
from despina.runtime.arguments.binding import argument_key, signature_entry
from despina.runtime.errors import warn
from despina.runtime.options import LaunchOptions

if TYPE_CHECKING:
    from despina.ir import Function


class Variant(NamedTuple):
    """A kernel with everything that it is specialised on. With no `target` it is for the interpreter."""

    kernel: KernelFunction
    arguments: tuple[Argument, ...]
    options: LaunchOptions
    target: Target | None

    def name(self) -> str:
        """The function's name, unless `jit` was given a `repr` that makes one from the specialisation."""
        describe = getattr(self.kernel, "_repr", None)
        if describe is None:
            return self.kernel.__name__
        arguments = dict(zip(self.kernel.arg_names, self.arguments))
        signature = {name: signature_entry(argument) for name, argument in arguments.items()}
        constants = {name: entry.value for name, entry in arguments.items() if isinstance(entry, ConstantArgument)}
        return str(describe(SimpleNamespace(signature=signature, constants=constants)))

    def source_key(self) -> str:
        """What compilation hooks are told before the front end has run. Nothing is stored under it."""
        arguments = [argument_key(argument) for argument in self.arguments]
        return cache.key_of(self.kernel.cache_key, self.name(), arguments, self.options, _target_key(self.target))

    def key(self, function: Function) -> str:
        """All that the compiler is given. Whatever the front end read can reach the result only through `function`."""
        from despina.ir.digest import digest

        return cache.key_of(cache.compiler_fingerprint(), digest(function), self.options, _target_key(self.target))

    def unguarded(self, keeping_conditions: bool) -> Variant:
        """It takes overlapping tensors and, unless `keeping_conditions`, any launch at all."""
        relaxed = self.options.compile._replace(noalias=False, guarded=keeping_conditions)
        return self._replace(options=self.options._replace(compile=relaxed))

    def build_ir(self) -> Function:
        from despina.frontend.lowering import build_ir

        arguments = dict(zip(self.kernel.arg_names, self.arguments))
        function = build_ir(self.kernel, arguments, self.options.compile, self.target)
        function.name = self.name()
        return function


def _target_key(target: Target | None) -> object:
    """The order of a set differs between processes."""
    return target and [sorted(field) if isinstance(field, frozenset) else field for field in target]


def lower_variant(variant: Variant, settings: Settings, function: Function | None = None) -> LoweredKernel:
    """From the disk cache if it is there, in which case nothing beyond the front end is even imported."""
    assert variant.target is not None
    function = function or variant.build_ir()
    key = variant.key(function)
    entry = None if settings.always_compile else cache.load(settings.cache_dir, f"{key}.kernel")
    if entry:
        return LoweredKernel.from_json(entry[0])
    from despina.compiler.code_size import check_code_size
    from despina.compiler.pipeline import lower
    from despina.runtime.advice import find_fit

    # Passes change the IR in place.
    function, options = pickle.loads(pickle.dumps(function)), variant.options.compile
    try:
        check_code_size(function, 32 * options.num_warps)
        lowered = lower(function, variant.target, options)
    except KernelError as error:
        # A fault of the whole kernel, such as its use of shared memory, points at its definition.
        error.location = error.location or function.location
        if isinstance(error, OutOfResources):
            error.search = lambda: find_fit(variant, lambda trial: lower_variant(trial, settings))
        raise
    cache.store(settings.cache_dir, f"{key}.kernel", lowered)
    return lowered


def format_note(note: Note) -> str:
    return f"{note.kind}: {note.text}" + (f" ({note.file}:{note.line})" if note.file else "")


def warn_of_fitting(name: str, notes: Sequence[Note]) -> None:
    for note in notes:
        if note.kind == "fitted":
            warn(f"`{name}` was {format_note(note)}")


def dump(directory: str, name: str, key: str, files: dict[str, str | bytes]) -> None:
    """Write a file for each suffix. The user asked for these, so a failure is reported."""
    stem = os.path.join(directory, f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:100]}-{key[:12]}")
    try:
        os.makedirs(directory, exist_ok=True)
        for suffix, content in files.items():
            with open(f"{stem}.{suffix}", "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        warn(f"cannot write to DESPINA_DUMP_DIR: {error}")
