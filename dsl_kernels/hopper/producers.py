"""The warps that feed the math warpgroups: with tiles, and with stages of operands."""

from abc import ABC, abstractmethod
from typing import Any

import cutlass
from cutlass import Int32, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Group, make_scheduler, report_bad_boundaries
from dsl_kernels.hopper.block import ThreadBlock
from dsl_kernels.hopper.config import LINE_BYTES, ragged_axis
from dsl_kernels.hopper.operands import (
    GatheredOperand,
    GatheredTerms,
    NarrowedOperand,
    OperandWithParts,
    TmaOperand,
)
from dsl_kernels.hopper.pipeline import Position, arrive_expecting, first_position
from dsl_kernels.hopper.tma import Maps, TmaView
from schedulers.tile import DONE, Block, Tile


class ScheduleWarp:
    """Runs ahead of the others, so that the search for a tile's group delays nobody."""

    def __init__(self, block: ThreadBlock) -> None:
        config, layout = block.config, block.layout
        self.block = block
        self.queue = block.tiles
        self.clusters = Int32(cute.arch.grid_dim()[0]) // config.cluster
        tile = Block(layout.rows * config.cluster_m, layout.columns * config.cluster_n, layout.a.depth)
        step = config.narrowing * config.cluster_n if ragged_axis(block.spec) == "n" else 0
        self.scheduler = make_scheduler(block.spec, block.arguments, tile, step)

    @cute.jit
    def run(self) -> None:
        if cutlass.const_expr(self.block.spec.form != "dense" or self.block.config.dynamic):
            ptx.wait_for_earlier_kernels()
        if self.queue.blocks == 1 or self.block.rank == 0:
            index = Int32(cute.arch.block_idx()[0]) // self.block.config.cluster
            position = first_position()
            cursor, tile = self.scheduler.locate(self.scheduler.start(), index)
            self.queue.put(position, tile)
            while tile.group != DONE:
                position = self.queue.ring.next(position)
                self.queue.ring.wait_empty(position, is_long=True)
                index = self._index_after(index)
                cursor, tile = self.scheduler.locate(cursor, index)
                self.queue.put(position, tile)
            if cutlass.const_expr(self.queue.blocks > 1):
                self.queue.ring.drain(self.queue.ring.next(position))
        report_bad_boundaries(self.block.spec, self.block.arguments, cute.arch.lane_idx(), 32)

    def _index_after(self, index: Int32) -> Int32:
        if not self.block.config.dynamic:
            return index + self.clusters
        inputs = [self.block.arguments.scratch, cute.arch.lane_idx() == 0]
        (drawn,) = ptx.asm("mov.b32 $0, 0; @$2 atom.global.add.s32 $0, [$1], 1;", [Int32], inputs)
        return self.clusters + cute.arch.shuffle_sync(drawn, 0)


class _StageFiller(ABC):
    def __init__(self, block: ThreadBlock) -> None:
        self.block = block

    @abstractmethod
    def _operands(self, tile: Tile) -> list[Any]:
        """The operands that this warp loads."""

    @abstractmethod
    def _load(self, operands: list[Any], slot: Int32, k: Int32) -> None:
        """Start filling an empty stage, and see to it that its full barrier is reached."""

    def _while_waiting(self, tile: Tile) -> None:  # noqa: B027
        """What can be done for the first tile before earlier kernels have ended."""

    @cute.jit
    def run(self) -> None:
        position = first_position()
        in_queue, tile = self.block.take_tile(first_position())
        self._while_waiting(tile)
        ptx.wait_for_earlier_kernels()
        while tile.group != DONE:
            position = self._fill_stages(tile, position)
            in_queue, tile = self.block.take_tile(in_queue)
        # Any earlier, and the next kernel would settle on SMs that the caller wanted left free.
        ptx.let_next_kernel_start()
        if cutlass.const_expr(self.block.config.cluster > 1 or self.block.spec.gather):
            self.block.stages.drain(position)

    @cute.jit
    def _fill_stages(self, tile: Tile, position: Position) -> Position:
        operands = self._operands(tile)
        for number in cutlass.range(self.block.count_stages(tile), unroll=1):
            self.block.stages.wait_empty(position)
            self._load(operands, position.slot, tile.k + number * self.block.layout.a.depth)
            position = self.block.stages.next(position)
        return position


class LoadWarp(_StageFiller):
    def __init__(self, block: ThreadBlock, maps: Maps) -> None:
        super().__init__(block)
        self.sources = [
            ("a", maps.a, block.layout.a, block.rank_n, block.same_rows << block.team_start),
            ("b", maps.b, block.layout.b, block.rank_m, block.same_columns << block.team_start),
        ][: 1 if block.spec.gather else 2]
        self.part_maps = maps.parts
        self.weights = 0 if block.spec.swapped else 1

    def _operands(self, tile: Tile) -> list[Any]:
        spec, group, operands = self.block.spec, self.block.group(tile), list[Any]()
        for place, (name, maps, side, peer, peer_mask) in enumerate(self.sources):
            once = group.arguments.geometry.fit.reads_once if spec.fitted and place == self.weights else None
            views = [TmaView(spec, *each, name, group, once) for each in zip(maps, side.boxes, strict=True)]
            kind = NarrowedOperand if side.step else TmaOperand
            operands.append(kind(side, views, group, tile, peer, peer_mask))
        if self.part_maps:
            operands[0] = self._with_parts(operands[0], group)
        return operands

    def _with_parts(self, values: Any, group: Group) -> OperandWithParts:
        steps, views = group.arguments.scales[1], []
        for tensor_map, (name, (start, box)) in zip(
            self.part_maps, self.block.layout.parts.items(), strict=True
        ):
            views.append((start, TmaView(self.block.spec, tensor_map, box, name, group)))
        return OperandWithParts(values, views, Int32(steps.group_shift))

    @cute.jit
    def _while_waiting(self, tile: Tile) -> None:
        """L2 is coherent, so it may fetch weights even if an earlier kernel still writes them."""
        if cutlass.const_expr(self.block.spec.fitted):
            prefetch, depth = self._operands(tile)[self.weights].prefetch, self.block.layout.a.depth
            for number in cutlass.range(self._early_stages(tile), unroll=1):
                prefetch(tile.k + number * depth)

    def _early_stages(self, tile: Tile) -> Int32:
        """None, but for the first of the clusters that need these weights."""
        block = self.block
        columns = block.panel_bytes // LINE_BYTES
        first = (
            tile.col <= block.rank_n * columns
            if block.spec.swapped
            else tile.row <= block.rank_m * block.layout.rows
        )
        stages = cutlass.min(block.count_stages(tile), Int32(block.arguments.geometry.fit.early_stages))
        return ptx.select(first & (tile.group != DONE), Int32(stages), 0)

    def _load(self, operands: list[Any], slot: Int32, k: Int32) -> None:
        barrier = self.block.stages.full(slot)
        arrive_expecting(barrier, sum(operand.bytes * operand.side.panels for operand in operands))
        for operand in operands:
            start, depth = self.block.stage(slot, operand.side), operand.side.depth
            for panel in range(operand.side.panels):
                operand.load(start + panel * self.block.panel_bytes, k + panel * depth, barrier)


class GatherWarp(_StageFiller):
    def __init__(self, block: ThreadBlock, warp: Int32) -> None:
        super().__init__(block)
        self.side = block.layout.b
        self.warp = warp

    def _operands(self, tile: Tile) -> list[Any]:
        return [GatheredOperand(self.block.spec, self.side, self.block.group(tile), tile, self.warp)]

    def _load(self, operands: list[Any], slot: Int32, k: Int32) -> None:
        block = self.block
        operands[0].load(block.stage(slot, self.side), k, block.stages.full(slot), block.panel_bytes)


class TermsGatherWarp(GatherWarp):
    """For a ragged sum."""

    def _operands(self, tile: Tile) -> list[Any]:
        return [GatheredTerms(self.block.spec, self.side, self.block.group(tile), tile, self.warp)]

    @cute.jit
    def _fill_stages(self, tile: Tile, position: Position) -> Position:
        operands = self._operands(tile)
        sources_at, load = operands[0].sources_at, operands[0].load
        sources = sources_at(tile.k)
        for number in cutlass.range(self.block.count_stages(tile), unroll=1):
            k = tile.k + number * self.side.depth
            next_sources = sources_at(k + self.side.depth)
            self.block.stages.wait_empty(position)
            load(
                self.block.stage(position.slot, self.side), k, self.block.stages.full(position.slot), sources
            )
            sources = next_sources
            position = self.block.stages.next(position)
        return position
