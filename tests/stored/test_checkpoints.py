"""Checkpoints that `despina quantize` wrote at commit 3a46fb8 still open whole. Never write these files anew.

`logits.safetensors` holds some tokens, and the logits that each checkpoint gave for them at that commit, in FP32.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from despina import models

FOLDER = Path(__file__).parent / "checkpoints"
LOGITS = load_file(FOLDER / "logits.safetensors")
TOKENS = LOGITS.pop("tokens")


@pytest.mark.parametrize("name", LOGITS)
def test_a_stored_checkpoint_gives_the_logits_that_it_did(name):
    model, format = models.load(FOLDER / name, dtype=torch.float32, device="cpu"), name.partition("-")[2]
    torch.testing.assert_close(model(TOKENS).logits, LOGITS[name], atol=1e-4, rtol=1e-4)
    kinds = set(models.report(model).replaced.values())
    assert f"linear, {format}" in kinds and (name.startswith("llama") or f"experts, {format}" in kinds)
