"""Operators whose first result may leave the kernel quantised.

That result is rounded to its dtype first, so it has the same bits as `quantize` of the dense one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from despina.ops.checks import OperandError
from despina.ops.custom_op import CustomOp
from despina.ops.device import KERNEL_DTYPES
from despina.ops.quantization import custom_ops, functions
from despina.ops.quantization.formats import Scheme, as_scheme, scheme_of
from despina.ops.quantization.kernels.tiles import Plain
from despina.ops.quantization.tensor import QuantizedTensor
from despina.ops.rowwise.kernels.output import OutputArgs, OutputConfig

# The shape and dtype of a dense result.
Blank = tuple[tuple[int, ...], torch.dtype]

_SCHEME_OPTIONS = ("element", "per", "block", "power_of_two", "symmetric", "hadamard")
_OPTIONS = (*_SCHEME_OPTIONS, "scale", "stochastic_seed", "amax", "with_transpose")


class Output:
    """The arrays of one result, and the two ways to fill them. A dense one has only `data`."""

    def __init__(
        self,
        blank: Blank,
        device: torch.device,
        scheme: str = "",
        given_scale: Tensor | None = None,
        amax: Tensor | None = None,
        with_transpose: bool = False,
    ) -> None:
        self.shape, self.dtype = blank
        self.scheme = as_scheme(scheme) if scheme else None
        self.given_scale, self.amax = given_scale, amax
        if self.scheme is None:
            self.data = torch.empty(self.shape, dtype=self.dtype, device=device)
            self.block_scales = self.scale = None
        else:
            self.data, self.block_scales, self.scale, _ = custom_ops.empty_parts(self.scheme, *blank, device)
        self.columnwise = self.data.new_empty(self.shape[::-1]) if with_transpose else None

    @property
    def needs_rows(self) -> bool:
        """Whether no element can be written before its whole row is known."""
        return self.scheme is not None and self.scheme.per == "row" and self.given_scale is None

    def write(self, values: Tensor) -> None:
        """The PyTorch path, and that of every empty tensor."""
        if self.scheme is None:
            self.data.copy_(values)
            if self.amax is not None and values.numel():
                self.amax.copy_(self.amax.maximum(custom_ops.amax(self.data, False)))
            return
        parts = custom_ops.quantize(values.to(self.dtype), self.scheme.text, self.given_scale, None, self.amax)
        self.data, self.block_scales, self.scale, _ = parts
        if self.columnwise is not None:
            self.columnwise.view(torch.uint8).copy_(self.data.view(torch.uint8).T)

    def launches(self, whole_rows: bool, pieces: int = 1) -> Iterator[dict[str, Any]]:
        """The `output_args` and `OUTPUT` of each launch of a kernel, which may see each row as two `pieces`.

        A scale that depends on other tiles takes a first launch that only measures. Computing the result twice moves
        no more bytes than storing it and reading it back.
        """
        whole = Plain.of((self.data, self.block_scales, self.scale, None), self.shape[-1])
        out = Plain(*whole[:4], *(length // pieces for length in whole[4:]))
        columnwise = None if self.columnwise is None else Plain.of((self.columnwise, None, None, None), self.shape[0])
        given = measured = None
        if self.scale is not None and self.given_scale is not None:
            given = self.given_scale.expand(self.scale.shape).contiguous()
        elif self.scale is not None and not (self.needs_rows and whole_rows):
            measured = torch.zeros_like(self.scale)
        output_args = OutputArgs(out, columnwise, given, measured, self.amax)
        for measures in (False,) if measured is None else (True, False):
            yield {"output_args": output_args, "OUTPUT": OutputConfig(KERNEL_DTYPES[self.dtype], self.scheme, measures)}


class FusingOperator:
    """Registers `despina::NAME` and `despina::NAME_fused`, which quantises the first result or records its amax.

    They are two because PyTorch differentiates no operator that writes to an argument. From the operands, `allocate`
    gives the first result's `Blank` and the `others`. `fill` takes an `Output`, those others and the operands, and
    its kernel may be one that `transposes`.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        allocate: Callable[..., Any],
        fill: Callable[..., None],
        *,
        others: int,
        transposes: bool,
    ) -> None:
        self.allocate, self.fill, self.transposes = allocate, fill, transposes
        request = "str scheme, Tensor? scale, Tensor(a!)? amax, bool with_transpose"
        dense = f"({schema}) -> ({', '.join(['Tensor'] * (1 + others))})"
        fused = f"({request}, {schema}) -> ({', '.join(['Tensor'] * (4 + others))})"
        self.dense = CustomOp(name, self._dense, schema=dense)
        self.fused = CustomOp(f"{name}_fused", self._fused, mutates_args=["amax"], schema=fused)
        self.dense.register_fake(functools.partial(self._dense, fake=True))
        self.fused.register_fake(functools.partial(self._fused, fake=True))

    def _run(self, request: tuple[Any, ...], operands: tuple[Any, ...], fake: bool) -> tuple[Output, list[Tensor]]:
        blank, *others = self.allocate(*operands)
        output = Output(blank, operands[0].device, *request)
        if not fake:
            self.fill(output, *others, *operands)
        return output, others

    def _dense(self, *operands: Any, fake: bool = False) -> Any:
        output, others = self._run((), operands, fake)
        return (output.data, *others) if others else output.data

    def _fused(self, *arguments: Any, fake: bool = False) -> tuple[Tensor, ...]:
        output, others = self._run(arguments[:4], arguments[4:], fake)
        return *custom_ops.returned((output.data, output.block_scales, output.scale, output.columnwise)), *others

    def __call__(
        self, operands: tuple[Any, ...], blank: Blank, out_format: str | None, options: dict[str, Any], seam: int = 0
    ) -> tuple[Any, ...]:
        """`options` are those of `quantize`, and `with_transpose`. At a `seam` the kernel's tiles start anew."""
        for name in options:
            if name not in _OPTIONS:
                raise OperandError(f"there is no keyword `{name}`; those of a quantisation are {', '.join(_OPTIONS)}")
        options = {name: value for name, value in options.items() if not _is_default(name, value)}
        if out_format is None and not options:
            return self._densely(operands)
        like, amax = operands[0].new_empty(()).expand(blank[0]), options.get("amax")
        functions.checked_state(like, None, amax)
        detached = tuple([value.detach() if isinstance(value, Tensor) else value for value in operands])
        if out_format is None:
            _check_amax_alone(operands, options)
            data, _, _, _, *others = self.fused("", None, amax, False, *detached)
            return data, *others
        options = {"block": (1, 128), **options} if out_format == "fp8_block" else options
        return self._quantized(detached, blank, like, out_format, options, seam)

    def _quantized(
        self, operands: tuple[Any, ...], blank: Blank, like: Tensor, format: str, options: dict[str, Any], seam: int
    ) -> tuple[Any, ...]:
        choices = {name: value for name, value in options.items() if name in _SCHEME_OPTIONS}
        scheme, scale = scheme_of(format, columns=like.shape[-1], **choices), options.get("scale")
        both = bool(options.pop("with_transpose", False))
        fuses = "stochastic_seed" not in options and not isinstance(scale, tuple)
        if fuses:
            scheme, scale = functions.with_scale(scheme, scale, like)
            same_codes = self.transposes and like.ndim == 2 and format == "fp8" and scheme.per == "tensor"
            fuses = _lies_within_rows(scheme, seam) and (same_codes or not both)
        if not fuses:
            dense, *others = self._densely(operands)
            if both:
                return functions.quantize_both(dense, format, **options), *others
            return functions.quantize(dense, format, layout="plain", **options), *others
        data, block_scales, scale, columnwise, *others = self.fused(
            scheme.text, scale, options.get("amax"), both, *operands
        )
        result = QuantizedTensor.from_parts((data, block_scales, scale, None), scheme, *blank)
        if both:
            transpose = QuantizedTensor.from_parts((columnwise, None, scale, None), scheme, columnwise.shape, blank[1])
            return (result, transpose), *others
        return result, *others

    def _densely(self, operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
        results = self.dense(*operands)
        return (results,) if isinstance(results, Tensor) else results


def _is_default(name: str, value: Any) -> bool:
    return value is None or (isinstance(value, bool) and value == (name == "symmetric"))


def needs_gradient(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any([isinstance(value, Tensor) and value.requires_grad for value in operands])


def _check_amax_alone(operands: tuple[Any, ...], options: dict[str, Any]) -> None:
    for name in options:
        if name != "amax":
            raise OperandError(f"`{name}` was given with no `out_format`; name a format, or leave it out")
    if needs_gradient(*operands):
        raise OperandError(
            "no gradient flows through a call that records `amax`; make it under torch.no_grad(), or leave `amax` out"
        )


def _lies_within_rows(scheme: Scheme, seam: int) -> bool:
    """Whether a tile of any height can be quantised alone. The other schemes are for weights."""
    one_row = scheme.block_rows == 1 and scheme.per != "matrix"
    return one_row and scheme.format != "int4" and not scheme.hadamard and seam % scheme.block_columns == 0
