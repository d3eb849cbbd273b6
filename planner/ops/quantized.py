"""Expanding, quantising and joining quantised matrices, on the arrays' own device."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import numpy as np

from dsl_kernels.hopper.four_bits import can_unpack
from dsl_kernels.quantized.formats import Format
from dsl_kernels.quantized.weaving import RUN, rewoven
from planner.arrays import HOST_INDEX
from planner.arrays.coded import PART_NAMES, Coded
from planner.backends import coding, host, host_coding
from planner.gpu import driver
from planner.model.errors import InvalidProblemError
from planner.model.integers import round_up
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import Operand
from planner.ops.adoption import adopt
from planner.ops.checks import dtype_of
from planner.ops.rows import Array, Rows


def _view(rows: Rows, array: Array) -> Any:
    """NumPy's view of an array on the host."""
    return None if array is None else rows.library.describe(array).layout.view(rows.address(array))


def dequantize(q: Coded, dtype: str) -> Array:
    """Row-major. The values must not be packed down the columns."""
    rows, *arrays = adopt(**dict(zip(PART_NAMES, q.arrays, strict=True)))
    out = rows.empty(q.shape, dtype)
    if rows.device == HOST_INDEX:
        host_coding.expand([_view(rows, x) for x in arrays], q.format, _view(rows, out), host.convert)
        return out
    layouts = [None if x is None else rows.library.describe(x).layout for x in arrays]
    operands = [x and Operand(x.dtype, x.strides, x.alignment) for x in layouts]
    expansion = coding.Expansion.of(q.shape, operands, q.format, dtype, transposes=False, pads=False)
    with driver.on_device(rows.device), driver.relaxed_capture():
        expand = expansion.launcher(driver.facts(rows.device))
        expand([*map(rows.address, (*arrays, out))], 0, rows.library.current_stream(rows.device))
    return out


def quantize(x: Array, format: Format) -> tuple[Array, Array]:
    """The values, as bytes, and the scales."""
    rows, x = adopt(x=x)
    values, scales = (rows.empty(*each) for each in results_of(x.shape, format))
    if 0 in x.shape:
        return values, scales
    if rows.device == HOST_INDEX:
        host_coding.quantize(_view(rows, x), format, _view(rows, values), _view(rows, scales))
        return values, scales
    peaks = rows.empty(scales.shape, "float32")
    with driver.on_device(rows.device), driver.relaxed_capture():
        launch = coding.quantizer(rows.library.describe(x).layout, format, driver.facts(rows.device))
        stream = rows.library.current_stream(rows.device)
        driver.zero(rows.address(peaks), peaks.nbytes, stream)
        launch([*map(rows.address, (x, peaks, values, scales))], stream)
    return values, scales


def results_of(shape: Sequence[int], format: Format) -> list[tuple[tuple[int, ...], str]]:
    """The shape and type of each result of `quantize`."""
    kinds = ("values", "uint8"), ("scales", "float32")
    return [((*shape[:-2], *format.extents(part, *shape[-2:])), dtype) for part, dtype in kinds]


def repacked(q: Coded, is_weight: bool) -> tuple[tuple[Array, ...], Format]:
    """Copies of the arrays. The values' rows are contiguous, and aligned as TMA needs them.

    `is_weight` says that the rows are the K of a b. With 4 bits, all then lies as Hopper reads it.
    """
    rows, values, *others = adopt(**dict(zip(PART_NAMES, q.arrays, strict=True)))
    zero_dtype = None if others[1] is None else dtype_of(others[1])
    is_for_hopper = rows.device == HOST_INDEX or driver.facts(rows.device).capability == (9, 0)
    if not (is_weight and is_for_hopper and can_unpack(q.format.transposed(), q.shape[-1], zero_dtype)):
        format = q.format._replace(woven=False)  # The portable kernel decodes only those.
        parts = (None if x is None else _laid(rows, [x], -1) for x in others)
        return (_padded(rows, _in_order_of(format, q, rows, values)), *parts), format
    by_block = (None if x is None else _padded(rows, x.swapaxes(-1, -2)).swapaxes(-1, -2) for x in others[:2])
    factor = None if others[2] is None else _laid(rows, others[2:], -1)
    format = q.format._replace(woven=q.shape[-1] % RUN == 0)
    return (_padded(rows, _in_order_of(format, q, rows, values)), *by_block, factor), format


def unwoven(q: Coded) -> Coded:
    """The same elements, with values that lie as a checkpoint has them."""
    if q.format.packed == -2:
        return unwoven(q.mT).mT
    (rows, values), format = adopt(values=q.arrays[0]), q.format._replace(woven=False)
    return q._of((_in_order_of(format, q, rows, values), *q.arrays[1:]), format)


def _in_order_of(format: Format, q: Coded, rows: Rows, values: Array) -> Array:
    if format.woven == q.format.woven:
        return values
    with driver.on_device(rows.device):
        rewoven(rows.contiguous(values), out := rows.empty(values.shape, "uint8"), format.dtype, format.woven)
    return out


def _padded(rows: Rows, array: Array) -> Array:
    *leading, length = array.shape
    room = round_up(length, FULL_ALIGNMENT)
    copy = rows.empty((*leading, room), dtype_of(array))[..., :length]
    with driver.on_device(rows.device):
        copy[...] = array
    return copy


def joined(parts: Sequence[Coded], axis: int) -> tuple[tuple[Array, ...], Format]:
    """New arrays for the parts, end to end along a negative axis. They agree in their other extents.

    Blocks are cut as finely as it takes for each part to start at one. Numbers that differ become arrays.
    """
    first, lengths = parts[0], [part.shape[axis] for part in parts]
    named = {
        f"the {name} of entry {at}": x
        for at, q in enumerate(parts)
        for name, x in zip(PART_NAMES, q.arrays, strict=True)
    }
    rows, block = adopt(**named)[0], list(first.format.block)
    if axis >= -2:
        block[axis] = gcd(*(part.format.block[axis] for part in parts), *lengths[:-1])
    if axis == first.format.packed and any(length % 2 for length in lengths[:-1]):
        raise InvalidProblemError(
            f"the parts have {lengths} rows, which are packed in pairs; give even numbers"
        )
    format = parts[-1].format._replace(block=(block[0], block[1]))
    for at, part in enumerate(parts):
        if _kind(part, axis) != _kind(first, axis):
            raise InvalidProblemError(
                f"entry {at} is {part!r} and entry 0 {first!r}; they must agree in types, blocks and packing"
            )

    def blocks(part: Coded, array: Array) -> Array:
        if axis < -2 or part.format.block[axis] == block[axis]:
            return array
        owners = np.arange(0, part.shape[axis], block[axis]) // part.format.block[axis]
        return array[_along(axis, owners)]

    values = _laid(rows, [part.arrays[0] for part in parts], axis)
    scales = [blocks(part, part.arrays[1]) for part in parts]
    zero_points = [q.format.zero_point if q.arrays[2] is None else blocks(q, q.arrays[2]) for q in parts]
    factors: list[Any] = [q.format.tensor_scale if q.arrays[3] is None else q.arrays[3] for q in parts]
    factor_shape = np.broadcast_shapes(
        (1,) * first.ndim, *(_without(x.shape, axis) for x in factors if _is_array(x))
    )
    shapes = [x.shape for x in scales], [_without(factor_shape, axis, length) for length in lengths]
    others = []
    for field, pieces, own in zip(
        ("zero_point", "tensor_scale"), (zero_points, factors), shapes, strict=True
    ):
        is_one_number = not any(map(_is_array, pieces)) and len(set(pieces)) == 1
        others.append(None if is_one_number else _laid(rows, pieces, axis, own))
        format = format if is_one_number else format._replace(**{field: Format._field_defaults[field]})
    return (values, _laid(rows, scales, axis), *others), format


def _kind(part: Coded, axis: int) -> tuple[Any, ...]:
    """What must be the same in all parts."""
    format, types = part.format, map(dtype_of, part.arrays[:2])
    block = _without(format.block, axis) if axis >= -2 else format.block
    return format.dtype, format.scale_dtype, format.packed, format.woven, block, *types


def _is_array(value: Any) -> bool:
    return not isinstance(value, float)


def _without(shape: Sequence[int], axis: int, extent: int = 1) -> tuple[int, ...]:
    return (*shape[:axis], extent, *shape[axis:][1:])


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (..., index, *[slice(None)] * (-1 - axis))


def _laid(rows: Rows, pieces: Sequence[Any], axis: int, shapes: Sequence[Any] = ()) -> Array:
    """Arrays or numbers, each broadcast to its shape, end to end."""
    shapes = shapes or [piece.shape for piece in pieces]
    types = {dtype_of(piece) if _is_array(piece) else "float32" for piece in pieces}
    dtype = "float64" if "float64" in types else "float32" if len(types) > 1 else types.pop()
    out, start = rows.empty(_without(shapes[0], axis, sum(shape[axis] for shape in shapes)), dtype), 0
    with driver.on_device(rows.device):
        for piece, shape in zip(pieces, shapes, strict=True):
            out[_along(axis, slice(start, start := start + shape[axis]))] = piece
    return out
