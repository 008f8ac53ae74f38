"""Python that runs with a kernel under TRITON_INTERPRET=1: `print`, and the frame that a debugger sees.

Each becomes a `callback` operation. The kernel is still compiled as a whole, so debugging cannot change its meaning.
"""

from __future__ import annotations

import ast
import builtins
import copy
import sys
from collections.abc import Callable, Generator, Mapping
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

from despina.frontend.variables import assigned_in_all
from despina.language.constants import like
from despina.language.source import KernelFunction
from despina.language.values import Record, effect, tensor


def _map_tensors(function: Callable[[tensor], Any], value: Any) -> Any:
    if isinstance(value, tensor):
        return function(value)
    if isinstance(value, tuple):
        return like(value, [_map_tensors(function, item) for item in value])
    if isinstance(value, Record):
        return SimpleNamespace(**{name: _map_tensors(function, part) for name, part in vars(value).items()})
    return value


class _Callback:
    """Gives `action` the variables, with an array in the place of each tensor. Its `repr` is part of the IR's hash."""

    def __init__(self, text: str, variables: Mapping[str, Any], action: Callable[[dict[str, Any]], object]) -> None:
        self._text, self._variables, self._action = text, dict(variables), action

    def emit(self) -> None:
        tensors: list[tensor] = []
        _map_tensors(tensors.append, tuple(self._variables.values()))
        effect("callback", *tensors, function=self)

    def __call__(self, arrays: list[Any]) -> None:
        remaining = iter(arrays)
        values = _map_tensors(lambda _: next(remaining), tuple(self._variables.values()))
        self._action(dict(zip(self._variables, values)))

    def __repr__(self) -> str:
        return f"<{self._text} with {self._variables}>"


def _is_formatting(node: ast.AST) -> bool:
    """Whether this turns values into text, or is Triton's way to the array of a tensor."""
    match node:
        case ast.JoinedStr() | ast.FormattedValue() | ast.Starred() | ast.keyword():
            return True
        case ast.Name("str" | "repr" | "format") | ast.Attribute(attr="handle"):
            return True
        case ast.Constant(value):
            return isinstance(value, str)
        case ast.Call(inner) | ast.Attribute(inner) | ast.Subscript(inner) | ast.BinOp(inner):
            return _is_formatting(inner)
    return False


def emit_print(call: ast.Call, evaluate: Callable[[ast.expr], Any]) -> None:
    """The kernel computes the values that are printed, and Python formats them."""
    variables: dict[str, Any] = {}

    class Computed(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if not isinstance(node, ast.expr) or _is_formatting(node):
                return self.generic_visit(node)
            name = f"value{len(variables)}"
            variables[name] = evaluate(node)
            return ast.copy_location(ast.Name(name, ast.Load()), node)

    rewritten = copy.deepcopy(call)
    rewritten.args = [Computed().visit(argument) for argument in rewritten.args]
    rewritten.keywords = [Computed().visit(keyword) for keyword in rewritten.keywords]
    rewritten.func = ast.copy_location(ast.Name("print", ast.Load()), call)
    code = compile(ast.Expression(rewritten), "<print in a kernel>", "eval")
    _Callback(ast.unparse(rewritten), variables, lambda values: eval(code, values)).emit()


def is_breakpoint(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name("breakpoint" | "set_trace") | ast.Attribute(attr="set_trace"))):
            return True
    return False


def runs_in_frame(node: ast.stmt) -> bool:
    """Whether this statement of a function that is debugged is Python's, as in `import pdb; pdb.set_trace()`."""
    return is_breakpoint(node) or isinstance(node, (ast.Import, ast.ImportFrom))


def is_debugged(function: KernelFunction, definition: ast.FunctionDef) -> bool:
    """Whether a function of the user's has a breakpoint, or the program runs under pdb, which may set one."""
    if function.__module__.startswith("despina.language"):
        return False
    bdb = sys.modules.get("bdb")
    under_pdb = bdb is not None and isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb)
    return under_pdb or any(map(is_breakpoint, ast.walk(definition)))


# `n` stays in the frame that it was typed in, and passes over a generator's yields. So one generator stands for the
# function. Each statement resumes it, and it shows that statement's line to the debugger, and none of its own.
_FRAME = """
def frame():
    __frame = __import__("sys")._getframe()
    while True:
        __frame.f_trace_lines = False
        __step, __values = yield
"""
_BIND = """
{name} = __values.get({name!r})
if {name!r} not in __values: del {name}
"""
_SHOW, _HIDE = "__frame.f_trace_lines = True", "__frame.f_trace_lines = False"


class DebuggerFrame:
    """A Python frame with the name, the lines and the variables of one inlined call of a jit function."""

    def __init__(self, function: KernelFunction, definition: ast.FunctionDef) -> None:
        self._names = list(dict.fromkeys((*function.arg_names, *assigned_in_all(definition.body))))
        statements = [node for node in ast.walk(definition) if isinstance(node, ast.stmt) and node is not definition]
        self._steps = {(node.lineno, node.col_offset): step for step, node in enumerate(statements)}
        _, file, first, _ = function.source
        module = ast.Module(_on_line(first, _FRAME), [])
        generator: Any = module.body[0]
        generator.name, loop = function.__name__, generator.body[-1]
        loop.body += _on_line(first, "".join(_BIND.format(name=name) for name in self._names))
        for step, node in enumerate(statements):
            line = first + node.lineno - 1
            branch: Any = _on_line(first, f"if __step == {step}: {_SHOW}")[0]
            if runs_in_frame(node):
                branch.body += _on_line(line, ast.unparse(node))
            if is_breakpoint(node) and sys.version_info < (3, 13):
                # There a breakpoint stops when the next line begins, so this line begins again.
                branch.body += [*_on_line(line, _HIDE), *_on_line(first, _SHOW)]
            branch.body += _on_line(line, _HIDE)
            loop.body.append(branch)
        (code,) = (constant for constant in compile(module, file, "exec").co_consts if hasattr(constant, "co_code"))
        self._start = FunctionType(code, {"__builtins__": builtins, **function.get_capture_scope()})
        # Another thread, or a launch that is typed at the debugger's prompt, needs a generator of its own.
        self._idle: list[Generator[None, Any, None]] = []

    def emit_step(self, node: ast.stmt, variables: Mapping[str, Any]) -> None:
        """Show the debugger that `node` is next. If it `runs_in_frame`, run it."""
        step = self._steps.get((node.lineno, node.col_offset))
        if step is not None:
            visible = {name: variables[name] for name in self._names if name in variables}
            _Callback(f"step {step}", visible, lambda values: self._resume(step, values)).emit()

    def _resume(self, step: int, values: dict[str, Any]) -> None:
        try:
            generator = self._idle.pop()
        except IndexError:
            generator = self._start()
            next(generator)
        generator.send((step, values))
        self._idle.append(generator)
        # A debugger traces the callers too, and would take the end of the interpreter's generators for this one's.
        caller: FrameType | None = sys._getframe()
        while caller and caller.f_globals.get("__name__", "").startswith("despina."):
            caller.f_trace, caller = None, caller.f_back


def _on_line(line: int, text: str) -> list[ast.stmt]:
    module = ast.parse(text)
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return module.body
