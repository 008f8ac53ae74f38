"""Everything in `tl` that is not a submodule, and the private names that code imports from `triton.language.core`."""

# This module exists to re-export.
# ruff: noqa: F401

from __future__ import annotations

import builtins
from typing import Any

from despina.core.dtypes import DType as dtype
from despina.core.dtypes import PointerType as pointer_type
from despina.core.dtypes import (
    bfloat16,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    int1,
    int8,
    int16,
    int32,
    int64,
    integer_type,
    uint8,
    uint16,
    uint32,
    uint64,
    void,
)  # fmt: skip
from despina.core.errors import CompilationError
from despina.language.aggregates import aggregate, aggregate_replace
from despina.language.arithmetic import PropagateNan, add, clamp, maximum, minimum, mul, sub, where, without_bfloat16
from despina.language.assembly import inline_asm_elementwise
from despina.language.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_poll,
    atomic_store,
    atomic_xchg,
    atomic_xor,
)  # fmt: skip
from despina.language.constants import RuntimeValue, const, constexpr, constexpr_type, unwrap
from despina.language.context import builtin, is_builtin, must_use_result, primitive
from despina.language.conversions import cast, to_tensor
from despina.language.debugging import (
    assume,
    debug_barrier,
    device_assert,
    device_print,
    expect_zero,
    max_constancy,
    max_contiguous,
    multiple_of,
    static_assert,
    static_print,
)  # fmt: skip
from despina.language.descriptors import (
    load_tensor_descriptor,
    make_tensor_descriptor,
    store_tensor_descriptor,
    tensor_descriptor,
)  # fmt: skip
from despina.language.dots import dot, dot_scaled
from despina.language.mapping import map_elementwise
from despina.language.memory import advance, load, make_block_ptr, store
from despina.language.ranges import condition, range, static_range
from despina.language.reductions import associative_scan, histogram, reduce
from despina.language.shapes import (
    arange,
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    full,
    gather,
    item,
    join,
    num_programs,
    permute,
    program_id,
    reshape,
    split,
    trans,
    view,
)  # fmt: skip
from despina.language.source import constexpr_function
from despina.language.values import MAX_TILE_ELEMENTS, block_type, method, tensor

tuple = tuple_type = builtins.tuple
slice = builtins.slice
pi32_t = pointer_type(int32)
CONSTEXPR_0 = constexpr(0)
TRITON_BUILTIN = "__triton_builtin__"
TRITON_MAX_TENSOR_NUMEL = MAX_TILE_ELEMENTS
base_value = RuntimeValue
tensor_descriptor_base = tensor_descriptor_type = tensor_descriptor
extern, _aggregate, _tensor_member_fn = builtin, aggregate, method
_unwrap_if_constexpr = _constexpr_to_value = _unwrap_shape = unwrap
_promote_bfloat16_to_float32 = primitive(without_bfloat16)


@constexpr_function
def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    return integer_type(bitwidth, signed)


@primitive
def extern_elementwise(lib_name: str, lib_path: str, args: Any, arg_type_symbol_dict: Any, is_pure: bool) -> Any:
    """Call a libdevice function by its symbol. There is no LLVM here to link any other library."""
    from despina.language.extra import libdevice

    operands = [to_tensor(arg) for arg in args]
    signature = builtins.tuple(operand.dtype for operand in operands)
    if signature not in arg_type_symbol_dict:
        raise CompilationError(f"this function takes one of {list(arg_type_symbol_dict)}, and was given {signature}")
    symbol, result_type = arg_type_symbol_dict[signature]
    name = symbol.removeprefix("__nv_")
    function = getattr(libdevice, name, None) or getattr(libdevice, name.removesuffix("f"), None)
    if name == symbol or function is None:
        remedy = "write it as a jit function, or with `tl.inline_asm_elementwise`"
        raise CompilationError(f"`{symbol}` is not in the math library, and LLVM bitcode cannot be linked", remedy)
    return cast(function(*operands), result_type)
