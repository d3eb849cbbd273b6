"""The mixture-of-experts layer as two differentiable operators.

For the backward pass they keep one large tensor, the first product's result. With two operators and not one,
its gradient can take its place, and a callable activation can run between them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.formula import GATES
from planner.autograd.float16 import narrow, roomy_type
from planner.autograd.glue import autocast, call, is_column_major, keep_wanted, needs_gradient
from planner.autograd.operators import Operator, is_in_memory, replayed_operator
from planner.autograd.product_operator import activation_backward
from planner.model.errors import UnsupportedError
from planner.ops import ahead, experts
from planner.ops.adoption import adopt, rows_of
from planner.ops.checks import ROW_TYPES, check_activated, check_experts, check_slots, dtype_of, expect
from planner.ops.expert_gradients import contract_backward, expand_backward, rehearse
from planner.ops.experts import Routing
from planner.ops.repeats import replayed

_BY_TOKEN = dict.fromkeys(("x", "expert_ids", "expert_weights", "result"), "t-")


def moe(tensors: dict[str, Any], activation: Any, invariant: bool) -> Tensor:
    tensors = {**tensors, **{name: autocast(tensors[name]) for name in ("x", "w_in", "w_out")}}
    # A callable's own parameters would get only their rank's share of the gradient.
    layer = partial(_layer, activation, invariant)
    return call(layer, tensors, axes=lambda: {} if callable(activation) else _BY_TOKEN)[0]


def _layer(
    activation: Any,
    invariant: bool,
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    bias_in: Tensor | None,
    bias_out: Tensor | None,
) -> list[Tensor]:
    check_experts(x, w_in, w_out, expert_ids, expert_weights, activation, bias_in, bias_out)
    if dtype_of(expert_weights) not in ROW_TYPES:
        expert_weights = expert_weights.float()
    _build_ahead((x, w_in, w_out, expert_ids, expert_weights, bias_in, bias_out), activation, invariant)
    routing, roomy = _moe_route(expert_ids, w_in.shape[0]), roomy_type(x.dtype)
    if callable(activation):
        before = _moe_expand(x, w_in, bias_in, None, x.dtype, invariant, *routing)
        z, late = activation(before), None
        check_activated(z, before, w_out)
        z = z if z.dtype == x.dtype else z.to(roomy)
    else:
        early, late = (None, activation) if needs_gradient((x, w_in, bias_in)) else (activation, None)
        z = _moe_expand(x, w_in, bias_in, early, roomy, invariant, *routing)
    return [_moe_contract(z, w_out, bias_out, expert_weights, late, invariant, *routing)]


def _build_ahead(tensors: tuple[Any, ...], activation: Any, invariant: bool) -> None:
    """Not while a program is traced: its tensors have no memory, and its sizes may be symbols."""
    if all(each is None or (is_in_memory(each) and each.is_cuda) for each in tensors):
        if not torch.jit.is_tracing():
            wanted = tuple(
                each is not None and each.requires_grad and torch.is_grad_enabled() for each in tensors
            )
            ahead.build_once(
                rows_of(tensors[0]).invariant_if(invariant), rehearse, tensors, activation, wanted
            )


@replayed_operator
def _moe_route(expert_ids: Tensor, experts_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_slots(expert_ids, experts_count)
    return (*experts.route(rows_of(expert_ids), expert_ids, experts_count),)


@_moe_route.fake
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
) -> Tensor:
    name = str(dtype).removeprefix("torch.")
    return _expand(x, w_in, bias, activation, name, invariant, order, boundaries, tokens, places)


@partial(replayed, is_public=False)
def _expand(
    x: Any, w_in: Any, bias: Any, activation: str | None, dtype: str, invariant: bool, *sorted_slots: Any
) -> Any:
    routing = Routing(*sorted_slots)
    rows, x, w_in, bias, _ = adopt(x=x, w_in=w_in, bias_in=bias, expert_ids=routing.order)
    expect("x", x, ROW_TYPES, (routing.places.shape[0], "hidden"))  # a traced program may get other sizes
    return experts.expand(rows.invariant_if(invariant), x, w_in, bias, routing, activation, dtype)


@_moe_expand.fake
def _(inputs: Any) -> Tensor:
    width = inputs.w_in.shape[2] // (2 if inputs.activation in GATES else 1)
    return inputs.x.new_empty((inputs.order.shape[0], width), dtype=inputs.dtype)


@Operator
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
    x, w_in, bias, ctx.activation, _, ctx.invariant, *routing = inputs
    ctx.save_for_backward(x, w_in, bias if ctx.activation else None, *routing)


def _differentiate_expansion(ctx: Any, saved: Any, grad: Tensor, wanted: Any) -> dict[str, Tensor]:
    x, w_in, bias, *routing = saved
    if ctx.activation:  # The program was traced without gradients, so nothing was kept.
        grad = activation_backward(
            _moe_expand(x, w_in, bias, None, grad.dtype, ctx.invariant, *routing), grad, ctx.activation
        )
    flags = list(wanted[:3])
    gradients = _moe_expand_backward(grad, x, w_in, routing, flags, ctx.invariant)
    return dict(zip(keep_wanted(wanted._fields[:3], flags), gradients, strict=True))


_moe_expand.gradient(_save_expansion, _differentiate_expansion)
_moe_expand.flops(lambda inputs: _flops(inputs.order, inputs.w_in))
_moe_expand_backward.flops(lambda inputs: sum(inputs.wanted[:2]) * _flops(inputs.z_grad, inputs.w_in))


@replayed_operator
def _moe_contract(
    z: Tensor,
    w_out: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    activation: str | None,
    invariant: bool,
    order: Tensor,
    boundaries: Tensor,
    tokens: Tensor,
    places: Tensor,
) -> Tensor:
    rows, z, w_out, bias, weights = adopt(x=z, w_out=w_out, bias_out=bias, expert_weights=weights)
    expect("expert_weights", weights, ROW_TYPES, places.shape)
    return experts.contract(
        rows.invariant_if(invariant),
        z,
        w_out,
        bias,
        weights,
        Routing(order, boundaries, tokens, places),
        activation,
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
) -> list[Tensor]:
    rows = rows_of(z).invariant_if(invariant)
    z_grad = z.new_empty(z.shape, dtype=roomy_type(z.dtype))
    return contract_backward(
        rows, narrow, grad, z, w_out, bias, weights, Routing(*routing), activation, wanted, z_grad
    )


@_moe_contract_backward.fake
def _(inputs: Any) -> list[Tensor]:
    z, w_out = inputs.z, inputs.w_out
    z_grad = z.new_empty(z.shape, dtype=roomy_type(z.dtype))
    weights_grad = z.new_empty(inputs.weights.shape, dtype=torch.promote_types(z.dtype, torch.float32))
    return keep_wanted((z_grad, _like_weights(w_out), _like_bias(w_out), weights_grad), inputs.wanted)


def _save_contraction(ctx: Any, inputs: Any, output: Tensor) -> None:
    z, w_out, bias, weights, ctx.activation, ctx.invariant, *routing = inputs
    ctx.is_spent = False
    ctx.save_for_backward(z, w_out, bias, weights, *routing)


def _is_last_use(z: Tensor, *others: Tensor | None) -> bool:
    """Whether this backward pass runs eagerly and frees what was saved, so that nobody can read z again."""
    tensors = [tensor for tensor in (z, *others) if tensor is not None]
    is_plain = all(is_in_memory(tensor) and not tensor.is_neg() for tensor in tensors) and z.is_contiguous()
    is_watched = torch._C._len_torch_dispatch_stack() > 0 or torch.autograd.forward_ad._current_level >= 0
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
    return is_plain and not (is_watched or torch.is_grad_enabled() or keeps_graph())


def _differentiate_contraction(ctx: Any, saved: Any, grad: Tensor, wanted: Any) -> dict[str, Tensor]:
    z, w_out, bias, weights, *routing = saved
    flags = list(wanted[:4])
    if ctx.is_spent:  # PyTorch notices this itself, unless hooks hold the saved tensors.
        raise UnsupportedError(
            "an earlier backward pass failed after an inplace operation on what moe had saved; run the "
            "forward pass again, or give the first backward pass retain_graph=True"
        )
    # With no activation here, z may be what the caller's own activation returned, and so not ours to change.
    if ctx.activation is not None and _is_last_use(z, grad, w_out, bias, weights):
        ctx.is_spent = True
        torch.autograd.graph.increment_version(z)
        z, rows = z.detach(), rows_of(z).invariant_if(ctx.invariant)
        with torch._C._DisableAutocast():
            gradients = contract_backward(
                rows, narrow, grad, z, w_out, bias, weights, Routing(*routing), ctx.activation, flags, z
            )
    else:
        gradients = _moe_contract_backward(
            grad, z, w_out, bias, weights, routing, ctx.activation, flags, ctx.invariant
        )
    return dict(zip(keep_wanted(wanted._fields[:4], flags), gradients, strict=True))


_moe_contract.gradient(_save_contraction, _differentiate_contraction)
_moe_contract.flops(lambda inputs: _flops(inputs.z, inputs.w_out))
_moe_contract_backward.flops(lambda inputs: (1 + inputs.wanted[1]) * _flops(inputs.z, inputs.w_out))
