"""The IR as text, for people and for tests."""

from collections.abc import Callable, Sequence

from despina.ir.nodes import Block, Function, Value


def format_function(function: Function, annotate: Callable[[Value], str] = lambda value: "") -> str:
    """`annotate` adds what a side table knows of each value."""
    names = {value: f"%{param.name}" for value, param in zip(function.body.args, function.params)}
    lines: list[str] = []

    def define(values: Sequence[Value]) -> str:
        named = [(names.setdefault(value, f"%{len(names) - len(function.params)}"), value) for value in values]
        return ", ".join(f"{name}: {value.type}{annotate(value)}" for name, value in named)

    def use(values: Sequence[Value]) -> str:
        return ", ".join(names.get(value, "%undefined") for value in values)

    def write(block: Block, indent: str) -> None:
        for op in block.ops:
            results = f"{define(op.results)} = " if op.results else ""
            attrs = "".join(f" {key}={value!r}" for key, value in op.attrs.items())
            lines.append(f"{indent}{results}{op.name}({use(op.operands)}){attrs}")
            for region in op.regions:
                lines.append(f"{indent}  region({define(region.args)}):")
                write(region, indent + "    ")
        if block.yields:
            lines.append(f"{indent}yield {use(block.yields)}")

    lines.append(f"kernel {function.name}({define(function.body.args)}):")
    write(function.body, "  ")
    return "\n".join(lines) + "\n"
