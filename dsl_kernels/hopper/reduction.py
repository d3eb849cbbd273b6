"""Adds the parts of a split sum inside the kernel, in a fixed order: across a cluster, or through scratch.

A split tile is the last that its blocks get, so its parts can land where the stages were. The blocks hold
its sums in the same places, so each warp deals only with its counterparts. Sums travel by fragments, and only
those inside the tile's width.
"""

from itertools import product
from typing import Any, Final

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.hopper.block import ThreadBlock
from dsl_kernels.hopper.config import FLAG_BYTES, MMA_ROWS, part_bytes
from dsl_kernels.hopper.pipeline import arrive, arrive_expecting, in_block, wait
from schedulers.tile import WHOLE, Tile, count_blocks, divide

_FRAGMENT_BYTES: Final = 512
_RUN: Final = 4  # Fragments between two tests of the tile's width.
# A flag is set when it holds this, mixed with its address, and its reader clears it. So scratch needs no
# zeroing, which would cost a launch.
_READY: Final = 0x7FF6_B1D9_4C35_A7E3


class Reduction:
    """One math warp's view of one tile. `own` is what is left for this block's epilogue, perhaps nothing."""

    def __init__(self, block: ThreadBlock, tile: Tile) -> None:
        self.block = block
        self.split, self.splits = tile.split, Int32(block.arguments.geometry.splits)
        self.in_cluster = block.teams > 1
        self.lane = cute.arch.lane_idx()
        self.warp = Int32(cute.arch.make_warp_uniform(cute.arch.warp_idx())) & (block.tile_warps - 1)
        self.row_blocks, self.most = block.config.group_rows // MMA_ROWS, block.config.n // 8
        self.pitch = _FRAGMENT_BYTES * self.row_blocks  # The bytes of a warp's eight columns.

        # In a cluster, each block finishes a share of the columns. Otherwise the last part finishes all.
        self.columns = count_blocks(tile.col_end - tile.col, 8)  # In eights, as is the share.
        self.share = count_blocks(self.columns, block.teams)
        first = ptx.select(self.in_cluster, self.split * self.share, 0)
        self.finishes = self.in_cluster | (self.split == WHOLE) | (self.split == self.splits - 1)
        width = cutlass.max(cutlass.min(tile.col_end - tile.col - 8 * first, 8 * self.share), 0)
        col = tile.col + 8 * first
        self.own = tile._replace(col=col, col_end=col + ptx.select(self.finishes, width, 0))

    @cute.jit
    def add_parts(self, sums: list[Any]) -> list[Any]:
        """The sums of `own`, from those of this block's part."""
        if (self.split != WHOLE) & self.finishes:
            self._wait_for_room()
        if self.in_cluster:
            self._scatter(sums)
            sums = self._cleared(sums)
        if ~self.finishes:
            self._leave(sums)
        earlier = ptx.select(self.finishes, self.split, 0)  # WHOLE is negative.
        landed, plus = self._landed, self._plus  # The DSL would carry `self` through a loop that calls it.
        for split in cutlass.range(ptx.select(self.in_cluster, self.splits, earlier), unroll=1):
            sums = plus(sums, landed(split))
        return sums

    def _wait_for_room(self) -> None:
        """Until no warp that may be sent to still multiplies a stage."""
        tells = self.lane < self.block.teams
        peer = self._block_of(ptx.select(tells, Int32(self.lane), 0))
        arrive(in_block(self.block.room, peer), tells, True)
        wait(self.block.room, Int32(0))

    @cute.jit
    def _scatter(self, sums: list[Any]) -> None:
        """To the block that owns each column."""
        landing = count_blocks(self.own.col_end - self.own.col, 8) * (self.splits - 1)
        arrive_expecting(self.block.parts_landed, landing * self.pitch)
        inbox = self._inbox(self.split) + 16 * self.lane
        for start in cutlass.range_constexpr(0, self.most, _RUN):
            if self.columns > start:
                self._send(sums, start, inbox)
        wait(self.block.parts_landed, Int32(0))

    def _send(self, sums: list[Any], start: int, inbox: Int32) -> None:
        text = """@$3 st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$1], {$5,$6,$7,$8}, [$2];
            @$4 st.shared.v4.f32 [$0], {$5, $6, $7, $8};"""
        owner, place = divide(Int32(start), self.share)
        for j in range(start, min(start + _RUN, self.most)):
            exists, mine = self.columns > j, owner == self.split
            local, peer = inbox + place * self.pitch, self._block_of(cutlass.min(owner, self.splits - 1))
            remote, landed = in_block(local, peer), in_block(self.block.parts_landed, peer)
            for i in range(self.row_blocks):
                addresses = [local + i * _FRAGMENT_BYTES, remote + i * _FRAGMENT_BYTES, landed]
                ptx.asm(text, inputs=[*addresses, exists & ~mine, exists & mine, *self._four(sums, i, j)])
            wraps = place == self.share - 1
            owner, place = owner + Int32(wraps), ptx.select(wraps, Int32(0), place + 1)

    def _cleared(self, sums: list[Any]) -> list[Any]:
        """Those that a share can reach. In place, as a choice between two lists needs registers for both."""
        return [
            ptx.asm("mov.f32 $0, 0f00000000;", tied=[value])[0]
            if at // 4 % self.most * 2 < self.most
            else value
            for at, value in enumerate(sums)
        ]

    @cute.jit
    def _leave(self, sums: list[Any]) -> None:
        flag, first = self._scratch_of(self.split)
        for start in cutlass.range_constexpr(0, self.most, _RUN):
            if self.columns > start:
                self._write(sums, start, first + Int64(16 * self.lane))
        cute.arch.sync_warp()
        ptx.asm("@$2 st.release.gpu.global.b64 [$0], $1;", inputs=[flag, flag ^ _READY, self.lane == 0])

    def _write(self, sums: list[Any], start: int, first: Int64) -> None:
        for j, i in product(range(start, min(start + _RUN, self.most)), range(self.row_blocks)):
            inputs = [first + self._offset(i, j), self.columns > j, *self._four(sums, i, j)]
            ptx.asm("@$1 st.global.v4.f32 [$0], {$2, $3, $4, $5};", inputs=inputs)

    @cute.jit
    def _landed(self, split: Int32) -> Int32:
        """Where a part lies in shared memory, once it does."""
        if ~self.in_cluster:
            self._fetch(split)
        return self._inbox(ptx.select(self.in_cluster, Int32(split), 0))

    def _fetch(self, split: Int32) -> None:
        """It waits only for a block before this one, which has started whatever else holds the GPU."""
        (flag, first), barrier = self._scratch_of(split), self.block.parts_landed
        text = """{ .reg .b64 seen; .reg .pred ready;
            RETRY: ld.acquire.gpu.global.b64 seen, [$0];
            setp.eq.b64 ready, seen, $1;
            @!ready bra RETRY; }"""
        ptx.asm(text, inputs=[flag, flag ^ _READY])
        ptx.asm("fence.proxy.async.global;")
        cute.arch.sync_warp()
        size = self.columns * self.pitch
        arrive_expecting(barrier, size)
        text = "@$4 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
        ptx.asm(text, inputs=[self._inbox(Int32(0)), first, size, barrier, (self.lane == 0) & (size > 0)])
        ptx.store_bits(8, flag, Int64(0), self.lane == 0)
        wait(barrier, split & 1)

    def _plus(self, sums: list[Any], inbox: Int32) -> list[Any]:
        """The branches keep ptxas from starting more loads than there are registers for."""
        sums, count = list(sums), count_blocks(self.own.col_end - self.own.col, 8)
        run = max(_RUN // self.row_blocks, 1)
        for start in range(0, self.most, run):
            places = list(product(range(start, min(start + run, self.most)), range(self.row_blocks)))
            own = [4 * (i * self.most + j) + e for j, i in places for e in range(4)]
            lines = [f"{{ .reg .f32 x<{len(own)}>; @!${len(own) + 1} bra.uni SKIP;"]
            for at, (j, i) in enumerate(places):  # Some may lie past the part, but not past the buffers.
                four = ", ".join(f"x{4 * at + e}" for e in range(4))
                lines += [f"ld.shared.v4.f32 {{{four}}}, [${len(own)}+{self._offset(i, j)}];"]
            lines += [f"add.f32 ${at}, ${at}, x{at};" for at in range(len(own))]
            inputs, tied = [inbox + 16 * self.lane, count > start], [sums[at] for at in own]
            added = ptx.asm("\n".join([*lines, "SKIP: }"]), inputs=inputs, tied=tied)
            for at, value in zip(own, added, strict=True):
                sums[at] = value
        return sums

    def _inbox(self, slot: Int32) -> Int32:
        """This warp's place for one part."""
        return self.block.shared + (slot * self.block.tile_warps + self.warp) * self.share * self.pitch

    def _four(self, sums: list[Any], i: int, j: int) -> list[Float32]:
        return sums[4 * (i * self.most + j) :][:4]

    def _offset(self, i: int, j: int) -> int:
        return j * self.pitch + i * _FRAGMENT_BYTES

    def _block_of(self, team: Int32) -> Int32:
        """The place in the cluster of this block's counterpart."""
        return team * self.block.config.cluster + self.block.rank

    def _scratch_of(self, split: Int32) -> tuple[Int64, Int64]:
        """The addresses of this warp's flag and sums, in the room of the block that has this part."""
        config = self.block.config
        index = cute.arch.block_idx()[0] + (split - self.split) * config.cluster
        start = self.block.arguments.scratch + Int64(index) * part_bytes(config)
        return start + Int64(32 * self.warp), start + Int64(FLAG_BYTES + self.warp * self.most * self.pitch)
