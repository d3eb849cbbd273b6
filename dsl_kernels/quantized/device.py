"""The kernels. Every access is predicated by its own element's place, so none leaves its array."""

from functools import reduce
from operator import or_
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Float64, Int32, Int64, cute

from dsl_kernels import passes, ptx
from dsl_kernels.elements import FP8, ITEMSIZE
from dsl_kernels.epilogue import numbers
from dsl_kernels.passes import Piece
from dsl_kernels.quantized.formats import CODES, E2M1, POWER_OF_TWO, nearest_e2m1
from dsl_kernels.quantized.specs import (
    BAND,
    LANES,
    LEAST_SCALE,
    WARPS,
    WIDE,
    Expand,
    Groups,
    Quantize,
    Stack,
    Walk,
)
from dsl_kernels.quantized.weaving import places_of
from dsl_kernels.rows.memory import Strip
from schedulers.tile import count_blocks, divide


@cute.jit
def expand(
    spec: Constexpr,
    walk: Walk,
    values: Stack,
    scales: Stack,
    zero_points: Stack,
    tensor_scale: Stack,
    out: Stack,
    groups: Groups,
    zero_point: Float64,
    factor: Float64,
    stream: CUstream,
) -> None:
    _launch(
        _expand,
        spec,
        walk,
        stream,
        groups,
        (values, scales, zero_points, tensor_scale, out),
        zero_point,
        factor,
    )


@cute.jit
def quantize(
    spec: Constexpr, walk: Walk, x: Stack, peaks: Stack, values: Stack, scales: Stack, stream: CUstream
) -> None:
    _launch(_find_peaks, spec, walk, stream, x, peaks)
    _launch(_encode, spec, walk, stream, x, peaks, values, scales)


def _launch(body: Any, spec: Any, walk: Walk, stream: CUstream, *arguments: Any) -> None:
    across, bands = _piece_counts(spec, walk)
    pieces = Int32(walk.batches) * bands * across
    passes.launch(
        body,
        spec,
        walk,
        *arguments,
        pieces=pieces,
        sms=walk.sms,
        stream=stream,
        threads=LANES * WARPS,
        teams=2,
    )


def _piece_counts(spec: Any, walk: Walk) -> tuple[Int32, Int32]:
    return count_blocks(Int32(walk.columns), LANES * spec.strip), count_blocks(Int32(walk.rows), BAND)


class _Share:
    """This thread's part of a piece: a strip from `column` on, in each of `rows`."""

    def __init__(self, piece: Piece, spec: Any, walk: Walk) -> None:
        across, bands = _piece_counts(spec, walk)
        rest, chunk = divide(piece.index, across)
        self.batch, band = divide(rest, bands)
        warp, lane = divide(cute.arch.thread_idx()[0], Int32(LANES))
        self.column = (chunk * LANES + lane) * spec.strip
        self.rows = [band * BAND + warp + step for step in range(0, BAND, WARPS)]
        self._walk = walk

    def has(self, row: Int32, column: Int32) -> Boolean:
        return (row < Int32(self._walk.rows)) & (column < Int32(self._walk.columns))

    def at(self, stack: Stack, itemsize: int, row: Int32, column: Int32) -> Int64:
        items = Int64(self.batch) * stack.batch + Int64(row) * stack.row + Int64(column) * stack.column
        return stack.address + items * itemsize

    def block(self, row: Int32, column: Int32) -> tuple[Int32, Int32, Boolean]:
        """An element's block, and whether it is the first there."""
        down, below = divide(row, Int32(self._walk.block_rows))
        across, beside = divide(column, Int32(self._walk.block_columns))
        return down, across, (below == 0) & (beside == 0)


@cute.jit
def _expand(
    piece: Piece,
    spec: Constexpr,
    walk: Walk,
    groups: Groups,
    stacks: Any,
    zero_point: Float64,
    factor: Float64,
) -> None:
    if _is_needed(piece, spec, walk, groups):
        _expand_share(spec, _Share(piece, spec, walk), stacks, zero_point, factor)


def _is_needed(piece: Piece, spec: Expand, walk: Walk, groups: Groups) -> Boolean:
    """However bad boundaries are clipped, a group that does not end after its start owns nothing."""
    if spec.boundary_dtype is None:
        return Boolean(True)
    size, entry = ITEMSIZE[spec.boundary_dtype], Int64(_Share(piece, spec, walk).batch) + groups.has_start
    address = groups.address + entry * size
    return ptx.load_bits(size, address) > ptx.load_bits(size, address - size, entry > 0)


def _expand_share(spec: Expand, share: _Share, stacks: Any, zero_point: Float64, factor: Float64) -> None:
    values, scales, zero_points, tensor_scale, out = stacks
    number, column, results = numbers.NUMBER[spec.arithmetic], share.column, []

    def load(dtype: str, stack: Stack, row: Int32, column: Int32, wanted: Boolean) -> Any:
        size = 1 if dtype == POWER_OF_TWO else ITEMSIZE[dtype]
        return decode(dtype, ptx.load_bits(size, share.at(stack, size, row, column), wanted), number)

    for row in share.rows:
        wanted = share.has(row, column)
        strip = [decode(spec.dtype, code, number) for code in _codes(spec, share, values, row, wanted)]
        if spec.scale_dtype:
            down, across, _ = share.block(row, column)
            scale = load(spec.scale_dtype, scales, down, across, wanted)
            zero, last = number(zero_point), number(factor)
            if spec.zero_dtype:
                zero = load(spec.zero_dtype, zero_points, down, across, wanted)
            if spec.tensor_dtype:
                last = load(spec.tensor_dtype, tensor_scale, row, column, wanted)
            strip = [(value - zero) * scale * last for value in strip]
        results.append((row, strip, wanted))
    for row, strip, wanted in results:  # A store would hold up the loads after it.
        _store(spec.out_dtype, share.at(out, ITEMSIZE[spec.out_dtype], row, column), strip, wanted)


def _codes(spec: Expand, share: _Share, values: Stack, row: Int32, wanted: Boolean) -> list[Any]:
    """The bits of each element of a strip."""
    if spec.woven:
        return _woven_codes(spec, share, values, row, wanted)
    bits, column = CODES[spec.dtype].bits if spec.dtype in CODES else 8 * ITEMSIZE[spec.dtype], share.column
    size, mask = max(bits // 8, 1), (1 << bits) - 1
    address = share.at(values, size, row, column >> 1 if bits == 4 else column)
    if spec.strip == 1:
        item = ptx.load_bits(size, address, wanted)
        return [(item >> ((column & 1) * 4)) & mask if bits == 4 else item]
    words = Strip("int32", spec.strip * bits // 32).load_words(address, wanted)
    return [(word >> shift) & mask for word in words for shift in range(0, 32, bits)]


def _woven_codes(spec: Expand, share: _Share, values: Stack, row: Int32, wanted: Boolean) -> list[Any]:
    run, pair = (share.column >> 5) * 16, (share.column >> 3) & 3
    places = [  # A byte of the constant for each pair.
        (Int32(int.from_bytes(bytes(each), "little")) >> (8 * pair)) & 31
        for each in zip(*places_of(spec.dtype), strict=True)
    ]
    if spec.strip == 1:
        first = run + (share.column & 6) * 2
        items = [ptx.load_bits(1, share.at(values, 1, row, first + at), wanted) << 8 * at for at in range(4)]
        sources = [(reduce(or_, items), (share.column & 1) * 16)]
    else:
        words = Strip("int32", 4).load_words(share.at(values, 1, row, run), wanted)
        sources = [(word, half) for word in words for half in (0, 16)]
    return [
        reduce(or_, [((word >> (place ^ half)) & 1) << bit for bit, place in enumerate(places)])
        for word, half in sources
    ]


def decode(dtype: str, bits: Any, number: Any) -> Any:
    if dtype == E2M1:  # As a float16 with the same exponent field it is 2^14 too small.
        return number(numbers.decode("float16", ((bits & 7) << 9) | ((bits & 8) << 12), Float32) * 16384.0)
    if dtype == POWER_OF_TWO:  # The least is subnormal, and the greatest is NaN.
        return number(
            ptx.select((bits != 0) & (bits != 255), bits << 23, (bits << 23) | 0x400000).bitcast(Float32)
        )
    return number((bits << 28) >> 28) if dtype == "int4" else numbers.decode(dtype, bits, number)


def _store(dtype: str, address: Int64, strip: list[Any], wanted: Boolean) -> None:
    if len(strip) == 1:
        numbers.store(dtype, address, strip[0], wanted)
    elif ITEMSIZE[dtype] == 2:
        words = [numbers.encode_pair(dtype, *strip[at : at + 2]) for at in range(0, len(strip), 2)]
        Strip("int32", len(words)).store_words(address, words, wanted)
    else:
        Strip(dtype, len(strip)).store(address, strip, wanted)


def _runs(spec: Quantize, share: _Share, x: Stack, row: Int32) -> list[tuple[Int32, list[Float32]]]:
    """A strip of x in runs that lie within one block, each with its first column. Past the edge it is 0."""
    columns, size = [share.column + step for step in range(spec.strip)], ITEMSIZE[spec.x_dtype]
    strip = [
        numbers.load(spec.x_dtype, share.at(x, size, row, at), Float32, share.has(row, at)) for at in columns
    ]
    length = WIDE if spec.strip == WIDE else 1
    return [(columns[at], strip[at : at + length]) for at in range(0, spec.strip, length)]


def _find_peaks(piece: Piece, spec: Quantize, walk: Walk, x: Stack, peaks: Stack) -> None:
    """Magnitudes order as their bits do, with NaN last, and a maximum is the same in any order."""
    share = _Share(piece, spec, walk)
    for row, runs in [(row, _runs(spec, share, x, row)) for row in share.rows]:
        for column, run in runs:
            peak = reduce(cutlass.max, [value.bitcast(Int32) & 0x7FFFFFFF for value in run])
            address, wanted = share.at(peaks, 4, *share.block(row, column)[:2]), share.has(row, column)
            rises = wanted & (peak > ptx.load_bits(4, address, wanted))  # which spares most of the atomics
            ptx.asm("@$2 red.global.max.s32 [$0], $1;", inputs=[address, Int32(peak), rises])


def _encode(
    piece: Piece, spec: Quantize, walk: Walk, x: Stack, peaks: Stack, values: Stack, scales: Stack
) -> None:
    share, code = _Share(piece, spec, walk), CODES[spec.dtype]
    for row, runs in [(row, _runs(spec, share, x, row)) for row in share.rows]:
        codes = []
        for column, run in runs:
            (down, across, is_first), wanted = share.block(row, column), share.has(row, column)
            peak = numbers.load("float32", share.at(peaks, 4, down, across), Float32, wanted)
            scale = ptx.compute("div.rn.f32", Float32, peak, Float32(code.largest))
            scale = ptx.select(scale < LEAST_SCALE, Float32(LEAST_SCALE), scale)
            numbers.store("float32", share.at(scales, 4, down, across), scale, wanted & is_first)
            codes += [_code(spec.dtype, ptx.compute("div.rn.f32", Float32, value, scale)) for value in run]
        for at in range(0, spec.strip, 8 // code.bits):
            column = share.column + at
            byte, place = (
                (codes[at], column)
                if code.bits == 8
                else ((codes[at] & 15) | (codes[at + 1] << 4), column >> 1)
            )
            ptx.store_bits(1, share.at(values, 1, row, place), byte, share.has(row, column))


def _code(dtype: str, ratio: Float32) -> Int32:
    """Higher bits are arbitrary. A NaN counts as 0, as its block's scale shows it."""
    ratio = ptx.select(ratio == ratio, ratio, 0.0)
    if dtype == E2M1:
        bits = ratio.bitcast(Int32)
        return nearest_e2m1((bits & 0x7FFFFFFF).bitcast(Float32), Int32) | ((bits >> 28) & 8)
    return (
        numbers.encode(dtype, ratio) if dtype in FP8 else numbers.encode("int32", ratio) + CODES[dtype].middle
    )
