"""PTX text to declarations and statements. Operands stay text until an instruction's decoder reads them."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from despina.sim.errors import InvalidPtx
from despina.sim.scalars import SCALARS, Scalar

_STRING_OR_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?([^{]*)\{")
_TARGET = re.compile(r"\.target\s+(sm_\d+[af]?)\b")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_MODULE_VARIABLE = re.compile(r"(?<![\w.])\.(?:global|const|shared)\s[^;()]*;")
_VARIABLE = re.compile(r"((?:\.[\w:]+\s*(?:\d+\s+)?)+)([\w$%]+)\s*((?:\[\s*\d*\s*\]\s*)*)(?:=(.*))?", re.DOTALL)
_ITEM = re.compile(
    r"""\s*(?:
        ([{}])
      | ([\w$%]+)\s*:
      | \.loc\s+(\d+)\s+(\d+)\s+\d+(?:\s*,[^\n]*)?
      | (?:@\s*(!?[\w$%]+)\s+)? ([\w.:]+) ([^;]*);
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")


@dataclass(eq=False)
class Variable:
    """A named piece of memory. `size` is zero for the dynamic shared array."""

    name: str
    space: str
    element: Scalar
    size: int
    alignment: int
    initial: list[str]


@dataclass(eq=False)
class Scope:
    """The names declared between a pair of braces."""

    parent: Scope | None
    registers: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    """`.reg .b32 %r<9>` is `"%r": (9, 32)`."""
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    branch_targets: dict[str, list[str]] = field(default_factory=dict)
    """The labels that each `.branchtargets` lists, by its own label."""
    slots: dict[str, int] = field(default_factory=dict)
    """Register names already resolved from this scope."""


class Statement(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    scope: Scope
    start: int
    end: int
    source: tuple[str, str] | None
    """The file number and line of the latest `.loc`."""


@dataclass
class Kernel:
    text: str
    name: str
    parameters: list[Variable]
    directives: dict[str, list[int]]
    files: dict[str, str]
    target: str | None
    variables: list[Variable] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)

    def line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def describe(self, index: int) -> str:
        """A statement's line and text, and under it the line of the kernel's source that it came from."""
        statement = self.statements[index]
        text = " ".join(self.text[statement.start : statement.end].split())
        text = re.sub(r"\{([^,{}]+),(?:[^,{}]+,){4,}([^,{}]+)\}", r"{\1, ...,\2}", text)
        description = f"PTX line {self.line_at(statement.start)}: {text}"
        if statement.source and statement.source[0] in self.files:
            path, line = self.files[statement.source[0]], int(statement.source[1])
            description += f'\n      File "{path}", line {line}: {linecache.getline(path, line).strip()}'.rstrip(": ")
        return description


def parse(ptx: str) -> Kernel:
    text = _STRING_OR_COMMENT.sub(_without_comment, ptx)
    entries = list(_ENTRY.finditer(text))
    if len(entries) != 1:
        raise InvalidPtx(f"The simulator runs a module with exactly one .entry, and this has {len(entries)}.")
    entry = entries[0]
    parameters = [_variable(declaration) for declaration in (entry[2] or "").split(",") if declaration.strip()]
    directives = {
        name: [int(number) for number in re.findall(r"\d+", numbers)]
        for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", entry[3])
    }
    target = _TARGET.search(text, 0, entry.start())
    kernel = Kernel(text, entry[1], parameters, directives, dict(_FILE.findall(text)), target[1] if target else None)
    module = Scope(None, variables={parameter.name: parameter for parameter in parameters})
    end = _parse_body(kernel, entry.end(), Scope(module))
    for declaration in _MODULE_VARIABLE.findall(text[: entry.start()] + text[end:]):
        _declare_variable(kernel, module, declaration[:-1])
    return kernel


def _without_comment(match: re.Match[str]) -> str:
    return match[0] if match[0][0] == '"' else " " + "\n" * match[0].count("\n")


def _parse_body(kernel: Kernel, position: int, body: Scope) -> int:
    """Read up to the brace that closes `body`, and return the offset after it."""
    text, statements, scope, source = kernel.text, kernel.statements, body, None
    while item := _ITEM.match(text, position):
        position = item.end()
        brace, label, file, line, guard, opcode, rest = item.groups()
        if opcode and opcode[0] != ".":
            rest = "".join(rest.split())
            nested = "{" in rest or "(" in rest or not rest
            operands = _OPERAND.findall(rest) if nested else rest.split(",")
            start = item.start(5) - 1 if guard else item.start(6)
            statements.append(Statement(opcode, operands, guard, scope, start, position, source))
        elif file:
            source = (file, line)
        elif label:
            if label in scope.labels:
                raise InvalidPtx(f"PTX line {kernel.line_at(position)}: the label {label} is defined twice.")
            scope.labels[label] = len(statements)
        elif brace == "{":
            scope = Scope(scope)
        elif brace:
            if scope is body or scope.parent is None:
                return position
            scope = scope.parent
        else:
            try:
                _directive(kernel, scope, opcode + rest)
            except InvalidPtx as error:
                raise InvalidPtx(f"PTX line {kernel.line_at(item.start(6))}: {error}") from None
    rest = text[position:].lstrip()
    found = repr(rest.partition("\n")[0]) if rest else "the end of the text"
    raise InvalidPtx(f"PTX line {kernel.line_at(len(text) - len(rest))}: expected a statement or }}, found {found}.")


def _directive(kernel: Kernel, scope: Scope, text: str) -> None:
    if registers := re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", text):
        if registers[1] not in SCALARS:
            raise InvalidPtx(f"The simulator has no registers of type .{registers[1]}.")
        bits = SCALARS[registers[1]].bits
        for name in "".join(registers[2].split()).split(","):
            prefix, _, count = name.partition("<")
            if count:
                scope.ranges[prefix] = (int(count[:-1]), bits)
            else:
                scope.registers[name] = bits
    elif text.startswith((".local", ".shared", ".param", ".global", ".const")):
        _declare_variable(kernel, scope, text)
    elif text.startswith(".branchtargets") and scope.labels:
        scope.branch_targets[next(reversed(scope.labels))] = re.findall(r"[\w$%]+", text)[1:]
    elif not text.startswith(".pragma"):
        raise InvalidPtx(f"The simulator does not know the directive {text!r}.")


def _declare_variable(kernel: Kernel, scope: Scope, text: str) -> None:
    variable = _variable(text)
    if variable.space == "param":
        # The arguments of a call are private to each thread, as local memory is.
        variable.space = "local"
    scope.variables[variable.name] = variable
    kernel.variables.append(variable)


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    words = re.findall(r"\.(\w+)", match[1]) if match else []
    element = next((SCALARS[word] for word in words if word in SCALARS), None)
    if match is None or element is None:
        raise InvalidPtx(f"Cannot read the declaration {text.strip()!r}.")
    initial = re.findall(r"[^\s{},]+", match[4] or "")
    size = element.bits // 8
    for extent in re.findall(r"\[\s*(\d*)\s*\]", match[3]):
        size *= int(extent) if extent else len(initial)
    # After .ptr, an alignment describes what the parameter points at.
    alignment = re.search(r"\.align\s+(\d+)", match[1].partition(".ptr")[0])
    return Variable(match[2], words[0], element, size, int(alignment[1]) if alignment else element.bits // 8, initial)
