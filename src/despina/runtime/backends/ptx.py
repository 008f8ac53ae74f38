"""What the back ends that run PTX share: the way through the compiler and the disk cache."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING

from despina.compiler.lowered import LoweredKernel
from despina.core import settings
from despina.core.errors import KernelError, OutOfResources
from despina.core.settings import Settings
from despina.runtime import cache
from despina.runtime.backends.base import Backend
from despina.runtime.variant import Variant

if TYPE_CHECKING:
    from despina.ir import Function


class PtxBackend(Backend):
    def lower(self, variant: Variant, function: Function) -> LoweredKernel:
        return lower_variant(variant, settings.current(), function)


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

    options = variant.options.compile
    try:
        check_code_size(function, 32 * options.num_warps)
        lowered = lower(_copy_of(function), variant.target, options)
    except KernelError as error:
        # A fault of the whole kernel, such as its use of shared memory, points at its definition.
        error.location = error.location or function.location
        if isinstance(error, OutOfResources):
            error.search = lambda: find_fit(variant, lambda trial: lower_variant(trial, settings))
        raise
    cache.store(settings.cache_dir, f"{key}.kernel", lowered)
    return lowered


def trace_variant(variant: Variant, function: Function) -> list[tuple[str, str]]:
    from despina.compiler.pipeline import lower
    from despina.compiler.tracing import Trace

    assert variant.target is not None
    trace = Trace(keeps_text=True)
    lower(_copy_of(function), variant.target, variant.options.compile, trace)
    return trace.steps


def _copy_of(function: Function) -> Function:
    """Passes change the IR in place."""
    return pickle.loads(pickle.dumps(function))
