"""Reads MMA fragments from a tile in shared memory.

A step is the terms of one MMA: 32 bytes of them, or 8 of float64. A fragment is 16 places by a step, in four
registers. Each holds 8 places by half a step: lane l has place l // 4 and quarter l % 4 of those terms.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float64, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.portable.layout import TileLayout

# For each register, its half of the places and of the terms, in the order that the instruction takes them.
A_ORDER = ((0, 0), (1, 0), (0, 1), (1, 1))
B_ORDER = ((0, 0), (0, 1), (1, 0), (1, 1))

Fragment = Sequence[Any]


def step_terms(itemsize: int) -> int:
    return max(32 // itemsize, 8)


def first_places(layout: TileLayout, count: int) -> list[int]:
    """Those of a warp's fragments, from its own first."""
    halves = range(0, layout.extent, layout.extent // layout.halves)
    return [half + place for half in halves for place in range(0, count, 16)]


class Reader:
    """One warp's view: `count` places from `first` on, in each half of the tile."""

    def __init__(
        self, layout: TileLayout, order: Sequence[tuple[int, int]], first: Int32, count: int
    ) -> None:
        self.layout = layout
        self.order = order
        self.half_step = step_terms(layout.itemsize) // 2
        self.places = first_places(layout, count)
        place, term = self._lane_position(cute.arch.lane_idx())
        self.offset = layout.offset(first + place, term)

    def read(self, stage: Int32, step: int) -> list[Fragment]:
        read = self._read_matrices if self.layout.by_matrix else self._read_elements
        return [read(stage + self.offset, place, 2 * step * self.half_step) for place in self.places]

    def _lane_position(self, lane: Int32) -> tuple[Int32, Int32]:
        """The place and term that this lane points at. For `ldmatrix`, 8 lanes give a register's lines."""
        if not self.layout.by_matrix:
            return lane >> 2, lane & 3
        line, odd, upper = lane & 7, (lane >> 3) & 1, lane >> 4
        if self.layout.interleaved:  # A lane gets two terms from each of two registers.
            return Int32(0), (line >> 1) * 4 + odd * 2 + (line & 1) + upper * self.half_step
        places, terms = (odd, upper) if self.order == A_ORDER else (upper, odd)
        if self.layout.k_major:
            return places * 8 + line, terms * self.half_step
        return places * 8, terms * self.half_step + line

    def _read_matrices(self, address: Int32, place: int, term: int) -> Fragment:
        base, offset = self.layout.shifted(address, place, term)
        turned = "" if self.layout.k_major else ".trans"
        text = f"ldmatrix.sync.aligned.m8n8.x4{turned}.shared.b16 {{$0, $1, $2, $3}}, [$4+{offset}];"
        words = ptx.asm(text, [Int32] * 4, [base])
        if not self.layout.interleaved:
            return words
        return [
            ptx.compute("prmt.b32", Int32, words[2 * terms], words[2 * terms + 1], 0x7531 if odd else 0x6420)
            for odd, terms in self.order
        ]

    def _read_elements(self, address: Int32, place: int, term: int) -> Fragment:
        kind = Float64 if self.layout.itemsize == 8 else Int32
        parts = [
            self.layout.shifted(address, place + 8 * places, term + self.half_step * terms)
            for places, terms in self.order
        ]
        return [
            ptx.asm(f"ld.shared.b{kind.width} $0, [$1+{offset}];", [kind], [base])[0]
            for base, offset in parts
        ]


def restore_rows(four: Fragment) -> Fragment:
    """Puts the rows of a 16 x 8 accumulator in order, after an interleaved A."""
    lane = cute.arch.lane_idx()
    source, odd = (lane >> 3) * 4 + (lane & 3), (lane & 4) != 0
    return [
        _from_lane(source + 16 * lower, odd, four[col], four[2 + col]) for lower in (0, 1) for col in (0, 1)
    ]


def restore_columns(evens: Fragment, odds: Fragment) -> list[Fragment]:
    """Puts the columns of two neighbouring accumulators in order, after an interleaved B."""
    lane = cute.arch.lane_idx()
    source, second = (lane & 28) + ((lane >> 1) & 1), (lane & 1) != 0
    return [
        [
            _from_lane(source + 2 * right, second, *four[row : row + 2])
            for row in (0, 2)
            for four in (evens, odds)
        ]
        for right in (0, 1)
    ]


def _from_lane(source: Int32, wants_second: Any, first: Any, second: Any) -> Any:
    first, second = (type(value)(cute.arch.shuffle_sync(value, source)) for value in (first, second))
    return ptx.select(wants_second, second, first)
