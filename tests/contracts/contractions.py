"""What `einsum` and `tensordot` mean, for every array library. The reference is NumPy's own, in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from planner import InvalidProblemError

LETTERS = "abZcA"


@st.composite
def contractions(draw):
    """Subscripts, and each operand's shape."""
    sizes = {label: draw(st.sampled_from([2, 3, 4, 2, 3, 1, 5, 0])) for label in LETTERS}
    hidden = draw(st.lists(st.integers(1, 3), max_size=2))
    terms, shapes = [], []
    for _ in range(draw(st.sampled_from([2, 3, 1, 2, 4]))):
        labels = draw(st.lists(st.sampled_from(LETTERS), max_size=4))
        broadcast = draw(st.sets(st.sampled_from(LETTERS), max_size=1))
        shape = [1 if label in broadcast else sizes[label] for label in labels]
        if draw(st.booleans()):
            at, own = draw(st.integers(0, len(labels))), hidden[draw(st.integers(0, len(hidden))) :]
            labels.insert(at, "...")
            shape[at:at] = [draw(st.sampled_from([size, 1])) for size in own]
        terms.append("".join(labels))
        shapes.append(shape)
    subscripts = ",".join(terms)
    if draw(st.booleans()):
        used = draw(st.permutations([label for label in LETTERS if label in subscripts]))
        output = used[: draw(st.integers(0, len(used)))] + ["..."] * ("..." in subscripts)
        subscripts += "->" + "".join(draw(st.permutations(output)))
    return subscripts, shapes


def sublists(subscripts, operands):
    def numbers(term):
        order = sorted(LETTERS)
        return [
            ... if label == "." else np.int64(9 * order.index(label)) for label in term.replace("...", ".")
        ]

    inputs, arrow, output = subscripts.partition("->")
    pairs = zip(operands, map(numbers, inputs.split(",")), strict=True)
    return [*(part for pair in pairs for part in pair), *([numbers(output)] if arrow else [])]


class Contractions:
    """A subclass says how arrays get to its library, and back."""

    backend, examples = "auto", 200

    def strided(self, rng, values):
        """The same values, with the axes in any order in memory and perhaps with gaps of NaN."""
        order = rng.permutation(values.ndim)
        inner = tuple(slice(size) for size in values.transpose(order).shape)
        padded = np.full([each.stop + (rng.random() < 0.2) for each in inner], np.nan, values.dtype)
        padded[inner] = values.transpose(order)
        view, back = self.put(padded)[(*inner, ...)], np.argsort(order).tolist()
        return view.permute(back) if hasattr(view, "permute") else view.transpose(back)

    def compare(self, rng, call, true):
        """Small integers make every order of summation exact."""
        result = self.get(call(backend=self.backend))
        assert (result.shape, result.dtype) == (true.shape, true.dtype)
        np.testing.assert_array_equal(result, true)
        out = self.strided(rng, np.full(true.shape, np.nan, true.dtype))
        assert call(out=out, backend=self.backend) is out
        np.testing.assert_array_equal(self.get(out), true)

    def test_einsum(self):
        @settings(max_examples=self.examples)
        @given(contractions(), st.integers(0, 999), st.sampled_from([True, False, "greedy", "optimal"]))
        def check(contraction, seed, optimize):
            (subscripts, shapes), rng = contraction, np.random.default_rng(seed)
            values = [np.asarray(rng.integers(-4, 5, shape), "float64") for shape in shapes]
            if seed % 4 == 0:
                values[-1] = np.asarray(values[-1] + 1j * rng.integers(-4, 5, shapes[-1]))
            operands = [self.strided(rng, each) for each in values]
            given = sublists(subscripts, operands) if seed % 3 == 0 else [subscripts, *operands]
            true = np.asarray(np.einsum(subscripts, *values))
            self.compare(rng, lambda **more: planner.einsum(*given, optimize=optimize, **more), true)

        check()

    def test_tensordot(self):
        rng = np.random.default_rng(0)
        for _ in range(self.examples // 4):
            summed = rng.choice([0, 1, 2, 2, 3, 3], rng.integers(3)).tolist()
            values, axes = [], []
            for _ in "ab":
                shape = summed + rng.choice([0, 1, 2, 3, 3, 4], rng.integers(3)).tolist()
                order = rng.permutation(len(shape))
                values.append(np.asarray(rng.integers(-4, 5, shape), "float64").transpose(order))
                axes.append(
                    [axis - len(shape) * rng.integers(2) for axis in np.argsort(order)[: len(summed)]]
                )
            a, b = (self.strided(rng, each) for each in values)
            call = lambda **more: planner.tensordot(a, b, axes, **more)  # noqa: B023, E731
            self.compare(rng, call, np.tensordot(*values, axes))

    def ones(self, *shape):
        return self.put(np.ones(shape))

    def test_a_summed_label_of_size_one_broadcasts_but_a_repeated_one_does_not(self):
        assert self.get(planner.einsum("ti,ti->i", self.ones(4, 2), self.ones(1, 2))).tolist() == [4, 4]
        with pytest.raises(InvalidProblemError, match="repeats label 'i'"):
            planner.einsum("ii", self.ones(3, 1))

    def test_a_wider_result_widens_the_arithmetic(self):
        a, b = self.put(np.array([[2**24, 1]], "float32")), self.put(np.ones((2, 1), "float32"))
        assert planner.einsum("ij,jk", a, b, out_dtype="float64", backend=self.backend).item() == 2**24 + 1
        assert planner.tensordot(a, b, 1, out=self.ones(1, 1), backend=self.backend).item() == 2**24 + 1

    def test_an_implicit_result_has_capitals_first_and_integers_by_value(self):
        assert planner.einsum("aB", self.ones(2, 3)).shape == (3, 2)
        assert planner.einsum(self.ones(2, 3), [np.int64(0), 26]).shape == (2, 3)

    def test_one_operand_with_no_sum_gives_a_writable_view(self):
        a = self.put(np.zeros((2, 2)))
        planner.einsum("ii->i", a)[:] = 1
        assert self.get(a).tolist() == [[1, 0], [0, 1]]

    def test_empty_negative_and_repeated_axes(self):
        zeros = planner.tensordot(self.ones(3, 0), self.ones(0, 4), 1, backend=self.backend)
        np.testing.assert_array_equal(self.get(zeros), np.zeros((3, 4)))
        a, b = self.ones(3, 2), self.ones(2, 4)
        assert planner.tensordot(a, b, ([-1], [0]), backend=self.backend).shape == (3, 4)
        with pytest.raises(InvalidProblemError, match="only once"):
            planner.tensordot(a, b, ([1, 1], [0, 0]))

    def test_a_sum_with_no_terms_is_zero_beside_nan(self):
        nans = self.put(np.full(2, np.nan))
        assert self.get(planner.einsum("i,j->j", self.ones(0), nans, backend=self.backend)).tolist() == [0, 0]

    @pytest.mark.parametrize("subscripts", ["ij->ji", "ij,jk->ki", "ij,ji->ij", "ij,jk,kl->il"])
    def test_out_may_be_an_operand(self, subscripts):
        values, count = np.arange(9.0).reshape(3, 3), subscripts.count(",") + 1
        a = self.put(values.copy())
        planner.einsum(subscripts, *[a] * count, out=a, backend=self.backend)
        np.testing.assert_array_equal(self.get(a), np.einsum(subscripts, *[values] * count))

    @pytest.mark.parametrize(
        ("first", "second", "common"),
        [("float16", "float32", "float32"), ("float64", "complex64", "complex128")],
    )
    def test_mixed_types_promote(self, first, second, common):
        a, b = np.arange(6).reshape(2, 3).astype(first), (np.arange(6).reshape(3, 2) / 1024).astype(second)
        for call in planner.matmul, lambda a, b, **more: planner.tensordot(a, b, 1, **more):
            for x, y in (a, b), (b, a):
                result = self.get(call(self.put(x), self.put(y), backend=self.backend))
                assert result.dtype == common
                np.testing.assert_array_equal(result, x.astype(common) @ y.astype(common))
