"""The measured constants of the `cutlass` and `cublas` routes. tools/fit.py writes them to constants.json.

A name starts with the work that it prices, as the formula that reads it counts that work. It ends in its
unit: `us`, `ns`, or `factor` for a multiple of the time at the device's peak rate. A `sharpness` is that of
`cost.overlapped`. A `line` is 128 bytes, an epilogue's `ns` are for a thousand elements, and `sustained_*` is
the further loss under a load that lasts. Each class explains what its names leave unsaid.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Final


class Constants:
    def __init__(self, values: Iterable[tuple[str, float]]) -> None:
        for name, value in values:
            setattr(self, name, value)

    if TYPE_CHECKING:  # At run time this method would slow every attribute down.

        def __getattr__(self, name: str) -> float: ...


class HopperConstants(Constants):
    """cold_*: a load from memory, beyond one from L2. code: fetching the epilogue's instructions.
    ramp: filling and draining the memory's queues. idle_ramp: more, as fewer SMs take part.
    counter, draw: clearing a dynamic schedule's counter, and drawing a tile. list: sending a list's table.
    boundaries, search, group: finding the first tile's group, a later one's, and scanning past a group.
    fp8_mma: the promotion to float32. fp8_alone, lone_epilogue: more, with no second warpgroup.
    gather_stall: arithmetic beside warps that gather. addend: a bias or a scale.
    slope, gathered_terms: fused training. The sweep has none; they are from six layers' steps.
    staged, late, c: a term of the result's shape by TMA, more if it waits for a slot, or by threads.
    handover: between ping-pong warpgroups. hidden_share: what shows of an epilogue beside the other's stages.
    uneven_static, uneven_dynamic, drawn_ahead, longest_tile: the tiles that the slowest block falls behind.
    reread: what L2 does not keep from wave to wave. drift, unshared: nor for blocks that are out of step.
    parting: more, for ping-pong tiles with a very long K.
    static_write: more, as SMs far from memory fall behind. uneven_write: more again, with unequal tiles.
    power_*: time lost to the power limit. power_pingpong scales the arithmetic's part of it."""


class FittedConstants(Constants):
    """asked_line: any that is asked of L2. band_line, swept_line: more for one that no other SM of the group
    asks for, of the operand that a whole wave reads and of the other. band_multicast: more again.
    element, activation, addend, staged, late, loaded: the epilogue, and its terms by the way that they come.
    exchange, team, huge, sent: adding parts in a cluster. stream, part, streamed: through scratch.
    crowded: starting only once the kernel before has left. The others are as in `HopperConstants`."""


class PortableConstants(Constants):
    """stage_us, unaligned_stage, tile and *_latency are what a block waits for; the other costs of a stage or
    an element keep its SM busy. unaligned_row: however short it is. skipped: results outside the array."""


class TinyConstants(Constants):
    """instruction, line: a warp's instruction, and each line that it touches in L1. wait: for memory."""


class PassConstants(Constants):
    """Copies before a product and sums after it. pack_cached: for as much as fits in L2."""


class CublasConstants(Constants):
    """straddling: lines that are not whole. ramp: idle SMs in the first and last waves, for the root of the
    arithmetic's microseconds. epilogue: of the result's write, as the tensor cores wait for it. reread: what
    L2 does not keep. stage: for each line of an unsplit K. split_root: for their number's root, if split.
    error: the median error of a predicted gain over this family. It is measured after the fit."""


class CublasPassConstants(Constants):
    """Our passes before and after cuBLAS."""


PATH: Final = Path(__file__).with_suffix(".json")
_STORED: Final = json.loads(PATH.read_text())
HOPPER: Final = HopperConstants(_STORED["hopper"].items())
FITTED: Final = FittedConstants(_STORED["fitted"].items())
PORTABLE: Final = PortableConstants(_STORED["portable"].items())
TINY: Final = TinyConstants(_STORED["tiny"].items())
PASSES: Final = PassConstants(_STORED["passes"].items())
CUBLAS_PASSES: Final = CublasPassConstants(_STORED["cublas passes"].items())
# By cuBLAS's family of kernels. "pairs" and "singles" load 16-bit elements so, for want of alignment.
CUBLAS: Final = {
    family: CublasConstants(zip(_STORED["cublas columns"], row, strict=True))
    for family, row in _STORED["cublas"].items()
}
