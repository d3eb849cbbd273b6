"""`precision="normwise"`: a count that follows from K, and its bound on any finite data."""

import numpy as np
import pytest

import planner
from planner import Ozaki, Spec
from tests.support.exact import hard_inputs, normwise_errors

HARD = hard_inputs(24)


@pytest.mark.parametrize("backend", ["ozaki", Ozaki(slices="auto")], ids=str)
def test_any_finite_data_keeps_the_bound(backend):
    for name, (a, b, _) in HARD.items():
        result = planner.matmul(a, b, precision="normwise", backend=backend)
        assert normwise_errors(result, a, b).max() <= 24**0.5 + 3, name


def test_complex_data_keeps_the_bound():
    for name in ("normal", "constant", "graded 40", "noisy identities"):
        a, b = (x + 1j * x[::-1] for x in HARD[name][:2])
        result = planner.matmul(a, b, precision="normwise", backend="ozaki")
        assert normwise_errors(result, a, b).max() <= 24**0.5 + 3, name


@pytest.mark.parametrize(
    ("dtype", "k", "count"),
    [("float64", 0, 14), ("float64", 8192, 14), ("float64", 2**24, 15), ("complex128", 8192, 15)],
)
def test_the_count_follows_from_the_depth(dtype, k, count):
    a, b = Spec((8, k), dtype), Spec((k, 8), dtype)
    plan = planner.plan(a, b, precision="normwise", backend="ozaki", target="h100")
    assert [scheme.count for scheme in plan.candidate.detail.job.schemes] == [count]


def test_auto_emulates_with_no_native_route_behind_it_or_is_native_with_the_usual_bound():
    def plan(side, precision="normwise", dtype="float64"):
        return planner.plan(*[Spec((side, side), dtype)] * 2, precision=precision, target="h100")

    assert (
        plan(8192).guarantee.bound == "|error| <= (sqrt(K) + 3) u |a|_2 |b|_2, u = 2^-53, barring underflow"
    )
    assert plan(8192).candidate.seconds < plan(8192, None).candidate.seconds
    assert plan(512).guarantee == plan(512, None).guarantee
    assert plan(8192, dtype="float32").guarantee == plan(8192, None, "float32").guarantee


def test_a_count_that_the_caller_fixed_stays():
    a = HARD["normal"][0]
    plan = planner.plan(a, a, precision="normwise", backend=Ozaki(moduli=9))
    plan(a, a)
    assert plan.last_run["moduli"] == 9 and "2^-35" in plan.guarantee.bound


def test_a_rows_bits_depend_on_no_other_row():
    a, b, _ = HARD["lognormal"]
    options = {"precision": "normwise", "backend": "ozaki", "batch_invariant": True}
    np.testing.assert_array_equal(planner.matmul(a[:3], b, **options), planner.matmul(a, b, **options)[:3])


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_narrower_types_refuse_it(dtype):
    ones = np.ones((4, 4), dtype)
    with pytest.raises(planner.InvalidProblemError, match=f"'normwise'.* leave it out with {dtype}"):
        planner.matmul(ones, ones, precision="normwise")
