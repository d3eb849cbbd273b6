"""With `batch_invariant`, a row has the same bits in any batch. `counts` are the batches, largest first."""

import numpy as np

import planner
from tests.contracts.experts import reference_layer
from tests.support import reference
from tests.support.arrays import COLUMNS, put
from tests.support.elements import Values, widen


def assert_rows_repeat(library, run, counts):
    """`run(rows)` computes a slice of the rows. Slices end at the last, so each moves a row in its tile."""
    whole = library.read(run(slice(None)))
    for count in counts[1:]:
        rows = slice(counts[0] - count, None)
        assert library.read(run(rows)).tobytes() == whole[rows].tobytes(), f"a batch of {count}"
    return whole


class InvarianceContract:
    """Results are wide, as rounding to 16 bits would hide most changes in the order of a sum."""

    def test_a_dense_product(self, library, counts, depth):
        draw = Values().random
        a, b, bias = draw((counts[0], depth)), draw((depth, 256)), draw((256,))
        options = {"activation": "gelu_tanh", "alpha": 0.03, "out_dtype": "float32"}
        x, w, shift = put(library, a), put(library, b, COLUMNS), put(library, bias)
        whole = assert_rows_repeat(
            library,
            lambda rows: planner.matmul(x[rows], w, bias=shift, batch_invariant=True, **options),
            counts,
        )
        reference.assert_matches(whole[-64:], reference.matmul(a[-64:], b, bias=bias, **options))

    def test_batch_entries_in_float64(self, library, depth):
        draw = Values().random
        a, b = draw((40, 3, depth), "float64"), draw((40, depth, 72), "float64")
        x, w = put(library, a), put(library, b)
        whole = assert_rows_repeat(
            library, lambda rows: planner.matmul(x[rows], w[rows], batch_invariant=True), [40, 3, 1]
        )
        reference.assert_matches(whole, reference.matmul(a, b))

    def test_an_expert_layer(self, library, counts, dtype):
        values, tokens, hidden, inner = Values(), counts[0], 256, 128
        layer = {
            "x": values.random((tokens, hidden), dtype),
            "w_in": values.random((8, hidden, inner), dtype),
            "w_out": values.random((8, inner, hidden), dtype),
            "expert_ids": values.generator.integers(-1, 8, (tokens, 4)),
            "expert_weights": values.scales((tokens, 4)),
            "bias_in": values.random((8, inner), dtype),
            "bias_out": values.random((8, hidden), dtype),
        }
        held = {
            name: put(library, v, COLUMNS) if v.ndim == 3 else put(library, v) for name, v in layer.items()
        }

        def run(rows):
            own = {name: held[name][rows] for name in ("x", "expert_ids", "expert_weights")}
            return planner.moe(**held | own, activation="relu", batch_invariant=True)

        # A third call of one size is a replay.
        whole, expected = assert_rows_repeat(library, run, [*counts, 1, 1]), reference_layer(layer)
        np.testing.assert_allclose(widen(whole), expected, rtol=0, atol=2**-6 * np.abs(expected).max())
