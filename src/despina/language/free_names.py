"""The names that a function reads from outside itself: from a jit function's syntax tree, or from Python's bytecode."""

from __future__ import annotations

import ast
import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

# A name and the attributes that follow it, such as ("Config", "Model", "scale").
Path = tuple[str, ...]

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
# The fields of the nodes that assign, in the order in which they are evaluated.
_EVALUATION_ORDER: dict[type, tuple[str, ...]] = {
    ast.Assign: ("value", "targets"),
    ast.AnnAssign: ("value", "target"),
    ast.NamedExpr: ("value", "target"),
    ast.For: ("iter", "target", "body", "orelse"),
    ast.comprehension: ("iter", "target", "ifs"),
    ast.ListComp: ("generators", "elt"),
    ast.GeneratorExp: ("generators", "elt"),
}


class KernelNames:
    """`free` paths are read before their name is assigned, and `shadowed` ones after.

    The front end falls back on a global where a variable has no value, as after a branch that was not compiled, so a
    shadowed path may still be read from outside.
    """

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.free: set[Path] = set()
        self.shadowed: set[Path] = set()
        self.strings: set[str] = set()
        self._parameters = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
        self._assigned: set[str] = set()
        self._visit(definition.body)

    def _visit(self, node: object) -> None:
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                self._assigned.add(node.id)
            else:
                self._read(node.id, *attributes)
        elif isinstance(node, ast.Constant):
            if isinstance(node.value, str):
                self.strings.add(node.value)
        elif isinstance(node, list):
            for item in node:
                self._visit(item)
        elif isinstance(node, ast.AST):
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                self._read(node.target.id)
            for field in _EVALUATION_ORDER.get(type(node), node._fields):
                self._visit(getattr(node, field, None))

    def _read(self, *path: str) -> None:
        if path[0] not in self._parameters:
            (self.shadowed if path[0] in self._assigned else self.free).add(path)


class CodeNames(NamedTuple):
    """Of a Python function and those inside it. `words` has every name and string that they spell."""

    globals: list[Path]
    cells: list[Path]
    imports: list[str]
    words: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    from_globals: list[list[str]] = []
    from_cells: list[list[str]] = []
    imports: list[str] = []
    words: set[str] = set()
    for inner in nested_code(code):
        words.update(inner.co_names, (item for item in inner.co_consts if isinstance(item, str)))
        instructions = [each for each in dis.get_instructions(inner) if each.opname != "EXTENDED_ARG"]
        path: list[str] = []
        for position, instruction in enumerate(instructions):
            operation, name = instruction.opname, instruction.argval
            if operation in _LOADS_ATTRIBUTE:
                path.append(name)
                continue
            path = [name]
            if operation in _LOADS_GLOBAL:
                from_globals.append(path)
            elif operation in _LOADS_CELL and name in code.co_freevars:
                from_cells.append(path)
            elif operation == "IMPORT_NAME":
                # The number of leading dots is pushed first, and then the names to import.
                imports.append("." * instructions[position - 2].argval + name)
    return CodeNames(_sorted(from_globals), _sorted(from_cells), imports, frozenset(words))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _sorted(paths: list[list[str]]) -> list[Path]:
    return sorted(set(map(tuple, paths)))
