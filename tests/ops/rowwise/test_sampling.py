import math

import pytest
import torch

from despina import ops
from despina.core import settings


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0):
    """Of one row, in float64 and from the definition."""
    logits = logits.cpu().double()
    weights = (logits / temperature).softmax(-1)
    ordered, order = logits.sort(descending=True)
    likelier = torch.searchsorted(-ordered, -logits)
    weights = weights * (likelier < top_k) if top_k > 0 else weights
    mass_above = torch.cat((weights.new_zeros(1), weights[order].cumsum(0)))[likelier] / weights.sum()
    weights = weights * ((mass_above < top_p) | (likelier == 0)) if top_p < 1 else weights
    return weights / weights.sum()


def check_distribution(tokens, expected):
    """Nothing that was filtered out is drawn, and chi-squared over bins of 20 or more is within five deviations."""
    counts = torch.bincount(tokens.cpu(), minlength=len(expected)).double()
    assert not counts[expected == 0].any()
    counts, expected = counts[expected > 0], expected[expected > 0]
    expected, order = (expected * len(tokens)).sort(descending=True)
    bins = ((expected.cumsum(0) - expected) / 20).long().clamp(max=len(tokens) // 20 - 1).unique(return_inverse=True)[1]
    seen, due = (torch.bincount(bins, values) for values in (counts[order], expected))
    freedom = max(len(due) - 1, 1)
    assert (((seen - due) ** 2 / due).sum() / freedom) ** (1 / 3) < 1 + 5 * math.sqrt(2 / (9 * freedom))


def draws(device):
    return 140 if settings.current().target else 40000 if device == "cuda" else 10000


SETTINGS = [
    {"temperature": 0.7},
    {"top_k": 5},
    {"top_p": 0.6, "temperature": 1.5},
    {"top_k": 12, "top_p": 0.7, "temperature": 2.0},
]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_the_distribution(device, options):
    logits = 2.5 * torch.randn(100, device=device)
    tokens = ops.sample(logits.expand(draws(device), -1), **options)
    check_distribution(tokens, probabilities(logits, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [*SETTINGS, {"top_k": 20000}, {"top_p": 0.05}, {"top_k": 900, "top_p": 0.9}], ids=str
)
@pytest.mark.parametrize(("vocabulary", "dtype"), [(128256, torch.bfloat16), (50257, torch.float32)])
def test_the_distribution_over_a_real_vocabulary(options, vocabulary, dtype):
    torch.manual_seed(0)
    logits = (3 * torch.randn(vocabulary, device="cuda")).to(dtype)
    tokens = torch.cat([ops.sample(logits.expand(4096, -1), **options) for _ in range(5)])
    check_distribution(tokens, probabilities(logits, **options))


def test_each_row_follows_its_own_settings_on_every_target(any_device):
    rows = [
        (0.0, 0, 1.0),
        (1.0, 1, 1.0),
        (1.0, 0, 0.0),
        (50.0, 3, 1.0),
        (1.0, -1, 0.02),
        (9.0, 40, 0.1),
        (1e-3, 5000, 2.0),
    ]
    logits = torch.randn(len(rows), 1200, device=any_device)
    temperature, top_k, top_p = (torch.tensor(column, device=any_device) for column in zip(*rows))
    tokens = ops.sample(logits, temperature=temperature, top_k=top_k, top_p=top_p)
    for row, token, (heat, *filters) in zip(logits, tokens, rows):
        assert probabilities(row, heat or 1e-9, *filters)[token] > 1e-3


@pytest.mark.parametrize(("top_k", "decimals"), [(2, 8), (50, 8), (300, 1), (9000, 8)])
def test_the_threshold_of_top_k_is_exact(device, top_k, decimals):
    """With equal weights, one token more or fewer shifts what a seed draws. A tensor `top_p` keeps the same groups."""
    logits = torch.randn(5 if settings.current().target else 50, 20000, device=device).round(decimals=decimals)
    kept = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    options = {"temperature": math.inf, "seed": 1, "top_p": torch.ones((), device=device)}
    assert torch.equal(ops.sample(logits, top_k=top_k, **options), ops.sample(kept, **options))


def test_top_p_over_more_groups_than_a_tile_holds(device):
    logits = torch.randn(20000, device=device).bfloat16()
    tokens = ops.sample(logits.expand(6, -1), top_p=0.3)
    assert probabilities(logits, top_p=0.3)[tokens.cpu()].all()


@pytest.mark.parametrize(("vocabulary", "dtype"), [(1, torch.float32), (33, torch.float16), (40001, torch.bfloat16)])
def test_greedy_takes_the_first_largest(device, vocabulary, dtype):
    logits = torch.randn(vocabulary, 3, device=device).round().to(dtype).T
    logits[2, -1] = 9
    assert torch.equal(ops.sample(logits, temperature=0), logits.argmax(-1))


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 7, "top_p": 0.9}], ids=str)
def test_logits_that_are_not_finite(device, options):
    logits = torch.full((4, 100), -torch.inf, device=device)
    logits[1, 70], logits[2, 5], logits[2, 99], logits[3], logits[3, 41] = -3e38, torch.nan, 0, 1e30, torch.inf
    assert ops.sample(logits, **options).tolist() == [0, 70, 99, 41]


def test_the_tiles_of_many_rows(one_sm):
    logits = torch.randn(2, 5000).half()
    assert torch.equal(ops.sample(logits, top_k=1), logits.argmax(-1))


def test_ties_at_a_threshold_are_all_kept(device):
    logits = torch.full((100,), -1.0, device=device)
    logits[[3, 40, 99]] = torch.tensor([0.0, -0.0, 0.0], device=device)
    assert set(ops.sample(logits.expand(30, -1), top_k=2, top_p=0.1).tolist()) == {3, 40, 99}


def test_seeds_and_generators(device):
    logits = torch.zeros(6, 1000, device=device)
    first = ops.sample(logits, seed=2**64 - 1)
    assert torch.equal(first, ops.sample(logits, seed=torch.tensor(-1, device=device))) and len(first.unique()) > 3
    assert not torch.equal(first, ops.sample(logits, seed=1))
    own = ops.sample(logits, seed=torch.tensor([5, 6, 5, 7, 8, 6], device=device)).tolist()
    assert own[0] == own[2] != own[1] == own[5]
    generator = torch.Generator(device).manual_seed(3)
    first, second = (ops.sample(logits, generator=generator) for _ in range(2))
    assert not torch.equal(first, second) and torch.equal(first, ops.sample(logits, generator=generator.manual_seed(3)))


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (2, 3)])
def test_any_leading_axes(device, rows):
    logits = torch.randn(*rows, 100, device=device)
    tokens = ops.sample(logits, top_k=torch.ones(rows, dtype=torch.int32, device=device))
    assert torch.equal(tokens, logits.argmax(-1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.ones(2, 0)}, "no token to choose"),
        ({"temperature": -1}, "`temperature` is -1"),
        ({"temperature": torch.ones(3)}, "`temperature` has shape"),
        ({"top_k": 2.5}, "`top_k` is 2.5, and must be an integer"),
        ({"top_k": torch.ones(2)}, "`top_k` has dtype"),
        ({"top_p": 90}, "`top_p` is 90"),
        ({"top_p": math.nan}, "`top_p` is nan"),
        ({"top_p": torch.ones(2, device="meta")}, "`top_p` is on meta"),
        ({"seed": 1, "generator": torch.Generator()}, "choose one"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.sample(**{"logits": torch.ones(2, 8), **arguments})
