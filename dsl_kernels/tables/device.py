"""The kernel. A warp copies the record of the whole first matrices, and makes it one group's."""

from typing import Any, Final

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, cute

from dsl_kernels import passes, ptx
from dsl_kernels.operands import OPERANDS, SLOT
from dsl_kernels.spec import ListRecord
from dsl_kernels.tables import Stacks, TableSpec
from schedulers.warp import LANES

_MOST_RANKED: Final = 1024  # Ranking is quadratic, and so many groups leave no long tail anyway.
_TEAMS: Final = 8


@cute.jit
def launch(
    spec: Constexpr, stacks: Stacks, sizes: Int64, first: Int64, table: Int64, stream: CUstream
) -> None:
    """`first` is the address of that record."""
    options: Any = {"pieces": stacks.groups, "sms": stacks.sms, "threads": LANES, "teams": _TEAMS}
    passes.launch(_write_record, spec, stacks, sizes, first, table, stream=stream, **options)


def _given(spec: TableSpec, sizes: Int64, group: Int32, axis: str) -> Int64:
    size = 8 if spec.is_wide else 4
    return Int64(ptx.load_bits(size, sizes + Int64(group * len(spec.axes) + spec.axes.index(axis)) * size))


@cute.jit
def _place(spec: Constexpr, groups: Int32, sizes: Int64, group: Int32) -> Int32:
    """The deepest products go first, so that the last tiles are short ones."""
    place = Int32(group)
    if cutlass.const_expr("k" in spec.axes):
        if groups <= _MOST_RANKED:
            own, earlier = _given(spec, sizes, group, "k"), Int32(0)
            for other in cutlass.range(cute.arch.lane_idx(), groups, LANES, unroll=1):
                depth = _given(spec, sizes, other, "k")
                earlier += Int32((depth > own) | ((depth == own) & (other < group)))
            place = Int32(cute.arch.warp_redux_sync(earlier, "add"))
    return place


def _write_record(
    piece: passes.Piece, spec: TableSpec, stacks: Stacks, sizes: Int64, first: Int64, table: Int64
) -> None:
    group, lane = piece.index, cute.arch.lane_idx()
    record = table + Int64(_place(spec, Int32(stacks.groups), sizes, group)) * (8 * ListRecord.WORDS)
    for word in (lane + start for start in range(0, ListRecord.WORDS, LANES)):
        exists = word < ListRecord.WORDS
        ptx.store_bits(8, record + 8 * word, ptx.load_bits(8, first + 8 * word, exists), exists)
    cute.arch.sync_warp()
    _by_one_lane(lambda: _amend(spec, stacks, sizes, group, first, record))


@cute.jit
def _by_one_lane(work: Constexpr) -> None:
    if cute.arch.lane_idx() == 0:
        work()


def _amend(spec: TableSpec, stacks: Any, sizes: Int64, group: Int32, first: Int64, record: Int64) -> None:
    def whole(word: int) -> Int64:
        return ptx.load_bits(8, first + 8 * word)

    extents = {axis: whole(ListRecord.SIZES + place) for place, axis in enumerate("mnk")}
    addresses = {}
    for name in OPERANDS:
        addresses[name] = whole(ListRecord.MATRICES + 3 * SLOT[name]) + Int64(group) * getattr(
            stacks.steps, name
        )
    for place, axis in enumerate(spec.axes):
        given = _given(spec, sizes, group, axis)
        ptx.report(stacks.faults, (given < 0) | (given > getattr(stacks, axis)))
        extents[axis] = cutlass.max(cutlass.min(given, extents[axis]), Int64(0))
        ptx.store_bits(8, record + 8 * (ListRecord.SIZES + place), extents[axis])
    for name, address in addresses.items():
        ptx.store_bits(8, record + 8 * (ListRecord.MATRICES + 3 * SLOT[name]), address)

    for name, axes in zip(OPERANDS, spec.maps, strict=False):
        tensor_map, replace = (
            record + 8 * (ListRecord.TENSOR_MAPS + 16 * SLOT[name]),
            "tensormap.replace.tile",
        )
        # A map cannot be empty, so an empty sum reads one of the record's zeros.
        is_empty = extents["k"] == 0 if "k" in axes else cutlass.Boolean(False)
        address = ptx.select(is_empty, first + ListRecord.ZEROS_AT, addresses[name])
        ptx.asm(f"{replace}.global_address.global.b1024.b64 [$0], $1;", inputs=[tensor_map, address])
        for rank, axis in enumerate(axes):
            if axis in spec.axes:
                extent = Int32(ptx.select(is_empty | (extents[axis] == 0), Int64(1), extents[axis]))
                ptx.asm(
                    f"{replace}.global_dim.global.b1024.b32 [$0], {rank}, $1;", inputs=[tensor_map, extent]
                )
    if spec.maps:
        ptx.asm("fence.proxy.tensormap::generic.release.sys;")
