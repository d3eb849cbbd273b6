"""Terms of the result's shape, such as c, brought to shared memory by TMA ahead of the epilogue."""

from typing import Any, Final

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

_LOADING_WARP: Final = 3  # The others store.


class StagedTerms:
    """One warpgroup's, for one tile. Its last warp loads them, box by box in the order of the store.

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
        self.rows = rows
        self.places = self.layout.columns // box.columns
        self.arrays = block.group(tile)
        self.views = {
            name: TmaView(block.spec, tensor_map, box.box, name, self.arrays)
            for name, tensor_map in zip(block.spec.lined_up, maps, strict=True)
        }

    def start(self) -> None:
        """Before the mainloop: fill the slots, and bring the other boxes as near as L2.

        An epilogue with further results is slow enough to load its boxes from memory as it goes.
        """
        slots, boxes = self.layout.term_slots, self.places * len(self.rows)
        for number in range(slots if self.block.spec.epilogue.written else boxes):
            self._request(*divmod(number, len(self.rows)), number < slots)

    def take(self, place: Any, row: int, laps: Int32, formula: Formula) -> tuple[dict[Any, Any], Int32]:
        """By term and half, the bits of the box at this place along the columns; and the next `laps`."""
        slot = self._slot(place, row)
        wait(self.block.term_full(self.group, slot), (laps >> slot) & 1)
        masks = {True: ptx.select(formula.reads_c, Int32(-1), 0), False: Int32(-1)}
        bits = {}
        for at, (name, half) in enumerate(self.layout.terms):
            if not formula.spec.is_in_pairs(name):
                bits[name, half] = self.box.read(self._buffer(slot, at), masks[ROW[name].takes_beta])
            elif not half:
                bits[name, 0], bits[name, 1] = self.box.read_pairs(self._buffer(slot, at))
        return bits, laps ^ (1 << slot)

    def refill(self, place: Any, row: int) -> None:
        """Once the whole warpgroup has read this box."""
        further, row = divmod(row + self.layout.term_slots, len(self.rows))
        if not isinstance(place, int) or place + further < self.places:
            self._request(place + further, row, True)

    @cute.jit
    def _request(self, place: Any, row: cutlass.Constexpr, to_shared: cutlass.Constexpr) -> None:
        if (self.box.warp == _LOADING_WARP) & (self.tile.col_end - self.tile.col > place * self.box.columns):
            self._load(place, row, to_shared)

    def _slot(self, place: Any, row: int) -> Any:
        number, slots = place * len(self.rows) + row, self.layout.term_slots
        return number % slots if isinstance(place, int) else ptx.compute("rem.u32", Int32, number, slots)

    def _load(self, place: Any, row: int, to_shared: bool) -> None:
        layout, transposed = self.layout, self.box.transposed
        slot, epilogue = self._slot(place, row), self.block.spec.epilogue
        barrier = self.block.term_full(self.group, slot)
        if to_shared:
            arrive_expecting(barrier, len(layout.terms) * self.box.box.bytes)
        for at, (name, half) in enumerate(layout.terms):
            position = {"m": self.rows[row], "n": self.tile.col + place * self.box.columns}
            axis = "m" if epilogue.transposed else "n"
            position[axis] = start_of_half(epilogue, name, half, position[axis], self.arrays.extent(axis))
            inner, outer = (position[axis] for axis in ("mn" if transposed else "nm"))
            if to_shared:
                self.views[name].load(self._buffer(slot, at), inner, outer, outer, barrier, None)
            else:
                self.views[name].prefetch(inner, outer)

    def _buffer(self, slot: Any, term: int) -> Int32:
        number = self.layout.buffers * len(self.layout.results) + slot * len(self.layout.terms) + term
        return self.block.buffers(self.group) + number * self.layout.buffer_bytes
