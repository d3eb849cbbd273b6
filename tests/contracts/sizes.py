"""What `grouped_matmul(sizes=)` means, with the sizes on the host. For routes that compile little."""

import numpy as np
import pytest

import planner
from tests.support.arrays import COLUMNS, Layout
from tests.support.sizes import Sized

SHAPE, TERMS = (5, 40, 24, 32), ("c", "bias", "row_scale")
COUNTS = [17, 0, 40, 1, 9]
TABLE = [(17, 24, 5), (0, 3, 3), (40, 7, 32), (4, 9, 0), (3, 0, 8)]
UNEVEN = {"a": COLUMNS, "b": Layout("columns", "shifted"), "out": Layout("rows", "padded")}


class SizesContract:
    """Takes the fixture `route`."""

    @pytest.mark.parametrize("dtype", ["bfloat16", "complex128", "int8"])
    @pytest.mark.parametrize("sizes", [COUNTS, TABLE], ids=["rows", "table"])
    def test_padded_groups(self, route, sizes, dtype):
        for layouts in ({}, UNEVEN):
            call = Sized(route.library, SHAPE, sizes, dtype, on_host=True, layouts=layouts)
            call.verify(route.backend)
            call.verify_new(route.backend)

    @pytest.mark.parametrize("sizes", [COUNTS, TABLE], ids=["rows", "table"])
    def test_the_epilogue(self, route, sizes):
        activation = "swiglu" if sizes is COUNTS else "gelu"
        for layouts in ({}, {"c": COLUMNS}):
            options = {"terms": TERMS, "layouts": layouts, "activation": activation, "alpha": 0.5}
            Sized(route.library, SHAPE, sizes, "float32", on_host=True, **options).verify(route.backend)

    def test_consecutive_rows(self, route):
        for rows in (67, 80):
            call = Sized(
                route.library, (5, rows, 24, 32), COUNTS, "float32", packed=True, on_host=True, terms=TERMS
            )
            call.verify(route.backend)
            call.verify_new(route.backend)

    @pytest.mark.parametrize(
        ("shape", "sizes"),
        [
            ((3, 1, 4, 5), [1, 0, 1]),
            ((1, 6, 4, 5), [4]),
            ((2, 3, 1, 0), [2, 3]),
            ((2, 1, 1, 1), [(1, 1, 0)] * 2),
        ],
    )
    def test_short_axes(self, route, shape, sizes):
        Sized(route.library, shape, sizes, "float32", on_host=True, terms=TERMS).verify(route.backend)

    def test_a_zero_alpha_reads_no_operand(self, route):
        nan, c = route.put(np.full((2, 3, 3), np.nan)), route.put(np.ones((2, 3, 3)))
        for sizes, sums in (([1, 3], [3, 9]), ([(1, 2, 3), (3, 1, 1)], [2, 3])):
            result = planner.grouped_matmul(nan, nan, sizes=sizes, alpha=0, c=c, backend=route.backend)
            assert route.read(result).sum((1, 2)).tolist() == sums

    def test_with_no_groups_nothing_is_written(self, route):
        a, b, out = (route.put(np.ones(shape)) for shape in ((3, 2), (0, 2, 4), (3, 4)))
        assert route.read(planner.grouped_matmul(a, b, sizes=[], out=out, backend=route.backend)).all()
        assert not route.read(planner.grouped_matmul(a, b, sizes=[], backend=route.backend)).any()
