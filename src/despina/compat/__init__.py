"""The `triton` alias, and the names that other projects expect to find under it."""

from __future__ import annotations

import os
import sys

from despina.core.errors import DespinaError

# It holds the aliases and their metadata, which child processes find through PYTHONPATH.
SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def install() -> None:
    """Make `import triton` give Despina, in this process and in those that it starts. Calling it again is harmless."""
    from despina.compat import finder

    loaded = sys.modules.get("triton")
    if loaded is not None and not hasattr(loaded, "__despina__"):
        raise DespinaError(
            f"Triton is already imported, from {getattr(loaded, '__file__', None)}, and cannot be replaced now\n"
            "  Fix: call despina.install() before anything imports it, or start the program with `despina run`"
        )
    sys.path[:] = [SITE, *(entry for entry in sys.path if entry != SITE)]
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", SITE)]
    os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *inherited])
    finder.register()
