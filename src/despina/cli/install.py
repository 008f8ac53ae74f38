"""`despina install` and `despina uninstall`."""

import sys
from typing import Annotated, NoReturn

import typer

from despina.compat import environment
from despina.core.errors import DespinaError


def _fail(error: DespinaError) -> NoReturn:
    typer.echo(f"despina: {error}", err=True)
    raise typer.Exit(2)


def install(
    user: Annotated[bool, typer.Option("--user", help="Write to your own site-packages, as with pip.")] = False,
) -> None:
    """Make `import triton` give Despina in every program of this Python environment. Triton's files are left alone."""
    try:
        place = environment.folder(user)
        environment.switch_on(place)
    except DespinaError as error:
        _fail(error)
    print(f"`import triton` and `import transformer_engine` now give Despina in {sys.executable}, through {place}.")
    print("Restart notebooks and services. DESPINA_ALIAS=0 exempts one program, and `despina uninstall` undoes this.")


def uninstall() -> None:
    """Undo `despina install`. Despina itself stays, and `despina run` still works."""
    try:
        places = environment.switch_off()
    except DespinaError as error:
        _fail(error)
    for place in places:
        print(f"Removed the alias from {place}. Restart notebooks and services.")
    if not places:
        print(f"`despina install` has not switched {sys.executable}, so there is nothing to undo.")
