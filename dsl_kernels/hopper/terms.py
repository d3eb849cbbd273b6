"""Terms of the result's shape, such as c, brought to shared memory by TMA ahead of the epilogue."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from dsl_kernels import ptx
from dsl_kernels.epilogue.terms import Formula
from dsl_kernels.hopper.block import ThreadBlock
from dsl_kernels.hopper.boxes import SharedBox, start_of_half
from dsl_kernels.hopper.pipeline import arrive_expecting, wait
from dsl_kernels.hopper.tma import TensorMap, TmaView
from dsl_kernels.operands import ROW
from schedulers.tile import Tile


class StagedTerms:
    """One warpgroup's, for one tile. Its first warp loads them, box by box in the order of the store.

    Box number i takes slot i mod the slots. The store's barrier shows that a slot has been read, so a slot
    needs only a full barrier. A bit of `laps` holds each one's parity from tile to tile.
    """

    def __init__(
        self,
        block: ThreadBlock,
        maps: tuple[TensorMap, ...],
        box: SharedBox,
        group: Int32,
        tile: Tile,
        rows: list[Int32],
    ) -> None:
        self.block, self.layout = block, block.layout
        self.box = box
        self.group = group
        self.tile = tile
        self.corners = [(row, col) for col in range(0, self.layout.columns, box.columns) for row in rows]
        self.arrays = block.group(tile)
        self.views = {
            name: TmaView(block.spec, tensor_map, box.box, name, self.arrays)
            for name, tensor_map in zip(block.spec.lined_up, maps, strict=True)
        }

    def start(self) -> None:
        """Before the mainloop: fill the slots, and bring the other boxes as near as L2."""
        for number in range(len(self.corners)):
            self._request(number, number < self.layout.term_slots)

    def take(self, number: int, laps: Int32, formula: Formula) -> tuple[dict[Any, Any], Int32]:
        """A box's bits by term and half, and the next `laps`."""
        slot = number % self.layout.term_slots
        wait(self.block.term_full(self.group, slot), (laps >> slot) & 1)
        masks = {True: ptx.select(formula.reads_c, Int32(-1), 0), False: Int32(-1)}
        bits = {}
        for place, (name, half) in enumerate(self.layout.terms):
            if not formula.spec.is_in_pairs(name):
                bits[name, half] = self.box.read(self._buffer(slot, place), masks[ROW[name].takes_beta])
            elif not half:
                bits[name, 0], bits[name, 1] = self.box.read_pairs(self._buffer(slot, place))
        return bits, laps ^ (1 << slot)

    def refill(self, number: int) -> None:
        """Once the whole warpgroup has read this box."""
        if number + self.layout.term_slots < len(self.corners):
            self._request(number + self.layout.term_slots, True)

    @cute.jit
    def _request(self, number: cutlass.Constexpr, to_shared: cutlass.Constexpr) -> None:
        if (self.box.warp == 0) & (self.tile.col_end - self.tile.col > self.corners[number][1]):
            self._load(number, to_shared)

    def _load(self, number: int, to_shared: bool) -> None:
        layout, transposed, (row, col) = self.layout, self.box.transposed, self.corners[number]
        slot, epilogue = number % layout.term_slots, self.block.spec.epilogue
        barrier = self.block.term_full(self.group, slot)
        if to_shared:
            arrive_expecting(barrier, len(layout.terms) * self.box.box.bytes)
        for place, (name, half) in enumerate(layout.terms):
            position = {"m": row, "n": self.tile.col + col}
            axis = "m" if epilogue.transposed else "n"
            position[axis] = start_of_half(epilogue, name, half, position[axis], self.arrays.extent(axis))
            inner, outer = (position[axis] for axis in ("mn" if transposed else "nm"))
            if to_shared:
                self.views[name].load(self._buffer(slot, place), inner, outer, outer, barrier, None)
            else:
                self.views[name].prefetch(inner, outer)

    def _buffer(self, slot: int, place: int) -> Int32:
        number = self.layout.buffers * len(self.layout.results) + slot * len(self.layout.terms) + place
        return self.block.buffers(self.group) + number * self.layout.buffer_bytes
