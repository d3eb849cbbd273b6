"""The arguments of every GEMM kernel, as its entry point takes them and as the kernel sees them."""

from operator import add
from typing import Annotated, Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float64, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.operands import OPERANDS, RARE, SLOT, SLOTS, Addresses
from dsl_kernels.spec import EpilogueSpec, GemmSpec, Geometry, ListRecord
from schedulers.fitted import FittedScheduler
from schedulers.grouped import Boundaries, GroupedScheduler
from schedulers.listed import ListScheduler
from schedulers.persistent import PersistentScheduler
from schedulers.sized import SizedScheduler
from schedulers.tile import Block
from schedulers.triangle import TriangleScheduler
from schedulers.warp import LANES, over_lanes

_AFTER_ADDRESSES = (Int64, Int64, Float64, Float64)
# What follows the geometry, flat because a tuple costs host time: see `gemm.launcher`.
Call = Annotated[Any, lambda spec: (*[Int64] * getattr(spec, "slots", SLOTS), *_AFTER_ADDRESSES)]
# The addresses of the RARE operands follow the others.
QuantisedCall = Annotated[Any, lambda spec: (*[Int64] * (spec.slots + len(RARE)), *_AFTER_ADDRESSES)]


class Arguments(NamedTuple):
    """What the spec does not use is None: the driver copies a kernel's parameters one by one."""

    geometry: Geometry
    addresses: Any  # `Addresses`
    groups: Int64  # The boundaries, or a list's table.
    scratch: Int64  # A dynamic schedule's zeroed int32 counter, or room for the parts of fitted tiles.
    alpha: Float64
    beta: Float64
    # For the kernel's a and b: the address of their block scales, and their `Steps`. Or for 4-bit weights,
    # their `Parts` and `PartSteps`.
    scales: Any = None


def unpacked(spec: GemmSpec, geometry: Geometry, flat: tuple[Any, ...]) -> tuple[Arguments, CUstream]:
    arguments = arguments_of(spec.epilogue, geometry, flat, {"a", "b", *["index"] * spec.gather})
    if spec.fitted:
        arguments = arguments._replace(geometry=arguments.geometry._replace(fit=geometry.fit))
    if spec.swapped:
        given = arguments.addresses
        arguments = arguments._replace(addresses=given._replace(a=given.b, b=given.a))
    if spec.form == "dense":
        geometry = arguments.geometry._replace(has_start=None, faults=None)  # type: ignore[arg-type]
        arguments = arguments._replace(geometry=geometry, groups=None)
    return arguments, flat[-1]


def without_rare(spec: GemmSpec, flat: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Int64]]:
    """A `QuantisedCall` as a `Call`, and the addresses that it had besides."""
    end = spec.slots + len(RARE)
    return (*flat[: spec.slots], *flat[end:]), dict(zip(RARE, flat[spec.slots : end], strict=True))


def arguments_of(
    epilogue: EpilogueSpec, geometry: Geometry, flat: tuple[Any, ...], read: set[str]
) -> Arguments:
    """`read` names the operands that are used besides the epilogue's."""
    used = {"out", *read, *dict(epilogue.terms), *epilogue.written, *["bias"] * epilogue.modular}
    unused = dict.fromkeys(name for name in OPERANDS if name not in used)
    geometry = geometry._replace(strides=geometry.strides._replace(**unused | {"index": None}))
    geometry = geometry._replace(fit=None)  # type: ignore[arg-type]
    if not epilogue.must_fit:
        geometry = geometry._replace(overflow=None)  # type: ignore[arg-type]
    slots = len(flat) - len(_AFTER_ADDRESSES) - 1
    addresses = Addresses(*flat[:slots])._replace(**{n: None for n in unused if n not in epilogue.extras})
    return Arguments(geometry, addresses, *flat[slots:-1])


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
        """An operand. In a list, its address is 0 if this member has none."""
        if self.listed:
            first = ListRecord.MATRICES + 3 * SLOT[name]
            return Matrix(dtype, self._word(first), self._word(first + 1), self._word(first + 2))
        geometry = self.arguments.geometry
        strides = getattr(geometry.strides, name)
        entry = self.index + Int64(self.split) * geometry.batches if name == "out" else self.index
        address = getattr(self.arguments.addresses, name) + entry * strides.batch * ITEMSIZE[dtype]
        return Matrix(dtype, address, strides.row, strides.col)

    def number(self, name: str) -> Float64:
        """An extra that is no array."""
        if self.listed:
            return self._word(ListRecord.MATRICES + 3 * SLOT[name]).bitcast(Float64)
        return Int64(getattr(self.arguments.addresses, name)).bitcast(Float64)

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
        return self.arguments.alpha, self.arguments.beta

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
    if spec.fitted:
        steps, fit = block._replace(n=spec.config.narrowing), geometry.fit
        return FittedScheduler(steps, m, n, k, groups, splits, band, Int32(fit.pieces), Int32(fit.whole))
    if spec.triangle:
        return TriangleScheduler(block, spec.triangle, m, n, k, groups, splits, band)
    if spec.form == "dense":
        return PersistentScheduler(block, m, n, k, groups, splits, band)
    boundaries = Boundaries(arguments.groups, spec.wide_offsets, Int32(geometry.has_start))
    fields = block, spec.form[-1], m, n, k, groups, splits, band, boundaries, balance
    return SizedScheduler(*fields, spec.sizes == "padded") if spec.sizes else GroupedScheduler(*fields)


@cute.jit
def report_bad_boundaries(spec: cutlass.Constexpr, arguments: Arguments, thread: Int32, threads: int) -> None:
    """By `threads` threads of every block, once they have nothing else to do. The scheduler only clips."""
    if cutlass.const_expr(spec.form.startswith("ragged")):
        geometry = arguments.geometry
        entries, step = Int32(geometry.batches + geometry.has_start), cute.arch.grid_dim()[0] * threads
        for entry in cutlass.range(cute.arch.block_idx()[0] * threads + thread, entries, step, unroll=1):
            ptx.report(geometry.faults, _is_bad_boundary(spec, arguments, entry))
        if cutlass.const_expr(spec.sizes == "packed"):
            if (cute.arch.block_idx()[0] == 0) & (thread < LANES):
                total = Int64(0)
                for group in cutlass.range(thread, entries, LANES, unroll=4):
                    total += _entry(spec, arguments, group)
                total = over_lanes(total, add, (1, 2, 4, 8, 16))
                ptx.report(geometry.faults, total > getattr(geometry, spec.form[-1]))


def _entry(spec: GemmSpec, arguments: Arguments, entry: Int32, exists: Any = True) -> Int64:
    size = 8 if spec.wide_offsets else 4
    return Int64(ptx.load_bits(size, arguments.groups + Int64(entry) * size, exists))


def _is_bad_boundary(spec: GemmSpec, arguments: Arguments, entry: Int32) -> Any:
    own, most = _entry(spec, arguments, entry), getattr(arguments.geometry, spec.form[-1])
    if spec.sizes == "padded":
        most = Int64(Int32(most) // Int32(arguments.geometry.batches))
    least = 0 if spec.sizes else _entry(spec, arguments, entry - 1, entry > 0)
    return (own < least) | (own > most)
