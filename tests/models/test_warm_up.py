"""The matmuls that the engine compiles ahead are the ones that its steps run."""

import time

import pytest
import torch

import despina
from despina import models
from despina.core import workers
from despina.models.engine.batches import Shape
from despina.models.engine.products import products_of
from despina.ops.device import device_info
from despina.ops.gemm import ahead, launch


@pytest.fixture
def products(small):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64, "intermediate_size": 64}
    with despina.configure(target="sm_90"):
        models.optimize(model := small("qwen2", torch.bfloat16, num_hidden_layers=1, **sizes), "fp8")
        runner = models.Engine(model, cache_tokens=16, activations="fp8").runner
        yield model, list(products_of(runner.network, runner._precision, [Shape(1, 1, 1)]))


def test_a_step_plans_no_matmul_beyond_those(products, ptxas):
    model, products = products
    for product in products:
        ahead.compile_product(device_info(model.device), product)
    planned = len(launch._plans)
    models.Decoder(model, 4, activations="fp8").feed([1])
    assert len(products) == 5 and len(launch._plans) == planned


def test_a_helper_leaves_its_kernel_in_the_cache(products, ptxas, tmp_path, monkeypatch):
    model, products = products
    monkeypatch.setattr(workers, "cores", lambda: 4)
    deadline = time.monotonic() + 120
    with despina.configure(cache_dir=tmp_path), ahead.compiling(device_info(model.device), products[:1]):
        while not list(tmp_path.rglob("*.cubin")):
            assert time.monotonic() < deadline
            time.sleep(0.1)
