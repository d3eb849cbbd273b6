"""What the jagged functions mean, in any library. The reference is a float64 loop over the sequences."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch

from planner import jagged
from planner.ops.rows import Rows
from tests.support.arrays import COLUMNS, ROWS, Guarded, Layout, put
from tests.support.elements import dtype_of, roundoff, widen

# Lengths around the tiles' sizes, with odd areas so that blocks start at every alignment. The first three
# rows and the last two belong to no sequence.
LENGTHS = (0, 5, 131, 0, 1, 64, 2, 67, 3, 0)
SPARE_ELEMENTS = 9


def edges_of(lengths, first=3):
    return first + np.cumsum([0, *lengths])


def _rows(like, edges, pieces, *width):
    out = like.new_zeros((len(like), *width))
    for (begin, end), piece in zip(pairwise(edges), pieces, strict=True):
        out[begin:end] = piece
    return out


def _cut(x, edges):
    return [x[begin:end] for begin, end in pairwise(edges)]


def _unflatten(blocks, edges):
    sides = np.diff(edges).tolist()
    return [
        flat.reshape(n, n) for n, flat in zip(sides, _cut(blocks, edges_of(np.square(sides), 0)), strict=True)
    ]


def _flatten(matrices, total):
    flat = torch.cat([matrix.reshape(-1) for matrix in matrices])
    return torch.nn.functional.pad(flat, (0, total - len(flat)))


def _padded(matrices, shape, value):
    out = torch.full((len(matrices), *shape), value, dtype=torch.float64)
    for place, matrix in enumerate(matrices):
        corner = matrix[: shape[0], : shape[1]]
        out[place, : corner.shape[0], : corner.shape[1]] = corner
    return out


class Function(NamedTuple):
    shapes: list
    call: object  # (offsets, *arrays)
    reference: object  # (edges, *float64 tensors)
    exact: bool = True  # on small integers
    scales: tuple = ()


def functions(count, rows, area, longest, d, n):
    """Every function, for `count` sequences in `rows` rows whose blocks lie in `area` elements."""
    x, y, blocks, short = (rows, d), (rows, n), (area,), max(longest - 4, 1)

    def pairs(edges, *arrays):
        return zip(*(_cut(array, edges) for array in arrays), strict=True)

    def attention(masked):
        def reference(edges, q, k, v):
            shares = [(q @ k.T).softmax(1) / 7 for q, k in pairs(edges, q, k)]
            kept = [share.triu() if masked else share for share in shares]
            return _rows(q, edges, [share @ v for share, v in zip(kept, _cut(v, edges), strict=True)], n)

        def call(o, *qkv):
            return jagged.jagged_flash_attention_basic(*qkv, o, 7, masked)

        return Function([x, x, y], call, reference, False, (2 * max(d, 1) ** -0.5,))

    def dense_attention(edges, q, k, v, bias):
        each = enumerate(pairs(edges, q, v))
        return torch.stack([(q @ k[i] + bias[i, : len(q)]).softmax(0).T @ v for i, (q, v) in each])

    def block_softmax(axis):
        return Function(
            [blocks],
            lambda o, b: jagged.jagged2_softmax(b, o, transpose=axis == 0),
            lambda e, b: _flatten([block.softmax(axis) for block in _unflatten(b, e)], area),
            False,
        )

    def prepended(edges, a, b):
        joined = [torch.cat([a[i : i + 1], piece]) for i, piece in enumerate(_cut(b, edges))]
        return _rows(torch.cat([a, b]), edges + np.arange(count + 1), joined)

    return {
        "dense_bmm": Function(
            [x, (count, d, n)],
            lambda o, x, y: jagged.jagged_dense_bmm(x, y, o),
            lambda e, x, y: _rows(x, e, [piece @ y[i] for i, piece in enumerate(_cut(x, e))], n),
        ),
        "jagged_bmm": Function(
            [x, y],
            lambda o, x, y: jagged.jagged_jagged_bmm(x, y, o),
            lambda e, x, y: torch.stack([x.T @ y for x, y in pairs(e, x, y)]),
        ),
        "block_products": Function(
            [x, x],
            lambda o, x, y: jagged.jagged_jagged_bmm_jagged_out(x, y, o, total=area),
            lambda e, x, y: _flatten([x @ y.T for x, y in pairs(e, x, y)], area),
        ),
        "apply_blocks": Function(
            [blocks, y],
            lambda o, b, y: jagged.array_jagged_bmm_jagged_out(b, y, o),
            lambda e, b, y: _rows(y, e, map(torch.mm, _unflatten(b, e), _cut(y, e)), n),
        ),
        "softmax": Function(
            [x],
            lambda o, x: jagged.jagged_softmax(x, o),
            lambda e, x: _rows(x, e, [piece.softmax(0) for piece in _cut(x, e)], d),
            False,
        ),
        "row_softmax": block_softmax(1),
        "column_softmax": block_softmax(0),
        "pad": Function(
            [x],
            lambda o, x: jagged.jagged_to_padded_dense(x, o, short, -2.5),
            lambda e, x: _padded(_cut(x, e), (short, d), -2.5),
        ),
        "unpad": Function(
            [(count, longest + 1, d)],
            lambda o, dense: jagged.dense_to_jagged(dense, o, total=rows),
            lambda e, dense: _rows(
                dense.new_zeros(rows), e, [dense[i, :size] for i, size in enumerate(np.diff(e))], d
            ),
        ),
        "pad_blocks": Function(
            [blocks],
            lambda o, b: jagged.jagged2_to_padded_dense(b, o, short, padding_value=3),
            lambda e, b: _padded(_unflatten(b, e), (short, short), 3),
        ),
        "add": Function(
            [x, (count, longest, d)],
            lambda o, x, y: jagged.jagged_dense_elementwise_add(x, o, y),
            lambda e, x, y: _rows(x, e, [p + y[i, : len(p)] for i, p in enumerate(_cut(x, e))], d),
        ),
        "multiply": Function(
            [blocks, (longest, longest + 2)],
            lambda o, b, y: jagged.jagged_dense_elementwise_mul_jagged_out(b, y, o),
            lambda e, b, y: _flatten([m * y[: len(m), : len(m)] for m in _unflatten(b, e)], area),
        ),
        "prepend": Function(
            [(count,), (rows,)], lambda o, a, b: jagged.dense_jagged_cat_jagged_out(a, b, o)[0], prepended
        ),
        "differences": Function(
            [(rows,)],
            lambda o, a: jagged.jagged_self_substraction_jagged_out(a, o, total=area),
            lambda e, a: _flatten([p[:-1, None] - p[None, 1:] for p in _cut(a, e)], area),
        ),
        "attention": attention(False),
        "masked_attention": attention(True),
        "dense_attention": Function(
            [x, (count, d, n + 30), y, (count, longest + 3, n + 30)],
            lambda o, *arrays: jagged.jagged_dense_flash_attention(*arrays, o),
            dense_attention,
            False,
            (2 * max(d, 1) ** -0.5,),
        ),
    }


NAMES = list(functions(1, 1, 1, 1, 1, 1))
ON_GROUPED_MATMUL = ["dense_bmm", "jagged_bmm"]
TILED = ["block_products", "apply_blocks", "attention", "masked_attention", "dense_attention"]
ROW_WISE = [name for name in NAMES if name not in (*ON_GROUPED_MATMUL, *TILED)]


def function_for(name, edges, d=72, n=40):
    sides = np.diff(edges)
    area = int(sides @ sides) + SPARE_ELEMENTS
    return functions(len(sides), int(edges[-1]) + 2, area, int(sides.max(initial=0)), d, n)[name]


def draw(shape, dtype, exact, scale=1.0, seed=0):
    generator = np.random.default_rng(seed)
    values = generator.integers(-3, 4, shape) if exact else generator.standard_normal(shape) * scale
    return np.asarray(values, np.float64).astype(dtype_of(dtype))


def inputs_of(function, dtype):
    scales = (*function.scales, 1, 1, 1, 1)
    return [draw(shape, dtype, function.exact, scales[at], at) for at, shape in enumerate(function.shapes)]


def assert_close(actual, expected, exact, slack=4, floor=0.0):
    """Inexact results may be off by a few roundings of the element, and of the largest in its row.

    `floor` adds a share of the largest of all, for results in which whole rows cancel to nothing.
    """
    assert actual.shape == expected.shape
    if exact:
        np.testing.assert_array_equal(widen(actual), widen(expected.astype(actual.dtype)))
        return
    sizes = np.abs(np.nan_to_num(expected))
    typical = sizes.max(axis=-1, keepdims=True, initial=0) if expected.ndim > 1 else sizes
    unit = max(roundoff(actual.dtype.name) * (4 if actual.itemsize > 2 else 1), 1e-13)
    bound = slack * unit * (sizes + typical + sizes.sum() / max(sizes.size, 1) + floor * sizes.max(initial=0))
    wrong = ~((np.abs(widen(actual) - expected) <= bound) | (np.isnan(widen(actual)) & np.isnan(expected)))
    assert not wrong.any(), (
        f"{wrong.sum()} wrong from {np.argwhere(wrong)[0]}: {actual[wrong]} {expected[wrong]}"
    )


def verify(library, function, edges, values, offsets=None, layout=ROWS):
    """Checks the result and, on PyTorch, every gradient."""
    offsets = put(library, edges) if offsets is None else offsets
    arrays = [put(library, array, layout) for array in values]
    leaves = [torch.from_numpy(widen(array)).requires_grad_() for array in values]
    expected = function.reference(edges, *leaves)
    result = library.read(function.call(offsets, *arrays))
    assert result.dtype == values[0].dtype
    assert_close(result, expected.detach().numpy(), function.exact)
    if not library.name.startswith("torch"):
        return
    grad = draw(expected.shape, values[0].dtype.name, function.exact, seed=9)
    arrays = [array.requires_grad_() for array in arrays]
    gradients = torch.autograd.grad(function.call(offsets, *arrays), arrays, put(library, grad, layout))
    references = torch.autograd.grad(expected, leaves, torch.from_numpy(widen(grad)))
    for gradient, reference in zip(gradients, references, strict=True):
        assert_close(library.read(gradient), reference.numpy(), function.exact, slack=8, floor=0.1)


def verify_named(library, name, dtype, lengths=LENGTHS, layout=ROWS, **sizes):
    edges = edges_of(lengths)
    function = function_for(name, edges, **sizes)
    verify(library, function, edges, inputs_of(function, dtype), layout=layout)


class PoisonedMemory:
    @pytest.fixture(autouse=True)
    def _poison_results_and_scratch(self, monkeypatch):
        plain = Rows.empty

        def empty(rows, shape, dtype):
            array = plain(rows, shape, dtype)
            array[...] = -1 if dtype.startswith("int") else np.nan
            return array

        monkeypatch.setattr(Rows, "empty", empty)


class JaggedContract(PoisonedMemory):
    @pytest.mark.parametrize("name", NAMES)
    def test_bfloat16(self, library, name):
        verify_named(library, name, "bfloat16")

    @pytest.mark.parametrize("name", NAMES)
    def test_float64(self, library, name):
        verify_named(library, name, "float64", (33, 0, 70, 1), d=70, n=66)

    @pytest.mark.parametrize("name", ["block_products", "masked_attention", "softmax", "add"])
    def test_float32(self, library, name):
        verify_named(library, name, "float32", (33, 0, 70, 1), d=12, n=5)

    @pytest.mark.parametrize("name", ["block_products", "attention", "softmax", "multiply"])
    def test_float16_with_wide_rows(self, library, name):
        verify_named(library, name, "float16", (70, 0, 9), d=136, n=131)

    @pytest.mark.parametrize("name", ["block_products", "attention"])
    def test_narrow_rows(self, library, name):
        verify_named(library, name, "bfloat16", (65, 17), d=3, n=1)

    @pytest.mark.parametrize(
        "layout", [COLUMNS, Layout("rows", "shifted"), Layout("rows", "strided")], ids=str
    )
    @pytest.mark.parametrize("name", [*TILED, *ROW_WISE])
    def test_layouts(self, library, name, layout):
        verify_named(library, name, "bfloat16", (9, 0, 20), layout)

    @pytest.mark.parametrize("name", [*TILED, *ROW_WISE])
    def test_only_empty_sequences(self, library, name):
        verify_named(library, name, "bfloat16", (0, 0))

    @pytest.mark.parametrize("sizes", [{"d": 0, "n": 8}, {"d": 8, "n": 0}], ids=str)
    @pytest.mark.parametrize("name", ["block_products", "attention", "softmax", "pad"])
    def test_no_columns(self, library, name, sizes):
        verify_named(library, name, "bfloat16", (4, 1), **sizes)

    @pytest.mark.parametrize("name", NAMES)
    def test_no_sequences(self, library, name):
        function = functions(0, 0, 0, 0, 72, 40)[name]
        arrays = [put(library, values) for values in inputs_of(function, "bfloat16")]
        assert library.read(function.call(put(library, np.zeros(1, np.int64)), *arrays)).size == 0

    @pytest.mark.parametrize("kind", [list, np.int32, np.int64])
    @pytest.mark.parametrize("name", ["dense_bmm", "block_products", "softmax", "prepend"])
    def test_host_offsets(self, library, name, kind):
        edges = edges_of((4, 0, 7))
        function = function_for(name, edges)
        offsets = edges.tolist() if kind is list else np.repeat(edges.astype(kind), 2)[::2]
        verify(library, function, edges, inputs_of(function, "bfloat16"), offsets)

    @pytest.mark.parametrize("skip", range(0, 16, 3))
    def test_blocks_at_any_alignment(self, library, skip):
        edges = edges_of((63, 1, 72, 7))
        products = function_for("block_products", edges)
        x, y = inputs_of(products, "bfloat16")
        expected = products.reference(edges, *(torch.from_numpy(widen(array)) for array in (x, y))).numpy()
        out = Guarded(library, expected.shape, x.dtype, Layout(skip=skip))
        arrays = [put(library, array) for array in (x, y, edges)]
        assert jagged.jagged_jagged_bmm_jagged_out(*arrays, out=out.array) is out.array
        assert_close(out.read(), expected, exact=True)
        assert not len(out.stray_bytes(writable=True))
        rows = function_for("apply_blocks", edges, n=72)
        verify(library, rows, edges, inputs_of(rows, "bfloat16"), layout=Layout(skip=skip))

    def test_sizes_are_found_when_not_given(self, library):
        offsets, x = (
            put(library, np.array([1, 4, 4, 6])),
            put(library, np.ones((7, 72), dtype_of("bfloat16"))),
        )
        assert jagged.jagged_jagged_bmm_jagged_out(x, x, offsets).shape == (13,)
        assert jagged.jagged_self_substraction_jagged_out(x[:, 0], offsets).shape == (5,)
        assert jagged.dense_to_jagged(x[:3], offsets).shape == (6,)

    def test_out_may_be_strided_or_an_input(self, library):
        values, offsets = np.arange(12.0), put(library, np.array([0, 2, 6, 9]))
        out = Guarded(library, (9,), values.dtype, Layout("rows", "strided"))
        dense = put(library, values.reshape(3, 4))
        jagged.dense_to_jagged(dense, offsets, out=out.array)
        jagged.dense_to_jagged(dense, offsets, out=dense.reshape(12)[3:])
        for result in (out.read(), library.read(dense).reshape(12)[3:]):
            assert result.tolist() == [0, 1, 4, 5, 6, 7, 8, 9, 10]
        assert not len(out.stray_bytes(writable=True))

    def test_out_of_one_row_may_have_any_stride(self, library):
        out = library.view(library.allocate(64), 0, (1, 3), np.dtype(float), (0, 1))
        jagged.dense_to_jagged(put(library, np.ones((1, 1, 3))), put(library, np.array([0, 1])), out=out)
        assert library.read(out).tolist() == [[1, 1, 1]]

    @pytest.mark.parametrize("dtype", [np.int32, np.int64])
    def test_integers_move_unchanged(self, library, dtype):
        top = int(np.iinfo(dtype).max)
        ids, offsets = put(library, np.array([1, top, 3], dtype)), put(library, np.array([0, 2, 2, 3], dtype))
        padded = jagged.jagged_to_padded_dense(ids, offsets, 2, top - 1)
        assert library.read(padded).tolist() == [[1, top], [top - 1] * 2, [3, top - 1]]
        assert library.read(jagged.dense_to_jagged(padded, offsets)).tolist() == [1, top, 3]
        joined, lengthened = map(library.read, jagged.dense_jagged_cat_jagged_out(ids, ids, offsets))
        assert (joined.tolist(), lengthened.tolist()) == ([1, 1, top, top, 3, 3], [0, 3, 4, 6])
        assert lengthened.dtype == dtype

    def test_boolean_mask(self, library):
        blocks, mask = put(library, np.arange(1.0, 6)), put(library, np.triu(np.ones((2, 2))))
        result = jagged.jagged_dense_elementwise_mul_jagged_out(blocks, mask > 0, [0, 1, 3])
        assert library.read(result).tolist() == [1, 2, 3, 0, 5]

    def test_softmax_of_extreme_values(self, library):
        edges = edges_of((300, 2))
        function = function_for("softmax", edges)
        (x,) = inputs_of(function, "bfloat16")
        x[:290, 0], x[:, 1], x[100, 2], x[100, 3], x[:, 4], x[7, 5] = (
            -np.inf,
            -np.inf,
            np.inf,
            np.nan,
            -3e38,
            3e38,
        )
        verify(library, function, edges, [x])

    @pytest.mark.parametrize("name", ["softmax", "row_softmax", "column_softmax"])
    @pytest.mark.parametrize("shift", [-95, -48, 78, 86])
    def test_softmax_near_the_ends_of_float32(self, library, name, shift):
        edges = edges_of((40, 2, 9))
        function = function_for(name, edges)
        (x,) = inputs_of(function, "bfloat16")
        verify(library, function, edges, [(widen(x) + shift).astype(x.dtype)])

    def test_bias_can_mask(self, library):
        edges = edges_of((150, 3))
        function = function_for("dense_attention", edges)
        q, k, v, bias = inputs_of(function, "bfloat16")
        bias[0, :140, 0], bias[0, :70, 1], bias[0, 3:, 2], bias[1, 3:] = -np.inf, -3e38, -1e9, np.nan
        verify(library, function, edges, [q, k, v, bias])

    @pytest.mark.parametrize("name", TILED[:3])
    def test_nan_stays_in_its_sequence(self, library, name):
        edges = edges_of((5, 9, 6))
        function = function_for(name, edges)
        values = inputs_of(function, "bfloat16")
        for array in values:
            array[slice(25, 106) if array.ndim == 1 else slice(8, 17)] = np.nan
        verify(library, function, edges, values)
