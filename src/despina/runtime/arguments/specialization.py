"""A variant as JSON: what compilation hooks receive as `specialization_data`, and `JITFunction.preload` takes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from despina.core.dtypes import DType
from despina.language.arguments import Argument, ConstantArgument, DescriptorArgument, ScalarArgument, TupleArgument
from despina.language.constants import unwrap
from despina.language.parameters import annotation_text
from despina.language.source import KernelFunction
from despina.runtime.arguments.binding import parse_type, signature_entry
from despina.runtime.errors import ArgumentError
from despina.runtime.options import option_keywords
from despina.runtime.variant import Variant


def serialize(variant: Variant) -> str:
    kernel = variant.kernel
    fields = {
        "name": _full_name(kernel),
        "key": variant.source_key(),
        "signature": dict(zip(kernel.arg_names, map(signature_entry, variant.arguments))),
        "arguments": list(map(_encode, variant.arguments)),
        "options": option_keywords(variant.options),
    }
    return json.dumps(fields)


def deserialize(kernel: KernelFunction, text: str) -> tuple[tuple[Argument, ...], dict[str, Any]]:
    """The arguments, and the launch options as keywords."""
    fields = json.loads(text)
    if "arguments" not in fields:
        raise ArgumentError("this specialization data is Triton's; record it again with Despina's compilation hook")
    if fields["name"] != _full_name(kernel) or list(fields["signature"]) != list(kernel.arg_names):
        raise ArgumentError(
            f"this specialization data is for {fields['name']}({', '.join(fields['signature'])}), "
            f"and not for {_full_name(kernel)}({', '.join(kernel.arg_names)})"
        )
    return tuple(map(_decode, fields["arguments"])), fields["options"]


def _full_name(kernel: KernelFunction) -> str:
    return f"{kernel.__module__}.{kernel.__qualname__}"


def _encode(argument: Argument) -> dict[str, Any]:
    if isinstance(argument, TupleArgument):
        return {"items": list(map(_encode, argument.items)), "fields": argument.fields}
    if isinstance(argument, ConstantArgument):
        return {"value": _encode_constant(argument.value), "constexpr": argument.constexpr}
    return {**argument._asdict(), "dtype": annotation_text(argument.dtype)}


def _decode(entry: Mapping[str, Any]) -> Argument:
    if "items" in entry:
        fields = entry["fields"]
        return TupleArgument(tuple(map(_decode, entry["items"])), None if fields is None else tuple(fields))
    if "value" in entry:
        return ConstantArgument(_decode_constant(entry["value"]), entry["constexpr"])
    dtype = parse_type(entry["dtype"])
    if "block_shape" in entry:
        shape, divisors = tuple(entry["block_shape"]), tuple(entry["extent_divisors"])
        return DescriptorArgument(dtype, shape, divisors, entry["nan_fill"])
    return ScalarArgument(dtype, entry["divisor"])


def _encode_constant(value: Any) -> Any:
    if type(value) in (tuple, list):
        return {type(value).__name__: list(map(_encode_constant, value))}
    value = unwrap(value)
    if isinstance(value, DType):
        return {"dtype": annotation_text(value)}
    return value if value is None or type(value) in (bool, int, float, str) else {"opaque": repr(value)}


def _decode_constant(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    ((kind, content),) = entry.items()
    if kind == "opaque":
        raise ArgumentError(f"specialization data cannot hold the constant {content}; compile this kernel by `warmup`")
    if kind == "dtype":
        return parse_type(content)
    return (tuple if kind == "tuple" else list)(map(_decode_constant, content))
