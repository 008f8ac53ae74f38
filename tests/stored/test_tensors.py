"""Quantised tensors that commit 3a46fb8 stored still open, with the values that it gave. Never write them anew.

A tensor's name is "format and options/layout", and then "/transposed" if it is a transposed view.
"""

import pathlib

import pytest
import torch
from torch.utils import _pytree as pytree

from despina import ops

FOLDER = pathlib.Path(__file__).parent / "tensors"


def stored(name):
    with torch.serialization.safe_globals([ops.QuantizedTensor]):
        return torch.load(FOLDER / f"{name}.pt", weights_only=True)


def from_pytree(entry):
    leaves, structure = entry
    return pytree.tree_unflatten(leaves, pytree.treespec_loads(structure))


OPENERS = {
    "pickled": lambda tensor: tensor,
    "flattened": lambda entry: ops.QuantizedTensor.unflatten(*entry),
    "pytrees": from_pytree,
}


@pytest.mark.parametrize("form", OPENERS)
def test_every_format_and_layout_opens(form):
    values, opened = stored("values"), set()
    for name, entry in stored(form).items():
        options, layout, *transposed = name.split("/")
        tensor = OPENERS[form](entry)
        expected = values[options].mT if transposed else values[options]
        assert tensor.layout == layout.replace("auto", "plain"), name
        torch.testing.assert_close(tensor.dequantize(), expected, rtol=0, atol=0, msg=name)
        opened |= {tensor.format, tensor.layout}
    assert opened == {"fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4", "plain", "fragments", "swizzled"}


@pytest.mark.parametrize("backend", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("options", ["mxfp4", "nvfp4", "int4 asymmetric"])
def test_the_kernels_read_stored_fragments(backend, options):
    weight, values = stored("pickled")[f"{options}/fragments"], stored("values")[options]
    identity = torch.eye(values.shape[1], dtype=values.dtype, device=backend.device)
    torch.testing.assert_close(ops.linear(identity, weight.to(backend.device)).cpu(), values.T, rtol=2**-7, atol=0)


def test_the_state_dict_of_an_optimised_model_loads():
    transformers = pytest.importorskip("transformers")
    from despina import models

    for name, entry in stored("models").items():
        family, format = name.split()
        config = transformers.AutoConfig.for_model(family, **entry["config"])
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        models.optimize(model, format)
        model.load_state_dict(entry["state_dict"])
        with torch.no_grad():
            logits = model(torch.arange(6)[None]).logits
        torch.testing.assert_close(logits, entry["logits"], rtol=1e-3, atol=1e-3, msg=name)
