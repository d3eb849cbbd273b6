"""What `triangle=`, `conjugate=` and a product with its own transpose mean. For any route."""

import numpy as np
import pytest

import planner
from tests.support.arrays import COLUMNS, ROWS, Layout
from tests.support.elements import Values
from tests.support.triangles import Structured

TRIANGLES = ("lower", "upper")
LAYOUTS = (ROWS, COLUMNS, Layout("rows", "shifted"), Layout("columns", "strided"))
SIZES = [(1, 1, 3), (5, 1, 2), (1, 6, 2), (300, 300, 0), (530, 530, 17), (600, 270, 16), (270, 608, 32)]


def layouts(turn):
    return {name: LAYOUTS[(turn >> shift) % len(LAYOUTS)] for name, shift in (("a", 1), ("b", 2), ("out", 0))}


class TriangleContract:
    """Takes the fixture `route`."""

    @pytest.mark.parametrize("triangle", TRIANGLES)
    @pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int8"])
    def test_only_the_triangle_is_written(self, route, triangle, dtype):
        draw = Values().random
        for turn, (m, n, k) in enumerate(SIZES):
            a, b = draw((m, k), dtype), draw((k, n), dtype)
            call = Structured(route.library, a, b, triangle=triangle, layouts=layouts(turn))
            call.verify(route.backend)
            call.verify_new(route.backend)

    @pytest.mark.parametrize("triangle", TRIANGLES)
    def test_an_update_in_place_does_not_read_the_other_triangle(self, route, triangle):
        a, c = Values().random((520, 24), "float64"), Values(1).random((520, 520), "float64")
        c[np.tri(520, k=-1, dtype=bool) if triangle == "upper" else ~np.tri(520, dtype=bool)] = np.nan
        for b in (None, a.T + 1):
            call = Structured(route.library, a, b, c=c, alpha=-1.0, in_place=True, triangle=triangle)
            call.verify(route.backend)

    def test_each_matrix_of_a_batch_has_its_own_triangle(self, route):
        draw = Values().random
        for shapes in [((3, 40, 8), (8, 30)), ((2, 1, 9, 8), (3, 8, 9))]:
            a, b = (draw(shape, "float64") for shape in shapes)
            terms = {"bias": draw(b.shape[-1], "float64"), "activation": "relu"}
            Structured(route.library, a, b, triangle="upper", **terms).verify(route.backend)
            Structured(route.library, a, b, triangle="lower").verify(route.backend)

    @pytest.mark.parametrize("conjugate", "ab")
    def test_conjugates(self, route, conjugate):
        draw = Values().random
        for turn in range(8):
            a, b = draw((2, 37, 40), "complex128"), draw((40, 1 + 6 * turn), "complex128")
            options = {"conjugate": conjugate, "triangle": (None, *TRIANGLES)[turn % 3], "alpha": 1 - 2j}
            Structured(route.library, a, b, **options, layouts=layouts(turn)).verify(route.backend)
        Structured(route.library, a.real, b.real, conjugate=conjugate).verify(route.backend)

    @pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "int8", "complex64", "complex128"])
    def test_a_product_with_its_own_transpose_is_exactly_symmetric(self, route, dtype):
        for turn, shape in enumerate([(531, 70), (301, 33), (2, 3, 67, 50), (2, 900), (1, 77), (65, 1)]):
            for conjugate in (None, "ab"[turn % 2]) if "complex" in dtype else (None,):
                a = Values().random(shape, dtype)
                call = Structured(route.library, a, conjugate=conjugate, layouts=layouts(turn))
                assert call.plan(route.backend).problem.symmetric == (shape[0] > 1 or bool(conjugate))
                call.verify(route.backend)

    def test_the_epilogue_of_a_symmetric_product_need_not_be_symmetric(self, route):
        values = Values()
        a, c = values.random((2, 290, 40), "float32"), values.random((2, 290, 290), "float32")
        terms = {"bias": values.random(290, "float32"), "row_scale": values.scales(290), "activation": "silu"}
        Structured(route.library, a, c=c, beta=0.5, in_place=True, **terms).verify(route.backend)
        Structured(route.library, a, alpha=0.5, activation="relu").verify(route.backend)
        z = values.random((290, 40), "complex128")
        for options in ({"alpha": 0.3}, {"alpha": 2j}, {"triangle": "lower"}, {"triangle": "upper"}):
            Structured(route.library, z, conjugate="b", **options).verify(route.backend)

    def test_the_same_layouts_at_other_addresses_are_not_symmetric(self, route):
        x, y = (Values(seed).small_integers((48, 40), "float64") for seed in (0, 1))
        a, other, out = route.put(x), route.put(y), route.put(np.empty((48, 48)))
        options = {"out": out, "backend": route.backend}
        for first, values in ((a, x), (other, y)):
            plan = planner.plan(a, first.T, **options)
            runs = (lambda b, p=plan: p(a, b, out=out)), lambda b: planner.matmul(a, b, **options)
            for run in (*runs, lambda b, p=plan: p.bind(a, b, out=out)()):
                for b, true in [(first, values)] * 3 + [(a, x), (other, y)] * 2:
                    np.testing.assert_array_equal(route.read(run(b.T)), x @ true.T)

    def test_out_may_be_the_operand(self, route):
        x = Values().small_integers((300, 300), "float64")
        for triangle, kept in ((None, x @ x.T), ("lower", np.tril(x @ x.T) + np.triu(x, 1))):
            a = route.put(x)
            planner.matmul(a, a.T, out=a, triangle=triangle, backend=route.backend)
            np.testing.assert_array_equal(route.read(a), kept)

    def test_a_zero_alpha_reads_no_operand(self, route):
        a, c = route.put(np.full((9, 4), np.nan)), route.put(np.ones((9, 9)))
        for triangle, true in ((None, np.ones((9, 9))), ("lower", np.tri(9))):
            result = planner.matmul(a, a.T, alpha=0, c=c, triangle=triangle, backend=route.backend)
            np.testing.assert_array_equal(route.read(result), true)
