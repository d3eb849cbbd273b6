"""The sliced scheme's kernels: values to digits, and sums of products of digits back to values."""

from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float64, Int32, Int64, cute

from dsl_kernels import chunks, ptx
from dsl_kernels.ozaki import finish, tiles
from dsl_kernels.ozaki.arithmetic import (
    add,
    factors_of,
    largest,
    ldexp,
    multiply,
    scaled,
    subtract,
)
from dsl_kernels.ozaki.constants import SUBNORMAL_LIFT, TILE
from dsl_kernels.ozaki.finish import Scalars, Value
from dsl_kernels.ozaki.specs import Block, FinishSpec, Half, Planes, Side, Source
from dsl_kernels.ozaki.tiles import COLUMNS, LANES, ROWS
from dsl_kernels.passes import Piece

_MAGNITUDE = 2**63 - 1
_FRACTION = 2**52 - 1


class Rule(NamedTuple):
    """The numbers of a `constants.Slicing`."""

    slices: int
    width: int
    rounds: int
    rescales: int
    pairs_per_group: int


def _exponents_of(side: Side, rule: Rule, entry: Int64, row: Int64) -> Int64:
    """The address of the exponents of a row's weights."""
    return side.exponents + (entry * side.source.rows + row) * rule.slices * 4


def _digit(x: Float64, rule: Rule) -> Float64:
    nearest, truncated = (ptx.compute(f"cvt.{mode}.f64.f64", Float64, x) for mode in ("rni", "rzi"))
    return ptx.select(rule.rounds != 0, nearest, truncated)


def _top(magnitude: Int64, rule: Rule) -> Int32:
    """The least exponent whose power of two exceeds a magnitude, or just reaches it if digits are rounded."""
    subnormal = magnitude <= Int64(_FRACTION)
    bits = ptx.select(
        subnormal, multiply(magnitude.bitcast(Float64), 2.0**SUBNORMAL_LIFT).bitcast(Int64), magnitude
    )
    exact = ((bits & Int64(_FRACTION)) == 0) & (rule.rounds != 0)
    top = Int32(bits >> 52) - 1022 - Int32(subnormal) * SUBNORMAL_LIFT - Int32(exact)
    return ptx.select(magnitude > 0, top, -1)  # -1 puts a slice right below the one before.


@cute.jit
def launch_exponents(spec: cutlass.Constexpr, sms: Int32, side: Side, rule: Rule, stream: CUstream) -> None:
    blocks = tiles.count_of(side.source.rows, ROWS) * side.source.entries
    tiles.launch(_find_exponents, spec, side, rule, pieces=blocks, sms=sms, stream=stream)


@cute.jit
def _find_exponents(piece: Piece, spec: cutlass.Constexpr, side: Side, rule: Rule) -> None:
    source, thread = side.source, cute.arch.thread_idx()[0]
    row_block, entry = tiles.unravel(piece.index, tiles.count_of(source.rows, ROWS))
    row, lane = row_block * ROWS + Int64(thread // LANES), thread % LANES
    inside = row < source.rows
    first = source.address + entry * source.entry_step + row * source.row_step
    exponents = _exponents_of(side, rule, entry, row)
    exponent = Int32(0)
    for index in cutlass.range(Int32(rule.slices), unroll=1):
        searches = inside & ((index == 0) | (rule.rescales != 0))
        peak = Int64(0)
        for start in cutlass.range(lane, ptx.select(searches, Int32(source.k), 0), TILE, unroll=1):
            rests = _rests(_terms(source, first, Int64(start)), exponents, index, rule)
            peak = largest([peak, *[rest.bitcast(Int64) & Int64(_MAGNITUDE) for rest in rests]])
        exponent += _top(tiles.across_row(peak, tiles.larger), rule) + 1 - Int32(rule.width)
        ptx.store_bits(4, exponents + Int64(index) * 4, exponent, inside & (lane == 0))
        cute.arch.sync_warp()  # The row's other threads read it back.


def _terms(source: Source, row: Int64, start: Int64) -> list[Float64]:
    """A thread's terms in one tile of a row. Beyond the row they are zero."""
    terms = [start + step for step in range(0, TILE, LANES)]
    return [tiles.load_value(row + term * source.k_step, False, term < source.k)[0] for term in terms]


@cute.jit
def _rests(rests: list[Float64], exponents: Int64, slices: Int32, rule: Rule) -> list[Float64]:
    """What so many slices leave of some values, in units of the last one's weight."""
    before = Int32(0)
    for index in cutlass.range(slices, unroll=1):
        exponent = ptx.load_bits(4, exponents + Int64(index) * 4)
        rests = _peel(rests, before - exponent, rule)[1]
        before = exponent
    return rests


@cute.jit
def launch_split(
    spec: cutlass.Constexpr,
    sms: Int32,
    side: Side,
    planes: Planes,
    abreast: Int64,
    rule: Rule,
    stream: CUstream,
) -> None:
    tiles.launch_split(_split, spec, sms, stream, side, planes, abreast, rule)


@cute.jit
def _split(
    piece: Piece, spec: cutlass.Constexpr, side: Side, planes: Planes, abreast: Int64, rule: Rule
) -> None:
    thread = tiles.split_thread(piece.index, side.source, abreast)
    rests = [value[0] for value in thread.values(False)]
    exponents, inside = _exponents_of(side, rule, thread.entry, thread.row), thread.inside
    first = thread.destination(planes)
    before = Int32(0)
    for index in cutlass.range(Int32(rule.slices), unroll=1):
        exponent = ptx.load_bits(4, exponents + Int64(index) * 4, inside)
        digits, rests = _peel(rests, before - exponent, rule)
        words = chunks.join(1, [ptx.compute("cvt.rzi.s32.f64", Int32, digit) for digit in digits])
        chunks.store(first + Int64(index) * planes.plane_step, words)
        before = exponent


def _peel(rests: list[Float64], exponent: Int32, rule: Rule) -> tuple[list[Float64], list[Float64]]:
    """The digits of the next slice, and what they leave."""
    factors = factors_of(exponent)
    rests = [scaled(rest, factors) for rest in rests]
    digits = [_digit(rest, rule) for rest in rests]
    return digits, list(map(subtract, rests, digits))


@cute.jit
def launch_finish(
    spec: cutlass.Constexpr, sms: Int32, block: Block, scalars: Scalars, rule: Rule, stream: CUstream
) -> None:
    finish.launch(_finish, spec, sms, stream, block, scalars, rule)


def _finish(piece: Piece, spec: FinishSpec, block: Block, scalars: Scalars, rule: Rule) -> None:
    finish.finish(piece, spec, block, scalars, partial(_recombine, rule))


def _recombine(rule: Rule, thread: tiles.ProductThread, a: Side, half: Half, *levels: Any) -> list[Value]:
    row = _exponents_of(a, rule, thread.entry, thread.row)
    columns = [_exponents_of(half.b, rule, thread.entry, column) for column in thread.columns]
    address = thread.address(half.products, 4)
    return [
        [total] for total in _sum_groups(rule, address, half.products.plane_step, row, columns, thread.inside)
    ]


def _pair_exponents(row: Int64, columns: list[Int64], inside: list[Boolean], p: Any, q: Any) -> list[Int32]:
    """For each column, the exponent of the weight of slice p of the row times slice q of the column."""
    exponent = ptx.load_bits(4, row + Int64(p) * 4, reduce(or_, inside))
    return [
        exponent + ptx.load_bits(4, columns[index] + Int64(q) * 4, inside[index]) for index in range(COLUMNS)
    ]


@cute.jit
def _sum_groups(
    rule: Rule, address: Int64, step: Int64, row: Int64, columns: list[Int64], inside: list[Boolean]
) -> list[Float64]:
    """In the order of `Slicing.groups`, keeping each addition's rounding error."""
    leading = _pair_exponents(row, columns, inside, 0, 0)
    totals, lost = [Float64(0) for _ in range(COLUMNS)], [Float64(0) for _ in range(COLUMNS)]
    for diagonal in cutlass.range(Int32(rule.slices), unroll=1):
        for first in cutlass.range(0, diagonal + 1, Int32(rule.pairs_per_group), unroll=1):
            sums = tiles.load_words(address, 4) + tiles.load_words(address + 16, 4)
            exponents = _pair_exponents(row, columns, inside, first, diagonal - first)
            terms = [
                ldexp(Float64(sums[index]), exponents[index] - leading[index]) for index in range(COLUMNS)
            ]
            totals, lost = _add_exactly(totals, lost, terms)
            address += step
    return [ldexp(add(totals[index], lost[index]), leading[index]) for index in range(COLUMNS)]


def _add_exactly(totals: list[Float64], lost: list[Float64], terms: list[Float64]) -> tuple[Any, Any]:
    rounded = list(map(add, totals, terms))
    shares = list(map(subtract, rounded, totals))
    errors = map(add, map(subtract, totals, map(subtract, rounded, shares)), map(subtract, terms, shares))
    return rounded, list(map(add, lost, errors))
