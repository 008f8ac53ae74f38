"""`import triton` gives Despina in this Python environment. `despina uninstall` undoes that.

`despina install` copies this file to site-packages, where every Python runs it as it starts. So it imports nothing
that is not already loaded, and it steps aside if Despina has since been removed.
"""

import os
import sys

_ALIASES = ("triton", "transformer_engine")


def _site() -> "list[str]":
    """The folder of the aliases, as a search path. It is empty if there is no Despina."""
    from importlib.util import find_spec

    spec = find_spec("despina")
    return [os.path.join(folder, "compat", "site") for folder in (spec and spec.submodule_search_locations) or ()]


class _Finder:
    """The folder stays off `sys.path`. There, pip would take the alias for a Triton, and try to replace it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in _ALIASES:
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, _site())

    def find_distributions(self, context: object = None) -> object:
        """`importlib.metadata.version("triton")` is the alias's. Installers list folders, and see the real one."""
        name = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if name not in _ALIASES or getattr(context, "path", None) is not sys.path:
            return ()
        from importlib.metadata import DistributionFinder, MetadataPathFinder

        return MetadataPathFinder.find_distributions(DistributionFinder.Context(name=name, path=_site()))


def activate() -> None:
    # Python reads a virtual environment's start-up files twice.
    is_active = any(isinstance(finder, _Finder) for finder in sys.meta_path)
    if not is_active and os.environ.get("DESPINA_ALIAS") != "0":
        sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
