"""The types in which a contraction is computed and returned."""

from collections.abc import Sequence
from typing import NamedTuple

from dsl_kernels.elements import BYTE_INTEGERS, COMPLEX, FLOATS, FP8, HALF
from planner.arrays.operations import PROMOTING, common_type
from planner.model.errors import InvalidProblemError

_EXACT = frozenset({"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))})


class Types(NamedTuple):
    casts: tuple[str | None, ...]  # of each operand
    result: str | None  # None if the arithmetic gives it by itself
    is_exact: bool  # Integers that no route multiplies are left to their library.


def _kind(dtype: str) -> int:
    return (dtype != "bool") + (dtype not in _EXACT) + (dtype in COMPLEX)


def types_of(dtypes: Sequence[str], named: str | None, is_one_product: bool, of_tensors: bool) -> Types:
    """`named` is the result's type, if the caller gave one. A wider one widens the arithmetic."""
    given, unchanged = set(dtypes), (None,) * len(dtypes)
    if unknown := given - _EXACT - FLOATS - COMPLEX:
        raise InvalidProblemError(f"an operand is {min(unknown)}; give floats, complex numbers or integers")
    if is_one_product:
        is_narrow = given <= FP8 or (len(given) == 1 and given <= HALF)
        if is_narrow and named in (None, *HALF, "float32"):
            return Types(unchanged, named, False)
        if given <= BYTE_INTEGERS and named in ("int32", *HALF, "float32", "float64"):
            return Types(unchanged, named, False)
    work, *others = ("bfloat16" if dtype in FP8 else dtype for dtype in dtypes)
    for other in others:
        if (common := common_type(work, other, of_tensors)) is None:
            raise InvalidProblemError(f"the operands mix {work} and {other}; convert them to one type")
        work = common
    if named is not None:
        if named not in PROMOTING | _EXACT or _kind(named) < _kind(work):
            raise InvalidProblemError(f"the result cannot be {named} with {work} operands; give {work}")
        work = common_type(work, named, of_tensors) or "float32"
    casts = tuple(None if dtype == work else work for dtype in dtypes)
    return Types(casts, None if named == work else named, work in _EXACT)
