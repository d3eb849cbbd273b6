"""The eager forward pass of `a @ b` with nothing more: the direct call, inside the least that autograd needs.

All that the product's operator would note is left to the backward pass, which takes that operator's rules.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from planner.autograd import eager, products
from planner.autograd.product_operator import product
from planner.checking.calls import Options
from planner.model.errors import PlannerError, UnsupportedError
from planner.running.dispatch import Dispatcher


class _Saved:
    """What the operator's rules take for a context."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


class planner_matmul_(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, dispatcher: Dispatcher, arguments: Any, others: tuple[Any, ...]
    ) -> Tensor:
        result = dispatcher.run(arguments, None, None)
        ctx.others = others
        ctx.save_for_backward(a, b)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * 5
        saved, wanted = _Saved(), (*ctx.needs_input_grad[:2], *[False] * len(ctx.others))
        # Of the result, the rule takes only the type, which its gradient shares.
        product.eager.save(saved, product.Inputs(*ctx.saved_tensors, *ctx.others), (grad, None))
        return *product.eager.differentiate(saved, grad, wanted)[:2], None, None, None  # type: ignore[arg-type]


_record = eager.recorder(planner_matmul_)


@lru_cache(maxsize=256)
def _other_inputs(options: tuple[Any, ...], dtype: torch.dtype) -> Any:
    """The operator's after a and b, or None for a call that needs more, or is wrong."""
    if Options(*options).activation is not None or dtype.itemsize == 1:
        return None
    try:
        settings = products.known_settings(options, dtype, True)
    except PlannerError:
        return None
    unset = product.Inputs(*[None] * len(product.Inputs._fields))._replace(ends=False, scale=1.0, beta=1.0)
    return (*unset[2 : -len(settings)], *settings)


def run(dispatcher: Dispatcher, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """For a call with no term, `out` or stream, which needs a gradient while `torch_is_watching` is false."""
    a, b = arguments[:2]
    if type(a) in eager.PLAIN_TYPES and type(b) in eager.PLAIN_TYPES and eager.records_unseen():
        if (dtype := a.dtype) is b.dtype and (others := _other_inputs(options, dtype)):
            try:
                return _record(a, b, dispatcher, arguments, others)
            except UnsupportedError:  # as for a tensor without memory, which the operator may serve
                pass
    return products.run(arguments, options, None)
