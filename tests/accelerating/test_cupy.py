"""CuPy's own functions under `accelerate()`, on arrays in host memory."""

import numpy as np
import pytest

import planner
from tests.support.accelerated import as_cupy, as_numpy, cupy_on_the_host, forced, reasons

cupy = pytest.importorskip("cupy")
from cupy import matmul as imported_early  # noqa: E402


def arrays(*shapes):
    return [np.random.default_rng(0).integers(-4, 5, shape).astype("float64") for shape in shapes]


MATRICES, TENSORS = [(3, 4), (4, 5)], [(2, 3, 4, 5), (4, 5, 3, 2)]
ROUTED = {
    "@": (lambda xp, a, b: a @ b, [(2, 1, 3, 4), (3, 4, 5)]),
    "matmul": (lambda xp, a, b: xp.matmul(a, b), MATRICES),
    "imported early": (lambda xp, a, b: imported_early(a, b) if xp is cupy else a @ b, MATRICES),
    "through NumPy": (lambda xp, a, b: np.matmul(a, b), MATRICES),
    "out": (lambda xp, a, b, out: xp.matmul(a, b, out=out), [*MATRICES, (3, 5)]),
    "dot": (lambda xp, a, b: xp.dot(a, b), [(2, 3, 4), (4, 5)]),
    "dot with out": (lambda xp, a, b, out: a.dot(b, out=out), [*MATRICES, (3, 5)]),
    "tensordot": (lambda xp, a, b: xp.tensordot(a, b), TENSORS),
    "inner": (lambda xp, a, b: xp.inner(a, b), [(3, 4), (5, 4)]),
    "einsum": (lambda xp, a, b: xp.einsum("abij,ijcd->dcba", a, b), TENSORS),
}
LEFT = {
    "a vector": (lambda xp, a, b: a @ b, [(3, 4), (4,)]),
    "dot of stacks": (lambda xp, a, b: a.dot(b), [(2, 3, 4), (2, 4, 5)]),
    "everything summed": (lambda xp, a, b: xp.tensordot(a, b), [(3, 4), (3, 4)]),
    "a strided out": (lambda xp, a, b, out: a.dot(b, out.T) if xp is cupy else a @ b, [*MATRICES, (5, 3)]),
    "an out to reshape": (lambda xp, a, b, out: a.dot(b, out) if xp is cupy else a @ b, [*MATRICES, (5, 3)]),
    "two types": (lambda xp, a, b: a @ b.view("int64"), MATRICES),
    "no terms": (lambda xp, a, b: a[:, :0] @ b[:0], MATRICES),
}


@pytest.mark.parametrize("name", [*ROUTED, *LEFT])
def test_each_way_to_a_product(name):
    program, shapes = {**ROUTED, **LEFT}[name]
    with cupy_on_the_host() as reached:
        stock = program(cupy, *map(as_cupy, arrays(*shapes)))
        reached.clear()
        with forced() as acceleration:
            result = program(cupy, *(given := list(map(as_cupy, arrays(*shapes)))))
    report, is_routed = acceleration.report(), name in ROUTED
    assert (report.routed, report.declined, len(reached)) == ((1, 0, 0) if is_routed else (0, 1, 1))
    assert (type(result), result.dtype, result.strides) == (cupy.ndarray, stock.dtype, stock.strides)
    np.testing.assert_array_equal(as_numpy(result), program(np, *arrays(*shapes)))
    assert result is given[-1] or not (is_routed and len(given) == 3)


def test_cupys_real_operator_and_errors_come_back():
    def state():
        return dict(vars(cupy.ndarray)), cupy._core.matmul, cupy._core.tensordot_core, cupy.matmul

    def messages():
        a, found = as_cupy(np.ones((2, 3))), []
        for call in lambda: a @ a, lambda: a.dot(a), lambda: a.dot():
            with pytest.raises((TypeError, ValueError)) as caught:
                call()
            found.append(repr(caught.value))
        return found

    before, errors = state(), messages()
    with planner.accelerate() as acceleration, planner.accelerate():
        assert messages() == errors and cupy.matmul is imported_early
    assert state() == before and "too small" in reasons(acceleration)


def test_a_compute_type_is_left_to_cupy():
    a, known = as_cupy(np.ones((2, 2))), cupy._core._routines_linalg
    cupy._core.set_compute_type("float64", known.COMPUTE_TYPE_PEDANTIC)
    try:
        with cupy_on_the_host() as reached, forced() as acceleration:
            a @ a
    finally:
        cupy._core.set_compute_type("float64", known.COMPUTE_TYPE_DEFAULT)
    assert reached and "compute type" in reasons(acceleration)
