"""The jagged operations and their gradients as steps, which PyTorch sees as one operator.

A step takes arrays, then numbers. It has two functions: one gives the results' shapes and types from those of
the arrays, which the compiler can trace, and the other fills the results.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from dsl_kernels.elements import FP8
from dsl_kernels.jagged.specs import OWN, SHORT_RANGE, Reduction, score_type
from dsl_kernels.rows.specs import accumulator
from planner.ops.checks import dtype_of
from planner.ops.jagged.batch import Batch
from planner.ops.jagged.sequences import Attention, Gradients, Part, Sequences
from planner.ops.rows import Array, Segments

Result = tuple[Sequence[int], str]


class Step(NamedTuple):
    results: Callable[..., list[Result]]  # (offsets, *arrays, *numbers)
    run: Callable[..., None]  # (batch, *results, *arrays, *numbers)


STEPS: dict[str, Step] = {}


def _step(results: Callable[..., list[Result]]) -> Callable[[Callable[..., None]], None]:
    def register(run: Callable[..., None]) -> None:
        STEPS[run.__name__] = Step(results, run)

    return register


def read_as(array: Array) -> str:
    """bfloat16 holds every fp8 value, and both truth values."""
    dtype = dtype_of(array)
    return "bfloat16" if dtype in FP8 or dtype == "bool" else dtype


def _like(array: Array, *shape: int) -> Result:
    return shape or tuple(array.shape), read_as(array)


def _like_first(offsets: Array, first: Array, *others: Any) -> list[Result]:
    return [_like(first)]


def _count(offsets: Array) -> int:
    return offsets.shape[0] - 1


@_step(lambda offsets, x, y, total, tf32: [_like(x, total)])
def block_products(batch: Batch, out: Array, x: Array, y: Array, total: int, tf32: bool) -> None:
    each = batch.over(x.shape[0], ("the result", total), y_rows=y.shape[0])
    each.block_products(each.blocks(out), each.rows(x), each.rows(y), bool(tf32))


def _applied(
    offsets: Array, blocks: Array, y: Array, transposed: bool, tf32: bool, *total: int
) -> list[Result]:
    return [_like(y, *(total or y.shape[:1]), y.shape[1])]


@_step(_applied)
def apply_blocks(
    batch: Batch, out: Array, blocks: Array, y: Array, transposed: bool, tf32: bool, *total: int
) -> None:
    """`total` comes with `y_offsets`. Without them the result has the rows of `y`."""
    if total:
        batch.check_total(*total)
    each = batch.over(out.shape[0], ("blocks", blocks.shape[0]), y_rows=y.shape[0])
    each.apply_blocks(each.rows(out), each.blocks(blocks), each.rows(y), bool(transposed), bool(tf32))


def _over(
    batch: Batch, array: Array, blocked: bool, room: tuple[str, int] | None = None
) -> tuple[Sequences, Callable[[Array], Part]]:
    """The primitives for an array of rows or of blocks, and what makes parts of such arrays."""
    if blocked:
        each = batch.over(blocks=("blocks", array.shape[0]), room=room)
        return each, each.blocks
    each = batch.over(array.shape[0], room=room)
    return each, each.rows


@_step(_like_first)
def softmax(batch: Batch, out: Array, x: Array, blocked: bool, rowwise: bool) -> None:
    each, part = _over(batch, x, blocked)
    each.reduce("softmax", part(out), part(x), rowwise=bool(rowwise))


@_step(_like_first)
def softmax_gradient(batch: Batch, out: Array, y: Array, grad: Array, blocked: bool, rowwise: bool) -> None:
    """`y` is the softmax. In float16, where its small values are lost, it is the softmax's input instead."""
    each, part = _over(batch, y, blocked)
    mode: Reduction = "recomputed_gradient" if dtype_of(y) == SHORT_RANGE else "gradient"
    each.reduce(mode, part(out), part(y), part(grad), rowwise=bool(rowwise))


def _padded(offsets: Array, x: Array, blocked: bool, length: int, fill: Any) -> list[Result]:
    return [_like(x, _count(offsets), length, *((length,) if blocked else x.shape[1:]))]


@_step(_padded)
def pad(batch: Batch, out: Array, x: Array, blocked: bool, length: int, fill: Any) -> None:
    each, part = _over(batch, x, blocked)
    each.combine("copy", each.dense(out), part(x), fill=fill)


@_step(
    lambda offsets, dense, blocked, cut, total: [_like(dense, total, *(() if blocked else dense.shape[2:]))]
)
def unpad(batch: Batch, out: Array, dense: Array, blocked: bool, cut: bool, total: int) -> None:
    """Unless the padding `cut` them, the sequences must fit."""
    if not cut:
        batch.check_total(total)
    each, part = _over(batch, out, blocked, room=None if cut else ("dense", dense.shape[1]))
    each.combine("copy", part(out), each.dense(dense))


@_step(_like_first)
def owned(batch: Batch, out: Array, x: Array) -> None:
    each = batch.over(x.shape[0])
    each.combine("copy", each.rows(out), each.rows(x))


@_step(_like_first)
def add(batch: Batch, out: Array, x: Array, y: Array) -> None:
    each = batch.over(x.shape[0], room=("y", y.shape[1]))
    each.combine("add", each.rows(out), each.rows(x), each.dense(y))


@_step(_like_first)
def multiply(batch: Batch, out: Array, blocks: Array, y: Array) -> None:
    each = batch.over(blocks=("blocks", blocks.shape[0]), room=("y", min(y.shape)))
    each.combine("multiply", each.blocks(out), each.blocks(blocks), each.dense(y[None]).changed(sequence=0))


@_step(lambda offsets, left, right, *shape: [(shape, accumulator(read_as(left)))])
def overlay(batch: Batch, out: Array, left: Array, right: Array, height: int, width: int) -> None:
    each = batch.over(blocks=("blocks", left.shape[0]))
    if height and width:
        each.overlay(each.dense(out[None]).changed(sequence=0), each.blocks(left), each.blocks(right))


def _heads_and_tails(each: Sequences, joined: Array) -> tuple[Part, Part]:
    """Of sequences that have one more element each, the first and the others."""
    whole = each.rows(joined)
    step = whole.view.row
    return whole.changed(sequence=step, height=1), whole.changed(step, sequence=step)


@_step(lambda offsets, a, b: [_like(b, a.shape[0] + b.shape[0]), _like(offsets)])
def prepend(batch: Batch, out: Array, lengthened: Array, a: Array, b: Array) -> None:
    each = batch.over(b.shape[0])
    each.lengthen(lengthened)
    heads, tails = _heads_and_tails(each, each.zeroed(out))
    each.combine("copy", heads, each.dense(a[:, None]))
    each.combine("copy", tails, each.rows(b))


@_step(
    lambda offsets, joined: [_like(joined, n) for n in (_count(offsets), joined.shape[0] - _count(offsets))]
)
def split(batch: Batch, a: Array, b: Array, joined: Array) -> None:
    each = batch.over(b.shape[0])
    heads, tails = _heads_and_tails(each, joined)
    each.combine("copy", each.dense(a[:, None]), heads)
    each.combine("copy", each.rows(b), tails)


@_step(lambda offsets, a, total: [_like(a, total)])
def differences(batch: Batch, out: Array, a: Array, total: int) -> None:
    each = batch.over(a.shape[0], ("the result", total), trim=1)
    down = each.rows(a).changed(column=0, width=OWN)
    each.combine("subtract", each.blocks(out), down, down.changed(down.view.row).transposed())


@_step(lambda offsets, grad, rows: [((rows,), accumulator(read_as(grad)))] * 2)
def difference_sums(batch: Batch, as_minuend: Array, as_subtrahend: Array, grad: Array, rows: int) -> None:
    """For each element that `differences` read, the sum of its row of `grad` and the sum of its column."""
    each = batch.over(rows, ("blocks", grad.shape[0]), trim=1)
    blocks = each.blocks(grad)
    each.reduce("sum", each.rows(each.zeroed(as_minuend)).changed(), blocks, rowwise=True)
    each.reduce("sum", each.rows(each.zeroed(as_subtrahend)).changed(1), blocks)


def has_dense_keys(q: Array, k: Array) -> bool:
    """Otherwise both are rows, with or without an axis of heads."""
    return k.ndim > q.ndim


_AsPart = Callable[[Array], Part]


def _attention(
    batch: Batch, q: Array, k: Array, v: Array, bias: Array, statistics: Array, numbers: Sequence[Any]
) -> tuple[Sequences, _AsPart, _AsPart, Attention]:
    """Also gives what makes parts of arrays with a row for each query, and for each key.

    Where `k` is dense, its columns are the queries and the rows of `q` the keys. Else `bias` is unused.
    """
    options = numbers[0], bool(numbers[1]), bool(numbers[2])  # divisor, masked, tf32
    if not has_dense_keys(q, k):
        each = batch.over(q.shape[-2])
        part = each.rows if q.ndim == 2 else each.heads
        return each, part, part, Attention(part(q), part(k), part(v), None, part(statistics), *options)
    each = batch.over(q.shape[0], room=("attn_bias", bias.shape[1]))
    queries, turned = each.dense(k).transposed(), each.dense(bias).transposed()
    dense = Attention(queries, each.rows(q), each.rows(v), turned, each.dense(statistics), *options)
    return each, each.dense, each.rows, dense


def _attended(offsets: Array, q: Array, k: Array, v: Array, *others: Any) -> list[Result]:
    queries = (k.shape[0], k.shape[2]) if has_dense_keys(q, k) else q.shape[:-1]
    return [_like(v, *queries, v.shape[-1]), ((*queries, 2), score_type(read_as(v), bool(others[-1])))]


@_step(_attended)
def attend(batch: Batch, out: Array, statistics: Array, q: Array, k: Array, v: Array, *others: Any) -> None:
    bias, options = others[:-3], others[-3:]
    each, of_queries, _, attention = _attention(
        batch, q, k, v, bias[0] if bias else None, statistics, options
    )
    each.attend(of_queries(out), attention)


def _attention_gradients(offsets: Array, *arguments: Any) -> list[Result]:
    q, k, *others = arguments[3:-3]
    turned = (k.shape[0], k.shape[2], k.shape[1]) if has_dense_keys(q, k) else k.shape
    return [_like(q), _like(k, *turned), *map(_like, others)]


@_step(_attention_gradients)
def attend_backward(batch: Batch, *arguments: Any) -> None:
    """Takes (grad, out, statistics, q, k, v[, bias]). The gradient of a dense `k` comes transposed."""
    arrays, options = arguments[:-3], arguments[-3:]
    inputs = (len(arrays) - 3) // 2
    gradients, (grad, out, statistics, q, k, v, *bias) = arrays[:inputs], arrays[inputs:]
    each, of_queries, of_keys, attention = _attention(
        batch, q, k, v, bias[0] if bias else None, statistics, options
    )
    rows, queries = batch.rows, prod(out.shape[:-1])
    if dtype_of(out) == SHORT_RANGE:  # It may have underflowed, and the deltas multiply it by the gradient.
        out, spare = (rows.empty(array.shape, dtype_of(statistics)) for array in (out, statistics))
        each.attend(of_queries(out), attention._replace(statistics=of_queries(spare)))
    grad, numbers = rows.contiguous(grad), rows.owners(Segments(queries, length=1), queries)
    left, right = (rows.contiguous(array).reshape(queries, out.shape[-1]) for array in (grad, out))
    deltas = rows.dot(left, numbers, right, numbers, dtype_of(statistics)).reshape(out.shape[:-1])
    q_grad, k_grad, v_grad = of_keys(gradients[0]), of_queries(gradients[1]), of_keys(gradients[2])
    if bias:
        targets = Gradients(k_grad, q_grad, v_grad, each.dense(each.zeroed(gradients[3])).transposed())
    else:
        targets = Gradients(q_grad, k_grad, v_grad, None)
    each.attend_backward(targets, attention, of_queries(grad), of_queries(deltas))
