"""Triton's modules, and where in Despina each of their names lives. `triton.language` is `despina.language` itself."""

LANGUAGE_LEVEL = "3.8.0"

# These are the very modules on the right.
SAME_MODULES = {
    "triton.knobs": "despina.compat.knobs",
    "triton.testing": "despina.testing",
    "triton._filecheck": "despina.compat.filecheck",
    "triton._internal_testing": "despina.compat.internal_testing",
    "triton.tools.mxfp": "despina.compat.mxfp",
    "triton.tools.ragged_tma": "despina.compat.ragged_tma",
}

# These and all their submodules import, and refuse to be used.
OUT_OF_SCOPE = {
    "triton.experimental.gluon": "Gluon",
    "triton.backends.amd": "AMD's back end",
    "triton.language.extra.hip": "AMD's back end",
}

_CORE_ERRORS = "despina.core.errors"
_ERRORS = "despina.runtime.errors"
_BACKEND = "despina.compat.backend"
_BACKEND_API = "despina.runtime.backend_api"
_DRIVER = "despina.compat.driver"
_CACHE = "despina.compat.cache"
_UTILITIES = "despina.compat.utilities"
_TUNING = "Autotuner Config Heuristics autotune heuristics"
_WRAPPERS = "JITFunction KernelInterface MockTensor TensorWrapper reinterpret"
_COMPILER = {
    "despina": "ASTSource CompilationError CompiledKernel OutOfResources compile",
    "despina.runtime.hooks": "LazyDict",
    "despina.runtime.arguments.signature": "GPUTarget",
    _BACKEND: "make_backend",
    _BACKEND_API: "BaseBackend",
    _CACHE: "get_cache_manager triton_key",
    _DRIVER: "driver max_shared_mem",
}

# module: {Despina's module: its names, each as `name` or as `their_name=our_name`}
ASSEMBLED: dict[str, dict[str, str]] = {
    "triton": {
        "despina": f"{_WRAPPERS} AsyncCompileMode CompilationError Config OutOfResources autotune cdiv compile "
        "constexpr_function heuristics jit next_power_of_2 set_allocator FutureKernel=CompiledKernel "
        "TritonError=DespinaError",
        _CORE_ERRORS: "InterpreterError=KernelError",
        "despina.language.aggregates": "aggregate",
        "despina.language.context": "must_use_result",
    },
    "triton.errors": {_CORE_ERRORS: "TritonError=DespinaError"},
    "triton._utils": {
        _UTILITIES: "TRITON_MAX_TENSOR_NUMEL canonicalize_dtype find_paths_if get_iterable_path "
        "get_primitive_bitwidth is_power_of_two type_canonicalisation_dict validate_block_shape",
    },
    "triton._C": {},
    "triton._C.libtriton": {_UTILITIES: "get_cache_invalidating_env_vars", "despina.compat.cublas": "nvidia"},
    "triton.backends": {_BACKEND_API: "BaseBackend", _DRIVER: "Backend DriverBase backends"},
    "triton.backends.compiler": {
        _BACKEND: "Language",
        _BACKEND_API: "BaseBackend",
        "despina.runtime.arguments.signature": "GPUTarget",
    },
    "triton.backends.driver": {_DRIVER: "DriverBase GPUDriver=CudaDriver"},
    "triton.backends.nvidia": {},
    "triton.backends.nvidia.compiler": {
        _BACKEND: "get_ptxas min_dot_size ptx_get_version",
        _BACKEND_API: "CUDABackend CUDAOptions",
    },
    "triton.backends.nvidia.driver": {_DRIVER: "CudaDriver CudaUtils"},
    "triton.compiler": _COMPILER,
    "triton.compiler.compiler": _COMPILER,
    "triton.compiler.errors": {
        _CORE_ERRORS: "CompilationError CompileTimeAssertionFailure UnsupportedLanguageConstruct=CompilationError",
    },
    "triton.experimental": {},
    "triton.runtime": {
        "despina": f"{_TUNING} {_WRAPPERS} OutOfResources",
        _CORE_ERRORS: "InterpreterError=KernelError",
        _DRIVER: "driver",
    },
    "triton.runtime._allocation": {"despina": "set_allocator", _UTILITIES: "NullAllocator _allocator=allocator"},
    "triton.runtime._async_compile": {"despina": "AsyncCompileMode FutureKernel=CompiledKernel"},
    "triton.runtime.autotuner": {
        "despina": f"{_TUNING} JITFunction KernelInterface OutOfResources",
        _ERRORS: "AutotunerError PTXASError=AssemblerError",
        _DRIVER: "driver",
    },
    "triton.runtime.cache": {
        _CACHE: "CacheManager=FileCacheManager FileCacheManager _base32=base32 get_cache_manager knobs triton_key",
    },
    "triton.runtime.driver": {_DRIVER: "DriverConfig driver"},
    "triton.runtime.errors": {
        _CORE_ERRORS: "InterpreterError=KernelError OutOfResources TritonError=DespinaError",
        _ERRORS: "AutotunerError PTXASError=AssemblerError",
    },
    "triton.runtime.interpreter": {_UTILITIES: "InterpretedFunction"},
    "triton.runtime.jit": {
        "despina": f"{_WRAPPERS} constexpr_function jit",
        "despina.language.parameters": "KernelParam",
        "despina.language.source": "ConstexprFunction JITCallable=SourceFunction",
        "despina.runtime.arguments.specialization": "serialize_specialization_data",
        "despina.runtime.device_cache": "compute_cache_key",
        "despina.runtime.jit": "T",
        _DRIVER: "driver",
        _UTILITIES: "find_paths_if get_iterable_path mangle_type type_canonicalisation_dict",
    },
    "triton.tools": {},
    "triton.tools.disasm": {"despina.runtime.gpu.assembler": "get_sass=disassemble", _UTILITIES: "extract"},
    "triton.tools.tensor_descriptor": {"despina": "TensorDescriptor"},
}
