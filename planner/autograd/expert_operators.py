"""The mixture-of-experts layer as two differentiable operators.

For the backward pass they keep one large tensor, the first product's result. With two operators and not one,
its gradient can take its place, and a callable activation can run between them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.formula import gate_of
from dsl_kernels.operands import EXTRAS
from planner.autograd.activations import (
    NO_EXTRAS,
    activation_gradients,
    joined_extras,
    layout_for,
)
from planner.autograd.epilogue_layout import summed_to
from planner.autograd.float16 import narrow, roomy_type
from planner.autograd.glue import is_column_major, keep_wanted
from planner.autograd.operators import Operator, is_in_memory, replayed_operator
from planner.autograd.quantized import taking_quantized
from planner.model.errors import UnsupportedError
from planner.ops import experts
from planner.ops.adoption import adopt, rows_of
from planner.ops.checks import ROW_TYPES, check_slots, expect
from planner.ops.expert_gradients import contract_backward, expand_backward, expand_keeping
from planner.ops.experts import Routing
from planner.ops.repeats import replayed


@replayed_operator
def moe_route(expert_ids: Tensor, experts_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_slots(expert_ids, experts_count)
    return (*experts.route(rows_of(expert_ids), expert_ids, experts_count),)


@moe_route.fake
def _(inputs: Any) -> tuple[Tensor, ...]:
    ids = inputs.expert_ids
    shapes = (ids.numel(),), (inputs.experts_count + 1,), (ids.numel(),), ids.shape
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _like_weights(weights: Tensor) -> Tensor:
    """An empty gradient in the weights' memory order."""
    return (
        weights.new_empty(weights.mT.shape).mT
        if is_column_major(weights)
        else weights.new_empty(weights.shape)
    )


def _like_bias(weights: Tensor) -> Tensor:
    return weights.new_empty(weights.shape[::2], dtype=roomy_type(weights.dtype))


def _flops(slots: Tensor, weights: Tensor) -> int:
    """Of one product, as if no slot were dropped."""
    return 2 * slots.shape[0] * weights.shape[1] * weights.shape[2]


@Operator
def _moe_expand(
    x: Tensor,
    w_in: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
    invariant: bool,
    order: Tensor,
    boundaries: Tensor,
    tokens: Tensor,
    places: Tensor,
    extra0: Tensor | None,
    extra1: Tensor | None,
    extra2: Tensor | None,
    extra3: Tensor | None,
    numbers: list[float] | None,
) -> Tensor:
    name, extras = str(dtype).removeprefix("torch."), joined_extras((extra0, extra1, extra2, extra3), numbers)
    return _expand(x, w_in, bias, activation, name, invariant, extras, order, boundaries, tokens, places)


@partial(replayed, is_public=False)
def _expand(
    x: Any,
    w_in: Any,
    bias: Any,
    activation: str | None,
    dtype: str | None,
    invariant: bool,
    extras: Any,
    *sorted_slots: Any,
) -> Any:
    """With no `dtype` for the activation alone, it gives the product too."""
    routing = Routing(*sorted_slots)
    rows, x, w_in, bias, _ = adopt(x=x, w_in=w_in, bias_in=bias, expert_ids=routing.order)
    expect("x", x, ROW_TYPES, (routing.places.shape[0], "hidden"))  # a traced program may get other sizes
    rows, extras = rows.invariant_if(invariant), _resolved(extras)
    if dtype is None:
        return expand_keeping(rows, x, w_in, bias, routing, activation, extras)
    return experts.expand(rows, x, w_in, bias, routing, activation, dtype, extras)


def _resolved(extras: Any) -> list[Any]:
    return [extra.resolve_neg() if isinstance(extra, Tensor) else extra for extra in extras]


@_moe_expand.fake
def _(inputs: Any) -> Tensor:
    width = inputs.w_in.shape[2] // (2 if gate_of(inputs.activation) else 1)
    return inputs.x.new_empty((inputs.order.shape[0], width), dtype=inputs.dtype)


@Operator
def moe_expand_keeping(
    x: Tensor,
    w_in: Tensor,
    bias: Tensor | None,
    activation: str | None,
    invariant: bool,
    order: Tensor,
    boundaries: Tensor,
    tokens: Tensor,
    places: Tensor,
    extra0: Tensor | None,
    extra1: Tensor | None,
    extra2: Tensor | None,
    extra3: Tensor | None,
    numbers: list[float] | None,
) -> tuple[Tensor, Tensor]:
    """The product, and its activation."""
    extras = joined_extras((extra0, extra1, extra2, extra3), numbers)
    return _expand(x, w_in, bias, activation, None, invariant, extras, order, boundaries, tokens, places)


@moe_expand_keeping.fake
def _(inputs: Any) -> tuple[Tensor, Tensor]:
    x, slots, width = inputs.x, inputs.order.shape[0], inputs.w_in.shape[2]
    return x.new_empty((slots, width)), x.new_empty(
        (slots, width // (2 if gate_of(inputs.activation) else 1))
    )


@replayed_operator
def _moe_expand_backward(
    z_grad: Tensor, x: Tensor, w_in: Tensor, routing: list[Tensor], wanted: list[bool], invariant: bool
) -> list[Tensor]:
    return expand_backward(
        rows_of(x).invariant_if(invariant), narrow, z_grad, x, w_in, Routing(*routing), wanted
    )


@_moe_expand_backward.fake
def _(inputs: Any) -> list[Tensor]:
    x, w_in = inputs.x, inputs.w_in
    return keep_wanted((x.new_empty(x.shape), _like_weights(w_in), _like_bias(w_in)), inputs.wanted)


def _save_expansion(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, w_in, bias, ctx.activation, _, ctx.invariant, *others, ctx.numbers = inputs
    ctx.save_for_backward(x, w_in, bias if ctx.activation else None, *others)


def _save_keeping(ctx: Any, inputs: Any, output: Any) -> None:
    x, w_in, _, _, ctx.invariant, *others, _ = inputs
    ctx.activation = None
    ctx.save_for_backward(x, w_in, None, *others)


def _differentiate_expansion(ctx: Any, saved: Any, grad: Tensor, wanted: Any) -> dict[str, Tensor]:
    (x, w_in, bias, *routing), extras = saved[: -len(EXTRAS)], saved[-len(EXTRAS) :]
    of_extras = {}
    if ctx.activation:  # The program was traced without gradients, so nothing was kept.
        z = _moe_expand(x, w_in, bias, None, grad.dtype, ctx.invariant, *routing, *NO_EXTRAS)
        layout = layout_for(z, w_in, Routing(*routing).boundaries, False, ctx.activation)
        grouped = list(map(experts.by_group, extras))
        grad, found = activation_gradients(layout, z, grad, ctx.activation, grouped, ctx.numbers, wanted)
        of_extras = {name: found[name].reshape(extras[EXTRAS.index(name)].shape) for name in found}
    flags = list(wanted[:3])
    gradients = _moe_expand_backward(grad, x, w_in, routing, flags, ctx.invariant)
    return dict(zip(keep_wanted(wanted._fields[:3], flags), gradients, strict=True)) | of_extras


_moe_expand.gradient(_save_expansion, _differentiate_expansion)
_moe_expand.flops(lambda inputs: _flops(inputs.order, inputs.w_in))
moe_expand_keeping.gradient(_save_keeping, _differentiate_expansion)
moe_expand_keeping.flops(_moe_expand.flop_rule)
_moe_expand_backward.flops(lambda inputs: sum(inputs.wanted[:2]) * _flops(inputs.z_grad, inputs.w_in))


@Operator
def _moe_contract(
    z: Tensor,
    w_out: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    hidden: Tensor | None,
    activation: str | None,
    invariant: bool,
    order: Tensor,
    boundaries: Tensor,
    tokens: Tensor,
    places: Tensor,
    extra0: Tensor | None,
    extra1: Tensor | None,
    extra2: Tensor | None,
    extra3: Tensor | None,
    numbers: list[float] | None,
) -> Tensor:
    """`hidden` is the activation of z, if that is at hand."""
    extras = joined_extras((extra0, extra1, extra2, extra3), numbers)
    if hidden is not None:
        z, activation, extras = hidden, None, ()
    return _contract(
        z, w_out, bias, weights, activation, invariant, extras, order, boundaries, tokens, places
    )


@partial(replayed, is_public=False)
def _contract(
    z: Any,
    w_out: Any,
    bias: Any,
    weights: Any,
    activation: Any,
    invariant: bool,
    extras: Any,
    *sorted_slots: Any,
) -> Any:
    routing = Routing(*sorted_slots)
    rows, z, w_out, bias, weights = adopt(x=z, w_out=w_out, bias_out=bias, expert_weights=weights)
    expect("expert_weights", weights, ROW_TYPES, routing.places.shape)
    return experts.contract(
        rows.invariant_if(invariant), z, w_out, bias, weights, routing, activation, _resolved(extras)
    )


@_moe_contract.fake
def _(inputs: Any) -> Tensor:
    return inputs.w_out.new_empty((inputs.weights.shape[0], inputs.w_out.shape[2]))


@Operator
def _moe_contract_backward(
    grad: Tensor,
    z: Tensor,
    w_out: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    routing: list[Tensor],
    activation: str | None,
    wanted: list[bool],
    invariant: bool,
    extra0: Tensor | None,
    extra1: Tensor | None,
    extra2: Tensor | None,
    extra3: Tensor | None,
    numbers: list[float] | None,
) -> list[Tensor]:
    z_grad = z.new_empty(z.shape, dtype=roomy_type(z.dtype))
    given = _resolved(joined_extras((extra0, extra1, extra2, extra3), numbers))
    others = _contract_backward(
        z_grad, (grad, z, w_out, bias, weights), routing, activation, wanted, invariant, given
    )
    return [z_grad] * wanted[0] + others


@partial(replayed, is_public=False)
def _contract_backward(
    z_grad: Any,
    arrays: tuple[Any, Any, Any, Any, Any],
    routing: Any,
    activation: Any,
    wanted: Any,
    invariant: bool,
    extras: Any,
) -> list[Any]:
    """Writes `z_grad`, and returns the other gradients that are wanted."""
    rows = rows_of(z_grad).invariant_if(invariant)
    found = contract_backward(rows, narrow, *arrays, Routing(*routing), activation, wanted, z_grad, extras)
    return found[wanted[0] :]


@_moe_contract_backward.fake
def _(inputs: Any) -> list[Tensor]:
    z, w_out = inputs.z, inputs.w_out
    z_grad = z.new_empty(z.shape, dtype=roomy_type(z.dtype))
    weights_grad = z.new_empty(inputs.weights.shape, dtype=torch.promote_types(z.dtype, torch.float32))
    extra_grads = [weights_grad.new_empty(w_out.shape[:2]) for _ in EXTRAS]
    return keep_wanted(
        (z_grad, _like_weights(w_out), _like_bias(w_out), weights_grad, *extra_grads), inputs.wanted
    )


def _save_contraction(ctx: Any, inputs: Any, output: Tensor) -> None:
    z, w_out, bias, weights, _, ctx.activation, ctx.invariant, *others, ctx.numbers = inputs
    ctx.is_spent = False
    ctx.save_for_backward(z, w_out, bias, weights, *others)


def _is_last_use(z: Tensor, *others: Tensor | None) -> bool:
    """Whether this backward pass runs eagerly and frees what was saved, so that nobody can read z again."""
    tensors = [tensor for tensor in (z, *others) if tensor is not None]
    is_plain = all(is_in_memory(tensor) and not tensor.is_neg() for tensor in tensors) and z.is_contiguous()
    is_watched = torch._C._len_torch_dispatch_stack() > 0 or torch.autograd.forward_ad._current_level >= 0
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
    return is_plain and not (is_watched or torch.is_grad_enabled() or keeps_graph())


def _differentiate_contraction(ctx: Any, saved: Any, grad: Tensor, wanted: Any) -> dict[str, Tensor]:
    (z, w_out, bias, weights, *routing), extras = saved[: -len(EXTRAS)], saved[-len(EXTRAS) :]
    names = (*wanted._fields[:4], *EXTRAS)
    flags = [getattr(wanted, name) for name in names]
    if ctx.is_spent:  # PyTorch notices this itself, unless hooks hold the saved tensors.
        raise UnsupportedError(
            "an earlier backward pass failed after an inplace operation on what moe had saved; run the "
            "forward pass again, or give the first backward pass retain_graph=True"
        )
    # With no activation here, z may be what the caller's own activation returned, and so not ours to change.
    if ctx.activation is not None and _is_last_use(z, grad, w_out, bias, weights, *extras):
        ctx.is_spent = True
        torch.autograd.graph.increment_version(z)
        z = z.detach()
        arrays, given = (grad, z, w_out, bias, weights), joined_extras(extras, ctx.numbers)
        with torch._C._DisableAutocast():
            others = _contract_backward(z, arrays, routing, ctx.activation, flags, ctx.invariant, given)
        gradients = [z] * flags[0] + others
    else:
        options = ctx.activation, flags, ctx.invariant, *extras, ctx.numbers
        gradients = _moe_contract_backward(grad, z, w_out, bias, weights, routing, *options)
    found = dict(zip(keep_wanted(names, flags), gradients, strict=True))
    for name, extra in zip(EXTRAS, extras, strict=True):
        if name in found:
            found[name] = summed_to(found[name], extra.shape)
    return found


_moe_contract.gradient(_save_contraction, _differentiate_contraction)
_moe_contract.flops(lambda inputs: _flops(inputs.z, inputs.w_out))
_moe_contract_backward.flops(lambda inputs: (1 + inputs.wanted[1]) * _flops(inputs.z, inputs.w_out))

any_expand, any_contract = taking_quantized(_moe_expand, "w_in"), taking_quantized(_moe_contract, "w_out")
