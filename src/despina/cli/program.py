"""Running the user's program in this process, as `python` would."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType, TracebackType

from despina.compat import install


def run(name: str, arguments: Sequence[str], is_module: bool) -> None:
    sys.argv[:] = [name, *arguments]
    is_file = not is_module and os.path.isfile(name) and not name.endswith((".zip", ".pyz", ".pyc"))
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(name)) if is_file else os.getcwd()
    install()
    try:
        if is_module:
            _new_main()
            # What `python -m` calls. The public `run_module` discards `__main__` while threads may still need it.
            runpy._run_module_as_main(name)  # type: ignore[attr-defined]
        elif is_file:
            with open(name, "rb") as file:
                code = compile(file.read(), os.path.abspath(name), "exec", dont_inherit=True)
            exec(code, vars(_new_main(__file__=code.co_filename)))
        else:
            runpy.run_path(name, run_name="__main__")
    except Exception as error:
        frames = _from_the_program(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise SystemExit(1) from None


def _new_main(**attributes: str) -> ModuleType:
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(attributes)
    return module


def _from_the_program(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames
