"""Triton as an oracle: its PTX is known to be right on hardware, and owes nothing to the simulator."""

from dataclasses import dataclass

import numpy as np
import pytest

from .harness import launch, tensor_map

_TYPE_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int8": "i8",
    "uint8": "u8",
    "int32": "i32",
    "int64": "i64",
}


@dataclass
class Compiled:
    ptx: str
    arguments: list
    threads: int
    shared: int
    arrays: list

    def run(self, grid, ptx=None):
        # Triton adds two pointers to scratch memory, which these kernels do not use.
        arguments = [*self.arguments, np.uint64(0), np.uint64(0)]
        return launch(
            ptx or self.ptx, arguments, grid=grid, threads=self.threads, shared=self.shared, arrays=self.arrays
        )


@pytest.fixture(scope="module")
def triton_compile(tmp_path_factory):
    """Compile a kernel for these arguments, specialised as Triton's own launcher would.

    A pair of an array and a box is a tensor descriptor.
    """
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.experimental.gluon._runtime import GluonASTSource

    def compile_for(capability, function, *arguments, num_warps=4, num_stages=3):
        signature, constants, attributes, passed = {}, {}, {}, []
        for index, (parameter, argument) in enumerate(zip(function.params, arguments, strict=True)):
            is_array = isinstance(argument, np.ndarray)
            if parameter.is_constexpr or (type(argument) is int and argument == 1):
                signature[parameter.name], constants[parameter.name] = "constexpr", argument
                continue
            if isinstance(argument, tuple):
                array, box = argument
                signature[parameter.name] = f"tensordesc<{_TYPE_NAMES[array.dtype.name]}{list(box)}>"
                strides = [np.uint64(stride // array.itemsize) for stride in array.strides]
                passed += [argument, *array.shape, *strides]
                continue
            scalar = "fp32" if isinstance(argument, float) else "i32"
            signature[parameter.name] = f"*{_TYPE_NAMES[argument.dtype.name]}" if is_array else scalar
            if is_array or (scalar == "i32" and argument % 16 == 0):
                attributes[(index,)] = [["tt.divisibility", 16]]
            passed.append(argument)
        source = (GluonASTSource if function.is_gluon() else triton.compiler.ASTSource)(
            function, signature, constants, attributes
        )
        options = {"num_warps": num_warps, "num_stages": num_stages, "debug": bool(function.debug)}
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        described = [argument[0] for argument in passed if isinstance(argument, tuple)]
        places = [index for index, argument in enumerate(passed) if isinstance(argument, tuple)]
        for index, chosen in zip(places, kernel.metadata.tensordesc_meta or [], strict=True):
            swizzle, kind = (0, 32, 64, 128)[chosen["swizzle"]], "padded_fp4" if chosen["fp4_padded"] else "uint"
            passed[index] = tensor_map(passed[index][0], chosen["block_size"], swizzle, kind=kind)
        return Compiled(kernel.asm["ptx"], passed, 32 * kernel.metadata.num_warps, kernel.metadata.shared, described)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        # Only the PTX is wanted, and assembling it would take a third of the time.
        patch.setattr(CUDABackend, "make_cubin", lambda *arguments: b"")
        yield compile_for
