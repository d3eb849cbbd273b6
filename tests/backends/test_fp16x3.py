"""The `fp16x3` route without a GPU: its scheme's bound, when it is chosen, and what it launches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from dsl_kernels import jit
from dsl_kernels.fp16x3.specs import DEPTHS, PassSpec, least_trusted
from dsl_kernels.spec import GemmSpec
from planner import Spec
from tests.support import halves
from tests.support.pretended_gpu import Array, pretended_gpu

TYPES = ("float32", "complex64")


def plan(m, n, k, dtype="float32", target="h100", **keywords):
    return planner.plan(Spec((m, k), dtype), Spec((k, n), dtype), target=target, **keywords)


@pytest.mark.parametrize("dtype", TYPES)
def test_hard_inputs_lose_nothing_or_go_native(dtype):
    for name, (a, b, needs_native) in halves.hard_inputs(dtype, 20, 21).items():
        result, is_native = halves.emulate(a, b)
        assert is_native.any() == needs_native, name
        assert halves.errors(result, a, b)[~is_native].max(initial=0) <= 8, name


@settings(max_examples=150)
@given(st.sampled_from(TYPES).flatmap(halves.operands))
def test_whatever_is_trusted_keeps_the_bound(operands):
    result, is_native = halves.emulate(*operands)
    assert halves.errors(result, *operands)[~is_native].max(initial=0) <= halves.bound(operands[0])


@pytest.mark.parametrize("k", [256, 4096])
def test_the_least_trusted_size_leaves_room_for_the_worst_that_underflow_can_do(k):
    """All but one term underflow whole against the column's peak. The one term decides what is trusted."""
    a, b = np.full((400, k), 2.0**-49, "float32"), np.full((k, 1), 2 - 2**-23, "float32")
    a[:, 0], b[0], a[:, 1] = 1, 0, 2.0 ** np.linspace(-45, -5, 400)
    result, is_native = halves.emulate(a, b)
    errors = halves.errors(result, a, b)
    assert 0 < errors[~is_native].max() <= k < errors[is_native].max()


def test_the_proofs_inequalities_hold_for_every_depth():
    """See docs/accuracy.md. Errors are in units of u, and S is as small as a trusted result allows."""
    k = np.array(DEPTHS, float)
    raised, plain = 74 + k / 256, k / 30
    for is_complex, allowed, spread, growth in ((False, k, 1, 1), (True, 2 * (k + 2), 4.5, 3.2)):
        assert (spread * raised + growth * plain <= allowed).all()
        relative, absolute = growth * (raised + plain), spread * k * raised
        least = (least_trusted(k, is_complex) - absolute * 2.0**-23) / (1 + relative * 2.0**-23)
        assert (relative + absolute / least <= allowed).all()


def test_an_inf_goes_native_and_a_nan_needs_no_sum():
    a, b = np.ones((3, 256), "float32"), np.ones((256, 2), "float32")
    a[0, 5], a[1, 6] = np.inf, np.nan
    result, is_native = halves.emulate(a, b)
    assert is_native.tolist() == [[True, True], [False, False], [False, False]]
    assert np.isnan(result[1]).all() and (result[2] == 256).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "target", "chosen"),
    [
        ((8192, 8192, 8192), "float32", "h100", True),
        ((2048, 2048, 2048), "float32", "h100", True),
        ((2048, 2048, 2048), "complex64", "h100", True),
        ((8192, 8192, 8192), "float32", "a100", True),
        ((512, 512, 512), "float32", "h100", False),
        ((256, 256, 256), "complex64", "h100", False),
        ((16, 8192, 8192), "float32", "h100", False),
        ((256, 256, 2**16), "float32", "h100", False),
        ((8192, 8192, 255), "float32", "h100", False),
    ],
)
def test_the_chooser_takes_it_only_for_a_gain(shape, dtype, target, chosen):
    assert (plan(*shape, dtype, target).backend == "fp16x3") == chosen


@pytest.mark.parametrize("dtype", TYPES)
def test_it_promises_what_a_native_product_does(dtype):
    ours, native = (plan(512, 512, 512, dtype, backend=name).guarantee for name in ("fp16x3", "cublas"))
    assert ours.bound == native.bound


@pytest.mark.parametrize(
    ("k", "keywords", "cause"),
    [
        (255, {}, "K from 256"),
        (2**20 + 1, {}, "K from 256 to 1048576"),
        (256, {"dtype": "float64"}, "not float64"),
        (256, {"precision": "tf32"}, "tf32"),
        (256, {"batch_invariant": True}, "batch_invariant"),
    ],
)
def test_a_refusal_names_its_cause(k, keywords, cause):
    with pytest.raises(planner.UnsupportedError, match=cause):
        plan(64, 64, k, backend="fp16x3", **keywords)


def test_a_new_row_count_launches_what_a_plan_for_it_would():
    def sizes(launched):
        return [(each.kernel, each.arguments[0]) for each in launched[-5:]]

    b = Array((3, 300, 500), "float32")
    with pretended_gpu() as launched:
        for rows in (1000, 1001, 1002):
            a = Array((3, rows, 300), "float32")
            planner.matmul(a, b, backend="fp16x3")
        resized = sizes(launched)
        planner.plan(a, b, backend="fp16x3")(a, b)
        assert len(launched) == 20 and sizes(launched) == resized


def test_a_new_row_count_describes_no_kernel_again(monkeypatch):
    b = Array((300, 500), "float32")
    with pretended_gpu() as launched:
        for rows in (1000, 1001, 1002):
            planner.matmul(Array((rows, 300), "float32"), b, backend="fp16x3")
            for spec in (GemmSpec, PassSpec) if rows == 1001 else ():
                monkeypatch.setattr(spec, "__init__", None)
        assert len(launched) == 15


def test_its_kernels_compile_for_a_gpu_with_slow_float64_and_do_without_it():
    pytest.importorskip("cutlass")
    split, _, main, repair, finish = map(
        jit.ptx, plan(512, 512, 512, target="rtx4090", backend="fp16x3").candidate.kernels
    )
    assert "add.f32" in main or "add.rn.f32" in main
    for code in (split, repair, finish):
        assert not any(f"{name}.f64" in code or f"{name}.rn.f64" in code for name in ("add", "mul", "fma"))
        assert ".ftz" not in code


def test_a_symmetric_product_reads_its_operand_once_for_both_sides():
    pytest.importorskip("cutlass")
    a = Array((500, 300), "float32")
    with pretended_gpu() as launched:
        for address in (a.address, None):
            b = Array((300, 500), "float32", (1, 300), address)
            planner.matmul(a, b, out=Array((500, 500), "float32"), triangle="lower", backend="fp16x3")
    (shared, (one, *_)), (apart, (two, *_)) = launched[::5]
    assert one.a.records_at == one.b.records_at and two.a.records_at != two.b.records_at
    once, twice = jit.ptx(shared), jit.ptx(apart)
    assert once.count("ld.global") == twice.count("ld.global")
    assert once.count("st.global") == 2 * twice.count("st.global") > 0
