"""The staged store: a warpgroup writes a box of results to shared memory, whence it goes out line by line."""

from functools import partial
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Int32, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Matrix
from dsl_kernels.epilogue.fragments import Accumulators, FragmentEpilogue, fragments_at
from dsl_kernels.hopper.block import ThreadBlock, publish_to_async_proxy
from dsl_kernels.hopper.boxes import SharedBox
from dsl_kernels.hopper.terms import StagedTerms
from dsl_kernels.hopper.tma import TmaView
from schedulers.stairs import is_within
from schedulers.tile import Tile, count_blocks

_THREADS: Final = 128
_LINES_IN_FLIGHT: Final = 8  # Of one thread.

# A box's inner position and where that axis ends, then the same for the outer axis.
Corner = tuple[Int32, Int32, Int32, Int32]


class Turns(NamedTuple):
    """What a warpgroup's epilogue carries from tile to tile."""

    buffer: Int32  # The store's next.
    laps: Int32  # See `StagedTerms`.


class StagedStore:
    """One warpgroup's. Its buffers are used in turn. TMA empties them, or where it cannot, the threads."""

    def __init__(
        self,
        block: ThreadBlock,
        box: SharedBox,
        target: TmaView | Matrix,
        group: Int32,
        terms: Any,
        further: Any,
    ) -> None:
        self.block, self.layout = block, block.layout
        self.shared_box, self.box = box, box.box
        self.transposed, self.columns, self.warp = box.transposed, box.columns, box.warp
        self.target: Any = target
        self.group = group
        self.terms: StagedTerms | None = terms
        self.further = further

    @cute.jit
    def store(
        self, epilogue: FragmentEpilogue, sums: Accumulators, tile: Tile, first_row: Any, turns: Turns
    ) -> Turns:
        """Store the warpgroup's rows of a tile."""
        store_boxes, blocks = partial(self._store_boxes, epilogue, tile, first_row), self.columns // 8
        if cutlass.const_expr(self.further is not None):  # Unrolled, it would not fit the instruction cache.
            for place in cutlass.range(count_blocks(tile.col_end - tile.col, self.columns), unroll=1):
                turns = store_boxes(fragments_at(sums, place, blocks), range(blocks), place, turns)
        else:
            for place in cutlass.range_constexpr(self.layout.columns // self.columns):
                if tile.col_end - tile.col > place * self.columns:
                    turns = store_boxes(sums, range(place * blocks, (place + 1) * blocks), place, turns)
        if cutlass.const_expr(self.further is not None):
            self.further.finish(tile.row + first_row, len(epilogue.row_offsets))
        return turns

    def _store_boxes(
        self,
        epilogue: FragmentEpilogue,
        tile: Tile,
        first_row: Any,
        sums: Accumulators,
        blocks: range,
        place: Any,
        turns: Turns,
    ) -> Turns:
        """Those at this place along the columns, whose sums are these column blocks."""
        col = place * self.columns
        (buffer, laps), set_bytes = turns, len(self.layout.results) * self.layout.buffer_bytes
        for i, offset in enumerate(epilogue.row_offsets):
            loaded: dict[Any, Any] = {}
            if self.terms:
                loaded, laps = self.terms.take(place, i, laps, epilogue.formula)
            if self.further:
                loaded |= self.further.take(col)
            shared = self.block.buffers(self.group) + buffer * set_bytes
            results = epilogue.results(sums, i, blocks, loaded)
            if self.further:
                results = self.further.write(shared, buffer, results)
            self.shared_box.write(shared, self.block.spec.out.dtype, results)
            rows, cols = (tile.row + first_row + offset, tile.row_end), (tile.col + col, tile.col_end)
            corner = rows + cols if self.transposed else cols + rows
            if isinstance(self.target, TmaView):
                self._send_by_tma(shared, buffer, i, corner)
            else:
                self._send_by_threads(shared, corner)
            if self.terms:
                self.terms.refill(place, i)
            buffer = ptx.select(buffer == self.layout.buffers - 1, Int32(0), buffer + 1)
        return Turns(buffer, laps)

    @cute.jit
    def _send_by_tma(self, shared: Int32, buffer: Int32, block: int, corner: Corner) -> None:
        inner, inner_end, outer, outer_end = corner
        end = inner_end if cutlass.const_expr(self.target.bounded == self.box.inner_axis) else outer_end
        publish_to_async_proxy()
        # Each warp waits for its own stores. The barrier tells all that the next buffer is free.
        ptx.asm(f"cp.async.bulk.wait_group.read {self.layout.buffers - 2};")
        self.block.sync_group(self.group)
        if cutlass.const_expr(self.further is not None):
            self.further.send(shared, buffer, block, *corner)
        if self.warp == 0:
            self.target.store(shared, inner, outer, end)
            ptx.asm("cp.async.bulk.commit_group;")

    @cute.jit
    def _send_by_threads(self, shared: Int32, corner: Corner) -> None:
        """Neighbouring lanes write neighbouring elements, which fills whole sectors."""
        inner, inner_end, outer, outer_end = corner
        thread, box, out = self.warp * 32 + cute.arch.lane_idx(), self.box, self.target
        line, place = thread >> (box.inner.bit_length() - 1), thread & (box.inner - 1)
        lines = ptx.select(inner_end - inner > place, cutlass.min(outer_end - outer, box.outer), 0)
        position = (inner + place, outer) if cutlass.const_expr(self.transposed) else (outer, inner + place)
        first, step = (
            out.at(*position),
            (out.col if cutlass.const_expr(self.transposed) else out.row) * box.itemsize,
        )
        self.block.sync_group(self.group)  # All have also finished reading the buffer before.
        together = _THREADS // box.inner
        count = min(_LINES_IN_FLIGHT, box.outer // together)
        for start in cutlass.range(line, lines, together * count, unroll=1):
            own = [start + together * turn for turn in range(count)]
            self._copy_lines(own, lines, shared, place, first, step, inner + place - outer)

    def _copy_lines(
        self,
        lines: list[Int32],
        end: Int32,
        shared: Int32,
        place: Int32,
        first: Any,
        step: Any,
        diagonal: Any,
    ) -> None:
        """`diagonal` is the line in which this place lies on the result's diagonal."""
        size, triangle = self.box.itemsize, self.block.spec.epilogue.triangle
        sources = [shared + self.shared_box.swizzled(line, place * size) for line in lines]
        elements = [ptx.load_shared_bits(size, source) for source in sources]
        for line, bits in zip(lines, elements, strict=True):
            inside, at = line < end, (diagonal, line) if self.transposed else (line, diagonal)
            inside = inside & is_within(triangle, *at) if triangle else inside
            ptx.store_bits(size, first + line * step, bits, inside)


def finish_stores() -> None:
    """Shared memory must outlive the stores that read it."""
    ptx.asm("cp.async.bulk.wait_group.read 0;")
