"""How a product maps onto cuBLAS: what it reads in place, what is copied first and what follows it. Pure."""

from __future__ import annotations

from dataclasses import dataclass

from dsl_kernels.elements import COMPLEX, ELEMENTS, FP8, HALF, ITEMSIZE
from planner.backends.base import WORKSPACE_ALIGNMENT
from planner.model.devices import Device
from planner.model.integers import round_up
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import MAX_EXTENT, Form, Operand, Problem

_INT8_MULTIPLE = 16  # cuBLAS has int8 kernels for every shape only when the sizes are multiples of this
# Some of cuBLAS's kernels take offsets within a tile in 32 bits, and fault on lines much further apart.
_SAFE_LEADING = 2**22


@dataclass(frozen=True)
class Matrix:
    """A stack of matrices as cuBLAS takes it: `leading` elements between rows, or else between columns."""

    row_major: bool
    leading: int
    batch_stride: int
    scratch: int | None = None  # where in the workspace it lies; None for the caller's own array

    @property
    def strides(self) -> tuple[int, int, int]:
        return (
            (self.batch_stride, self.leading, 1) if self.row_major else (self.batch_stride, 1, self.leading)
        )


@dataclass(frozen=True)
class Route:
    """Serves a problem with one batch axis, and any group of a ragged one."""

    dtype: str  # of the operands that cuBLAS sees
    product_dtype: str
    multiple: int  # copies are padded with zeros to sizes that are multiples of this
    a: Matrix
    b: Matrix
    product: Matrix
    workspace: int

    def padded(self, size: int) -> int:
        return round_up(size, self.multiple)


def _is_addressable(leading: int, lines: int) -> bool:
    return leading <= _SAFE_LEADING or leading * lines <= MAX_EXTENT // 2


def is_always_addressable(way: Route) -> bool:
    """Whether it was made without regard to the number of lines."""
    return all(matrix.leading <= _SAFE_LEADING for matrix in (way.a, way.b, way.product))


def _in_place(operand: Operand, rows: int, columns: int) -> Matrix | None:
    """The operand as it lies, if cuBLAS can address it."""
    if operand.batch_stride < 0:
        return None
    by_rows = (True, operand.column_stride, columns, operand.row_stride, rows)
    by_columns = (False, operand.row_stride, rows, operand.column_stride, columns)
    for row_major, step, length, leading, count in (by_rows, by_columns):
        leading = leading if count > 1 else length
        if (
            (step == 1 or length == 1)
            and length <= leading <= MAX_EXTENT
            and _is_addressable(leading, count - 1)
            # It refuses complex entries that overlap, as sliding windows do.
            and not (operand.dtype in COMPLEX and 0 < operand.batch_stride < length)
        ):
            return Matrix(row_major, leading, operand.batch_stride)
    return None


def is_aligned(matrix: Matrix, operand: Operand) -> bool:
    steps = (matrix.leading * operand.itemsize, matrix.batch_stride * operand.itemsize, operand.alignment)
    return not any(step % FULL_ALIGNMENT for step in steps)


def _multiplied_as(problem: Problem, device: Device) -> str:
    """A type that gemmEx takes on this device, and that holds both operands exactly."""
    dtypes = {problem.a.dtype, problem.b.dtype}
    if "uint8" in dtypes or (dtypes == {"int8"} and device.capability < (7, 5)):
        return "float64"
    if dtypes <= FP8:
        return "float16"
    return "float32" if dtypes == {"bfloat16"} and device.capability < (8, 0) else problem.a.dtype


def _writes_result(problem: Problem, dtype: str, accumulator: str) -> bool:
    """Whether gemmEx's own alpha, beta and conversion are the whole epilogue."""
    if problem.activation or any(name != "c" for name, _ in problem.terms):
        return False
    if problem.accumulator == "int32":
        return dtype == "int8" and problem.out.dtype == "int32" and not (problem.scaled or problem["c"])
    if problem["c"] and problem.out.dtype in HALF:  # Its kernels round the product before they add c.
        return False
    return (
        problem.out.dtype in (dtype, accumulator) and (problem["c"] or problem.out).dtype == problem.out.dtype
    )


def route(problem: Problem, device: Device) -> Route:
    dtype = _multiplied_as(problem, device)
    accumulator = ELEMENTS[dtype].accumulator
    multiple = _INT8_MULTIPLE if dtype == "int8" else 1
    m, n, k = (max(round_up(size, multiple), 1) for size in (problem.m, problem.n, problem.k))
    regular = multiple == 1 or (problem.form is Form.DENSE and (m, n, k) == (problem.m, problem.n, problem.k))
    workspace = 0

    def matrix(
        operand: Operand, usable: bool, as_type: str, rows: int, columns: int, row_major: bool
    ) -> Matrix:
        nonlocal workspace
        own = _in_place(operand, rows, columns) if usable and regular else None
        # The int8 tensor cores need both operands aligned and contiguous along K.
        if own and (dtype != "int8" or (own.row_major == row_major and is_aligned(own, operand))):
            return own
        if dtype != "int8" and not _is_addressable(*((columns, rows) if row_major else (rows, columns))):
            row_major = columns <= rows
        leading = columns if row_major else rows
        if leading > 1 and as_type in HALF:
            leading = min(round_up(leading, FULL_ALIGNMENT // ITEMSIZE[as_type]), MAX_EXTENT)
        size = leading * (rows if row_major else columns)
        batched = problem.form is Form.DENSE and operand.batch_stride != 0
        start = workspace
        workspace += round_up(
            size * (problem.batch[-1] if batched else 1) * ITEMSIZE[as_type], WORKSPACE_ALIGNMENT
        )
        return Matrix(row_major, leading, size if batched else 0, start)

    if problem.k == 0:
        unused = Matrix(True, 1, 0)
        return Route(dtype, accumulator, multiple, unused, unused, unused, 0)
    a = matrix(problem.a, problem.a.dtype == dtype, dtype, m, k, True)
    b = matrix(
        problem.b, problem.b.dtype == dtype, dtype, k, n, dtype != "int8" and problem.b.row_stride != 1
    )
    product = matrix(problem.out, _writes_result(problem, dtype, accumulator), accumulator, m, n, True)
    product_dtype = problem.out.dtype if product.scratch is None else accumulator
    # cuBLAS conjugates only what it transposes. A copy is conjugated as it is made.
    if "a" in problem.conjugated and a.scratch is None and a.row_major == product.row_major:
        a = matrix(problem.a, False, dtype, m, k, a.row_major)
    if "b" in problem.conjugated and b.scratch is None and b.row_major == product.row_major:
        b = matrix(problem.b, False, dtype, k, n, b.row_major)
    return Route(dtype, product_dtype, multiple, a, b, product, workspace)
