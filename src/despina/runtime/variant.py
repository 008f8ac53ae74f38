"""One variant of a kernel: its IR, and its key."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from despina.core.overlap import Overlap
from despina.core.targets import Target
from despina.language.arguments import Argument, ConstantArgument
from despina.language.source import KernelFunction
from despina.runtime import cache
from despina.runtime.arguments.binding import argument_key, signature_entry
from despina.runtime.options import LaunchOptions

if TYPE_CHECKING:
    from despina.ir import Function


class Variant(NamedTuple):
    """A kernel with everything that it is specialised on. With no `target` it is for the CPU."""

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

    def relaxed(self, overlaps: Sequence[Overlap]) -> Variant:
        """For the launches that have these `overlaps` too or, with none, for those that fail the guard."""
        options = self.options.compile
        known = tuple(sorted({*options.overlaps, *map(Overlap._make, overlaps)}))
        relaxed = options._replace(overlaps=known) if overlaps else options._replace(guarded=False)
        return self._replace(options=self.options._replace(compile=relaxed))

    def after_spilling(self) -> Variant | None:
        """The variant that may get more warps or lose its producer, unless that is ruled out or this is that one."""
        options = self.options.compile
        if options.spilled or options.exact_warps or options.maxnreg:
            return None
        return self._replace(options=self.options._replace(compile=options._replace(spilled=True)))

    def build_ir(self) -> Function:
        from despina.frontend.lowering import build_ir
        from despina.ir.pointers import makes_pointers

        arguments = dict(zip(self.kernel.arg_names, self.arguments))
        function = build_ir(self.kernel, arguments, self.options.compile, self.target)
        function.name = self.name()
        if makes_pointers(function):
            # No launch can tell how large the tensor behind such a pointer is.
            from despina.compiler.transforms.wide_offsets import widen_offsets

            function = widen_offsets(function, ())
        return function


def _target_key(target: Target | None) -> object:
    """The order of a set differs between processes."""
    return target and [sorted(field) if isinstance(field, frozenset) else field for field in target]
