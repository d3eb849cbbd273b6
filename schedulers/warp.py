"""Warp-wide scans and reductions, and the loads that feed them."""

from collections.abc import Callable, Iterable
from typing import Any

from cutlass import Boolean, Int32, Int64, cute, select_
from cutlass._mlir.dialects import llvm

LANES = 32


def scan(value: Int32, combine: Callable[[Int32, Int32], Int32]) -> Int32:
    """Each lane's value combined with those of all lanes below it."""
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        below = cute.arch.shuffle_sync_up(value, distance)
        value = Int32(select_(lane >= distance, combine(value, below), value))
    return value


def over_lanes(value: Any, combine: Callable[[Any, Any], Any], distances: Iterable[int]) -> Any:
    """A butterfly: each lane's value combined with that of the lane `distance` away, for each in turn."""
    for distance in distances:
        value = combine(value, type(value)(cute.arch.shuffle_sync_bfly(value, distance)))
    return value


def from_lane_below(value: Int32, first: Int32) -> Int32:
    """The value of the lane below. Lane 0 gets `first`."""
    return Int32(select_(cute.arch.lane_idx() == 0, first, cute.arch.shuffle_sync_up(value, 1)))


def load_or(address: Int64, wanted: Boolean, otherwise: Int32 | Int64) -> Int32 | Int64:
    """The integer at `address` where wanted, of the type of `otherwise`.

    Predicated and not branched, so that several are in flight at once.
    """
    kind = type(otherwise)
    register = "l" if kind is Int64 else "r"
    loaded = llvm.inline_asm(
        kind.mlir_type,
        [address.ir_value(), Int32(wanted).ir_value(), otherwise.ir_value()],
        f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p ld.global.b{kind.width} $0, [$1]; }}",
        f"={register},l,r,0",
        has_side_effects=True,
    )
    return kind(loaded)


def prefetch(address: Int64, wanted: Boolean) -> None:
    llvm.inline_asm(
        None,
        [address.ir_value(), Int32(wanted).ir_value()],
        "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p prefetch.global.L1 [$0]; }",
        "l,r",
        has_side_effects=True,
    )
