"""Checks of what a `Quantized` is made from. They read only shapes and types, which PyTorch can trace."""

from collections.abc import Iterable
from math import isfinite
from typing import Any, Final

import numpy as np

from dsl_kernels.elements import FLOATS, FP8, INTEGER_RANGE
from dsl_kernels.quantized.formats import CODES, E2M1, POWER_OF_TWO, WHOLE, Format
from planner import arrays
from planner.arrays.coded import Coded, retyped, viewed
from planner.arrays.modes import is_tensor, surely
from planner.arrays.numpy_library import require_plain
from planner.checking.calls import as_number
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.layouts import Spec, dtype_name

_SCALE_BYTES: Final = (POWER_OF_TWO, "float8_e4m3fn")
_WIDE_FLOATS: Final = ("float16", "bfloat16", "float32", "float64")
_ZERO_TYPES: Final = (*sorted(FLOATS), *INTEGER_RANGE, "int64")
_AS_BYTES: Final = {
    "float4_e2m1fn_x2": E2M1,
    POWER_OF_TWO: POWER_OF_TWO,
}  # Types that only some libraries have.


def _name(dtype: Any, argument: str) -> str:
    name = dtype if isinstance(dtype, str) else str(dtype).removeprefix("torch.")
    if name in CODES or name in _AS_BYTES or name in _WIDE_FLOATS:
        return name
    return dtype_name(dtype, argument)


def _among(argument: str, name: str, allowed: Iterable[str]) -> str:
    if name not in allowed:
        raise InvalidProblemError(f"{argument} is {name}; it must be {', '.join(allowed)}")
    return name


def float_type(argument: str, dtype: Any) -> str:
    return _among(argument, _name(dtype, argument), _WIDE_FLOATS)


def _type_of(argument: str, array: Any) -> str:
    if not (is_tensor(array) or isinstance(array, Spec) or arrays.find_library(array)):
        raise InvalidProblemError(
            f"{argument} is a {type(array).__name__}; give a CuPy, PyTorch or NumPy array"
        )
    if not is_tensor(array):
        require_plain(array, argument)
    return _name(array.dtype, argument)


def _read_as(argument: str, array: Any, keyword: str, given: Any, as_bytes: Iterable[str]) -> tuple[Any, str]:
    """The array, and what its items are. Bytes are what the keyword says."""
    own = _type_of(argument, array)
    if own == "uint8":
        if given is None:
            raise InvalidProblemError(
                f"{argument} are bytes, so {keyword} must say of what: {', '.join(as_bytes)}"
            )
        return array, _among(keyword, _name(given, keyword), as_bytes)
    if own in CODES and CODES[own].bits == 4:
        raise InvalidProblemError(f"{argument} are {own}, one to a byte; give uint8 bytes that hold two each")
    array, own = (retyped(array, "uint8"), _AS_BYTES[own]) if own in _AS_BYTES else (array, own)
    if given is not None and _name(given, keyword) != own:
        raise InvalidProblemError(
            f"{argument} are {own} and {keyword} is {given}; give that type, or uint8 bytes"
        )
    return array, own


def _block(block: Any) -> tuple[int, int]:
    is_pair = isinstance(block, (tuple, list)) and len(block) == 2
    extents = [WHOLE if extent is None else extent for extent in block] if is_pair else [0]
    if not all(isinstance(n, (int, np.integer)) and not isinstance(n, bool) and n > 0 for n in extents):
        raise InvalidProblemError(
            f"block is {block!r}; give a block's rows and columns, each a positive integer or None for all"
        )
    return min(int(extents[0]), WHOLE), min(int(extents[1]), WHOLE)


def _check_matrices(argument: str, shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise InvalidProblemError(f"{argument} has shape {shape}; it needs at least two axes")
    if any(surely(extent > WHOLE) for extent in shape):
        raise UnsupportedError(f"{argument} has shape {shape}; the limit for an axis is {WHOLE}")


def _by_block(argument: str, array: Any, shape: tuple[int, ...], format: Format) -> Any:
    grid = (*shape[:-2], *format.extents("scales", shape[-2], shape[-1]))
    if tuple(array.shape) == grid:
        return array
    if (*array.shape, 1, 1) == grid:  # one for each matrix
        return viewed(array, lambda x: x[..., None, None])
    raise InvalidProblemError(f"{argument} has shape {tuple(array.shape)}; {shape} of {format} needs {grid}")


def _by_matrix_or_row(array: Any, shape: tuple[int, ...]) -> Any:
    """With as many axes as the values, to be broadcast against them."""
    own, rank = tuple(array.shape), len(shape)
    if (
        len(own) == rank
        and 1 in own[-2:]
        and all(n == 1 or n == full for n, full in zip(own, shape, strict=True))
    ):
        return array
    if own in ((), (1,), shape[:-2], shape[:-1]):
        return viewed(array, lambda x: x[(..., *[None] * (rank - len(own)))])
    raise InvalidProblemError(
        f"tensor_scale has shape {own}; give a number, {shape[:-2]} for one in each matrix, or {shape[:-1]} "
        "for one in each row"
    )


def _number(argument: str, value: Any, neutral: float, types: Iterable[str]) -> tuple[Any, float]:
    """An array or None, and the number that goes with it."""
    if value is None:
        return None, neutral
    if is_tensor(value) or (number := as_number(value)) is None:
        _among(argument, _type_of(argument, value), types)
        return value, neutral
    if isinstance(number, complex) or not isfinite(number):
        raise InvalidProblemError(f"{argument} is {value!r}; give a finite real number, or an array")
    return None, number


def checked(
    values: Any,
    scales: Any,
    block: Any,
    dtype: Any,
    scale_dtype: Any,
    zeros: Any,
    tensor_scale: Any,
    shape: Any,
) -> tuple[tuple[Any, ...], Format]:
    values, dtype = _read_as("values", values, "dtype", dtype, CODES)
    scales, scale_dtype = _read_as("scales", scales, "scale_dtype", scale_dtype, _SCALE_BYTES)
    _among("the type of values", dtype, CODES)
    _among("the type of scales", scale_dtype, (*sorted(FLOATS), POWER_OF_TWO))
    zeros, zero_point = _number("zero_points", zeros, 0.0, _ZERO_TYPES)
    tensor_scale, factor = _number("tensor_scale", tensor_scale, 1.0, sorted(FLOATS))
    _check_matrices("values", tuple(values.shape))
    packed = -1 if CODES[dtype].bits == 4 else 0
    is_given = isinstance(shape, (tuple, list)) and len(shape) > 0
    odd = bool(packed and is_given and values.shape[-1] > 0 and shape[-1] == 2 * values.shape[-1] - 1)
    format = Format(dtype, scale_dtype, _block(block), packed, odd, zero_point, factor)
    elements = format.elements(values.shape)
    if shape is not None and not (is_given and tuple(shape) == elements):
        raise InvalidProblemError(
            f"shape is {shape!r}, and {dtype} values of shape {tuple(values.shape)} hold {elements}"
        )
    _check_matrices("values", elements)
    scales = _by_block("scales", scales, elements, format)
    zeros = None if zeros is None else _by_block("zero_points", zeros, elements, format)
    return (
        values,
        scales,
        zeros,
        None if tensor_scale is None else _by_matrix_or_row(tensor_scale, elements),
    ), format


def format_for(x: Any, dtype: Any, block: Any) -> Format:
    """That of `quantize`'s result."""
    _among("x", _type_of("x", x), (*_WIDE_FLOATS, *sorted(FP8)))
    _check_matrices("x", tuple(x.shape))
    name = _among("dtype", _name(dtype, "dtype"), CODES)
    packed = -1 if CODES[name].bits == 4 else 0
    return Format(
        name, "float32", _block(block), packed, bool(packed and x.shape[-1] % 2), float(CODES[name].middle)
    )


def joinable(parts: Any, axis: int | None) -> list[Any]:
    """Parts whose shapes agree, except along the axis."""
    parts = list(parts) if isinstance(parts, Iterable) else []
    if not (parts and all(isinstance(part, Coded) for part in parts)):
        raise InvalidProblemError("the parts must be a list of one or more Quantized")
    shapes = [part.shape for part in parts]
    if len({shape if axis is None else (*shape[:axis], shape[-1]) for shape in shapes}) > 1:
        rule = "be equal" if axis is None else "differ only in their rows"
        raise InvalidProblemError(
            f"the parts have shapes {', '.join(map(str, dict.fromkeys(shapes)))}; they must {rule}"
        )
    return parts
