"""The lowest PTX ISA version that a kernel can declare. A driver refuses any version that is newer than itself.

Each rule is from the "PTX ISA Notes" of an instruction, in section 9.7 of the PTX manual. The rules cover all that
came after 8.0, and not only what the compiler emits, since inline PTX may use any of it.
"""

from __future__ import annotations

import re
from functools import cache

from despina.core.targets import Target

# Patterns for the start of an opcode, by the version that introduced it.
_INTRODUCED = {
    "9.1": (
        r"multimem\.cp\.",
        r"cvt\..*(s2f6x2|(e4m3|e5m2)x2\.bf16x2|(e2m1|e2m3|e3m2)x2\.b?f16x2)",
        r"(ld|st)(?=.*\.volatile)\..*local",
        r"mma(?=.*::4X)\..*ue8m0",
    ),
    "8.8": (
        r"(ld|st)\..*(v8\.[bsuf]32|v4\.[bsuf]64|L2::evict_)",
        r"tcgen05\.(ld\.red|mma\..*block(16|32))",
    ),
    "8.7": (
        r"mma\..*kind::",
        r"mma\..*\.f16\.(e4m3|e5m2)",
        r"mma(\.sync.*m16n8k16|\.sp.*m16n8k32)\..*(e4m3|e5m2)",
        r"tcgen05\..*mxf4nvf4",
        r"cvt\.rs\.",
        r"(st|red)\.async\..*(mmio|release|global)",
    ),
    "8.6": (
        r"tcgen05\.|clusterlaunchcontrol\.|st\.bulk",
        r"(add|sub|mul|fma)\..*(f32x2|f32\.b?f16)",
        r"cvt\..*(e2m1|e2m3|e3m2|ue8m0)x2",
        r"cvt\.r[nz]\..*satfinite.*tf32",
        r"(ld|st)matrix\..*\.b8",
        r"redux\..*f32",
        r"mbarrier\.(arrive|test_wait|try_wait).*\.relaxed",
        r"fence\.(acquire|release)|fence\..*sync_restrict",
        r"cp\.async\.bulk.*(shared::cta\.global|cp_mask|gather4|scatter4|im2col::w|cta_group)",
        r"multimem\..*(e4m3|e5m2|acc::f16)",
        r"tensormap\.replace\..*swizzle_atomicity",
    ),
    "8.5": (r"mma\.sp::ordered_metadata",),
    "8.4": (
        r"mma\..*(e4m3|e5m2)",
        r"wgmma\..*(u8\.s8|s8\.u8)",
        r"(ld|st|atom)(?=.*\.sys)\..*b128",
    ),
    "8.3": (
        r"(ld|ldu|st|atom|mov)\..*b128",
        r"tensormap\.|fence\.proxy\.tensormap",
        r".*param::(entry|func)",
    ),
    "8.2": (
        r"(ld|st)\..*mmio",
        r"lop3\.(and|or)",
        r"wgmma\.mma_async\.sp",
        r"multimem\..*acc::f32",
    ),
    "8.1": (
        r"(atom|red)\..*\.v[248]\.",
        r"(st|red)\.async|multimem\.",
        r"cvt\..*satfinite.*\.(b?f16(x2)?|tf32)\.f32",
        r"fma\..*oob",
        r"sured\..*(min|max).*64",
    ),
}
# What only the operands tell, as patterns for a statement's text.
_BY_OPERANDS = {
    "9.0": re.compile(r"st\.bulk\S*\s+\[[^]]*\]\s*,\s*%r\d"),
    "8.8": re.compile(r"\b(min|max)\.\S*f32\s+([^,;]+,){3}"),
    "8.3": re.compile(r"\.reg\s+\.b128"),
    "8.1": re.compile(r"%aggr_smem_size"),
}
# FP8 conversions came to sm_90 in 7.8, and to the one earlier target that has them in 8.1.
_FP8_CONVERSION = re.compile(r"cvt\..*(e4m3|e5m2)x2")
# More bytes of parameters than this need 8.1.
_MAX_PARAMETER_BYTES = 4096

_OPCODE = re.compile(r"(?<![\w%$.])[a-z]\w*(?:\.[\w:]+)+")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


@cache
def _version_of(opcode: str, arch: str) -> str:
    needed = [version for version, patterns in _INTRODUCED.items() if any(re.match(p, opcode) for p in patterns)]
    if arch == "sm_89" and _FP8_CONVERSION.match(opcode):
        needed.append("8.1")
    return max(needed, key=float, default="0")


def required_version(body: str, target: Target, parameter_bytes: int, has_inline_ptx: bool) -> str:
    needed = [target.ptx_version]
    if has_inline_ptx:
        body = _COMMENT.sub("", body)
        needed += [version for version, pattern in _BY_OPERANDS.items() if pattern.search(body)]
    needed += [_version_of(opcode, target.arch) for opcode in set(_OPCODE.findall(body))]
    if parameter_bytes > _MAX_PARAMETER_BYTES:
        needed.append("8.1")
    return max(needed, key=float)
