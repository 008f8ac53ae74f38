"""Kernels of Liger, fla, xFormers and SGLang, against references in plain PyTorch."""

import importlib.util
import itertools
import os
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from checking import DEVICE, TOLERANCES, assert_near, compare, noise, sized, stand_in

DTYPES = (torch.float32, torch.bfloat16)


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def rotary_angles(positions, width):
    frequencies = 10000.0 ** -(torch.arange(0, width, 2, device=DEVICE) / width)
    return (positions[:, None] * frequencies).repeat(1, 2)


def liger_rms_norm():
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    for dtype, (rows, width) in itertools.product(DTYPES, sized([(512, 4096), (40000, 123)], [(6, 123)])):
        compare(
            lambda x, gain: LigerRMSNormFunction.apply(x, gain, 1e-6),
            lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6),
            [noise(2, rows, width, dtype=dtype), noise(width, dtype=dtype)],
        )


def liger_layer_norm():
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    for dtype, (rows, width) in itertools.product(DTYPES, sized([(512, 4096), (77, 123)], [(6, 123)])):
        compare(
            lambda x, gain, bias: LigerLayerNormFunction.apply(x, gain, bias, 1e-6),
            lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias, 1e-6),
            [noise(2, rows, width, dtype=dtype), noise(width, dtype=dtype), noise(width, dtype=dtype)],
        )


def liger_rope():
    from liger_kernel.ops.rope import LigerRopeFunction

    length, width = sized(256, 5), 128
    angles = rotary_angles(torch.arange(length, device=DEVICE), width)[None]
    cos, sin = angles.cos(), angles.sin()
    for dtype in DTYPES:
        compare(
            lambda q, k: LigerRopeFunction.apply(q, k, cos.to(q.dtype), sin.to(q.dtype)),
            lambda q, k: (rotate_halves(q, cos, sin), rotate_halves(k, cos, sin)),
            [noise(2, length, heads, width, dtype=dtype).transpose(1, 2) for heads in (12, 4)],
        )


def liger_swiglu():
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    for dtype in DTYPES:
        inputs = [noise(*sized((2, 128, 11008), (2, 3, 431)), dtype=dtype) for _ in range(2)]
        compare(LigerSiLUMulFunction.apply, lambda gate, up: F.silu(gate) * up, inputs)


def random_labels(count, vocabulary):
    labels = torch.randint(vocabulary, (count,), device=DEVICE)
    labels[::5] = -100
    return labels


def liger_cross_entropy():
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    count, vocabulary = sized((256, 50257), (8, 1003))
    labels = random_labels(count, vocabulary)
    for dtype in DTYPES:
        compare(
            lambda logits: LigerCrossEntropyFunction.apply(logits, labels, None, -100, 0.0, 0.1)[0],
            lambda logits: F.cross_entropy(logits, labels, label_smoothing=0.1),
            [noise(count, vocabulary, dtype=dtype)],
        )


def liger_fused_linear_cross_entropy():
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    count, width, vocabulary = sized((512, 512, 32000), (12, 32, 300))
    labels = random_labels(count, vocabulary)
    for dtype in DTYPES:
        compare(
            lambda x, weight: LigerFusedLinearCrossEntropyFunction.apply(x, weight, labels)[0],
            lambda x, weight: F.cross_entropy(x @ weight.T, labels),
            [noise(count, width, dtype=dtype), noise(vocabulary, width, dtype=dtype) / width**0.5],
        )


def recurrence(q, k, v, decay, beta=None):
    """Linear attention, token by token. With `beta` it follows the delta rule."""
    state, outputs = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3]), []
    for step in range(q.shape[1]):
        key, value = k[:, step, :, :, None], v[:, step, :, None, :]
        state = state * decay[:, step, :, :, None].exp()
        if beta is not None:
            value = beta[:, step, :, None, None] * (value - (key * state).sum(-2, keepdim=True))
        state = state + key * value
        outputs.append((q[:, step, :, :, None] * state).sum(-2) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, dim=1)


def fla_gla():
    from fla.ops.gla import chunk_gla

    shape = sized((2, 300, 4, 128), (1, 80, 1, 64))
    inputs = [noise(*shape, dtype=torch.bfloat16) for _ in range(3)] + [F.logsigmoid(noise(*shape)) / 16]
    compare(lambda *tensors: chunk_gla(*tensors)[0], recurrence, inputs)


def fla_gated_delta_rule():
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    shape = sized((2, 300, 4, 128), (1, 80, 1, 64))
    q, k, v = (F.normalize(noise(*shape), dim=-1).bfloat16() for _ in range(3))
    compare(
        lambda *tensors: chunk_gated_delta_rule(*tensors)[0],
        lambda q, k, v, decay, beta: recurrence(q, k, v, decay[..., None], beta),
        [q, k, v, F.logsigmoid(noise(*shape[:3])) / 16, noise(*shape[:3]).sigmoid().bfloat16()],
    )


def xformers_rmsnorm():
    import xformers
    from xformers.ops.rmsnorm import rms_norm, rms_norm_add

    assert xformers._is_triton_available(), "xFormers did not find its Triton"
    for dtype in DTYPES:
        x, y, gain = (noise(*shape, dtype=dtype) for shape in [(sized(300, 3), 5000)] * 2 + [(5000,)])
        for label, source, found in [("norm", x, rms_norm(x, gain)), ("add", x + y, rms_norm_add(x.clone(), y, gain))]:
            assert_near(label, found, F.rms_norm(source.float(), (5000,), gain.float(), 1e-6), TOLERANCES[dtype])


def xformers_rope_padded():
    # The real class of masks comes from a package of compiled kernels. Only its sequence lengths are read.
    stand_in("xformers.ops.fmha.attn_bias", BlockDiagonalCausalWithOffsetPaddedKeysMask=object)
    from xformers.ops.rope_padded import rope_padded

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    # Two sequences, padded to 16 keys, get 3 and 2 new tokens, and then have 7 and 10.
    queries = SimpleNamespace(seqstart_py=[0, 3, 5], seqstart=integers(0, 3, 5), max_seqlen=3)
    keys = SimpleNamespace(seqstart_py=[0, 16, 32], seqstart=integers(0, 16, 32), seqlen=integers(7, 10))
    positions, slots = integers(4, 5, 6, 8, 9), integers(4, 5, 6, 24, 25)
    angles = rotary_angles(positions, 128)[:, None]
    for dtype in DTYPES:
        q, k, v = (noise(1, 5, heads, 128, dtype=dtype) for heads in (8, 2, 2))
        caches = [k.new_zeros(1, 32, 2, 128) for _ in range(2)]
        rotated = rope_padded(q, k, v, *caches, SimpleNamespace(q_seqinfo=queries, k_seqinfo=keys), adjacents=False)
        expected = [torch.zeros(1, 32, 2, 128, device=DEVICE) for _ in range(2)]
        expected[0][:, slots], expected[1][:, slots] = rotate_halves(k, angles.cos(), angles.sin()), v.float()
        assert_near("queries", rotated, rotate_halves(q, angles.cos(), angles.sin()), TOLERANCES[dtype])
        assert_near("cache", torch.stack(caches), torch.stack(expected), TOLERANCES[dtype])


def xformers_tiled_matmul():
    # The public function uses PyTorch on cards other than SM80, so the kernel's launcher is called.
    from xformers.ops._triton.tiled_matmul_kernels import _launch_triton_matmul

    ms, ns, ks = sized(([512, 200], [256, 128, 72], [384, 136]), ([48, 20], [32, 16, 8], [64, 24]))
    a, b, out = (
        [[noise(height, width, dtype=torch.bfloat16) for width in widths] for height in heights]
        for heights, widths in [(ms, ks), (ks, ns), (ms, ns)]
    )
    _launch_triton_matmul(a, b, out, ms, ns, ks)
    left, right, found = (torch.cat([torch.cat(row, dim=1) for row in tiles]).float() for tiles in (a, b, out))
    assert_near("product", found, left @ right, TOLERANCES[torch.bfloat16])


def import_sglang_decode():
    """Without the packages' `__init__` files and two modules of utilities, which import a whole server."""
    (root,) = importlib.util.find_spec("sglang").submodule_search_locations
    for package in ("", ".srt", ".kernels", ".kernels.ops", ".kernels.ops.attention"):
        stand_in(f"sglang{package}", __path__=[os.path.join(root, *package.split("."))])
    other_vendors = dict.fromkeys(("is_hip", "is_gfx95_supported", "is_gfx1250_supported"), lambda: False)

    def count_cores(index):
        return torch.cuda.get_device_properties(index).multi_processor_count

    stand_in("sglang.srt.utils", get_device_core_count=count_cores, **other_vendors)
    platform = SimpleNamespace(is_cuda=DEVICE == "cuda", is_hip=False)
    stand_in("sglang.kernels.spec", PlatformInfo=SimpleNamespace(detect=lambda: platform))
    return importlib.import_module("sglang.kernels.ops.attention.decode_attention")


def sglang_decode_attention():
    decode, splits, width = import_sglang_decode().decode_attention_fwd, 64, 128
    batches = sized([[8192, 1, 777, 4000], [5000]], [[150, 1]])
    for lengths, (heads, key_heads) in itertools.product(batches, sized([(32, 8), (8, 8)], [(4, 1), (1, 1)])):
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
        pages = torch.randperm(sum(lengths), device=DEVICE)
        q = noise(len(lengths), heads, width, dtype=torch.bfloat16)
        k, v = (noise(sum(lengths), key_heads, width, dtype=torch.bfloat16) for _ in range(2))
        out, partial, masses = torch.empty_like(q), noise(*q.shape[:2], splits, width), noise(*q.shape[:2], splits)
        counts = torch.full_like(starts[1:], splits)
        decode(q, k, v, out, starts, pages, partial, masses, counts, splits, width**-0.5, 1.0, 1.0)
        for index, own in enumerate(pages.split(lengths)):
            keys, values = (cache[own].float().repeat_interleave(heads // key_heads, dim=1) for cache in (k, v))
            weights = (torch.einsum("hd,thd->ht", q[index].float(), keys) * width**-0.5).softmax(-1)
            assert_near(
                f"request {index}", out[index], torch.einsum("ht,thd->hd", weights, values), TOLERANCES[q.dtype]
            )


CASES = {
    case.__name__.replace("_", "-"): case
    for case in (
        fla_gla,
        fla_gated_delta_rule,
        liger_rms_norm,
        liger_layer_norm,
        liger_rope,
        liger_swiglu,
        liger_cross_entropy,
        liger_fused_linear_cross_entropy,
        xformers_rmsnorm,
        xformers_rope_padded,
        xformers_tiled_matmul,
        sglang_decode_attention,
    )
}
