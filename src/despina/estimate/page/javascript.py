"""Translating the formulas to JavaScript, so that the page runs the same model as the command.

The subset: assignment to one name, `if`, `for`, `while`, `break` and `return`; arithmetic, comparison of numbers and
strings, `and`, `or`, `not`; lists, list comprehensions, lambdas and f-strings; dataclasses built by keyword, which
become plain objects; and the functions of `prelude.js`. Anything else is refused. What cannot be seen without types is
left to the tests: `+` and `==` on lists and records, and `%` on negative numbers.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
import json
import math
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from despina.core.errors import InternalError

_PRELUDE = {max, min, sum, range, math.ceil, math.floor, math.log2, math.sqrt}
_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "===",
    ast.NotEq: "!==",
    ast.Is: "===",
    ast.IsNot: "!==",
}


def literal(value: Any) -> str:
    """JSON that is also safe inside a `<script>` element."""
    return json.dumps(value, default=dataclasses.asdict, allow_nan=False).replace("<", "\\u003c")


class _Function:
    """One function's translation. `refer` is told of each global that it uses."""

    def __init__(self, function: FunctionType, refer: Callable[[str, Any], str]) -> None:
        self.function, self.refer = function, refer
        tree = ast.parse(inspect.getsource(function)).body[0]
        assert isinstance(tree, ast.FunctionDef)
        self.tree, nodes = tree, list(ast.walk(tree))
        self.assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self.locals = self.assigned | {node.arg for node in nodes if isinstance(node, ast.arg)}

    def refusal(self, node: ast.AST) -> InternalError:
        return InternalError(f"{self.function.__name__}: `{ast.unparse(node)}` cannot be translated to JavaScript")

    def source(self) -> str:
        variables = sorted(self.assigned - {argument.arg for argument in self.tree.args.args})
        declaration = f"let {', '.join(variables)};\n" if variables else ""
        body = self.tree.body[1:] if ast.get_docstring(self.tree) else self.tree.body
        return f"function {self.tree.name}({self.parameters(self.tree.args)}) {{\n{declaration}{self.block(body)}\n}}"

    def parameters(self, arguments: ast.arguments) -> str:
        if arguments.defaults or arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.posonlyargs:
            raise self.refusal(arguments)
        return ", ".join(argument.arg for argument in arguments.args)

    def block(self, statements: list[ast.stmt]) -> str:
        return "\n".join(map(self.statement, statements))

    def statement(self, node: ast.stmt) -> str:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                return f"{name} = {self.value(value)};"
            case ast.AugAssign(ast.Name(name), ast.Add(), value):
                return f"{name} += {self.value(value)};"
            case ast.Return(value) if value:
                return f"return {self.value(value)};"
            case ast.If(test, body, otherwise):
                rest = f" else {{\n{self.block(otherwise)}\n}}" if otherwise else ""
                return f"if ({self.condition(test)}) {{\n{self.block(body)}\n}}{rest}"
            case ast.For(ast.Name(name), items, body, []):
                return f"for ({name} of {self.value(items)}) {{\n{self.block(body)}\n}}"
            case ast.While(test, body, []):
                return f"while ({self.condition(test)}) {{\n{self.block(body)}\n}}"
            case ast.Break():
                return "break;"
            case ast.Expr(ast.Call(ast.Attribute(items, "append"), [item], [])):
                return f"{self.value(items)}.push({self.value(item)});"
        raise self.refusal(node)

    def condition(self, node: ast.expr) -> str:
        return self.value(node) if isinstance(node, ast.Compare) else f"truthy({self.value(node)})"

    def values(self, nodes: Iterable[ast.expr]) -> str:
        return ", ".join(map(self.value, nodes))

    def value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(constant):
                return literal(constant)
            case ast.Name(name):
                return name if name in self.locals else self.refer(name, self.global_named(name))
            case ast.Attribute(record, field):
                return f"{self.value(record)}.{field}"
            case ast.Subscript(items, index) if not isinstance(index, ast.UnaryOp):
                return f"{self.value(items)}[{self.value(index)}]"
            case ast.List(items) | ast.Tuple(items):
                return f"[{self.values(items)}]"
            case ast.Starred(items):
                return f"...{self.value(items)}"
            case ast.UnaryOp(ast.USub(), operand):
                return f"(-{self.value(operand)})"
            case ast.UnaryOp(ast.Not(), operand):
                return f"(!{self.condition(operand)})"
            case ast.BinOp(left, ast.FloorDiv(), right):
                return f"floor({self.value(left)} / {self.value(right)})"
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return f"({self.value(left)} {_OPERATORS[type(operator)]} {self.value(right)})"
            case ast.BoolOp(operator, operands):
                thunks = ", ".join(f"() => {self.value(operand)}" for operand in operands)
                return f"firstThatIs({literal(isinstance(operator, ast.Or))}, {thunks})"
            case ast.Compare(left, [ast.In()], [ast.Tuple() | ast.List() as items]):
                return f"{self.value(items)}.includes({self.value(left)})"
            case ast.Compare(left, operators, rest) if all(type(operator) in _OPERATORS for operator in operators):
                sides = [self.value(side) for side in (left, *rest)]
                pairs = [f"{a} {_OPERATORS[type(operator)]} {b}" for a, operator, b in zip(sides, operators, sides[1:])]
                return f"({' && '.join(pairs)})"
            case ast.IfExp(test, chosen, otherwise):
                return f"({self.condition(test)} ? {self.value(chosen)} : {self.value(otherwise)})"
            case ast.Lambda(arguments, body):
                return f"(({self.parameters(arguments)}) => {self.value(body)})"
            case ast.ListComp(item, [ast.comprehension(ast.Name(name), items, tests)]):
                filters = "".join(f".filter(({name}) => {self.condition(test)})" for test in tests)
                return f"{self.value(items)}{filters}.map(({name}) => {self.value(item)})"
            case ast.JoinedStr(pieces):
                return f'[{self.values(pieces)}].join("")'
            case ast.FormattedValue(shown, -1, None):
                return self.value(shown)
            case ast.FormattedValue(shown, -1, ast.JoinedStr() as specification):
                return f"format({self.value(shown)}, {self.value(specification)})"
            case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [items], []):
                return f"{self.value(items)}.join({literal(separator)})"
            case ast.Call(ast.Name(name)) if all(keyword.arg for keyword in node.keywords):
                return self.call(name, node)
        raise self.refusal(node)

    def global_named(self, name: str) -> Any:
        return self.function.__globals__[name] if name in self.function.__globals__ else getattr(builtins, name)

    def call(self, name: str, node: ast.Call) -> str:
        callee = None if name in self.locals else self.global_named(name)
        keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        if callee is dataclasses.replace:
            return _object(keywords, f"...{self.values(node.args)}")
        if dataclasses.is_dataclass(callee) and not node.args:
            fields = [field for field in dataclasses.fields(callee) if field.name not in keywords]
            return _object(keywords | {field.name: literal(field.default) for field in fields})
        if callee in (max, sorted) and set(keywords) == {"key"}:
            return f"{name}By({self.values(node.args)}, {keywords['key']})"
        if keywords:
            raise self.refusal(node)
        return f"{self.value(node.func)}({self.values(node.args)})"


def _object(fields: dict[str, str], *spread: str) -> str:
    return f"({{{', '.join([*spread, *(f'{name}: {value}' for name, value in fields.items())])}}})"


def translate(functions: Iterable[Any]) -> str:
    """Definitions of these functions, and of the functions and constants that they use. They need `prelude.js`."""
    seen: dict[str, Any] = {}
    definitions: list[str] = []

    def refer(name: str, value: Any) -> str:
        if callable(value) and value in _PRELUDE:
            return str(value.__name__)
        # A cache around a function changes nothing but its speed.
        value = inspect.unwrap(value) if callable(value) else value
        is_function = isinstance(value, FunctionType)
        name = value.__name__ if is_function else name
        if name in seen:
            if seen[name] is not value:
                raise InternalError(f"two things are named {name}, and JavaScript would have them in one scope")
            return name
        if callable(value) and not is_function:
            raise InternalError(f"`{name}` cannot be translated to JavaScript")
        seen[name] = value
        definitions.append(_Function(value, refer).source() if is_function else f"const {name} = {literal(value)};")
        return name

    for function in functions:
        refer(function.__name__, function)
    return "\n".join(definitions)
