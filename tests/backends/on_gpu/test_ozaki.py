"""The Ozaki kernels: bit for bit against NumPy's schemes, which other tests hold to exact arithmetic."""

import itertools

import numpy as np
import pytest

import planner
from dsl_kernels.ozaki.constants import VARIANTS
from planner import Ozaki
from planner.backends.ozaki import reference, rule, statistics
from planner.backends.ozaki.options import schemes_of
from tests.support.arrays import COLUMNS, ROWS, Layout, library_named, put
from tests.support.calls import Call
from tests.support.exact import Exact, hard_inputs, lognormal

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

HARD = hard_inputs()
AWKWARD = [[Layout(order, spacing)] * 3 for order, spacing in [("rows", "shifted"), ("columns", "reversed")]]
CRT, SLICED = Ozaki(moduli=15), Ozaki(slices=9)


def draw(seed, *shape, dtype=float):
    rng = np.random.default_rng(seed)
    values = lognormal(rng, shape, 0.5)
    return values + 1j * lognormal(rng, shape, 0.5) if dtype is complex else values


def in_numpy(a, b, options):
    """The product at a fixed count."""
    (scheme,) = schemes_of(options, a.shape[-1], np.iscomplexobj(a))

    def one(x, y):
        return reference.product(scheme, x, statistics.measure(x)[0], y.T, statistics.measure(y.T)[0])

    return np.vectorize(one, signature="(m,k),(k,n)->(m,n)")(a, b)


def on_gpu(a, b, backend, layouts=(ROWS, ROWS, ROWS), share=1.0):
    """The product and its plan, from `share` of the workspace that the plan asks for, filled with garbage."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    a, b, out = map(put, ["cupy"] * 3, (a, b, np.full(shape, np.nan, a.dtype)), layouts)
    plan = planner.plan(a, b, out=out, backend=backend)
    size = int(plan.workspace_size * share)
    workspace = cupy.full(size + 4096, 0x7B, "uint8")
    plan(a, b, out=out, workspace=workspace[:size])
    assert (workspace[size:].get() == 0x7B).all()
    return out.get(), plan


def assert_same_bits(a, b, options, **keywords):
    __tracebackhide__ = True
    np.testing.assert_array_equal(on_gpu(a, b, options, **keywords)[0], in_numpy(a, b, options), str(options))


@pytest.mark.parametrize(("dtype", "most"), [(float, 20), (complex, 18)])
def test_every_count_of_moduli(dtype, most):
    a, b = draw(0, 45, 300, dtype=dtype), draw(1, 300, 150, dtype=dtype)
    a[0], b[:, 0], b[:, 1], a[1] = 0.999, 0.999, -0.999, 0
    for count in range(8, most + 1):
        assert_same_bits(a, b, Ozaki(moduli=count))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_count_of_slices(variant):
    a, b = draw(0, 45, 140), draw(1, 140, 37)
    a[0], b[:, 0], a[1] = 1, 0.999, 0
    for count in range(3, 19):
        assert_same_bits(a, b, Ozaki(slices=count, variant=variant))


@pytest.mark.parametrize("options", [CRT, Ozaki(moduli=20), SLICED, Ozaki(slices=8, variant="rn")], ids=str)
def test_hard_inputs_at_a_fixed_count(options):
    for a, b, _ in HARD.values():
        assert_same_bits(a, b, options)


@pytest.mark.parametrize("name", HARD)
def test_hard_inputs_at_an_automatic_count(name):
    a, b, chosen_by = HARD[name]
    if chosen_by is None:
        with pytest.raises(planner.UnsupportedError, match="too wide"):
            on_gpu(a, b, "ozaki")
        return
    result, plan = on_gpu(a, b, "ozaki")
    assert plan.last_run["chosen_by"] == chosen_by
    assert Exact(a, b).errors(result).max() <= 8 + 3


@pytest.mark.parametrize(
    ("dtype", "options"), [(float, Ozaki()), (complex, Ozaki()), (float, Ozaki(slices="auto"))]
)
@pytest.mark.parametrize("density", [1, 0.4])
def test_the_rule_sees_what_it_sees_in_numpy(dtype, options, density, monkeypatch):
    a, b = draw(2, 150, 700, dtype=dtype), draw(3, 700, 140, dtype=dtype)
    for x in (a, b):
        x *= np.random.default_rng(len(x)).random(x.shape) < density
    seen, choose = [], rule.choose

    def spy(schemes, a, b, k, overlap):
        seen.extend([a, b, overlap()])
        return choose(schemes, a, b, k, overlap)

    monkeypatch.setattr(rule, "choose", spy)
    result, plan = on_gpu(a, b, options, share=0.2)
    (a_rows, a_summary), (b_rows, b_summary) = statistics.measure(a), statistics.measure(b.T)
    assert seen[:2] == [a_summary, b_summary]
    assert seen[2] == pytest.approx(statistics.overlap(a, a_rows, b.T, b_rows), abs=16)
    count = {name: plan.last_run[name] for name in ("moduli", "slices") if name in plan.last_run}
    np.testing.assert_array_equal(result, in_numpy(a, b, Ozaki(**count)))


def test_the_magnitude_product_never_overstates_a_long_sum(monkeypatch):
    """The rule allows the tensor cores' float32 sum to grow by 2^-22 a term."""
    k, seen = 2**15, []
    a, b = np.abs(draw(0, 8, k)), np.abs(draw(1, k, 8))
    monkeypatch.setattr(
        rule, "choose", lambda *given: seen.append(given[-1]()) or rule.Choice(given[0][0], "")
    )
    on_gpu(a, b, "ozaki")
    a, b = a / 2.0 ** np.frexp(a.max(axis=1))[1][:, None], b / 2.0 ** np.frexp(b.max(axis=0))[1]
    assert 0 <= rule.spread_from_overlap(seen[0], k).smallness + np.log2((a @ b).min()) < 0.15


@pytest.mark.parametrize(("dtype", "options"), [(float, CRT), (complex, CRT), (float, SLICED)], ids=str)
def test_layouts(dtype, options):
    a, b = draw(4, 7, 68, dtype=dtype), draw(5, 68, 61, dtype=dtype)
    for layouts in [*itertools.product([ROWS, COLUMNS], repeat=3), *AWKWARD]:
        assert_same_bits(a, b, options, layouts=layouts)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 300, 257), (300, 1, 2), (129, 127, 128), (513, 260, 1030)])
def test_shapes(shape):
    m, n, k = shape
    assert_same_bits(draw(6, m, k), draw(7, k, n), CRT)


def test_strides_past_2_to_the_31(large_memory):
    pitch = 2**30 + 1
    if cupy.cuda.Device().mem_info[1] < 20 * pitch:
        pytest.skip("needs a GPU with 20 GiB")
    memory = cupy.cuda.Memory(8 * (2 * pitch + 120))  # not the pool's, which would keep it
    rows = cupy.ndarray((3, 120), "float64", cupy.cuda.MemoryPointer(memory, 0), (8 * pitch, 8))
    rows[...] = cupy.asarray(values := draw(0, 3, 120))
    for options in (CRT, SLICED):
        planner.matmul(rows[:, :3], rows[:, 3:60], out=rows[:, 63:], backend=options)
        expected = in_numpy(values[:, :3], values[:, 3:60], options)
        np.testing.assert_array_equal(rows[:, 63:].get(), expected)


@pytest.mark.parametrize("options", [CRT, SLICED], ids=str)
@pytest.mark.parametrize("share", [1, 0.45])
def test_batches(options, share):
    for a_batch, b_batch in [((5,), (5,)), ((), (3,)), ((2, 1), (3,)), ((2, 3), (2, 1))]:
        assert_same_bits(draw(8, *a_batch, 130, 70), draw(9, *b_batch, 70, 20), options, share=share)


@pytest.mark.parametrize(("dtype", "options"), [(float, CRT), (complex, CRT), (float, SLICED)], ids=str)
def test_blocks_change_no_bit(dtype, options):
    a, b = draw(10, 300, 520, dtype=dtype), draw(11, 520, 390, dtype=dtype)
    expected = in_numpy(a, b, options)
    for share in (0.8, 0.4, 0.15, 0.08):
        np.testing.assert_array_equal(on_gpu(a, b, options, share=share)[0], expected)
    with pytest.raises(planner.WorkspaceError):
        on_gpu(a, b, options, share=0.001)


@pytest.mark.parametrize("options", [CRT, SLICED], ids=str)
def test_a_sum_too_long_for_int32(options):
    """Wide enough that the scratch holds all of K at once. Equal rows let NumPy do little."""
    k = 2**17 + 1
    a, b = np.full((1, k), 0.7), np.full((k, 1), -0.9)
    result = planner.matmul(cupy.full((128, k), 0.7), cupy.full((k, 128), -0.9), backend=options)
    assert (result.get() == in_numpy(a, b, options)).all()
    assert_same_bits(draw(12, 2, k), draw(13, k, 3), options)


@pytest.mark.parametrize("options", [Ozaki(moduli=16), SLICED], ids=str)
def test_a_fixed_count_puts_inf_and_nan_where_native_does(options):
    a, b = draw(14, 140, 300), draw(15, 300, 150)
    a[1, 3], a[2, 5], a[2, 290], a[139, 0], b[7, 2], b[3, 5] = np.inf, np.inf, -np.inf, np.nan, -np.inf, 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(on_gpu(a, b, options, share=0.3)[0], a @ b, rtol=0, atol=1e-13)


def test_complex_inf_and_nan_stay_in_their_rows_and_columns():
    a, b = draw(14, 20, 30, dtype=complex), draw(15, 30, 20, dtype=complex)
    a[1, 3], b[7, 2] = complex(1, np.inf), complex(np.nan, 1)
    result = on_gpu(a, b, Ozaki(moduli=16))[0]
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(a @ b)
        np.testing.assert_array_equal(np.isfinite(result), finite)
        np.testing.assert_allclose(result[finite], (a @ b)[finite], rtol=0, atol=1e-13)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_epilogues(library):
    a, b, scales = draw(0, 2, 150, 70), draw(1, 2, 70, 300), draw(2, 2, 300).astype("float32")
    c, bias = draw(3, 2, 150, 300), draw(4, 300).astype("float32")
    Call(library, a, b, c=c, beta=-2.0, alpha=0.5, in_place=True, layouts={"out": COLUMNS}).verify("ozaki")
    everything = {"c": c, "bias": bias, "alpha": scales, "row_scale": scales[0, :150], "out_dtype": "float32"}
    call = Call(library, a, b, activation="geglu", **everything)
    call.verify("ozaki")
    call.reset()
    plan = call.plan("ozaki")
    call.verify(plan, workspace=call.library.allocate(plan.workspace_size // 5))
    Call(library, a[0, :, :0], b[0, :0], c=c[0]).verify("ozaki")


def test_complex_epilogue():
    a, b, c = (draw(seed, 40, 40, dtype=complex) for seed in range(3))
    Call("cupy", a, b, c=c, bias=c[0], alpha=0.5 - 1j, beta=2j).verify("ozaki")


def test_the_portable_kernel_serves_too():
    """One SM cannot hold the Hopper kernel's cluster. The passes keep their bits on a single block."""
    a, b = draw(0, 150, 200), draw(1, 200, 140)
    for options in (CRT, SLICED):
        x, y = cupy.asarray(a), cupy.asarray(b)
        result = planner.plan(x, y, backend=options, max_sms=1)(x, y)
        np.testing.assert_array_equal(result.get(), in_numpy(a, b, options))


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_fixed_count_is_captured_and_an_automatic_one_refuses(library):
    call = Call(library, draw(0, 150, 200), draw(1, 200, 140))
    call.verify(CRT)
    replay, _ = call.library.capture(lambda: call.run(CRT))
    call.overwrite(a=draw(2, 150, 200) * 1e100)
    replay()
    call.check()

    def automatic():
        call.run(CRT)
        with pytest.raises(planner.UnsupportedError, match="capture"):
            call.run("ozaki")

    call.library.capture(automatic)


def test_normwise_is_captured_and_serves_data_that_no_automatic_count_does():
    a, b, _ = HARD["graded 40"]
    x, y, out = cupy.ones(a.shape), cupy.ones(b.shape), cupy.zeros(a.shape)
    plan = planner.plan(x, y, out=out, backend="ozaki", precision="normwise")
    plan(x, y, out=out)
    replay, _ = library_named("cupy").capture(lambda: plan(x, y, out=out))
    x.set(a)
    y.set(b)
    replay()
    np.testing.assert_array_equal(out.get(), in_numpy(a, b, Ozaki(moduli=14)))


def test_auto_goes_native_where_no_count_serves_and_in_a_capture():
    a, b = draw(0, 768, 1024), draw(1, 1024, 768)
    call = Call("cupy", a, b)
    plan = call.plan("auto")
    plan = plan.with_candidate(next(each for each in plan.estimates if each.backend.name == "ozaki"))
    call.verify(plan)
    assert plan.last_run["native"] is False
    call.reset()
    call.verify(plan, workspace=call.library.allocate(2**20))
    assert "scratch" in plan.last_run["reason"]

    replay, _ = call.library.capture(lambda: call.run(plan))
    assert "capture" in plan.last_run["reason"]
    scales = 2.0 ** np.linspace(-60, 60, 1024)
    call.overwrite(a=a * scales, b=b / scales[:, None])
    replay()
    call.check()
    call.reset()
    call.verify(plan)
    assert "too wide" in plan.last_run["reason"]

    a[5, 5] = np.nan
    call.overwrite(a=a, b=b)
    call.verify(plan)
    assert plan.last_run["reason"] == "a holds NaN or Inf"


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("layout", [ROWS, COLUMNS], ids=["rows", "columns"])
def test_prepared_operands_keep_their_residues(library, layout):
    a, b = draw(0, 3, 150, 300), draw(1, 300, 270)
    arrays = library_named(library)
    x, y = put(library, a), put(library, b)
    out = put(library, np.zeros((3, 150, 270)), layout)
    left, right = planner.prepare(x, side="a"), planner.prepare(y, side="b")
    for options, operands in itertools.product(
        [CRT, Ozaki(moduli=12)], [(left, y), (x, right), (left, right)]
    ):
        planner.matmul(*operands, out=out, backend=options)
        np.testing.assert_array_equal(arrays.read(out), in_numpy(a, b, options))
    for backend in ("auto", "cutlass", SLICED, "ozaki", CRT):
        np.testing.assert_allclose(
            arrays.read(planner.matmul(left, right, backend=backend)), a @ b, atol=1e-13
        )

    # With the snapshots wiped, only kept residues can give the product.
    plan = planner.plan(x, y, out=out, backend=CRT)
    plan(left, right, out=out)
    for operand in (left, right):
        operand.__planner_array__[...] = 0
    out[...] = 0
    plan(left, right, out=out, workspace=arrays.allocate(plan.workspace_size // 8))
    np.testing.assert_array_equal(arrays.read(out), in_numpy(a, b, CRT))


def test_a_snapshot_taken_in_a_capture_follows_the_replays():
    a, b = draw(0, 150, 300), draw(1, 300, 270)
    x, y = cupy.asarray(a), cupy.asarray(b)
    planner.prepare(y, side="b")
    replay, right = library_named("cupy").capture(lambda: planner.prepare(y, side="b"))
    for scale in (1, 3):
        y.set(scale * b)
        replay()
        result = planner.matmul(x, right, backend=CRT)
        np.testing.assert_array_equal(result.get(), in_numpy(a, scale * b, CRT))


def test_a_graph_outlives_the_residues_that_a_prepared_operand_drops():
    a, b = draw(0, 150, 300), draw(1, 300, 270)
    x, right, out = cupy.asarray(a), planner.prepare(cupy.asarray(b), side="b"), cupy.zeros((150, 270))
    planner.matmul(x, right, out=out, backend=CRT)
    cupy.cuda.Device().synchronize()
    replay, _ = library_named("cupy").capture(lambda: planner.matmul(x, right, out=out, backend=CRT))
    for count in (14, 13, 12):
        planner.matmul(x, right, out=out, backend=Ozaki(moduli=count))
        cupy.cuda.Device().synchronize()
    replay()
    np.testing.assert_array_equal(out.get(), in_numpy(a, b, CRT))
