#!/usr/bin/env python3
"""Shows whether a change alters the code that the compiler generates. It needs no GPU, and runs no kernel.

    ptx_snapshot.py write before [--target sm_90] [PATTERN ...]    compile the cases whose names hold a pattern
    ptx_snapshot.py write after
    ptx_snapshot.py compare before after [--diff]                  exits 1 if a kernel differs

The cases are the kernels of `despina bench` and a set of operator calls. Names, comments and line numbers are
taken out of the PTX. Only public names are used, so `PYTHONPATH=other/src` snapshots another checkout.
"""

import argparse
import difflib
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import despina

ONE_OF_EACH_FAMILY = ("sm_80", "sm_90", "sm_100", "sm_120")
SUITE_KERNELS = Path(__file__).parents[1] / "src/despina/bench/suite/kernels.py"

Case = tuple[str, Callable[[], object]]


def empty(*shape: int, dtype: str = "bfloat16") -> Any:
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype))


def indices(*shape: int) -> Any:
    return empty(*shape, dtype="int32").zero_()


def quantized(format: str, *shape: int, **options: Any) -> Any:
    """Quantised for the present target. Its kernels are compiled and not run, so its values mean nothing."""
    return despina.ops.quantize(empty(*shape), format, **options)


def differentiate(function: Callable[..., Any], *inputs: Any, **options: Any) -> None:
    out = function(*[tensor.requires_grad_() for tensor in inputs], **options)
    out = out[0] if isinstance(out, tuple) else out
    out.backward(out.detach())


def suite_cases() -> Iterator[Case]:
    despina.install()
    kernels = runpy.run_path(str(SUITE_KERNELS))

    def case(name: str, kernel: str, *arguments: Any, **options: Any) -> Case:
        return f"suite_{name}", lambda: kernels[kernel][(1024,)](*arguments, **options)

    n = 4096
    x, y, out, wide = empty(n, n), empty(n, n), empty(n, n), empty(2, n, dtype="float32")
    yield case("add", "add", x, y, out, n * n, 2048)
    yield case("softmax", "softmax", x, out, n, n, n)
    yield case("rms_norm", "rms_norm", x, y[0], out, n, n, 1e-5, n)
    yield case("transpose", "transpose", x, out, n, n, 64)
    yield case("running_sum", "running_sum", wide[0], wide[1], n)
    tiles = {"BM": 128, "BN": 128, "BK": 64, "num_warps": 4, "num_stages": 3}
    yield case("matmul_bf16", "matmul", x, y, out, n, n, n, n, 1, n, 1, n, 1, **tiles)
    x8, y8 = empty(n, n, dtype="float8_e4m3fn"), empty(n, n, dtype="float8_e4m3fn")
    yield case("matmul_fp8", "matmul", x8, y8, out, n, n, n, n, 1, 1, n, n, 1, **tiles)
    descriptors = map(despina.TensorDescriptor.from_tensor, (x, y, out), ([128, 64], [128, 64], [128, 128]))
    yield case("matmul_descriptors", "matmul_descriptors", *descriptors, n, n, n, **tiles)
    heads = [empty(2, n, 128) for _ in range(4)]
    tiles = {"BM": 128, "BN": 64, "num_warps": 8, "num_stages": 2}
    yield case("attention", "attention", *heads, n, 0.1, 128, CAUSAL=False, **tiles)
    yield case("attention_causal", "attention", *heads, n, 0.1, 128, CAUSAL=True, **tiles)


def gemm_cases() -> Iterator[Case]:
    ops, n = despina.ops, 2048

    def weight_only(format: str, rows: int, dtype: str = "bfloat16", **options: Any) -> object:
        return ops.linear(empty(rows, n, dtype=dtype), quantized(format, n, n, **options))

    def both_quantized(format: str, **options: Any) -> object:
        return ops.linear(quantized(format, n, n, layout="plain", **options), quantized(format, n, n))

    yield "gemm_bf16", lambda: ops.linear(empty(n, n), empty(n, n), empty(n))
    yield "gemm_split_k", lambda: ops.linear(empty(16, 4 * n), empty(256, 4 * n), constraints={"split_k": 4})
    yield "gemm_swiglu", lambda: ops.linear(empty(n, n), empty(n, n), activation="swiglu", out_format="mxfp8")
    yield "gemm_ragged_k", lambda: ops.matmul(empty(256, n), empty(n, 256), ragged_k=indices(5))
    yield "gemm_fp8", partial(both_quantized, "fp8", per="row")
    yield "gemm_fp8_block", partial(both_quantized, "fp8_block", block=(1, 128))
    yield "gemm_mxfp8", partial(both_quantized, "mxfp8")
    for format in ("mxfp4", "nvfp4", "int4"):
        yield f"gemm_{format}_weight", partial(weight_only, format, 16)
    yield "gemm_int4_plain", partial(weight_only, "int4", 256, layout="plain")
    yield "gemm_int4_against_fp16", partial(weight_only, "int4", 16, "float16")


def moe_cases() -> Iterator[Case]:
    ops, experts = despina.ops, 8

    def inference() -> object:
        gate_up, down = quantized("mxfp4", experts, 1024, 512), quantized("mxfp4", experts, 512, 512)
        return ops.moe(empty(16, 512), empty(16, experts), gate_up, down, 2)

    yield "moe_inference", inference
    yield "moe_route", lambda: differentiate(lambda logits: ops.route(logits, 2)[1], empty(64, experts))


def attention_cases() -> Iterator[Case]:
    ops = despina.ops

    def qkv(*tokens: int, dim: int = 128) -> list[Any]:
        return [empty(*tokens, heads, dim) for heads in (16, 4, 4)]

    def varlen() -> None:
        offsets = {"query_offsets": indices(5), "key_offsets": indices(5)}
        differentiate(ops.attention, *qkv(1024, dim=64), window=(255, 0), softcap=30.0, dropout=0.1, **offsets)

    def with_bias(q: Any, k: Any, v: Any, bias: Any, sinks: Any) -> object:
        return ops.attention(q, k, v, bias=bias, sinks=sinks, alibi_slopes=empty(16, dtype="float32"))

    def paged(dtype: str, page_size: int, **options: Any) -> object:
        cache = empty(64, page_size, 4, 128, dtype=dtype), empty(64, page_size, 4, 128, dtype=dtype)
        return ops.paged_attention(empty(2, 1, 16, 128), *cache, indices(2, 32), indices(2), **options)

    def append() -> None:
        cache = empty(64, 16, 4, 128), empty(64, 16, 4, 128)
        ops.append_to_cache(*qkv(2, 1)[1:], *cache, indices(2, 32), indices(2))

    yield "attention_causal", lambda: differentiate(ops.attention, *qkv(1, 4096), causal=True)
    yield "attention_persistent", lambda: ops.attention(*qkv(16, 1024), causal=True)
    yield "attention_varlen", varlen
    yield "attention_bias", lambda: differentiate(with_bias, *qkv(1, 256, dim=64), empty(256, 256), empty(16))
    yield "attention_paged", partial(paged, "bfloat16", 16)
    yield "attention_paged_fp8", partial(paged, "float8_e4m3fn", 64, k_scale=0.5, v_scale=0.5, window=(511, 0))
    yield "attention_append", append


def rowwise_cases() -> Iterator[Case]:
    ops, n = despina.ops, 2048
    heads, table = (2, 64, 8, 128), (64, 64)
    yield "rms_norm", lambda: ops.rms_norm(empty(4, n), empty(n), residual=empty(4, n), out_format="fp8", per="row")
    yield "layer_norm", lambda: differentiate(ops.layer_norm, empty(n, n), empty(n), empty(n))
    yield "activate", lambda: differentiate(lambda x, bias: ops.activate(x, "swiglu", bias=bias), empty(n, n), empty(n))
    yield "activate_fp8", lambda: ops.activate(empty(n, n), "gelu", out_format="fp8", with_transpose=True)
    yield "rope", lambda: ops.rope(empty(*heads), empty(*heads), empty(*table), empty(*table), rotary_dim=128)
    yield "sample", lambda: ops.sample(empty(4, 32000), temperature=0.7, top_k=50, top_p=0.9)
    for format in ("fp8", "nvfp4"):
        yield f"quantize_both_{format}", lambda format=format: ops.quantize_both(empty(n, n), format)


def normalized(ptx: str) -> str:
    """The PTX without comments or line numbers. The kernel, its registers and its labels get neutral names."""
    name = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
    lines = (line.split("//")[0].strip() for line in ptx.splitlines())
    text = "\n".join(line for line in lines if line and not line.startswith((".loc ", ".loc\t", ".file")))
    text = re.sub(rf"(?<=\.entry ){re.escape(name)}|\b{re.escape(name)}(?=_param)", "kernel", text)
    renamed: dict[str, str] = {}

    def rename(match: re.Match[str]) -> str:
        return renamed.setdefault(match[0], f"{match[1]}{len(renamed)}")

    return re.sub(r"(%[a-z]{1,2}|\$[A-Za-z_]+)\d+\b", rename, text) + "\n"


def write(folder: Path, targets: list[str], patterns: list[str]) -> int:
    compiled: list[str] = []
    launch = despina.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        ptx = normalized(launch(kernel, *arguments, grid=grid, warmup=True, **options).asm["ptx"])
        if ptx not in compiled:
            compiled.append(ptx)

    despina.JITFunction.run = compile_only
    families = suite_cases, gemm_cases, moe_cases, attention_cases, rowwise_cases
    cases = [case for family in families for case in family() if any(pattern in case[0] for pattern in patterns)]
    for target in targets:
        (folder / target).mkdir(parents=True, exist_ok=True)
        for name, call in cases:
            compiled.clear()
            with despina.configure(target=target):
                call()
            for stale in (folder / target).glob(f"{name}.*.ptx"):
                stale.unlink()
            for position, ptx in enumerate(compiled):
                (folder / target / f"{name}.{position}.ptx").write_text(ptx)
        print(f"{target}: {len(cases)} cases", flush=True)
    return 0 if cases else 1


def compare(before: Path, after: Path, shows_diff: bool) -> int:
    """Of the cases that both folders have. A case that gains or loses a kernel differs."""
    old, new = (
        {path.relative_to(folder): path.read_text().splitlines() for path in folder.glob("*/*.ptx")}
        for folder in (before, after)
    )

    def case_of(path: Path) -> Path:
        return path.with_suffix("").with_suffix("")

    shared_cases = set(map(case_of, old)) & set(map(case_of, new))
    paths = sorted(path for path in old.keys() | new.keys() if case_of(path) in shared_cases)
    changed = [path for path in paths if old.get(path) != new.get(path)]
    for path in changed:
        lines = old.get(path, []), new.get(path, [])
        print(f"{path}: {len(lines[0])} lines, now {len(lines[1])}")
        if shows_diff:
            print(*difflib.unified_diff(*lines, lineterm=""), sep=os.linesep)
    print(f"{len(changed)} of {len(paths)} kernels differ")
    return 1 if changed or not paths else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=("write", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("others", nargs="*", help="the patterns to write, or the folder to compare with")
    parser.add_argument("--target", action="append", help=f"by default {', '.join(ONE_OF_EACH_FAMILY)}")
    parser.add_argument("--diff", action="store_true", help="print the lines that differ")
    options = parser.parse_intermixed_args()
    if options.command == "write":
        return write(options.folder, options.target or list(ONE_OF_EACH_FAMILY), options.others or [""])
    if len(options.others) != 1:
        parser.error("compare takes two folders")
    return compare(options.folder, Path(options.others[0]), options.diff)


if __name__ == "__main__":
    sys.exit(main())
