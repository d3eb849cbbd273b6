"""What a thread block's warps share: shared memory, its barriers, and the block's place in the cluster.

Who arrives on each barrier:

    stage full    the loading warp, expecting TMA's bytes; and every lane of the gathering warps
    stage empty   each math warp that read the stage, in every block that this block loads for
    scales full   every lane of the warps that load them, which are the gathering warps of other kernels
    scales empty  each of this block's math warps that read them
    tile full     the scheduling warp
    tile empty    every other warp at work; of the whole cluster, where one block schedules for all
    turn          (ping-pong) both math warpgroups: the one that has issued its MMAs and the one that waits
    term full     the last warp of the math warpgroup, expecting TMA's bytes
    room          (k split in a cluster) every math warp on the tile, in every block that has a part of it
    parts landed  each of this block's math warps on the tile, expecting the bytes that are sent to it
"""

from itertools import product
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Arguments, Group
from dsl_kernels.hopper.config import MATH_GROUPS, MMA_ROWS, SharedLayout, Side, config_of, has_unowned_tiles
from dsl_kernels.hopper.operands import GATHER_WARPS
from dsl_kernels.hopper.pipeline import Position, Ring, TileQueue, arrive, in_block, initialise_barrier
from dsl_kernels.hopper.scaling import BATCHES
from dsl_kernels.spec import GemmSpec
from schedulers.tile import Tile, count_blocks

MATH_WARPS: Final = 4 * MATH_GROUPS
_TURN_BARRIERS: Final = 1  # Named barrier 0 is the whole block's.
_STORE_BARRIERS: Final = _TURN_BARRIERS + MATH_GROUPS
_BOTH_BARRIER: Final = _STORE_BARRIERS + MATH_GROUPS


class Share(NamedTuple):
    """Where a math warpgroup's part of a tile starts within it."""

    row: Int32
    column: Int32


class ThreadBlock:
    def __init__(self, spec: GemmSpec, arguments: Arguments) -> None:
        self.spec = spec
        self.arguments = arguments
        self.config = config = config_of(spec)
        self.layout = layout = SharedLayout(spec)
        # Through a shuffle, or ptxas derives the address from a special register again in every loop.
        start = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())
        self.shared = Int32(cute.arch.make_warp_uniform(start))

        # With k split in a cluster, it has a team of `config.cluster` blocks for each part.
        fit, place = arguments.geometry.fit, Int32(cute.arch.block_idx_in_cluster())
        self.teams = Int32(fit.cluster_k) if spec.fitted else Int32(1)
        self.rank = place & (config.cluster - 1)
        self.team_start = place - self.rank if spec.fitted else Int32(0)
        self.stage_bytes = Int32(fit.stage_bytes) if spec.fitted else Int32(layout.stage_bytes)
        self.rank_m, self.rank_n = (
            self.rank & (config.cluster_m - 1),
            self.rank >> (config.cluster_m.bit_length() - 1),
        )
        self.same_rows = (
            Int32(sum(1 << (config.cluster_m * rank) for rank in range(config.cluster_n))) << self.rank_m
        )
        self.same_columns = Int32((1 << config.cluster_m) - 1) << (self.rank - self.rank_m)

        gather_warps = GATHER_WARPS if spec.gather else 0
        self.tile_warps = 4 if config.pingpong else MATH_WARPS
        readers = self.tile_warps * (config.cluster_m + config.cluster_n - 1)
        # Tiles drawn early are tiles that an idle cluster cannot take, so a dynamic queue is short.
        slots = (2 if config.pingpong else 1) if config.dynamic else 8
        served = config.cluster if config.dynamic else 1
        helpers = GATHER_WARPS if spec.gather or layout.scales else 0
        self.tiles = TileQueue(self.shared + layout.control_start, slots, MATH_WARPS + 1 + helpers, served)
        self.scales = Ring(self.shared + layout.scales_start, BATCHES, 32 * GATHER_WARPS, self.tile_warps)
        room, stages = layout.stages, None
        if spec.fitted:
            room, stages = layout.fitted_stages(config.narrowing)[1], Int32(fit.stages)
        self.stages = Ring(self.tiles.ring.end, room, 1 + 32 * gather_warps, readers, stages)
        self.room, self.parts_landed = self.stages.end, self.stages.end + 8

    def term_full(self, group: Int32 | int, slot: int) -> Int32:
        return self.parts_landed + 8 * (1 + group * self.layout.term_slots + slot)

    def buffers(self, group: Int32) -> Int32:
        """The address of a math warpgroup's."""
        return self.shared + self.layout.buffers_start + group * self.layout.group_bytes

    @cute.jit
    def initialise(self, warp: Int32) -> None:
        if warp == 0:
            with cute.arch.elect_one():
                self._initialise_epilogue()
                self.tiles.ring.initialise()
        elif warp == 1:
            with cute.arch.elect_one():
                self.stages.initialise()
        if cutlass.const_expr(bool(self.layout.scales)):
            if warp == 2:
                with cute.arch.elect_one():
                    self.scales.initialise()
        if self.teams * self.config.cluster > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

    def _initialise_epilogue(self) -> None:
        for group, slot in product(range(MATH_GROUPS), range(self.layout.term_slots)):
            initialise_barrier(self.term_full(group, slot), 1)
        if self.spec.fitted:
            initialise_barrier(self.room, self.teams * self.tile_warps)
            initialise_barrier(self.parts_landed, self.tile_warps)

    def group(self, tile: Tile) -> Group:
        split = 0 if self.spec.fitted else tile.split
        return Group(self.arguments, tile.group, listed=self.spec.form == "list", split=split)

    def take_tile(self, position: Position) -> tuple[Position, Tile]:
        """This block's part of the cluster's next tile. Even an empty part loads for its peers."""
        position, tile = self.tiles.take(position)
        config, layout = self.config, self.layout
        if config.cluster_m > 1:
            row, row_end = _part(tile.row, tile.row_end, self.rank_m, layout.rows)
            tile = tile._replace(row=row, row_end=row_end)
        if config.cluster_n > 1:
            width = layout.columns
            if config.narrowing:  # Peers move in step, so they share the columns evenly.
                width = (
                    count_blocks(tile.col_end - tile.col, config.cluster_n * config.narrowing)
                    * config.narrowing
                )
            col, col_end = _part(tile.col, tile.col_end, self.rank_n, width)
            tile = tile._replace(col=col, col_end=col_end)
        return position, tile

    def fold(self, tile: Tile, group: Int32) -> tuple[Tile, Share]:
        """The tile with only this math warpgroup's columns. See `folds`."""
        is_short, step = tile.row_end - tile.row <= MMA_ROWS, self.config.narrowing
        half = count_blocks(tile.col_end - tile.col, MATH_GROUPS * step) * step
        width, place = ptx.select(is_short, half, self.layout.columns), ptx.select(is_short, group, 0)
        col, col_end = _part(tile.col, tile.col_end, place, width)
        return tile._replace(col=col, col_end=col_end), Share((group - place) * MMA_ROWS, place * width)

    def count_stages(self, tile: Tile) -> Int32:
        """An empty sum takes one stage, which TMA fills with zeros. A tile that no group owns takes none."""
        stages = cutlass.max(count_blocks(tile.k_end - tile.k, self.layout.a.depth), 1)
        # Only where it can happen: a path around the mainloop can make ptxas serialise the wgmmas.
        return (
            ptx.select(tile.group >= 0, Int32(stages), 0) if has_unowned_tiles(self.spec) else Int32(stages)
        )

    def stage(self, slot: Int32, side: Side) -> Int32:
        """The address of an operand's part of a stage."""
        return self.shared + slot * self.stage_bytes + (0 if side.axis == "m" else self.layout.b_start)

    @property
    def panel_bytes(self) -> Int32:
        """The distance between b's."""
        return (self.stage_bytes - self.layout.b_start) >> (self.layout.b.panels.bit_length() - 1)

    def wait_for_stage(self, position: Position) -> None:
        self.stages.wait_full(position)
        if self.spec.gather:
            publish_to_async_proxy()

    def release_stage(self, slot: Int32, enabled: Any) -> None:
        """By each math warp. Lane r tells block r, if that block writes to this one's stages."""
        lane, empty = cute.arch.lane_idx(), self.stages.empty(slot)
        tells = Boolean(enabled) & ((((self.same_rows | self.same_columns) >> lane) & 1) != 0)
        in_cluster = self.config.cluster > 1
        peer = self.team_start + (lane & (self.config.cluster - 1))
        arrive(in_block(empty, peer) if in_cluster else empty, tells, in_cluster)

    def wait_for_turn(self, group: Int32) -> None:
        """Without turns, a warpgroup could take a stage's barrier from an earlier lap for its own."""
        if self.config.pingpong:
            ptx.asm("bar.sync $0, 256;", inputs=[_TURN_BARRIERS + group])

    def pass_turn(self, group: Int32) -> None:
        if self.config.pingpong:
            ptx.asm("bar.arrive $0, 256;", inputs=[_TURN_BARRIERS + (group ^ 1)])

    def sync_group(self, group: Int32) -> None:
        ptx.asm("bar.sync $0, 128;", inputs=[_STORE_BARRIERS + group])

    def sync_both_groups(self) -> None:
        ptx.asm(f"bar.sync {_BOTH_BARRIER}, 256;")


def publish_to_async_proxy() -> None:
    """TMA and wgmma need not see ordinary writes to shared memory without this."""
    ptx.asm("fence.proxy.async.shared::cta;")


def _part(first: Int32, end: Int32, rank: Int32, size: Any) -> tuple[Int32, Int32]:
    start = first + rank * size
    return start, start + cutlass.max(cutlass.min(end - start, size), 0)
