"""Calls that a sound installation refuses: tensors of the wrong type, shape or device."""

from __future__ import annotations

import itertools
import re

from despina.doctor.findings import Fix
from despina.doctor.logs.rules import Case, Cause, rule, rules_in

_REASON = (
    r"Disabling \w+(?: \d)? (?:as|for|due)|dtype=torch\.\w+ \(supported|attn_bias type is"
    r"|unsupported embed per head|max\(query\.shape"
)


@rule(
    "wrong-device",
    "PyTorch",
    r"Pointer argument (?:\(at \d+\) )?cannot be accessed from (?P<layer>Triton)",
    r"RuntimeError: \w+ must be on CUDA",
    r"Expected all tensors to be on the same device",
    r"device=cpu \(supported: \{'cuda'\}\)",
)
def _wrong_device(case: Case) -> Cause:
    fixes = [
        Fix('Move every argument to the GPU. With device_map="auto", layers that do not fit stay on the CPU'),
        Fix("With several GPUs, call torch.cuda.set_device for the tensors' GPU before the launch"),
    ]
    title = "A kernel was given a tensor that is on the CPU, or on another GPU"
    return Cause(title, fixes, layer=case("layer") or case.raiser)


@rule(
    "unsupported-dtype",
    "FlashAttention",
    r"FlashAttention (?:on \S+ cards )?only supports? fp16(?:,| and) bf16",
    r"query and (?:key|value) must have the same dtype",
)
def _attention_dtype(case: Case) -> Cause:
    why = "A norm, a rotary embedding or an adapter that computes in float32 can change the type on the way."
    fix = Fix("Load the model in bfloat16 or float16, or cast q, k and v just before the call")
    return Cause("FlashAttention needs q, k and v all in float16 or all in bfloat16", [fix], why)


@rule(
    "unsupported-dtype",
    "PyTorch",
    r"Query/Key/Value should (?:either )?all have the same dtype",
    r"invalid dtype for bias - should match query's dtype",
)
def _mixed_dtypes(case: Case) -> Cause:
    why = "Under autocast, a norm gives float32 and a linear layer does not."
    fix = Fix("Cast q, k, v and the bias to one type just before the call")
    return Cause("Attention was given tensors of different types", [fix], why, layer=case.raiser)


@rule(
    "unsupported-shape",
    "TransformerEngine",
    r"FP8 execution requires .{0,120}?divisible by",
    r"(?:MXFP8|NVFP4) requires tensor dims that are divisible by",
    r"% (?:MXFP8|NVFP4)_BLOCK_\w+ == 0",
    r"requirement on [\w ]{1,40} GEMM\. Caller must pad",
    r"(?P<torch>Expected trailing dimension of mat1 to be|mat2 shape \(\w+\)? must be) divisible by 16",
)
def _unaligned(case: Case) -> Cause:
    fixes = [
        Fix("Pad the features, and each rank's tokens, to a multiple of 32, or of 128 for scales in blocks of 128"),
        Fix("Or keep that layer in BF16"),
    ]
    title = "A matrix's sizes are not the multiples that FP8 and FP4 products need"
    return Cause(title, fixes, layer="PyTorch" if case("torch") else "")


@rule("unsupported-shape", "FlashAttention", r"FlashAttention \w+ only supports head dimension at most (?P<most>\d+)")
def _head_too_wide(case: Case) -> Cause:
    fix = Fix("Use PyTorch's scaled_dot_product_attention for this layer")
    return Cause(f"The heads are wider than the {case('most')} that FlashAttention takes", [fix])


@rule(
    "no-attention-kernel",
    "PyTorch",
    r"No dot product attention (?:backend is available|support) for the provided inputs",
    r"No operator found for `(?P<xformers>memory_efficient_attention)",
    unless=("xformers-mismatch", "gpu-too-old", "device-gate", "wrong-device"),
)
def _no_attention_kernel(case: Case) -> Cause:
    reasons = [case.log.quote(match) for match in itertools.islice(re.finditer(_REASON, case.log.text), 4)]
    if case("xformers"):
        layer = "xFormers"
        fixes = [Fix("Give it float16 or bfloat16 tensors on the GPU, or call scaled_dot_product_attention")]
    else:
        layer = "TransformerEngine"
        debug = [case.pip.export("NVTE_DEBUG", "1"), case.pip.export("NVTE_DEBUG_LEVEL", "2")]
        fixes = [
            Fix("Have it say why it turned each down", debug),
            Fix(
                "Install flash-attn or a newer cuDNN, and unset NVTE_FLASH_ATTN, NVTE_FUSED_ATTN and NVTE_UNFUSED_ATTN"
            ),
        ]
    title = f"None of {layer}'s attention kernels takes this type, head size, layout and mask on this GPU"
    return Cause(title, fixes, "", reasons, layer=layer)


@rule("no-attention-kernel", "xFormers", r"Operator `?(?P<name>[\w@.-]+)`? does not support (?:this input|inputs)")
def _forced_kernel_refuses(case: Case) -> Cause:
    title = f"The attention kernel that was asked for, {case('name')}, does not take this head size, type or mask"
    return Cause(title, [Fix("Leave out `op`, so that xFormers chooses one that does")])


@rule("no-attention-kernel", "cuDNN", r"fused_attn\S{0,100} in function .{0,80}?No (?:valid )?execution plans built")
def _no_cudnn_plan(case: Case) -> Cause:
    fixes = [
        Fix("Have TransformerEngine use FlashAttention or its own", [case.pip.export("NVTE_FUSED_ATTN", "0")]),
        Fix("Or upgrade TransformerEngine and cuDNN"),
    ]
    return Cause("cuDNN could not build an attention kernel for this call", fixes)


@rule(
    "cublas-refused",
    "cuBLAS",
    r"CUBLAS_STATUS_NOT_SUPPORTED",
    r"(?i:cuBLAS) Error: the requested functionality is not supported",
    unless=("unsupported-shape", "device-gate", "gpu-too-old"),
)
def _cublas_refused(case: Case) -> Cause:
    why = "FP8 needs SM89 or newer, sizes that are multiples of 16, and not both operands in E5M2. BF16 needs SM80."
    fixes = [
        Fix("Check the operands against that, or compute this product in a wider type"),
        Fix("On a new GPU, a newer cuBLAS may have the kernel", [case.pip.install("--upgrade", "torch")]),
    ]
    return Cause("cuBLAS has no kernel for these types, sizes and layouts on this GPU", fixes, why)


@rule(
    "compile-refused",
    "PyTorch",
    r"torch\._dynamo\.exc\.(?:Unsupported|UserError)|Cannot access data pointer of Tensor",
)
def _not_traceable(case: Case) -> Cause:
    fix = Fix("Upgrade the library, wrap the call with torch.library.custom_op, or leave it out of the compiled part")
    return Cause("torch.compile cannot trace a call, such as one into an extension", [fix])


RULES = rules_in(globals())
