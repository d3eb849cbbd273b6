"""How the row kernels lay work over threads, and how threads combine values."""

import operator
from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, Uint64, cute

from dsl_kernels.ptx import select
from dsl_kernels.rows.memory import Value
from schedulers.warp import LANES, over_lanes, scan

THREADS = 256
_RESIDENT_BLOCKS = 3  # Left to itself the assembler saves registers by waiting for each load in turn.


def launch_threads(kernel: Any, threads: Value, stream: Any) -> None:
    """Launch at least this many threads, each of which finds its work by `thread_number`."""
    grid = (Int32((threads + THREADS - 1) // THREADS), 1, 1)
    kernel.launch(
        grid=grid,
        block=(THREADS, 1, 1),
        min_blocks_per_mp=_RESIDENT_BLOCKS,
        preferred_smem_carveout=0,
        stream=stream,
    )


def thread_number() -> Int64:
    return Int64(cute.arch.block_idx()[0]) * THREADS + Int64(cute.arch.thread_idx()[0])


def row_and_strip(strips: Value) -> tuple[Int64, Int64]:
    """This thread's place, when each takes one strip of a matrix."""
    number = thread_number()
    row = Int64(Uint64(number) // Uint64(strips))
    return row, number - row * strips


def warp_sum(value: Value) -> Value:
    return over_lanes(value, operator.add, (16, 8, 4, 2, 1))


def shared_integers(*shape: int) -> cute.Tensor:
    """An int32 array in shared memory whose first mode is contiguous."""
    layout = cute.make_layout(shape)
    return cute.make_tensor(cute.arch.alloc_smem(Int32, cute.cosize(layout)), layout)


@cute.jit
def block_scan(
    value: Int32, combine: Callable[[Int32, Int32], Int32], warp_totals: cute.Tensor
) -> tuple[Int32, Int32]:
    """A thread's value combined with those of the threads before it, and the whole block's total.

    0 must be neutral to `combine`. `warp_totals` is shared memory with one place for each warp.
    """
    warps = cute.size(warp_totals)
    lane, warp = cute.arch.lane_idx(), cute.arch.thread_idx()[0] // LANES
    value = scan(value, combine)
    if lane == LANES - 1:
        warp_totals[warp] = value
    cute.arch.sync_threads()
    totals = scan(select(lane < warps, warp_totals[lane % warps], 0), combine)
    cute.arch.sync_threads()
    before = select(warp > 0, cute.arch.shuffle_sync(totals, (warp + LANES - 1) % LANES), 0)
    return combine(before, value), cute.arch.shuffle_sync(totals, LANES - 1)
