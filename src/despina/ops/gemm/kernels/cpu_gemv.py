"""A few tokens times a quantised weight, for the CPU. The weight is decoded in registers, and never written out."""

import despina
import despina.language as tl


@despina.jit
def _e2m1_values(top: tl.tensor) -> tl.tensor:
    """Of the top four bits of an int16. In the fields of an FP16, a code has 2**-14 of its value."""
    # The shift repeats the sign, and the mask is 0x8E00.
    return ((top >> 3) & -0x7200).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@despina.jit
def _scale_values(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:
        # In E8M0, 0 stands for 2**-127, which is subnormal in FP32, and 255 for NaN.
        half = tl.where((scales == 0) | (scales == 255), 1 << 22, 0)
        scales = (scales.to(tl.int32) << 23 | half).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@despina.jit(do_not_specialize=["rows"])
def gemv_kernel(
    x: tl.tensor,
    data: tl.tensor,
    block_scales: tl.tensor,
    zero_points: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ELEMENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program multiplies one token by ROWS rows of the weight, STEP columns at a time.

    GROUP divides STEP and BLOCK_COLUMNS, so that many columns share a scale. ELEMENT is "e2m1", "int4" or "float".
    """
    PACKED: tl.constexpr = 1 if ELEMENT == "float" else 2
    token = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row = row[:, None] < rows
    shape: tl.constexpr = (ROWS, STEP // GROUP, GROUP // PACKED)
    total = tl.zeros(shape, tl.float32)
    for step in range(tl.cdiv(columns, STEP)):
        column = step * STEP + tl.arange(0, STEP)
        inputs = tl.load(x + token * columns + column, column < columns, other=0.0)
        place = step * (STEP // PACKED) + tl.arange(0, STEP // PACKED)[None, :]
        is_stored = is_row & (place < tl.cdiv(columns, PACKED))
        codes = tl.load(data + row[:, None] * tl.cdiv(columns, PACKED) + place, is_stored, other=0).reshape(shape)

        group = step * (STEP // GROUP) + tl.arange(0, STEP // GROUP)[None, :]
        block = row[:, None] // BLOCK_ROWS * tl.cdiv(columns, BLOCK_COLUMNS) + group // (BLOCK_COLUMNS // GROUP)
        is_block = is_row & (group < tl.cdiv(columns, GROUP))
        if ELEMENT == "float":
            products = codes.to(tl.float32) * inputs.reshape(1, shape[1], shape[2])
        else:
            if ELEMENT == "e2m1":
                low, high = _e2m1_values(codes.to(tl.int16) << 12), _e2m1_values(codes.to(tl.int16) << 8)
            else:
                zero = 8 if zero_points is None else tl.load(zero_points + block, is_block, other=0)[:, :, None]
                low = ((codes & 15).to(tl.int32) - zero).to(tl.float32)
                high = ((codes >> 4).to(tl.int32) - zero).to(tl.float32)
            even, odd = inputs.reshape(1, shape[1], shape[2], 2).split()
            products = tl.fma(low, even, high * odd)
        if block_scales is None:
            total += products
        else:
            total = tl.fma(products, _scale_values(tl.load(block_scales + block, is_block, other=0))[:, :, None], total)
    tl.store(out + token * rows + row, tl.sum(total.reshape(ROWS, STEP // PACKED), 1), row < rows)
