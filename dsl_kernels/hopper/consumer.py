"""A math warpgroup: takes tiles, multiplies, applies the epilogue and stores."""

import cutlass
from cutlass import Boolean, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Matrix
from dsl_kernels.epilogue.fragments import FragmentEpilogue, zero_tile
from dsl_kernels.hopper.block import MATH_WARPS, ThreadBlock
from dsl_kernels.hopper.boxes import SharedBox
from dsl_kernels.hopper.config import folds, has_unowned_tiles
from dsl_kernels.hopper.further import FurtherResults
from dsl_kernels.hopper.mainloop import Mainloop, Place, first_place
from dsl_kernels.hopper.pipeline import first_position
from dsl_kernels.hopper.quantising import QuantisingStore, zero_scales
from dsl_kernels.hopper.reduction import Reduction
from dsl_kernels.hopper.store import StagedStore, Turns, finish_stores
from dsl_kernels.hopper.terms import StagedTerms
from dsl_kernels.hopper.tma import Maps, TmaView
from schedulers.tile import DONE, UNOWNED, Tile


class MathGroup:
    def __init__(self, block: ThreadBlock, maps: Maps, group: Int32, warp: Int32) -> None:
        self.block = block
        self.maps = maps
        self.group = group
        self.warp = warp
        self.mainloop = Mainloop(block, group)

    @cute.jit
    def run(self) -> None:
        position, turns = first_place(), Turns(Int32(0), Int32(0))
        mine = Boolean(True)
        if cutlass.const_expr(self.block.config.pingpong):
            mine = self.group == 0
            if not mine:
                self.block.pass_turn(self.group)
        in_queue, tile = self.block.take_tile(first_position())
        ptx.wait_for_earlier_kernels()
        while tile.group != DONE:
            if mine:
                if has_unowned_tiles(self.block.spec) and tile.group == UNOWNED:
                    self._zero(tile)
                else:
                    turns = self._compute(tile, position, turns)
            if cutlass.const_expr(self.block.config.pingpong):
                mine = not mine
            position = self.mainloop.skip(position, tile)
            in_queue, tile = self.block.take_tile(in_queue)
        finish_stores()

    def _compute(self, tile: Tile, position: Place, turns: Turns) -> Turns:
        block, mainloop, arrays, spec = self.block, self.mainloop, self.block.group(tile), self.block.spec
        layout = block.layout
        if folds(spec):
            tile, share = block.fold(tile, self.group)
            mainloop = Mainloop(block, self.group, share)
        reduction = Reduction(block, tile) if spec.fitted else None
        own = reduction.own if reduction else tile
        box = SharedBox(layout, self.warp) if layout.out_box else None
        first_row, offsets, terms = own.row + mainloop.first_row, mainloop.row_offsets, None
        if box and spec.lined_up:
            terms = StagedTerms(
                block, self.maps.terms, box, self.group, own, [first_row + at for at in offsets]
            )
            terms.start()
        further, loaded = None, spec.lined_up
        if box and self.maps.wide_out:
            further = FurtherResults(block, self.maps.wide_out, box, self.group, tile)
            loaded += further.loaded
        row, columns = first_row + self.warp * layout.warp_rows, layout.columns
        epilogue = FragmentEpilogue(
            spec.epilogue, arrays, own, row, offsets, own.col, columns, loaded, layout.lower
        )

        sums = mainloop.run(position, tile)
        fragments = mainloop.fragments(reduction.add_parts(sums) if reduction else sums)
        if spec.epilogue.quantises:
            QuantisingStore(block, self.group, self.warp, own, mainloop.first_row).store(epilogue, fragments)
            return turns
        if box is None:
            epilogue.store_directly(fragments)
            return turns
        target: TmaView | Matrix
        if self.maps.out is None:
            target = arrays.matrix("out", spec.out.dtype)
        else:
            target = TmaView(spec, self.maps.out, box.box, "out", arrays)
        store = StagedStore(block, box, target, self.group, terms, further)
        return store.store(epilogue, fragments, own, mainloop.first_row, turns)

    def _zero(self, tile: Tile) -> None:
        block, out = self.block, self.block.spec.out
        if not has_unowned_tiles(block.spec):  # The DSL traces even a branch that is never taken.
            return
        block.wait_for_turn(self.group)
        block.pass_turn(self.group)
        threads = 128 if block.config.pingpong else 32 * MATH_WARPS
        thread = cute.arch.thread_idx()[0] & (threads - 1)
        zero_tile(block.group(tile).matrix("out", out.dtype), tile, out.contiguous, thread, threads)
        if block.spec.epilogue.quantises:
            zero_scales(block, tile, thread, threads)
        if halves := len(block.layout.results) - 1:  # In either layout, the tiles together cover every row.
            wide = tile._replace(row=tile.row * halves, row_end=tile.row_end * halves)
            zero_tile(block.group(tile).matrix("wide_out", out.dtype), wide, out.contiguous, thread, threads)
