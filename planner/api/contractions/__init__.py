"""`einsum` and `tensordot`."""

from __future__ import annotations

from typing import Any

from planner.api.contractions.admission import contract
from planner.arrays.modes import is_compiling
from planner.ops.einsum import labels
from planner.ops.einsum.steps import hashable_order


def einsum(
    subscripts: Any,
    *operands: Any,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    optimize: Any = True,
) -> Any:
    """`numpy.einsum`, in either of its forms, with every product run by `matmul`.

    `optimize` orders the products: True, False, a strategy of opt_einsum's, or a path.
    """
    subscripts, given = labels.split_arguments(subscripts, operands)
    order = optimize if optimize is True else hashable_order(optimize)
    return _contract((False, subscripts, order, out_dtype, precision, backend), out, *given)


def tensordot(
    a: Any,
    b: Any,
    axes: Any = 2,
    *,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
) -> Any:
    """`numpy.tensordot`: sums over a's last `axes` axes and b's first, or over two lists of axes."""
    return _contract((True, labels.summed_axes(axes), True, out_dtype, precision, backend), out, a, b)


def _contract(fields: tuple[Any, ...], out: Any, *operands: Any) -> Any:
    if not is_compiling():
        return contract(fields, out, *operands)
    from planner.api.contractions.compiled import traced

    return traced(fields, out, *operands)
