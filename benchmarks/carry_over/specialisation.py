"""Recording what a compiled kernel was made from, and compiling it again from that record on a machine with no GPU."""

import ast
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

IS_DESPINA = hasattr(triton, "__despina__")
VERSION = (sys.modules["despina"] if IS_DESPINA else triton).__version__
OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl")
HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
MODULES = {"tl": tl, "triton": triton, "tl.math": tl.math}


def expression(value: Any) -> str:
    """Source text for a constant, which means the same under both compilers."""
    if isinstance(value, tl.constexpr):
        return expression(value.value)
    if isinstance(value, tl.dtype):
        return f"tl.dtype({str(value)!r})"
    if isinstance(value, float):
        return f"float('{value!r}')"
    if isinstance(value, tuple):
        return f"({''.join(f'{expression(item)}, ' for item in value)})"
    return repr(value)


def public_name(value: Any) -> str | None:
    """The name of one of the language's own modules or functions."""
    from triton.language.extra import libdevice

    for prefix, module in (MODULES | {"libdevice": libdevice}).items():
        name = getattr(value, "__name__", "").rpartition(".")[2]
        if value is module:
            return prefix
        if name and getattr(module, name, None) is value:
            return f"{prefix}.{name}"
    return "libdevice" if isinstance(value, ModuleType) and value.__name__.endswith("libdevice") else None


def standalone_source(kernel: Any) -> str:
    """A module with the kernel, its callees and its globals. Libraries choose these by the card that they find."""
    parts, seen = [HEADER], {"tl", "triton", "libdevice", kernel.__name__}

    def add_function(function: Any) -> None:
        scope = function.fn.__globals__
        for node in ast.walk(ast.parse(function.src)):
            if isinstance(node, ast.Name) and node.id in scope and node.id not in seen:
                seen.add(node.id)
                add_global(node.id, scope[node.id])
        parts.append(f"@triton.jit\n{function.src}")

    def add_global(name: str, value: Any) -> None:
        if public := public_name(value):
            parts.append(f"{name} = {public}\n")
        elif isinstance(value, triton.JITFunction):
            add_function(value)
            if name != value.__name__:
                parts.append(f"{name} = {value.__name__}\n")
        elif isinstance(value, tl.constexpr):
            parts.append(f"{name} = tl.constexpr({expression(value)})\n")

    add_function(kernel)
    return "\n".join(parts)


def describe(compiled: Any) -> dict[str, Any]:
    source, metadata = compiled.src, compiled.metadata
    names = source.fn.arg_names
    options = {name: getattr(metadata, name, None) for name in OPTIONS}
    if IS_DESPINA:
        # The metadata shows a default where the caller left the choice to the compiler.
        options["num_stages"] = compiled.variant.options.compile.num_stages
    record = {
        "name": source.fn.__name__,
        "registers": compiled.n_regs,
        "spills": compiled.n_spills,
        "shared": metadata.shared,
        "threads": getattr(metadata, "threads", 32 * metadata.num_warps),
        "options": {name: value for name, value in options.items() if value is not None},
        "constants": {names[path[0]]: expression(value) for path, value in source.constants.items() if len(path) == 1},
        "signature": dict(source.signature),
        "attributes": {names[path[0]]: value for path, value in source.attrs.items() if len(path) == 1 and value},
        "source": standalone_source(source.fn),
    }
    if IS_DESPINA:
        # A fallback exists only once a launch has failed the kernel's guard.
        fallback = compiled._fallback
        record |= {"failed_guard": fallback is not None, "guard": compiled.lowered.guard if compiled.lowered else ""}
        record["notes"] = (fallback or compiled).explain().splitlines()
    return record


def compile_again(record: dict[str, Any], stem: Path, architecture: int) -> Any:
    path = stem.with_suffix(".py")
    path.write_text(record["source"], encoding="utf-8")
    specification = importlib.util.spec_from_file_location("recorded_kernel", path)
    module = sys.modules["recorded_kernel"] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    kernel = getattr(module, record["name"])
    constants = {name: eval(text, {"tl": tl}) for name, text in record["constants"].items()}
    attributes = {(kernel.arg_names.index(name),): value for name, value in record["attributes"].items()}
    source = ASTSource(kernel, record["signature"], constants, attributes)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=record["options"])
    return compiled.fallback() if IS_DESPINA and record.get("failed_guard") else compiled


def assemble(results: dict[str, Any], row: str, folder: Path) -> None:
    """Write the source, PTX and cubin of a row's kernels, as configured by this compiler's run or else the other's."""
    compiler, other = ("despina", "triton") if IS_DESPINA else ("triton", "despina")
    sides = results["rows"][row]
    records = sides.get(compiler, {}).get("kernels") or sides.get(other, {}).get("kernels", [])
    folder.mkdir(parents=True, exist_ok=True)
    for index, record in enumerate(records):
        stem = folder / f"{row}-{index}-{record['name']}-{compiler}"
        compiled = compile_again(record, stem, results["architecture"])
        stem.with_suffix(".ptx").write_text(compiled.asm["ptx"], encoding="utf-8")
        if "cubin" in compiled.asm:
            stem.with_suffix(".cubin").write_bytes(compiled.asm["cubin"])
        report = (".txt", compiled.explain()) if IS_DESPINA else (".ttgir", compiled.asm["ttgir"])
        stem.with_suffix(report[0]).write_text(report[1], encoding="utf-8")
        print(f"{stem}.ptx")
