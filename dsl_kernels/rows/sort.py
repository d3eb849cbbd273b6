"""One pass of a least-significant-digit radix sort.

Each block owns a span of the entries. The first kernel counts the span's digits; the second finds from all
counts where its share of each digit begins, and places its entries in order. Thread d looks after digit d.
A single block does its own counting, which saves a launch.
"""

import operator
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from dsl_kernels.ptx import select
from dsl_kernels.rows.memory import read, read_index, report_outside, write
from dsl_kernels.rows.specs import DIGITS, SORT_TILE, SortArguments
from dsl_kernels.rows.threads import block_scan, shared_integers
from schedulers.warp import LANES

_WARPS = DIGITS // LANES
_ROUNDS = SORT_TILE // DIGITS
_ALL_LANES = 0xFFFFFFFF


@cute.jit
def launch(spec: Constexpr, arguments: SortArguments, stream: Any) -> None:
    grid = (cutlass.max(Int32((arguments.entries + arguments.span - 1) // arguments.span), Int32(1)), 1, 1)
    if arguments.entries > arguments.span:
        _count_digits(spec, arguments).launch(grid=grid, block=(DIGITS, 1, 1), stream=stream)
    _place_entries(spec, arguments).launch(grid=grid, block=(DIGITS, 1, 1), stream=stream)


def _read_tile(
    dtype: str, arguments: SortArguments, tile: Int32
) -> tuple[list[Int64], list[Int32], list[Int32]]:
    """This thread's positions, keys and digits. A warp takes a run of the tile, 32 entries in each round.

    Past the last entry the digit is DIGITS, which has a spare counter of its own.
    """
    thread = cute.arch.thread_idx()[0]
    within = tile * SORT_TILE + thread // LANES * (LANES * _ROUNDS) + thread % LANES
    first = Int64(cute.arch.block_idx()[0]) * arguments.span + Int64(within)
    positions = [first + step * LANES for step in range(_ROUNDS)]
    rows = [read_index(dtype, arguments.keys, at, at < arguments.entries) for at in positions]
    report_outside(arguments.keys, rows)
    keys = [select(row >= 0, row, arguments.keys.limit) for row in rows]
    digits = [
        select(at < arguments.entries, (key >> Int32(arguments.shift)) & (DIGITS - 1), DIGITS)
        for at, key in zip(positions, keys, strict=True)
    ]
    return positions, keys, digits


@cute.kernel
def _count_digits(spec: Constexpr, arguments: SortArguments) -> None:
    place = cute.arch.block_idx()[0] * DIGITS + cute.arch.thread_idx()[0]
    count = _count(spec.key_dtype, arguments, shared_integers(DIGITS + 1))
    write("int32", arguments.counts, place, count, Boolean(True))


@cute.jit
def _count(dtype: Constexpr, arguments: SortArguments, counts: cute.Tensor) -> Int32:
    """The span's entries that have this thread's digit."""
    thread = cute.arch.thread_idx()[0]
    counts[thread] = Int32(0)
    cute.arch.sync_threads()
    for tile in range(Int32(arguments.span // SORT_TILE)):
        digits = _read_tile(dtype, arguments, tile)[2]
        for step in cutlass.range_constexpr(_ROUNDS):
            cute.arch.atomic_add(counts.iterator + digits[step], Int32(1), scope="cta")
    cute.arch.sync_threads()
    return counts[thread]


@cute.kernel
def _place_entries(spec: Constexpr, arguments: SortArguments) -> None:
    counters = shared_integers(DIGITS + 1, _WARPS)
    digit = cute.arch.thread_idx()[0]
    warp = digit // LANES
    next_place = _first_place(spec.key_dtype, arguments, shared_integers(DIGITS + 1), shared_integers(_WARPS))
    for tile in range(Int32(arguments.span // SORT_TILE)):
        positions, keys, digits = _read_tile(spec.key_dtype, arguments, tile)
        for other in cutlass.range_constexpr(_WARPS):
            counters[digit, other] = Int32(0)
        cute.arch.sync_threads()
        ranks = [_rank_in_warp(counters[None, warp], one) for one in digits]
        cute.arch.sync_threads()
        for other in cutlass.range_constexpr(_WARPS):  # each warp's count becomes its first place
            count = counters[digit, other]
            counters[digit, other] = next_place
            next_place += count
        cute.arch.sync_threads()
        for step in cutlass.range_constexpr(_ROUNDS):
            _write_entry(arguments, positions[step], keys[step], counters[digits[step], warp] + ranks[step])
        cute.arch.sync_threads()


@cute.jit
def _first_place(
    dtype: Constexpr, arguments: SortArguments, counts: cute.Tensor, warp_totals: cute.Tensor
) -> Int32:
    """Where the block's first entry with this thread's digit goes."""
    digit, block, blocks = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    total, earlier = Int32(0), Int32(0)
    if blocks == 1:
        total = _count(dtype, arguments, counts)
    else:
        for first in range(0, blocks, 8):
            for step in cutlass.range_constexpr(8):
                other = first + step
                count = read("int32", arguments.counts, other * DIGITS + digit, other < blocks)
                total += count
                earlier += select(other < block, count, 0)
    start = block_scan(total, operator.add, warp_totals)[0] - total
    wanted = (block == 0) & (arguments.boundaries != 0) & (Int64(digit) <= arguments.keys.limit)
    write("int32", arguments.boundaries, digit, start, wanted)
    return start + earlier


@cute.jit
def _rank_in_warp(counters: cute.Tensor, digit: Int32) -> Int32:
    """How many entries with this digit the warp has met before this lane's. Counts this round's in."""
    peers = Int32(cute.arch.match_sync(_ALL_LANES, digit))
    ahead = cute.arch.popc(peers & Int32(cute.arch.lanemask_lt()))
    seen = counters[digit]
    cute.arch.sync_warp()
    if ahead == 0:
        counters[digit] = seen + cute.arch.popc(peers)
    cute.arch.sync_warp()
    return seen + ahead


def _write_entry(arguments: SortArguments, position: Int64, key: Int32, place: Int32) -> None:
    exists = position < arguments.entries
    origin = read("int32", arguments.origins, position, exists & (arguments.origins != 0), position)
    for address, at, value in (
        (arguments.sorted_keys, place, key),
        (arguments.order, place, origin),
        (arguments.quotients, place, origin // Int32(arguments.divisor)),
        (arguments.ranks, origin, select(key < Int32(arguments.keys.limit), place, -1)),
    ):
        write("int32", address, at, value, exists & (address != 0))
