"""The matrix product and the experts in float64, one row at a time."""

import itertools

import torch
from torch.nn import functional

from despina import ops

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def noise(*shape, dtype=BF16, device="cpu"):
    """Rows and runs of columns differ in size, so that a scale in the wrong place shows."""
    values = torch.randn(shape) * 2.0 ** torch.randint(-1, 2, (*shape[:-1], 1))
    runs = 2.0 ** torch.randint(-1, 2, (*shape[:-1], shape[-1] // 16 + 1))
    return (values * runs.repeat_interleave(16, -1)[..., : shape[-1]] / 4).to(device, dtype)


def operand(format, *shape, dtype=BF16, device="cpu", **options):
    values = noise(*shape, dtype=dtype, device=device)
    return values if format == "dense" else ops.quantize(values, format, **options)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def exact(value):
    if isinstance(value, ops.QuantizedTensor):
        return value.to("cpu").dequantize(torch.float64)
    return value if value is None else value.cpu().double() if value.is_floating_point() else value.tolist()


def exact_activation(x, activation):
    if activation is None:
        return x
    name, interleaved = (activation, False) if isinstance(activation, str) else activation[:2]
    if name in ("relu", "gelu", "silu"):
        return getattr(functional, name)(x)
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    if name == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    return {"swiglu": functional.silu, "geglu": functional.gelu}[name](gate) * up


def exact_matmul(a, b, bias=None, *, activation=None, out_rows=None, **tensors):
    a, b, bias = exact(a), exact(b), exact(bias)
    names = "ragged_m", "ragged_k", "gather", "scatter", "gammas", "residual"
    ragged_m, ragged_k, gather, scatter, gammas, residual = (exact(tensors.get(name)) for name in names)
    if gather is not None:
        a = torch.stack([a[row] if 0 <= row < len(a) else 0 * a[0] for row in gather])
    if ragged_m is not None:
        rows = {}
        for group, (start, end) in enumerate(itertools.pairwise(ragged_m)):
            offset = 0 if bias is None else bias if bias.ndim == 1 else bias[group]
            rows |= {row: a[row] @ b[group] + offset for row in range(start, end)}
        product = torch.stack([rows.get(row, torch.zeros(b.shape[-1]).double()) for row in range(len(a))])
    else:
        parts = itertools.pairwise(ragged_k or ())
        product = a @ b if ragged_k is None else torch.stack([a[:, start:end] @ b[start:end] for start, end in parts])
        if bias is not None:
            product = product + (bias[..., None, :] if bias.ndim > 1 else bias)
    product = exact_activation(product, activation)
    if gammas is not None:
        product = product * gammas[:, None]
    if scatter is not None:
        sources = {place: row for row, place in enumerate(scatter) if ragged_m is None or row in rows}
        wanted = range(len(a) if out_rows is None else out_rows)
        nothing = 0 * product[..., 0, :]
        product = torch.stack([product[..., sources[at], :] if at in sources else nothing for at in wanted], -2)
    return product if residual is None else product + residual


def exact_moe(x, logits, gate_up, down, top_k, activation="swiglu", gate_up_bias=None, down_bias=None):
    x, logits, gate_up, down, first, second = map(exact, (x, logits, gate_up, down, gate_up_bias, down_bias))
    rows = []
    for token, scores in zip(x, logits):
        chosen = sorted(range(len(scores)), key=lambda expert: -scores[expert].item())[:top_k]
        results = []
        for expert in chosen:
            hidden = exact_activation(gate_up[expert] @ token + (0 if first is None else first[expert]), activation)
            results.append(down[expert] @ hidden + (0 if second is None else second[expert]))
        rows.append(scores[chosen].softmax(0) @ torch.stack(results))
    return torch.stack(rows)


def assert_near(got, wanted, noise=2e-5):
    """One rounding to the result's dtype, and `noise` times the largest value."""
    assert got.shape == wanted.shape
    size = wanted.detach().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
    bounds = {"rtol": 0.51 * torch.finfo(got.dtype).eps, "atol": noise * size + 1e-30}
    torch.testing.assert_close(got.detach().cpu().double(), wanted.detach(), equal_nan=True, **bounds)


def assert_right(a, b, bias=None, noise=2e-5, **options):
    got = ops.matmul(a, b, bias, **options)
    assert_near(got, exact_matmul(a, b, bias, **options), noise)
    return got
