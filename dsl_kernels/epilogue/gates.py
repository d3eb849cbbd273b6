"""Brings a gate's two sums for each result to the lane that has that result."""

from collections.abc import Sequence
from typing import Any

from cutlass import cute

from dsl_kernels import ptx
from dsl_kernels.spec import EpilogueSpec


def halves_of(spec: EpilogueSpec, accumulators: Any, i: int, j: int) -> Sequence[Sequence[Any]]:
    """For each half, the lane's four sums of the result's fragment (i, j).

    An interleaved gate's accumulators are those of the product without it, so two fragments make one.
    """
    if not spec.interleaved:
        return [half[i][j] for half in accumulators]
    (sums,) = accumulators
    if spec.transposed:  # A fragment's 16 rows make 8 of the result, in each of the lane's two columns.
        fours = sums[2 * i][j], sums[2 * i + 1][j]
        pairs = [_neighbours(four[dc], four[dc + 2], 8, 4) for four in fours for dc in (0, 1)]
        return list(zip(*pairs, strict=True))
    # A lane has whole pairs, but of result q in each of two fragments, where it needs 2q and 2q + 1.
    left, right = sums[i][2 * j : 2 * j + 2]
    return [[x for e in (half, half + 2) for x in _neighbours(left[e], right[e], 4, 1)] for half in (0, 1)]


def _neighbours(first: Any, second: Any, lanes: int, step: int) -> tuple[Any, Any]:
    """Of `lanes` lanes, `step` apart, number p has items p and p + lanes. It gets items 2p and 2p + 1."""
    lane, bits = cute.arch.lane_idx(), (lanes - 1) * step
    is_odd, is_late = (lane & step) != 0, (lane & (lanes // 2 * step)) != 0
    source = (lane & (31 - bits)) | ((lane & bits) * 2 & bits) | ptx.select(is_late, type(lane)(step), 0)
    kind = type(first)
    x = kind(cute.arch.shuffle_sync(ptx.select(is_odd, second, first), source))
    y = kind(cute.arch.shuffle_sync(ptx.select(is_odd, first, second), source ^ step))
    return ptx.select(is_late, y, x), ptx.select(is_late, x, y)
