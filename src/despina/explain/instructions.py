"""The instructions that decide a kernel's speed, read from its PTX."""

from __future__ import annotations

import collections
import re

from despina.explain.findings import Instructions

GROUPS = ("matrix", "loads", "stores", "atomics", "shared")
_STATEMENT = re.compile(r"(?m)(?:^|[;{])[ \t]*(?:@!?%?\w+\s+)?([a-z][\w.:]*)([^;\n]*)(?=;)")
_TYPE = re.compile(r"(?:[bsuf]|bf|tf)(\d+)(x2)?|u?e\dm\d")
_SHAPE = re.compile(r"m\d+n\d+k\d+")


def instructions_of(ptx: str) -> list[Instructions]:
    kinds = (_classify(opcode, operands) for opcode, operands in _STATEMENT.findall(ptx))
    counts = collections.Counter(kind for kind in kinds if kind)
    found = [Instructions(group, name, count) for (group, name), count in counts.most_common()]
    return sorted(found, key=lambda each: GROUPS.index(each.group))


def _classify(opcode: str, operands: str) -> tuple[str, str] | None:
    parts = opcode.split(".")
    if parts[0] == "mma" or opcode.startswith(("wgmma.mma_async", "tcgen05.mma")):
        return "matrix", _matrix_name(parts)
    if opcode.startswith("cp.reduce.async.bulk"):
        return "atomics", "TMA"
    if opcode.startswith("cp.async.bulk") and "global" in parts and "prefetch" not in parts:
        name = " ".join(["TMA", *(part.removeprefix("tile::") for part in parts if part.startswith("tile::"))])
        # The destination is written first.
        return ("stores" if opcode.index(".global") < opcode.index(".shared") else "loads"), name
    if opcode.startswith(("cp.async.ca", "cp.async.cg")):
        return "loads", f"cp.async {operands.split(',')[2].strip()} B"
    if parts[0] in ("ldmatrix", "stmatrix") or opcode.startswith(("tcgen05.ld", "tcgen05.st", "tcgen05.cp")):
        return "shared", ".".join(parts[:2]) if parts[0] == "tcgen05" else parts[0]
    if parts[0] in ("ld", "st", "atom", "red"):
        if any(part.startswith("shared") for part in parts):
            return "shared", f"{parts[0]}.shared {_width(parts)} B"
        if "global" in parts:
            return {"ld": "loads", "st": "stores"}.get(parts[0], "atomics"), f"{parts[0]}.global {_width(parts)} B"
    return None


def _matrix_name(parts: list[str]) -> str:
    words = [{"mma": "mma.sync", "wgmma": "wgmma", "tcgen05": "tcgen05.mma"}[parts[0]]]
    words += filter(_SHAPE.fullmatch, parts)
    # The result's type comes first, and then those of the two operands.
    operands = list(filter(_TYPE.fullmatch, parts))[1:3]
    words += ["/".join(dict.fromkeys(operands))] if operands else [p[6:] for p in parts if p.startswith("kind::")]
    return " ".join(words + ["block-scaled"] * ("block_scale" in parts))


def _width(parts: list[str]) -> int:
    """The bytes that one thread moves."""
    elements = next((int(part[1:]) for part in parts if re.fullmatch(r"v\d", part)), 1)
    element = next(filter(None, map(_TYPE.fullmatch, reversed(parts))), None)
    return elements * int(element[1]) * (2 if element[2] else 1) // 8 if element else 0
