"""Softmax, its gradient, and sums, down the columns of each sequence's matrix.

A block reads its columns once to reduce them, then again from the end, where the caches still hold them.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from cutlass import Boolean, Constexpr, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.jagged.control import each, fold, when
from dsl_kernels.jagged.specs import Lines, LinesArguments
from dsl_kernels.jagged.work import (
    Item,
    Matrix,
    exponential,
    larger,
    launch_items,
    load_shared,
    lowest,
    matrix_of,
    over_lanes,
    store_shared,
    take_item,
)
from dsl_kernels.rows.memory import Strip, Value
from dsl_kernels.rows.specs import accumulator
from schedulers.tile import count_blocks, divide
from schedulers.warp import LANES

_MINUS_INFINITY = {"float16": 0xFC00FC00 - 2**32, "bfloat16": 0xFF80FF80 - 2**32}  # as a word of two
_CARVEOUT = 10  # percent; the rest is the cache that the second reading hits


@cute.jit
def launch(spec: Constexpr, arguments: LinesArguments, stream: Any) -> None:
    launch_items(_lines(spec, arguments), arguments.work, spec.threads, spec.resident, _CARVEOUT, stream)


@cute.kernel
def _lines(spec: Constexpr, arguments: LinesArguments) -> None:
    ptx.wait_for_earlier_kernels()
    take_item(arguments.work, spec.dtype, spec.threads, partial(_reduce_columns, spec, arguments))


def _reduce_columns(spec: Lines, arguments: Any, item: Item, group: Int32) -> None:
    columns = _Columns(spec, arguments, item, group)
    when(columns.any_left, getattr(columns, spec.mode))


class _Columns:
    """One thread's strip of columns, in every `down`-th row."""

    def __init__(self, spec: Lines, arguments: Any, item: Item, group: Int32) -> None:
        self.spec, self.strip = spec, Strip(spec.dtype, spec.strip)
        self.kind, self.down = self.strip.value_type, spec.threads // spec.across
        thread = cute.arch.thread_idx()[0]
        if spec.rowwise:
            self.place, self.row = divide(thread, Int32(self.down))
        else:
            self.row, self.place = divide(thread, Int32(spec.across))
        first = item.first + group * (spec.across * spec.strip)
        self.column = first + self.place * spec.strip

        def oriented(view: Any) -> Matrix:
            matrix = matrix_of(view, spec.dtype, item)
            return matrix.transposed() if spec.rowwise else matrix

        whole = oriented(arguments.source)
        self.any_left, self.inside = first < whole.width, self.column < whole.width
        self.rows_left = ptx.select(self.inside, whole.height - self.row, 0)
        self.passes = count_blocks(whole.height, self.down * spec.unroll)
        self.source, self.grad, self.out = (
            oriented(view).past(self.row, self.column)
            for view in (arguments.source, arguments.grad, arguments.work.out)
        )
        self.sums = matrix_of(arguments.work.out, accumulator(spec.dtype), item)

    def softmax(self) -> None:
        absent = _MINUS_INFINITY.get(self.spec.dtype, float("-inf"))

        def absorb(number: Int32, state: list[tuple[Value, Value]]) -> list[tuple[Value, Value]]:
            columns = zip(*self._load(self.source, number, absent), strict=True)
            updated = []
            for (top, total), values in zip(state, columns, strict=True):
                higher = reduce(larger, values, top)
                terms = (exponential(value - higher) for value in values)
                updated.append((higher, sum(terms, total * exponential(top - higher))))
            return updated

        state = fold(self.passes, absorb, [(lowest(self.kind), self.kind(0))] * self.spec.strip)
        tops = self._over_threads([top for top, _ in state], larger)
        shares = [total * exponential(own - top) for (own, total), top in zip(state, tops, strict=True)]
        inverses = [1.0 / total for total in self._over_threads(shares, operator.add)]
        self._write([self.source], lambda at, value: exponential(value - tops[at]) * inverses[at])

    def gradient(self) -> None:
        sources = [self.source, self.grad]
        dots = self._total(sources)
        self._write(sources, lambda at, softmax, grad: softmax * (grad - dots[at]))

    def sum(self) -> None:
        totals, wanted = self._total([self.source]), self.inside & (self.row == 0)
        Strip(accumulator(self.spec.dtype), self.spec.strip).store(
            self.sums.at(self.column, 0), totals, wanted
        )

    def _rows(self, matrix: Matrix, number: Int32) -> list[tuple[Any, Boolean]]:
        """The address of each strip of one pass, and whether it exists."""
        first = number * (self.down * self.spec.unroll)
        rest, left = matrix.past(first, 0), self.rows_left - first
        return [(rest.at(row, 0), left > row) for row in range(0, self.down * self.spec.unroll, self.down)]

    def _load(self, matrix: Matrix, number: Int32, absent: Any = 0) -> list[list[Value]]:
        return [self.strip.load(address, wanted, absent) for address, wanted in self._rows(matrix, number)]

    def _total(self, factors: Sequence[Matrix]) -> list[Value]:
        """Each column's sum of the products of these matrices' elements."""

        def add(number: Int32, totals: list[Value]) -> list[Value]:
            for strips in zip(*[self._load(matrix, number) for matrix in factors], strict=True):
                totals = [total + reduce(operator.mul, v) for total, *v in zip(totals, *strips, strict=True)]
            return totals

        return self._over_threads(fold(self.passes, add, [self.kind(0)] * self.spec.strip), operator.add)

    def _write(self, sources: Sequence[Matrix], formula: Callable[..., Value]) -> None:
        def write_pass(done: Int32) -> None:
            number = self.passes - 1 - done
            loaded = [self._load(matrix, number) for matrix in sources]
            for (address, wanted), *strips in zip(self._rows(self.out, number), *loaded, strict=True):
                results = [formula(at, *values) for at, values in enumerate(zip(*strips, strict=True))]
                self.strip.store(address, results, wanted)

        each(0, self.passes, 1, write_pass)

    def _over_threads(self, values: list[Value], combine: Callable[[Value, Value], Value]) -> list[Value]:
        """Combine each column's values among the threads that share it."""
        spec = self.spec
        distances = [d for d in (1, 2, 4, 8, 16) if spec.rowwise or d >= spec.across]
        values = [over_lanes(value, combine, distances) for value in values]
        if spec.rowwise:  # a warp has its line to itself
            return values
        warps, size = spec.threads // LANES, self.kind.width // 8
        line = spec.across * size
        shared = Int32(cute.arch.alloc_smem(self.kind, warps * spec.strip * spec.across).toint())
        places = [shared + self.place * size + at * warps * line for at in range(spec.strip)]
        for place, value in zip(places, values, strict=True):
            store_shared(place + (cute.arch.thread_idx()[0] >> 5) * line, value)
        cute.arch.sync_threads()
        return [
            reduce(combine, [load_shared(place + warp * line, self.kind) for warp in range(warps)])
            for place in places
        ]
