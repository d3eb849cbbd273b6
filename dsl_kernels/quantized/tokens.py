"""Quantises the rows of a product's a as it gathers them. Neighbouring lanes share a block."""

from functools import reduce
from typing import Final

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint64, cute

from dsl_kernels import passes, ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.passes import Piece
from dsl_kernels.quantized.formats import CODES
from dsl_kernels.quantized.specs import LEAST_SCALE, TOKEN_BLOCK, TOKEN_STRIP, QuantizeTokens, TokenRows
from dsl_kernels.rows.memory import Strip
from schedulers.tile import count_blocks, divide
from schedulers.warp import over_lanes

_THREADS: Final = 256
_LANES: Final = TOKEN_BLOCK // TOKEN_STRIP
_ROWS: Final = 2  # A thread's, whose loads are in flight together.


@cute.jit
def launch(spec: Constexpr, given: TokenRows, stream: CUstream) -> None:
    bands = Int64(count_blocks(Int32(given.batches * given.rows), _ROWS))
    threads = bands * Int64(count_blocks(Int32(given.columns), TOKEN_BLOCK)) * _LANES
    pieces = (threads + _THREADS - 1) // _THREADS
    passes.launch(
        _quantize,
        spec,
        given,
        pieces=pieces,
        sms=given.sms,
        stream=stream,
        threads=_THREADS,
        teams=4,
        early=True,
    )


def _quantize(piece: Piece, spec: QuantizeTokens, given: TokenRows) -> None:
    thread, blocks = cute.arch.thread_idx()[0], count_blocks(Int32(given.columns), TOKEN_BLOCK)
    team = Int64(piece.index) * (_THREADS // _LANES) + Int64(thread // _LANES)
    band = Int64(Uint64(team) // Uint64(blocks))
    block, lane = Int32(team - band * Int64(blocks)), thread % _LANES
    column = block * TOKEN_BLOCK + lane * TOKEN_STRIP
    numbers = [band * _ROWS + step for step in range(_ROWS)]
    places = [(*divide(Int32(at), Int32(given.rows)), at < given.batches * given.rows) for at in numbers]
    piece.follow_earlier_kernels()
    strips = [_load(spec, given, batch, row, column, exists) for batch, row, exists in places]

    pitch = Int64(count_blocks(Int32(given.columns), TOKEN_STRIP)) * TOKEN_STRIP
    for (batch, row, exists), strip in zip(places, strips, strict=True):
        line, scale = Int64(batch) * given.batch_rows + Int64(row), _scale(strip)
        ptx.store_bits(
            4, given.scales + 4 * (line * Int64(blocks) + Int64(block)), scale, exists & (lane == 0)
        )
        factor = ptx.compute("rcp.rn.f32", Float32, scale)
        words = [_encode([x * factor for x in strip[at : at + 4]]) for at in range(0, TOKEN_STRIP, 4)]
        address = given.values + line * pitch + Int64(column)
        Strip("int32", len(words)).store_words(address, words, exists & (column < Int32(given.columns)))


def _load(
    spec: QuantizeTokens, given: TokenRows, batch: Int32, row: Int32, column: Int32, exists: Boolean
) -> list[Float32]:
    """Past the edge it is 0."""
    x, size, length = given.x, ITEMSIZE[spec.x_dtype], TOKEN_STRIP if spec.aligned else 1
    if spec.gathers:
        row = ptx.load_bits(4, given.sources + 4 * Int64(row), exists)
    first, left = (
        x.address + (Int64(batch) * x.batch + Int64(row) * x.row) * size,
        Int32(given.columns) - column,
    )
    return [
        value
        for at in range(0, TOKEN_STRIP, length)
        for value in Strip(spec.x_dtype, length).load(
            first + (Int64(column) + at) * x.column * size, exists & (row >= 0) & (left > at)
        )
    ]


def _scale(strip: list[Float32]) -> Float32:
    """Magnitudes order as their bits do, with NaN last, so a NaN or Inf spoils its block."""
    own = reduce(cutlass.max, [value.bitcast(Int32) & 0x7FFFFFFF for value in strip])
    peak = Int32(over_lanes(Int32(own), cutlass.max, (4, 2, 1))).bitcast(Float32)
    scale = ptx.compute("div.rn.f32", Float32, peak, Float32(CODES["float8_e4m3fn"].largest))
    return ptx.select(scale < LEAST_SCALE, Float32(LEAST_SCALE), scale)


def _encode(four: list[Float32]) -> Int32:
    text = """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high}; }"""
    return ptx.asm(text, [Int32], four, pure=True)[0]
