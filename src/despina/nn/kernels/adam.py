"""One step of Adam for one tensor, in FP32 whatever its arrays are stored in."""

import despina.language as tl
from despina.runtime.jit import jit


@jit
def adam_kernel(
    weight: tl.tensor,
    rounded: tl.tensor | None,
    remainders: tl.tensor | None,
    gradient: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rates: tl.tensor,
    constants: tuple[tl.tensor, ...],
    count: tl.tensor,
    DECOUPLES_DECAY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`rates` holds the learning rate and the two bias corrections, where a CUDA graph can change them.

    `rounded` gets a copy of the new weight. With `remainders`, `weight` is BF16, and the FP32 weight's bits are its
    own, shifted up, plus that signed 16-bit remainder.
    """
    beta1, rest1, beta2, rest2, eps, decay = constants
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    w = tl.load(weight + at, inside, 0.0).to(tl.float32)
    if remainders is not None:
        bits = w.to(tl.int32, bitcast=True) + tl.load(remainders + at, inside, 0).to(tl.int32)
        w = bits.to(tl.float32, bitcast=True)
    g = tl.load(gradient + at, inside, 0.0).to(tl.float32)
    if not DECOUPLES_DECAY:
        g += decay * w
    m = beta1 * tl.load(first + at, inside, 0.0).to(tl.float32) + rest1 * g
    v = beta2 * tl.load(second + at, inside, 0.0).to(tl.float32) + rest2 * g * g
    update = m / tl.load(rates + 1) / (tl.sqrt_rn(v / tl.load(rates + 2)) + eps)
    if DECOUPLES_DECAY:
        update += decay * w
    w -= tl.load(rates) * update

    tl.store(first + at, m.to(first.dtype.element_ty), inside)
    tl.store(second + at, v.to(second.dtype.element_ty), inside)
    if remainders is not None:
        # A GPU's NaN has every low bit set, and would carry into the sign.
        bits = tl.where(w == w, w.to(tl.int32, bitcast=True), 0x7FC00000)
        tl.store(remainders + at, bits.to(tl.int16), inside)
        w = ((bits + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    tl.store(weight + at, w.to(weight.dtype.element_ty), inside)
    if rounded is not None:
        tl.store(rounded + at, w.to(rounded.dtype.element_ty), inside)
