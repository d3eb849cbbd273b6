"""The entry point of every GEMM kernel, and its arguments as the kernel sees them."""

import importlib
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float64, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.spec import GemmSpec, Geometry, ListRecord
from schedulers.grouped import Boundaries, GroupedScheduler
from schedulers.listed import ListScheduler
from schedulers.persistent import PersistentScheduler
from schedulers.tile import Block


class Arguments(NamedTuple):
    """Addresses are 0 where the spec has no such array."""

    geometry: Geometry
    a: Int64
    b: Int64
    out: Int64
    c: Int64
    bias: Int64
    alpha: Int64
    row_scale: Int64
    groups: Int64  # The boundaries, or a list's table.
    index: Int64  # int32 rows to gather.
    counter: Int64  # A zeroed int32 that hands out tiles, for a dynamic schedule.
    scalar_alpha: Float64
    scalar_beta: Float64


@cute.jit
def launch(
    spec: cutlass.Constexpr,
    geometry: Geometry,
    index: Int64,
    a: Int64,
    b: Int64,
    out: Int64,
    c: Int64,
    bias: Int64,
    alpha: Int64,
    row_scale: Int64,
    groups: Int64,
    counter: Int64,
    scalar_alpha: Float64,
    scalar_beta: Float64,
    stream: CUstream,
) -> None:
    if cutlass.const_expr(spec.swapped):
        a, b = b, a
    arguments = Arguments(
        geometry, a, b, out, c, bias, alpha, row_scale, groups, index, counter, scalar_alpha, scalar_beta
    )
    importlib.import_module(spec.config.entry).launch(spec, _without_unused(spec, arguments), stream)


def _without_unused(spec: GemmSpec, arguments: Arguments) -> Arguments:
    """The driver copies a kernel's parameters one by one, so each that is left out saves host time."""
    epilogue = spec.epilogue
    used = {
        "c": epilogue.c,
        "bias": epilogue.bias or epilogue.modular,
        "alpha": epilogue.alpha_vector,
        "row_scale": epilogue.row_scale,
    }
    arrays: dict[str, Any] = {name: None for name, wanted in used.items() if not wanted}
    numbers: dict[str, Any] = arrays | ({"has_start": None} if spec.form == "dense" else {})
    arrays |= {"groups": None} if spec.form == "dense" else {}
    arrays |= {} if spec.gather else {"index": None}
    return arguments._replace(geometry=arguments.geometry._replace(**numbers), **arrays)


class Matrix:
    """One group's part of an array in global memory."""

    def __init__(self, dtype: str, address: Int64, row: Int64, col: Int64) -> None:
        self.dtype = dtype
        self.itemsize = ITEMSIZE[dtype]
        self.address = address
        self.row = row  # Strides, in elements.
        self.col = col

    def at(self, row: Any, col: Any) -> Int64:
        """An element's address."""
        return self.address + self.distance(row, col)

    def distance(self, rows: Any, cols: Any) -> Int64:
        """In bytes."""
        return Int64(rows) * (self.row * self.itemsize) + Int64(cols) * (self.col * self.itemsize)


class Group:
    """The arrays and scalars of one batch entry, group or list member."""

    def __init__(self, arguments: Arguments, index: Int32, *, listed: bool = False, split: Any = 0) -> None:
        self.arguments = arguments
        self.index = Int64(index)
        self.listed = listed
        self.split = split

    def matrix(self, name: str, dtype: str) -> Matrix:
        """One of `ListRecord.ORDER`. In a list, its address is 0 if this member has none."""
        if self.listed:
            first = ListRecord.MATRICES + 3 * ListRecord.ORDER.index(name)
            return Matrix(dtype, self._word(first), self._word(first + 1), self._word(first + 2))
        geometry = self.arguments.geometry
        strides = getattr(geometry, name)
        entry = self.index + Int64(self.split) * geometry.batches if name == "out" else self.index
        address = getattr(self.arguments, name) + entry * strides.batch * ITEMSIZE[dtype]
        return Matrix(dtype, address, strides.row, strides.col)

    def extent(self, axis: str) -> Int32:
        """The result's m or n, which is also how far a gate's second half lies after the first."""
        if self.listed:
            return Int32(self._word(ListRecord.SIZES + "mnk".index(axis)))
        return Int32(getattr(self.arguments.geometry, axis))

    def scalars(self) -> tuple[Float64, Float64]:
        """alpha and beta."""
        if self.listed:
            alpha, beta = (self._word(ListRecord.SCALARS + place).bitcast(Float64) for place in range(2))
            return alpha, beta
        return self.arguments.scalar_alpha, self.arguments.scalar_beta

    def record(self, word: int) -> Int64:
        """The address of a word in a list member's record."""
        return self.arguments.groups + (self.index * ListRecord.WORDS + word) * 8

    def _word(self, word: int) -> Int64:
        return ptx.load_bits(8, self.record(word))


def make_scheduler(spec: GemmSpec, arguments: Arguments, block: Block, balance: int = 0) -> Any:
    """The scheduler for the spec's form. `block` counts the result's rows and columns."""
    geometry = arguments.geometry
    groups, splits, band = Int32(geometry.batches), Int32(geometry.splits), Int32(geometry.band)
    if spec.form == "list":
        return ListScheduler(block, groups, band, arguments.groups + 8 * ListRecord.SIZES, ListRecord.WORDS)
    m, n, k = Int32(geometry.m), Int32(geometry.n), Int32(geometry.k)
    if spec.form == "dense":
        return PersistentScheduler(block, m, n, k, groups, splits, band)
    boundaries = Boundaries(arguments.groups, spec.wide_offsets, Int32(geometry.has_start))
    return GroupedScheduler(block, spec.form[-1], m, n, k, groups, splits, band, boundaries, balance)
