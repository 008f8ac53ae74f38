"""Attention in float64, written out one sequence at a time, and problems to compare with it."""

import math

import torch

from despina import ops

TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3, torch.float32: 2e-5}


def noise(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype)


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def moved(keywords, device):
    return {name: x.to(device) if hasattr(x, "to") else x for name, x in keywords.items()}


def assert_near(got, expected, tolerance, what="result"):
    """By the norm of each token's part, so that one wrong row cannot hide among many right ones."""
    got, expected = got.detach().cpu().double(), expected.detach().double()
    assert got.shape == expected.shape, what
    infinite = expected.isinf()
    assert torch.equal(got[infinite], expected[infinite]), what
    if expected.numel():
        errors, sizes = (x.masked_fill(infinite, 0).norm(dim=-1) for x in (got - expected, expected))
        worst = (errors / (sizes + sizes.square().mean().sqrt() + 1e-3)).max()
        assert worst <= tolerance, f"{what} is off by {worst:.2e}"


def _spans(offsets, lengths, count, tokens):
    """Each sequence's row of the batch, and its tokens there."""
    for at in range(count):
        start, stop = (0, tokens) if offsets is None else offsets[at : at + 2].tolist()
        yield (at if offsets is None else 0), slice(start, stop if lengths is None else start + int(lengths[at]))


def exact_attention(q, k, v, *, causal=False, scale=None, window=None, align="bottom_right", kept=None, **more):
    """The output and the log-sum-exp. `kept` is dropout's mask over [batch, heads, queries, keys]."""
    batch, tokens, heads, dim = q.shape
    q, k, v = (x.double().repeat_interleave(heads // x.shape[2], 2) for x in (q, k, v))
    out = torch.zeros(batch, tokens, heads, v.shape[3], dtype=torch.float64)
    lse = torch.full((batch, heads, tokens), -math.inf, dtype=torch.float64)
    count = len(more["query_offsets"]) - 1 if "query_offsets" in more else batch
    queries = _spans(more.get("query_offsets"), more.get("query_lengths"), count, tokens)
    keys = _spans(more.get("key_offsets"), more.get("key_lengths"), count, k.shape[1])
    left, right = (math.inf if side in (None, -1) else side for side in window or (None, None))
    for number, ((row, own), (_, seen)) in enumerate(zip(queries, keys)):

        def part(tensor, row=row, own=own, seen=seen):
            return tensor.expand(batch, heads, tokens, k.shape[1])[row, :, own, seen]

        scores = torch.einsum("qhd,khd->hqk", q[row, own], k[row, seen]) * (dim**-0.5 if scale is None else scale)
        rows, columns = scores.shape[1:]
        ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows) * (align == "bottom_right")
        if "softcap" in more:
            scores = more["softcap"] * (scores / more["softcap"]).tanh()
        if "alibi_slopes" in more:
            scores = scores - more["alibi_slopes"].expand(count, heads)[number, :, None, None].double() * ahead.abs()
        if "bias" in more:
            scores = scores + part(more["bias"])
        visible = (ahead >= -left) & (ahead <= (0 if causal else right)) & (scores > -math.inf)
        visible = visible & part(more["mask"]) if "mask" in more else visible
        # The largest score cancels out. It is only subtracted to keep the exponentials finite.
        peak = torch.cat([scores.masked_fill(~visible, 0), scores.new_zeros(heads, rows, 1)], -1).amax(-1).detach()
        weights = (scores.masked_fill(~visible, -math.inf) - peak[..., None]).exp()
        mass = weights.sum(-1) + ((more["sinks"].double()[:, None] - peak).exp() if "sinks" in more else 0)
        divisor = mass.masked_fill(mass == 0, 1)
        weights = weights if kept is None else weights * part(kept) / (1 - more["dropout"])
        out[row, own] = torch.einsum("hqk,khd->qhd", weights / divisor[..., None], v[row, seen])
        lse[row, :, own] = (peak + divisor.log()).masked_fill(mass == 0, -math.inf)
    return out, lse


def inputs(batch, queries, keys, heads, key_heads, dim, dtype, value_dim=None):
    torch.manual_seed(0)
    shapes = (queries, heads, dim), (keys, key_heads, dim), (keys, key_heads, value_dim or dim)
    return {name: noise(batch, *shape, dtype=dtype) for name, shape in zip("qkv", shapes)}


def dropout_mask(device, q, k, dropout, seed, **more):
    """Found on `device` from the operator itself: with equal scores and one-hot values, the output is the mask."""
    (batch, _, heads, _), keys = q.shape, k.shape[1]
    lengths = {name: x.to(device) for name, x in more.items() if name.endswith(("lengths", "offsets"))}
    q, k = (torch.zeros(*x.shape[:2], heads, 16, device=device) for x in (q, k))
    parts = []
    for columns in torch.eye(keys, device=device).split(256, 1):
        v = columns[None, :, None].expand(batch, -1, heads, -1)
        parts.append(ops.attention(q, k, v, dropout=dropout, seed=seed, **lengths).cpu())
    return torch.cat(parts, -1).transpose(1, 2) > 0


def check_attention(device, given, backward=True, kept=None):
    """Compares the output, the log-sum-exp and every gradient."""
    tolerance = TOLERANCES[given["q"].dtype]
    learned = [name for name in ("q", "k", "v", "bias", "sinks") if name in given and backward]
    ours = moved(given, device) | {name: given[name].to(device).detach().requires_grad_() for name in learned}
    exact = given | {name: given[name].double().requires_grad_() for name in learned}
    got, expected = ops.attention(**ours, return_lse=True), exact_attention(**exact, kept=kept)
    assert got[0].dtype == given["q"].dtype
    assert_near(got[0], expected[0], tolerance, "the output")
    assert_near(got[1], expected[1], 1e-4, "the log-sum-exp")
    if backward:
        upstream = [noise(*x.shape, dtype=x.dtype) for x in got]
        gradients = torch.autograd.grad(got, [ours[name] for name in learned], [x.to(device) for x in upstream])
        wanted = torch.autograd.grad(expected, [exact[name] for name in learned], [x.double() for x in upstream])
        for name, gradient, right in zip(learned, gradients, wanted):
            assert gradient.dtype == given[name].dtype
            assert_near(gradient, right, 2 * tolerance, f"the gradient of {name}")
