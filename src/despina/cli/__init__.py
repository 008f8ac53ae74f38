"""The `despina` command."""

from __future__ import annotations

from collections.abc import Callable


def main() -> None:
    from despina.cli.commands import app

    # The user's program runs once Typer has returned, so that Typer handles none of its exceptions or exits.
    programs: list[Callable[[], None]] = []
    try:
        app(prog_name="despina", obj=programs)
    except SystemExit as ending:
        if ending.code or not programs:
            raise
    programs[0]()
