"""Runs a list of products in one launch, from a table with a record for each (see `ListRecord`)."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress, starmap
from typing import Any

import numpy as np

from dsl_kernels import gemm
from dsl_kernels.hopper.config import Box
from dsl_kernels.operands import OPERANDS, SLOTS, Addresses
from dsl_kernels.spec import ListRecord
from planner.backends.cutlass.orientation import Stack, stacks_of_member, strides_of
from planner.backends.cutlass.routes import Route
from planner.gpu import driver, staging
from planner.model.problem import Problem

_MAP_BYTES = 128  # and its alignment
_Extents, _Steps, _Sides = ctypes.c_uint64 * 3, ctypes.c_uint64 * 2, ctypes.c_uint32 * 3


class ListRunner:
    """Keeps the last call's table, and rewrites only what differs."""

    def __init__(self, problem: Problem, route: Route, arch: str) -> None:
        self._multiply = gemm.launcher(gemm.kernel(route.spec, arch), route.geometry)
        starts, size = route.workspace()
        self._counter = starts["counter"]
        self._rows = tuple(member.m for member in problem.members)
        used = {*problem.present, *route.spec.epilogue.extras}
        self._slots = [slot for slot, name in enumerate(OPERANDS) if name in used]
        # The deepest products go first, so that the last tiles are short ones.
        self._order = np.argsort([-member.k for member in problem.members], kind="stable")
        members = [problem.members[place] for place in self._order]
        self._empty_sums = [place for place, member in enumerate(members) if member.k == 0]

        memory = np.zeros(size + _MAP_BYTES, np.uint8)
        self._words = memory[-memory.ctypes.data % _MAP_BYTES :][:size].view(np.int64)
        self._records = self._words[: len(members) * ListRecord.WORDS].reshape(-1, ListRecord.WORDS)
        self._records[:, ListRecord.SIZES : ListRecord.SIZES + 3] = [
            (member.m, member.out_n, member.k) for member in members
        ]
        matrices = self._records[:, ListRecord.MATRICES :][:, : 3 * SLOTS]
        strides = np.array(
            [[strides_of(operand, swapped=False) for operand in member.operands] for member in members]
        )
        matrices[:, 1::3], matrices[:, 2::3] = strides[..., 1], strides[..., 2]
        self._addresses = matrices[:, 0::3]
        self._scalars = self._records[:, ListRecord.SCALARS : ListRecord.SCALARS + 2].view(np.float64)

        first_map = self._words.ctypes.data + 8 * ListRecord.TENSOR_MAPS
        boxes = route.choice.family.boxes(route.spec)
        stacks = list(zip(*map(stacks_of_member, members), strict=True)) if boxes else []
        self._maps = [
            _TensorMaps(stacks[array], box, first_map + _MAP_BYTES * array, route.spec.tf32 and array < 2)
            for array, box in enumerate(boxes)
        ]

        self._lock = threading.Lock()
        self._packed_for: tuple[Any, ...] = ()
        self._table = b""

    def __call__(self, *arguments: Any) -> None:
        self.with_rows(self._rows, *arguments)

    def with_rows(self, rows: Sequence[int], *arguments: Any) -> None:
        """The kernel takes each member's rows from the table, and any grid serves any number of tiles."""
        *addresses, _offsets, workspace, alphas, betas, stream = arguments
        staging.send(self.table(rows, addresses, alphas, betas, workspace), workspace, stream)
        # The kernel's own tensor maps go unused, but are built, so they get a valid address.
        unused, counter = Addresses(workspace, workspace, workspace), workspace + self._counter
        self._multiply(*unused, workspace, counter, 1.0, 1.0, stream)

    def table(self, rows: Sequence[int], addresses: Any, alphas: Any, betas: Any, workspace: int) -> bytes:
        """What the workspace must hold."""
        call = (rows, addresses, alphas, betas, workspace + ListRecord.ZEROS_AT if self._empty_sums else 0)
        with self._lock:
            if call != self._packed_for:
                self._packed_for = ()
                self._table = self._pack(*call)
                self._packed_for = call
            return self._table

    def _pack(
        self,
        rows: Sequence[int],
        addresses: Sequence[Sequence[int]],
        alphas: Sequence[float],
        betas: Sequence[float],
        zeros: int,
    ) -> bytes:
        columns = np.array([rows, *(addresses[slot] for slot in self._slots)], np.int64)[:, self._order]
        if self._empty_sums:
            columns[1:3, self._empty_sums] = zeros
        self._records[:, ListRecord.SIZES] = columns[0]
        self._addresses[:, self._slots] = columns[1:].T
        self._scalars[:] = np.array([alphas, betas], np.float64).T[self._order]
        for maps, column in zip(self._maps, columns[1:], strict=False):
            maps.point_at(column, columns[0])
        return self._words.tobytes()


class _TensorMaps:
    """One array's map in each record: the same as `dsl_kernels.hopper.tma` makes for a batch of one.

    The driver's arguments are made once, over memory that NumPy can change for all members in one step.
    """

    def __init__(self, stacks: Sequence[Stack], box: Box, first: int, rounds_to_tf32: bool) -> None:
        cuda, axes = driver.api(), (box.inner_axis, box.outer_axis)
        inner, outer = (1 + stacks[0].axes.index(axis) for axis in axes)
        self._addresses = np.zeros(len(stacks), np.int64)
        self._is_stale = np.ones(len(stacks), bool)
        extents = np.array([(stack.shape[inner], stack.shape[outer], 1) for stack in stacks], np.int64)
        self._rows = extents[:, axes.index("m")] if "m" in axes else None
        self._has_terms = np.array([stack.shape != (1, 1, 1) for stack in stacks])

        element = "TFLOAT32" if rounds_to_tf32 else f"UINT{8 * box.itemsize}"
        swizzle = f"{box.line_bytes}B" if box.line_bytes > 16 else "NONE"
        dtype = int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"))
        shared = (
            _Sides(box.inner, box.outer, 1),
            _Sides(1, 1, 1),
            int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        self._calls = [
            (
                ctypes.c_void_p(first + 8 * ListRecord.WORDS * member),
                dtype,
                3,
                ctypes.c_void_p.from_buffer(self._addresses.data, 8 * member),
                _Extents.from_buffer(extents.data, 24 * member),
                _Steps(*[stack.strides[outer] * box.itemsize or 16] * 2),
                *shared,
            )
            for member, stack in enumerate(stacks)
        ]

    def point_at(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        # Marked first, so that after an interruption no map is taken for another array's.
        self._is_stale |= addresses != self._addresses
        if self._rows is not None:
            rows = np.where(self._has_terms, rows, 1)
            self._is_stale |= rows != self._rows
            self._rows[:] = rows
        self._addresses[:] = addresses
        if status := max(starmap(_encoder(), compress(self._calls, self._is_stale.tolist())), default=0):
            driver.checked((driver.api().CUresult(status),))
        self._is_stale[:] = False


@cache
def _encoder() -> Callable[..., int]:
    """The Python bindings build their arguments anew at each call, which takes ten times as long."""
    return ctypes.PyDLL("libcuda.so.1").cuTensorMapEncodeTiled
