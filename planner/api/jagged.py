"""The public jagged functions: each checks its arguments and names its step.

`max_seq_len=` cuts each sequence: later rows, and columns of its block, are not read and come out as zeros.
`precision="tf32"` lets a product round its float32 factors, forwards and backwards.
"""

from collections.abc import Sequence
from typing import Any

from dsl_kernels.rows.specs import accumulator
from planner import arrays
from planner.api.products import grouped_matmul
from planner.arrays.modes import is_tensor, needs_torch, uncompiled
from planner.arrays.operations import cast
from planner.model.errors import InvalidProblemError
from planner.model.problem import MAX_EXTENT
from planner.ops.adoption import adopt, rows_of
from planner.ops.checks import dtype_of, expect_flag
from planner.ops.jagged import running
from planner.ops.jagged.batch import count_sequences, expect_same_count, size_of
from planner.ops.jagged.checks import (
    FLOATS,
    NUMBERS,
    allows_tf32,
    element_types,
    expect_array,
    expect_blocks,
    expect_count,
    expect_cut,
    expect_heads,
    expect_padding,
    given_total,
)
from planner.ops.jagged.steps import read_as
from planner.ops.repeats import replayed
from planner.ops.rows import Array


def _autocast(*operands: Array) -> tuple[Array, ...]:
    if not needs_torch(*operands):
        return operands
    from planner.autograd.glue import autocast

    return tuple(autocast(operand) for operand in operands)


def _cast(array: Array, dtype: str) -> Array:
    """A tensor's own cast has a gradient, and CuPy's would flush subnormals."""
    return cast(array, dtype) if is_tensor(array) else rows_of(array).cast(array, dtype)


def _widened(q: Array, k: Array, v: Array) -> list[Array]:
    """In one type, to which none of them is rounded."""
    operands = [q, k, v]
    if read_as(q) == read_as(k) == read_as(v):
        return operands
    if needs_torch(q, k, v):
        from planner.autograd.glue import admit

        admit({"q": q, "k": k, "v": v}, None)
    else:
        operands = adopt(q=q, k=k, v=v)[1:]
    dtype = accumulator(dtype_of(q), dtype_of(k), dtype_of(v))
    return [_cast(operand, dtype) for operand in operands]


def _run(
    step: str,
    given: dict[str, Array],
    offsets: Any,
    numbers: Sequence[Any] = (),
    out: Array = None,
    cut: int | None = None,
    y_offsets: Any = None,
) -> list[Array]:
    count_sequences(offsets)
    if not needs_torch(*given.values(), offsets, y_offsets, out):
        return running.run(step, given, offsets, y_offsets, numbers, out, expect_cut(cut))
    from planner.autograd import jagged

    return jagged.run(step, given, offsets, y_offsets, numbers, out, expect_cut(cut))


def _cut_rows(name: str, rows: Array, offsets: Any, cut: int | None) -> Array:
    return rows if cut is None else _run("owned", {name: rows}, offsets, cut=cut)[0]


def _total(
    total: int | None,
    out: Array,
    name: str,
    array: Array,
    offsets: Any,
    trim: int | None,
    y: Array = None,
    y_offsets: Any = None,
) -> int:
    """The length of a result: of rows, or given a `trim`, of blocks."""
    count_sequences(offsets)
    total = given_total(total, out, blocked=trim is not None)
    if total is not None:
        return total
    each = [("offsets", offsets, MAX_EXTENT if trim is None else array.shape[0])]
    if y_offsets is not None:
        each.append(("y_offsets", y_offsets, y.shape[0]))
    if not needs_torch(array, offsets, y_offsets):
        return size_of(trim, *(running.read_offsets(*one, name, array) for one in each))
    from planner.autograd.jagged import measure

    return uncompiled(measure, trim, *each)


@replayed
def jagged_dense_bmm(
    x: Array, y: Array, offsets: Any, *, max_seq_len: int | None = None, precision: str | None = None
) -> Array:
    """The rows x_i @ y[i], for `x` (T, D) and `y` (B, D, N)."""
    x, y = _autocast(x, y)
    expect_array("x", x, FLOATS, ("T", "D"))
    expect_array("y", y, (dtype_of(x),), (count_sequences(offsets), x.shape[1], "N"))
    allows_tf32(precision, x)
    if getattr(y, "requires_grad", False):  # NaN past the cut would reach that gradient
        x = _cut_rows("x", x, offsets, max_seq_len)
    return _cut_rows("x", grouped_matmul(x, y, offsets, precision=precision), offsets, max_seq_len)


@replayed
def jagged_jagged_bmm(
    x: Array, y: Array, offsets: Any, *, max_seq_len: int | None = None, precision: str | None = None
) -> Array:
    """The matrices x_i.T @ y_i in the shape (B, D, N), for `x` (T, D) and `y` (T, N)."""
    x, y = _autocast(x, y)
    expect_array("x", x, FLOATS, ("T", "D"))
    expect_array("y", y, (dtype_of(x),), (x.shape[0], "N"))
    count_sequences(offsets)
    allows_tf32(precision, x)
    if not needs_torch(x, y):
        x = arrays.adopt(x, "x", arrays.find_library(y))
        arrays.library_of(x, "x").describe(x, "x")  # a tensor without memory cannot even be transposed
    x, y = _cut_rows("x", x, offsets, max_seq_len), _cut_rows("y", y, offsets, max_seq_len)
    return grouped_matmul(x.T, y, offsets, precision=precision)


@replayed
def jagged_jagged_bmm_jagged_out(
    x: Array,
    y: Array,
    offsets: Any,
    *,
    y_offsets: Any = None,
    max_seq_len: int | None = None,
    precision: str | None = None,
    total: int | None = None,
    out: Array = None,
) -> Array:
    """The blocks x_i @ y_i.T, for `x` and `y` (T, D). `total` is the sum of their sizes, or more.

    With `y_offsets`, `y` has sequences and a number of rows of its own, and the blocks are rectangular.
    """
    x, y = _autocast(x, y) if out is None else (x, y)
    expect_array("x", x, FLOATS, ("T", "D"))
    expect_array("y", y, (dtype_of(x),), x.shape if y_offsets is None else ("Ty", x.shape[1]))
    if y_offsets is not None:
        expect_same_count(offsets, y_offsets)
    tf32 = allows_tf32(precision, x)
    total = _total(total, out, "x", x, offsets, 0, y, y_offsets)
    return _run("block_products", {"x": x, "y": y}, offsets, [total, tf32], out, max_seq_len, y_offsets)[0]


@replayed
def array_jagged_bmm_jagged_out(
    blocks: Array,
    y: Array,
    offsets: Any,
    *,
    y_offsets: Any = None,
    max_seq_len: int | None = None,
    precision: str | None = None,
    total: int | None = None,
    out: Array = None,
) -> Array:
    """The rows block_i @ y_i, for `y` (T, D).

    With `y_offsets`, the blocks are rectangular and `offsets` are those of the result. `total` is then its
    number of rows: the last offset, or more.
    """
    blocks, y = _autocast(blocks, y) if out is None else (blocks, y)
    expect_blocks(blocks, FLOATS)
    expect_array("y", y, (dtype_of(blocks),), ("T", "D"))
    numbers: list[int] = [False, allows_tf32(precision, y)]
    if y_offsets is not None:
        expect_same_count(offsets, y_offsets)
        numbers.append(expect_count("the last offset", _total(total, out, "y", y, offsets, None)))
    elif total is not None:
        raise InvalidProblemError(
            "total is for y_offsets; without them the result has y's rows, so leave it out"
        )
    return _run("apply_blocks", {"blocks": blocks, "y": y}, offsets, numbers, out, max_seq_len, y_offsets)[0]


@replayed
def jagged_softmax(x: Array, offsets: Any, *, max_seq_len: int | None = None) -> Array:
    """The softmax down each column of each x_i, for `x` (T, D) or (T,)."""
    expect_array("x", x, FLOATS, ("T", "[D]"))
    return _run("softmax", {"x": x}, offsets, [False, False], cut=max_seq_len)[0]


@replayed
def jagged2_softmax(
    blocks: Array, offsets: Any, transpose: bool = False, *, max_seq_len: int | None = None
) -> Array:
    """The softmax along the rows of each block or, with `transpose`, down its columns."""
    expect_blocks(blocks, FLOATS)
    rowwise = not expect_flag("transpose", transpose)
    return _run("softmax", {"blocks": blocks}, offsets, [True, rowwise], cut=max_seq_len)[0]


@replayed
def jagged_to_padded_dense(x: Array, offsets: Any, max_length: int, padding_value: float = 0) -> Array:
    """`x` (T, D) or (T,) as (B, max_length, D) or (B, max_length). Longer sequences are cut."""
    expect_array("x", x, NUMBERS, ("T", "[D]"))
    numbers = [False, expect_count("max_length", max_length), expect_padding(padding_value, x)]
    return _run("pad", {"x": x}, offsets, numbers)[0]


@replayed
def dense_to_jagged(dense: Array, offsets: Any, *, total: int | None = None, out: Array = None) -> Array:
    """The rows dense[i, :n_i], for `dense` (B, L, D) or (B, L). `total` is the last offset, or more."""
    expect_array("dense", dense, NUMBERS, (count_sequences(offsets), "L", "[D]"))
    total = _total(total, out, "dense", dense, offsets, None)
    return _run("unpad", {"dense": dense}, offsets, [False, False, total], out)[0]


@replayed
def jagged2_to_padded_dense(blocks: Array, offsets: Any, max_length: int, padding_value: float = 0) -> Array:
    """The blocks as (B, max_length, max_length). Larger ones are cut."""
    expect_blocks(blocks, NUMBERS)
    numbers = [True, expect_count("max_length", max_length), expect_padding(padding_value, blocks)]
    return _run("pad", {"blocks": blocks}, offsets, numbers)[0]


@replayed
def jagged_dense_elementwise_add(x: Array, offsets: Any, y: Array) -> Array:
    """The rows x_i + y[i, :n_i], for `x` (T, D) and `y` (B, L, D), or both without D."""
    expect_array("x", x, NUMBERS, ("T", "[D]"))
    expect_array("y", y, element_types(x), (count_sequences(offsets), "L", *x.shape[1:]))
    return _run("add", {"x": x, "y": y}, offsets)[0]


@replayed
def jagged_dense_elementwise_mul_jagged_out(
    blocks: Array, y: Array, offsets: Any, *, max_seq_len: int | None = None
) -> Array:
    """The blocks block_i * y[:n_i, :n_i]. `y` may be a boolean mask."""
    expect_blocks(blocks, NUMBERS)
    expect_array("y", y, (*element_types(blocks), "bool"), ("rows", "columns"))
    return _run("multiply", {"blocks": blocks, "y": y}, offsets, cut=max_seq_len)[0]


@replayed
def dense_jagged_cat_jagged_out(
    a: Array, b: Array, offsets: Any, *, max_seq_len: int | None = None
) -> tuple[Array, Array]:
    """The 1-D `b` with a[i] put before its sequence i, and the new offsets, which lie with the result."""
    expect_array("b", b, NUMBERS, ("T",))
    expect_array("a", a, (dtype_of(b),), (count_sequences(offsets),))
    expect_count("the length of the result", a.shape[0] + b.shape[0])
    joined, lengthened = _run("prepend", {"a": a, "b": b}, offsets, cut=max_seq_len)
    return joined, lengthened


@replayed
def jagged_self_substraction_jagged_out(
    a: Array, offsets: Any, *, max_seq_len: int | None = None, total: int | None = None, out: Array = None
) -> Array:
    """The blocks a_i[r] - a_i[c + 1] of side n_i - 1, for the 1-D `a`. `total` is their size, or more."""
    expect_array("a", a, NUMBERS, ("T",))
    total = _total(total, out, "a", a, offsets, 1)
    return _run("differences", {"a": a}, offsets, [total], out, max_seq_len)[0]


@replayed
def jagged_flash_attention_basic(
    q: Array,
    k: Array,
    v: Array,
    offsets: Any,
    max_seq_len: int,
    use_mask: bool = False,
    *,
    cut: bool = False,
    precision: str | None = None,
) -> Array:
    """The rows P_i @ v_i with P_i = softmax(q_i @ k_i.T) / max_seq_len, for `q`, `k` (T, D) and `v` (T, Dv).

    `use_mask` zeroes P_i below its diagonal, after the softmax. `max_seq_len` only divides, unless `cut`.
    """
    q, k, v = _autocast(q, k, v)
    expect_array("q", q, FLOATS, ("T", "D"))
    expect_array("k", k, (dtype_of(q),), q.shape)
    expect_array("v", v, (dtype_of(q),), (q.shape[0], "Dv"))
    divisor = expect_count("max_seq_len", max_seq_len, 1)
    numbers = [divisor, expect_flag("use_mask", use_mask), allows_tf32(precision, q)]
    longest = max_seq_len if expect_flag("cut", cut) else None
    return _run("attend", {"q": q, "k": k, "v": v}, offsets, numbers, cut=longest)[0]


@replayed
def multi_head_jagged_flash_attention(
    q: Array, k: Array, v: Array, offsets: Any, max_seq_len: int, *, precision: str | None = None
) -> Array:
    """`jagged_flash_attention_basic` for each head of `q`, `k` (H, T, D) and `v` (H, T, Dv).

    The heads share the offsets. `max_seq_len` both divides and cuts.
    """
    q, k, v = _autocast(q, k, v)
    expect_array("q", q, FLOATS, ("H", "T", "D"))
    expect_array("k", k, (dtype_of(q),), q.shape)
    expect_array("v", v, (dtype_of(q),), (*q.shape[:2], "Dv"))
    expect_heads(*q.shape[:2])
    numbers = [expect_count("max_seq_len", max_seq_len, 1), False, allows_tf32(precision, q)]
    return _run("attend", {"q": q, "k": k, "v": v}, offsets, numbers, cut=max_seq_len)[0]


@replayed
def jagged_dense_flash_attention(
    q: Array,
    k: Array,
    v: Array,
    attn_bias: Array,
    offsets: Any,
    *,
    max_seq_len: int | None = None,
    precision: str | None = None,
) -> Array:
    """The matrices S_i.T @ v_i in the shape (B, N, Dv), with S_i the softmax down each column of the scores.

    The scores are q_i @ k[i] + attn_bias[i, :n_i], for `q` (T, D), `k` (B, D, N), `v` (T, Dv) and `attn_bias`
    (B, L, N). An empty sequence gives zeros, and so does a column whose scores are all -inf.
    The arrays may have different float types, and the result has that of `q`.
    """
    q, k, v = _autocast(q, k, v)
    expect_array("q", q, FLOATS, ("T", "D"))
    expect_array("k", k, FLOATS, (count_sequences(offsets), q.shape[1], "N"))
    expect_array("v", v, FLOATS, (q.shape[0], "Dv"))
    expect_array("attn_bias", attn_bias, FLOATS, (k.shape[0], "L", k.shape[2]))
    dtype = read_as(q)
    q, k, v = _widened(q, k, v)
    given = {"q": q, "k": k, "v": v, "attn_bias": attn_bias}
    result = _run("attend", given, offsets, [1, False, allows_tf32(precision, q)], cut=max_seq_len)[0]
    return result if dtype_of(result) == dtype else _cast(result, dtype)
