"""The row primitives in NumPy."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from dsl_kernels.formula import ACTIVATIONS, with_slopes
from dsl_kernels.rows.specs import PEAK_EXPONENT, accumulator
from planner.backends.host import ARITHMETIC, activated, halves_of
from planner.model.pieces import PIECE, runs
from planner.ops.checks import NO_PADDING, dtype_of
from planner.ops.rows import Array, Rows, Segments, Sorted


def _names_row(indices: np.ndarray, rows: int, skip: int) -> np.ndarray:
    return (indices >= 0) & (indices < rows) & (indices != skip)


def _first_maxima(values: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each run and column, the first row that holds the maximum. NaN beats every number."""
    highest = np.repeat(np.maximum.reduceat(values, starts), counts, axis=0)
    holders = np.where((values == highest) | np.isnan(values), np.arange(len(values))[:, None], len(values))
    return np.minimum.reduceat(holders, starts)


def _segment_runs(edges: np.ndarray, width: int) -> Iterator[tuple[int, int]]:
    """Runs of whole segments. Without its last segment, a run's rows make at most one piece."""
    firsts = np.searchsorted(edges, np.arange(edges[0], edges[-1], max(PIECE // max(width, 1), 1)))
    return pairwise([*np.unique(firsts).tolist(), len(edges) - 1])


class HostRows(Rows):
    def read(self, array: Array) -> np.ndarray:
        """A view that does not keep the array alive."""
        description = self.library.describe(array)
        return description.layout.view(description.address)

    def values_to_check(self, array: Array) -> np.ndarray:
        return self.read(array)

    def _result(self, values: np.ndarray, dtype: str) -> Array:
        out = self.empty(values.shape, dtype)
        with np.errstate(all="ignore"):
            self.read(out)[...] = values
        return out

    def gather(self, source: Array, indices: Array, skip: int = NO_PADDING, out: Array = None) -> Array:
        table, rows = self.read(source), self.read(indices)
        if out is None:
            out = self.empty((len(rows), table.shape[1]), dtype_of(source))
        target = self.read(out)
        target[...] = 0
        for run in runs(*target.shape):
            taken = _names_row(rows[run], len(table), skip)
            target[run][taken] = table[rows[run][taken]]
        return out

    @np.errstate(all="ignore")
    def reduce(
        self,
        source: Array,
        segments: Segments,
        mode: str = "sum",
        *,
        indices: Array = None,
        skip: int = NO_PADDING,
        weights: Array = None,
        won: tuple[Array, Array] | None = None,
        uneven: bool = False,
        out: Array = None,
    ) -> Array:
        table, wide = self.read(source), accumulator(dtype_of(source))
        if out is None:
            dtype = "int32" if mode == "argmax" else dtype_of(source)
            out = self.empty((segments.number, table.shape[1]), dtype)
        target, edges = self.read(out), self._edges(segments)
        target[...] = -1 if mode == "argmax" else 0
        for first, stop in _segment_runs(edges, table.shape[1]):
            entries = np.arange(edges[first], edges[stop])
            rows = entries if indices is None else self.read(indices)[entries]
            taken = _names_row(rows, len(table), skip)
            entries, rows = entries[taken], rows[taken]
            places = np.searchsorted(entries, edges[first : stop + 1])
            filled = np.flatnonzero(np.diff(places))
            starts, counts = places[filled], np.diff(places)[filled]
            for columns in runs(table.shape[1], len(rows), 2 * PIECE):  # a long segment takes a few at a time
                values = table[rows, columns].astype(wide, copy=False)
                if won is not None:
                    winners, labels = map(self.read, won)
                    values = np.where(winners[rows, columns] == labels[entries, None], values, 0)
                if weights is not None:
                    values *= self.read(weights)[entries, None].astype(wide)
                if mode in ("sum", "mean"):
                    reduced = np.add.reduceat(values, starts) / (counts[:, None] if mode == "mean" else 1)
                else:
                    firsts = _first_maxima(values, starts, counts)
                    reduced = entries[firsts] if mode == "argmax" else np.take_along_axis(values, firsts, 0)
                target[first + filled, columns] = reduced
        return out

    def maxima(
        self, source: Array, segments: Segments, indices: Array, skip: int, out: Array = None
    ) -> tuple[Array, Array]:
        winners = self.reduce(source, segments, "argmax", indices=indices, skip=skip)
        if out is None:
            out = self.empty(winners.shape, dtype_of(source))
        table, target, marks = self.read(source), self.read(out), self.read(winners)
        target[...] = 0
        for run in runs(*marks.shape):
            won = np.nonzero(marks[run] >= 0)
            marks[run][won] = self.read(indices)[marks[run][won]]
            target[run][won] = table[marks[run][won], won[1]]
        return out, winners

    @np.errstate(all="ignore")
    def add_by_key(
        self,
        target: Array,
        keys: Array,
        source: Array,
        *,
        indices: Array,
        weights: Array = None,
        won: tuple[Array, Array] | None = None,
    ) -> None:
        table, ordered, wide = self.read(target), self.read(keys), accumulator(dtype_of(source))
        named = np.unique(ordered[ordered < len(table)])
        edges = np.searchsorted(ordered, np.append(named, len(table)))
        for run in runs(len(named), table.shape[1]):
            rows = named[run]
            segments = Segments(len(rows), self._result(edges[run.start :][: len(rows) + 1], "int32"))
            sums = self.empty((len(rows), table.shape[1]), wide)
            self.reduce(source, segments, indices=indices, weights=weights, won=won, out=sums)
            table[rows] = table[rows].astype(wide) + self.read(sums)

    def drop_repeats(self, keys: Array, values: Array) -> Array:
        out = self.copy(values)
        self.read(out)[1:][(np.diff(self.read(keys)) == 0) & (np.diff(self.read(values)) == 0)] = -1
        return out

    def shares(self, segments: Segments, indices: Array, limit: int, skip: int, dtype: str) -> Array:
        taken = np.flatnonzero(_names_row(self.read(indices), limit, skip))
        return self._result(1 / np.diff(np.searchsorted(taken, self._edges(segments))).clip(min=1), dtype)

    def _edges(self, segments: Segments) -> np.ndarray:
        if segments.boundaries is None:
            return np.arange(segments.number + 1) * segments.length
        return self.read(segments.boundaries)

    @np.errstate(all="ignore")
    def dot(
        self,
        left: Array,
        left_rows: Array,
        right: Array,
        right_rows: Array,
        dtype: str,
        skip: int = NO_PADDING,
    ) -> Array:
        wide = accumulator(dtype_of(left), dtype_of(right))
        lefts, rights = self.read(left_rows), self.read(right_rows)
        paired = _names_row(lefts, left.shape[0], NO_PADDING) & _names_row(rights, right.shape[0], skip)
        one, other, sums = self.read(left), self.read(right), np.zeros(len(lefts), wide)
        for run in runs(len(sums), one.shape[1]):
            at = run.start + np.flatnonzero(paired[run])
            sums[at] = (one[lefts[at]].astype(wide) * other[rights[at]].astype(wide)).sum(axis=1)
        return self._result(sums, dtype)

    def sort(self, keys: Array, limit: int, skip: int = NO_PADDING, divisor: int | None = None) -> Sorted:
        values = self.read(keys)
        kept = _names_row(values, limit, skip)
        values = np.where(kept, values, limit)
        order = np.argsort(values, kind="stable")
        results = [order, np.searchsorted(values[order], np.arange(limit + 1))]
        if divisor is not None:
            results += [order // divisor, np.where(kept, np.argsort(order), -1)]
        return Sorted(*(self._result(result, "int32") for result in results))

    def sort_keys(self, keys: Array, limit: int, skip: int) -> tuple[Array, Array]:
        values = self.read(keys)
        values = np.where(_names_row(values, limit, skip), values, limit)
        order = np.argsort(values, kind="stable")
        return self._result(order, "int32"), self._result(values[order], "int32")

    def segments_of(self, keys: Array, limit: int) -> Segments:
        return Segments(limit, self._result(np.searchsorted(self.read(keys), np.arange(limit + 1)), "int32"))

    def boundaries(self, offsets: Array, entries: int, closed: bool, of_bags: bool = False) -> Array:
        given = self.read(offsets) if closed else np.append(self.read(offsets), entries)
        return self._result(np.maximum.accumulate(given.clip(0, entries)), "int32")

    def owners(self, segments: Segments, entries: int) -> Array:
        return self._result(np.searchsorted(self._edges(segments), np.arange(entries), "right") - 1, "int32")

    def _extras(self, extras: Sequence[Any], rows: int, run: slice, wide: str) -> list[Any]:
        arrays = (np.atleast_2d(x if type(x) is float else self.read(x)) for x in extras)
        return [(array[run] if len(array) == rows else array).astype(wide) for array in arrays]

    @np.errstate(all="ignore")
    def activate(self, z: Array, activation: str | None, dtype: str, extras: Sequence[Any] = ()) -> Array:
        source, wide = self.read(z), accumulator(dtype_of(z), dtype)
        out = self.empty((len(source), source.shape[1] // ACTIVATIONS[activation].halves), dtype)
        for run in runs(*source.shape):
            own = self._extras(extras, len(source), run, wide)
            self.read(out)[run] = activated(activation, source[run].astype(wide), own)
        return out

    @np.errstate(all="ignore")
    def activate_to_float16(
        self, z: Array, activation: str | None, extras: Sequence[Any] = ()
    ) -> tuple[Array, Array]:
        source = self.read(z)
        out = self.empty((len(source), source.shape[1] // ACTIVATIONS[activation].halves), "float16")
        scales = self.empty((len(source),), "float32")
        for run in runs(*source.shape):
            values = activated(activation, source[run], self._extras(extras, len(source), run, "float32"))
            peaks = np.abs(values).max(axis=1, initial=np.finfo(np.float32).tiny * 2.0**PEAK_EXPONENT)
            self.read(scales)[run] = np.ldexp(1.0, np.frexp(peaks)[1] - 1 - PEAK_EXPONENT)
            self.read(out)[run] = values / self.read(scales)[run, None]
        return out, scales

    @np.errstate(all="ignore")
    def activate_backward(
        self,
        z: Array,
        grad: Array,
        activation: str | None,
        z_grad: Array,
        weights: Array = None,
        extras: Sequence[Any] = (),
        extra_grads: Mapping[int, Array] | None = None,
    ) -> Array:
        wide, learned = accumulator(dtype_of(z), dtype_of(grad)), extra_grads or {}
        weights_grad = None if weights is None else self.empty((len(z),), wide)
        for run in runs(*z.shape):
            inputs = halves_of(activation, self.read(z)[run].astype(wide))
            inputs += self._extras(extras, len(z), run, wide)
            value, slopes = with_slopes(ARITHMETIC, activation, inputs, tuple(learned))
            incoming = self.read(grad)[run].astype(wide)
            scale = 1 if weights is None else self.read(weights)[run, None].astype(wide)
            targets = halves_of(activation, self.read(z_grad)[run])
            targets += [self.read(array)[run] for array in learned.values()]
            for target, slope in zip(targets, slopes, strict=True):
                target[...] = scale * incoming * slope
            if weights is not None:
                self.read(grad)[run] = scale * value
                self.read(weights_grad)[run] = (incoming * value).sum(axis=1)
        return weights_grad
