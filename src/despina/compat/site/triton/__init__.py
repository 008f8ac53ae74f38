"""Despina, answering to Triton's name. This is on the path only under `despina run` or after `despina.install()`."""

import importlib.util
import pathlib
import sys

# The parent process may have found Despina through a path that this one lacks.
if importlib.util.find_spec("despina") is None:
    sys.path.append(str(pathlib.Path(__file__).parents[4]))

from despina.compat import finder

finder.register()
finder.populate(sys.modules[__name__])
