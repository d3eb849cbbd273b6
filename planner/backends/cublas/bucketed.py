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
_Result, _ALGORITHM_BYTES = c_uint64 * 12, 64
_MOST_CHOICES = 2048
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


def width_of(rows: int) -> int:
    """That of their bucket. There are 32 to a doubling, and no tile ends inside one."""
    return max(8, 1 << (rows - 1).bit_length() >> 6)


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, addressof(value), sizeof(value))


class Matmul:
    """Serves one thread at a time, since it changes its layouts. Lt is column-major, and gets b.T @ a.T."""

    def __init__(self, nvmath: Any, handle: int, room: int, shape: Shape) -> None:
        self._lt = lt = nvmath.bindings.cublasLt
        self._handle, self._room = handle, room
        self._rows, self._algorithm = 0, 0  # what the layouts say, and the address of its algorithm or 0
        self._choices: dict[int, Any] = {}  # by the rows
        self._distinct: dict[bytes, Any] = {}  # cuBLAS has a few hundred algorithms at most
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
        self._rows = 0  # in case this is interrupted
        choice = self._settled(rows)
        self._lay_out(rows)
        self._algorithm = 0 if choice is None else addressof(choice)
        self._rows = rows

    def _settled(self, rows: int) -> Any:
        """cuBLAS's choice for these rows, taken to hold between two near counts for which it is the same.

        Where it changes, the upper edge's can be a tenth slower, so the bucket is halved until it does not.
        Multiples of 8 have other kernels to choose from, so they do not speak for the counts between them.
        """
        width, is_odd = width_of(rows), rows % 8 > 0
        while rows < (edge := round_up(rows, width)) - is_odd:
            if (choice := self._choice_for(edge - is_odd)) is self._choice_for(edge - is_odd - width):
                return choice
            width //= 2
        return self._choice_for(rows)

    def _choice_for(self, rows: int) -> Any:
        """Equal algorithms are one object."""
        if rows not in self._choices:
            if len(self._choices) >= _MOST_CHOICES:
                self._choices.clear()
            result = self._choose(rows)
            self._choices[rows] = result and self._distinct.setdefault(
                bytes(result)[:_ALGORITHM_BYTES], result
            )
        return self._choices[rows]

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
