"""The adapters for PyTorch say so when a release has moved what they adapt."""

import importlib
import warnings
from types import ModuleType

import pytest

from despina import DespinaWarning
from despina.compat import pytorch


@pytest.mark.parametrize("name", pytorch.ADAPTERS)
def test_a_place_that_has_moved_is_reported(name, tmp_path):
    module = ModuleType(name)
    module.__path__ = [str(tmp_path / "_inductor")]
    with pytest.warns(DespinaWarning, match="which Despina adapts"):
        pytorch.ADAPTERS[name](module)


@pytest.mark.parametrize("name", pytorch.ADAPTERS)
def test_this_pytorch_has_every_place(name, monkeypatch):
    copy = ModuleType(name)
    vars(copy).update(vars(importlib.import_module(name)))
    if tuner := getattr(copy, "CachingAutotuner", None):
        monkeypatch.setattr(copy, "CachingAutotuner", type("CachingAutotuner", (tuner,), {}))
    with warnings.catch_warnings():
        warnings.simplefilter("error", DespinaWarning)
        pytorch.ADAPTERS[name](copy)
