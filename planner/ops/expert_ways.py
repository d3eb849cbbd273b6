"""Whether a training step's products take over the passes around them, by the chooser's predicted times.

The way is chosen at one number of tokens and holds for all. So a token's bits do not depend on its batch, and
one recording serves every count.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import inf
from typing import Any, Final, NamedTuple

from planner.arrays import Description
from planner.model.devices import Device
from planner.model.errors import UnsupportedError
from planner.model.layouts import FULL_ALIGNMENT
from planner.ops.checks import dtype_of
from planner.ops.device_rows import DeviceRows
from planner.ops.dry_rows import DryRows
from planner.ops.experts import Routing, route
from planner.ops.rows import Array, Rows

_TOKENS: Final = 8192
_MARGIN: Final = 0.01  # An index gains nothing where the product would only gather in a pass of its own.
_NARROW: Final = object()


class Way(NamedTuple):
    fuses: bool = False  # The activation, or its slope, is in the product's epilogue.
    gathers: bool = False  # The products take the tokens by their index.


def run_fastest(
    rows: Rows,
    step: Callable[..., Any],
    ways: tuple[Way, ...],
    routing: Routing,
    by_token: Array,
    by_slot: Sequence[Array],
    weights: Array,
    *others: Any,
) -> Any:
    """`step(rows, way, routing, by_token, *by_slot, weights, *others)`, for which `Way()` always works.

    The first axes of the `others` must not follow the tokens. A function among them narrows to float16.
    """
    way = Way()
    if isinstance(rows, DeviceRows) and all(_is_packed(rows, array) for array in by_slot):
        kinds = tuple((dtype_of(array), *array.shape[1:]) for array in (by_token, *by_slot))
        fixed = _described(rows, (weights, *others))
        if routing.order.shape[0] and all(fixed[0].shape):
            way = _fastest(
                rows.facts, rows.batch_invariant, step, ways, routing.places.shape[1], kinds, fixed
            )
    return step(rows, way, routing, by_token, *by_slot, weights, *others)


def _is_packed(rows: Rows, array: Array) -> bool:
    layout = rows.library.describe(array).layout
    return layout.is_contiguous and layout.alignment == FULL_ALIGNMENT


def _described(rows: Rows, value: Any) -> Any:
    if type(value) in (tuple, list):
        return tuple([_described(rows, each) for each in value])
    if not hasattr(value, "shape"):
        return _NARROW if callable(value) else 1.0 if type(value) is float else value
    dtype, shape, strides, _, address = rows.library.describe(value)
    return Description(dtype, (*map(int, shape),), (*map(int, strides),), 0, int(address % FULL_ALIGNMENT))


@lru_cache(maxsize=1024)
def _fastest(
    facts: Device,
    batch_invariant: bool,
    step: Callable[..., Any],
    ways: tuple[Way, ...],
    top_k: int,
    kinds: tuple[Any, ...],
    fixed: tuple[Any, ...],
) -> Way:
    def seconds(way: Way) -> float:
        rows = DryRows(facts)
        rows.batch_invariant = batch_invariant
        routing = route(rows, rows.empty((_TOKENS, top_k), "int32"), fixed[0].shape[0])
        varying = (
            rows.empty((_TOKENS * (top_k if at else 1), *widths), dtype)
            for at, (dtype, *widths) in enumerate(kinds)
        )
        try:
            step(rows, way, routing, *varying, *_stand_in(rows, fixed))
        except UnsupportedError:
            return inf
        return rows.seconds * (1 + _MARGIN * way.gathers)

    return min((Way(), *ways), key=seconds)


def _stand_in(rows: DryRows, value: Any) -> Any:
    if type(value) is tuple:
        return [_stand_in(rows, each) for each in value]
    if type(value) is Description:
        return rows.library.stand_in(value)
    return rows.narrow if value is _NARROW else value
