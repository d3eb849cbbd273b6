"""Brings a quantised operand's scales and zero points to shared memory, and applies the scales to sums."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from cutlass import Boolean, Float32, Float64, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.epilogue import numbers
from dsl_kernels.operands import PARTS
from dsl_kernels.portable.coded import Coding, DecodingConfig, scales_pitch
from dsl_kernels.portable.codes import decoded_in
from dsl_kernels.portable.layout import TileLayout
from dsl_kernels.portable.loader import Places
from dsl_kernels.portable.reader import Fragment
from dsl_kernels.quantized.device import decode
from schedulers.tile import Tile, divide


class _Part:
    """One matrix of scales, zero points or tensor scales."""

    def __init__(self, dtype: str, address: Int64, strides: Any, group: Int32) -> None:
        self.dtype, self.size, self.strides = dtype, ITEMSIZE.get(dtype, 1), strides
        self.address = address + Int64(group) * strides.batch * self.size

    def fetch(self, row: Int32, col: Any, wanted: Boolean) -> Int32:
        items = Int64(row) * self.strides.row + Int64(col) * self.strides.col
        return ptx.load_bits(self.size, self.address + items * self.size, wanted)

    def value(self, bits: Int32) -> Float32:
        return decode(self.dtype, bits, Float32)


class ScaleLoader:
    """A stage has a float32 scale for each span and place, and likewise a negated zero point, twice.

    A thread keeps to one span of every stage. Past the last term they are 0, and are not read.
    """

    def __init__(
        self,
        config: DecodingConfig,
        coding: Coding,
        dtype: str,
        layout: TileLayout,
        given: Any,
        tile: Tile,
        places: Places,
        starts: Sequence[int],
    ) -> None:
        addresses, parts = given
        self.scales, self.zeros, factors = (
            _Part(kind, at, getattr(parts, part), tile.group) if (kind := coding.dtype_of(part)) else None
            for part, at in zip(PARTS, addresses, strict=True)
        )
        self.depth, self.starts, self.zero_type = config.k, starts, decoded_in(coding, dtype)
        spans, self.block_terms = config.k // config.span, Int32(parts.block_terms)
        place, span = divide(cute.arch.thread_idx()[0], Int32(spans))
        self.offset, self.has_room = span * scales_pitch(layout.extent) + 4 * place, place < layout.extent
        self.term, self.terms_left = tile.k + span * config.span, tile.k_end - tile.k - span * config.span
        self.lines = []
        for further in range(0, layout.extent, config.threads // spans):
            half, within = divide(place + further, Int32(layout.extent // layout.halves))
            is_inside = self.has_room & (within < places.end - places.first)
            line = places.first + within + half * places.second_half
            factor = (
                factors.value(factors.fetch(line, 0, is_inside))
                if factors
                else Float32(Int64(parts.factor).bitcast(Float64))
            )
            self.lines.append((further, divide(line, Int32(parts.block_places))[0], is_inside, factor))

    def fetch(self, number: Int32) -> list[list[Int32]]:
        """The bits of this thread's scales and zero points in tile `number`."""
        col, _ = divide(self.term + number * self.depth, self.block_terms)
        exists = self.terms_left > number * self.depth
        return [
            [part.fetch(row, col, is_inside & exists) for part in (self.scales, self.zeros) if part]
            for _, row, is_inside, _ in self.lines
        ]

    def store(self, number: Int32, stage: Int32, fetched: list[list[Int32]]) -> None:
        assert self.scales
        exists = self.terms_left > number * self.depth
        for (further, _, _, factor), bits in zip(self.lines, fetched, strict=True):
            scale = ptx.compute("mul.rn.f32", Float32, self.scales.value(bits[0]), factor)
            words = [ptx.select(exists, scale.bitcast(Int32), 0)]
            if self.zeros:
                words.append(numbers.encode_pair(self.zero_type, *[-self.zeros.value(bits[1])] * 2))
            for start, word in zip(self.starts, words, strict=False):
                text = f"@$2 st.shared.b32 [$0+{start + 4 * further}], $1;"
                ptx.asm(text, inputs=[stage + self.offset, word, self.has_room])


class ScaleReader:
    """One warp's view of them, for the fragments at `places` from `first` on."""

    def __init__(self, extent: int, first: Int32, places: Sequence[int], starts: Sequence[int]) -> None:
        lane = cute.arch.lane_idx()
        self.pitch, self.starts = scales_pitch(extent), starts
        self.eighths = [place + lower for place in places for lower in (0, 8)]
        self.by_row, self.by_column = 4 * (first + (lane >> 2)), 4 * (first + 2 * (lane & 3))

    def zeros(self, stage: Int32, span: int) -> dict[int, Int32]:
        """A lane decodes one place of every 8."""
        return {
            at: ptx.asm(f"ld.shared.b32 $0, [$1+{self._at(1, span, at)}];", [Int32], [stage + self.by_row])[0]
            for at in self.eighths
        }

    def of_rows(self, stage: Int32, span: int) -> list[list[Float32]]:
        """Those of the lane's two rows in each accumulator."""
        each = [
            ptx.asm(f"ld.shared.f32 $0, [$1+{self._at(0, span, at)}];", [Float32], [stage + self.by_row])[0]
            for at in self.eighths
        ]
        return [each[at : at + 2] for at in range(0, len(each), 2)]

    def of_columns(self, stage: Int32, span: int) -> list[list[Float32]]:
        texts = (f"ld.shared.v2.f32 {{$0, $1}}, [$2+{self._at(0, span, at)}];" for at in self.eighths)
        return [ptx.asm(text, [Float32] * 2, [stage + self.by_column]) for text in texts]

    def _at(self, part: int, span: int, place: int) -> int:
        return self.starts[part] + span * self.pitch + 4 * place


def promoted(sums: list[Fragment], parts: list[Fragment], rows: Any, columns: Any) -> list[Fragment]:
    """Adds a span's `parts`, scaled. An operand that has no scales has None for each fragment."""

    def add(total: Float32, part: Float32, scales: list[Float32]) -> Float32:
        scale = ptx.compute("mul.rn.f32", Float32, *scales) if len(scales) > 1 else scales[0]
        return ptx.compute("fma.rn.f32", Float32, part, scale, total)

    return [
        [
            add(four[e], part[e], [pair[at] for pair, at in ((row, e // 2), (column, e % 2)) if pair])
            for e in range(4)
        ]
        for four, part, (row, column) in zip(sums, parts, product(rows, columns), strict=True)
    ]
