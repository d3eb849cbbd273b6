"""The `fp16x3` kernels, against float64 and against the scheme in NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from dsl_kernels.fp16x3.specs import NATIVE
from tests.support import halves
from tests.support.arrays import COLUMNS, ROWS, Layout, Unguarded, put
from tests.support.calls import Call
from tests.support.triangles import Structured

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

TYPES = ("float32", "complex64")
AWKWARD = [[Layout(*how)] * 3 for how in [("rows", "shifted"), ("columns", "reversed"), ("rows", "strided")]]


def draw(seed, *shape, dtype="float32"):
    return halves.normal(np.random.default_rng(seed), shape, dtype)


def mixed(dtype, m=131, n=70, k=269, batch=()):
    """Operands of which some rows need native sums with some columns."""
    a, b = draw(0, *batch, m, k, dtype=dtype), draw(1, *batch, k, n, dtype=dtype)
    scales = np.float32(2) ** np.linspace(-30, 30, k, dtype="float32")
    a[..., ::3, :] *= scales
    b[..., ::2] /= scales[:, None]
    return a, b


def on_gpu(a, b, **options):
    """The product of two matrices, from a workspace of garbage, and which of its elements were native."""
    x, y, out = (put("cupy", each) for each in (a, b, np.full((len(a), b.shape[1]), np.nan, a.dtype)))
    plan = planner.plan(x, y, out=out, backend="fp16x3", **options)
    workspace = cupy.full(plan.workspace_size + 4096, 0xFF, "uint8")
    plan(x, y, out=out, workspace=workspace[:-4096])
    scratch, layout = workspace.get(), plan.candidate.detail.layout()[0]
    assert (scratch[-4096:] == 0xFF).all()
    cross = np.ndarray(out.shape, "int32", scratch, layout.cross_at, (layout.pitch, 4))
    return out.get(), cross == NATIVE


def assert_within_the_bound(a, b, name="", **options):
    __tracebackhide__ = True
    result, is_native = on_gpu(a, b, **options)
    errors = halves.errors(result, a, b, np.where(is_native, 2 * a.shape[1], 1))
    assert errors.max() <= halves.bound(a), (name, np.argwhere(~(errors <= halves.bound(a)))[:5])
    # Sums near the least trusted size may fall on either side.
    assert (is_native != halves.emulate(a, b)[1]).sum() <= 1, name
    return errors, is_native


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("max_sms", [None, 1], ids=["wgmma", "portable"])
def test_hard_inputs_lose_nothing_or_go_native(dtype, max_sms):
    for name, (a, b, needs_native) in halves.hard_inputs(dtype).items():
        errors, is_native = assert_within_the_bound(a, b, name, max_sms=max_sms)
        assert is_native.any() == needs_native, name
        assert errors[~is_native].max(initial=0) <= 24, name


@settings(max_examples=60)
@given(st.sampled_from(TYPES).flatmap(halves.operands))
def test_any_finite_data_keeps_the_bound(operands):
    assert_within_the_bound(*operands)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("max_sms", [None, 1], ids=["wgmma", "portable"])
def test_a_long_sum_does_not_drift(dtype, max_sms):
    """On tensor cores alone, which truncate, so many positive terms would sum to hundreds of u less."""
    a, b = (abs(draw(0, *shape)).astype(dtype) for shape in ((20, 2**15), (2**15, 30)))
    assert halves.errors(on_gpu(a, b, max_sms=max_sms)[0], a, b).max() <= 40


@pytest.mark.parametrize("dtype", TYPES)
def test_inf_and_nan_are_where_a_native_sum_puts_them(dtype):
    a, b = draw(2, 140, 300, dtype=dtype), draw(3, 300, 150, dtype=dtype)
    a[1, 3], a[2, 5], a[2, 290], a[139, 0], b[7, 2], b[3, 5] = np.inf, np.inf, -np.inf, np.nan, -np.inf, 0
    a[70], b[9, 149] = 0, np.nan
    result = on_gpu(a, b)[0]
    with np.errstate(invalid="ignore"):
        expected = sum(np.multiply.outer(x, y) for x, y in zip(a.T, b, strict=True))
    np.testing.assert_allclose(result.view("float32"), expected.view("float32"), rtol=0, atol=1e-3)


def test_a_sum_overflows_only_where_its_value_does():
    a, b = np.full((2, 256), 2.0**100, "float32"), np.full((256, 3), 2.0**19, "float32")
    b[:, 1] *= -2
    b[:, 2] = 2.0**127
    assert on_gpu(a, b)[0].tolist() == [[2.0**127, -np.inf, np.inf]] * 2


@pytest.mark.parametrize("dtype", TYPES)
def test_layouts(dtype):
    for layouts in [*itertools.product([ROWS, COLUMNS], repeat=3), *AWKWARD]:
        Call("cupy", *mixed(dtype), layouts=dict(zip(("a", "b", "out"), layouts, strict=True))).verify(
            "fp16x3"
        )


@pytest.mark.parametrize("dtype", TYPES)
def test_shapes_and_batches(dtype):
    for shape in [(1, 1, 256), (1, 300, 257), (300, 1, 384), (513, 390, 1030)]:
        Call("cupy", *mixed(dtype, *shape)).verify("fp16x3")
    a, b = mixed(dtype, batch=(2, 3))
    for x, y in [(a, b), (a[0, 0], b[0]), (a[:, :1], b[0])]:
        Call("cupy", x, y).verify("fp16x3")


def test_triangles():
    for m, n in [(531, 531), (600, 70), (70, 600)]:
        a, b = mixed("float32", m, n, batch=(2,))
        Structured("cupy", a, b, triangle="lower").verify("fp16x3")
        Structured("cupy", a, b, triangle="lower", layouts={"out": COLUMNS}).verify("fp16x3")


def test_a_product_with_its_own_transpose_is_exactly_symmetric():
    a = mixed("float32", 531)[0]
    Structured("cupy", a).verify("fp16x3")
    Structured("cupy", a, bias=draw(3, 531)).verify("fp16x3")
    Structured("cupy", mixed("float32", 70, batch=(3,))[0]).verify("fp16x3")


def test_conjugates_and_hermitian_products():
    a, b = mixed("complex64", 300)
    Structured("cupy", a, b, conjugate="a").verify("fp16x3")
    Structured("cupy", a, b, conjugate="b", layouts={"out": COLUMNS}).verify("fp16x3")
    a[1] = b[:, 0]  # With the first row, it needs a native sum.
    for triangle in (None, "lower"):
        Structured("cupy", a, conjugate="a", triangle=triangle).verify("fp16x3")
    Structured("cupy", a, conjugate="b", layouts={"out": COLUMNS}).verify("fp16x3")


def test_new_row_counts():
    a, b = mixed("float32", 300, batch=(2,))
    for rows in (292, 300, 296, 289):
        Call("cupy", a[:, :rows], b).verify("fp16x3")


def test_epilogues():
    a, b = (x * np.float32(0.25) for x in (draw(0, 2, 150, 270), draw(1, 2, 270, 300)))
    a[:, 0, 0], b[:, 1:, 0], b[:, 0] = 2.0**40, 0, 0  # That row is summed natively.
    c, bias, scales = draw(3, 2, 150, 300), draw(4, 300), draw(2, 2, 300)
    terms = {"c": c, "bias": bias, "alpha": scales, "row_scale": scales[0, :150], "beta": -2.0}
    for layout in (ROWS, COLUMNS):
        Call("cupy", a, b, in_place=True, layouts={"out": layout}, **terms).verify("fp16x3")
        Call(
            "torch", a, b, activation="swiglu", out_dtype="bfloat16", layouts={"out": layout}, **terms
        ).verify("fp16x3")
    a, b = mixed("complex64")
    c = draw(3, 131, 70, dtype="complex64")
    Call("cupy", a, b, c=c, bias=c[0], alpha=0.5 - 1j, beta=2j).verify("fp16x3")


def test_an_interleaved_gate_with_extras():
    a, b, extra = draw(0, 50, 256), draw(1, 256, 300), draw(2, 50, 150)
    gate = planner.Activation(lambda gate, up, x, s: gate - s * up + x, gate="interleaved")
    x, y, z = map(cupy.asarray, (a, b, extra))
    result = planner.matmul(x, y, bias=y[0], activation=gate, extras=(z, 0.5), backend="fp16x3").get()
    sums = a.astype(float) @ b + b[0]
    np.testing.assert_allclose(result, sums[:, ::2] - 0.5 * sums[:, 1::2] + extra, rtol=0, atol=1e-4)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_replay_follows_data_that_needs_native_sums_and_back(library):
    plain = {"a": draw(0, 131, 269), "b": draw(1, 269, 70)}
    call = Call(library, **plain)
    first = call.verify("fp16x3")
    replay, _ = call.library.capture(lambda: call.run("fp16x3"))
    for values in (dict(zip("ab", mixed("float32"), strict=True)), plain):
        call.overwrite(**values)
        call.reset()
        replay()
        result = call.check()
    np.testing.assert_array_equal(result, first)


@pytest.mark.parametrize("dtype", TYPES)
def test_it_is_the_default_for_large_products_and_no_less_accurate_than_cublas(dtype):
    a, b = draw(0, 2048, 2048, dtype=dtype), draw(1, 2048, 2048, dtype=dtype)
    x, y = cupy.asarray(a), cupy.asarray(b)
    assert planner.plan(x, y).backend == "fp16x3"
    results = planner.matmul(x, y), planner.einsum("ik,kj->ij", x, y), x @ y
    ours, contracted, theirs = (halves.errors(each[::32].get(), a[::32], b).max() for each in results)
    assert max(ours, contracted) <= theirs


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TYPES)
def test_no_access_strays(dtype):
    Call(Unguarded(), *mixed(dtype)).verify("fp16x3")
