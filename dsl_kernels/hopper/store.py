"""The staged store: a warpgroup writes a box of results to shared memory, whence it goes out line by line."""

from typing import Any, Final

import cutlass
from cutlass import Int32, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Matrix
from dsl_kernels.epilogue import numbers
from dsl_kernels.epilogue.fragments import Accumulators, FragmentEpilogue
from dsl_kernels.hopper.block import ThreadBlock, publish_to_async_proxy
from dsl_kernels.hopper.config import Box
from dsl_kernels.hopper.tma import TmaView
from schedulers.tile import Tile

_THREADS: Final = 128
_LINES_IN_FLIGHT: Final = 8  # Of one thread.

# A box's inner position and where that axis ends, then the same for the outer axis.
Corner = tuple[Int32, Int32, Int32, Int32]


class StagedStore:
    """One warpgroup's. Its buffers are used in turn. TMA empties them, or where it cannot, the threads."""

    def __init__(
        self, block: ThreadBlock, box: Box, target: TmaView | Matrix, group: Int32, warp: Int32
    ) -> None:
        self.block = block
        self.box = box
        self.target: Any = target
        self.group = group
        self.warp = warp
        self.layout = layout = block.layout
        self.buffers = block.shared + layout.buffers_start + group * (layout.buffers * layout.buffer_bytes)
        self.transposed = box.inner_axis == "m"
        self.columns = box.outer if self.transposed else box.inner

    @cute.jit
    def store(
        self, epilogue: FragmentEpilogue, sums: Accumulators, tile: Tile, first_row: Any, buffer: Int32
    ) -> Int32:
        """Store the warpgroup's rows of a tile, starting with this buffer. Returns the next."""
        for col in cutlass.range_constexpr(0, self.layout.columns, self.columns):
            if tile.col_end - tile.col > col:
                buffer = self._store_boxes(epilogue, sums, tile, first_row, col, buffer)
        return buffer

    def _store_boxes(
        self,
        epilogue: FragmentEpilogue,
        sums: Accumulators,
        tile: Tile,
        first_row: Any,
        col: int,
        buffer: Int32,
    ) -> Int32:
        for i, offset in enumerate(epilogue.row_offsets):
            shared = self.buffers + buffer * self.layout.buffer_bytes
            results = epilogue.results(sums, i, range(col // 8, (col + self.columns) // 8))
            (self._write_matrices if self.box.itemsize == 2 else self._write_pairs)(shared, results)
            rows, cols = (tile.row + first_row + offset, tile.row_end), (tile.col + col, tile.col_end)
            send = self._send_by_tma if isinstance(self.target, TmaView) else self._send_by_threads
            send(shared, rows + cols if self.transposed else cols + rows)
            buffer = ptx.select(buffer == self.layout.buffers - 1, Int32(0), buffer + 1)
        return buffer

    @cute.jit
    def _send_by_tma(self, shared: Int32, corner: Corner) -> None:
        inner, _inner_end, outer, outer_end = corner
        publish_to_async_proxy()
        # Only the first warp has stores to wait for. The barrier tells all that the next buffer is free.
        ptx.asm(f"cp.async.bulk.wait_group.read {self.layout.buffers - 2};")
        self.block.sync_group(self.group)
        if self.warp == 0:
            self.target.store(shared, inner, outer, outer_end)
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
            self._copy_lines(
                [start + together * turn for turn in range(count)], lines, shared, place, first, step
            )

    def _copy_lines(
        self, lines: list[Int32], end: Int32, shared: Int32, place: Int32, first: Any, step: Any
    ) -> None:
        size = self.box.itemsize
        sources = [shared + self._swizzled(line, place * size) for line in lines]
        elements = [ptx.load_shared_bits(size, source) for source in sources]
        for line, bits in zip(lines, elements, strict=True):
            ptx.store_bits(size, first + line * step, bits, line < end)

    def _write_matrices(self, shared: Int32, results: list[list[Any]]) -> None:
        """stmatrix takes two fragments as four 8 x 8 matrices, and one line's address from each lane."""
        lane = cute.arch.lane_idx()
        row_half, col_half = (lane >> 3) & 1, lane >> 4
        if self.transposed:
            first = self._swizzled(col_half * 8 + (lane & 7), (self.warp * 2 + row_half) * 16)
        else:
            first = self._swizzled(self.warp * 16 + (lane & 15), col_half * 16)
        instruction = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16"
        for j in range(0, len(results), 2):
            pairs = [self._pair(four, row) for four in results[j : j + 2] for row in (0, 1)]
            place = first + j * 8 * self.box.line_bytes if self.transposed else first ^ (j * 16)
            ptx.asm(f"{instruction} [$0], {{$1, $2, $3, $4}};", inputs=[shared + place, *pairs])

    def _write_pairs(self, shared: Int32, results: list[list[Any]]) -> None:
        lane, size, dtype = cute.arch.lane_idx(), self.box.itemsize, self.block.spec.out.dtype
        first = self._swizzled(self.warp * 16 + (lane >> 2), (lane & 3) * 2 * size)
        for j, four in enumerate(results):
            for row in (0, 1):
                address = shared + (first ^ (j * 8 * size)) + row * 8 * self.box.line_bytes
                if size == 1:
                    ptx.asm("st.shared.b16 [$0], $1;", inputs=[address, self._pair(four, row)])
                else:
                    words = [numbers.encode(dtype, value) for value in four[2 * row : 2 * row + 2]]
                    ptx.asm("st.shared.v2.b32 [$0], {$1, $2};", inputs=[address, *words])

    def _pair(self, four: list[Any], row: int) -> Int32:
        return numbers.encode_pair(self.block.spec.out.dtype, *four[2 * row : 2 * row + 2])

    def _swizzled(self, line: Int32, byte: Int32) -> Int32:
        """Where TMA expects this byte of this line. The pattern repeats every eight lines."""
        offset = line * self.box.line_bytes + byte
        return offset ^ ((offset >> 3) & (self.box.line_bytes - 16))


def finish_stores() -> None:
    """Shared memory must outlive the stores that read it."""
    ptx.asm("cp.async.bulk.wait_group.read 0;")
