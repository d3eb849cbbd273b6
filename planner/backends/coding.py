"""Launches the kernels that expand and quantise, on stacks of matrices with any strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from dsl_kernels import jit
from dsl_kernels.quantized.formats import WHOLE, Format
from dsl_kernels.quantized.specs import WIDE, Expand, Groups, Quantize, Stack, Walk
from planner.model.devices import Device
from planner.model.integers import round_up
from planner.model.layouts import FULL_ALIGNMENT, Layout
from planner.model.problem import MAX_EXTENT, Offsets, Operand

# Takes an address for each array, then the kernel's remaining arguments.
_Launcher = Callable[..., None]


def _launcher(
    kernel: jit.Kernel,
    shape: Sequence[int],
    format: Format | None,
    arrays: Sequence[Operand | None],
    sms: int,
) -> _Launcher:
    """Leading axes that merge with the last of them take one launch."""
    if 0 in shape:
        return lambda *arguments: None
    given = [array or Operand("uint8", (0,) * len(shape)) for array in arrays]
    axes = [(size, [x.strides[axis] for x in given]) for axis, size in enumerate(shape[:-2]) if size > 1]
    batches, steps = axes.pop() if axes else (1, [0] * len(given))
    while axes and axes[-1][1] == [batches * step for step in steps] and batches * axes[-1][0] <= MAX_EXTENT:
        batches *= axes.pop()[0]
    (rows, columns), (height, width) = shape[-2:], format.block if format else (WHOLE, WHOLE)
    launch, walk = jit.load(kernel), Walk(batches, rows, columns, height, width, sms)
    strides = [(step, *x.strides[-2:]) for step, x in zip(steps, given, strict=True)]

    def run(addresses: Sequence[int], *others: Any) -> None:
        for index in product(*(range(size) for size, _ in axes)):
            starts = addresses
            for place, (_, outer) in zip(index, axes, strict=True):
                starts = [
                    at + place * step * x.itemsize for at, step, x in zip(starts, outer, given, strict=True)
                ]
            launch(walk, *[Stack(at, *own) for at, own in zip(starts, strides, strict=True)], *others)

    return run


def _spans_whole_strips(format: Format | None, columns: int) -> bool:
    return format is None or format.block[1] % WIDE == 0 or format.block[1] >= columns


@dataclass(frozen=True)
class Expansion:
    """A copy, in a float type, of quantised matrices or of plain ones. The fields are the kernel's view."""

    shape: tuple[int, ...]
    arrays: tuple[Any, ...]  # an Operand or None for the values and for each of the PARTS
    format: Format | None
    copy: Operand
    is_transposed: bool
    offsets: Offsets | None = None  # on the device: the matrices of empty groups are left out

    @staticmethod
    def of(
        shape: Sequence[int],
        arrays: Sequence[Any],
        format: Format | None,
        dtype: str,
        transposes: bool,
        pads: bool,
    ) -> Expansion:
        """The copy is row-major unless it `transposes`. One that `pads` has aligned lines, and is broadcast
        along the leading axes that the arrays are.
        """
        *stack, rows, columns = shape
        if transposes:
            rows, columns, format = columns, rows, format and format.transposed()
            arrays = [array and array.transposed() for array in arrays]
        if pads:
            stack = [
                size if any(x.strides[axis] for x in arrays if x) else 1 for axis, size in enumerate(stack)
            ]
        padded = Layout.of(dtype, (*stack, rows, round_up(columns, WIDE) if pads else columns))
        strides = Layout.of(dtype, (*stack, rows, columns), padded.strides).strides
        return Expansion((*stack, rows, columns), tuple(arrays), format, Operand(dtype, strides), transposes)

    @property
    def result(self) -> Operand:
        """The copy, as the caller sees it."""
        return self.copy.transposed() if self.is_transposed else self.copy

    @property
    def nbytes(self) -> int:
        return prod(self.shape[:-1]) * round_up(self.shape[-1], WIDE) * self.copy.itemsize

    def with_rows(self, rows: int) -> Expansion:
        return replace(self, shape=(*self.shape[:-2], rows, self.shape[-1]))

    def kernel(self, device: Device) -> jit.Kernel:
        (values, _, zero_points, tensor_scale), format, columns = self.arrays, self.format, self.shape[-1]
        size = WIDE // 2 if format and format.packed else min(WIDE * values.itemsize, FULL_ALIGNMENT)
        size = FULL_ALIGNMENT if format and format.woven else size
        steps = values.alignment, *(stride * values.itemsize for stride in values.strides[:-1])
        is_wide = (
            columns % WIDE == 0
            and values.column_stride == 1
            and not any(step % size for step in steps)
            and _spans_whole_strips(format, columns)
            and not (tensor_scale and tensor_scale.column_stride)
        )
        spec = Expand(
            format.dtype if format else values.dtype,
            format.scale_dtype if format else None,
            zero_points and zero_points.dtype,
            tensor_scale and tensor_scale.dtype,
            self.copy.dtype,
            WIDE if is_wide else 1,
            self.offsets.dtype if self.offsets else None,
            device.sm_limit > 0,
            bool(format and format.woven),
        )
        return jit.Kernel(spec.entry, spec, device.arch)

    def launcher(self, device: Device) -> Callable[[Sequence[int], int, int], None]:
        """A function of the addresses of the arrays and the copy, that of the boundaries, and a stream."""
        format, has_start = self.format, int(not (self.offsets and self.offsets.ends))
        launch = _launcher(
            self.kernel(device), self.shape, format, (*self.arrays, self.copy), device.sm_limit
        )
        numbers = (format.zero_point, format.tensor_scale) if format else (0.0, 1.0)
        return lambda addresses, offsets, stream: launch(
            addresses, Groups(offsets, has_start), *numbers, stream
        )


def runs_down_columns(values: Operand, format: Format) -> bool:
    """Whether the values are read better as their transpose."""
    return format.packed == -2 if format.packed else 0 < abs(values.row_stride) < abs(values.column_stride)


def quantizer(x: Layout, format: Format, device: Device) -> _Launcher:
    """A function of the addresses of x and of row-major zeroed peaks, values and scales, and a stream."""
    *stack, rows, columns = x.shape
    scales, values = (
        Operand(dtype, Layout.of(dtype, (*stack, *format.extents(part, rows, columns))).strides)
        for part, dtype in (("scales", "float32"), ("values", "uint8"))
    )
    spec = Quantize(x.dtype, format.dtype, WIDE if _spans_whole_strips(format, columns) else 2)
    arrays = Operand(x.dtype, x.strides), scales, values, scales
    return _launcher(jit.Kernel(spec.entry, spec, device.arch), x.shape, format, arrays, 0)
