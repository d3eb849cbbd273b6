"""Row counts in fixed buckets. A choice is made at its bucket's upper edge, so no earlier call matters."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import mul
from typing import Final

from planner.model.integers import ceil_div, round_up
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import MAX_EXTENT, RAGGED_AXES, Form, Operand, Problem, list_of, matrix_axes

_FEW_ROWS: Final = (1, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_LEAST_STEP: Final = 64  # Fixed tiles are multiples of this, so a bucket has one number of their waves.
_DENSE_STEPS: Final = 16  # to a doubling
_RAGGED_STEPS: Final = 4  # Uneven groups blur the waves.
_LIST_BITS: Final = 2  # Two to a doubling: a list has few tiles to choose from, and choosing takes long.
_TUNED_BITS: Final = 4  # Eight to a doubling: wider ones would mix different numbers of waves.


def axis_of(form: Form) -> str:
    """The one whose extent changes from call to call."""
    return RAGGED_AXES.get(form, "m")


def edge(extent: int, form: Form) -> int:
    """The largest extent of this one's bucket."""
    if extent <= 1:
        return extent
    below = 1 << (extent - 1).bit_length() - 1
    if form is not Form.DENSE:
        step = max(below // _RAGGED_STEPS, 1)
    elif extent <= _FEW_ROWS[-1]:
        return next(rows for rows in _FEW_ROWS if extent <= rows)
    else:
        step = max(below // _DENSE_STEPS, _LEAST_STEP)
    return min(round_up(extent, step), MAX_EXTENT)


def rounded_up(size: int, bits: int = _TUNED_BITS) -> int:
    """As in the keys of stored tuning results."""
    return round_up(size, 1 << max(size.bit_length() - bits, 0))


def fine_edge(extent: int, form: Form) -> int:
    """The largest extent that shares both this one's bucket and its tuning result."""
    return min(edge(extent, form), rounded_up(extent)) if form is Form.DENSE else edge(extent, form)


def edges(form: Form, most: int) -> Iterator[int]:
    """Those of the buckets that hold 1..most."""
    extent = 0
    while extent < min(most, MAX_EXTENT):
        yield (extent := edge(extent + 1, form))


def with_extent(problem: Problem, extent: int) -> Problem:
    """Batch entries that lie a whole number of matrices apart stay so."""
    axis = axis_of(problem.form)
    given = getattr(problem, axis)
    if extent == given:
        return problem

    def grown(name: str, operand: Operand) -> Operand:
        axes = matrix_axes(name)
        size = given * operand.strides[axes.index(axis) - 2] if axis in axes else 0
        stack = (
            step // given * extent if size and step % size == 0 else step for step in operand.strides[:-2]
        )
        return replace(operand, strides=(*stack, *operand.strides[-2:]))

    operands = {name: grown(name, operand) for name, operand in problem.present.items()}
    return problem.with_operands(operands, **{axis: extent})


def row_cost(member: Problem) -> int:
    return member.n * max(member.k, 1)


def list_edge(rows: Sequence[int], costs: Sequence[int]) -> int:
    """That of the mean of a list's rows, each weighed by its `row_cost`. One row would have other strides."""
    return min(rounded_up(max(ceil_div(sum(map(mul, rows, costs)), sum(costs)), 2), _LIST_BITS), MAX_EXTENT)


def evened(problem: Problem) -> Problem:
    """The list by which this one's route is chosen: each member has the rows of the list's edge."""
    rows = list_edge([member.m for member in problem.members], list(map(row_cost, problem.members)))

    def stacked(operand: Operand, columns: int) -> Operand:
        """A single row shows no row stride, so it gets the most harmless one."""
        step = 1 if operand.column_stride > 1 else round_up(columns, FULL_ALIGNMENT // operand.itemsize)
        return replace(operand, strides=(0, step, operand.column_stride))

    def grown(member: Problem) -> Problem:
        if member.m > 1:
            return replace(member, m=rows)
        return replace(member, m=rows, a=stacked(member.a, member.k), out=stacked(member.out, member.out_n))

    return list_of(list(map(grown, problem.members)))
