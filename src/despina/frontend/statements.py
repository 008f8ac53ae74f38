"""Lowering the statements of one jit function into structured regions.

`return`, `break` and `continue` set flags, which are joined across branches like any other variable. The statements
that follow a possible exit go inside `if not skipping`, and a loop that may be left early becomes a `while`. A flag is
a Python boolean for as long as its value is known, so code without early exits pays nothing.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from despina.core.errors import CompilationError, Location
from despina.frontend.expressions import Deferred, Expressions
from despina.frontend.loops import Bounds, Carries, Loop
from despina.frontend.merging import Branches, Mismatch, as_flag
from despina.frontend.run_time_python import DebuggerFrame, is_breakpoint, is_debugged, runs_in_frame
from despina.frontend.variables import (
    Position,
    assigned_in,
    assigned_in_all,
    end_of,
    last_reads,
    loop_indices,
    method_call,
    method_calls_in,
    start_of,
)
from despina.language import ranges
from despina.language.aggregates import draft, may_change
from despina.language.arithmetic import where
from despina.language.constants import constexpr, like, unwrap
from despina.language.context import Compilation, require
from despina.language.conversions import as_tensor, is_number
from despina.language.debugging import device_assert
from despina.language.source import KernelFunction
from despina.language.values import known, tensor

# Each flag implies those before it: the rest of the iteration is skipped; the loop ends; the function has returned.
SKIPPING, LEAVING, RETURNED = _FLAGS = "<skipping>", "<leaving>", "<returned>"
RESULT = "<result>"
# What an iteration that breaks or returns hands to the code after its loop: its index, and any result.
_EXPORTS = "<exports>"
_NO_EXIT = dict.fromkeys(_FLAGS, False)


class _EnclosingLoop(NamedTuple):
    """`carried` is None if the loop is unrolled."""

    start: Position
    carried: Collection[str] | None


def _typed(value: Any, remember: bool = False) -> Any:
    """Numbers become run-time scalars when they are assigned or returned."""
    if isinstance(value, tuple):
        return like(value, [_typed(item, remember) for item in value])
    if not is_number(value):
        return value
    return tensor(as_tensor(value).handle, number=value if remember else None)


class Statements(Expressions):
    def __init__(
        self, compilation: Compilation, function: KernelFunction, variables: dict[str, Any], caller: Location | None
    ) -> None:
        super().__init__(compilation, function, {**variables, **_NO_EXIT}, caller)
        self.loops: list[_EnclosingLoop] = []
        # A bare `name: tl.constexpr` applies to the next assignment, which may unpack a tuple.
        self.declared_constexpr: set[str] = set()
        debugged = self.is_interactive and is_debugged(function, self.definition)
        self.debugger = DebuggerFrame(function, self.definition) if debugged else None

    def run_function(self) -> Any:
        self.run(self.definition.body)
        return self.variables.get(RESULT)

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for at, statement in enumerate(statements):
            if self.variables[SKIPPING] is not False:
                rest = statements[at:]
                self._unless_skipping(functools.partial(self.run, rest), rest, statements[-1])
                return
            self.point_at(statement)
            self.compilation.spend()
            if self.debugger:
                computed = {name: value for name, value in self.variables.items() if type(value) is not Deferred}
                self.debugger.emit_step(statement, computed)
                if runs_in_frame(statement):
                    continue
            handler = getattr(self, "_run_" + type(statement).__name__, None)
            if handler is None:
                self.unsupported(statement, "move it out of the kernel; define functions beside the kernel with `@jit`")
            handler(statement)

    def _unless_skipping(self, action: Callable[[], None], nodes: Sequence[ast.AST], last: ast.stmt) -> None:
        def proceed() -> None:
            self.variables.update(_NO_EXIT)
            self.variables.pop(RESULT, None)
            action()

        def skip() -> None:
            skipping = self.variables[SKIPPING]
            self.variables.update({flag: True for flag in _FLAGS if self.variables[flag] is skipping})

        if self.variables[SKIPPING] is False:
            action()
        elif self.variables[SKIPPING] is not True:
            self._branch(last, ~self.variables[SKIPPING], (proceed, skip), self._changed_by(nodes))

    def _changed_by(self, nodes: Sequence[ast.AST]) -> tuple[str, ...]:
        """The variables that these may assign, and the aggregates that their method calls may change."""
        calls = (call for node in nodes for call in method_calls_in(node))
        changed = (name for name, method in calls if may_change(self.variables.get(name), method))
        return tuple(dict.fromkeys((*assigned_in_all(nodes), *changed)))

    # Simple statements.

    def _run_Pass(self, node: ast.Pass) -> None:
        return

    def _run_Expr(self, node: ast.Expr) -> None:
        if is_breakpoint(node):
            raise CompilationError("only the interpreter can stop in a kernel", "set TRITON_INTERPRET=1, and no target")
        if not isinstance(node.value, ast.Call):
            self.evaluate(node.value)
        elif (call := method_call(node)) and may_change(self.variables.get(call[0]), call[1]):
            self._call_on_draft(node.value, call[0])
        else:
            self._Call(node.value, discarded=True)

    def _call_on_draft(self, node: ast.Call, name: str) -> None:
        """A method that assigns fields gives its variable a new value, which branches and loops then pass on."""
        original = self.variables[name]
        with draft(original) as changed:
            self.variables[name] = changed
            self._Call(node, discarded=True)
        if all(part is vars(original)[field] for field, part in vars(changed).items()):
            self.variables[name] = original
            return
        for other, value in self.variables.items():
            require(
                value is not original,
                f"this call changes `{name}`, and `{other}` names the same aggregate",
                f"give `{name}` a copy of its own first, with `tl.aggregate_replace({name})`",
            )

    def _run_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        typed = _typed(value)
        for target in node.targets:
            self.assign(target, typed)
            if declared := self.declared_constexpr.intersection(assigned_in(target)):
                self.declared_constexpr -= declared
                others = {name: self.variables[name] for name in assigned_in(target) if name not in declared}
                self.assign(target, known(value))
                self.variables.update(others)

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            value = self.evaluate(node.value)
            self.assign(node.target, known(value) if self._is_constexpr(node.annotation) else _typed(value))
        elif self._is_constexpr(node.annotation):
            self.declared_constexpr.update(assigned_in(node.target))

    def _is_constexpr(self, annotation: ast.expr) -> bool:
        if isinstance(annotation, ast.Name):
            meaning = self.function.scope_of(annotation.id).get(annotation.id)
            return meaning is constexpr or annotation.id == "constexpr"
        if isinstance(annotation, ast.Attribute):
            return annotation.attr == "constexpr"
        return "constexpr" in ast.unparse(annotation)

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        value = self.apply(node, node.op, self.evaluate(node.target), self.evaluate(node.value))
        self.assign(node.target, _typed(value))

    def _run_Assert(self, node: ast.Assert) -> None:
        if self.compilation.options.debug:
            test, message = self.evaluate(node.test), self.evaluate(node.msg) if node.msg else ""
            self.point_at(node)
            device_assert(test, message)

    def _run_Raise(self, node: ast.Raise) -> None:
        error = self.evaluate(node.exc) if node.exc else None
        self.point_at(node)
        raise CompilationError(
            f"compilation reached `raise`, with {error!r}",
            "for a condition that is known only at run time, use `tl.device_assert`",
        )

    def _run_With(self, node: ast.With) -> None:
        with contextlib.ExitStack() as stack:
            for entry in node.items:
                value = unwrap(stack.enter_context(self.evaluate(entry.context_expr)))
                if entry.optional_vars:
                    self.assign(entry.optional_vars, value)
            self.run(node.body)

    def _run_Return(self, node: ast.Return) -> None:
        value = _typed(self.evaluate(node.value), remember=True) if node.value else None
        self.variables.update({SKIPPING: True, LEAVING: True, RETURNED: True, RESULT: value})

    def _run_Break(self, node: ast.Break) -> None:
        self.variables.update({SKIPPING: True, LEAVING: True})

    def _run_Continue(self, node: ast.Continue) -> None:
        self.variables[SKIPPING] = True

    # Branches.

    def _run_If(self, node: ast.If) -> None:
        condition = self.condition(node.test)
        if isinstance(condition, tensor):
            sides = (lambda: self.run(node.body)), (lambda: self.run(node.orelse))
            self._branch(node, condition, sides, self._changed_by([*node.body, *node.orelse]))
        else:
            self.run(node.body if condition else node.orelse)

    def _branch(
        self, node: ast.stmt, condition: tensor, sides: Sequence[Callable[[], None]], assigned: Iterable[str]
    ) -> None:
        """Lower both sides of a run-time test, then join the variables that are read after `node`."""
        branches, before, outcomes = Branches(condition), self.variables, []
        for block, side in zip(branches.blocks, sides):
            self.variables = dict(before)
            with self.builder.inside(block):
                side()
            outcomes.append(self.variables)
        self.point_at(node)
        self.variables = before
        reads, horizon = last_reads(self.definition), self.loops[0].start if self.loops else end_of(node)
        for name in assigned:
            if reads.get(name, (0, 0)) >= horizon:
                self._join_variable(branches, name, outcomes)
            else:
                before.pop(name, None)
        joined: dict[tuple[int, int], Any] = {}
        for flag in _FLAGS:
            # Flags that agree on both sides stay one object, which tells `skip` that they are true together.
            left, right = (outcome[flag] for outcome in outcomes)
            if (id(left), id(right)) not in joined:
                joined[id(left), id(right)] = branches.join(left, right)
            before[flag] = joined[id(left), id(right)]
        self._join_result(branches, outcomes)
        branches.finish()

    def _join_variable(self, branches: Branches, name: str, outcomes: list[dict[str, Any]]) -> None:
        def has_value(side: int) -> bool:
            return name in outcomes[side] and type(outcomes[side][name]) is not Deferred

        def may_read(side: int) -> bool:
            if outcomes[side][SKIPPING] is not True:
                return True
            # After `break` or `continue`, a loop passes on what it carries, and an unrolled one everything.
            carried = self.loops[-1].carried if self.loops else ()
            return outcomes[side][RETURNED] is not True and has_value(side) and (carried is None or name in carried)

        readers = [side for side in (0, 1) if may_read(side)]
        self.variables.pop(name, None)
        if not readers or not all(map(has_value, readers)):
            return
        if len(readers) == 1:
            self.variables[name] = branches.lift(readers[0], outcomes[readers[0]][name])
            return
        try:
            self.variables[name] = branches.join(outcomes[0][name], outcomes[1][name])
        except Mismatch as mismatch:
            # Where one side has left an unrolled iteration, the variable is a fault only if it is read.
            exited = any(outcome[SKIPPING] is True for outcome in outcomes)
            if not exited or any(name in (loop.carried or ()) for loop in self.loops):
                raise mismatch.error(f"`{name}`", "on one side of this branch", "on the other") from None

    def _join_result(self, branches: Branches, outcomes: list[dict[str, Any]]) -> None:
        sides = [side for side, outcome in enumerate(outcomes) if RESULT in outcome]
        if len(sides) == 1:
            self.variables[RESULT] = branches.lift(sides[0], outcomes[sides[0]][RESULT])
        elif sides:
            try:
                self.variables[RESULT] = branches.join(outcomes[0][RESULT], outcomes[1][RESULT])
            except Mismatch as mismatch:
                subject = f"inconsistent return types: the result of `{self.function.__name__}`"
                raise mismatch.error(subject, "on one path", "on another") from None

    # Loops.

    def _run_For(self, node: ast.For) -> None:
        iterable = self.evaluate(node.iter)
        self.point_at(node.iter)
        require(not node.orelse, "a loop in a kernel cannot have an `else`", "set a flag before the `break`")
        if isinstance(iterable, ranges.range):
            self._counted_loop(node, iterable)
            return
        require(
            isinstance(iterable, Iterable),
            f"a loop runs over `range`, `tl.range`, `tl.static_range` or a tuple, and this is {iterable!r}",
        )
        self.loops.append(_EnclosingLoop(start_of(node), None))
        for value in iterable:
            if self.variables[SKIPPING] is True:
                break
            self._unless_skipping(functools.partial(self._unrolled, node, value), [node], node)
        self.loops.pop()
        self._after_loop()

    def _counted_loop(self, node: ast.For, iterable: ranges.range) -> None:
        require(isinstance(node.target, ast.Name), "the variable of a loop over a range must be one name")
        (name,), bounds = assigned_in(node.target), Bounds.of(iterable)
        earlier = self.variables.get(name)
        attrs = {"num_stages": iterable.num_stages, "independent": iterable.independent or None}
        last = self._loop(node, bounds, attrs)

        def final() -> tensor:
            return bounds.last_value() if last is None else bounds.variable(last)

        # The variable keeps its last value, as in Python. Few kernels read it, so it is computed on demand.
        if isinstance(earlier, tensor) and earlier.handle.type == bounds.variable(bounds.start).handle.type:
            self.variables[name] = where(bounds.entered(), final(), earlier)
        else:
            self.variables[name] = Deferred(final)

    def _unrolled(self, node: ast.For, value: Any) -> None:
        self.assign(node.target, unwrap(value))
        self.run(node.body)
        self.variables[SKIPPING] = self.variables[LEAVING]

    def _after_loop(self) -> None:
        self.variables[SKIPPING] = self.variables[LEAVING] = self.variables[RETURNED]

    def _run_While(self, node: ast.While) -> None:
        require(not node.orelse, "a loop in a kernel cannot have an `else`", "set a flag before the `break`")
        if assigned_in(node.test):
            # The IR's test region passes no values to the body, so a test that assigns moves into the body.
            leave = ast.If(node.test, [], [ast.copy_location(ast.Break(), node.test)])
            body = [ast.copy_location(leave, node.test), *node.body]
            node = ast.copy_location(ast.While(ast.copy_location(ast.Constant(True), node.test), body, []), node)
        self._loop(node, None, {})

    def _loop(self, node: ast.For | ast.While, bounds: Bounds | None, attrs: dict[str, Any]) -> tensor | None:
        """Gives the index of the last iteration, if that does not follow from the bounds."""
        before = self.variables
        indices, changed = loop_indices(node), self._changed_by([node])
        names = [name for name in changed if name in before and type(before[name]) is not Deferred]
        carries = Carries({name: before[name] for name in names if name not in indices})
        while True:
            body = carries.new_block(bounds.start.handle.type) if bounds else carries.new_block()
            loop = Loop(carries, body, None if bounds else carries.new_block(), bounds)
            if loop.test is not None and isinstance(node, ast.While):
                self.variables = {**before, **carries.bound_to(loop.test.args)}
                with self.builder.inside(loop.test):
                    condition = self.condition(node.test)
                    loop.test.yields = (as_flag(condition).handle,)
                if condition is False:
                    self.variables = before
                    return None
            self.variables = {**before, **carries.bound_to(body.args[1:] if bounds else body.args)}
            if isinstance(node, ast.For) and bounds:
                with self.builder.inside(body):
                    self.assign(node.target, bounds.variable(tensor(body.args[0])))
            if self._iteration(node, loop):
                break
            carries = carries.widened(self.variables)
        last, self.variables = self.variables, before
        variables, (index, *returned) = loop.finish(last[LEAVING], last[_EXPORTS], attrs)
        for name in changed:
            if last.get(name) is not before.get(name):
                before.pop(name, None)
        before.update(variables)
        before.update(zip((RETURNED, RESULT), returned))
        self._after_loop()
        return index

    def _iteration(self, node: ast.For | ast.While, loop: Loop) -> bool:
        """Fill the loop's body. False means that it changed a constant, and must be lowered again."""
        self.loops.append(_EnclosingLoop(start_of(node), loop.carries.variables))
        entry = dict(self.variables)
        with self.builder.inside(loop.body):
            self.run(node.body)
            self.point_at(node)
            # A variable that no path reads again is dropped where branches join, so any value will do for it.
            last = self.variables = {**entry, **self.variables}
            yields = loop.carries.next_values(last)
            if yields is not None:
                loop.body.yields = yields
                index = tensor(loop.body.args[0]) if loop.bounds and last[LEAVING] is not False else None
                returned = () if last[RETURNED] is False else (as_flag(last[RETURNED]), last[RESULT])
                last[_EXPORTS] = (index, *returned)
                if last[LEAVING] is not False:
                    loop.yield_exit(last[LEAVING], last[_EXPORTS])
        self.loops.pop()
        return yields is not None
