"""The expert layer in training: a first half that keeps its product, and the gradients of both."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

from dsl_kernels.formula import backward_of
from dsl_kernels.operands import DOT_COLUMNS
from dsl_kernels.rows.specs import accumulator
from planner.arrays.coded import Coded
from planner.model.integers import ceil_div
from planner.ops import experts
from planner.ops.checks import dtype_of
from planner.ops.expert_ways import Way, run_fastest
from planner.ops.experts import Routing, between_products, sum_slots
from planner.ops.rows import Array, Rows, Segments

# Gives float16 values for a float32 array, and the factor that they are to be multiplied by.
Narrow = Callable[[Array], tuple[Array, Array]]

_GATHERING_WAYS: Final = (Way(gathers=True),)
_ALL_WAYS: Final = (*_GATHERING_WAYS, Way(fuses=True), Way(fuses=True, gathers=True))


def rehearse(
    rows: Any,
    x: Array,
    w_in: Array,
    w_out: Array,
    expert_ids: Array,
    weights: Array,
    bias_in: Array,
    bias_out: Array,
    activation: Any,
    wanted: Sequence[bool],
    extras: Sequence[Any] = (),
) -> None:
    """The halves in the order that autograd runs them. `wanted` has a flag for each array and extra."""
    first = wanted[0], wanted[1], wanted[5]
    second = any(first), wanted[2], wanted[6], wanted[4], *wanted[7:]
    routing, hidden, late = experts.route(rows, expert_ids, w_in.shape[0]), None, None
    if callable(activation):
        before = experts.expand(rows, x, w_in, bias_in, routing, None, dtype_of(x))
        z = activation(before)
    elif not any((*first, *wanted[7:])):
        z = before = experts.expand(rows, x, w_in, bias_in, routing, activation, between_products(x), extras)
        extras = ()
    elif activation and between_products(x) == dtype_of(x) and not isinstance(w_in, Coded):
        before, hidden = expand_keeping(rows, x, w_in, bias_in, routing, activation, extras)
        z, late = before, activation
    else:
        z = before = experts.expand(rows, x, w_in, bias_in, routing, None, between_products(x))
        late = activation
    if hidden is None:
        out = experts.contract(rows, z, w_out, bias_out, weights, routing, late, extras)
    else:
        out = experts.contract(rows, hidden, w_out, bias_out, weights, routing, None)
    w_in, w_out = _expanded(rows, w_in), _expanded(rows, w_out)
    if any(second):
        z_grad = rows.empty(z.shape, between_products(z))
        contract_backward(
            rows, rows.narrow, out, z, w_out, bias_out, weights, routing, late, second, z_grad, extras
        )
    expand_backward(rows, rows.narrow, before, x, w_in, routing, first)


def _expanded(rows: Rows, weights: Array) -> Array:
    """An empty array like the one that a backward pass makes of quantised weights."""
    if not isinstance(weights, Coded):
        return weights
    if weights.is_column_major:
        return rows.empty(weights.mT.shape, dtype_of(weights)).mT
    return rows.empty(weights.shape, dtype_of(weights))


def expand_keeping(
    rows: Rows, x: Array, w_in: Array, bias: Array, routing: Routing, activation: str | None, extras: Any
) -> tuple[Array, Array]:
    """The first product z, and its activation."""
    return run_fastest(rows, _expand, (Way(fuses=True),), routing, x, (), w_in, bias, activation, extras)


def _expand(
    rows: Rows, way: Way, routing: Routing, x: Array, w_in: Array, bias: Array, activation: Any, extras: Any
) -> tuple[Array, Array]:
    dtype = dtype_of(x)
    if way.fuses:
        z = rows.empty((routing.order.shape[0], w_in.shape[2]), dtype)
        return z, experts.expand(rows, x, w_in, bias, routing, activation, dtype, extras, z)
    z = experts.expand(rows, x, w_in, bias, routing, None, dtype)
    return z, rows.activate(z, activation, dtype, experts.by_slot(rows, extras, routing))


def expand_backward(
    rows: Rows, narrow: Narrow, z_grad: Array, x: Array, w_in: Array, routing: Routing, wanted: Sequence[bool]
) -> list[Array]:
    """Those that are wanted among the gradients of x, w_in and the bias."""
    gradients = []
    operand, scale = _as_operand(narrow, z_grad, w_in)
    if wanted[0]:
        slots = rows.multiply(operand, w_in.mT, routing.boundaries, between_products(x), alpha=scale)
        gradients.append(sum_slots(rows, slots, routing, dtype_of(x)))
        del slots
    if wanted[1]:
        gradients.append(
            run_fastest(rows, _w_in_gradient, (Way(gathers=True),), routing, x, [operand], w_in, scale)
        )
    if wanted[2]:
        gradients.append(
            rows.reduce(_roomy(rows, z_grad), Segments(w_in.shape[0], routing.boundaries), uneven=True)
        )
    return gradients


def _w_in_gradient(
    rows: Rows, way: Way, routing: Routing, x: Array, z_grad: Array, w_in: Array, scale: Array
) -> Array:
    x, index = _by_slot(rows, way, x, routing)
    return _weight_gradient(rows, routing, x, index, z_grad, scale, _is_column_major(rows, w_in))


def contract_backward(
    rows: Rows,
    narrow: Narrow,
    grad: Array,
    z: Array,
    w_out: Array,
    bias: Array,
    weights: Array,
    routing: Routing,
    activation: str | None,
    wanted: Sequence[bool],
    z_grad: Array,
    extras: Sequence[Any] = (),
) -> list[Array]:
    """Those that are wanted among the gradients of z, w_out, the bias, the routing weights and the extras.

    An extra's has a row for each expert, and a column for each of the activation's.

    That of z is written to `z_grad`, which may be z. The second product's result is not needed: a routing
    weight's gradient, grad . (hidden @ w_out), is also (grad @ w_out.T) . hidden, and both are at hand.
    """
    ways = _GATHERING_WAYS if any(wanted[4:]) else _ALL_WAYS  # An extra's gradient needs every element's.
    grad, slot_weights = rows.contiguous(grad), rows.take(rows.flat(weights), routing.order)
    options = activation, extras, wanted, narrow
    gradients, weights_grad, extra_grads = run_fastest(
        rows, _contract_backward, ways, routing, grad, (z, z_grad, slot_weights), w_out, *options
    )
    if wanted[3]:
        if bias is not None:
            owners = rows.owners(Segments(w_out.shape[0], routing.boundaries), z.shape[0])
            rows.add_to(weights_grad, rows.dot(grad, routing.tokens, bias, owners, dtype_of(weights_grad)))
        gradients.append(rows.take(weights_grad, routing.places.reshape(-1)).reshape(weights.shape))
    return gradients + extra_grads


def _contract_backward(
    rows: Rows,
    way: Way,
    routing: Routing,
    grad: Array,
    z: Array,
    z_grad: Array,
    slot_weights: Array,
    w_out: Array,
    activation: str | None,
    extras: Sequence[Any],
    wanted: Sequence[bool],
    narrow: Narrow,
) -> tuple[list[Array], Array, list[Array]]:
    """The first three's gradients, if wanted; the slots' weights', less the bias's share; and the extras'."""
    by_expert, (slots, _) = Segments(w_out.shape[0], routing.boundaries), z.shape
    grad, index = _by_slot(rows, way, grad, routing)
    multiply = partial(
        rows.multiply, grad, w_out.mT, routing.boundaries, between_products(w_out), index=index
    )
    if way.fuses:
        dots = rows.empty((slots, blocks := ceil_div(w_out.shape[1], DOT_COLUMNS)), "float32")
        terms = {"row_scale": slot_weights, "kept": z, "wide_out": z_grad, "dots": dots}
        hidden = multiply(activation=backward_of(activation), **terms, **experts.as_terms(extras))
        weights_grad = rows.reduce(dots.reshape(-1, 1), Segments(slots, length=blocks)).reshape(slots)
        extra_grads = []
        del dots, terms
    else:
        # `hidden` goes in as the gradient of the activation, and comes out as the weighted activation.
        hidden = multiply()
        wide = accumulator(dtype_of(z), dtype_of(hidden))
        shares = {at: rows.empty(hidden.shape, wide) for at, is_wanted in enumerate(wanted[4:]) if is_wanted}
        extras = experts.by_slot(rows, extras, routing)
        weights_grad = rows.activate_backward(z, hidden, activation, z_grad, slot_weights, extras, shares)
        extra_grads = [rows.reduce(shares.pop(at), by_expert, uneven=True) for at in list(shares)]
    gradients = [z_grad] if wanted[0] else []
    if wanted[1]:
        hidden, scale = _as_operand(narrow, hidden, w_out)
        by_columns = not _is_column_major(rows, w_out)
        gradients.append(_weight_gradient(rows, routing, grad, index, hidden, scale, by_columns).mT)
    if wanted[2]:
        gradients.append(
            rows.reduce(_roomy(rows, grad), by_expert, indices=index, weights=slot_weights, uneven=True)
        )
    return gradients, weights_grad, extra_grads


def _by_slot(rows: Rows, way: Way, tokens: Array, routing: Routing) -> tuple[Array, Array]:
    """Each slot's token, as an array and the index, if any, by which to take its rows."""
    return (tokens, routing.tokens) if way.gathers else (rows.gather(tokens, routing.tokens), None)


def _roomy(rows: Rows, array: Array) -> Array:
    return rows.cast(array, between_products(array))


def _as_operand(narrow: Narrow, values: Array, weights: Array) -> tuple[Array, Array]:
    """In the weights' type, and the factor that its products then need."""
    return (values, None) if values.dtype == weights.dtype else narrow(values)


def _is_column_major(rows: Rows, weights: Array) -> bool:
    """A gradient has the memory order of its weights, so that an optimiser needs no copy."""
    _, row_stride, column_stride = rows.strides(weights)
    return row_stride < column_stride


def _weight_gradient(
    rows: Rows, routing: Routing, tokens: Array, index: Array, other: Array, scale: Array, by_columns: bool
) -> Array:
    """tokens[index].T @ other, for each expert."""
    if by_columns and index is None:
        return rows.multiply(other.T, tokens, routing.boundaries, alpha=scale).mT
    shape = routing.boundaries.shape[0] - 1, other.shape[1], tokens.shape[1]
    out = rows.empty(shape, dtype_of(tokens)).mT if by_columns else None
    return rows.multiply(tokens.T, other, routing.boundaries, alpha=scale, index=index, out=out)
