"""Rings of shared-memory slots guarded by mbarriers, and the queue of tiles that is one of them."""

from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from dsl_kernels import ptx
from schedulers.tile import Tile

_SLEEP_NS: Final = 1_000_000


class Position(NamedTuple):
    """A slot, and the parity of the lap around the ring."""

    slot: Int32
    lap: Int32


def first_position() -> Position:
    return Position(Int32(0), Int32(0))


class Ring:
    """Each slot has a `full` barrier for its writers to arrive on, and an `empty` one for its readers."""

    def __init__(self, address: Int32, room: int, writers: int, readers: int, slots: Any = None) -> None:
        """`slots`, known only at run time, may be fewer than there is `room` for."""
        self.address = address
        self.room = room
        self.slots = room if slots is None else slots
        self.writers = writers
        self.readers = readers
        self.end = address + 16 * room

    def initialise(self) -> None:
        """By one thread. Spread over lanes it is slower, as the hardware takes one barrier at a time."""
        for slot in range(self.room):
            initialise_barrier(self.full(slot), self.writers)
            initialise_barrier(self.empty(slot), self.readers)
        cute.arch.mbarrier_init_fence()

    def full(self, slot: Int32 | int) -> Int32:
        return self.address + slot * 8

    def empty(self, slot: Int32 | int) -> Int32:
        return self.address + 8 * self.room + slot * 8

    def wait_full(self, position: Position) -> None:
        wait(self.full(position.slot), position.lap)

    def wait_empty(self, position: Position, is_long: bool = False) -> None:
        """Returns at once during the first lap."""
        wait(self.empty(position.slot), position.lap ^ 1, is_long)

    def next(self, position: Position) -> Position:
        wraps = position.slot == self.slots - 1
        return Position(ptx.select(wraps, Int32(0), position.slot + 1), position.lap ^ Int32(wraps))

    def skip(self, position: Position, count: Int32) -> Position:
        laps = ptx.compute("div.u32", Int32, position.slot + count, self.slots)
        return Position(position.slot + count - laps * self.slots, position.lap ^ (laps & 1))

    @cute.jit
    def drain(self, position: Position) -> None:
        """Wait for the last readers. A block must not exit while another may still arrive on its barriers."""
        for _slot in cutlass.range(self.slots, unroll=1):
            self.wait_empty(position)
            position = self.next(position)


class TileQueue:
    """Carries tiles from the scheduler's warp to all others.

    If `blocks` exceeds 1, the cluster's first block schedules for all, and every reader reports to it.
    """

    _TILE_BYTES = 4 * len(Tile._fields)

    def __init__(self, address: Int32, slots: int, reader_warps: int, blocks: int) -> None:
        self.tiles = address
        self.ring = Ring(address + self._TILE_BYTES * slots, slots, 1, reader_warps * blocks)
        self.blocks = blocks

    def put(self, position: Position, tile: Tile) -> None:
        """After `ring.wait_empty`."""
        lane = cute.arch.lane_idx()
        slot, full = self.tiles + position.slot * self._TILE_BYTES, self.ring.full(position.slot)
        if self.blocks == 1:
            text = """@$2 st.shared.v4.b32 [$0], {$3, $4, $5, $6};
                @$2 st.shared.v4.b32 [$0+16], {$7, $8, $9, $10};
                @$2 mbarrier.arrive.shared::cta.b64 _, [$1];"""
        else:
            block = lane & (self.blocks - 1)
            slot, full = in_block(slot, block), in_block(full, block)
            send = "@$2 st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
            text = f"""@$2 mbarrier.arrive.expect_tx.shared::cluster.b64 _, [$1], {self._TILE_BYTES};
                {send} [$0], {{$3, $4, $5, $6}}, [$1];
                {send} [$0+16], {{$7, $8, $9, $10}}, [$1];"""
        ptx.asm(text, inputs=[slot, full, lane < self.blocks, *tile])

    def take(self, position: Position) -> tuple[Position, Tile]:
        self.ring.wait_full(position)
        slot = self.tiles + position.slot * self._TILE_BYTES
        text = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$8]; ld.shared.v4.b32 {$4, $5, $6, $7}, [$8+16];"
        # Known to be uniform, the fields can live in the uniform registers that TMA and wgmma read.
        tile = Tile(
            *(Int32(cute.arch.make_warp_uniform(field)) for field in ptx.asm(text, [Int32] * 8, [slot]))
        )
        empty = self.ring.empty(position.slot)
        arrive(empty if self.blocks == 1 else in_block(empty, 0), cute.arch.lane_idx() == 0, self.blocks > 1)
        return self.ring.next(position), tile


def in_block(address: Int32, rank: Any) -> Int32:
    """The same place in the shared memory of another block of the cluster."""
    return ptx.compute("mapa.shared::cluster.u32", Int32, address, rank)


def initialise_barrier(barrier: Int32, arrivals: Int32 | int) -> None:
    ptx.asm("mbarrier.init.shared::cta.b64 [$0], $1;", inputs=[barrier, arrivals])


def arrive(barrier: Int32, enabled: Boolean, in_cluster: bool) -> None:
    space = "cluster" if in_cluster else "cta"
    ptx.asm(f"@$1 mbarrier.arrive.shared::{space}.b64 _, [$0];", inputs=[barrier, enabled])


def arrive_expecting(barrier: Int32, byte_count: Int32 | int) -> None:
    """One arrival for the calling warp, after which the barrier also waits for these bytes from TMA."""
    text = """{ .reg .pred one; elect.sync _|one, -1;
        @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1; }"""
    ptx.asm(text, inputs=[barrier, byte_count])


def wait_for_all(barriers: list[tuple[Int32, Int32]], needless: Boolean) -> None:
    """`wait` for each barrier and parity. Where all have passed, that takes the time of one."""
    asks = [
        f"wait.parity.shared::cta.b64 passed, [${at}], ${at + 1};" for at in range(1, 2 * len(barriers), 2)
    ]
    tests = " ".join(f"mbarrier.test_{ask} and.pred all, all, passed;" for ask in asks)
    waits = " ".join(f"RETRY{n}: mbarrier.try_{ask} @!passed bra RETRY{n};" for n, ask in enumerate(asks))
    text = f"""{{ .reg .pred passed, all; mov.pred all, 1; {tests}
        or.pred all, all, $0; @all bra DONE; {waits} DONE: }}"""
    ptx.asm(text, inputs=[needless, *(each for pair in barriers for each in pair)])


def wait(barrier: Int32, parity: Int32, is_long: bool = False) -> None:
    """In a long wait the warp sleeps until the barrier wakes it, and takes no turns from the math warps."""
    text = f"""{{ .reg .pred passed;
        RETRY: mbarrier.try_wait.parity.shared::cta.b64 passed, [$0], $1{f", {_SLEEP_NS}" * is_long};
        @!passed bra RETRY; }}"""
    ptx.asm(text, inputs=[barrier, parity])
