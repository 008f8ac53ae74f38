"""Runs PTX on NumPy arrays, for the simulator's tests."""

import re
import struct

import numpy as np

from despina import sim


def aligned(array):
    """A copy at an address as well aligned as a GPU allocation is."""
    array = np.ascontiguousarray(array)
    raw = np.zeros(array.nbytes + 256, np.uint8)
    copy = raw[-raw.ctypes.data % 256 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def pack(arguments):
    """Arrays become pointers, and bytes a tensor map. An int is 32 bits and a float single, unless it is NumPy's."""
    packed = b""
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            raw = struct.pack("<Q", argument.ctypes.data)
        elif isinstance(argument, np.generic | bytes):
            raw = bytes(argument.data) if isinstance(argument, np.generic) else argument
        else:
            raw = struct.pack("<i" if isinstance(argument, int) else "<f", argument)
        packed += bytes(-len(packed) % min(len(raw), 64)) + raw
    return packed


def launch(ptx, arguments, *, grid=1, threads=32, shared=0, arrays=()):
    """`arrays` are reached through tensor maps or stored pointers, and not passed themselves."""
    reachable = [*(each for each in arguments if isinstance(each, np.ndarray)), *arrays]
    regions = [sim.Region(f"array{index}", each.ctypes.data, each.nbytes) for index, each in enumerate(reachable)]
    grid = (*np.atleast_1d(grid).tolist(), 1, 1)[:3]
    program = sim.load(ptx) if isinstance(ptx, str) else ptx
    return sim.launch(program, grid, threads, shared, pack(arguments), regions)


def kernel(body, arguments=(), prelude="", target=None):
    """Wrap statements in an entry.

    They find `tid`, `block`, the shared address `base`, and for argument i the pointer or generic address `argi`.
    `minei` is `argi + 4 * tid`, and `slot` is `base + 4 * tid`. With no `target`, every instruction is allowed.
    """
    parameters, loads = [], []
    for index, argument in enumerate(arguments):
        if isinstance(argument, bytes):
            parameters.append(f".param .align 64 .b8 param{index}[128]")
            loads.append(f"mov.u64 arg{index}, param{index}; cvta.param.u64 arg{index}, arg{index};")
        else:
            parameters.append(f".param .u64 param{index}")
            loads.append(f"ld.param.u64 arg{index}, [param{index}]; mad.wide.u32 mine{index}, tid, 4, arg{index};")
    return f""".version 9.0
{f".target {target}" if target else ""}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
{prelude}
.visible .entry test({", ".join(parameters)}) {{
.reg .pred p<8>, first; .reg .b16 h<16>; .reg .b32 r<200>, tid, block, base, slot; .reg .b64 d<32>, arg<8>, mine<8>;
mov.u32 tid, %tid.x; mov.u32 block, %ctaid.x; mov.u32 base, smem; mad.lo.u32 slot, tid, 4, base;
setp.eq.u32 first, tid, 0; {" ".join(loads)}
{body}
ret;
}}"""


def run(body, *arguments, prelude="", shared=4096, **options):
    return launch(kernel(body, arguments, prelude), arguments, shared=shared, **options)


def per_thread(body, *arguments, threads=32, **options):
    """Run `body`, and return what each thread left in `r0`."""
    out = aligned(np.zeros(threads, np.uint32))
    run(f"{body}\nst.global.b32 [mine{len(arguments)}], r0;", *arguments, out, threads=threads, **options)
    return out


def evaluate(opcode, result, *sources, suffix=""):
    """Execute `opcode d, a, b, ...` on each element of the source arrays. Booleans are predicates."""
    arrays = [aligned(source) for source in sources] + [aligned(np.zeros(len(sources[0]), result))]
    count, narrowest = len(sources[0]), 8 if "e2m1" in opcode else 16
    lines = [f"mad.lo.u32 r0, block, 256, tid; setp.ge.u32 p0, r0, {count}; @p0 ret;"]
    for index, array in enumerate(arrays):
        kind = "pred" if array.dtype == bool else f"b{max(narrowest, 8 * array.itemsize)}"
        lines.append(f".reg .{kind} v{index}; mad.wide.u32 d{index}, r0, {array.itemsize}, arg{index};")
    *inputs, (last, out) = enumerate(arrays)
    for index, array in inputs:
        if array.dtype == bool:
            lines.append(f"ld.global.u8 h0, [d{index}]; setp.ne.u16 v{index}, h0, 0;")
        else:
            lines.append(f"ld.global.b{8 * array.itemsize} v{index}, [d{index}];")
    lines.append(f"{opcode} v{last}, {', '.join(f'v{index}' for index, _ in inputs)}{suffix};")
    if out.dtype == bool:
        lines.append(f"selp.u16 h0, 1, 0, v{last}; st.global.u8 [d{last}], h0;")
    else:
        lines.append(f"st.global.b{8 * out.itemsize} [d{last}], v{last};")
    run("\n".join(lines), *arrays, grid=-(-count // 256), threads=256, shared=0)
    return out


def without(ptx, pattern, occurrence=None):
    """Delete the lines that match, or only one of them."""
    lines = ptx.splitlines()
    matching = [index for index, line in enumerate(lines) if re.search(pattern, line.partition("//")[0])]
    assert matching, f"no line matches {pattern}"
    for index in matching if occurrence is None else [matching[occurrence]]:
        lines[index] = ""
    return "\n".join(lines)


def noise(seed, shape, dtype):
    return aligned(np.random.default_rng(seed).standard_normal(shape).astype(np.float32).astype(dtype))


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def tensor_map(array, box, swizzle=0, **options):
    """`box` is outermost first, as the array's shape is."""
    dims, strides = array.shape[::-1], array.strides[::-1][1:]
    if options.get("kind") == "padded_fp4":
        dims = (2 * dims[0], *dims[1:])
    return sim.encode_tensor_map(array.ctypes.data, array.itemsize, dims, strides, box[::-1], swizzle, **options)


def wait(address, parity):
    """Spin on an mbarrier, in one line."""
    return f"{{ .reg .pred done; W: mbarrier.try_wait.parity.shared.b64 done, [{address}], {parity}; @!done bra W; }}"
