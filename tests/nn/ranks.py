"""One of two Gloo ranks. It saves, for each scenario, what it computed and its share of one process's result."""

import datetime
import pathlib
import sys
import traceback

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from despina import nn
from despina.nn.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling
from despina.ops import OperandError

RANK, FOLDER = int(sys.argv[1]), pathlib.Path(sys.argv[2])
RECIPES = {
    "exact": None,
    "delayed": DelayedScaling(margin=1),
    "current": Float8CurrentScaling(),
    "mxfp8": MXFP8BlockScaling(),
}


def built(kind, *sizes, **options):
    torch.manual_seed(0)
    return kind(*sizes, device="cpu", **options)


def own(x, axis=0):
    return x.chunk(2, axis)[RANK]


def whole(x):
    return x


def step(module, x, gradient, recipe, is_alone):
    module.zero_grad()
    x = x.clone().requires_grad_()
    with nn.autocast(recipe is not None, recipe=recipe, amax_reduction_group=ALONE if is_alone else dist.group.WORLD):
        out = module(x)
    out.backward(gradient)
    nn.reduce_replicated_gradients(module, None if is_alone else dist.group.WORLD)
    parameters = getattr(module, "module", module).named_parameters()
    return {"out": out.detach(), "x": x.grad, **{name: parameter.grad for name, parameter in parameters}}


def compared(alone, shared, recipe, of_input=whole, of_output=whole, of_gradient=None, shape=(64, 64)):
    """Two steps, the second with delayed scales. Each rank's weights say which rows or columns it holds."""
    torch.manual_seed(1)
    for _ in range(2):
        x, gradient = torch.randn(shape), torch.randn(shape)
        expected = step(alone, x, gradient, recipe, True)
        got = step(shared, of_input(x), of_output(gradient), recipe, False)
    expected |= {"out": of_output(expected["out"]), "x": of_input(expected["x"])}
    for name, _ in alone.named_parameters():
        got[name], expected[name] = (of_gradient or sharded)(name, got[name], expected[name])
    return got, expected


def sharded(name, got, expected):
    if got.shape == expected.shape:
        return got, expected
    axis = int(len(got) == len(expected))
    halves = 2 if "fc1_" in name else 1
    return got, torch.cat([own(half, axis) for half in expected.chunk(halves, axis)], axis)


def linear(mode, sequence, recipe):
    options = {"tp_group": dist.group.WORLD, "parallel_mode": mode, "sequence_parallel": sequence}
    tokens, features = own if sequence else whole, lambda x: own(x, -1)
    ends = (tokens, features) if mode == "column" else (features, tokens)
    return compared(built(nn.Linear, 64, 64), built(nn.Linear, 64, 64, **options), recipe, *ends)


def transformer(sequence, fused):
    sizes, tokens = (64, 32, 8, 4, 1e-5, 0, 0), own if sequence else whole
    options = {"activation": "swiglu", "qk_norm_type": "RMSNorm", "fuse_qkv_params": fused, "bias": fused}
    ranks = {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": sequence}
    layers = built(nn.TransformerLayer, *sizes, **options), built(nn.TransformerLayer, *sizes, **options, **ranks)
    return compared(*layers, None, tokens, tokens, shape=(6, 2, 64))


def gathered_norm():
    """The group is given after the layer is built."""
    options = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
    ranks = {"tp_size": 2, "parallel_mode": "column", "sequence_parallel": True}
    layers = built(nn.LayerNormLinear, 64, 8, **options), built(nn.LayerNormLinear, 64, 8, **options, **ranks)
    layers[1].set_tensor_parallel_group(dist.group.WORLD)
    for layer in layers:
        layer.register_forward_hook(lambda layer, inputs, outputs: outputs[1])
    return compared(*layers, None, own, whole, lambda name, got, expected: (got, expected))


def experts(recipe, is_lopsided=False):
    def of_gradient(name, got, expected):
        if name == "router_weight":
            dist.all_reduce(got)
        return got, expected if name == "router_weight" else own(expected)

    layers = [
        built(nn.MixtureOfExperts, 64, 16, 4, bias=True, expert_group=group) for group in (None, dist.group.WORLD)
    ]
    for layer in layers if is_lopsided else ():
        # Ties go to experts 0 and 1, so rank 1 gets no token.
        torch.nn.init.zeros_(layer.router_weight)
    return compared(*layers, recipe, own, own, of_gradient)


def data_parallel(kind, recipe):
    layer = built(nn.LayerNormMLP, 64, 32)
    layer = (
        DistributedDataParallel(layer) if kind == "ddp" else fully_shard(layer, mesh=MESH, reshard_after_forward=True)
    )

    def of_gradient(name, got, expected):
        return 2 * (got if kind == "ddp" else got.full_tensor()), expected

    return compared(built(nn.LayerNormMLP, 64, 32), layer, recipe, own, own, of_gradient)


def experts_as_replicas(kind):
    """It is refused. DDP that ignores the experts is not."""
    layer = built(nn.MixtureOfExperts, 8, 8, 2, expert_group=dist.group.WORLD)
    if kind == "ignored":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["fc1.weight", "fc2.weight"])
    is_refused = False
    try:
        wrapped = fully_shard(layer, mesh=MESH) if kind == "fsdp2" else DistributedDataParallel(layer)
        wrapped(torch.ones(2, 8)).sum().backward()
    except OperandError as error:
        is_refused = "hold different experts" in str(error)
    return torch.tensor(is_refused), torch.tensor(kind != "ignored")


def amax_reduction(reduces):
    layer = built(nn.Linear, 4, 4)
    for amax in (1.0, 4.0 + 4 * RANK):
        with nn.autocast(recipe=DelayedScaling(reduce_amax=reduces)):
            out = layer(torch.full((2, 4), amax))
        out.backward(torch.full_like(out, amax))
    histories = layer.scale_state.histories
    found = torch.stack((histories["forward"].scales[0] * 448, histories["backward"].scales[0] * 57344))
    return found, torch.full((2,), 8.0 if reduces else 4.0 + 4 * RANK)


def cross_entropy():
    torch.manual_seed(0)
    logits, targets = torch.randn(4, 10, requires_grad=True), torch.tensor([0, 9, -100, 5])
    part = own(logits.detach(), 1).requires_grad_()
    expected = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1)
    got = nn.parallel_cross_entropy(part, targets, 0.1, True, dist.group.WORLD)
    (got + expected).backward()
    return {"loss": got.detach(), "logits": part.grad}, {"loss": expected.detach(), "logits": own(logits.grad, 1)}


def sharded_adam():
    """FSDP2 allocates a layer from the meta device, and keeps its shards in high precision."""
    with nn.quantized_model_init():
        shared = fully_shard(nn.Linear(8, 8, device="meta"), mesh=MESH)
    shared.reset_parameters()
    alone = built(nn.Linear, 8, 8)
    alone.weight.data = shared.weight.full_tensor()
    for layer, kind, options in (alone, torch.optim.Adam, {}), (shared, nn.optimizers.FusedAdam, {"master_weights": 1}):
        optimizer = kind(layer.parameters(), 0.1, **options)
        for _ in range(2):
            layer(torch.eye(8)).square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    return shared.weight.full_tensor().detach(), alone.weight.detach()


def scenarios():
    for name, recipe in RECIPES.items():
        for mode in ("column", "row"):
            yield f"{mode} {name}", linear, mode, False, recipe
            yield f"{mode} sequence {name}", linear, mode, True, recipe
        for kind in ("ddp", "fsdp2"):
            yield f"{kind} {name}", data_parallel, kind, recipe
    yield "transformer tensor", transformer, False, True
    yield "transformer sequence", transformer, True, True
    yield "transformer split", transformer, True, False
    yield "gathered norm", gathered_norm
    yield "cross entropy", cross_entropy
    yield "sharded adam", sharded_adam
    yield "experts exact", experts, None
    yield "experts mxfp8", experts, RECIPES["mxfp8"]
    yield "experts idle", experts, RECIPES["mxfp8"], True
    for kind in ("ddp", "fsdp2", "ignored"):
        yield f"experts {kind}", experts_as_replicas, kind
    yield "amax reduced", amax_reduction, True
    yield "amax local", amax_reduction, False


store = dist.FileStore(str(FOLDER / "store"), 2)
dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=datetime.timedelta(seconds=60))
ALONE, MESH = [dist.new_group([rank]) for rank in range(2)][RANK], init_device_mesh("cpu", (2,))
results = {}
for name, scenario, *arguments in scenarios():
    try:
        results[name] = scenario(*arguments)
    except Exception:
        results[name] = traceback.format_exc()
torch.save(results, FOLDER / f"{RANK}.pt")
dist.barrier()
dist.destroy_process_group()
