"""The tiny kernel. Sizes and layouts need no kernel of their own, so each set of types meets many."""

import numpy as np
import pytest

from planner.backends.cutlass import BACKEND
from tests.support.arrays import COLUMNS, ROWS, Layout
from tests.support.calls import Call
from tests.support.elements import Values

pytestmark = pytest.mark.gpu

# Batch, m, n and k.
SIZES = [(1000, 3, 3, 3), (67, 3, 1, 3), (65, 1, 32, 5), (70, 17, 9, 31), (64, 32, 32, 32), (99, 5, 7, 0)]
LAYOUTS = [ROWS, COLUMNS, Layout("rows", "shifted"), Layout("columns", "reversed"), Layout("rows", "strided")]


def verify_on(config, call, **options):
    plan = call.plan(**options)
    (candidate,) = BACKEND.labelled(config, plan.problem, plan.candidate.device)
    call.verify(plan.with_candidate(candidate))


def layouts(turn):
    return {name: LAYOUTS[turn * step % len(LAYOUTS)] for step, name in enumerate(("a", "b", "out", "c"), 1)}


@pytest.mark.parametrize(
    ("dtype", "config", "max_sms"),
    [
        pytest.param("float64", "tiny 1x1", None, marks=pytest.mark.sanitize),
        ("complex128", "tiny 1x1", None),
        ("complex64", "tiny 8x2", 1),
        ("float32", "tiny 4x1", 2),
    ],
)
def test_sizes_and_layouts(dtype, config, max_sms):
    draw = Values().random
    for turn, (batch, m, n, k) in enumerate(SIZES):
        a, b = draw((batch, m, k), dtype), draw((batch, k, n), dtype)
        verify_on(config, Call("cupy", a, b, alpha=-0.5, layouts=layouts(turn)), max_sms=max_sms)
    for shapes in [((4, 3), (200, 3, 2)), ((2000, 3, 3), (3, 3)), ((3, 1, 2, 6), (70, 6, 5))]:
        verify_on(config, Call("cupy", *(draw(shape, dtype) for shape in shapes)), max_sms=max_sms)


def test_a_real_epilogue_in_place():
    values = Values()
    a, b, c = (values.random((70, *shape)) for shape in ((11, 6), (6, 13), (11, 13)))
    terms = {"c": c, "bias": values.random((70, 13)), "row_scale": values.scales(11), "beta": 0.5}
    verify_on("tiny 8x2", Call("cupy", a, b, **terms, activation="silu", in_place=True))


def test_integers_are_exact():
    a, b = Values().random((70, 5, 32), "uint8"), Values().random((70, 32, 3), "int8")
    verify_on("tiny 4x1", Call("cupy", a, b, exact=True))


def test_complex_numbers_as_scales():
    draw = Values().random
    a, b, c = (draw((100, 3, 3), "complex64") for _ in range(3))
    terms = {"c": c, "bias": draw(3, "float32"), "out_dtype": "complex128", "layouts": layouts(3)}
    for alpha, beta in ((1 - 2j, 0.5j), (2.0, -1.0)):
        verify_on("tiny 1x1", Call("cupy", a, b, **terms, alpha=alpha, beta=beta))


def test_complex_arrays_as_scales():
    draw = Values().random
    a, b, c = (draw((64, 9, 9), "complex128") for _ in range(3))
    scales = {"alpha": draw(9, "complex128"), "row_scale": draw(9, "float64")}
    verify_on("tiny 4x2", Call("cupy", a, b, c=c, **scales, beta=np.array(0.1 - 3j)))
    verify_on("tiny 4x2", Call("cupy", a, b, c=c * np.nan, **scales, beta=np.array(0j)))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_auto_follows_new_sizes(dtype):
    for m in (3, 2, 4, 7):
        call = Call("cupy", Values().random((90_000, m, 2), dtype), Values(1).random((90_000, 2, 2), dtype))
        assert call.plan().candidate.config == "tiny 1x1"
        call.verify()
