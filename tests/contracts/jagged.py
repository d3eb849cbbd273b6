"""What the jagged functions mean, in any library."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from planner import jagged
from planner.ops.rows import Rows
from planner.running.products import REPEATS
from tests.support.arrays import COLUMNS, ROWS, Guarded, Layout, put
from tests.support.elements import dtype_of, roundoff, widen
from tests.support.jagged_functions import (
    LENGTHS,
    NAMES,
    ON_GROUPED_MATMUL,
    RECTANGULAR,
    ROW_WISE,
    SPARE_ELEMENTS,
    TILED,
    edges_of,
    function_for,
    functions,
    multi_head,
    rectangular,
    rectangular_for,
    sequences_of,
)


def draw(shape, dtype, exact, scale=1.0, seed=0):
    generator = np.random.default_rng(seed)
    values = generator.integers(-3, 4, shape) if exact else generator.standard_normal(shape) * scale
    return np.asarray(values, np.float64).astype(dtype_of(dtype))


def inputs_of(function, dtype):
    scales = (*function.scales, 1, 1, 1, 1)
    return [draw(shape, dtype, function.exact, scales[at], at) for at, shape in enumerate(function.shapes)]


def with_cut(name, edges, cut):
    """The function, whose reference drops what lies past the cut; and inputs that hold NaN there."""
    sides = np.diff(edges)
    kept = sides.clip(max=cut)
    starts = edges_of(sides * sides, 0)
    rows = np.concatenate([begin + np.arange(size) for begin, size in zip(edges, kept, strict=False)])
    corners = [np.add.outer(np.arange(k) * n, np.arange(k)).ravel() for n, k in zip(sides, kept, strict=True)]
    elements = np.concatenate([start + corner for start, corner in zip(starts, corners, strict=False)])
    all_rows, area = int(edges[-1]) + 2, int(starts[-1]) + SPARE_ELEMENTS
    whole = functions(len(sides), all_rows, area, cut, 72, 40, cut)[name]
    short = functions(len(sides), len(rows), len(elements), cut, 72, 40, cut)[name]
    places = [{all_rows: rows, area: elements}.get(shape[0], slice(None)) for shape in whole.shapes]

    def reference(_, *arrays):
        result = short.reference(edges_of(kept, 0), *(a[at] for a, at in zip(arrays, places, strict=True)))
        if result.ndim == 3:
            return result
        out = result.new_zeros(area if result.ndim == 1 else (all_rows, result.shape[1]))
        out[elements if result.ndim == 1 else rows] = result
        return out

    inputs = [np.full(shape, np.nan, dtype_of("bfloat16")) for shape in whole.shapes]
    for poisoned, values, at in zip(inputs, inputs_of(whole, "bfloat16"), places, strict=True):
        poisoned[at] = values[at]
    return whole._replace(reference=reference), inputs


def assert_close(actual, expected, exact, slack=4, floor=0.0, rounded_as=None):
    """Inexact results may be off by a few roundings of the element, and of the largest in its row.

    `floor` adds a share of the largest of all, for results in which whole rows cancel to nothing.
    `rounded_as` is a narrower type than the result's, whose roundings count instead.
    """
    assert actual.shape == expected.shape
    if exact:
        np.testing.assert_array_equal(widen(actual), widen(expected.astype(actual.dtype)))
        return
    sizes = np.abs(np.nan_to_num(expected))
    typical = sizes.max(axis=-1, keepdims=True, initial=0) if expected.ndim > 1 else sizes
    unit = max(roundoff(actual.dtype.name) * (4 if actual.itemsize > 2 else 1), 1e-13)
    unit = roundoff(rounded_as) if rounded_as else unit
    bound = slack * unit * (sizes + typical + sizes.sum() / max(sizes.size, 1) + floor * sizes.max(initial=0))
    wrong = ~((np.abs(widen(actual) - expected) <= bound) | (np.isnan(widen(actual)) & np.isnan(expected)))
    assert not wrong.any(), (
        f"{wrong.sum()} wrong from {np.argwhere(wrong)[0]}: {actual[wrong]} {expected[wrong]}"
    )


def verify(library, function, edges, values, offsets=None, layout=ROWS, rounded_as=None):
    """Checks the result and, on PyTorch, every gradient."""
    offsets = put(library, edges) if offsets is None else offsets
    arrays = [put(library, array, layout) for array in values]
    leaves = [torch.from_numpy(widen(array)).requires_grad_() for array in values]
    expected = function.reference(edges, *leaves)
    result = library.read(function.call(offsets, *arrays))
    assert result.dtype == values[0].dtype
    assert_close(result, expected.detach().numpy(), function.exact, rounded_as=rounded_as)
    if not library.name.startswith("torch"):
        return
    grad = draw(expected.shape, values[0].dtype.name, function.exact, seed=9)
    arrays = [array.requires_grad_() for array in arrays]
    gradients = torch.autograd.grad(function.call(offsets, *arrays), arrays, put(library, grad, layout))
    references = torch.autograd.grad(expected, leaves, torch.from_numpy(widen(grad)))
    for gradient, reference in zip(gradients, references, strict=True):
        assert_close(library.read(gradient), reference.numpy(), function.exact, 8, 0.1, rounded_as)


def verify_float16(library, call, reference, values):
    """The last of the values is the result's gradient. Errors are relative to each row's largest element."""
    *values, grad = (array.astype(np.float16) for array in values)
    arrays = [put(library, array).requires_grad_() for array in values]
    leaves = [torch.from_numpy(widen(array)).requires_grad_() for array in values]
    result, expected = call(*arrays), reference(*leaves)
    results = [result.detach(), *torch.autograd.grad(result, arrays, put(library, grad))]
    references = [expected.detach(), *torch.autograd.grad(expected, leaves, torch.from_numpy(widen(grad)))]
    for actual, wanted in zip(results, references, strict=True):
        bound = 2**-6 * wanted.abs().amax(1, keepdim=True).numpy() + 2**-24
        assert (np.abs(widen(library.read(actual)) - wanted.numpy()) <= bound).all()


def verify_named(library, name, dtype, lengths=LENGTHS, layout=ROWS, **sizes):
    edges = edges_of(lengths)
    function = function_for(name, edges, **sizes)
    verify(library, function, edges, inputs_of(function, dtype), layout=layout)


def verify_rectangular(library, name, lengths, y_lengths, dtype="bfloat16", layout=ROWS, **keywords):
    pair = edges_of(lengths), edges_of(y_lengths, first=1)
    function = rectangular_for(name, *pair, **keywords)
    offsets = [put(library, edges) for edges in pair]
    verify(library, function, pair, inputs_of(function, dtype), offsets, layout)


def verify_heads(library, heads, lengths, longest, layout=ROWS):
    """What no sequence owns, or lies past the cut, is NaN."""
    edges = edges_of(lengths)
    function = multi_head(heads, int(edges[-1]) + 2, 72, 40, longest)
    values, unread = inputs_of(function, "bfloat16"), np.ones(edges[-1] + 2, bool)
    for sequence in sequences_of(unread, edges):
        sequence[:longest] = False
    for array in values:
        array[:, unread] = np.nan
    verify(library, function, edges, values, layout=layout)


def verify_mixed_attention(library, dtypes):
    """Each gradient is as exact as its own type, so no operand was rounded to another's."""
    edges = edges_of((33, 0, 70, 2))
    function = function_for("dense_attention", edges, d=70, n=66)
    values = [inputs_of(function, dtype)[at] for at, dtype in enumerate((*dtypes, "float64"))]
    verify(library, function, edges, values)


class PoisonedMemory:
    @pytest.fixture(autouse=True)
    def _poison_results_and_scratch(self, monkeypatch):
        plain = Rows.empty

        def empty(rows, shape, dtype):
            array = plain(rows, shape, dtype)
            array[...] = -1 if dtype.startswith("int") else np.nan
            return array

        monkeypatch.setattr(Rows, "empty", empty)
        REPEATS.clear()  # They allocate by themselves.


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

    @pytest.mark.parametrize(
        "name", [*ON_GROUPED_MATMUL, "block_products", "apply_blocks", "dense_attention"]
    )
    def test_tf32(self, library, name):
        edges = edges_of((33, 0, 70, 9))
        function = function_for(name, edges, d=70, n=66, precision="tf32")
        # tf32 has float16's digits, and here the scores' factors are rounded too.
        verify(library, function, edges, inputs_of(function, "float32"), rounded_as="float16")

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

    @pytest.mark.parametrize("cut", [None, 67])
    @pytest.mark.parametrize("name", RECTANGULAR)
    def test_rectangular_blocks(self, library, name, cut):
        verify_rectangular(library, name, LENGTHS, (4, 131, 3, 0, 65, 0, 1, 130, 64, 7), max_seq_len=cut)

    def test_rectangular_blocks_in_float64(self, library):
        verify_rectangular(library, "block_products", (33, 0, 70, 1), (5, 2, 17, 66), "float64", d=70)

    @pytest.mark.parametrize("name", RECTANGULAR)
    def test_rectangular_blocks_of_operands_that_are_copied(self, library, name):
        verify_rectangular(library, name, (9, 0, 20), (31, 6, 3), layout=COLUMNS)

    @pytest.mark.parametrize("name", RECTANGULAR)
    def test_many_rows_against_few_or_none(self, library, name):
        """The blocks are far smaller than the squares of those rows."""
        verify_rectangular(library, name, (700, 1, 300, 0), (1, 650, 0, 300))

    @pytest.mark.parametrize("name", RECTANGULAR)
    def test_y_may_have_no_rows(self, library, name):
        function, pair = rectangular(name, 5, 0, 0, 72), ([0, 2, 5], [0, 0, 0])
        verify(library, function, pair, inputs_of(function, "bfloat16"), pair)

    @pytest.mark.parametrize("on_host", [0, 1])
    def test_either_offsets_may_lie_on_the_host_and_sizes_are_found(self, library, on_host):
        pair = [put(library, np.array(edges)) for edges in ([1, 3, 4], [0, 1, 4])]
        pair[on_host] = library.read(pair[on_host]).astype(np.int32)
        x, y = (put(library, np.ones((rows, 72), dtype_of("bfloat16"))) for rows in (6, 4))
        blocks = jagged.jagged_jagged_bmm_jagged_out(x, y, pair[0], y_offsets=pair[1])
        assert widen(library.read(blocks)).tolist() == [72] * 5
        rows = jagged.array_jagged_bmm_jagged_out(blocks, y, pair[0], y_offsets=pair[1])
        assert widen(library.read(rows)).tolist() == [[value] * 72 for value in (0, 72, 72, 216)]

    @pytest.mark.parametrize("name", RECTANGULAR)
    def test_rectangular_results_stay_inside_out(self, library, name):
        pair = edges_of((63, 1, 72, 7)), edges_of((5, 67, 0, 129))
        function = rectangular_for(name, *pair)
        values = inputs_of(function, "bfloat16")
        expected = function.reference(pair, *(torch.from_numpy(widen(array)) for array in values)).numpy()
        out = Guarded(library, expected.shape, values[0].dtype, Layout(skip=3))
        call = rectangular_for(name, *pair, out=out.array).call
        assert call([put(library, e) for e in pair], *(put(library, v) for v in values)) is out.array
        assert_close(out.read(), expected, exact=True)
        assert not len(out.stray_bytes(writable=True))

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

    @pytest.mark.parametrize(("heads", "longest"), [(3, 131), (2, 66), (1, 66), (0, 66)])
    def test_heads(self, library, heads, longest):
        verify_heads(library, heads, LENGTHS, longest)

    @pytest.mark.parametrize("layout", [COLUMNS, Layout("rows", "shifted")], ids=str)
    def test_heads_that_are_copied(self, library, layout):
        verify_heads(library, 3, (9, 0, 20), 20, layout)

    def test_heads_may_be_interleaved_or_shared(self, library):
        edges = edges_of((70, 0, 9))
        function = multi_head(3, 84, 72, 40, 70)

        def heads_first(call):
            return lambda o, q, k, v: call(o, q.swapaxes(0, 1), k.expand(3, -1, -1), v.swapaxes(0, 1))

        viewed = function._replace(
            shapes=[(84, 3, 72), (84, 72), (84, 3, 40)],
            call=heads_first(function.call),
            reference=heads_first(function.reference),
        )
        verify(library, viewed, edges, inputs_of(viewed, "bfloat16"))

    @pytest.mark.parametrize(
        "dtypes", [("bfloat16", "float64", "float32"), ("float64", "float16", "bfloat16")], ids=str
    )
    def test_dense_attention_of_different_types(self, library, dtypes):
        verify_mixed_attention(library, dtypes)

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

    @pytest.mark.parametrize(("dtype", "d", "n"), [("bfloat16", 72, 40), ("float64", 70, 66)])
    def test_a_column_that_the_bias_masks_whole_gives_zeros(self, library, dtype, d, n):
        edges = edges_of((150, 3))
        function = function_for("dense_attention", edges, d, n)
        q, k, v, bias = inputs_of(function, dtype)
        bias[0, :, 5] = bias[1] = -np.inf

        def reference(edges, q, k, v, bias):
            each = zip(k, sequences_of(q, edges), sequences_of(v, edges), bias, strict=True)
            return torch.stack(
                [scaled_dot_product_attention(k.T, q, v, b[: len(q)].T, scale=1) for k, q, v, b in each]
            )

        verify(library, function._replace(reference=reference), edges, [q, k, v, bias])

    @pytest.mark.parametrize("name", ["row_softmax", "column_softmax"])
    def test_a_softmax_of_nothing_is_nan_in_its_line_alone(self, library, name):
        edges = edges_of((40, 1, 9))
        function = function_for(name, edges)
        (blocks,) = inputs_of(function, "bfloat16")
        blocks[80:120] = blocks[7:1600:40] = blocks[1600] = -np.inf
        verify(library, function, edges, [blocks])

    @pytest.mark.parametrize(
        "name", [*ON_GROUPED_MATMUL, *TILED, "softmax", "row_softmax", "column_softmax", "multiply"]
    )
    def test_max_seq_len_cuts(self, library, name):
        edges = edges_of((5, 200, 0, 67, 68))
        function, inputs = with_cut(name, edges, 67)
        verify(library, function, edges, inputs)

    def test_max_seq_len_keeps_the_places(self, library):
        ones, offsets = put(library, np.ones(9)), put(library, np.array([0, 3]))
        rows = jagged.array_jagged_bmm_jagged_out(ones, ones[:3, None], offsets, max_seq_len=2)
        assert library.read(rows).tolist() == [[2], [2], [0]]
        values, offsets = put(library, np.array([1.0, 2, 4, 8, 16, 32])), put(library, np.array([0, 4, 6]))
        blocks = jagged.jagged_self_substraction_jagged_out(values, offsets, max_seq_len=2)
        assert library.read(blocks).tolist() == [-1, -3, 0, 0, -2, 0, 0, 0, 0, -16]
        for cut, expected in [(2, [16, 1, 2, 0, 0, 32, 16, 32]), (0, [16, 0, 0, 0, 0, 32, 0, 0])]:
            joined, lengthened = jagged.dense_jagged_cat_jagged_out(
                values[4:], values, offsets, max_seq_len=cut
            )
            assert (library.read(joined).tolist(), library.read(lengthened).tolist()) == (expected, [0, 5, 8])

    @pytest.mark.parametrize(("dtype", "start"), [(np.int32, 1766739600), (np.int64, 2**62)])
    def test_integer_arithmetic_is_exact(self, library, dtype, start):
        times, offsets = put(library, start + np.array([0, 30, 45], dtype)), put(library, np.array([0, 3]))
        gaps = jagged.jagged_self_substraction_jagged_out(times, offsets)
        assert (library.read(gaps).tolist(), library.read(gaps).dtype) == ([-30, -45, 0, -15], dtype)
        steps = put(library, np.array([[1, -2, 3], [0, 1, 0]], np.int32))
        sums = jagged.jagged_dense_elementwise_add(times, offsets, steps[:1])
        assert library.read(sums).tolist() == [start + 1, start + 28, start + 48]
        products = jagged.jagged_dense_elementwise_mul_jagged_out(times, steps > 0, [0, 1, 2])
        assert library.read(products).tolist() == [start, start + 30, 0]

    def test_floats_take_an_integer_factor(self, library):
        blocks, factors = put(library, np.full(4, 0.5)), put(library, np.array([[1, -3], [0, 2**40 + 1]]))
        products = jagged.jagged_dense_elementwise_mul_jagged_out(blocks, factors, [0, 2])
        assert library.read(products).tolist() == [0.5, -1.5, 0, 2**39 + 0.5]

    @pytest.mark.parametrize(
        ("divisor", "sizes"),
        [
            pytest.param(2**15, (1 / 8, 1, 512, 8192), id="the scores' gradient overflows"),
            pytest.param(1, (2**-12, 2**9, 2**-13, 2**-13), id="the scores' gradient underflows"),
            pytest.param(2**15, (1 / 8, 1, 2**-12, 2**13), id="the result underflows"),
        ],
    )
    def test_float16_attention_gradients_stay_in_range(self, library, divisor, sizes):
        """The later rows are the larger, so that the scale of a row's sums changes on the way."""
        growth = np.geomspace(1 / 64, 1, 200)[:, None]
        q, k, v, grad = (draw((200, 64), "float64", False, size, at) for at, size in enumerate(sizes))
        verify_float16(
            library,
            lambda *qkv: jagged.jagged_flash_attention_basic(*qkv, [0, 200], divisor),
            lambda q, k, v: (q @ k.T).softmax(1) @ v / divisor,
            [q, k, v * growth + sizes[2], grad * growth],
        )

    def test_float16_attention_keeps_small_weights(self, library):
        """All keys but the first get a weight of e^-18, which float16 rounds to 0."""
        q, k, v, grad = np.zeros((4, 200, 64))
        q[:, 0], k[0, 0], v[1:], grad[:, 1] = 1, 18, 2**15, 2**8
        verify_float16(
            library,
            lambda *qkv: jagged.jagged_flash_attention_basic(*qkv, [0, 200], 1),
            lambda q, k, v: (q @ k.T).softmax(1) @ v,
            [q, k, v, grad],
        )

    @pytest.mark.parametrize("blocked", [False, True])
    def test_float16_softmax_gradient_keeps_small_weights(self, library, blocked):
        x, grad = draw((40, 40), "float64", False), np.full((40, 40), 2.0**15)
        x[:, 0], grad[:, 0] = 19, 0

        def call(x):
            if blocked:
                return jagged.jagged2_softmax(x.reshape(-1), [0, 40]).reshape(40, 40)
            return jagged.jagged_softmax(x.T.contiguous(), [0, 40]).T

        verify_float16(library, call, lambda x: x.softmax(1), [x, grad])
