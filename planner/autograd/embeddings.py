"""The embeddings as differentiable operators."""

from typing import Any

import torch
from torch import Tensor

from planner.autograd.glue import call, keep_wanted
from planner.autograd.operators import InPlaceOperator, replayed_operator
from planner.ops import embeddings
from planner.ops.adoption import adopt
from planner.ops.checks import (
    NO_PADDING,
    check_bag_gradient,
    check_bags,
    check_lookup,
    check_lookup_gradient,
    expect_maximum,
)


def embedding(weight: Tensor, indices: Tensor, padding_idx: int | None, skips: bool, out: Any) -> Tensor:
    def compute(weight: Tensor, indices: Tensor) -> list[Tensor]:
        return [_embedding(weight, indices, _padding_row(weight, indices, padding_idx), skips)]

    axes = {"weight": "d", "indices": "bt", "result": "btd"}
    return _delivered(call(compute, {"weight": weight, "indices": indices}, out, lambda: axes), out)[0]


def embedding_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, padding_idx: int | None, skips: bool, c: Any, out: Any
) -> Tensor:
    def compute(weight: Tensor, grad: Tensor, indices: Tensor, c: Any) -> list[Tensor]:
        padding_row = _padding_row(weight, indices, padding_idx)
        check_lookup_gradient(grad, weight, indices, c)
        if c is not None and c is out:
            _add_embedding_gradient(c, grad, indices, padding_row, skips)
            return [c]
        return [_embedding_backward(grad, indices, weight.shape[0], padding_row, skips, c)]

    tensors = {"weight": _detached(weight), "grad": grad, "indices": indices, "c": c}
    return _delivered(call(compute, tensors, out), out)[0]


def bags(
    tensors: dict[str, Any],
    mode: str,
    padding_idx: int | None,
    include_last_offset: bool,
    skips: bool,
    return_rows: bool,
    out: Any,
) -> list[Tensor]:
    def compute(weight: Tensor, indices: Tensor, offsets: Any, per_sample_weights: Any) -> list[Tensor]:
        flags = _padding_row(weight, indices, padding_idx), include_last_offset, skips
        check_bags(indices, offsets, mode, per_sample_weights, include_last_offset)
        if not return_rows:
            return [_embedding_bag(weight, indices, offsets, mode, per_sample_weights, *flags)]
        expect_maximum("return_rows=True", mode)
        return list(_embedding_bag_maxima(weight, indices, offsets, *flags))

    return _delivered(call(compute, tensors, out), out)


def bag_gradients(
    tensors: dict[str, Any],
    mode: str,
    padding_idx: int | None,
    include_last_offset: bool,
    skips: bool,
    out: Any,
) -> list[Tensor]:
    def compute(
        weight: Tensor,
        indices: Tensor,
        offsets: Any,
        per_sample_weights: Any,
        grad: Tensor,
        rows: Any,
        c: Any,
    ) -> list[Tensor]:
        flags = _padding_row(weight, indices, padding_idx), include_last_offset, skips
        count = check_bags(indices, offsets, mode, per_sample_weights, include_last_offset)
        check_bag_gradient(grad, weight, count, mode, rows, c)
        arguments = grad, weight, indices, offsets, mode, per_sample_weights, *flags
        if c is None or c is not out:
            return _embedding_bag_backward(*arguments, True, of_samples, rows, c)
        others = _embedding_bag_backward(*arguments, False, True, None, None) if of_samples else []
        _add_embedding_bag_gradient(c, *arguments, rows)
        return [c, *others]

    if not (of_samples := tensors["per_sample_weights"] is not None):
        tensors = {**tensors, "weight": _detached(tensors["weight"])}
    return _delivered(call(compute, tensors, out), out)


def _detached(weight: Any) -> Any:
    """A table's own gradient does not vary with it, so a table that is being trained may meet `out`."""
    return weight.detach() if isinstance(weight, Tensor) else weight


def _delivered(results: list[Tensor], out: Any) -> list[Tensor]:
    return results if out is None or results[0] is out else [out.copy_(results[0]), *results[1:]]


def _padding_row(weight: Tensor, indices: Tensor, padding_idx: int | None) -> int | None:
    row = check_lookup(weight, indices, padding_idx)
    return None if row == NO_PADDING else row


@replayed_operator
def _embedding(weight: Tensor, indices: Tensor, padding_row: int | None, skips: bool) -> Tensor:
    return embeddings.lookup(weight, indices, padding_row, skips)


@_embedding.fake
def _(inputs: Any) -> Tensor:
    return inputs.weight.new_empty((*inputs.indices.shape, inputs.weight.shape[1]))


@replayed_operator
def _embedding_backward(
    grad: Tensor, indices: Tensor, table_rows: int, padding_row: int | None, skips: bool, c: Tensor | None
) -> Tensor:
    return _table_gradient(grad, indices, table_rows, padding_row, skips, c, None)


@InPlaceOperator
def _add_embedding_gradient(
    total: Tensor, grad: Tensor, indices: Tensor, padding_row: int | None, skips: bool
) -> None:
    _table_gradient(grad, indices, total.shape[0], padding_row, skips, total, total)


def _table_gradient(
    grad: Tensor, indices: Tensor, table_rows: int, padding_row: int | None, skips: bool, c: Any, out: Any
) -> Tensor:
    rows, grad, indices, c = adopt(grad=grad, indices=indices, c=c)
    skip = NO_PADDING if padding_row is None else padding_row
    return embeddings.table_gradient(rows, grad, indices, table_rows, skip, skips, c, out)


@_embedding_backward.fake
def _(inputs: Any) -> Tensor:
    like = inputs.grad if inputs.c is None else inputs.c
    return like.new_empty((inputs.table_rows, inputs.grad.shape[-1]))


def _save_lookup(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.options = inputs.weight.shape[0], inputs.padding_row, inputs.skips
    ctx.save_for_backward(inputs.indices)


_embedding.gradient(
    _save_lookup,
    lambda ctx, saved, grad, _: {"weight": _embedding_backward(grad, *saved, *ctx.options, None)},
)


@replayed_operator
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    padding_row: int | None,
    include_last_offset: bool,
    skips: bool,
) -> Tensor:
    return embeddings.bags(
        weight, indices, offsets, mode, per_sample_weights, padding_row, include_last_offset, skips
    )


@_embedding_bag.fake
def _(inputs: Any) -> Tensor:
    weight, indices, offsets, mode, per_sample_weights, _, include_last_offset, _ = inputs
    count = check_bags(indices, offsets, mode, per_sample_weights, include_last_offset)
    return weight.new_empty((count, weight.shape[1]))


@replayed_operator
def _embedding_bag_maxima(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    padding_row: int | None,
    include_last_offset: bool,
    skips: bool,
) -> tuple[Tensor, Tensor]:
    return embeddings.maxima(weight, indices, offsets, "max", None, padding_row, include_last_offset, skips)


@_embedding_bag_maxima.fake
def _(inputs: Any) -> tuple[Tensor, Tensor]:
    count = check_bags(inputs.indices, inputs.offsets, "max", None, inputs.include_last_offset)
    shape = count, inputs.weight.shape[1]
    return inputs.weight.new_empty(shape), inputs.weight.new_empty(shape, dtype=torch.int32)


@replayed_operator
def _embedding_bag_backward(
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    padding_row: int | None,
    include_last_offset: bool,
    skips: bool,
    of_weight: bool,
    of_samples: bool,
    rows: Tensor | None,
    c: Tensor | None,
) -> list[Tensor]:
    options = mode, per_sample_weights, padding_row, include_last_offset, skips
    wanted = [of_weight, of_samples]
    return embeddings.bag_gradients(grad, weight, indices, offsets, *options, wanted, rows, c)


@InPlaceOperator
def _add_embedding_bag_gradient(
    total: Tensor,
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    reduction: str,  # torch.compile passes these by name, beside a `mode` of its own
    per_sample_weights: Tensor | None,
    padding_row: int | None,
    include_last_offset: bool,
    skips: bool,
    rows: Tensor | None,
) -> None:
    options = reduction, per_sample_weights, padding_row, include_last_offset, skips
    embeddings.bag_gradients(grad, weight, indices, offsets, *options, [True, False], rows, total, total)


@_embedding_bag_backward.fake
def _(inputs: Any) -> list[Tensor]:
    table = inputs.weight if inputs.c is None else inputs.c
    tensors = keep_wanted((table, inputs.per_sample_weights), (inputs.of_weight, inputs.of_samples))
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _shape_of(weight: Tensor) -> Tensor:
    """What to save of a table whose values do not count, so that they may change meanwhile."""
    return weight.new_empty(()).expand(weight.shape)


def _save_bags(ctx: Any, inputs: Any, output: Tensor) -> None:
    weight, indices, offsets, ctx.mode, per_sample_weights, *ctx.options = inputs
    if ctx.mode != "max" and not (per_sample_weights is not None and per_sample_weights.requires_grad):
        weight = _shape_of(weight)
    ctx.save_for_backward(weight, indices, offsets, per_sample_weights)


def _differentiate_bags(ctx: Any, saved: Any, grad: Tensor, wanted: Any) -> dict[str, Tensor]:
    weight, indices, offsets, per_sample_weights = saved
    flags = [wanted.weight, wanted.per_sample_weights]
    gradients = _embedding_bag_backward(
        grad, weight, indices, offsets, ctx.mode, per_sample_weights, *ctx.options, *flags, None, None
    )
    return dict(zip(keep_wanted(("weight", "per_sample_weights"), flags), gradients, strict=True))


_embedding_bag.gradient(_save_bags, _differentiate_bags)


def _save_maxima(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    weight, indices, offsets, *ctx.options = inputs
    ctx.save_for_backward(_shape_of(weight), indices, offsets, output[1])


def _differentiate_maxima(ctx: Any, saved: Any, grad: Tensor, _: Any) -> dict[str, Tensor]:
    *arrays, rows = saved
    gradients = _embedding_bag_backward(grad, *arrays, "max", None, *ctx.options, True, False, rows, None)
    return {"weight": gradients[0]}


_embedding_bag_maxima.gradient(_save_maxima, _differentiate_maxima)
