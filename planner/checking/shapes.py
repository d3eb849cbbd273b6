"""The checks that depend on sizes: shapes, limits and group boundaries."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from dsl_kernels.formula import gate_of, in_words
from dsl_kernels.operands import OPERANDS, ROWS, SLOT, A, B
from planner.checking.calls import Call, check_groups
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.layouts import Layout, overlaps_itself
from planner.model.problem import MAX_EXTENT, RAGGED_AXES, Form

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class Sizes:
    """The sizes of one product. `stack` is the broadcast batch shape, or (G,)."""

    form: Form
    m: int
    n: int
    k: int
    stack: _Shape
    product: _Shape  # as the caller sees it, before any gate
    dropped: tuple[int, ...] = ()  # which of axes -2 and -1 a 1-D operand takes out of `product`


def check_limit(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise UnsupportedError(f"{what} is {size}, past the limit of {limit}; split the call")


def check_depth(a: Layout, b: Layout, a_depth: int, b_depth: int, names: Sequence[str] = OPERANDS) -> None:
    if a_depth != b_depth:
        raise InvalidProblemError(
            f"{names[A]} has shape {a.shape} and {names[B]} {b.shape}; the summed axes, of {a_depth} and "
            f"{b_depth}, must be equal"
        )


def dense_sizes(a: Layout, b: Layout, names: Sequence[str]) -> Sizes:
    for name, layout in ((names[A], a), (names[B], b)):
        if not layout.shape:
            raise InvalidProblemError(f"{name} has shape (); it needs at least one axis")
    m, k = (1, *a.shape)[-2:]
    depth, n = b.shape[-2:] if len(b.shape) > 1 else (*b.shape, 1)
    check_depth(a, b, k, depth, names)
    stack = a.shape[:-2] or b.shape[:-2]
    if a.shape[:-2] and b.shape[:-2]:
        try:
            stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise InvalidProblemError(
                f"a has shape {a.shape} and b {b.shape}; their batch axes must be equal, or 1, to broadcast"
            ) from None
    check_limit("the batch size", prod(stack), MAX_EXTENT)
    dropped = tuple(axis for axis, layout in ((-2, a), (-1, b)) if len(layout.shape) == 1)
    product = (*stack, *(size for axis, size in ((-2, m), (-1, n)) if axis not in dropped))
    return Sizes(Form.DENSE, m, n, k, stack, product, dropped)


def grouped_sizes(a: Layout, b: Layout, call: Call) -> Sizes:
    forms = {(2, 3): Form.RAGGED_ROWS, (2, 2): Form.RAGGED_SUM, (3, 2): Form.RAGGED_COLUMNS}
    form = forms.get((len(a.shape), len(b.shape)))
    if form is None:
        raise InvalidProblemError(
            f"a has shape {a.shape} and b {b.shape}; a grouped product takes (T, K) x (G, K, N), "
            "(M, T) x (T, N), (G, M, K) x (K, T), or two lists"
        )
    (m, k), (depth, n) = a.shape[-2:], b.shape[-2:]
    if index := call.layouts[SLOT["index"]]:
        m, k = (m, *index.shape) if form is Form.RAGGED_SUM else (*index.shape, k)
    check_depth(a, b, k, depth)

    offsets, name = call.offsets, "ends" if call.ends else "offsets"
    assert offsets is not None
    if offsets.dtype not in ("int32", "int64"):
        raise InvalidProblemError(f"{name} is {offsets.dtype}; it must be int32 or int64")
    extra = 0 if call.ends else 1
    if len(offsets.shape) != 1 or offsets.shape[0] < extra:
        raise InvalidProblemError(
            f"{name} has shape {offsets.shape}; it must be ({'G + 1' if extra else 'G'},)"
        )
    groups = offsets.shape[0] - extra
    check_groups(groups)
    for holder, layout in (("a", a), ("b", b)):
        if len(layout.shape) == 3 and layout.shape[0] != groups:
            count = layout.shape[0]
            raise InvalidProblemError(
                f"{name} has {offsets.shape[0]} entries and {holder} has {count} groups; give {count + 1} "
                f"boundaries as offsets, or {count} running totals as ends"
            )
    return Sizes(form, m, n, k, (groups,), (groups, m, n) if form is Form.RAGGED_SUM else (m, n))


def _fits(shape: _Shape, full: _Shape) -> bool:
    sizes = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size == whole or size == 1 for size, whole in sizes)


def _padded(strides: _Shape, sizes: Sizes, dropped: Collection[int] = ()) -> _Shape:
    """Strides over (*stack, row, column), from those of an array that may lack some of these axes."""
    if -2 in dropped:
        strides = (*strides, 0) if -1 in dropped else (*strides[:-1], 0, strides[-1])
    if -1 in dropped:
        strides = (*strides, 0)
    return (0,) * (max(len(sizes.stack), 1) + 2 - len(strides)) + strides


def vector_readings(shape: _Shape, stack: _Shape, length: int, axis: int) -> list[_Shape]:
    """The shapes over (*stack, row, column) that a vector for each row (axis -2) or column (-1) may mean.

    It is broadcast to (*stack, length), or against the result. A call has the first meaning, or is refused.
    """

    def placed(outer: _Shape, size: int) -> _Shape:
        return (*[1] * (len(stack) - len(outer)), *outer, *((size, 1) if axis == -2 else (1, size)))

    readings = [placed(shape[:-1], (1, *shape)[-1])] if _fits(shape, (*stack, length)) else []
    if len(shape) > 1 and _fits(shape, placed(stack, length)):
        readings.append(placed(shape[:-2], shape[axis]))
    return readings


def _vector_strides(name: str, layout: Layout, sizes: Sizes, axis: int, stack: _Shape) -> _Shape:
    length = sizes.m if axis == -2 else sizes.n
    readings = vector_readings(layout.shape, stack, length, axis)
    if not readings:
        shapes = " or ".join(map(str, dict.fromkeys([(length,), (*stack, length)])))
        raise InvalidProblemError(f"{name} has shape {layout.shape}; it must be {shapes}")
    # Against the result of a 1-D operand, which lacks an axis, broadcasting gives the first reading too.
    if readings[0] != readings[-1] and not (sizes.dropped or layout.is_empty):
        raise InvalidProblemError(
            f"{name} has shape {layout.shape}, which could be broadcast either to {(*stack, length)} or "
            f"against the result; give it the shape {readings[0]} for the first, {readings[1]} for the second"
        )
    steps = (stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size != 1)
    return _padded(tuple(0 if size == 1 else next(steps) for size in readings[0]), sizes)


def result_layout(name: str, out: Layout | None, dtype: str, sizes: Sizes, activation: Any) -> Layout:
    for what, size in (("M", sizes.m), ("N", sizes.n), ("K", sizes.k)):
        check_limit(what, size, MAX_EXTENT)
    shape = sizes.product
    if gate_of(activation):
        if sizes.form is Form.RAGGED_COLUMNS:
            raise InvalidProblemError(
                f"activation is {in_words(activation)}; ragged columns take only a plain one"
            )
        if sizes.n % 2:
            raise InvalidProblemError(
                f"activation {in_words(activation)} splits b's {sizes.n} columns into [gate, up]; N must "
                "be even"
            )
        shape = (*shape[:-1], sizes.n // 2)
    if out is None:
        return Layout.of(dtype, shape)
    if out.shape != shape:
        raise InvalidProblemError(f"{name} has shape {out.shape}; the result has {shape}")
    refuse_own_overlap(name, out)
    return out


def refuse_own_overlap(name: str, out: Layout) -> None:
    if overlaps_itself(out):
        raise InvalidProblemError(
            f"{name} overlaps itself (shape {out.shape}, strides {out.strides}); give a plain array"
        )


def strides_of(slot: int, name: str, layout: Layout, sizes: Sizes, out: Layout) -> _Shape:
    """An operand's strides over (*stack, row, column)."""
    row = ROWS[slot]
    if row.role == "matrix":
        return _padded(layout.strides, sizes, {-2 if slot == A else -1} & set(sizes.dropped))
    if row.role in ("part", "training"):
        return _padded(layout.strides, sizes)
    if row.role == "index":
        return _padded((*layout.strides, 0), sizes)
    if row.role == "result":
        return _padded(layout.strides, sizes, sizes.dropped)
    if len(row.axes) == 1:
        is_ragged = RAGGED_AXES.get(sizes.form) == row.axes and not row.stacks_when_ragged
        axis = -2 if row.axes == "m" else -1
        return _vector_strides(name, layout, sizes, axis, () if is_ragged else sizes.stack)
    if not row.axes and not _fits(layout.shape, (1,)):
        raise InvalidProblemError(f"{name} has shape {layout.shape}; give a number or an array of shape ()")
    if not row.axes:
        return _padded((), sizes)
    whose, shape = ("result", out.shape) if row.role == "extra" else ("product", sizes.product)
    if row.role == "extra" and sizes.form is Form.RAGGED_ROWS and len(layout.shape) == 3:
        if _fits(layout.shape, (*sizes.stack, 1, shape[-1])):  # a row for each group
            return layout.strides
    if not _fits(layout.shape, shape):
        raise InvalidProblemError(
            f"{name} has shape {layout.shape}; it must broadcast to the {whose}'s, {shape}"
        )
    return _padded((0,) * (len(sizes.product) - len(layout.shape)) + layout.strides, sizes, sizes.dropped)


def boundaries(values: np.ndarray, ends: bool, extent: int, name: str = "offsets") -> np.ndarray:
    """Check group boundaries whose values are at hand, and return them as G + 1 int32 values."""
    name = "ends" if ends else name
    bounds = np.concatenate(([0], values)) if ends else values
    if bounds[0] < 0 or bounds[-1] > extent or (bounds[1:] < bounds[:-1]).any():
        outside = (values < 0) | (values > extent)
        if outside.any():
            at = int(outside.argmax())
            raise InvalidProblemError(f"{name}[{at}] is {values[at]}; it must lie in 0..{extent}")
        at = int((values[1:] < values[:-1]).argmax()) + 1
        raise InvalidProblemError(
            f"{name}[{at}] is {values[at]}, after {values[at - 1]}; {name} must not decrease"
        )
    return bounds.astype(np.int32)
