"""Questions for the interpreter under examination, which runs this file as a script.

That interpreter may lack Despina and be as old as Python 3.8, so this uses the standard library alone.
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

import faulthandler
import importlib
import json
import os
import re
import traceback
from typing import Any

# The module that `despina install` puts in site-packages.
SWITCH = "_despina_alias"
ANSWER_MARK = "@despina-doctor "
OFFLINE = "despina doctor allows no network access"
_LIBRARY = re.compile(r"/\S*/lib(cudart|cublas|cudnn|nccl)(?:-\w+)?\.so\S*")


def answer(**facts: Any) -> None:
    """Past `sys.stdout`, which a package may replace."""
    data = f"\n{ANSWER_MARK}{json.dumps(facts, default=str)}\n".encode()
    while data:
        data = data[os.write(1, data) :]


def is_alias(entry: str) -> bool:
    """Whether this entry of a path is the folder of Despina's aliases, of any installation."""
    return os.path.normpath(entry).split(os.sep)[-3:] == ["despina", "compat", "site"]


def describe_environment(*modules: str) -> None:
    import platform
    import sysconfig
    from importlib import metadata, util

    markers = {
        "implementation_name": sys.implementation.name,
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_system": platform.system(),
        "python_full_version": platform.python_version(),
        "python_version": ".".join(platform.python_version_tuple()[:2]),
        "sys_platform": sys.platform,
    }
    packages = []
    for found in metadata.distributions():
        try:
            fields, folder = found.metadata, str(found.locate_file(""))
            if fields["Name"] and fields["Version"]:
                packages.append([fields["Name"], fields["Version"], found.requires or [], folder])
        except Exception:
            # An interrupted installation leaves metadata that cannot be read.
            continue
    places = {}
    for module in (*modules, "pip", SWITCH):
        if spec := util.find_spec(module):
            places[module] = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    # Debian's own scheme names a folder that holds no headers, so Triton does not use it.
    debian = "posix_local" in sysconfig.get_scheme_names()
    headers = (sysconfig.get_paths("posix_prefix") if debian else sysconfig.get_paths())["include"]
    answer(markers=markers, packages=packages, places=places, headers=headers)


def try_imports(*modules: str) -> None:
    """The first is the package, and the rest are parts that it loads lazily and that some releases lack."""
    name = modules[0]
    try:
        package = importlib.import_module(name)
        answer(version=str(getattr(package, "__version__", "")), file=getattr(package, "__file__", None))
        for name in modules[1:]:
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                if error.name != name:
                    raise
    except BaseException:
        answer(error=_traceback(), module=name)
        return
    answer(imported=True)
    if ask := _QUESTIONS.get(modules[0]):
        ask(package)


def _traceback() -> str:
    return "".join(part for part in traceback.format_exception(*sys.exc_info()) if __file__ not in part)


def _ask_torch(torch: Any) -> None:
    flags = getattr(getattr(torch, "_C", None), "_cuda_getArchFlags", str)() or ""
    answer(cuda=torch.version.cuda, hip=getattr(torch.version, "hip", None), architectures=flags.split())
    if not torch.version.cuda:
        return
    try:
        # Where CUDA cannot start, this says why, and `is_available` does not.
        torch.cuda.init()
        kinds = {torch.cuda.get_device_capability(index): index for index in range(torch.cuda.device_count())[::-1]}
        for index in kinds.values():
            total = (torch.ones(4, device=f"cuda:{index}") + 1).sum().item()
            assert total == 8, f"four times 1 + 1 gave {total} on GPU {index}"
        answer(ran=True)
    except Exception:
        answer(cuda_error=_traceback())
    try:
        torch.backends.cudnn.version()
    except Exception:
        answer(cudnn_error=_traceback())
    answer(libraries=_loaded_libraries())


def _loaded_libraries() -> dict[str, list[str]]:
    """The version and file of each that is in this process, which need not be the one that a wheel brought."""
    try:
        with open("/proc/self/maps") as maps:
            files = {match[1]: match[0] for match in _LIBRARY.finditer(maps.read())}
    except OSError:
        return {}
    return {name: [_library_version(name, file), file] for name, file in files.items()}


def _library_version(name: str, file: str) -> str:
    import ctypes

    def ask(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(ctypes.CDLL(file), function)(*arguments, ctypes.byref(value))
        return value.value

    try:
        if name == "cudart":
            number = ask("cudaRuntimeGetVersion")
            return f"{number // 1000}.{number % 1000 // 10}" if number else ""
        if name == "nccl":
            number = ask("ncclGetVersion")
            return f"{number // 10000}.{number % 10000 // 100}.{number % 100}"
        return ".".join(str(ask(f"{name}GetProperty", part)) for part in range(3))
    except (OSError, AttributeError):
        return ""


def describe_system_libraries() -> None:
    import ctypes.util

    for name in ("cudart", "cublas", "cudnn", "nccl"):
        if file := ctypes.util.find_library(name):
            _library_version(name, file)
    answer(libraries=_loaded_libraries())


def _ask_triton(package: Any) -> None:
    answer(has_jit=hasattr(package, "jit"))


def _ask_xformers(package: Any) -> None:
    # It imports all the same when its extension does not load, and keeps the reason here.
    if error := getattr(getattr(package, "_cpp_lib", None), "_cpp_library_load_exception", None):
        answer(extension_error=str(error.__cause__ or error))


_QUESTIONS = {"torch": _ask_torch, "triton": _ask_triton, "xformers": _ask_xformers}


def _stay_offline(event: str, arguments: tuple[Any, ...]) -> None:
    """Packages that look for updates or report usage as they are imported find no network."""
    sends = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    asks_a_server = event in ("socket.getaddrinfo", "socket.gethostbyname") and not re.fullmatch(
        r"None|localhost|[\d.]*|[\da-f]*:[\da-f:]*", str(arguments[0])
    )
    if sends or asks_a_server:
        raise OSError(OFFLINE)


def main(question: str, timeout: str, *arguments: str) -> None:
    sys.path[:] = [entry for entry in sys.path if not is_alias(entry)]
    # A `sitecustomize` may have called `despina.install()`, or `despina install` may have switched the environment.
    ours = ("despina.compat", SWITCH)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not type(finder).__module__.startswith(ours)]
    sys.addaudithook(_stay_offline)
    faulthandler.enable(all_threads=False)
    faulthandler.dump_traceback_later(0.9 * float(timeout))
    questions: dict[str, Any] = {
        "environment": describe_environment,
        "import": try_imports,
        "libraries": describe_system_libraries,
    }
    questions[question](*arguments)
    sys.stderr.flush()
    # A package's threads and exit handlers must not hold up the answer.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
