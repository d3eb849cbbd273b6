"""What `c=`, `out=` and a maximum's rows mean in the embeddings. Small integers make every sum exact."""

from itertools import pairwise

import numpy as np
import pytest

import planner
from tests.contracts.embeddings import assert_rounded, draw, reference_bags
from tests.support.arrays import COLUMNS, ROWS, Guarded, Layout, put
from tests.support.elements import Values, widen

OFFSETS = np.array([0, 0, 3, 8, 10, 10, 47, 111, 150], np.int32)
EDGES = [*OFFSETS, 150]
SHIFTED = Layout("rows", skip=1)  # contiguous, but not aligned


def integers(shape, seed=0, dtype="float32"):
    return Values(seed).small_integers(shape, dtype)


def guarded(library, values, layout=ROWS):
    return Guarded(library, values.shape, values.dtype, layout, values)


def assert_holds(held, expected):
    """`expected` is rounded once, and nothing beside the array has changed."""
    found = held.read()
    np.testing.assert_array_equal(widen(found), widen(expected.astype(found.dtype)), strict=True)
    assert not held.stray_bytes(writable=True).size


def lookup_gradient(grad, indices, table_rows, padding=None):
    kept = (indices >= 0) & (indices < table_rows) & (indices != padding)
    total = np.zeros((table_rows, grad.shape[-1]))
    np.add.at(total, indices[kept], widen(grad)[kept])
    return total


def winning_rows(weight, indices, edges, padding=None):
    winners = np.full((len(edges) - 1, weight.shape[1]), -1, np.int32)
    for bag, (begin, end) in enumerate(pairwise(edges)):
        if named := [row for row in indices[begin:end] if 0 <= row < len(weight) and row != padding]:
            winners[bag] = np.array(named)[widen(weight)[named].argmax(axis=0)]
    return winners


def verify_added(library, indices, table_rows, width, dtype="float32", c_dtype=None, layout=ROWS, **options):
    """Rows that are not named hold -0.0, which adding a zero would change."""
    grad, c = integers((*indices.shape, width), 1, dtype), integers((table_rows, width), 2, c_dtype or dtype)
    padding = options.get("padding_idx")
    is_named = np.isin(np.arange(table_rows), indices) & (np.arange(table_rows) != padding)
    c[~is_named] = -0.0
    total, weight = guarded(library, c, layout), Guarded(library, c.shape, grad.dtype).array
    arrays = put(library, grad), weight, put(library, indices)
    assert planner.embedding_backward(*arrays, c=total.array, out=total.array, **options) is total.array
    assert_holds(total, widen(c) + lookup_gradient(grad, indices, table_rows, padding))
    assert np.signbit(widen(total.read())[~is_named]).all()


def verify_winners(library, weight, indices, layout=ROWS, **options):
    """The backward calls get a table of NaN, as they must not read it."""
    grad, c = (
        integers((rows, weight.shape[1]), 1, weight.dtype.name) for rows in (len(OFFSETS), len(weight))
    )
    padding = options.get("padding_idx")
    maxima, gradient, _ = reference_bags(weight, indices, EDGES, grad, "max", padding=padding)
    winners = winning_rows(weight, indices, EDGES, padding)
    bags, options = (put(library, indices), put(library, OFFSETS)), {"mode": "max", **options}
    out = Guarded(library, grad.shape, grad.dtype, layout)
    found, rows = planner.embedding_bag(
        put(library, weight), *bags, return_rows=True, out=out.array, **options
    )
    assert found is out.array
    assert_holds(out, maxima)
    np.testing.assert_array_equal(library.read(rows), winners, strict=True)

    arrays = put(library, grad), Guarded(library, weight.shape, weight.dtype).array, *bags
    dense = planner.embedding_bag_backward(*arrays, rows=rows, **options)
    assert_rounded(library, dense, gradient, weight.dtype)
    total, rows = guarded(library, c), put(library, winners, layout)
    planner.embedding_bag_backward(*arrays, rows=rows, c=total.array, out=total.array, **options)
    assert_holds(total, widen(c) + gradient)


class EmbeddingOutputContract:
    @pytest.mark.parametrize(
        ("dtype", "c_dtype", "width", "layout"),
        [
            ("float32", None, 20, Layout("rows", "padded")),
            ("float32", None, 20, COLUMNS),
            ("bfloat16", None, 136, ROWS),
            ("bfloat16", "float32", 136, ROWS),
            ("float16", None, 7, ROWS),
            ("float64", None, 6, ROWS),
        ],
        ids=str,
    )
    def test_a_gradient_is_added_to_the_named_rows(self, library, dtype, c_dtype, width, layout):
        indices = draw(92, (7, 11)) - 1
        indices[0, :4] = 0, 89, 5, 2**32 + 1
        options = {"padding_idx": 5, "out_of_range": "skip"}
        verify_added(library, indices, 90, width, dtype, c_dtype, layout, **options)

    @pytest.mark.parametrize(
        "counts", [[128], [128, 128], [1, 127, 129, 255, 1, 1], [127, 1000, 2, 256], [2500, 1]], ids=str
    )
    def test_runs_of_one_row_begin_and_end_anywhere_in_a_chunk(self, library, counts):
        indices = np.repeat(np.linspace(0, 699, len(counts)).astype(np.int32), counts)
        verify_added(library, np.random.default_rng(0).permutation(indices), 700, 20)

    def test_a_table_that_takes_three_passes_to_sort(self, library):
        verify_added(library, np.array([2**18, 7, 2**18 + 7, 519, 7, 2**18], np.int32), 2**18 + 8, 4)

    @pytest.mark.parametrize(("rows", "width", "entries"), [(5, 20, 0), (5, 0, 3), (0, 20, 2), (1, 20, 300)])
    def test_nothing_to_add(self, library, rows, width, entries):
        verify_added(library, np.ones(entries, np.int32), rows, width, out_of_range="skip")

    def test_the_sum_with_c_is_rounded_once(self, library):
        """The gradient alone lies outside float16."""
        grad, c = np.full((3, 7), 2**15, np.float16), np.full((1, 7), -(2**15) - 2**14, np.float16)
        arrays = put(library, grad), put(library, c), put(library, np.zeros(3, np.int32))
        assert (library.read(planner.embedding_backward(*arrays, c=arrays[1])) == 2**15 + 2**14).all()

    @pytest.mark.parametrize("layout", [None, ROWS, COLUMNS], ids=str)
    @pytest.mark.parametrize("has_c", [False, True])
    def test_c_and_out_apart(self, library, has_c, layout):
        grad, c, indices = integers((40, 20)), integers((50, 20), 1), draw(50, 40, "int32")
        addend, out = guarded(library, c, COLUMNS), layout and Guarded(library, c.shape, c.dtype, layout)
        arrays = put(library, grad), addend.array, put(library, indices)
        found = planner.embedding_backward(*arrays, c=addend.array if has_c else None, out=out and out.array)
        expected = lookup_gradient(grad, indices, 50) + has_c * c
        assert_rounded(library, found, expected, c.dtype)
        assert not addend.stray_bytes(writable=False).size
        if out:
            assert found is out.array
            assert_holds(out, expected)

    @pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
    def test_bags_add_their_gradient_to_the_table_itself(self, library, mode):
        """A step of gradient descent, in which the table is read and written."""
        weight, grad, indices = integers((20, 20)), integers((38, 20), 1), draw(18, (38, 4), "int32")
        weights = integers(indices.shape, 2) if mode == "weighted" else None
        options = {"mode": mode} if weights is None else {"per_sample_weights": put(library, weights)}
        flat = None if weights is None else weights.reshape(-1)
        expected = reference_bags(weight, indices.reshape(-1), range(0, 153, 4), grad, mode, flat)
        table = guarded(library, weight)
        arrays = put(library, grad), table.array, put(library, indices), None
        found = planner.embedding_bag_backward(*arrays, c=table.array, out=table.array, **options)
        if weights is not None:
            found, weights_grad = found
            assert_rounded(library, weights_grad, expected[2].reshape(weights.shape), weights.dtype)
        assert found is table.array
        assert_holds(table, weight + expected[1])

    @pytest.mark.parametrize("layout", [ROWS, SHIFTED, COLUMNS], ids=str)
    def test_results_go_to_out(self, library, layout):
        weight, indices = integers((20, 20)), draw(20, 150, "int32")
        table, out = put(library, weight), Guarded(library, (10, 15, 20), weight.dtype, layout)
        assert planner.embedding(table, put(library, indices.reshape(10, 15)), out=out.array) is out.array
        assert_holds(out, weight[indices].reshape(10, 15, 20))
        out, bags = Guarded(library, (9, 20), weight.dtype, layout), (indices, OFFSETS)
        assert planner.embedding_bag(table, *(put(library, x) for x in bags), out=out.array) is out.array
        assert_holds(out, reference_bags(weight, indices, EDGES, np.zeros((9, 20)))[0])

    def test_out_may_be_the_table(self, library):
        weight, indices = integers((3000, 20)), draw(3000, 3000, "int32")
        table = guarded(library, weight)
        planner.embedding(table.array, put(library, indices), out=table.array)
        assert_holds(table, weight[indices])
        table.fill(weight)
        planner.embedding_bag(table.array, put(library, indices[:, None]), None, out=table.array)
        assert_holds(table, weight[indices])

    @pytest.mark.parametrize("first_of_c", [None, 0, 1])
    def test_out_may_overlap_the_gradient_and_c(self, library, first_of_c):
        values, indices = integers((3001, 20)), draw(3000, 3000, "int32")
        whole = guarded(library, values)
        c = None if first_of_c is None else whole.array[first_of_c:][:3000]
        out = whole.array[1:]
        planner.embedding_backward(whole.array[:-1], out, put(library, indices), c=c, out=out)
        added = 0 if first_of_c is None else values[first_of_c:][:3000]
        assert_holds(whole, np.concatenate([values[:1], lookup_gradient(values[:-1], indices, 3000) + added]))

    @pytest.mark.parametrize(
        ("dtype", "width", "layout"),
        [("float32", 20, ROWS), ("float32", 20, SHIFTED), ("bfloat16", 136, COLUMNS)],
    )
    def test_winning_rows(self, library, dtype, width, layout):
        """Values tie, bags name a row many times, and bag 3 holds only padding."""
        indices = draw(22, 150, "int32" if dtype == "float32" else "int64") - 1
        indices[8:10] = 4
        weight = integers((20, width), 0, dtype)
        weight[7, 3] = np.nan
        verify_winners(library, weight, indices, layout, padding_idx=4, out_of_range="skip")

    def test_a_winner_that_its_bag_does_not_name_gets_nothing(self, library):
        rows = np.tile(np.array([1, 2, -1, -2, 3, 2**31 - 1, 0, 1, 1, 1], np.int32), (1, 2))
        arrays = np.ones((1, 20), np.float32), integers((3, 20)), np.array([[1, 0, 1]], np.int32)
        found = planner.embedding_bag_backward(
            *(put(library, x) for x in arrays), None, mode="max", rows=put(library, rows)
        )
        assert_rounded(library, found, np.concatenate([rows == 0, rows == 1, 0 * rows]), np.float32)
