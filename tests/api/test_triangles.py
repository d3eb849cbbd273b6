"""Triangles, conjugates and symmetric products on the host, and how they are planned for a GPU."""

import numpy as np
import pytest
import torch

import planner
from dsl_kernels import jit
from planner import Spec
from planner.backends import mirroring
from planner.backends.cublas import strips
from planner.backends.cublas.routes import route as cublas_route
from planner.model.problem import Operand
from tests.contracts.triangles import TRIANGLES, TriangleContract
from tests.support.calls import Route
from tests.support.elements import Values
from tests.support.nvrtc import compile_with_nvrtc
from tests.support.pretended_gpu import Array, Pretended, pretended_gpu
from tests.support.triangles import Structured


@pytest.fixture
def route():
    return Route("numpy", "host")


class TestOnTheHost(TriangleContract):
    pass


@pytest.mark.parametrize(
    "options", [{}, {"conjugate": "a"}, {"conjugate": "b", "triangle": "upper"}], ids=str
)
def test_ozaki_on_the_host(options):
    a = Values().random((2, 20, 30), "complex128")
    for b in (None, a[0].T[:, :7]):
        Structured("numpy", a, b, **options).verify(planner.Ozaki(moduli=18))


@pytest.mark.parametrize("triangle", TRIANGLES)
def test_batch_invariance_holds_in_a_triangle(triangle):
    a = Values().random((300, 50), "float32")
    whole, some = (planner.matmul(x, a.T, triangle=triangle, batch_invariant=True) for x in (a, a[:9]))
    np.testing.assert_array_equal(whole[:9], some)
    assert not planner.plan(a, a.T, batch_invariant=True).problem.symmetric


def test_only_the_triangle_must_fit_int32():
    a, c = np.ones((2, 2), "int8"), np.array([[0, 2**31 - 1], [0, 0]], "int32")
    assert planner.matmul(a, a.copy(), c=c, triangle="lower").tolist() == [[2, 0], [2, 2]]
    with pytest.raises(planner.InvalidProblemError, match="does not fit"):
        planner.matmul(a, a.copy(), c=c, triangle="upper")


X = np.ones((4, 4), "float32")


@pytest.mark.parametrize(
    ("a", "options", "words"),
    [
        (X, {"triangle": "L"}, "triangle is 'L'; give None, 'lower' or 'upper'"),
        (X, {"triangle": ["lower"]}, "triangle is"),
        (X, {"conjugate": True}, "conjugate is True; give None, 'a' or 'b'"),
        (X[0], {"triangle": "lower"}, "1-D operand"),
        (X, {"triangle": "lower", "activation": "swiglu"}, "with a gate"),
        (planner.quantize(X, "int8", block=(1, 4)), {"triangle": "lower"}, "with a Quantized"),
    ],
)
def test_what_has_no_meaning_is_refused(a, options, words):
    for function in (planner.matmul, planner.plan):
        with pytest.raises(planner.PlannerError, match=words):
            function(a, X, **options)


def test_only_the_very_transpose_is_recognised():
    x = np.ones((2, 8, 8))
    pairs = [
        (x, x),
        (x[0], x[1].T),
        (x, x[0].T),
        (x[0, :4], x[0].T),
        (x[0, ::2], x[0, :4].T),
        (x, x[::-1].mT),
    ]
    assert not any(planner.plan(a, b).problem.symmetric for a, b in pairs)
    assert "symmetric" in planner.plan(x[:, ::-2], x[:, ::-2].mT).explain()


def test_a_lazy_conjugate_is_read_as_the_keyword_is():
    z = torch.from_numpy(Values().random((6, 5), "complex128"))
    for a, b, conjugate, read in [
        (z.mH, z, None, "a"),
        (z.T, z, None, ""),
        (z.mH, z, "a", ""),
        (z.mH, z, "b", "ab"),
        (z.T, z.conj(), None, "b"),
    ]:
        plan = planner.plan(a, b, conjugate=conjugate)
        assert (plan.problem.conjugated, plan.problem.symmetric) == (read, True)
        true = (a.conj() if conjugate == "a" else a) @ (b.conj() if conjugate == "b" else b)
        torch.testing.assert_close(planner.matmul(a, b, conjugate=conjugate), true)
    c = (z.T @ z).conj()  # It is copied, and a must not be conjugated twice for that.
    torch.testing.assert_close(planner.plan(z.T, z, c=c)(z.mH, z, c=c), z.mH @ z + c)
    torch.testing.assert_close(planner.matmul(z.conj().imag.T, z.imag), -z.imag.T @ z.imag)


def test_einsum_recognises_a_symmetric_product():
    z = Values().random((9, 10, 37), "float32")[..., ::2]
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        runner = planner.backends.host.runner
        patch.setattr(
            planner.backends.host, "runner", lambda problem: seen.append(problem) or runner(problem)
        )
        planner.einsum("abi,abj->ij", z, z)
        planner.tensordot(z[0], z[0], (1, 1))
    assert [problem.symmetric for problem in seen] == [True, True]


def own_transpose(n, k, dtype, **options):
    """The plan for a.T @ a on an H100."""
    with pretended_gpu():
        a = Array((k, n), dtype)
        return planner.plan(Array((n, k), dtype, (1, n), a.address), a, **options)


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "bfloat16"])
def test_a_large_symmetric_product_is_predicted_to_cost_little_over_half(dtype):
    whole = planner.plan(Spec((8192, 8192), dtype, (1, 8192)), Spec((8192, 8192), dtype), target="h100")
    half = own_transpose(8192, 8192, dtype).candidate
    assert half.mirrors and half.seconds < 0.65 * whole.candidate.seconds


def test_a_small_symmetric_product_takes_one_launch():
    for backend in ("cutlass", "cublas"):
        assert not own_transpose(128, 128, "float32", backend=backend).candidate.mirrors


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "complex64"])
def test_recognition_slows_no_update(dtype):
    for n, k in [(200, 200), (3000, 300), (8000, 64), (40, 10**5)]:
        c = Array((n, n), dtype)
        whole = planner.plan(
            Spec((n, k), dtype, (1, n)), Spec((k, n), dtype), c=Spec((n, n), dtype), target="h100"
        )
        own = own_transpose(n, k, dtype, c=c).candidate
        assert own.seconds * (1 - own.margin) < 1.05 * whole.candidate.seconds  # cuBLAS keeps a near tie.


def test_cublas_is_not_trusted_to_keep_narrow_floats_symmetric():
    assert own_transpose(128, 128, "float32", backend="cublas", precision="tf32").candidate.mirrors


def test_an_adjoint_is_not_copied():
    notes = own_transpose(600, 600, "complex64", conjugate="a", backend="cublas").candidate.notes
    assert not any("copies" in note for note in notes)
    x = Spec((600, 600), "complex64")
    assert "copies a" in planner.plan(x, x, conjugate="a", backend="cublas", target="h100").explain()


def test_without_room_for_a_second_matrix_the_whole_product_is_computed():
    plan = own_transpose(52_000, 512, "complex128", backend="cublas", conjugate="a", alpha=0.5)
    assert not plan.workspace_size and "no room" in plan.explain()


def test_a_shortcut_tells_an_array_from_another(monkeypatch):
    monkeypatch.setattr(Pretended, "recogniser", lambda *_: lambda *given: tuple(x.address for x in given))
    with pretended_gpu() as launched:
        a, other, out = (Array((8192, 8192), "float64") for _ in range(3))
        monkeypatch.setattr(mirroring, "_mirror", lambda *_: lambda *_: None)
        for order in ([a] * 3 + [other, a], [other] * 3 + [a, other]):
            plan = planner.plan(a, Array(a.shape, a.dtype, (1, 8192)), out=out, backend="cutlass")
            for b in order:
                plan(a, Array(a.shape, a.dtype, (1, 8192), b.address), out=out)
                assert plan._shortcut and bool(launched.pop().kernel.spec.triangle) == (b is a)


@pytest.mark.parametrize("triangle", TRIANGLES)
@pytest.mark.parametrize("sides", [(1100, 1100), (700, 1500), (1500, 700)], ids=str)
def test_cublas_writes_straight_to_out_only_within_the_triangle(triangle, sides):
    a, b = Spec((sides[0], 8), "float64"), Spec((8, sides[1]), "float64")
    candidate = planner.plan(a, b, triangle=triangle, backend="cublas", target="h100").candidate
    wanted = (np.tril if triangle == "lower" else np.triu)(np.ones(sides, bool))
    for parts in strips.cuts(candidate.problem, cublas_route(candidate.problem, candidate.device)):
        writes = np.zeros(sides, int)
        for row, col, m, n, way in parts:
            place = np.s_[row : row + m, col : col + n]
            assert wanted[place].shape == (m, n)
            assert wanted[place].all() if way.product.scratch is None else row == col
            writes[place] += wanted[place]
        assert (writes == wanted).all()


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float64", "complex64", "complex128"])
def test_the_mirror_kernel_compiles_for_a_gpu_older_than_ours(dtype):
    compile_with_nvrtc(mirroring.mirror_source(Operand(dtype, (0, 9, 1)), "complex" in dtype))


@pytest.mark.parametrize(("target", "dtype"), [("h100", "bfloat16"), ("a100", "float64")])
def test_a_triangles_kernel_compiles_and_stores_no_whole_boxes(target, dtype):
    pytest.importorskip("cutlass")
    x = Spec((4096, 4096), dtype)
    (kernel,) = planner.plan(x, x, triangle="upper", backend="cutlass", target=target).candidate.kernels
    assert kernel.spec.triangle and "cp.async.bulk.commit_group" not in jit.ptx(kernel)
