"""Runs one kernel twice and compares all its memory. A printed program includes this text, so it stands alone."""

from unittest import mock

import numpy as np
import torch

import despina
import despina.language as tl  # noqa: F401 (for the kernel)
from despina.core.options import CompileOptions
from despina.frontend.lowering import build_ir
from despina.interp import Interpreter, Region
from despina.runtime.arguments.binding import Binding, specialize

TORCH_NAMES = {"int1": "bool", "float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}
# A card checks no addresses, so there each buffer lies between this many elements that must stay as they are.
CARD_MARGIN = 256


class WrongValues(AssertionError):
    """The compiled kernel and the interpreter disagree."""


def elements(spec):
    dtype, size = getattr(torch, TORCH_NAMES.get(spec["dtype"], spec["dtype"])), spec["size"]
    if "values" in spec:
        return torch.tensor(spec["values"], dtype=dtype)
    generator = np.random.default_rng(spec["seed"])
    if dtype is torch.bool:
        return torch.from_numpy(generator.random(size) < 0.6)
    if spec["bound"] is not None:
        least = spec.get("least", -spec["bound"] * dtype.is_signed)
        return torch.from_numpy(generator.integers(least, spec["bound"] + 1, size)).to(dtype)
    noise = generator.integers(256, size=(size, dtype.itemsize), dtype=np.uint8)
    # Random bits alone would rarely give zeros, infinities, ties or the ends of a range.
    edges = generator.choice(np.uint8([0, 0, 0, 0x80, 0xFF, 0x7F, 0x7C, 0x3F, 0x40]), noise.shape)
    return torch.from_numpy(np.where(generator.random((size, 1)) < 0.3, edges, noise).ravel()).view(dtype)


def make_arguments(specs, device):
    """The kernel's arguments, and by name each buffer's tensor and the bytes round it."""
    arguments, tensors, margins = [], {}, {}
    for name, spec in specs.items():
        if isinstance(spec, int):
            arguments.append(spec)
            continue
        if "alias" in spec:
            whole, start = tensors[spec["alias"]], spec.get("view")
            arguments.append(whole if start is None else whole[start : start + 1])
            continue
        data = elements(spec)
        margin = CARD_MARGIN * data.itemsize * (device != "cpu")
        start = margin + spec["offset"] * data.itemsize
        room = torch.full((start + data.nbytes + margin,), 0xFF, dtype=torch.uint8, device=device)
        room[start : start + data.nbytes] = data.view(torch.uint8)
        tensor = tensors[name] = room[start : start + data.nbytes].view(data.dtype)
        margins[name] = room[:start], room[start + data.nbytes :]
        geometry = [spec[key] for key in ("shape", "strides", "block") if key in spec]
        arguments.append(despina.TensorDescriptor(tensor, *geometry) if geometry else tensor)
    return arguments, tensors, margins


def interpret_as_written(kernel, launch):
    values, tensors, _ = make_arguments(launch["arguments"], "cpu")
    described = list(map(specialize, kernel.params, values))
    options = CompileOptions(launch["options"]["num_warps"])
    function = build_ir(kernel, dict(zip(kernel.arg_names, described)), options, None, simplify=False)
    numbers = [slot for slot in Binding(kernel.arg_names, described, values).slots if slot is not None]
    regions = [Region(name, tensor.data_ptr(), tensor.nbytes) for name, tensor in tensors.items()]
    Interpreter(function, options).launch((*launch["grid"], 1, 1)[:3], numbers, regions)
    return tensors


def as_numbers(tensor):
    return (tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()).numpy()


def check(kernel, launch, expected, target=None, device="cpu", disable=()):
    """On the CPU, no `target` means the interpreter after the builder's folding, and "native" the CPU's own code.

    Returns the compiled kernel.
    """
    values, tensors, margins = make_arguments(launch["arguments"], device)
    # These grids are small, and the simulator is to pack their programs all the same.
    place = {"target": None, "cpu": "native"} if target == "native" else {"target": target, "cpu": "interpreter"}
    with despina.configure(**place, disable=disable), mock.patch("despina.compiler.lowered.MIN_PACKED_BLOCKS", 1):
        compiled = kernel[launch["grid"]](*values, **launch["options"])
    for name, tensor in tensors.items():
        got, wanted = as_numbers(tensor), as_numbers(expected[name])
        wrong = np.flatnonzero((got != wanted) & ((got == got) | (wanted == wanted)))
        if len(wrong):
            first = wrong[:8]
            raise WrongValues(
                f"wrong values\n`{name}` differs in {len(wrong)} of {len(got)} elements, first at {first.tolist()}\n"
                f"  got      {got[first].tolist()}\n  expected {wanted[first].tolist()}"
            )
        if not all((margin == 0xFF).all() for margin in margins[name]):
            raise WrongValues(f"a store out of bounds\nthe bytes round `{name}` have changed")
    return compiled
