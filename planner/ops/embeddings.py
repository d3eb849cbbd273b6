"""Embedding tables: lookups, bags, and their gradients, which are dense or added to a table."""

from typing import Any, NamedTuple

from dsl_kernels.rows.specs import accumulator
from planner.model.layouts import FULL_ALIGNMENT
from planner.ops.adoption import adopt
from planner.ops.checks import (
    check_bag_gradient,
    check_bags,
    check_lookup,
    check_lookup_gradient,
    dtype_of,
    expect_maximum,
)
from planner.ops.outputs import Output
from planner.ops.rows import Array, Rows, Segments


def lookup(weight: Array, indices: Array, padding_idx: int | None, skips: bool, out: Array = None) -> Array:
    """`skips` says that an index out of range counts as padding, and is no fault."""
    rows, weight, indices, _ = adopt(weight=weight, indices=indices, out=out)
    skip = check_lookup(weight, indices, padding_idx)
    reader = rows.check_indices(indices, weight.shape[0], skips)
    flat, shape = rows.flat(indices), (*indices.shape, weight.shape[1])
    output = Output(rows, out, dtype_of(weight), shape)
    found = reader.gather(weight, flat, skip, output.packed((flat.shape[0], shape[-1]), weight, flat))
    return output.finish(found.reshape(*shape))


def lookup_gradient(
    grad: Array, weight: Array, indices: Array, padding_idx: int | None, skips: bool, c: Array, out: Array
) -> Array:
    rows, weight, grad, indices, c, _ = adopt(weight=weight, grad=grad, indices=indices, c=c, out=out)
    skip = check_lookup(weight, indices, padding_idx)
    check_lookup_gradient(grad, weight, indices, c)
    return table_gradient(rows, grad, indices, weight.shape[0], skip, skips, c, out)


def table_gradient(
    rows: Rows, grad: Array, indices: Array, table_rows: int, skip: int, skips: bool, c: Array, out: Array
) -> Array:
    reader, shape = rows.check_indices(indices, table_rows, skips), (table_rows, grad.shape[-1])
    output = Output(rows, out, dtype_of(grad if c is None else c), shape)
    order, keys = reader.sort_keys(rows.flat(indices), table_rows, skip)
    grad = rows.contiguous(grad).reshape(order.shape[0], shape[1])
    return _sum_by_row(rows, output.apart(grad), keys, table_rows, c, output, indices=order)


def bags(weight: Array, indices: Array, offsets: Array, mode: str, *options: Any, out: Array = None) -> Array:
    """The options are per_sample_weights, padding_idx, include_last_offset and skips."""
    rows, weight, read = _read_bags(weight, indices, offsets, mode, *options)
    output, target = _output_of_bags(rows, weight, read, out)
    return output.finish(read.reduce(weight, mode, target))


def maxima(
    weight: Array, indices: Array, offsets: Array, mode: str, *options: Any, out: Array = None
) -> tuple[Array, Array]:
    """As `bags`, with the row that each maximum comes from."""
    expect_maximum("return_rows=True", mode)
    rows, weight, read = _read_bags(weight, indices, offsets, mode, *options)
    output, target = _output_of_bags(rows, weight, read, out)
    values, winners = read.reader.maxima(weight, read.segments, read.indices, read.skip, target)
    return output.finish(values), winners


def bag_gradients(
    grad: Array,
    weight: Array,
    indices: Array,
    offsets: Array,
    mode: str,
    per_sample_weights: Array,
    padding_idx: int | None,
    include_last_offset: bool,
    skips: bool,
    wanted: list[bool],
    winners: Array,
    c: Array,
    out: Array = None,
) -> list[Array]:
    """Those that are wanted among the gradients of `weight` and of `per_sample_weights`.

    `winners` are the rows from `maxima`. They, `c` and `out` concern the first gradient, and may be None.
    """
    rows, weight, bags = _read_bags(
        weight, indices, offsets, mode, per_sample_weights, padding_idx, include_last_offset, skips
    )
    _, _, grad, winners, c, _ = adopt(weight=weight, grad=grad, rows=winners, c=c, out=out)
    check_bag_gradient(grad, weight, bags.segments.number, mode, winners, c)
    output = Output(rows, out, dtype_of(weight if c is None else c), weight.shape)
    grad = output.apart(rows.contiguous(grad))
    owners = rows.owners(bags.segments, bags.indices.shape[0])
    gradients = []
    if wanted[1]:  # first, as `out` may be `weight`
        dots = bags.reader.dot(grad, owners, weight, bags.indices, dtype_of(bags.weights), bags.skip)
        gradients.append(dots.reshape(per_sample_weights.shape))
    if wanted[0]:
        keys, terms = _terms_by_row(rows, weight, bags, owners, mode, output.apart(winners))
        gradients.insert(0, _sum_by_row(rows, grad, keys, weight.shape[0], c, output, **terms))
    return gradients


class _Bags(NamedTuple):
    segments: Segments
    indices: Array
    weights: Array
    skip: int
    reader: Rows  # of the indices

    def reduce(self, table: Array, mode: str, out: Array = None) -> Array:
        return self.reader.reduce(
            table, self.segments, mode, indices=self.indices, skip=self.skip, weights=self.weights, out=out
        )


def _read_bags(
    weight: Array,
    indices: Array,
    offsets: Array,
    mode: str,
    per_sample_weights: Array,
    padding_idx: int | None,
    include_last_offset: bool,
    skips: bool,
) -> tuple[Rows, Array, _Bags]:
    rows, weight, indices, offsets, sample_weights = adopt(
        weight=weight, indices=indices, offsets=offsets, per_sample_weights=per_sample_weights
    )
    skip = check_lookup(weight, indices, padding_idx)
    number = check_bags(indices, offsets, mode, sample_weights, include_last_offset)
    reader = rows.check_indices(indices, weight.shape[0], skips)
    if offsets is None:
        segments = Segments(number, length=indices.shape[1])
    else:
        rows.check_offsets(offsets, indices.shape[0])
        segments = Segments(
            number, rows.boundaries(rows.flat(offsets), indices.shape[0], include_last_offset, of_bags=True)
        )
    weights = None if sample_weights is None else rows.flat(sample_weights)
    return rows, weight, _Bags(segments, rows.flat(indices), weights, skip, reader)


def _output_of_bags(rows: Rows, weight: Array, bags: _Bags, out: Array) -> tuple[Output, Array]:
    if out is not None:
        adopt(weight=weight, out=out)
    shape = bags.segments.number, weight.shape[1]
    output = Output(rows, out, dtype_of(weight), shape)
    return output, output.packed(shape, weight, bags.indices, bags.weights)


def _terms_by_row(
    rows: Rows, weight: Array, bags: _Bags, owners: Array, mode: str, winners: Array
) -> tuple[Array, dict[str, Any]]:
    """The entries' table rows in order, and what each then takes of its bag's gradient."""
    table_rows = weight.shape[0]
    order, keys = bags.reader.sort_keys(bags.indices, table_rows, bags.skip)
    sources = rows.take(owners, order)
    if winners is not None:
        if rows.address(winners := rows.contiguous(winners)) % FULL_ALIGNMENT:
            winners = rows.copy(winners)
        # A row that a bag names twice has won only once.
        return keys, {"indices": rows.drop_repeats(keys, sources), "won": (winners, keys)}
    if mode == "max":
        return keys, {"indices": sources, "won": (bags.reduce(weight, "argmax"), order)}
    weights = None if bags.weights is None else rows.take(bags.weights, order)
    if mode == "mean":
        shares = rows.shares(
            bags.segments, bags.indices, table_rows, bags.skip, accumulator(dtype_of(weight))
        )
        weights = rows.take(shares, sources)
    return keys, {"indices": sources, "weights": weights}


def _sum_by_row(
    rows: Rows, grad: Array, keys: Array, table_rows: int, c: Array, output: Output, **terms: Any
) -> Array:
    """The only step that writes to `out`. Of the caller's arrays, it may read only those kept `apart`."""
    if c is None:
        target = output.packed((table_rows, grad.shape[1]))
        total = rows.reduce(grad, rows.segments_of(keys, table_rows), uneven=True, out=target, **terms)
    else:
        rows.add_by_key(total := output.holding(c), keys, grad, **terms)
    return output.finish(total)
