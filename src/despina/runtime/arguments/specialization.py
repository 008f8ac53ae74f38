"""A variant as JSON: what compilation hooks receive as `specialization_data`, and `JITFunction.preload` takes.

The fields are Triton's. Constants are spelled differently, so that each comes back with its type.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from despina.core.dtypes import DType
from despina.language.arguments import Argument
from despina.language.constants import constexpr
from despina.language.parameters import annotation_text
from despina.language.source import KernelFunction
from despina.runtime.arguments.binding import parse_type
from despina.runtime.arguments.signature import ASTSource, GPUTarget, Path, tuple_with_fields
from despina.runtime.errors import ArgumentError


def serialize_specialization_data(
    name: str,
    signature: Mapping[str, Any],
    constants: Mapping[Path, Any],
    attrs: Mapping[Path, Any],
    options: Any,
    key: object,
    target: GPUTarget | None = None,
) -> str:
    """`options` are launch keywords, or what a back end's `parse_options` gives."""
    fields = {
        "compiler": "despina",
        "name": name,
        "signature": {parameter: _encode_type(entry) for parameter, entry in signature.items()},
        "constant_keys": list(constants),
        "constant_vals": list(map(_encode_constant, constants.values())),
        "attrs_keys": list(attrs),
        "attrs_vals": list(attrs.values()),
        "options": options if isinstance(options, Mapping) else vars(options),
        "key": str(key),
        "target": target and vars(target),
    }
    return json.dumps(fields)


def deserialize(kernel: KernelFunction, text: str) -> tuple[tuple[Argument, ...], dict[str, Any]]:
    """The arguments, and the options."""
    fields = json.loads(text)
    if fields.get("compiler") != "despina":
        raise ArgumentError(
            "this specialization data is Triton's or Despina 0.1's; record it again with the compilation hook"
        )
    if fields["name"] != full_name(kernel) or list(fields["signature"]) != list(kernel.arg_names):
        raise ArgumentError(
            f"this specialization data is for {fields['name']}({', '.join(fields['signature'])}), "
            f"and not for {full_name(kernel)}({', '.join(kernel.arg_names)})"
        )
    signature = {name: _decode_type(entry) for name, entry in fields["signature"].items()}
    constants = dict(zip(map(tuple, fields["constant_keys"]), map(_decode_constant, fields["constant_vals"])))
    attrs = dict(zip(map(tuple, fields["attrs_keys"]), fields["attrs_vals"]))
    return ASTSource(kernel, signature, constants, attrs).arguments(), fields["options"]


def full_name(kernel: KernelFunction) -> str:
    return f"{kernel.__module__}.{kernel.__qualname__}"


def _encode_type(entry: Any) -> Any:
    """A tuple is a list, and a named tuple an object."""
    if isinstance(entry, str):
        return entry
    items = list(map(_encode_type, entry))
    return dict(zip(entry._fields, items)) if hasattr(entry, "_fields") else items


def _decode_type(entry: Any) -> Any:
    if isinstance(entry, dict):
        return tuple_with_fields(map(_decode_type, entry.values()), tuple(entry))
    return entry if isinstance(entry, str) else tuple(map(_decode_type, entry))


def _encode_constant(value: Any) -> Any:
    if type(value) in (tuple, list):
        return {type(value).__name__: list(map(_encode_constant, value))}
    if isinstance(value, constexpr):
        return {"constexpr": _encode_constant(value.value)}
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
    if kind == "constexpr":
        return constexpr(_decode_constant(content))
    return (tuple if kind == "tuple" else list)(map(_decode_constant, content))
