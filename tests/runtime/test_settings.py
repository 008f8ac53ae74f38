"""Triton's variables that stand for settings of Despina."""

import os

from despina.core import settings


def test_triton_home_moves_the_cache_and_the_dumps(monkeypatch, tmp_path):
    for variable in ("DESPINA_CACHE_DIR", "TRITON_CACHE_DIR", "DESPINA_DUMP_DIR", "TRITON_DUMP_DIR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_KERNEL_DUMP", "0")
    assert (settings.current().cache_dir, settings.current().dump_dir) == (str(tmp_path / "despina"), "")
    monkeypatch.setenv("TRITON_KERNEL_DUMP", "1")
    assert settings.current().dump_dir == os.path.join(tmp_path, ".triton", "dump")
    monkeypatch.setenv("TRITON_DUMP_DIR", "elsewhere")
    assert settings.current().dump_dir == "elsewhere"


def test_front_end_debugging_keeps_tracebacks(monkeypatch):
    monkeypatch.delenv("DESPINA_TRACEBACK", raising=False)
    monkeypatch.setenv("TRITON_FRONT_END_DEBUGGING", "1")
    assert settings.current().traceback
