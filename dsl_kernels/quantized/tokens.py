"""Quantises the rows of a product's a as it gathers them. Neighbouring lanes share a block.

A piece of the work is a few rows of a slab, which is as wide as a warp's strips. Gathering goes slab by slab,
so that L2 still holds a row's part when the index names it again.
"""

from functools import partial, reduce
from typing import Any, Final

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from dsl_kernels import passes, ptx
from dsl_kernels.elements import HALF, ITEMSIZE
from dsl_kernels.epilogue.arithmetic import fma, larger, magnitude, rounded
from dsl_kernels.passes import Piece
from dsl_kernels.quantized.formats import CODES
from dsl_kernels.quantized.specs import (
    LEAST_SCALE,
    TOKEN_BLOCK,
    TOKEN_FORMAT,
    TOKEN_LANES,
    TOKEN_STRIP,
    QuantizeTokens,
    TokenRows,
)
from dsl_kernels.rows.memory import Strip
from schedulers.tile import count_blocks, divide
from schedulers.warp import over_lanes

_WARPS: Final = 8
_SLAB: Final = 32 * TOKEN_STRIP
_LARGEST: Final = float(CODES[TOKEN_FORMAT.dtype].largest)


@cute.jit
def launch(spec: Constexpr, given: TokenRows, stream: CUstream) -> None:
    bands, slabs = _pieces(spec, given)
    passes.launch(
        _quantize,
        spec,
        given,
        pieces=bands * slabs,
        sms=given.sms,
        stream=stream,
        threads=32 * _WARPS,
        teams=4,
        early=True,
    )


def _rows_in_flight(spec: QuantizeTokens) -> int:
    """A thread's, as far as 64 registers go."""
    return 4 if spec.aligned and spec.x_dtype in HALF else 2


def _pieces(spec: QuantizeTokens, given: TokenRows) -> tuple[Int32, Int32]:
    bands = count_blocks(Int32(given.batches * given.rows), _WARPS * _rows_in_flight(spec))
    return bands, count_blocks(Int32(given.columns), _SLAB)


def _quantize(piece: Piece, spec: QuantizeTokens, given: TokenRows) -> None:
    thread, (bands, slabs), count = cute.arch.thread_idx()[0], _pieces(spec, given), _rows_in_flight(spec)
    slab, band = divide(piece.index, bands) if spec.gathers else divide(piece.index, slabs)[::-1]
    column, first = slab * _SLAB + (thread & 31) * TOKEN_STRIP, (band * _WARPS + (thread >> 5)) * count
    left = ptx.select(column < Int32(given.columns), Int32(given.batches * given.rows) - first, 0)
    # An index names the rows of one matrix.
    places = [
        (Int32(0), first + step) if spec.gathers else divide(first + step, Int32(given.rows))
        for step in range(count)
    ]
    piece.follow_earlier_kernels()
    sources = [
        ptx.load_bits(4, given.sources + 4 * Int64(row), left > step) if spec.gathers else row
        for step, (_, row) in enumerate(places)
    ]
    strips = [
        _load(spec, given, places[step][0], row, column, left > step) for step, row in enumerate(sources)
    ]

    pitch, blocks = (Int64(count_blocks(Int32(given.columns), size)) for size in (TOKEN_STRIP, TOKEN_BLOCK))
    for step, ((batch, row), strip) in enumerate(zip(places, strips, strict=True)):
        line = Int64(batch) * given.batch_rows + Int64(row)
        store_codes(
            quantised(strip),
            given.values + line * pitch * TOKEN_STRIP + Int64(column),
            given.scales + 4 * (line * blocks + Int64(column >> (TOKEN_BLOCK.bit_length() - 1))),
            left > step,
            thread & (TOKEN_LANES - 1),
        )


def _load(
    spec: QuantizeTokens, given: TokenRows, batch: Int32, row: Int32, column: Int32, exists: Boolean
) -> list[Float32]:
    """Past the edge it is 0."""
    x, size, length = given.x, ITEMSIZE[spec.x_dtype], TOKEN_STRIP if spec.aligned else 1
    first, left = (
        x.address + (Int64(batch) * x.batch + Int64(row) * x.row) * size,
        Int32(given.columns) - column,
    )
    step = 1 if spec.aligned else x.column
    return [
        value
        for at in range(0, TOKEN_STRIP, length)
        for value in Strip(spec.x_dtype, length).load(
            first + (Int64(column) + at) * step * size, exists & (row >= 0) & (left > at)
        )
    ]


def quantised(strip: list[Float32], counts: Any = None) -> tuple[list[Int32], Float32]:
    """A lane's codes, and its block's scale. A NaN or Inf spoils the block, if the strip `counts`.

    Each division is an estimate and one correction. The instruction's slow path would keep strips apart.
    """
    own = reduce(larger, map(magnitude, strip))
    peak = over_lanes(own if counts is None else ptx.select(counts, own, 0.0), larger, (4, 2, 1))
    rough = rounded("mul", peak, Float32(1 / _LARGEST))
    scale = fma(fma(rough, Float32(-_LARGEST), peak), Float32(1 / _LARGEST), rough)
    scale = larger(scale, Float32(LEAST_SCALE))
    rough = ptx.compute("rcp.approx.ftz.f32", Float32, scale)
    scaled = list(map(partial(rounded, "mul", fma(fma(-scale, rough, Float32(1)), rough, rough)), strip))
    return [_encode(scaled[at : at + 4]) for at in range(0, TOKEN_STRIP, 4)], scale


def store_codes(
    coded: tuple[list[Int32], Float32], codes: Int64, scale: Int64, exists: Any, lane: Int32
) -> None:
    """What `quantised` gave, to these addresses. `lane` counts within the block."""
    Strip("int32", len(coded[0])).store_words(codes, coded[0], exists)
    ptx.store_bits(4, scale, coded[1], exists & (lane == 0))


def _encode(four: list[Float32]) -> Int32:
    text = """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high}; }"""
    return ptx.asm(text, [Int32], four, pure=True)[0]
