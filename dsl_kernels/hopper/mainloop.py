"""A math warpgroup's walk along k: wait for a stage, multiply it, give it back."""

import functools
from itertools import product
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.elements import FP8
from dsl_kernels.epilogue.numbers import NUMBER
from dsl_kernels.hopper import wgmma, widening
from dsl_kernels.hopper.block import Share, ThreadBlock, publish_to_async_proxy
from dsl_kernels.hopper.config import LINE_BYTES, MMA_ROWS, summed_columns
from dsl_kernels.hopper.pipeline import Position, first_position, wait_for_all
from dsl_kernels.hopper.scales import Promotion, count_after
from dsl_kernels.hopper.unpacking import Unpacking
from schedulers.tile import Tile, count_blocks


class Place(NamedTuple):
    """Where a tile starts in the ring of stages, and in that of scales."""

    stage: Position
    scales: Int32


def first_place() -> Place:
    return Place(first_position(), Int32(0))


class Mainloop:
    """Its sums are one flat list: for each block of 64 rows, n / 2 values in wgmma's order."""

    def __init__(self, block: ThreadBlock, group: Int32, share: Share | None = None) -> None:
        self.block = block
        self.group = group
        self.spec, self.config, layout = block.spec, block.config, block.layout
        self.sides = (layout.a, layout.b)
        rows = self.config.group_rows // self.spec.epilogue.halves_m
        self.first_row: Any = share.row if share else 0 if self.config.pingpong else group * rows
        self.first_column = share.column if share else None
        self.row_offsets = list(range(0, rows, MMA_ROWS))
        lines = range(0, self.config.group_rows // layout.a.halves, MMA_ROWS)
        self.lines = [half * layout.rows + line for half in range(layout.a.halves) for line in lines]
        self.first_line = self.first_row * 2 if layout.a.paired else self.first_row
        self.a = wgmma.descriptor(block.stage(Int32(0), layout.a) + self.first_line * LINE_BYTES)
        self.b = wgmma.descriptor(
            block.stage(Int32(0), layout.b) + (share.column * LINE_BYTES if share else 0)
        )
        self.unpacking = Unpacking(block, self.first_line, self.lines) if layout.parts else None

    def run(self, place: Place, tile: Tile) -> list[Any]:
        """The tile's sums, from the stages that start at `place`."""
        step, n = self.config.narrowing or self.config.n, self.config.n
        scaled: Any = self.unpacking.tensor_scales(tile) if self.unpacking else list
        return scaled(self._narrowest(list(range(step, n + 1, step)), place, tile))

    def skip(self, place: Place, tile: Tile) -> Place:
        """Where the next tile starts."""
        block = self.block
        scales = count_after(block, place.scales, tile) if block.layout.scales else place.scales
        return Place(block.stages.skip(place.stage, block.count_stages(tile)), scales)

    def fragments(self, sums: list[Any]) -> list[list[list[list[Any]]]]:
        """The sums as the epilogue takes them: by gate half, row block and column block."""
        fours = _pieces(sums, 4)
        if self.spec.epilogue.interleaved:
            return [self._by_block(fours)]
        rows = _pieces(fours, self.block.layout.columns // 8)
        if self.block.layout.b.halves > 1:
            return [rows[0::2], rows[1::2]]
        return _pieces(rows, len(self.row_offsets))

    @cute.jit
    def _narrowest(self, widths: list[int], place: Place, tile: Tile) -> list[Any]:
        """Choose among loops of different widths, as a wgmma's width is part of the instruction."""
        sums = self._blank(self.config.n)
        if cutlass.const_expr(len(widths) == 1):
            sums = self._widened(self._loop(widths[0], place, tile))
        elif tile.col_end - tile.col <= widths[len(widths) // 2 - 1]:
            sums = self._narrowest(widths[: len(widths) // 2], place, tile)
        else:
            sums = self._narrowest(widths[len(widths) // 2 :], place, tile)
        return sums

    def _loop(self, width: int, place: Place, tile: Tile) -> list[Any]:
        self.block.wait_for_turn(self.group)
        if self.unpacking:
            return self.unpacking.run(width, place.stage, tile)
        if self.spec.a.dtype in FP8 or self.spec.promotes:
            return self._promoting_loop(width, place, tile)
        return self._overlapping_loop(width, place.stage, tile)

    @cute.jit
    def _overlapping_loop(self, width: int, position: Position, tile: Tile) -> list[Any]:
        """One stage's wgmmas run while the next stage's are issued."""
        trims = self.spec.form == "ragged_k"  # Nearly every sum then ends inside a stage.
        whole_stages = self.block.count_stages(tile) - int(trims)
        sums = self._first_sums(width)
        previous = position.slot
        for number in cutlass.range(whole_stages, unroll=1):
            self.block.wait_for_stage(position)
            sums = self._start(sums, position.slot, number > 0, 0, wgmma.STEPS)
            wgmma.wait_for_all_but_last()
            self.block.release_stage(previous, number > 0)
            previous = position.slot
            position = self.block.stages.next(position)
        if cutlass.const_expr(trims):
            depth = self.sides[0].depth
            steps = count_blocks(tile.k_end - tile.k - whole_stages * depth, depth // wgmma.STEPS)
            self.block.wait_for_stage(position)
            for step in cutlass.range(cutlass.max(steps, 1), unroll=1):
                sums = self._start(sums, position.slot, whole_stages + step > 0, step, 1)
                wgmma.wait_for_all_but_last()
                self.block.release_stage(previous, (step == 0) & (whole_stages > 0))
            previous = position.slot
        self.block.pass_turn(self.group)
        sums = wgmma.finish(sums)
        self.block.release_stage(previous, True)
        return sums

    @cute.jit
    def _promoting_loop(self, width: int, place: Place, tile: Tile) -> list[Any]:
        """fp8 tensor cores keep only about 14 bits of a sum, so each stage's sum is added here in float32."""
        sums = [Float32(0)] * (len(self.lines) * width // 2)
        partial = [Float32(0)] * (min(width, summed_columns(self.spec)) // 2)
        position = place.stage
        end = Int32(cute.arch.make_warp_uniform(place.scales + self.block.count_stages(tile)))  # Only once.
        promotion = Promotion(self.block, self.first_line, self.lines, width // 2, self.first_column)
        add_stage = functools.partial(self._add_stage, promotion, end, tile.k < 0)
        self._wait_ahead(promotion, position, place.scales, Boolean(False))
        scales = promotion.read(place.scales)
        # If the loop might not run, ptxas clears the sums twice.
        for number in cutlass.range(cutlass.max(end - place.scales, 1), unroll=1):
            sums, partial, scales, position = add_stage(
                sums, partial, scales, position, place.scales + number
            )
        self.block.pass_turn(self.group)
        return sums

    def _wait_ahead(self, promotion: Promotion, position: Position, count: Int32, needless: Boolean) -> None:
        stage = self.block.stages.full(position.slot), position.lap
        wait_for_all([stage, *promotion.barriers(count)], needless)
        if self.spec.gather:
            publish_to_async_proxy()

    def _start(
        self, sums: list[Any], slot: Int32, accumulate: Boolean, first_step: Any, steps: int
    ) -> list[Any]:
        wgmma.begin()
        started = []
        for line, own in zip(self.lines, self._by_block(sums), strict=True):
            started += self._multiply(own, line, slot, accumulate, first_step, steps)
        wgmma.commit()
        return started

    def _add_stage(
        self,
        promotion: Promotion,
        end: Int32,
        never: Boolean,
        sums: list[Any],
        partial: list[Any],
        scales: list[Any],
        position: Position,
        count: Int32,
    ) -> tuple[list[Any], list[Any], list[Any], Position]:
        """One warpgroup adds while the other's wgmmas run, so all else is done during its own.

        ptxas must think that a block may add to the `partial` before it, or it starts a second, and spills.
        """
        added: list[Any] = []
        block, slot, factor = self.block, position.slot, promotion.factors(scales)
        following, widens = block.stages.next(position), block.layout.b.panels > 1
        parts = product(self.lines, range(0, len(sums) // len(self.lines), size := len(partial)))
        for (line, first), own in zip(parts, _pieces(sums, size), strict=True):
            part, is_last = slice(first, first + size), len(added) + size == len(sums)
            if widens:
                if added:  # It passes at once. The branch does what `never` does.
                    block.wait_for_stage(position)
                started = widening.start_product(block, slot, self.first_line, line, len(own))
            else:
                wgmma.begin()
                started = self._multiply(partial, line, slot, never, column=2 * first)
                wgmma.commit()
            promotion.prepare(line, factor, part)
            if is_last:
                promotion.release(count, count + 1 == end)
                self._wait_ahead(promotion, following, count + 1, count + 1 == end)
            finished = wgmma.finish(started)
            if is_last:
                block.release_stage(slot, True)
            added += promotion.add(line, factor, own, finished, part)
            partial = partial if widens else finished
        return added, partial, promotion.read(count + 1), following

    def _multiply(
        self,
        sums: list[Any],
        line: int,
        slot: Int32,
        accumulate: Boolean,
        first_step: Any = 0,
        steps: int = wgmma.STEPS,
        column: int = 0,
    ) -> list[Any]:
        stage = slot * (self.block.stage_bytes >> 4)
        a, b = (stage + first_step * wgmma.step_distance(side) for side in self.sides)
        b += column * LINE_BYTES // 16
        return wgmma.multiply(
            self.spec, self.sides, sums, self.a + a + line * LINE_BYTES // 16, self.b + b, accumulate, steps
        )

    def _by_block(self, sums: list[Any]) -> list[list[Any]]:
        return _pieces(sums, len(sums) // len(self.lines))

    def _first_sums(self, width: int) -> list[Any]:
        """To ptxas an undefined sum is alive through the epilogue before, which a long one cannot afford."""
        sums = self._blank(width)
        return [Float32(0)] * len(sums) if "dots" in self.spec.epilogue.written else sums

    def _blank(self, width: int) -> list[Any]:
        return [ptx.undefined(NUMBER[self.spec.epilogue.accumulator])] * (len(self.lines) * width // 2)

    def _widened(self, sums: list[Any]) -> list[Any]:
        blanks = self._by_block(self._blank(self.config.n))
        return [
            value
            for own, blank in zip(self._by_block(sums), blanks, strict=True)
            for value in own + blank[len(own) :]
        ]


def _pieces(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
