"""The jagged primitives in NumPy, a sequence at a time. Empty ones take no step."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.jagged.specs import OWN, Reduction, arithmetic_type, score_type
from planner.backends.host import convert
from planner.model.layouts import Layout
from planner.model.pieces import PIECE, runs
from planner.ops.jagged.sequences import Attention, Extent, Gradients, Operation, Part, Sequences
from planner.ops.rows import Array, Rows

_OPERATORS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def _fitted(matrix: np.ndarray, shape: tuple[int, ...], fill: Any = 0) -> np.ndarray:
    """Cut or padded to a shape."""
    corner = matrix[: shape[0], : shape[1]]
    if corner.shape == shape:
        return corner
    padded = np.full(shape, fill, matrix.dtype)
    padded[: corner.shape[0], : corner.shape[1]] = corner
    return padded


def _store(target: np.ndarray, values: np.ndarray) -> None:
    target[...] = convert(values, target.dtype.name)


def _exponentials(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Less each row's maximum; then those maxima, and the rows' sums."""
    tops = scores.max(axis=1, keepdims=True, initial=np.finfo(scores.dtype).min)
    weights = np.exp(scores - tops)
    return weights, tops, weights.sum(axis=1, keepdims=True)


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights, _, totals = _exponentials(scores)
    return weights / totals


def _rows_against(count: int, other: np.ndarray) -> Iterator[slice]:
    """Runs of rows that each meet every row of `other`. BLAS is slow on runs much smaller than that."""
    return runs(count, len(other), max(PIECE, other.size))


class HostSequences(Sequences):
    def __init__(self, rows: Rows, extent: Extent, boundaries: np.ndarray, inner: np.ndarray) -> None:
        super().__init__(rows, len(boundaries) - 1, extent)
        self._boundaries, self._inner = boundaries, inner
        self._sides = (np.diff(boundaries).astype(np.int64) - extent.trim).clip(min=0)

    def _matrices(self, out: Part, *others: Part) -> Iterator[list[np.ndarray]]:
        """For each head of each sequence that is not empty, a view of each part."""
        if out.size:
            self.zeroed(out.array)
        start, heads = 0, [[part.of_head(head) for part in (out, *others)] for head in range(out.heads)]
        for sequence in map(int, np.flatnonzero(self._sides)):
            begin, side = int(self._boundaries[sequence]), int(self._sides[sequence])
            for parts in heads:
                yield [self._matrix(part, sequence, begin, start, side, side) for part in parts]
            start += side * side

    def _matrix(
        self, part: Part, sequence: int, begin: int, start: int, down: int, across: int
    ) -> np.ndarray:
        """`down` and `across` are the sides that the view's own height and width stand for."""
        view, cut = part.view, self.extent.cut
        shape = [min(side, cut) if n == OWN else n for n, side in ((view.height, down), (view.width, across))]
        origin = sequence * view.sequence + begin * view.begin + start * view.blocked
        layout = Layout.of(part.dtype, shape, (view.row + across * view.blocked, view.column))
        return layout.view(view.address + origin * ITEMSIZE[part.dtype])

    def _factors(
        self, blocks: Part, own: Part, inner: Part, transposed: bool = False
    ) -> Iterator[list[np.ndarray]]:
        """Each block that has elements, as own rows by inner rows, and those rows of two other parts."""
        sides, inner_sides, start = self._sides, np.diff(self._inner), 0
        for sequence in map(int, np.flatnonzero(sides * inner_sides)):
            m, n = int(sides[sequence]), int(inner_sides[sequence])
            block = self._matrix(blocks, sequence, 0, start, *((n, m) if transposed else (m, n)))
            yield [
                block.T if transposed else block,
                self._matrix(own, sequence, int(self._boundaries[sequence]), 0, m, m),
                self._matrix(inner, sequence, int(self._inner[sequence]), 0, n, n),
            ]
            start += m * n

    def _of_empty_sequences(self, part: Part) -> tuple[np.ndarray, tuple[np.ndarray, Any]]:
        """A view of a part whose extents are numbers, and the index in it of all the empty sequences."""
        view, empty = part.view, np.flatnonzero(self._sides == 0)
        shape = (self.count, int(self._boundaries[-1]) + 1 if view.begin else 1, view.height, view.width)
        layout = Layout.of(part.dtype, shape, (view.sequence, view.begin, view.row, view.column))
        return layout.view(view.address), (empty, self._boundaries[empty] if view.begin else 0)

    def lengthen(self, out: Array) -> None:
        description = self.primitives.library.describe(out)
        description.layout.view(description.address)[:] = self._boundaries + np.arange(self.count + 1)

    @np.errstate(all="ignore")
    def combine(self, operation: Operation, out: Part, *operands: Part, fill: Any = 0) -> None:
        if out.view.height != OWN:
            targets, empty = self._of_empty_sequences(out)
            is_absent = operands[0].view.height == OWN
            targets[empty] = fill if is_absent else operator.getitem(*self._of_empty_sequences(operands[0]))
        wide = arithmetic_type(out.dtype, *(part.dtype for part in operands))
        for whole, *sources in self._matrices(out, *operands):
            for run in runs(*whole.shape):
                target = whole[run]
                if operation == "copy":
                    target[...] = _fitted(sources[0][run], target.shape, fill)
                else:
                    left, right = (_fitted(source[run], target.shape).astype(wide) for source in sources)
                    _store(target, _OPERATORS[operation](left, right))

    @np.errstate(all="ignore")
    def overlay(self, out: Part, left: Part, right: Part) -> None:
        self.zeroed(out.array)
        for total, one, other in self._matrices(out, left, right):
            corner = total[: len(one), : len(one)]
            for run in runs(*corner.shape):
                corner[run] += np.multiply(
                    *(block[run, : corner.shape[1]].astype(out.dtype) for block in (one, other))
                )

    @np.errstate(all="ignore")
    def reduce(self, mode: Reduction, out: Part, *operands: Part, rowwise: bool = False) -> None:
        for target, *sources in self._matrices(out, *operands):
            target = target if rowwise or mode == "sum" else target.T
            sources = [source if rowwise else source.T for source in sources]
            for run in runs(*sources[0].shape):
                lines, *grad = (source[run].astype(np.float64) for source in sources)
                if mode == "sum":
                    lines = lines.sum(axis=1, keepdims=True)
                elif mode != "gradient":
                    lines = _softmax(lines)
                if grad:
                    lines *= grad[0] - (lines * grad[0]).sum(axis=1, keepdims=True)
                _store(target[run], lines)

    @np.errstate(all="ignore")
    def block_products(self, out: Part, left: Part, right: Part, tf32: bool) -> None:
        wide = score_type(out.dtype, tf32)
        self.zeroed(out.array)
        for target, one, other in self._factors(out, left, right):
            other = other.astype(wide)
            for run in _rows_against(len(one), other):
                _store(target[run], one[run].astype(wide) @ other.T)

    @np.errstate(all="ignore")
    def apply_blocks(self, out: Part, blocks: Part, values: Part, transposed: bool, tf32: bool) -> None:
        wide = score_type(out.dtype, tf32)
        self.zeroed(out.array)
        for block, target, rows in self._factors(blocks, out, values, transposed):
            rows = rows.astype(wide)
            for run in _rows_against(len(block), rows):
                _store(target[run], block[run].astype(wide) @ rows)

    @staticmethod
    def _scores(
        attention: Attention, queries: np.ndarray, keys: np.ndarray, bias: list[np.ndarray]
    ) -> Iterator[tuple[slice, np.ndarray, Any]]:
        """A few queries at a time: which they are, their scores, and what the mask keeps."""
        for some in _rows_against(len(queries), keys):
            scores = queries[some] @ keys.T
            if bias:
                scores += _fitted(bias[0][some], scores.shape).astype(scores.dtype)
            numbers = np.arange(some.start, some.stop)[:, None]
            yield some, scores, np.arange(len(keys)) >= numbers if attention.masked else True

    @np.errstate(all="ignore")
    def attend(self, out: Part, attention: Attention) -> None:
        wide = attention.statistics.dtype
        parts = filter(None, attention[:4])
        for part in (out, attention.statistics):
            self.zeroed(part.array)
        for target, statistics, *inputs in self._matrices(out, attention.statistics, *parts):
            queries, keys, values = (matrix.astype(wide) for matrix in inputs[:3])
            for some, scores, kept in self._scores(attention, queries, keys, inputs[3:]):
                weights, statistics[some, :1], totals = _exponentials(scores)
                statistics[some, 1:] = np.where(totals == 0, 0, 1 / totals)  # every key may be at -inf
                weights *= statistics[some, 1:]
                _store(target[some], np.where(kept, weights, 0) @ values / attention.divisor)

    @np.errstate(all="ignore")
    def attend_backward(self, out: Gradients, attention: Attention, grad: Part, deltas: Part) -> None:
        wide = attention.statistics.dtype
        for part in out[:3]:
            self.zeroed(part.array)
        biases = (attention.bias, out.bias) if attention.bias and out.bias else ()
        for matrices in self._matrices(*out[:3], *attention[:3], grad, deltas, attention.statistics, *biases):
            queries, keys, values, incoming, delta, statistics = (m.astype(wide) for m in matrices[3:9])
            incoming /= attention.divisor
            keys_grad, values_grad = np.zeros_like(keys), np.zeros_like(values)
            for some, scores, kept in self._scores(attention, queries, keys, matrices[9:10]):
                weights = np.exp(scores - statistics[some, :1]) * statistics[some, 1:]
                values_grad += np.where(kept, weights, 0).T @ incoming[some]
                weights *= np.where(kept, incoming[some] @ values.T, 0) - delta[some]
                keys_grad += weights.T @ queries[some]
                _store(matrices[0][some], weights @ keys)
                if biases:
                    _store(matrices[10][some, : len(keys)], weights)
            _store(matrices[1], keys_grad)
            _store(matrices[2], values_grad)
