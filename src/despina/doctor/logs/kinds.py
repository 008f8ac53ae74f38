"""Errors that no rule knows, sorted by the words with which any library refuses a tensor, a GPU or a setting.

These rules see only the message of the error that a program died of, and the first that matches decides.
"""

from __future__ import annotations

from despina.doctor.findings import Fix
from despina.doctor.logs.rules import Case, Cause, rule, rules_in
from despina.doctor.remedies import EXAMINE

_REFUSES = (
    r"(?:not (?:yet |currently |be )?(?:support|implement|available|compatible|allowed)|[Uu]nsupported|incompatible"
    r"|doesn't support|only (?:be |currently )?(?:support|available|works|implemented)|supports? only|[Rr]equire"
    r"|must (?:be|have)|needs)"
)
_GPU = (
    r"(?:[Cc]ompute[ _][Cc]apabilit|(?:device|GPU|CUDA) (?:capabilit|arch)|\b(?i:sm)[_ ]?\d{2,3}"
    r"|Turing|Volta|Pascal|Ampere|\bAda\b|Hopper|Blackwell|\b[AHBV][12]00\b)"
)
_TYPE = r"(?:\b[dD][tT]ype|[Dd]ata ?type|scalar[_ ]type|\b(?i:b?float(?:16|32|64)|[fb][pf](?:16|32)|u?int(?:32|64))\b)"
_VERSION = r"v?\d+\.\d+[\w.]*"


def _near(first: str, second: str) -> tuple[str, str]:
    return f"{first}.{{0,100}}?{second}", f"{second}.{{0,100}}?{first}"


def _who(case: Case) -> str:
    return case.raiser or "A library"


@rule(
    "package-absent",
    "",
    r"No module named '(?P<name>[\w-]+)'",
    r"No package metadata was found for (?P<name>[\w-]+)",
    r"\b(?P<name>[\w-]+)[`'\"]? (?:package |library |module )?(?:is not|isn't|must be|to be|needs to be) installed",
    r"(?:[Pp]lease|need to|must) install (?:the )?[`'\"]?(?!it\b|a\b|from\b|with\b)(?P<name>[\w-]+)",
)
def _absent(case: Case) -> Cause:
    fixes = [
        Fix("Install the package that provides it, for the Python that runs"),
        Fix("If it is installed, import it by itself: the caller may hide why that fails"),
    ]
    return Cause(f"`{case('name')}` is needed, and is not installed", fixes)


@rule(
    "version-mismatch",
    "",
    r"cannot import name '(?P<name>\w+)' from '(?P<owner>\w+)[\w.]*' \([^)]{0,300}-packages",
    r"No module named '(?P<name>(?P<owner>\w+)\.[\w.]+)'",
    r"module '(?P<owner>\w+)[\w.]*' has no attribute '(?P<name>\w+)'",
)
def _name_missing(case: Case) -> Cause:
    owner = case("owner")
    fixes = [
        Fix(f"Install the release of {owner} that the caller asks for, or upgrade both", [case.pip.check()]),
        Fix(f"See that no file or folder of yours is named `{owner}`"),
    ]
    title = f"{case.raiser or 'The code'} was written for another release of {owner}: there is no `{case('name')}`"
    return Cause(title, fixes)


@rule("device-gate", "GPU", *_near(_REFUSES, _GPU))
def _gpu_refused(case: Case) -> Cause:
    fix = Fix("Choose another back end, format or release of it, or use a GPU of the kind that it names")
    return Cause(f"{_who(case)} has this feature only for other GPUs than this one", [fix])


@rule(
    "version-mismatch",
    "",
    rf"(?:[Rr]equires?|needs?|at least|[Mm]inimum|only support\w*) .{{0,60}}?(?:[<>=]=|[<>]|version|CUDA) ?{_VERSION}",
    rf"{_VERSION}\+? (?:or|and) (?:higher|newer|later|above|greater)|{_VERSION}\S* is required",
    r"[Pp]lease (?:upgrade|update|downgrade)|(?:version|is) too (?:old|low|new)|[Vv]ersion mismatch",
    r"[Uu]nsupported \w* ?version|version \S* ?(?:is not supported|does not match)",
)
def _release_refused(case: Case) -> Cause:
    fixes = [Fix("Install the release that the message names, or the caller's release of that date"), EXAMINE]
    return Cause(f"{_who(case)} needs another release of a package or of CUDA than the one that is installed", fixes)


@rule(
    "wrong-device",
    "",
    r"(?:must|should) be (?:on |a )(?:the same |a )?(?:CUDA|cuda|GPU|device)",
    r"[Ee]xpected .{0,40}?(?:CUDA|cuda) (?:tensor|device)",
    r"is_cuda\(?\)? to be true|arguments from the 'CPU' backend|only (?:available|supported) (?:for|on) (?:GPU|CUDA)",
    r"needs CUDA|[Tt]ensors must be CUDA|on different devices|No backend type associated with device type cpu",
)
def _wrong_device(case: Case) -> Cause:
    fix = Fix("Move the model and every argument to one GPU, and check that PyTorch sees it")
    return Cause("An operator for GPUs was given a tensor that is on the CPU, or on another GPU", [fix])


@rule(
    "unsupported-layout",
    "",
    r"(?:must (?:be|have)|[Ee]xpected|not|non-|requires?) ?.{0,40}?(?:contiguous|stride\b|aligned\b|-major)",
    r"is_contiguous|stride\(-?\d\)|[Mm]isaligned|_stride ==",
)
def _layout_refused(case: Case) -> Cause:
    fix = Fix("Call `.contiguous()` on it, or pad its rows to 16 bytes and take a slice. A gradient can be at fault")
    return Cause(f"{_who(case)} needs a tensor to be contiguous or aligned, and got a view that is not", [fix])


@rule(
    "unsupported-shape",
    "",
    *_near(_REFUSES, r"(?:[Hh]ead[ _]?(?:dim|size)|hdim)"),
    r"(?:[Hh]ead[ _]?(?:dim|size)\w*).{0,40}?(?:[<>]=?|at most|should be)",
)
def _head_refused(case: Case) -> Cause:
    fix = Fix("Choose another attention back end, or pad the heads to a size that it takes")
    return Cause(f"{_who(case)} has no attention kernel for this head size", [fix])


@rule(
    "unsupported-shape",
    "",
    r"(?:divisible by|multiples? of|must divide|power of (?:2|two))",
    r"\w\)? ?% ?\S+ ?== ?0",
)
def _size_refused(case: Case) -> Cause:
    fix = Fix("Pad or change the size that the message names. With several GPUs, it is each GPU's share that counts")
    return Cause(f"A size is not the multiple that {case.raiser or 'a library'} needs", [fix])


@rule(
    "unsupported-dtype",
    "",
    *_near(_REFUSES, _TYPE),
    rf"[Ee]xpected .{{0,60}}?{_TYPE}|{_TYPE}.{{0,60}}?(?:mismatch|should be|(?:do|does) not match)",
    r"not implemented for '\w+'|Input type \(\S+\) and \w+ type|Unconvertible NCCL type",
)
def _type_refused(case: Case) -> Cause:
    fix = Fix("Cast it to the type that the message names, or load the model in that type")
    return Cause(f"{_who(case)} was given a tensor of a type that it does not take there", [fix])


@rule(
    "unsupported-shape",
    "",
    r"must have shape|[Ii]nvalid shape|shape .{0,60}?is invalid for|shapes? .{0,40}?(?:mismatch|cannot be|must|should)",
    r"size of tensor \w \(\d+\) must match|[Ss]izes? of tensors must match|(?:size|dimension)s? mismatch",
    r"(?:[Ii]ncompatible|[Ii]nconsistent|[Mm]ismatched) (?:shape|dimension|size)|must be (?:a )?\d-?(?:D\b|dim)",
    r"Dimension out of range|[Ee]xpected .{0,40}?(?:shape|\d dimensions|\dD\b)|batch size must be",
)
def _shape_refused(case: Case) -> Cause:
    fix = Fix("Compare the shapes, and the order of their axes, with what this release of the function documents")
    return Cause(f"{_who(case)} was given tensors whose shapes are not those that it expects", [fix])


@rule(
    "options-conflict",
    "",
    r"(?:not (?:yet |currently )?(?:supported|compatible|allowed|implemented)|incompatible) (?:with|when|together)",
    r"(?:cannot|can't|can not) be (?:used|combined|enabled|set) (?:with|together|when|at the same)|mutually exclusive",
    r"only (?:be )?(?:supported|used|works|available) (?:with|when)",
)
def _options_conflict(case: Case) -> Cause:
    fix = Fix("Turn one of them off. A newer release may allow both")
    return Cause(f"{_who(case)} cannot use together two of the features that were asked for", [fix])


@rule(
    "setting-missing",
    "",
    r"(?:must|needs? to|should) be (?:set|specified|provided|enabled|initialized|called)",
    r"(?:is|was) not (?:set|initialized)",
    r"(?:[Pp]lease|must|need to) (?:set|specify|provide|pass|enable|call)|requires --|has not been initialized",
)
def _setting_missing(case: Case) -> Cause:
    fix = Fix("Give the option, variable or earlier call that the message names")
    return Cause(f"{_who(case)} needs a setting or a step that was left out", [fix])


@rule(
    "unsupported-feature",
    "",
    r"NotImplementedError: |not (?:yet |currently )?(?:supported|implemented)",
    r"(?:does not|doesn't|do not) (?:yet )?support",
    r"\b[Uu]nsupported |only supports? |[Uu]nknown \w+ ?\w*: .{0,60}?[Mm]ust be one of",
)
def _feature_refused(case: Case) -> Cause:
    fix = Fix("Upgrade it, or do without the feature, model or back end that the message names")
    return Cause(f"This release of {case.raiser or 'a library'} does not have what was asked of it", [fix])


@rule(
    "version-mismatch",
    "",
    r"\b(?P<kind>\w*(?:Config|Tokenizer\w*|Processor|Cache|Backend))'? (?:object )?has no attribute '?(?P<name>\w+)",
)
def _attribute_missing(case: Case) -> Cause:
    fix = Fix("Install the transformers that the caller asks for, or upgrade both", [case.pip.check()])
    title = f"{case.raiser or 'The code'} was written for another release of transformers or of the model"
    return Cause(f"{title}: `{case('kind')}` has no `{case('name')}`", [fix])


@rule(
    "file-fault",
    "",
    r"(?P<reason>No such file or directory|Permission denied|Read-only file system): '(?P<file>[^']+)'",
)
def _file_fault(case: Case) -> Cause:
    if case("reason").startswith("No such"):
        fix = Fix(
            "Install it and put it on the PATH if it is a program. Otherwise check the path, in the container too"
        )
        return Cause(f"`{case('file')}` does not exist", [fix])
    return Cause(f"This user may not use `{case('file')}`", [Fix("Change its owner, or name another place")])


RULES = rules_in(globals())
