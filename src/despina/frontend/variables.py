"""What the syntax of a function says of its variables. Answers are kept on the nodes, which outlive a compilation."""

from __future__ import annotations

import ast
from collections.abc import Iterable

Position = tuple[int, int]


def assigned_in(node: ast.AST) -> tuple[str, ...]:
    """The names that `node` may assign, in the order of the source."""
    names = vars(node).get("assigned")
    if names is None:
        if isinstance(node, ast.Name):
            names = (node.id,) if isinstance(node.ctx, ast.Store) else ()
        elif isinstance(node, ast.comprehension):
            names = ()
        else:
            names = assigned_in_all(ast.iter_child_nodes(node))
        vars(node)["assigned"] = names
    return names


def assigned_in_all(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in assigned_in(node)))


def method_call(node: ast.AST) -> tuple[str, str] | None:
    """The two names in a statement of the form `variable.method(...)`."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(variable), method))):
            return variable, method
    return None


def method_calls_in(node: ast.AST) -> tuple[tuple[str, str], ...]:
    calls = vars(node).get("method_calls")
    if calls is None:
        inner = (
            call
            for child in ast.iter_child_nodes(node)
            if isinstance(child, ast.stmt)
            for call in method_calls_in(child)
        )
        own = method_call(node)
        calls = vars(node)["method_calls"] = (own,) if own else tuple(dict.fromkeys(inner))
    return calls


def loop_indices(node: ast.stmt) -> frozenset[str]:
    """This loop's own variable, and names that only the headers of inner loops assign. None of them is carried."""
    if "indices" not in vars(node):
        inner = list(ast.walk(node))
        targets = {name for loop in inner if isinstance(loop, ast.For) for name in ast.walk(loop.target)}
        others = assigned_in_all(name for name in inner if isinstance(name, ast.Name) and name not in targets)
        own = assigned_in(node.target) if isinstance(node, ast.For) else ()
        vars(node)["indices"] = frozenset(assigned_in_all(targets)).difference(others).union(own)
    return vars(node)["indices"]


def last_reads(definition: ast.FunctionDef) -> dict[str, Position]:
    """Where each name is last read. `x += 1` reads `x`."""
    reads = vars(definition).get("last_reads")
    if reads is None:
        reads = vars(definition)["last_reads"] = {}
        for node in ast.walk(definition):
            name = node.target if isinstance(node, ast.AugAssign) else node
            if isinstance(name, ast.Name) and (name is not node or isinstance(name.ctx, ast.Load)):
                reads[name.id] = max(reads.get(name.id, (0, 0)), start_of(name))
    return reads


def start_of(node: ast.stmt | ast.expr) -> Position:
    return node.lineno, node.col_offset


def end_of(node: ast.stmt | ast.expr) -> Position:
    return node.end_lineno or node.lineno, node.end_col_offset or 0
