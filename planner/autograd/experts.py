"""The mixture-of-experts layer under autograd: its checks, and which operators it runs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.operands import EXTRAS
from planner.arrays.coded import Coded, standing_for
from planner.autograd.activations import (
    NO_EXTRAS,
    joined_extras,
    split_extras,
)
from planner.autograd.expert_operators import any_contract, any_expand, moe_expand_keeping, moe_route
from planner.autograd.float16 import roomy_type
from planner.autograd.glue import autocast, call, needs_gradient
from planner.autograd.operators import is_in_memory
from planner.model.errors import InvalidProblemError
from planner.ops import ahead
from planner.ops.adoption import rows_of
from planner.ops.checks import ROW_TYPES, check_activated, check_experts, dtype_of
from planner.ops.expert_gradients import rehearse

_BY_TOKEN = dict.fromkeys(("x", "expert_ids", "expert_weights", "result"), "t-")


def moe(tensors: dict[str, Any], activation: Any, named: dict[str, Any], invariant: bool) -> Tensor:
    extras, numbers = split_extras(named)
    tensors = {**tensors, **{name: autocast(tensors[name]) for name in ("x", "w_in", "w_out")}, **extras}
    # A callable's own parameters would get only their rank's share of the gradient.
    axes = {} if callable(activation) else _BY_TOKEN
    return call(partial(_layer, activation, invariant, numbers), tensors, axes=lambda: axes)[0]


def _layer(
    activation: Any,
    invariant: bool,
    numbers: list[float] | None,
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    bias_in: Tensor | None,
    bias_out: Tensor | None,
    **named: Tensor | None,
) -> list[Tensor]:
    tensors = [named[name] for name in EXTRAS]
    extras = joined_extras(tensors, numbers)
    w_in, w_out = standing_for(w_in, x.dtype), standing_for(w_out, x.dtype)
    check_experts(x, w_in, w_out, expert_ids, expert_weights, activation, bias_in, bias_out, extras)
    _require_beside(x, tensors)
    if dtype_of(expert_weights) not in ROW_TYPES:
        expert_weights = expert_weights.float()
    _build_ahead(
        (x, w_in, w_out, expert_ids, expert_weights, bias_in, bias_out), activation, invariant, extras
    )
    routing, roomy = moe_route(expert_ids, w_in.shape[0]), roomy_type(x.dtype)
    if callable(activation):
        before = any_expand(x, w_in, bias_in, None, x.dtype, invariant, *routing, *NO_EXTRAS)
        z = activation(before)
        check_activated(z, before, w_out)
        z = z if z.dtype == x.dtype else z.to(roomy)
    elif needs_gradient((x, w_in, bias_in, *tensors)):
        if activation and roomy == x.dtype and not isinstance(w_in, Coded):
            z, hidden = moe_expand_keeping(
                x, w_in, bias_in, activation, invariant, *routing, *tensors, numbers
            )
            hidden = hidden.detach()  # The second half differentiates the activation.
        else:
            z, hidden = any_expand(x, w_in, bias_in, None, roomy, invariant, *routing, *NO_EXTRAS), None
        options = activation, invariant, *routing, *tensors, numbers
        return [any_contract(z, w_out, bias_out, expert_weights, hidden, *options)]
    else:
        z = any_expand(x, w_in, bias_in, activation, roomy, invariant, *routing, *tensors, numbers)
    return [any_contract(z, w_out, bias_out, expert_weights, None, None, invariant, *routing, *NO_EXTRAS)]


def _require_beside(x: Tensor, extras: list[Tensor | None]) -> None:
    for at, extra in enumerate(extras):
        if extra is not None and extra.device != x.device:
            raise InvalidProblemError(
                f"extras[{at}] is on {extra.device} and x on {x.device}; use one device"
            )


def _build_ahead(tensors: tuple[Any, ...], activation: Any, invariant: bool, extras: tuple[Any, ...]) -> None:
    """Not while a program is traced: its tensors have no memory, and its sizes may be symbols."""
    given = (*tensors, *[extra if isinstance(extra, Tensor) else None for extra in extras])
    held = [part for each in given for part in (each.arrays if isinstance(each, Coded) else [each])]
    if all(each is None or (is_in_memory(each) and each.is_cuda) for each in held):
        if not torch.jit.is_tracing():
            wanted = tuple(
                isinstance(each, Tensor) and each.requires_grad and torch.is_grad_enabled() for each in given
            )
            ahead.build_once(
                rows_of(tensors[0]).invariant_if(invariant),
                rehearse,
                tensors,
                activation,
                wanted,
                extras=extras,
            )
