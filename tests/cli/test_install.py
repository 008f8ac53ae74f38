"""`despina install` and `despina uninstall`, in a virtual environment of the test's own."""

import os
import pathlib
import subprocess
import sys
import sysconfig
import venv

import pytest

import despina

WHICH = "import importlib.metadata as m, triton; print(hasattr(triton, '__despina__'), m.version('triton'))"


class Environment:
    """It has a package named `triton`, and borrows Despina and what that needs from this process."""

    def __init__(self, root):
        venv.create(root, symlinks=os.name == "posix")
        scheme = "nt" if os.name == "nt" else "posix_prefix"
        paths = sysconfig.get_paths(scheme, vars={"base": root, "platbase": root})
        self.root, self.site = root, pathlib.Path(paths["purelib"])
        self.executable = pathlib.Path(paths["scripts"], "python")
        borrowed = [os.path.dirname(despina.__path__[0]), *(path for path in sys.path if path.endswith("-packages"))]
        (self.site / "borrowed.pth").write_text("\n".join(borrowed))
        (self.site / "triton.py").write_text("")
        (self.site / "triton-1.0.dist-info").mkdir()
        (self.site / "triton-1.0.dist-info" / "METADATA").write_text("Name: triton\nVersion: 1.0\n")

    def python(self, *arguments, status=0, **variables):
        inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "DESPINA_ALIAS")}
        command = [self.executable, "-B", *arguments]
        done = subprocess.run(command, env=inherited | variables, cwd=self.root, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return (done.stdout + done.stderr).strip()

    def files(self):
        return {path: path.read_bytes() for path in self.site.rglob("*") if path.is_file()}


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_an_environment_is_switched_and_switched_back(environment):
    before = environment.files()
    environment.python("-m", "despina", "install")
    assert before.items() < environment.files().items()
    assert environment.python("-I", "-c", WHICH) == "True 3.8.0"
    assert environment.python("-c", WHICH, DESPINA_ALIAS="0") == "False 1.0"
    assert "Removed" in environment.python("-m", "despina", "uninstall")
    assert environment.files() == before and environment.python("-c", WHICH) == "False 1.0"
    assert "nothing to undo" in environment.python("-m", "despina", "uninstall")


def test_the_switch_is_light_hidden_from_installers_and_harmless_without_despina(environment):
    modules = "import sys; print(*sys.modules)"
    before = set(environment.python("-c", modules).split())
    environment.python("-m", "despina", "install")
    assert set(environment.python("-c", modules).split()) - before == {"_despina_alias"}
    as_pip_asks = "import importlib.metadata as m, sys; print(*(d.version for p in sys.path for d in m.distributions("
    as_pip_asks += "name='triton', path=[p])))"
    versions = environment.python("-c", as_pip_asks).split()
    assert versions[0] == "1.0" and "3.8.0" not in versions
    (environment.site / "borrowed.pth").unlink()
    assert environment.python("-c", WHICH) == "False 1.0"


def test_a_place_that_python_would_not_read_is_refused(environment):
    assert "leave out --user" in environment.python("-m", "despina", "install", "--user", status=2)
