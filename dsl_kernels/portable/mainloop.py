"""Sums one tile's products, with two pipelines: tiles into shared memory, and fragments into registers."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Group, Matrix
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.epilogue.fragments import Accumulators
from dsl_kernels.epilogue.numbers import NUMBER
from dsl_kernels.portable import reader
from dsl_kernels.portable.layout import TileLayout
from dsl_kernels.portable.loader import Loader, Places, Store, Strip
from dsl_kernels.portable.mma import multiply
from dsl_kernels.portable.reader import Fragment, Reader
from schedulers.tile import Tile, count_blocks, divide

Fragments = tuple[list[Fragment], list[Fragment]]


class Mainloop:
    """One warp's part: `rows` x `cols` results from (`warp_row`, `warp_col`) of the tile.

    A stage is named by its address in shared memory. It holds a tile of A, then one of B, then any scales.
    """

    def __init__(self, spec: Any, group: Group, tile: Tile, shared: Int32) -> None:
        config, epilogue = spec.config, spec.epilogue
        self.spec = spec
        self.rows = config.m // config.warps_m // epilogue.halves_m
        self.cols = config.n // config.warps_n // epilogue.halves_n
        down, across = divide(cute.arch.thread_idx()[0] >> 5, Int32(config.warps_n))
        self.warp_row, self.warp_col = down * self.rows, across * self.cols
        self.tiles = count_blocks(tile.k_end - tile.k, config.k)

        a, b = group.matrix("a", spec.a.dtype), group.matrix("b", spec.b.dtype)
        # For each place of the result: the operand's places that lie apart, and those side by side.
        halves = epilogue.halves_m, epilogue.halves_n
        apart, (tall, wide) = ((1, 1), halves) if epilogue.interleaved else (halves, (1, 1))
        self.a, self.b = self._layout("a", config.m, apart[0]), self._layout("b", config.n, apart[1])
        self.places = {
            "a": Places(tile.row * tall, tile.row_end * tall, group.extent("m")),
            "b": Places(tile.col * wide, tile.col_end * wide, group.extent("n")),
        }
        self.firsts = {"a": self.warp_row * tall, "b": self.warp_col * wide}
        b_by_column = Matrix(b.dtype, b.address, b.col, b.row)
        self.load_a = self._loader(self.a, spec.a, a, tile, self.places["a"])
        self.load_b = self._loader(self.b, spec.b, b_by_column, tile, self.places["b"])
        self.read_a = self._reader("a", self.a, reader.A_ORDER, self.rows * tall)
        self.read_b = self._reader("b", self.b, reader.B_ORDER, self.cols * wide)

        self.steps = config.k // reader.step_terms(a.itemsize)
        self.b_start, self.stage_bytes = self.a.nbytes, config.shared_bytes(a.dtype) // config.stages
        self.first_stage, self.last_stage = shared, shared + (config.stages - 1) * self.stage_bytes

    def zeros(self) -> list[Fragment]:
        count = len(self.read_a.places) * len(self.read_b.places) * 2
        return [[NUMBER[self.spec.epilogue.accumulator](0) for _ in range(4)] for _ in range(count)]

    def fill(self, number: Int32, scales: list[Any]) -> list[Any]:
        """Start copying one of the first tiles to the stage of the same number."""
        parts, stage = self.steps - 1, self.first_stage + number * self.stage_bytes
        for part in range(parts):
            _finish(self._copy(number, stage, part, parts))
        ptx.asm("cp.async.commit_group;")
        return self.pass_scales(number, stage, scales)

    def fetch_scales(self, number: Int32) -> list[Any]:
        return []

    def pass_scales(self, number: Int32, stage: Int32, scales: list[Any]) -> list[Any]:
        """Store a tile's, and send for the next's. Within one turn of a loop, ptxas would wait for them."""
        self._store_scales(number, stage, scales)
        return self.fetch_scales(number + 1)

    def begin(self, stage: Int32) -> Fragments:
        """Wait for the oldest tile in flight, and read its first step.

        Past this barrier nobody reads the stage before it, which may therefore be filled again.
        """
        ptx.asm(f"cp.async.wait_group {self.spec.config.stages - 2};")
        cute.arch.sync_threads()
        return self._read(stage, 0)

    def consume(
        self, number: Int32, stage: Int32, free: Int32, fragments: Fragments, sums: list[Fragment]
    ) -> tuple[Int32, Fragments, list[Fragment]]:
        """Multiply tile `number` while refilling the `free` stage. Gives the next stage and its first step.

        Each step is read one step early, so the barrier falls before the last one, whose MMAs hide it.
        """
        parts, ahead = self.steps - 1, number + (self.spec.config.stages - 1)
        for step in range(parts):
            add, upcoming = self._adder(stage, step), self._read(stage, step + 1)
            stores = self._copy(ahead, free, step, parts)
            sums, fragments = add(sums, fragments), upcoming
            _finish(stores)
        add = self._adder(stage, parts)
        ptx.asm("cp.async.commit_group;")
        stage = ptx.select(stage == self.last_stage, self.first_stage, stage + self.stage_bytes)
        upcoming = self.begin(stage)
        return stage, upcoming, add(sums, fragments)

    def arrange(self, sums: list[Fragment]) -> Accumulators:
        """The sums as the epilogue takes them."""
        if self.a.interleaved:
            sums = [reader.restore_rows(four) for four in sums]
        if self.b.interleaved:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [four for pair in pairs for four in reader.restore_columns(*pair)]
        rows = _cut(sums, 2 * len(self.read_b.places))
        if self.b.halves > 1:
            return list(zip(*(_cut(row, self.cols // 8) for row in rows), strict=True))
        return _cut(rows, len(rows) // self.a.halves)

    def _layout(self, name: str, extent: int, halves: int) -> TileLayout:
        operand = getattr(self.spec, name)
        k_major = operand.contiguous == "k"
        return TileLayout(ITEMSIZE[operand.dtype], k_major, extent, self.spec.config.k, halves)

    def _reader(self, name: str, layout: TileLayout, order: Sequence[tuple[int, int]], count: int) -> Any:
        return Reader(layout, order, self.firsts[name], count)

    def _loader(self, layout: TileLayout, operand: Any, matrix: Matrix, tile: Tile, places: Places) -> Loader:
        """`matrix` has the terms as its columns."""
        # A group may start anywhere along the ragged axis, so lines along it are not aligned.
        by_chunk = operand.aligned and self.spec.form != f"ragged_{operand.contiguous}"
        place_step, term_step = matrix.row * matrix.itemsize, matrix.col * matrix.itemsize
        if operand.aligned:
            unit = Int64(matrix.itemsize)
            place_step, term_step = (place_step, unit) if layout.k_major else (unit, term_step)
        # An empty split may start anywhere, and even a copy of nothing needs an aligned address.
        first_term, terms = ptx.select(tile.k < tile.k_end, tile.k, 0), tile.k_end - tile.k
        if layout.depth < self.spec.config.k:  # Two terms share a byte.
            first_term, terms = first_term >> 1, count_blocks(terms, 2)
        address = matrix.address + Int64(places.first) * place_step + Int64(first_term) * term_step
        strip = Strip(address, place_step, term_step, places.end - places.first, terms, places.second_half)
        return Loader(layout, self.spec.config.threads, by_chunk, strip)

    def _copy(self, number: Int32, stage: Int32, part: int, parts: int) -> list[Store]:
        stores = self.load_a.copy(number, stage, part, parts)
        return stores + self.load_b.copy(number, stage + self.b_start, part, parts)

    def _store_scales(self, number: Int32, stage: Int32, fetched: list[Any]) -> None:
        pass

    def _read(self, stage: Int32, step: int) -> Fragments:
        return self.read_a.read(stage, step), self.read_b.read(stage + self.b_start, step)

    def _adder(self, stage: Int32, step: int) -> Callable[[Any, Fragments], Any]:
        """What adds this step's fragments to the sums. It has all that it needs of the stage."""
        return lambda sums, fragments: multiply(self.spec, sums, *fragments)


@cute.jit
def accumulate(loop: Constexpr[Mainloop], meanwhile: Constexpr) -> list[Fragment]:
    """Tiles past the last are copied as zeros, which keeps the count of groups in flight constant.

    `meanwhile` is called once the first copies are under way.
    """
    # The DSL would carry `loop` through a loop that calls it.
    fill, pass_scales, consume, ahead = loop.fill, loop.pass_scales, loop.consume, loop.spec.config.stages - 1
    scales = loop.fetch_scales(Int32(0))
    for number in cutlass.range(ahead, unroll=1):
        scales = fill(number, scales)
    meanwhile()
    stage, free = loop.first_stage, loop.last_stage
    fragments, sums = loop.begin(stage), loop.zeros()
    for number in cutlass.range(loop.tiles, unroll=1):
        scales = pass_scales(number + ahead, free, scales)
        following, fragments, sums = consume(number, stage, free, fragments, sums)
        stage, free = following, stage
    ptx.asm("cp.async.wait_all;")  # The next tile of the result starts on the same stages.
    cute.arch.sync_threads()
    return sums


def _finish(stores: list[Store]) -> None:
    for store in stores:
        store()


def _cut(items: list[Any], size: int) -> list[list[Any]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
