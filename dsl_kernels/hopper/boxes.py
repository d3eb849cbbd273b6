"""A box of the result, or of a term of its shape, in shared memory: where each lane's fragments lie."""

from collections.abc import Iterator
from typing import Any

from cutlass import Int32, cute

from dsl_kernels import ptx
from dsl_kernels.epilogue import numbers
from dsl_kernels.hopper.config import MMA_ROWS, Box, SharedLayout
from dsl_kernels.spec import EpilogueSpec


class SharedBox:
    """One warp's 16 rows of it. Fragments are fours of values, as in `dsl_kernels.epilogue.fragments`."""

    def __init__(self, layout: SharedLayout, warp: Int32, own: Box | None = None) -> None:
        box = own or layout.out_box
        assert box is not None
        self.box = box
        self.row, self.lower = warp * layout.warp_rows, layout.lower
        self.warp = warp
        self.buffer_bytes = layout.buffer_bytes
        self.transposed = box.inner_axis == "m"
        self.columns = box.outer if self.transposed else box.inner
        self._matrices = f"sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16"

    def write(self, shared: Int32, dtype: str, fragments: list[list[Any]]) -> None:
        pairs = [four[start : start + 2] for four in fragments for start in (0, 2)]
        if self.box.itemsize == 2:
            for first, place in self._matrix_places():
                words = [numbers.encode_pair(dtype, *pair) for pair in pairs[first : first + 4]]
                ptx.asm(
                    f"stmatrix.{self._matrices} [$0], {{$1, $2, $3, $4}};", inputs=[shared + place, *words]
                )
            return
        for pair, place in zip(pairs, self._pair_places(), strict=True):
            if self.box.itemsize == 1:
                ptx.asm("st.shared.b16 [$0], $1;", inputs=[shared + place, numbers.encode_pair(dtype, *pair)])
            else:
                words = [numbers.encode(dtype, value) for value in pair]
                ptx.asm("st.shared.v2.b32 [$0], {$1, $2};", inputs=[shared + place, *words])

    def read(self, shared: Int32, mask: Int32) -> list[list[Any]]:
        """The elements' bits, or zeros if `mask` is 0 and not -1."""
        size = self.box.itemsize
        if size == 2:
            text, places = f"ldmatrix.{self._matrices} {{$0, $1, $2, $3}}, [$4];", self._matrix_places()
            words = [word for _, place in places for word in ptx.asm(text, [Int32] * 4, [shared + place])]
        elif size == 4:
            text = "ld.shared.v2.b32 {$0, $1}, [$2];"
            words = [word for at in self._pair_places() for word in ptx.asm(text, [Int32] * 2, [shared + at])]
        else:
            words = [ptx.load_shared_bits(2, shared + place) for place in self._pair_places()]
        bits = [word & mask for word in words]
        if size < 4:
            bits = [(word >> shift) & (256**size - 1) for word in bits for shift in (0, 8 * size)]
        return [bits[start : start + 4] for start in range(0, len(bits), 4)]

    def write_pairs(self, shared: Int32, dtype: str, *halves: list[list[Any]]) -> None:
        """An interleaved gate's 16-bit halves, which fill this buffer and the next."""
        values = ([value for four in half for value in four] for half in halves)
        for place, *pair in zip(self._paired_places(), *values, strict=True):
            ptx.asm("st.shared.b32 [$0], $1;", inputs=[shared + place, numbers.encode_pair(dtype, *pair)])

    def read_pairs(self, shared: Int32) -> list[list[list[Any]]]:
        """The bits of each half."""
        words = [ptx.load_shared_bits(4, shared + place) for place in self._paired_places()]
        fours = [words[start : start + 4] for start in range(0, len(words), 4)]
        return [[[(word >> shift) & 0xFFFF for word in four] for four in fours] for shift in (0, 16)]

    def swizzled(self, line: Int32, byte: Int32) -> Int32:
        """Where TMA expects this byte of this line. The pattern repeats every eight lines."""
        offset = line * self.box.line_bytes + byte
        return offset ^ ((offset >> 3) & (self.box.line_bytes - 16))

    def _matrix_places(self) -> Iterator[tuple[int, Int32]]:
        """Two fragments move as four 8 x 8 matrices: the first pair of each, and this lane's line."""
        lane = cute.arch.lane_idx()
        row, col_half = self.row + ((lane >> 3) & 1) * self.lower, lane >> 4
        if self.transposed:
            first = self.swizzled(col_half * 8 + (lane & 7), row * 2)
        else:
            first = self.swizzled(row + (lane & 7), col_half * 16)
        for j in range(0, self.columns // 8, 2):
            yield 2 * j, first + j * 8 * self.box.line_bytes if self.transposed else first ^ (j * 16)

    def _pair_places(self) -> Iterator[Int32]:
        lane, size = cute.arch.lane_idx(), self.box.itemsize
        first = self.swizzled(self.row + (lane >> 2), (lane & 3) * 2 * size)
        for j in range(self.columns // 8):
            for row in (0, self.lower):
                yield (first ^ (j * 8 * size)) + row * self.box.line_bytes

    def _paired_places(self) -> Iterator[Int32]:
        """In two transposed boxes, each with the pairs of 32 rows."""
        lane = cute.arch.lane_idx()
        rows = [self.row + (lane >> 2) + down for down in (0, self.lower)]
        firsts = [
            (row >> 5) * self.buffer_bytes + self.swizzled((lane & 3) * 2 + across, (row & 31) * 4)
            for row in rows
            for across in (0, 1)
        ]
        for j in range(self.columns // 8):
            for first in firsts:
                yield first + j * 8 * self.box.line_bytes


def start_of_half(epilogue: EpilogueSpec, name: str, half: Any, start: Int32, extent: Int32) -> Int32:
    """Along the caller's columns: where an array's box lies for the result's box at `start`."""
    if epilogue.is_in_pairs(name):
        return 2 * start + half * MMA_ROWS
    return start + half * extent
