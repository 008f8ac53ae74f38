"""The public functions: attention and its backward pass, and the two operators on a KV cache."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from despina.ops.checks import FLOATS, INDICES, OperandError, check_choice, check_shape, check_tensor, common_device
from despina.ops.flash_attention import checks, custom_ops
from despina.ops.flash_attention.problem import FP8, Problem
from despina.ops.quantization.tensor import QuantizedTensor
from despina.ops.replay import replayed

# What `paged_attention` calls the fields of a `Problem`.
_PAGED_NAMES = {
    "k": "k_cache",
    "v": "v_cache",
    "table": "block_table",
    "key_lengths": "lengths",
    "key_offsets": "table_offsets",
}


@replayed
def attention(
    q: torch.Tensor | QuantizedTensor,
    k: torch.Tensor | QuantizedTensor,
    v: torch.Tensor | QuantizedTensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: checks.Window | None = None,
    align: str = "bottom_right",
    bias: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: torch.Tensor | int | None = None,
    query_lengths: torch.Tensor | None = None,
    key_lengths: torch.Tensor | None = None,
    query_offsets: torch.Tensor | None = None,
    key_offsets: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T + bias) @ v` for each head, on [batch, tokens, heads, dim].

    `k` and `v` may have fewer heads than `q`, and `v` another head size. `align` says whether the first query stands
    at the first key ("top_left") or the last at the last, for `causal`, `window` and ALiBi. `window` is (left, right),
    both inclusive. `bias` and `mask` (True attends) broadcast to [batch, heads, queries, keys]. `sinks` holds one more
    logit for each head, which has no value.

    `*_lengths` give the tokens that count in each sequence. With `*_offsets`, [sequences + 1], the sequences lie end to
    end in [tokens, heads, dim]. A query that is padding, or sees no key, gives zeros.

    With `return_lse`, each row's log-sum-exp follows the output, as FP32 [batch, heads, queries].
    """
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    problem = _problem(
        q,
        k,
        v,
        causal=causal,
        scale=scale,
        window=window,
        align=align,
        bias=bias,
        mask=mask,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        softcap=softcap,
        dropout=dropout,
        seed=seed,
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
    )
    out, lse = custom_ops.attend(problem, paged=False)
    if len(q.shape) == 3:
        out, lse = out[0], lse[0]
    return (out, lse) if return_lse else out


# The options that `attention_backward` shares, with their defaults.
_OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(attention).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "return_lse"
}


@replayed
def attention_backward(
    out_gradient: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    **options: Any,
) -> tuple[torch.Tensor | None, ...]:
    """The gradients of `q`, `k`, `v`, `bias` and `sinks`, given the results of `attention` with the same options.

    Autograd needs no such call. It is for a forward pass that autograd did not see, such as one in FP8. A `bias` gets
    a gradient only if it requires one.
    """
    if options.get("dropout") and options.get("seed") is None:
        raise OperandError("the backward pass must drop what the forward pass did; give both the same `seed`")
    problem = _problem(q, k, v, **{**_OPTIONS, **options})
    batch, tokens, heads, _ = problem.q.shape
    results = {"out_gradient": out_gradient, "out": out}
    for name, given in results.items():
        results[name] = checks.as_batch(name, given, (problem.dtype,), problem.query_offsets is not None)
        check_shape(name, results[name].shape, (batch, tokens, heads, problem.v.shape[3]), "like the output")
    check_tensor("lse", lse, (torch.float32,))
    lse = lse[None] if lse.dim() == 2 else lse
    check_shape("lse", lse.shape, (batch, heads, tokens), "[batch, heads, queries]")
    common_device(q=problem.q, lse=lse, **results)
    bias = options.get("bias")
    learned = (q, k, v, bias if bias is not None and bias.requires_grad else None, problem.sinks)
    with torch.no_grad():
        found = custom_ops.attention_backward(
            results["out_gradient"], None, results["out"], lse, learned[3] is not None, *problem
        )
    return tuple(None if x is None else gradient.view(x.shape) for x, gradient in zip(learned, found))


@replayed
def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    lengths: torch.Tensor | None,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: checks.Window | None = None,
    mask: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    query_offsets: torch.Tensor | None = None,
    table_offsets: torch.Tensor | None = None,
    splits: int | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of each sequence's newest tokens, `q`, to caches of [pages, page size, key heads, dim], read in place.

    `q` is [sequences, tokens, heads, dim], or with `query_offsets` [tokens, heads, dim]. `block_table` lists the pages
    of each sequence: in its rows, or end to end in one vector that `table_offsets` divides. Without a table, sequence
    i has page i. `lengths` count the keys, those of `q`'s own tokens included; None means that every page is full.

    `k_scale` and `v_scale` dequantise an FP8 cache. `splits` programs share the keys of each sequence. The other
    arguments are `attention`'s. There is no gradient.
    """
    queries = checks.as_batch("q", q, FLOATS, packed=query_offsets is not None)
    _check_caches(k_cache, v_cache, q.dtype)
    checks.check_heads(queries, k_cache, v_cache, "k_cache", "v_cache")
    left, right = checks.reach(causal, window)
    problem = Problem(queries, k_cache, v_cache, query_offsets=checks.offsets("query_offsets", query_offsets, None))
    sequences = problem.sequences
    _check_table(block_table, k_cache, sequences, flat=table_offsets is not None)
    if mask is not None and query_offsets is not None:
        raise OperandError("a `mask` needs `q` as [sequences, tokens, heads, dim]; leave out `query_offsets`")
    if block_table is None and query_offsets is not None:
        block_table = torch.arange(sequences, dtype=torch.int32, device=q.device)[:, None]
    problem = problem._replace(
        sinks=sinks,
        mask=mask,
        slopes=alibi_slopes,
        key_offsets=checks.offsets("table_offsets", table_offsets, sequences),
        key_lengths=checks.one_for_each("lengths", lengths, sequences, "[sequences]"),
        table=block_table,
        k_scale=checks.cache_scale("k_scale", k_scale, k_cache),
        v_scale=checks.cache_scale("v_scale", v_scale, v_cache),
        scale=scale,
        left=left,
        right=right,
        softcap=softcap,
        splits=splits,
        dtype=q.dtype,
    )
    problem = checks.completed(problem)
    checks.check_devices(problem, **_PAGED_NAMES)
    out, lse = custom_ops.attend(problem, paged=True)
    if q.dim() == 3:
        out, lse = out[0], lse[0]
    return (out, lse) if return_lse else out


@replayed
def append_to_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    *,
    slots: torch.Tensor | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
) -> None:
    """Writes new keys and values, [sequences, tokens, key heads, dim], into their caches.

    They follow the `lengths` tokens that each sequence had before, which this leaves for the caller to advance. Or
    `slots` gives `page * page size + position` for each token, and then the sequence axis is optional. An FP8 cache
    receives `k / k_scale`, saturated.

    A negative slot is padding, and so is a sequence whose row of the table is all negative. Any other token that has no
    place in the cache is an error.
    """
    if (slots is None) == (lengths is None) or (slots is not None and block_table is not None):
        raise OperandError("give either `slots`, or `lengths` with an optional `block_table`, to say where tokens go")
    keys, values = (
        checks.as_batch(name, x, FLOATS, packed=slots is not None and getattr(x, "ndim", 4) == 3)
        for name, x in (("k", k), ("v", v))
    )
    _check_caches(k_cache, v_cache, None)
    check_shape("v_cache", v_cache.shape, (*k_cache.shape[:3], None), "like `k_cache` on all but the last axis")
    check_shape("k", keys.shape, (None, None, *k_cache.shape[2:]), "tokens with the heads and dim of `k_cache`")
    check_shape("v", values.shape, (*keys.shape[:2], *v_cache.shape[2:]), "`k`'s tokens with the heads of `v_cache`")
    if slots is None:
        _check_table(block_table, k_cache, keys.shape[0], flat=False)
    else:
        check_tensor("slots", slots, INDICES)
        if slots.numel() != keys.shape[0] * keys.shape[1]:
            raise OperandError(
                f"`slots` has shape {list(slots.shape)}, and `k` has {list(k.shape)}; give one per token"
            )
    given = {
        "k": keys.detach(),
        "v": values.detach(),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_table": block_table,
        "lengths": checks.one_for_each("lengths", lengths, keys.shape[0], "[sequences]"),
        "slots": None if slots is None else slots.reshape(keys.shape[:2]),
        "k_scale": checks.cache_scale("k_scale", k_scale, k_cache),
        "v_scale": checks.cache_scale("v_scale", v_scale, v_cache),
    }
    common_device(**given)
    custom_ops.append_to_cache(*given.values())


def _problem(
    q: torch.Tensor | QuantizedTensor,
    k: torch.Tensor | QuantizedTensor,
    v: torch.Tensor | QuantizedTensor,
    *,
    causal: bool,
    scale: float | None,
    window: checks.Window | None,
    align: str,
    bias: torch.Tensor | None,
    mask: torch.Tensor | None,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    softcap: float | None,
    dropout: float,
    seed: torch.Tensor | int | None,
    query_lengths: torch.Tensor | None,
    key_lengths: torch.Tensor | None,
    query_offsets: torch.Tensor | None,
    key_offsets: torch.Tensor | None,
) -> Problem:
    packed = query_offsets is not None
    if packed != (key_offsets is not None):
        raise OperandError("packed sequences need both `query_offsets` and `key_offsets`; they may be one tensor")
    quantised = isinstance(q, QuantizedTensor)
    (queries, q_scale), (keys, k_scale), (values, v_scale) = (
        _operand(name, given, quantised, packed) for name, given in (("q", q), ("k", k), ("v", v))
    )
    for name, given in (("k", k), ("v", v)):
        if not quantised and given.dtype != q.dtype:
            raise OperandError(f"`{name}` has dtype {given.dtype} and `q` has {q.dtype}; convert them to one dtype")
    check_shape("k", keys.shape, (queries.shape[0], None, None, None), "[batch, tokens, heads, dim]")
    checks.check_heads(queries, keys, values)
    check_choice("align", align, ("bottom_right", "top_left"))
    left, right = checks.reach(causal, window)
    problem = Problem(queries, keys, values, query_offsets=checks.offsets("query_offsets", query_offsets, None))
    sequences = problem.sequences
    problem = problem._replace(
        bias=bias,
        sinks=sinks,
        mask=mask,
        slopes=alibi_slopes,
        seed=_seed(dropout, seed, queries.device),
        key_offsets=checks.offsets("key_offsets", key_offsets, sequences),
        query_lengths=checks.one_for_each("query_lengths", query_lengths, sequences, "[sequences]"),
        key_lengths=checks.one_for_each("key_lengths", key_lengths, sequences, "[sequences]"),
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        scale=scale,
        left=left,
        right=right,
        bottom_right=align == "bottom_right",
        softcap=softcap,
        dropout=float(dropout),
        dtype=q.dtype,
    )
    problem = checks.completed(problem)
    checks.check_devices(problem)
    return problem


def _autocast(given: torch.Tensor | QuantizedTensor) -> torch.Tensor | QuantizedTensor:
    """As for PyTorch's own attention. Under autocast, a rotary embedding often leaves `q` and `k` in FP32."""
    if isinstance(given, torch.Tensor) and given.dtype in FLOATS:
        device = "cuda" if given.is_cuda else "cpu"
        return given.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else given
    return given


def _operand(
    name: str, given: torch.Tensor | QuantizedTensor, quantised: bool, packed: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Its elements as a batch, and the factor that dequantises each head."""
    if isinstance(given, QuantizedTensor) != quantised:
        raise OperandError(f"only one of `q` and `{name}` is quantised; quantise all three inputs, or none")
    if not isinstance(given, QuantizedTensor):
        return checks.as_batch(name, given, FLOATS, packed), None
    if given.format != "fp8" or given.transposed or given.scale is None or given.scale.numel() != 1:
        raise OperandError(
            f'`{name}` must be FP8 with one scale, and not transposed: `ops.quantize({name}, "fp8", layout="plain")`'
        )
    data = checks.as_batch(name, given.in_layout("plain").data, FP8, packed)
    return data, given.scale.reshape(1).expand(data.shape[2])


def _seed(dropout: float, seed: torch.Tensor | int | None, device: torch.device) -> torch.Tensor | None:
    """It is drawn on the device by PyTorch's generator, which graphs advance and checkpointing rewinds."""
    if not isinstance(dropout, (int, float)) or not 0 <= dropout < 1:
        raise OperandError(f"`dropout` is {dropout!r}, and must be a probability from 0 up to but not including 1")
    if dropout == 0:
        return None
    if seed is None:
        return torch.randint(1 << 62, (1,), device=device)
    if isinstance(seed, int):
        return torch.full((1,), seed % (1 << 63), device=device)
    check_tensor("seed", seed, (torch.int64,))
    check_shape("seed", (seed.numel(),), (1,), "one number")
    return seed.reshape(1)


def _check_caches(k_cache: torch.Tensor, v_cache: torch.Tensor, dtype: torch.dtype | None) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, cache, (*(FLOATS if dtype is None else (dtype,)), *FP8))
        meaning = "[pages, page size, key heads, dim] (`cache[:, None]` makes pages of one token)"
        check_shape(name, cache.shape, (None,) * 4, meaning)


def _check_table(table: torch.Tensor | None, cache: torch.Tensor, sequences: int, flat: bool) -> None:
    if table is not None:
        check_tensor("block_table", table, INDICES)
        wanted, meaning = ((None,), "[entries]") if flat else ((sequences, None), "[sequences, pages of each]")
        check_shape("block_table", table.shape, wanted, meaning)
    elif flat:
        raise OperandError("`table_offsets` divide a `block_table`, which is None")
    else:
        meaning = "[sequences, tokens, key heads, dim] where there is no `block_table`"
        check_shape("k_cache", cache.shape, (sequences, None, None, None), meaning)
