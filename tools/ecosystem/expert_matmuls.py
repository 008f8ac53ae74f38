"""`matmul_ogs` of `triton_kernels` on MXFP4 weights, with routing, gather and scatter, against plain PyTorch."""

import functools
from typing import Any, NamedTuple

import simulated_card
import torch
from checking import DEVICE, NotApplicable, assert_near, noise, sized

GROUP = 32
SCALE_TILE_ROW_BYTES = 128
E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
# Products are exact and sums are FP32, so only the roundings of results to BF16 remain.
TOLERANCE = 6e-3


class Problem(NamedTuple):
    tokens: int
    experts: int
    active: int
    depth: int
    width: int


# Few and many tokens for an expert, which get different tiles. As in gpt-oss, no tile divides 2880.
PROBLEMS = sized(
    [Problem(5, 32, 4, 2880, 2880), Problem(300, 32, 4, 2880, 5760), Problem(1000, 8, 1, 1024, 512)],
    [Problem(9, 4, 2, 320, 320), Problem(150, 2, 1, 256, 256)],
)


class Routing(NamedTuple):
    """The library's description, and the reference's: each routed row's place among the [token, choice] pairs."""

    data: Any
    gather: Any
    scatter: Any
    pairs: torch.Tensor
    experts: torch.Tensor
    gates: torch.Tensor


def route(problem: Problem) -> Routing:
    from triton_kernels.matmul_ogs import GatherIndx, RoutingData, ScatterIndx
    from triton_kernels.tensor import make_ragged_tensor_metadata
    from triton_kernels.topk import topk

    logits = noise(problem.tokens, problem.experts)
    chosen = topk(logits, problem.active)
    dispatch, combine = chosen.mask_metadata.row_sorted_indx, chosen.mask_metadata.col_sorted_indx
    ragged = make_ragged_tensor_metadata(chosen.mask_metadata.col_sum, dispatch.shape[0])
    gates = chosen.vals.flatten()[combine]
    data = RoutingData(gates, ragged.slice_sizes, problem.experts, problem.active, ragged)

    # The order of one token's choices is the library's to decide.
    choices = chosen.indx.long()
    assert torch.equal(choices.sort().values, logits.topk(problem.active).indices.sort().values), "wrong experts"
    experts, pairs = choices.flatten().sort(stable=True)
    assert torch.equal(combine.long(), pairs), "the rows are not sorted by expert and then by token"
    expected_gates = logits.gather(1, choices).softmax(1).flatten()[pairs]
    assert_near("gates", gates, expected_gates, 1e-5)
    return Routing(data, GatherIndx(combine, dispatch), ScatterIndx(dispatch, combine), pairs, experts, expected_gates)


def random_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


def scale_factors(scales: torch.Tensor) -> torch.Tensor:
    return torch.exp2(scales.float() - 127).repeat_interleave(GROUP, dim=-1)


def decode_weights(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    return torch.tensor(E2M1_VALUES, device=DEVICE)[nibbles.long()] * scale_factors(scales)


def followed_by_zeros(scales: torch.Tensor) -> torch.Tensor:
    """The library loads Hopper's scales with no mask, so a partial last tile of K reads past their end.

    The simulator objects to that, and on a card a stray byte of 255 there makes a result NaN.
    """
    room = scales.new_zeros(scales.untyped_storage().nbytes() + SCALE_TILE_ROW_BYTES)
    return room.as_strided(scales.shape, scales.stride()).copy_(scales)


def library_weights(codes: torch.Tensor, scales: torch.Tensor, swizzled: bool) -> tuple[Any, Any]:
    """From [expert, N, K] to the library's [expert, K, N], plain or in the layouts that it picks for the target."""
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    if not swizzled:
        # The persistent kernel takes plain scales only with N contiguous.
        return wrap_torch_tensor(codes.mT, FP4), wrap_torch_tensor(scales.mT.contiguous())
    value_layout, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    swizzled_scales = convert_layout(wrap_torch_tensor(scales.mT), scale_layout, **scale_options)
    swizzled_scales.storage.data = followed_by_zeros(swizzled_scales.data)
    return convert_layout(wrap_torch_tensor(codes.mT, FP4), value_layout, **value_options), swizzled_scales


def activations(kind: str, rows: int, depth: int) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """The stored elements, their scales if they have any, and the values that they stand for."""
    stored = noise(rows, depth, dtype=torch.bfloat16 if kind == "bf16" else torch.float8_e4m3fn)
    if kind != "mxfp8":
        return stored, None, stored.float()
    scales = random_bytes(125, 129, rows, depth // GROUP)
    return stored, scales, stored.float() * scale_factors(scales)


def swiglu(interleaved: torch.Tensor) -> torch.Tensor:
    gate, linear = interleaved[:, ::2].clamp(max=SWIGLU_LIMIT), interleaved[:, 1::2].clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (linear + 1)


def check_product(problem: Problem, routing: Routing, kind: str, swizzled: bool, scatters: bool) -> None:
    """It gathers, and then either scatters with the gates or, as the first layer of gpt-oss does, applies SwiGLU."""
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
    from triton_kernels.swiglu import swiglu_fn

    tokens, experts, active, depth, width = problem
    codes = random_bytes(0, 256, experts, width, depth // 2)
    scales = random_bytes(119, 123, experts, width, depth // GROUP)
    bias = noise(experts, width)
    x, x_scales, x_values = activations(kind, tokens, depth)
    weights, weight_scales = library_weights(codes, scales, swizzled)
    precision = PrecisionConfig(weight_scale=weight_scales, act_scale=x_scales, out_dtype=torch.bfloat16)

    products = torch.empty(tokens * active, width, device=DEVICE)
    for expert in range(experts):
        rows = routing.experts == expert
        decoded = decode_weights(codes[expert], scales[expert])
        products[rows] = x_values[routing.pairs[rows] // active] @ decoded.T + bias[expert]

    multiply = functools.partial(matmul_ogs, x, weights, bias, routing.data, routing.gather, precision_config=precision)
    if scatters:
        multiply = functools.partial(multiply, routing.scatter, gammas=routing.data.gate_scal)
        expected = torch.zeros(tokens, width, device=DEVICE)
        expected.index_add_(0, routing.pairs // active, products * routing.gates[:, None])
    else:
        specification = FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2)
        activation = FusedActivation(specification, (SWIGLU_ALPHA, SWIGLU_LIMIT))
        multiply = functools.partial(multiply, fused_activation=activation)
        expected = swiglu(products)
    # On a card, a repeated launch takes another path through the launcher.
    results = [multiply() for _ in range(sized(3, 1))]
    for found in results:
        assert_near(f"{problem}, {'scatter' if scatters else 'SwiGLU'}", found, expected, TOLERANCE)


def constants_of(kernel: Any) -> dict[str, Any]:
    return {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}


def check_branches(kernels: list[Any], persistent: bool, scatters: bool) -> None:
    """The library chooses silently, so make sure that the intended kernel, and branches of it, were compiled."""
    (kernel,) = [kernel for kernel in kernels if "matmul_ogs" in kernel.name]
    assert kernel.name.startswith("_p_matmul_ogs" if persistent else "_matmul_ogs"), kernel.name
    if not persistent:
        return
    constants = constants_of(kernel)
    assert "GatherIndx" not in constants and constants["X_TMA_MODE"] == "dense", "it does not gather by descriptor"
    if scatters:
        assert "WriteBackIndx" not in constants, "it does not scatter"
        assert constants["Y_TMA_MODE"] == "dense", "it does not scatter by descriptor"


def check_matmul(kind: str, form: str) -> None:
    simulated_card.answer_device_queries()
    from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
    from triton_kernels.target_info import has_native_mxfp

    swizzled = form == "swizzled"
    # Blackwell's layouts need the persistent kernel, and Hopper's the other one.
    persistent = form == "persistent" or (swizzled and has_native_mxfp())
    if persistent and not has_native_mxfp():
        raise NotApplicable("the library has no persistent MXFP4 kernel before SM100")
    if swizzled and kind != "bf16" and not has_native_mxfp():
        raise NotApplicable("the library's layouts before SM100 take only BF16 activations")
    # From SM100 on the non-persistent default is 256, with which the library's own planner finds no stage in 99 KiB.
    update_opt_flags_constraints({"is_persistent": persistent, "block_k": None if persistent else 128})
    for problem in PROBLEMS:
        with simulated_card.compiled_kernels():
            routing = route(problem)
        for scatters in (True, False):
            with simulated_card.compiled_kernels() as kernels:
                check_product(problem, routing, kind, swizzled, scatters)
            check_branches(kernels, persistent, scatters)


CASES = {
    f"triton-kernels-{kind}-{form}": functools.partial(check_matmul, kind, form)
    for kind in ("bf16", "fp8", "mxfp8")
    for form in ("plain", "swizzled", "persistent")
}
