"""Packages whose releases do not agree: one uses a name or an argument that the other does not have."""

from __future__ import annotations

import re

from despina.doctor.findings import Fix
from despina.doctor.logs.errors import LAYERS, MODULE
from despina.doctor.logs.rules import Case, Cause, rule, rules_in

_OWNER = rf"(?P<owner>(?!triton){MODULE})"
_WRONG_CALL = (
    r"(?:got an unexpected keyword argument '\w+'|got multiple values for argument"
    r"|takes (?:no arguments|(?:from \d+ to )?\d+ positional arguments?)|missing \d+ required [\w-]+ argument"
    r"|incompatible function arguments|expected at most \d+ argument)"
)
# How the functions and classes of a layer are named, for the errors that give no module.
_NAMES = {
    "FlashAttention": r"_?flash_attn|(?:\w+::)?(?:varlen_)?[fb]wd$",
    "xFormers": r"memory_efficient_attention",
    "PyTorch": r"torch\b",
    "Triton": r"JITFunction|CompiledKernel|Autotuner|GridExecutor|ASTSource|KernelMetadata|AttrsDescriptor",
}


def _disagreement(case: Case, owner: str, fact: str) -> Cause:
    """`owner` has the name, and is empty if the log does not tell."""
    user = case.raiser if case.raiser != owner else ""
    if owner:
        title = f"{user or 'The code'} was written for another release of {owner}: {fact}"
    else:
        title = f"{user} and the code that it calls are of releases that do not agree: {fact}"
    fixes = [
        Fix(f"Install the release of {owner or 'each package'} that {user or 'the code'} asks for, or upgrade both"),
        Fix("This lists the requirements that are not met", [case.pip.check()]),
    ]
    why = "In code that never ran, it may simply be a slip." if owner and not user else ""
    return Cause(title, fixes, why, code="triton-version" if owner == "Triton" else "", layer=owner or user)


def _owner_of(name: str) -> str:
    return next((layer for layer, pattern in _NAMES.items() if re.match(pattern, name)), "")


@rule(
    "version-mismatch",
    "Python",
    rf"cannot import name '(?P<name>\w+)' from '{_OWNER}[.']",
    rf"ModuleNotFoundError: No module named '(?P<name>{_OWNER}\.[\w.]+)'",
    rf"AttributeError: module '{_OWNER}(?:\.[\w.]+|_torch)?' has no attribute '(?P<name>\w+)'",
    unless=("shadowed", "extension-", "system-too-old", "xformers-mismatch", "cuda-library-", "import-fails"),
)
def _name_missing(case: Case) -> Cause:
    return _disagreement(case, LAYERS[case("owner")], f"there is no `{case('name')}`")


@rule("version-mismatch", "Python", rf"(?:Type|Runtime)Error: (?P<name>[\w.:]{{1,100}})\(\):? {_WRONG_CALL}")
def _call_differs(case: Case) -> Cause | None:
    # That is the launch of a kernel, which `language` explains.
    if case("name") == "dynamic_func":
        return None
    # Triton calls the functions that a kernel names, so there its own frames are the caller's.
    owner = _owner_of(case("name")) or ("Triton" if case.raiser == "Triton" else "")
    # In the user's own code it may as well be a slip, and PyTorch only passes calls on.
    if not owner and case.raiser in ("", "PyTorch"):
        return None
    return _disagreement(case, owner, f"`{case('name')}` takes other arguments")


@rule("version-mismatch", "Python", r"AttributeError: '(?P<kind>\w+)' object has no attribute '(?P<name>\w+)'")
def _attribute_missing(case: Case) -> Cause | None:
    owner = _owner_of(case("kind"))
    return _disagreement(case, owner, f"`{case('kind')}` has no `{case('name')}`") if owner else None


@rule("version-mismatch", "FlashAttention", r"(?:not enough|too many) values to unpack \(expected \d+")
def _results_differ(case: Case) -> Cause | None:
    call = case.log.text[max(0, case.match.start() - 300) : case.match.start()]
    if not re.search(r"flash_attn|unpad_input|memory_efficient_attention|fmha", call):
        return None
    return _disagreement(case, "FlashAttention", "a function returns another number of results")


@rule("version-mismatch", "TransformerEngine", r"in set_extra_state .{0,200}?KeyError: 'recipe'")
def _state_of_version_one(case: Case) -> Cause:
    fix = Fix("Upgrade", [case.pip.install("--no-build-isolation", "transformer-engine[pytorch]>=2.5")])
    return Cause("The checkpoint holds the FP8 state of TransformerEngine 1, which 2.0 to 2.4 may not read", [fix])


@rule(
    "version-mismatch",
    "FlashAttention",
    r"Requires Flash-[Aa]ttention version (?P<wanted>[<>=\d., post]+?) but got (?P<have>[\w.+]*\w)",
)
def _outside_range(case: Case) -> Cause:
    wanted = case("wanted").replace(" ", "")
    fix = Fix("Install a release in that range", [case.pip.install("--no-build-isolation", f"flash-attn{wanted}")])
    return Cause(f"FlashAttention is {case('have')}, where {wanted} is required", [fix])


@rule("version-mismatch", "TransformerEngine", r"Transformer ?Engine package version mismatch")
def _parts_differ(case: Case) -> Cause:
    command = case.pip.install("--no-build-isolation", "--upgrade", "transformer-engine[pytorch]")
    return Cause("TransformerEngine's packages are of different releases", [Fix("Install them together", [command])])


@rule("version-mismatch", "vLLM", r"Attempted to assign .{1,200}? multimodal tokens to \d+ placeholders")
def _placeholders_differ(case: Case) -> Cause:
    why = "Usually transformers is of another release than this vLLM was tested with."
    fix = Fix("Install a transformers of the same date as your vLLM, or upgrade both")
    return Cause("The model and its processor disagree on the number of tokens in an image", [fix], why)


RULES = rules_in(globals())
