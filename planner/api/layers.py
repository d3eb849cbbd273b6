"""The embeddings and the mixture-of-experts layer."""

from collections.abc import Callable, Sequence
from typing import Any

from planner.arrays.modes import is_tensor, needs_torch
from planner.model.tracing.activation import Activation, expression_of, named_extras
from planner.ops import embeddings, experts
from planner.ops.checks import expect_flag, skips_out_of_range
from planner.ops.repeats import replayed
from planner.ops.rows import Array
from planner.ops.streams import takes_stream


def _operators() -> Any:
    from planner.autograd import embeddings

    return embeddings


@takes_stream
@replayed
def embedding(
    weight: Array,
    indices: Array,
    *,
    padding_idx: int | None = None,
    out_of_range: str = "raise",
    out: Array = None,
    stream: Any = None,
) -> Array:
    """The rows of `weight` that `indices` names, in the shape (*indices.shape, width).

    An index equal to `padding_idx` gives a row of zeros. One out of range is an error, unless
    `out_of_range="skip"` makes it padding too. `out` and `stream` are as in `matmul`.
    """
    skips = skips_out_of_range(out_of_range)
    if needs_torch(weight, indices, out):
        return _operators().embedding(weight, indices, padding_idx, skips, out)
    return embeddings.lookup(weight, indices, padding_idx, skips, out)


@takes_stream
@replayed
def embedding_backward(
    grad: Array,
    weight: Array,
    indices: Array,
    *,
    padding_idx: int | None = None,
    out_of_range: str = "raise",
    c: Array = None,
    out: Array = None,
    stream: Any = None,
) -> Array:
    """The gradient of `weight`, given that of `embedding`'s result, plus `c`.

    The values of `weight` are not read. `c` has its shape, and its type or float32 if that is wider; the
    result then has c's type. With `c=out`, only the rows that `indices` names are read and written.
    """
    skips = skips_out_of_range(out_of_range)
    if needs_torch(grad, weight, indices, c, out):
        return _operators().embedding_backward(grad, weight, indices, padding_idx, skips, c, out)
    return embeddings.lookup_gradient(grad, weight, indices, padding_idx, skips, c, out)


@takes_stream
@replayed
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    *,
    mode: str = "sum",
    per_sample_weights: Array = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    out_of_range: str = "raise",
    return_rows: bool = False,
    out: Array = None,
    stream: Any = None,
) -> Any:
    """The sum, mean or maximum of each bag of rows of `weight`, in the shape (bags, width).

    `offsets` holds where each bag starts in the 1-D `indices`, from 0 on; with `offsets=None`, each row of
    2-D `indices` is a bag. Padding indices are left out, as are those out of range with
    `out_of_range="skip"`. An empty bag gives zeros. With `mode="max"`, `return_rows=True` returns a pair: the
    maxima, and the int32 row of `weight` that each comes from, or -1. `out` and `stream` are as in `matmul`.
    """
    flags = expect_flag("include_last_offset", include_last_offset), skips_out_of_range(out_of_range)
    return_rows = expect_flag("return_rows", return_rows)
    arrays = {
        "weight": weight,
        "indices": indices,
        "offsets": offsets,
        "per_sample_weights": per_sample_weights,
    }
    if needs_torch(arrays, out):
        results = _operators().bags(arrays, mode, padding_idx, *flags, return_rows, out)
        return (results[0], results[1]) if return_rows else results[0]
    compute = embeddings.maxima if return_rows else embeddings.bags
    return compute(weight, indices, offsets, mode, per_sample_weights, padding_idx, *flags, out=out)


@takes_stream
@replayed
def embedding_bag_backward(
    grad: Array,
    weight: Array,
    indices: Array,
    offsets: Array,
    *,
    mode: str = "sum",
    per_sample_weights: Array = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    out_of_range: str = "raise",
    rows: Array = None,
    c: Array = None,
    out: Array = None,
    stream: Any = None,
) -> Array | tuple[Array, Array]:
    """The gradient of `weight`, given that of `embedding_bag`'s result and the same arguments.

    With `per_sample_weights` it returns a pair: the gradient of `weight`, and theirs. `c` and `out` concern
    the first, as in `embedding_backward`. Given the `rows` of `return_rows=True`, a maximum's gradient does
    not read the values of `weight`.
    """
    flags = expect_flag("include_last_offset", include_last_offset), skips_out_of_range(out_of_range)
    arrays = {
        "weight": weight,
        "indices": indices,
        "offsets": offsets,
        "per_sample_weights": per_sample_weights,
    }
    if needs_torch(arrays, grad, rows, c, out):
        given = {**arrays, "grad": grad, "rows": rows, "c": c}
        gradients = _operators().bag_gradients(given, mode, padding_idx, *flags, out)
    else:
        options = mode, per_sample_weights, padding_idx, *flags
        wanted = [True, per_sample_weights is not None]
        gradients = embeddings.bag_gradients(grad, weight, indices, offsets, *options, wanted, rows, c, out)
    return gradients[0] if per_sample_weights is None else (gradients[0], gradients[1])


@replayed
def moe(
    x: Array,
    w_in: Array,
    w_out: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: str | Activation | Callable[[Array], Array] | None = "swiglu",
    extras: Sequence[Any] | None = None,
    bias_in: Array = None,
    bias_out: Array = None,
    precision: str | None = None,
    batch_invariant: bool = False,
) -> Array:
    """A mixture-of-experts layer. With e = expert_ids[t, j], row t of the result is the sum over j of

        expert_weights[t, j] * (activation(x[t] @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e])

    `x` is (T, H), `w_in` (E, H, 2I) with a gated activation and (E, H, I) with a plain one, and `w_out` (E,
    I, H). `expert_ids` and `expert_weights` are (T, top_k); an id outside 0..E-1 drops its slot. A
    `planner.Activation` is fused, and its `extras` are numbers or broadcast to (E, I). Any other callable
    gets a matrix with a row for each slot, and must treat each row by itself. With `batch_invariant`, a
    token's bits depend neither on the other tokens nor on their number. With fp8 weights, `precision="fp8"`
    lets both products quantise their rows.
    """
    if precision is not None:
        w_in, w_out = (
            experts.with_precision("w_in", w_in, precision),
            experts.with_precision("w_out", w_out, precision),
        )
    batch_invariant = expect_flag("batch_invariant", batch_invariant)
    activation = expression_of(activation)
    named = named_extras(activation, extras)
    arrays = {
        "x": x,
        "w_in": w_in,
        "w_out": w_out,
        "expert_ids": expert_ids,
        "expert_weights": expert_weights,
        "bias_in": bias_in,
        "bias_out": bias_out,
    }
    # A callable may hold parameters that need gradients when no argument does.
    if needs_torch(arrays, named) or (callable(activation) and is_tensor(x)):
        from planner.autograd import experts as operators

        return operators.moe(arrays, activation, named, batch_invariant)
    return experts.layer(arrays, activation, named, batch_invariant)
