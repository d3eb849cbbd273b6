"""The gradients of the expert layer's two halves."""

from collections.abc import Callable, Sequence
from typing import Any

from dsl_kernels.rows.specs import accumulator
from planner.ops import experts
from planner.ops.checks import dtype_of
from planner.ops.experts import Routing, between_products, sum_slots
from planner.ops.rows import Array, Rows, Segments

# Gives float16 values for a float32 array, and the factor that they are to be multiplied by.
Narrow = Callable[[Array], tuple[Array, Array]]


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
    routing = experts.route(rows, expert_ids, w_in.shape[0])
    if callable(activation):
        before = experts.expand(rows, x, w_in, bias_in, routing, None, dtype_of(x))
        z, late = activation(before), None
    else:
        early, late = (None, activation) if any((*first, *wanted[7:])) else (activation, None)
        own, extras = ((), extras) if late else (extras, ())
        z = before = experts.expand(rows, x, w_in, bias_in, routing, early, between_products(x), own)
    out = experts.contract(rows, z, w_out, bias_out, weights, routing, late, extras)
    if any(second):
        z_grad = rows.empty(z.shape, between_products(z))
        contract_backward(
            rows, rows.narrow, out, z, w_out, bias_out, weights, routing, late, second, z_grad, extras
        )
    expand_backward(rows, rows.narrow, before, x, w_in, routing, first)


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
            _weight_gradient(rows, w_in, rows.gather(x, routing.tokens), operand, scale, routing)
        )
    if wanted[2]:
        gradients.append(
            rows.reduce(_roomy(rows, z_grad), Segments(w_in.shape[0], routing.boundaries), uneven=True)
        )
    return gradients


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
    by_expert = Segments(w_out.shape[0], routing.boundaries)
    slot_grad = rows.gather(rows.contiguous(grad), routing.tokens)
    slot_weights = rows.take(rows.flat(weights), routing.order)
    hidden = rows.multiply(slot_grad, w_out.mT, routing.boundaries, between_products(w_out))
    # `hidden` goes in as the gradient of the activation, and comes out as the weighted activation.
    wide = accumulator(dtype_of(z), dtype_of(hidden))
    shares = {at: rows.empty(hidden.shape, wide) for at, is_wanted in enumerate(wanted[4:]) if is_wanted}
    extras = experts.by_slot(rows, extras, routing)
    weights_grad = rows.activate_backward(z, hidden, activation, z_grad, slot_weights, extras, shares)
    extra_grads = [rows.reduce(shares.pop(at), by_expert, uneven=True) for at in list(shares)]
    gradients = [z_grad] if wanted[0] else []
    if wanted[1]:
        hidden, scale = _as_operand(narrow, hidden, w_out)
        gradients.append(_weight_gradient(rows, w_out, hidden, slot_grad, scale, routing))
    if wanted[2]:
        gradients.append(rows.reduce(_roomy(rows, slot_grad), by_expert, weights=slot_weights, uneven=True))
    if wanted[3]:
        if bias is not None:
            owners = rows.owners(by_expert, z.shape[0])
            rows.add_to(weights_grad, rows.dot(grad, routing.tokens, bias, owners, dtype_of(weights_grad)))
        gradients.append(rows.take(weights_grad, routing.places.reshape(-1)).reshape(weights.shape))
    return gradients + extra_grads


def _roomy(rows: Rows, array: Array) -> Array:
    return rows.cast(array, between_products(array))


def _as_operand(narrow: Narrow, values: Array, weights: Array) -> tuple[Array, Array]:
    """In the weights' type, and the factor that its products then need."""
    return (values, None) if values.dtype == weights.dtype else narrow(values)


def _weight_gradient(
    rows: Rows, weights: Array, inputs: Array, grad: Array, scale: Array, routing: Routing
) -> Array:
    """In the memory order of the weights, so that an optimiser needs no copy."""
    _, row_stride, column_stride = rows.strides(weights)
    if row_stride < column_stride:
        return rows.multiply(grad.T, inputs, routing.boundaries, alpha=scale).mT
    return rows.multiply(inputs.T, grad, routing.boundaries, alpha=scale)
