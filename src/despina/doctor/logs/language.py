"""Kernels and launches that break a rule of Triton's language, as they appear in logs."""

from __future__ import annotations

from despina.doctor.findings import Fix
from despina.doctor.logs.rules import Case, Cause, rule, rules_in


@rule("invalid-kernel", "Triton", r"(?:arange's range|Shape element \d+) must be a power of 2")
def _not_power_of_two(case: Case) -> Cause:
    fixes = [
        Fix("Round the size up with triton.next_power_of_2, and mask the rest"),
        Fix("If a library's kernel takes it from the model, upgrade the library or choose another back end"),
    ]
    return Cause("A kernel makes a block whose size is not a power of two", fixes)


@rule(
    "invalid-kernel",
    "Triton",
    r"arange's arguments must be of type tl\.constexpr",
    r"Shape element \d+ must have type `constexpr",
)
def _not_constant(case: Case) -> Cause:
    fix = Fix("Annotate the parameter, and every variable that the size passes through, with tl.constexpr")
    return Cause("A kernel makes a block whose size is not known at compile time", [fix])


@rule("invalid-kernel", "Triton", r"exceeds triton maximum tensor numel", r"Input shapes should have M >=")
def _block_size(case: Case) -> Cause:
    if "numel" in case.match[0]:
        return Cause("A kernel makes a block larger than Triton allows", [Fix("Loop over smaller blocks")])
    return Cause("The blocks of a dot are smaller than Triton allows", [Fix("Pad them to 16, and mask the rest")])


@rule("invalid-kernel", "Triton", r"Cannot access global variable (?P<name>\w+) from within @jit")
def _plain_global(case: Case) -> Cause:
    fix = Fix("Pass it as an argument, or assign it `tl.constexpr(value)`")
    return Cause(f"A kernel reads the global `{case('name')}`, which is not a tl.constexpr", [fix])


@rule("invalid-kernel", "Triton", r"NameError\(['\"](?P<name>\w+) is not defined")
def _name_unknown(case: Case) -> Cause:
    fixes = [
        Fix("Import or define it at the top of the module, and not inside a function"),
        Fix("If the kernel assigns it in a branch or a loop, give it a value before that"),
    ]
    return Cause(f"A kernel uses `{case('name')}`, which is neither its own nor a global of its module", fixes)


@rule(
    "invalid-kernel",
    "Triton",
    r"Did you forget to add @triton\.jit",
    r"is not a Triton function itself|Unsupported function referenced",
    r"Cannot call @triton\.jit'd outside of the scope of a kernel",
)
def _across_the_boundary(case: Case) -> Cause:
    fixes = [
        Fix("Decorate what a kernel calls with @triton.jit, and launch a kernel as kernel[grid](...)"),
        Fix("If TRITON_INTERPRET is set, set it before Triton is imported"),
    ]
    return Cause("A kernel calls plain Python, or plain Python calls what only a kernel may", fixes)


@rule("invalid-kernel", "Triton", r"Loop-carried variable (?P<name>\w+) has initial type")
def _type_changes(case: Case) -> Cause:
    fix = Fix("Start it with the type and shape that the loop gives it, or convert it back with `.to`")
    return Cause(f"`{case('name')}` changes its type or shape inside a kernel's loop", [fix])


@rule(
    "invalid-kernel",
    "Triton",
    r"dynamic_func\(\) (?:missing|got|takes)",
    r"Keyword argument \w+ was specified but unrecognised",
)
def _launch_differs(case: Case) -> Cause:
    fix = Fix("Compare the launch and the autotuner's configs with the kernel. An option may need a newer Triton")
    return Cause("A launch's arguments are not the kernel's parameters", [fix])


@rule(
    "invalid-kernel",
    "Triton",
    r"Cannot make_shape_compatible|Cannot broadcast, (?:the expanded size|rank mismatch)|not compatible for matmul",
    r"(?:Mask|Value) argument cannot be block type|Both inputs must be (?:either )?2D",
)
def _shapes_differ(case: Case) -> Cause:
    fix = Fix("Give the pointers, the mask and the value one shape, adding axes with `[:, None]`")
    return Cause("A kernel combines blocks whose shapes do not fit", [fix])


@rule(
    "invalid-kernel",
    "Triton",
    r"invalid operands of type|Both operands must be same dtype|must have the same dtype!|Unsupported ptr type",
    r"Expected dtype \[.{1,100}?\] but got|[Mm]ismatched type for \w+ between then block|atomic_\w+ does not support",
    r"cannot convert .{1,200}? to tensor|unexpected type \w+|input arg type does not match",
)
def _types_differ(case: Case) -> Cause:
    fix = Fix("Convert it with `.to`, load what a pointer points to, and pass only tensors and Python's numbers")
    return Cause("An operation in a kernel was given a value of a type that it does not take", [fix])


@rule(
    "invalid-kernel",
    "Triton",
    r"[Uu]nsupported (?:AST )?node|UnsupportedLanguageConstruct|unsupported tensor index",
    r"Cannot have `return` statements inside|Only `range` and `static_range` iterators",
)
def _not_in_the_language(case: Case) -> Cause:
    fix = Fix("Write it with masks, `tl.where` and `for` over a range. A block cannot be indexed or sliced")
    return Cause("A kernel uses a part of Python that Triton's language lacks", [fix])


@rule("invalid-kernel", "Triton", r"could not get source code|@jit functions should be defined in a Python file")
def _no_source(case: Case) -> Cause:
    fix = Fix("Define the kernel in a .py file, and ship that file with a frozen program")
    return Cause("Triton compiles a kernel from its source, and this one has no file", [fix])


@rule("invalid-kernel", "Triton", r"Conflicting meta-parameters")
def _tuned_and_given(case: Case) -> Cause:
    return Cause("A launch passes a value that the autotuner also sets", [Fix("Leave it out of the launch")])


RULES = rules_in(globals())
