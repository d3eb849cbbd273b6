"""Checks of the jagged arguments. They read only shapes and types, so that PyTorch can trace them."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, Final

from dsl_kernels.elements import FP8, ITEMSIZE
from dsl_kernels.jagged.specs import MAX_HEADS
from planner.arrays.modes import is_traced_size, surely
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.problem import MAX_EXTENT
from planner.model.symbols import Symbol
from planner.ops.checks import INDEX_TYPES, ROW_TYPES, dtype_of, expect, is_a, is_integer
from planner.ops.jagged.sequences import UNCUT

FLOATS: Final = (*ROW_TYPES, *sorted(FP8))
NUMBERS: Final = (*FLOATS, *INDEX_TYPES)
_LONGEST_AXIS: Final = MAX_EXTENT - 4096  # threads count a little past the end
_LARGEST_TOTAL: Final = 2**62


def expect_array(name: str, array: Any, dtypes: Sequence[str], shape: Sequence[int | str]) -> None:
    """As `expect`, within the limits. A last extent of "[D]" may be absent."""
    if shape[-1] == "[D]" and getattr(array, "ndim", None) == len(shape) - 1:
        shape = shape[:-1]
    expect(name, array, dtypes, shape)
    for extent in array.shape:
        if surely(extent > _LONGEST_AXIS):
            raise UnsupportedError(f"{name} has an axis of {extent}; the limit is {_LONGEST_AXIS}")


def expect_blocks(blocks: Any, dtypes: Sequence[str]) -> None:
    expect("blocks", blocks, dtypes, ("elements",))


def expect_count(name: str, value: Any, least: int = 0, most: int = _LONGEST_AXIS) -> Any:
    if is_traced_size(value):
        return value
    if not (is_integer(value) or is_a(value, Symbol)) or surely(value < least):
        raise InvalidProblemError(f"{name} is {value!r}; give an integer of at least {least}")
    if surely(value > most):
        raise UnsupportedError(f"{name} is {value}; the limit is {most}")
    return value if is_a(value, int, Symbol) else int(value)


def expect_heads(heads: Any, rows: Any) -> None:
    if surely(heads > MAX_HEADS):
        raise UnsupportedError(f"q has {heads} heads; the limit is {MAX_HEADS}")
    if surely(heads * rows > _LONGEST_AXIS):
        raise UnsupportedError(f"q has {heads * rows} rows in all its heads; the limit is {_LONGEST_AXIS}")


def expect_cut(max_seq_len: Any) -> Any:
    return UNCUT if max_seq_len is None else expect_count("max_seq_len", max_seq_len, most=UNCUT)


def allows_tf32(precision: Any, operand: Any) -> bool:
    if precision is None:
        return False
    if not isinstance(precision, str) or precision not in ("strict", "tf32"):
        raise InvalidProblemError(f"precision is {precision!r}; give 'strict' or 'tf32'")
    if precision == "tf32" and dtype_of(operand) != "float32":
        raise InvalidProblemError(
            f"precision is 'tf32', which is for float32 alone; leave it out with {dtype_of(operand)}"
        )
    return precision == "tf32"


def element_types(first: Any) -> tuple[str, ...]:
    """Those that an element-wise function's `y` may have. An integer result must be able to hold it."""
    dtype = dtype_of(first)
    return INDEX_TYPES[: INDEX_TYPES.index(dtype) + 1] if dtype in INDEX_TYPES else NUMBERS


def given_total(total: Any, out: Any, blocked: bool) -> Any:
    """The length of a result, if `total` or `out` tells it."""
    if total is None and out is not None:
        if not getattr(out, "ndim", 0):
            raise InvalidProblemError(f"out is a {type(out).__name__} with no axes; give an array")
        total = out.shape[0]
    return (
        None
        if total is None
        else expect_count("total", total, 0, _LARGEST_TOTAL if blocked else _LONGEST_AXIS)
    )


def expect_padding(value: Any, array: Any) -> int | float:
    dtype = dtype_of(array)
    if not is_a(value, int, float, Real):
        raise InvalidProblemError(f"padding_value is {value!r}; give a real number")
    if dtype not in INDEX_TYPES:
        return float(value)
    bound = 2 ** (8 * ITEMSIZE[dtype] - 1)
    if not -bound <= value < bound or int(value) != value:
        raise InvalidProblemError(f"padding_value is {value!r}; give an integer that {dtype} holds")
    return int(value)
