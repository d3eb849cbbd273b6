"""Reduces a batched problem to the fewest batch axes, so that equal problems look equal."""

from __future__ import annotations

from dsl_kernels.operands import ROW
from planner.model.problem import MAX_EXTENT, Operand, Problem

_Axis = tuple[int, dict[str, int]]  # a size, and each operand's stride


def simplify(problem: Problem) -> Problem:
    """Merge batch axes, fold one into M where that gives the same product, and put the longest last."""
    if problem.batch == (1,):
        return problem
    operands = problem.present
    axes = [
        (size, {name: operand.strides[axis] for name, operand in operands.items()})
        for axis, size in enumerate(problem.batch)
        if size > 1
    ]
    axes = _merged(sorted(axes, key=lambda axis: -abs(axis[1]["out"])))

    rows: _Axis = (problem.m, {name: op.row_stride for name, op in operands.items()})
    of_b = {name: op.row_stride for name, op in operands.items() if ROW[name].axes == "kn"}
    rows[1].update(dict.fromkeys(of_b, 0))  # Their rows are K, not M.
    starts_anew = problem.format_of("a") or problem.triangle or problem.symmetric  # in each matrix
    for axis in [] if starts_anew else axes[::-1]:
        # What has no rows of its own must be the same for the whole matrix.
        shared = not any(stride for name, stride in axis[1].items() if "m" not in ROW[name].axes)
        if shared and (folded := _joined(axis, rows)):
            rows = folded
            axes.remove(axis)
    m, row_strides = rows
    row_strides = row_strides | of_b

    axes = sorted(axes, key=lambda axis: axis[0]) or [(1, dict.fromkeys(operands, 0))]
    simplified = {
        name: Operand(
            op.dtype, (*(s[name] for _, s in axes), row_strides[name], op.column_stride), op.alignment
        )
        for name, op in operands.items()
    }
    return problem.with_operands(simplified, m=m, batch=tuple(size for size, _ in axes))


def _merged(axes: list[_Axis]) -> list[_Axis]:
    merged: list[_Axis] = []
    for axis in axes:
        if merged and (joined := _joined(merged[-1], axis)):
            merged[-1] = joined
        else:
            merged.append(axis)
    return merged


def _joined(outer: _Axis, inner: _Axis) -> _Axis | None:
    """The one axis that walks both, if every operand allows it."""
    (outer_size, outer_strides), (inner_size, inner_strides) = outer, inner
    if inner_size == 1:
        return outer
    follows = all(outer_strides[name] == inner_size * stride for name, stride in inner_strides.items())
    size = outer_size * inner_size
    return (size, inner_strides) if follows and size <= MAX_EXTENT else None
