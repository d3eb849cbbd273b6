"""Groups that are given by their sizes, and not by boundaries."""

from dataclasses import replace

import numpy as np

from dsl_kernels.operands import ROW
from planner.checking.calls import Call, check_groups
from planner.checking.shapes import Sizes, check_depth
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.layouts import Layout
from planner.model.problem import MAX_EXTENT, Form, Operand, Problem


def check_form(a: tuple[int, ...], b: tuple[int, ...], sizes: tuple[int, ...], dtype: str) -> None:
    """From the three shapes, and the type of the sizes."""
    if len(a) not in (2, 3) or len(b) != 3 or (len(a) == 3 and a[0] != b[0]):
        raise InvalidProblemError(
            f"a has shape {a} and b {b}; with sizes, give (G, M, K) or (T, K), and (G, K, N)"
        )
    if dtype not in ("int32", "int64"):
        raise InvalidProblemError(f"sizes is {dtype}; it must be int32 or int64")
    if sizes != b[:1] and (len(a) == 2 or sizes != (b[0], 3)):
        shapes = " or ".join(map(str, [b[:1], (b[0], 3)][: len(a) - 1]))
        raise InvalidProblemError(f"sizes has shape {sizes}; beside a of {a} it must be {shapes}")


def sizes_of(a: Layout, b: Layout, call: Call) -> Sizes:
    assert call.offsets is not None
    check_form(a.shape, b.shape, call.offsets.shape, call.offsets.dtype)
    (m, k), (groups, depth, n) = a.shape[-2:], b.shape
    check_depth(a, b, k, depth)
    check_groups(groups)
    form = Form.RAGGED_ROWS if len(a.shape) == 2 else Form.PADDED
    return Sizes(form, m, n, k, (groups,), (*a.shape[:-1], n))


def with_sizes(problem: Problem, given: Layout) -> Problem:
    """For one whose `offsets` say only where they are, and of what type."""
    assert problem.offsets
    offsets = replace(problem.offsets, sizes=1 if len(given.shape) == 1 else 3)
    if problem.form is Form.RAGGED_ROWS:
        return replace(problem, offsets=offsets)
    if offsets.sizes == 1 and (merged := _as_ragged_rows(problem)):
        return replace(merged, offsets=replace(offsets, is_padded=True))
    if problem.gated and offsets.sizes > 1:
        raise InvalidProblemError(
            "sizes has each group's n, which a gate cannot halve; give sizes of shape (G,)"
        )
    if problem.formats:
        raise UnsupportedError(
            "with sizes and a 3-D a, only b may be a Quantized: sizes must be of shape (G,), and the rows "
            "of each array evenly spaced from the first group to the last"
        )
    return replace(problem, offsets=replace(offsets, depth=problem.k))


def _as_ragged_rows(problem: Problem) -> Problem | None:
    """All groups' rows as one axis, if one stride walks them in every array."""
    operands, rows = problem.present, problem.groups * problem.m
    if rows > MAX_EXTENT or problem.format_of("a"):
        return None
    for name, operand in operands.items():
        stack, down, across = operand.strides
        if ROW[name].role in ("matrix", "result") and name != "b" and problem.m == 1:
            down = stack
        elif "m" not in ROW[name].axes or (name != "a" and not down):
            continue
        if problem.groups > 1 and stack != problem.m * down:
            return None
        operands[name] = Operand(operand.dtype, (0, down, across), operand.alignment)
    return problem.with_operands(operands, form=Form.RAGGED_ROWS, m=rows)


def checked_values(values: np.ndarray, shape: tuple[int, ...], depth: int) -> np.ndarray:
    """Check sizes whose values are at hand against the result's shape, and return them as int32."""
    rows = shape[-2]
    limits = np.array(rows if values.ndim == 1 else (rows, shape[-1], depth))
    if (outside := (values < 0) | (values > limits)).any():
        at = tuple(np.argwhere(outside)[0].tolist())
        raise InvalidProblemError(f"sizes{list(at)} is {values[at]}; it must lie in 0..{limits[at[1:]]}")
    if len(shape) == 2 and (total := values.sum(dtype=np.int64)) > rows:
        raise InvalidProblemError(f"sizes add up to {total}, and a has only {rows} rows")
    return values.astype(np.int32, order="C")
