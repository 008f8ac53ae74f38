"""Pieces of a tcgen05 kernel of 128 threads, for the simulator's tests."""

import numpy as np

from .harness import aligned, run, wait
from .layouts import move_registers

SIGNAL = "base+16384"
COMMIT = f"@first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{SIGNAL}];"
FINISH = f"{COMMIT}\n{wait(SIGNAL, 0)}"
ALLOCATE = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32"
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32"
B_START = 8192


def in_tensor_memory(body, *arguments, columns=128):
    """`body` finds `tensor`, its warp's lanes of that as `own`, an mbarrier, and `leader` set in warp 0."""
    text = f"""
        .reg .b32 tensor, own; .reg .pred leader; setp.lt.u32 leader, tid, 32;
        @leader {ALLOCATE} [base+16392], {columns};
        @first mbarrier.init.shared.b64 [{SIGNAL}], 1; @first mbarrier.init.shared.b64 [base+16400], 128; bar.sync 0;
        ld.shared.b32 tensor, [base+16392]; and.b32 own, tid, 96; mad.lo.u32 own, own, 65536, tensor;
        {body}
        bar.sync 0; @leader {FREE} tensor, {columns};
    """
    return run(text, *arguments, threads=128, shared=16408)


def fill_shared(argument):
    """Copy an image of 16,384 bytes."""
    return f"""
        mad.wide.u32 d30, tid, 128, arg{argument}; mad.lo.u32 r190, tid, 128, base;
        {"".join(f"cp.async.cg.shared.global [r190+{at}], [d30+{at}], 16;" for at in range(0, 128, 16))}
        cp.async.wait_all; bar.sync 0;
    """


def store_all(argument, cells):
    """Write [lane, column] to the start of tensor memory."""
    load, vector, _ = move_registers("s", argument, cells)
    store = f"tcgen05.st.sync.aligned.32x32b.x{cells.shape[1]}.b32 [own], {vector};"
    return f"{load} {store} tcgen05.wait::st.sync.aligned; bar.sync 0;"


def load_all(argument, cells):
    declare, vector, store = move_registers("t", argument, cells)
    load = f"tcgen05.ld.sync.aligned.32x32b.x{cells.shape[1]}.b32 {vector}, [own];"
    return f"{declare} {load} tcgen05.wait::ld.sync.aligned; {store}"


def blank_image():
    return aligned(np.zeros(16384, np.uint8))


def place(image, start, lines, swizzle=0):
    """Lay out [line, byte] in atoms of eight lines, K-major if it has no swizzle, and return its descriptor."""
    width = swizzle or 16
    stride, leading = 8 * width, len(lines) * width
    for line, byte in np.ndindex(len(lines), lines.shape[1] // 16):
        at = start + line // 8 * stride + line % 8 * width + byte * 16 % width + byte * 16 // width * leading
        at ^= (at // 128 % (width // 16)) * 16
        image[at : at + 16] = lines[line, byte * 16 : byte * 16 + 16]
    mode = {0: 0, 128: 2, 64: 4, 32: 6}[swizzle]
    return (1024 + start) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | mode << 61


def padded(codes, bits):
    """Each 16 elements packed tightly into the start of 16 bytes."""
    runs = codes.reshape(-1, 16).tolist()
    numbers = [sum(code << bits * index for index, code in enumerate(each)) for each in runs]
    return np.uint8([list(each.to_bytes(16, "little")) for each in numbers]).reshape(len(codes), -1)
