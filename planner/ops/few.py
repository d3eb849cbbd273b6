"""The expert layer for a few tokens, in two launches. Each slot reads its own expert, and none is sorted."""

from collections.abc import Sequence
from typing import Any, Final

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.few_tokens.specs import (
    ACCESS,
    MOST_COLUMNS,
    MOST_SLOTS,
    SlotProducts,
    SlotProductsArguments,
    Tiling,
)
from dsl_kernels.rows.specs import Indices, Matrix
from planner.arrays import Description
from planner.arrays.coded import Coded
from planner.ops.checks import NO_PADDING, dtype_of
from planner.ops.device_rows import DeviceRows
from planner.ops.rows import Array

TYPES: Final = ("bfloat16", "float16", "float32")
FIRST: Final = Tiling()
SECOND: Final = Tiling()
SAVED_SECONDS: Final = 12e-6  # what sorting, gathering and summing take in passes of their own
CACHE_SPEEDUP: Final = 1.5  # L2's rate over the memory's: every slot's matrices pass through it


def is_faster(tokens: int, top_k: int, experts: int, expert_bytes: int, bandwidth: float) -> bool:
    """Than grouped products, which read an expert once however many slots have it."""
    slots = tokens * top_k
    if not 0 < slots <= MOST_SLOTS:
        return False
    distinct = experts * (1 - max(1 - top_k / experts, 0) ** tokens)  # expected, under even routing
    return (slots / CACHE_SPEEDUP - distinct) * expert_bytes / bandwidth < SAVED_SECONDS


def serves(rows: DeviceRows, x: Array, w_in: Array, w_out: Array, expert_ids: Array) -> bool:
    (tokens, top_k), (experts, inner, hidden) = expert_ids.shape, w_out.shape
    dtype = dtype_of(x)
    expert_bytes = hidden * (w_in.shape[2] + inner) * ITEMSIZE[dtype]
    return (
        dtype in TYPES
        and not rows.batch_invariant  # These kernels sum in an order of their own.
        and not (isinstance(w_in, Coded) or isinstance(w_out, Coded))
        and is_faster(tokens, top_k, experts, expert_bytes, rows.facts.bandwidth)
        and 0 < inner <= MOST_COLUMNS
        and 0 < hidden <= MOST_COLUMNS
        and inner % FIRST.lines == hidden % SECOND.lines == 0
        and all(_sums_whole_strips(rows.library.describe(array)) for array in (x, w_in, w_out))
    )


def _sums_whole_strips(array: Description) -> bool:
    """Axis 1 is the summed one, of x and of both stacks of matrices."""
    dtype, shape, strides, _, address = array
    steps = [strides[axis] for axis, extent in enumerate(shape) if axis != 1 and extent > 1]
    aligned = address % ACCESS == 0 and all(n * ITEMSIZE[dtype] % ACCESS == 0 for n in (shape[1], *steps))
    return strides[1] == 1 and aligned


def layer(
    rows: DeviceRows,
    x: Array,
    w_in: Array,
    w_out: Array,
    expert_ids: Array,
    expert_weights: Array,
    activation: str | None,
    bias_in: Array,
    bias_out: Array,
    hidden_dtype: str,
    extras: Sequence[Any] = (),
) -> Array:
    tokens, top_k = expert_ids.shape
    # Any copy comes first: the second kernel reads the ids before it waits for the kernel before it.
    ids, weights = rows.contiguous(expert_ids), rows.contiguous(expert_weights)
    hidden = rows.empty((tokens * top_k, w_out.shape[1]), hidden_dtype)
    out = rows.empty(x.shape, dtype_of(x))
    _multiply(rows, x, w_in, bias_in, ids, hidden, FIRST, activation=activation, extras=extras)
    _multiply(rows, hidden, w_out, bias_out, ids, out, SECOND, weights=weights)
    return out


def _multiply(
    rows: DeviceRows,
    vectors: Array,
    matrices: Array,
    bias: Array,
    ids: Array,
    out: Array,
    tiling: Tiling,
    activation: str | None = None,
    weights: Array = None,
    extras: Sequence[Any] = (),
) -> None:
    extra_dtypes, extra_matrices = rows.extras_of(extras)
    spec = SlotProducts(
        dtype=dtype_of(matrices),
        vector_dtype=dtype_of(vectors),
        out_dtype=dtype_of(out),
        index_dtype=dtype_of(ids),
        bias_dtype=None if bias is None else dtype_of(bias),
        tiling=tiling,
        activation=activation,
        weight_dtype=None if weights is None else dtype_of(weights),
        extras=extra_dtypes,
    )
    (experts, depth, _), (expert_stride, _, column_stride) = matrices.shape, rows.strides(matrices)
    all_slots = ids.shape[0] * ids.shape[1]
    slots = all_slots // out.shape[0]
    arguments = SlotProductsArguments(
        vectors=rows.address(vectors),
        vector_stride=rows.strides(vectors)[0],
        matrices=rows.address(matrices),
        expert_stride=expert_stride,
        column_stride=column_stride,
        bias=Matrix(0, 0, 0) if bias is None else Matrix(rows.address(bias), *rows.strides(bias)),
        ids=Indices(rows.address(ids), experts, NO_PADDING),
        weights=rows.address(weights),
        out=rows.address(out),
        rows=out.shape[0],
        width=out.shape[1],
        strips=depth // spec.strip,
        slots=slots,
        sharing=all_slots // vectors.shape[0],
        part_bits=max(tiling.warps // slots, 1).bit_length() - 1,
        extras=extra_matrices,
    )
    rows.launch(spec, arguments)
