"""Calls cuBLASLt with one algorithm for nearby row counts, as gemmEx runs its heuristics for each new one."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from ctypes import addressof, c_int32, c_uint32, c_uint64, sizeof
from typing import Any, NamedTuple

from planner.model.errors import UnsupportedError
from planner.model.integers import round_up
from planner.model.layouts import FULL_ALIGNMENT

# With fewer rows, each count deserves a choice of its own, which gemmEx remembers.
FEWEST_ROWS, MOST_ROWS = 65, 2**16

# cublasLtMatmulHeuristicResult_t, which starts with the algorithm
_Result = c_uint64 * 12
_REFUSALS = (7, 8, 15)  # cublasStatus_t's INVALID_VALUE, ARCH_MISMATCH and NOT_SUPPORTED


class Shape(NamedTuple):
    """All but the rows of a product in float32 sums, whose `a` and result are row-major."""

    dtype: int  # a cudaDataType, as is the next
    product_dtype: int
    n: int
    k: int
    a_leading: int
    b_leading: int
    product_leading: int
    b_is_row_major: bool
    sm_target: int


def edge_of(rows: int) -> int:
    """The most rows of their bucket. There are 32 to a doubling, and no tile ends inside one."""
    return round_up(rows, max(8, 1 << (rows - 1).bit_length() >> 6))


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, addressof(value), sizeof(value))


class Matmul:
    """Serves one thread at a time, since it changes its layouts. Lt is column-major, and gets b.T @ a.T."""

    def __init__(self, nvmath: Any, handle: int, room: int, shape: Shape) -> None:
        self._lt = lt = nvmath.bindings.cublasLt
        self._handle, self._room = handle, room
        self._rows, self._algorithm = 0, 0  # what the layouts say, and the address of its algorithm or 0
        self._choices: dict[int, Any] = {}  # by the bucket's edge, so a few hundred at most
        self._count, self._columns = c_uint64(), int(lt.MatrixLayoutAttribute.COLS)

        def made(kind: str, *arguments: int) -> int:
            pointer = getattr(lt, f"{kind}_create")(*arguments)
            weakref.finalize(self, getattr(lt, f"{kind}_destroy"), pointer).atexit = False
            return pointer

        n, k = shape.n, shape.k
        b_sides = (n, k) if shape.b_is_row_major else (k, n)
        self._b = made("matrix_layout", shape.dtype, *b_sides, shape.b_leading)
        self._a = made("matrix_layout", shape.dtype, k, 1, shape.a_leading)
        self._product = made("matrix_layout", shape.product_dtype, n, 1, shape.product_leading)

        float32 = nvmath.bindings.cublas.ComputeType.COMPUTE_32F, nvmath.CudaDataType.CUDA_R_32F
        self._operation = made("matmul_desc", *map(int, float32))
        for name, value in (("TRANSA", not shape.b_is_row_major), ("SM_COUNT_TARGET", shape.sm_target)):
            _set(lt.matmul_desc_set_attribute, self._operation, lt.MatmulDescAttribute[name], c_int32(value))

        self._preference = made("matmul_preference")
        wishes = {
            "MAX_WORKSPACE_BYTES": c_uint64(room),
            # The other ways to split K keep partial sums in the result's type.
            "REDUCTION_SCHEME_MASK": c_uint32(lt.ReductionScheme.COMPUTE_TYPE),
            **{f"MIN_ALIGNMENT_{matrix}_BYTES": c_uint32(FULL_ALIGNMENT) for matrix in "ABCD"},
        }
        for name, wish in wishes.items():
            _set(
                lt.matmul_preference_set_attribute, self._preference, lt.MatmulPreferenceAttribute[name], wish
            )

    def run(
        self, rows: int, a: int, b: int, product: int, alpha: int, beta: int, workspace: int, stream: int
    ) -> bool:
        """False, with nothing queued, if Lt has no algorithm or refuses the bucket's at these rows."""
        try:
            if rows != self._rows:
                self._resize(rows)
            if not self._algorithm:
                return False
            # fmt: off
            self._lt.matmul(
                self._handle, self._operation, alpha, b, self._b, a, self._a, beta,
                product, self._product, product, self._product,
                self._algorithm, workspace, self._room, stream,
            )
            # fmt: on
        except self._lt.cuBLASLtError as error:
            if error.status not in _REFUSALS:
                raise UnsupportedError(f"cuBLAS could not run the product: {error}") from error
            return False
        return True

    def _resize(self, rows: int) -> None:
        self._rows, edge = 0, edge_of(rows)  # in case this is interrupted
        if edge not in self._choices:
            self._choices[edge] = self._choose(edge)
        self._lay_out(rows)
        choice = self._choices[edge]
        self._algorithm = 0 if choice is None else addressof(choice)
        self._rows = rows

    def _lay_out(self, rows: int) -> None:
        self._count.value = rows
        setter, count = self._lt.matrix_layout_set_attribute, addressof(self._count)
        setter(self._a, self._columns, count, 8)
        setter(self._product, self._columns, count, 8)

    def _choose(self, rows: int) -> Any:
        self._lay_out(rows)
        result, found = _Result(), c_int32()
        layouts = self._b, self._a, self._product, self._product
        try:
            self._lt.matmul_algo_get_heuristic(
                self._handle,
                self._operation,
                *layouts,
                self._preference,
                1,
                addressof(result),
                addressof(found),
            )
        except self._lt.cuBLASLtError as error:
            if error.status not in _REFUSALS:
                raise
            return None
        return result if found.value else None
