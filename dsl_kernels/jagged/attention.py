"""What turns a tile of scores into the weights of the second product, forwards and backwards.

That product takes the weights in the operands' type. So in float16 they are first lifted to the top of its
range, and the sums are brought down at the end.
"""

import operator
from dataclasses import replace
from functools import reduce
from typing import Any

import cutlass
from cutlass import Float32, Int32

from dsl_kernels import ptx
from dsl_kernels.epilogue import numbers
from dsl_kernels.epilogue.arithmetic import fma
from dsl_kernels.jagged import fragments
from dsl_kernels.jagged.control import update_when
from dsl_kernels.jagged.fragments import Grid, column_offset, lane_position, mapped
from dsl_kernels.jagged.specs import SHORT_RANGE, Tiles
from dsl_kernels.jagged.work import (
    LOG2_E,
    Item,
    Matrix,
    exponential,
    larger,
    lowest,
    matrix_of,
    power_of_two,
    reciprocal,
)
from schedulers.warp import over_lanes

_ROW_LANES = (1, 2)  # the distances between the four lanes that share a row
_LIFT = 14  # doublings, which keep a weight of less than 2 inside float16
_LEAST_PEAK = 2.0**-100


class Attention:
    """One warp's rows, from `row` on, against `length` inner rows. Only group 0 has side effects."""

    def __init__(
        self, spec: Tiles, arguments: Any, item: Item, row: Int32, length: Int32, group: Int32
    ) -> None:
        self.spec, self.arguments, self.item = spec, arguments, item
        self.row, self.length, self.group = row, length, group
        self.dtype = spec.score_dtype
        self.kind = numbers.NUMBER[self.dtype]
        self.divisor = self.kind(arguments.divisor)
        self.scale = 1.0 / self.divisor
        self.statistics = matrix_of(arguments.statistics, self.dtype, item)
        self.lifts = spec.dtype == SHORT_RANGE

    def _corner(self, view: Any, first: Int32) -> Matrix:
        assert self.spec.bias
        return matrix_of(view, self.spec.bias, self.item).past(self.row, first)

    def _biased(self, first: Int32, scores: Grid) -> Grid:
        if not self.spec.bias:
            return scores
        return fragments.add_from(self.spec.bias, self._corner(self.arguments.square, first), scores)

    def _cut(self, first: Int32, grid: Grid, absent: float) -> Grid:
        """Replace what lies past the last inner row."""
        left = self.length - first - lane_position()[1]
        return update_when(
            self.length - first < self.spec.shape.inner,
            lambda grid: mapped(lambda r, c, v: ptx.select(left > column_offset(c), v, absent), grid),
            grid,
        )

    def _masked(self, first: Int32, grid: Grid) -> Grid:
        if not self.spec.masked:
            return grid
        row, column = lane_position()
        lead = (first - self.row) + (column - row)  # of the inner row over the outer
        keeps = operator.le if self.spec.transposed else operator.ge
        return mapped(lambda r, c, v: ptx.select(keeps(lead, 8 * r - column_offset(c)), v, 0.0), grid)


class Forward(Attention):
    """The softmax runs along: its state is each row's top score so far, and this lane's share of the sum."""

    def start(self) -> list[Any]:
        return [(lowest(self.kind), self.kind(0))] * (self.spec.shape.rows // 8)

    def weigh(
        self, first: Int32, products: list[Grid], sums: Grid, state: list[Any]
    ) -> tuple[Grid, Grid, Any]:
        scores = self._cut(first, self._biased(first, products[0]), float("-inf"))
        weights, decays, updated = [], [], []
        for row, (top, total) in zip(scores, state, strict=True):
            highest = reduce(larger, row) if self.lifts else reduce(larger, row, top)
            if self.lifts:  # Any top will do. Rounding up keeps the lift from growing beside huge scores.
                highest = larger(top, ptx.compute("sub.rp.f32", Float32, highest, Float32(_LIFT / LOG2_E)))
            higher = over_lanes(highest, larger, _ROW_LANES)
            decays.append(exponential(top - higher))
            weights.append([exponential(score - higher) for score in row])
            updated.append((higher, sum(weights[-1], total * decays[-1])))
        return self._masked(first, weights), mapped(lambda r, c, v: v * decays[r], sums), updated

    def finish(self, sums: Grid, state: list[Any]) -> Grid:
        row, column = lane_position()
        own, factors = self.statistics.past(self.row + row, 0), []
        for r, (top, total) in enumerate(state):
            total = over_lanes(total, operator.add, _ROW_LANES)
            inverse = ptx.select(total == 0, self.kind(0), reciprocal(total))  # no keys, or all at -inf
            wanted = (own.height > 8 * r) & (column == 0) & (self.group == 0)
            for place, value in enumerate((top, inverse)):
                numbers.store(self.dtype, own.at(8 * r, place), value, wanted)
            factors.append(inverse * self.scale)
        return mapped(lambda r, c, value: value * factors[r], sums)


class Backward(Attention):
    """The softmax is recomputed from its statistics. The state is those of the outer rows, and their peaks.

    Only the scores' gradient in float16 has peaks, as its size is not known in advance.
    """

    def start(self) -> tuple[list[Any], list[Any]]:
        rows = range(0, self.spec.shape.rows, 8)
        peaks = [Float32(_LEAST_PEAK) for _ in rows if self.lifts and self.spec.mode == "scores_grad"]
        return [] if self.spec.transposed else self._read_queries(self.row + lane_position()[0], rows), peaks

    def _read_queries(self, first: Int32, further: Any) -> list[Any]:
        """Each one's maximum, inverse sum and, where it is needed, delta."""
        statistics = self.statistics.past(first, 0)
        columns = [(statistics, 0), (statistics, 1)]
        if self.spec.mode == "scores_grad":
            columns.append((matrix_of(self.arguments.deltas, self.dtype, self.item).past(first, 0), 0))
        return [
            [
                numbers.load(self.dtype, m.at(row, place), self.kind, statistics.height > row)
                for m, place in columns
            ]
            for row in further
        ]

    def weigh(self, first: Int32, products: list[Grid], sums: Grid, state: Any) -> tuple[Grid, Grid, Any]:
        spec, (queries, peaks) = self.spec, state
        if spec.transposed:
            offsets = map(column_offset, range(spec.shape.inner // 4))
            queries = self._read_queries(first + lane_position()[1], offsets)

        def of_query(r: int, c: int, place: int) -> Any:
            return queries[c if spec.transposed else r][place]

        power = _lifted_exponential if self.lifts and spec.mode == "values_grad" else exponential
        weights = mapped(
            lambda r, c, score: power(score - of_query(r, c, 0)) * of_query(r, c, 1),
            self._biased(first, products[0]),
        )
        if spec.mode == "values_grad":
            return self._cut(first, self._masked(first, weights), 0.0), sums, state
        slopes = self._masked(first, products[1])
        weights = mapped(
            lambda r, c, share: share * (slopes[r][c] - of_query(r, c, 2) * self.divisor), weights
        )
        if spec.bias and spec.transposed:
            target = self._corner(self.arguments.square_grad, first)
            rows = cutlass.min(target.height, self.item.length - self.row)
            target = replace(target, height=ptx.select(self.group == 0, rows, 0))
            fragments.store_directly(spec.bias, target, mapped(lambda r, c, v: v * self.scale, weights))
        weights = self._cut(first, weights, 0.0)
        if peaks:
            weights, sums, peaks = _lifted_by_peaks(weights, sums, peaks)
        return weights, sums, (state[0], peaks)

    def finish(self, sums: Grid, state: Any) -> Grid:
        scale = self.scale * 2.0**-_LIFT if self.lifts else self.scale
        factors = [peak * scale for peak in state[1]] or [scale] * len(sums)
        return mapped(lambda r, c, value: value * factors[r], sums)


def _lifted_exponential(value: Float32) -> Float32:
    return power_of_two(fma(value, Float32(LOG2_E), Float32(_LIFT)))


def _lifted_by_peaks(weights: Grid, sums: Grid, peaks: list[Float32]) -> tuple[Grid, Grid, list[Float32]]:
    """A row's peak is its largest weight so far, rounded down to a power of two. The sums follow it."""
    factors, decays, updated = [], [], []
    for row, peak in zip(weights, peaks, strict=True):
        sizes = (ptx.compute("abs.f32", Float32, weight) for weight in row)
        exponent = over_lanes(reduce(larger, sizes, peak), larger, _ROW_LANES).bitcast(Int32) & 0x7F800000
        inverse = (Int32(0x7F000000) - exponent).bitcast(Float32)
        factors.append(inverse * 2.0**_LIFT)
        decays.append(inverse * peak)
        updated.append(exponent.bitcast(Float32))
    return (
        mapped(lambda r, c, v: v * factors[r], weights),
        mapped(lambda r, c, v: v * decays[r], sums),
        updated,
    )
