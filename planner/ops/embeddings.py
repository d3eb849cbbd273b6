"""Embedding tables: lookups, bags, and their dense gradients."""

from typing import NamedTuple

from dsl_kernels.rows.specs import accumulator
from planner.arrays import needs_torch
from planner.ops.checks import check_bags, check_lookup, dtype_of, expect
from planner.ops.rows import Array, Rows, Segments, adopt, holds_foreign_inputs


@holds_foreign_inputs
def embedding(weight: Array, indices: Array, *, padding_idx: int | None = None) -> Array:
    """The rows of `weight` that `indices` names, in the shape (*indices.shape, width).

    An index equal to `padding_idx` gives a row of zeros. So does one out of range on the GPU; on the host it
    raises.
    """
    if needs_torch(weight, indices):
        from planner.torch import embeddings

        return embeddings.embedding(weight, indices, padding_idx)
    rows, weight, indices = adopt(weight=weight, indices=indices)
    skip = check_lookup(weight, indices, padding_idx)
    rows.check_indices(indices, weight.shape[0])
    return rows.gather(weight, rows.flat(indices), skip).reshape(*indices.shape, weight.shape[1])


@holds_foreign_inputs
def embedding_backward(
    grad: Array, weight: Array, indices: Array, *, padding_idx: int | None = None
) -> Array:
    """The gradient of `weight`, given that of `embedding`'s result. The values of `weight` are not read."""
    if needs_torch(grad, indices):
        from planner.torch import embeddings

        return embeddings.embedding_backward(grad, weight, indices, padding_idx)
    rows, weight, grad, indices = adopt(weight=weight, grad=grad, indices=indices)
    skip = check_lookup(weight, indices, padding_idx)
    expect("grad", grad, (dtype_of(weight),), (*indices.shape, weight.shape[1]))
    rows.check_indices(indices, weight.shape[0])
    return table_gradient(rows, grad, indices, weight.shape[0], skip)


def table_gradient(rows: Rows, grad: Array, indices: Array, table_rows: int, skip: int) -> Array:
    flat = rows.flat(indices)
    order, boundaries, _, _ = rows.sort(flat, table_rows, skip)
    grad = rows.contiguous(grad).reshape(flat.shape[0], grad.shape[-1])
    return rows.reduce(grad, Segments(table_rows, boundaries), indices=order, uneven=True)


@holds_foreign_inputs
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    *,
    mode: str = "sum",
    per_sample_weights: Array = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> Array:
    """The sum, mean or maximum of each bag of rows of `weight`, in the shape (bags, width).

    `offsets` holds where each bag starts in the 1-D `indices`; with `offsets=None`, each row of 2-D `indices`
    is a bag. Padding indices, and on the GPU those out of range, are left out. An empty bag gives zeros.
    """
    if needs_torch(weight, indices, per_sample_weights):
        from planner.torch import embeddings

        return embeddings.embedding_bag(
            weight, indices, offsets, mode, per_sample_weights, padding_idx, include_last_offset
        )
    rows, weight, bags = _read_bags(
        weight, indices, offsets, mode, per_sample_weights, padding_idx, include_last_offset
    )
    return bags.reduce(rows, weight, mode)


@holds_foreign_inputs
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
) -> Array | tuple[Array, Array]:
    """The gradient of `weight`, given that of `embedding_bag`'s result and the same arguments.

    With `per_sample_weights` it returns a pair: the gradient of `weight`, and theirs.
    """
    arguments = (grad, weight, indices, offsets, mode, per_sample_weights, padding_idx, include_last_offset)
    wanted = [True, per_sample_weights is not None]
    if needs_torch(grad, weight, indices, per_sample_weights):
        from planner.torch import embeddings

        gradients = embeddings.embedding_bag_backward(*arguments, wanted)
    else:
        gradients = bag_gradients(*arguments, wanted)
    return gradients[0] if per_sample_weights is None else (gradients[0], gradients[1])


def bag_gradients(
    grad: Array,
    weight: Array,
    indices: Array,
    offsets: Array,
    mode: str,
    per_sample_weights: Array,
    padding_idx: int | None,
    include_last_offset: bool,
    wanted: list[bool],
) -> list[Array]:
    """Those that are wanted among the gradients of `weight` and of `per_sample_weights`."""
    rows, weight, bags = _read_bags(
        weight, indices, offsets, mode, per_sample_weights, padding_idx, include_last_offset
    )
    _, _, grad = adopt(weight=weight, grad=grad)
    expect("grad", grad, (dtype_of(weight),), (bags.segments.number, weight.shape[1]))
    grad = rows.contiguous(grad)
    owners = rows.owners(bags.segments, bags.indices.shape[0])
    gradients = [_bag_table_gradient(rows, grad, weight, bags, owners, mode)] if wanted[0] else []
    if wanted[1]:
        dots = rows.dot(grad, owners, weight, bags.indices, dtype_of(bags.weights), bags.skip)
        gradients.append(dots.reshape(per_sample_weights.shape))
    return gradients


class _Bags(NamedTuple):
    segments: Segments
    indices: Array
    weights: Array
    skip: int

    def reduce(self, rows: Rows, table: Array, mode: str) -> Array:
        return rows.reduce(
            table, self.segments, mode, indices=self.indices, skip=self.skip, weights=self.weights
        )


def _read_bags(
    weight: Array,
    indices: Array,
    offsets: Array,
    mode: str,
    per_sample_weights: Array,
    padding_idx: int | None,
    include_last_offset: bool,
) -> tuple[Rows, Array, _Bags]:
    rows, weight, indices, offsets, sample_weights = adopt(
        weight=weight, indices=indices, offsets=offsets, per_sample_weights=per_sample_weights
    )
    skip = check_lookup(weight, indices, padding_idx)
    number = check_bags(indices, offsets, mode, sample_weights, include_last_offset)
    rows.check_indices(indices, weight.shape[0])
    if offsets is None:
        segments = Segments(number, length=indices.shape[1])
    else:
        rows.check_offsets(offsets, indices.shape[0])
        segments = Segments(
            number, rows.boundaries(rows.flat(offsets), indices.shape[0], include_last_offset)
        )
    weights = None if sample_weights is None else rows.flat(sample_weights)
    return rows, weight, _Bags(segments, rows.flat(indices), weights, skip)


def _bag_table_gradient(
    rows: Rows, grad: Array, weight: Array, bags: _Bags, owners: Array, mode: str
) -> Array:
    """Sort the entries by table row; each row then sums the gradients of the bags that name it."""
    table_rows = weight.shape[0]
    order, boundaries, _, _ = rows.sort(bags.indices, table_rows, bags.skip)
    sources = rows.take(owners, order)
    weights = None if bags.weights is None else rows.take(bags.weights, order)
    if mode == "mean":
        shares = rows.shares(
            bags.segments, bags.indices, table_rows, bags.skip, accumulator(dtype_of(weight))
        )
        weights = rows.take(shares, sources)
    won = (bags.reduce(rows, weight, "argmax"), order) if mode == "max" else None
    segments = Segments(table_rows, boundaries)
    return rows.reduce(grad, segments, indices=sources, weights=weights, won=won, uneven=True)
