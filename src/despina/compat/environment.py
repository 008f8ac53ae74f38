"""Switching a whole Python environment to the alias, by files of our own that Python reads as it starts."""

from __future__ import annotations

import os
import site
import sysconfig
from pathlib import Path

from despina.core.errors import DespinaError

# The name that `startup.py` has in site-packages.
MODULE = "_despina_alias"


def folder(user: bool = False) -> Path:
    """This environment's site-packages, or else the user's own."""
    if user and not site.ENABLE_USER_SITE:
        raise DespinaError("this Python does not read the user's site-packages\n  Fix: leave out --user")
    return Path(site.getusersitepackages() if user else sysconfig.get_path("purelib"))


def _files() -> dict[str, bytes]:
    """The module comes first, so that no Python starts to find a line that names it, and no module."""
    return {
        f"{MODULE}.py": Path(__file__).with_name("startup.py").read_bytes(),
        f"{MODULE}.pth": f"import {MODULE}; {MODULE}.activate()\n".encode(),
        # From Python 3.15 on this takes the place of the line above (PEP 829).
        f"{MODULE}.start": f"{MODULE}:activate\n".encode(),
    }


def switch_on(place: Path) -> None:
    try:
        place.mkdir(parents=True, exist_ok=True)
        for name, content in _files().items():
            partial = place / f"{name}.{os.getpid()}"
            partial.write_bytes(content)
            partial.replace(place / name)
    except OSError as error:
        raise DespinaError(
            f"cannot write to {place}: {error.strerror}\n"
            "  Fix: use a virtual environment, or `despina install --user` for your own account"
        ) from None


def switch_off() -> list[Path]:
    """Returns the folders that held the switch."""
    places = [folder(), *([folder(user=True)] if site.ENABLE_USER_SITE else [])]
    switched = [place for place in places if any((place / name).exists() for name in _files())]
    for place in switched:
        try:
            for path in [*(place / name for name in reversed(_files())), *place.glob(f"__pycache__/{MODULE}.*")]:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise DespinaError(
                f"cannot remove {error.filename}: {error.strerror}\n  Fix: run this as the user who owns that folder"
            ) from None
    return switched
