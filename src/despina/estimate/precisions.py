"""The formats of weights and of the KV cache."""

from despina.estimate.records import Precision

PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision(name="bf16", label="BF16", bits=16),
        Precision(name="fp16", label="FP16", bits=16),
        Precision(name="fp8", label="FP8", bits=8, rate="fp8", needs="fp8", kv_precision="fp8"),
        Precision(name="fp8_block", label="block FP8", bits=8 + 32 / (128 * 128), rate="fp8", needs="fp8"),
        Precision(name="mxfp8", label="MXFP8", bits=8 + 8 / 32, rate="fp8", needs="fp8"),
        Precision(name="int8", label="INT8", bits=8 + 16 / 128),
        Precision(name="q8_0", label="Q8_0", bits=8 + 16 / 32),
        Precision(name="nvfp4", label="NVFP4", bits=4 + 8 / 16, rate="fp4", needs="fp4", kv_precision="fp8"),
        Precision(name="nvfp4_a16", label="weight-only NVFP4", bits=4 + 8 / 16),
        # Engines pair MXFP4 weights with MXFP8 activations, which takes block-scaled instructions.
        Precision(name="mxfp4", label="MXFP4", bits=4 + 8 / 32, rate="fp8", needs="fp4"),
        Precision(name="int4", label="INT4", bits=4 + 16 / 128),
        Precision(name="int4_g64", label="INT4 g64", bits=4 + 16 / 64),
        Precision(name="int4_g32", label="INT4 g32", bits=4 + 16 / 32),
    )
}
KV_PRECISIONS = {name: PRECISIONS[name] for name in ("bf16", "fp16", "fp8", "q8_0", "nvfp4")}
SYNONYMS = {"fp4": "nvfp4", "bfloat16": "bf16", "float16": "fp16", "e4m3": "fp8", "awq": "int4", "gptq": "int4"}

# The steps down that advice and comparisons try.
LADDER = [PRECISIONS[name] for name in ("bf16", "fp8", "nvfp4")]
FP8 = PRECISIONS["fp8"]
