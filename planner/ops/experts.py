"""The mixture-of-experts layer, in two halves.

A slot is one of a token's top_k choices. `route` sorts the slots by expert, `expand` multiplies each slot's
token by its expert's first matrix, and `contract` multiplies by the second and sums each token's slots.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dsl_kernels.operands import EXTRAS
from dsl_kernels.quantized.specs import TOKEN_BLOCK, TOKEN_FORMAT
from planner.arrays import HOST_INDEX
from planner.arrays.coded import Coded, standing_for
from planner.checking.calls import as_number
from planner.checking.element_types import require_fp8
from planner.model.errors import InvalidProblemError
from planner.model.integers import ceil_div
from planner.ops import ahead, few, handover
from planner.ops.adoption import adopt
from planner.ops.checks import ROW_TYPES, check_activated, check_experts, dtype_of
from planner.ops.device_rows import DeviceRows
from planner.ops.rows import Array, Rows, Segments


class Routing(NamedTuple):
    """Slots in the order of their experts. Dropped slots come last, past every expert's boundaries."""

    order: Array  # the slot at each sorted place
    boundaries: Array  # of each expert's places
    tokens: Array  # the token at each sorted place
    places: Array  # (tokens, top_k): the sorted place of each slot, or -1 if it is dropped


def layer(arrays: dict[str, Array], activation: Any, named: dict[str, Any], batch_invariant: bool) -> Array:
    """`named` has the activation's extras."""
    numbers = [as_number(extra) for extra in named.values()]
    held = {f"extras[{at}]": None if type(numbers[at]) is float else x for at, x in enumerate(named.values())}
    rows, x, w_in, w_out, expert_ids, expert_weights, bias_in, bias_out, *adopted = adopt(**arrays, **held)
    rows = rows.invariant_if(batch_invariant)
    extras = tuple([numbers[at] if array is None else array for at, array in enumerate(adopted)])
    w_in, w_out = standing_for(w_in, x.dtype), standing_for(w_out, x.dtype)
    check_experts(x, w_in, w_out, expert_ids, expert_weights, activation, bias_in, bias_out, extras)
    if dtype_of(expert_weights) not in ROW_TYPES:
        expert_weights = rows.cast(expert_weights, "float32")
    checked = x, w_in, w_out, expert_ids, expert_weights, bias_in, bias_out
    ahead.build_once(rows, forward, checked, activation, extras=extras)
    return forward(rows, *checked, activation, extras=extras)


def with_precision(name: str, weights: Array, precision: Any) -> Array:
    """The weights carry it through the layer's operators to its two products. Gradients do not see it."""
    if precision == "strict":
        return weights
    if precision != "fp8":
        raise InvalidProblemError(f"precision is {precision!r}; give 'strict' or 'fp8'")
    require_fp8(name, weights.format if isinstance(weights, Coded) else None)
    return weights._of(weights.arrays, weights.format.with_precision(precision), weights.dtype)


def forward(
    rows: Rows,
    x: Array,
    w_in: Array,
    w_out: Array,
    expert_ids: Array,
    expert_weights: Array,
    bias_in: Array,
    bias_out: Array,
    activation: Any,
    quantises: bool | None = None,
    extras: Sequence[Any] = (),
) -> Array:
    """`quantises` says whether the first product does so for the second. None takes the faster way."""
    if (
        isinstance(rows, DeviceRows)
        and not callable(activation)
        and few.serves(rows, x, w_in, w_out, expert_ids)
    ):
        slots = expert_ids, expert_weights
        return few.layer(
            rows, x, w_in, w_out, *slots, activation, bias_in, bias_out, between_products(x), extras
        )
    if quantises is None and not callable(activation):
        arrays = x, w_in, w_out, expert_ids, expert_weights, bias_in, bias_out
        quantises = handover.is_quantised(rows, forward, arrays, activation, extras)
    routing = route(rows, expert_ids, w_in.shape[0])
    if callable(activation):
        before = expand(rows, x, w_in, bias_in, routing, None, dtype_of(x))
        hidden = activation(before)
        check_activated(hidden, before, w_out)
        hidden = hidden if hidden.dtype == x.dtype else rows.cast(hidden, between_products(x))
    elif quantises:
        scales = rows.empty((routing.order.shape[0], ceil_div(w_out.shape[1], TOKEN_BLOCK)), "float32")
        codes = expand(rows, x, w_in, bias_in, routing, activation, "uint8", extras, scales=scales)
        hidden = Coded((codes, scales, None, None), TOKEN_FORMAT, x.dtype)
    else:
        hidden = expand(rows, x, w_in, bias_in, routing, activation, between_products(x), extras)
    return contract(rows, hidden, w_out, bias_out, expert_weights, routing, None)


def route(rows: Rows, expert_ids: Array, experts: int) -> Routing:
    order, boundaries, tokens, places = rows.sort(
        rows.flat(expert_ids), experts, divisor=max(expert_ids.shape[1], 1)
    )
    return Routing(order, boundaries, tokens, places.reshape(expert_ids.shape))


def between_products(like: Array) -> str:
    """The type of intermediates. float16 cannot hold all that a later factor or sum brings back in range."""
    return "float32" if dtype_of(like) == "float16" else dtype_of(like)


def expand(
    rows: Rows,
    x: Array,
    w_in: Array,
    bias: Array,
    routing: Routing,
    activation: str | None,
    dtype: str,
    extras: Sequence[Any] = (),
    z: Array = None,
    scales: Array = None,
) -> Array:
    """Only some routes can write the activation's input to `z`, or quantise the result with `scales`."""
    index = routing.tokens
    if rows.device == HOST_INDEX:  # The product may still go to a GPU, with only the rows that it needs.
        x, index = rows.gather(x, index), None
    terms = {"index": index, "bias": bias, "wide_out": z, **as_terms(extras)}
    terms |= {} if scales is None else {"out_scales": scales}
    return rows.multiply(x, w_in, routing.boundaries, dtype, activation=activation, **terms)


def as_terms(extras: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(EXTRAS, map(by_group, extras), strict=False))


def by_group(extra: Any) -> Any:
    """One of the layer's extras, as a grouped product takes it."""
    return extra[:, None] if getattr(extra, "ndim", 0) == 2 else extra


def by_slot(rows: Rows, extras: Sequence[Any], routing: Routing) -> list[Any]:
    """The layer's extras, as the row kernels take them."""
    varies = [getattr(extra, "ndim", 0) == 2 and extra.shape[0] > 1 for extra in extras]
    if not any(varies):
        return list(extras)
    owners = rows.owners(
        Segments(routing.boundaries.shape[0] - 1, routing.boundaries), routing.order.shape[0]
    )
    return [rows.gather(extra, owners) if varies[at] else extra for at, extra in enumerate(extras)]


def contract(
    rows: Rows,
    z: Array,
    w_out: Array,
    bias: Array,
    weights: Array,
    routing: Routing,
    activation: str | None,
    extras: Sequence[Any] = (),
) -> Array:
    """`activation` is applied to z first, where `expand` has not done so."""
    extras = extras and by_slot(rows, extras, routing)
    if dtype_of(z) == dtype_of(w_out):
        hidden, scales = z if activation is None else rows.activate(z, activation, dtype_of(z), extras), None
    else:
        hidden, scales = rows.activate_to_float16(z, activation, extras)
    outputs = rows.multiply(
        hidden, w_out, routing.boundaries, between_products(w_out), bias=bias, row_scale=scales
    )
    del hidden, extras
    return sum_slots(rows, outputs, routing, dtype_of(w_out), rows.flat(weights))


def sum_slots(rows: Rows, slots: Array, routing: Routing, dtype: str, weights: Array = None) -> Array:
    tokens, top_k = routing.places.shape
    sums = rows.reduce(
        slots, Segments(tokens, length=top_k), indices=routing.places.reshape(-1), weights=weights
    )
    return sums if dtype_of(sums) == dtype else rows.activate(sums, None, dtype)
