"""The checks that depend on types alone."""

from collections.abc import Sequence
from typing import Any

from dsl_kernels.elements import BYTE_INTEGERS, COMPLEX, ELEMENTS, FLOATS, FP8
from dsl_kernels.formula import in_words
from dsl_kernels.operands import OUT, ROWS, A, B
from planner.checking.calls import Options
from planner.model.errors import InvalidProblemError
from planner.model.layouts import dtype_name
from planner.model.problem import multiplied_type


def beside_quantized(a: str, b: str, formats: Sequence[Any]) -> str:
    """The type that both operands count as, where either is quantised."""
    if (dtype := multiplied_type(a, b, formats)) not in FLOATS:
        raise InvalidProblemError(
            f"{'b' if formats[A] else 'a'} is {dtype}; beside a quantised operand it must be of a float "
            "type, or be a Quantized too"
        )
    return dtype


def require_fp8(name: str, format: Any) -> None:
    if format is None or format.dtype not in FP8:
        raise InvalidProblemError(
            f"precision is 'fp8', and {name} is {format or 'not quantised'}; it needs an fp8 Quantized"
        )


def result_dtype(dtypes: Sequence[Any], names: Sequence[str], complex_scalars: bool, options: Options) -> str:
    """Check each operand's type, which is None where it is absent, and return the result's."""
    a, b, out = dtypes[A], dtypes[B], dtypes[OUT]

    def require(slot: int, name: str, dtype: str) -> None:
        if dtype not in (allowed := ROWS[slot].dtypes(a)):
            context = "" if ROWS[slot].role == "matrix" else f"with {a} operands "
            raise InvalidProblemError(f"{name} is {dtype}; {context}it must be {', '.join(sorted(allowed))}")

    for slot, dtype in enumerate(dtypes):
        if dtype and slot != OUT:
            require(slot, names[slot], dtype)
    if a != b and not ({a, b} <= FP8 or {a, b} <= BYTE_INTEGERS):
        raise InvalidProblemError(f"{names[A]} is {a} and {names[B]} is {b}; convert them to one type")
    if options.precision == "tf32" and a != "float32":
        raise InvalidProblemError(f"precision is 'tf32', which is for float32 alone; leave it out with {a}")
    if options.precision == "normwise" and a not in {"float32", "float64", *COMPLEX}:
        raise InvalidProblemError(
            f"precision is 'normwise', which is for float32, float64 and complex types; leave it out with {a}"
        )
    if a in COMPLEX and options.activation:
        raise InvalidProblemError(f"activation is {in_words(options.activation)}; {a} operands can have none")
    if complex_scalars and a not in COMPLEX:
        raise InvalidProblemError(f"alpha or beta is complex; with {a} operands both must be real")

    if options.out_dtype is None:
        name, dtype = names[OUT], out or ELEMENTS[a].result
    else:
        name, dtype = "out_dtype", dtype_name(options.out_dtype, "out_dtype")
    if out not in (None, dtype):
        raise InvalidProblemError(f"{names[OUT]} is {out} and out_dtype is {dtype}; they must agree")
    require(OUT, name, dtype)
    return dtype
