"""Triangles, conjugates and symmetric products on each route and kernel family."""

from functools import partial

import numpy as np
import pytest

import planner
from planner import Ozaki
from planner.backends import cublas, mirroring
from planner.backends.cutlass import BACKEND
from planner.backends.cutlass.choices import labelled
from tests.contracts.triangles import TriangleContract
from tests.support.arrays import COLUMNS, ROWS, Layout, library_named
from tests.support.calls import Route
from tests.support.elements import Values
from tests.support.triangles import Structured

pytestmark = pytest.mark.gpu

PADDED, PADDED_COLUMNS = Layout("rows", "padded"), Layout("columns", "padded")
ALIGNED = {"a": PADDED, "b": PADDED_COLUMNS, "c": PADDED, "out": PADDED}
SIDES = [(777, 777), (1300, 290), (290, 1300), (5, 3)]
LARGE_TILE = "128x256 cooperative cluster 2x1"


@pytest.fixture
def route():
    return Route("cupy", "cublas")


class TestCublas(TriangleContract):
    @pytest.fixture(autouse=True)
    def _always_mirrored(self, monkeypatch):
        monkeypatch.setattr(cublas, "_may_stay_whole", lambda problem: False)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_cublas_keeps_a_small_or_shallow_real_product_symmetric_by_itself(dtype):
    for shape in [(33, 70), (200, 200), (500, 500), (40, 30_000), (3, 130, 300), (1500, 24)]:
        for layout in (ROWS, COLUMNS):
            Structured("cupy", Values().random(shape, dtype), layouts={"a": layout}).verify("cublas")


def verify_on(config, call, way="as chosen", **options):
    plan = call.plan("cutlass", **options)
    problem, device = plan.problem, plan.candidate.device
    if way == "whole":
        (candidate,) = BACKEND.legal(labelled(config, problem, device), problem, device)
    elif way == "mirrored":
        (candidate,) = mirroring.candidates(problem, device, partial(BACKEND.labelled, config))
    else:
        (candidate,) = BACKEND.labelled(config, problem, device)
    call.verify(plan.with_candidate(candidate))


@pytest.mark.parametrize(
    ("config", "dtype", "triangle", "out", "updates"),
    [
        pytest.param("portable 64x64x16", "float64", "lower", PADDED, True, marks=pytest.mark.sanitize),
        ("portable 64x64x64", "bfloat16", "upper", PADDED, False),
        ("portable 128x64x32 split 3", "float32", "upper", PADDED, False),
        (LARGE_TILE, "bfloat16", "lower", PADDED, True),
        ("64x16 ping-pong swapped", "bfloat16", "lower", PADDED, False),
        ("64x64 ping-pong", "int8", "upper", PADDED_COLUMNS, False),
    ],
)
def test_a_kernel_writes_only_its_triangle(config, dtype, triangle, out, updates):
    draw = Values().random
    for turn, (m, n) in enumerate(SIDES):
        a, b = draw((2, m, 200), dtype), draw((2, 200, n), dtype)
        terms = {"c": draw((2, m, n), dtype), "in_place": True} if updates else {}
        call = Structured("cupy", a, b, triangle=triangle, layouts=ALIGNED | {"out": out}, **terms)
        verify_on(config, call, max_sms=6 if config == LARGE_TILE and turn % 2 else None)


@pytest.mark.parametrize(
    ("config", "dtype", "way"),
    [
        pytest.param("portable 64x64x16", "float64", "mirrored", marks=pytest.mark.sanitize),
        ("portable 64x64x16", "float64", "whole"),
        (LARGE_TILE, "bfloat16", "mirrored"),
        ("64x64 ping-pong", "float32", "whole"),
        ("128x256 cooperative narrowing 8 swapped pieces 3 cluster-k 3", "bfloat16", "whole"),
    ],
)
def test_a_kernel_gives_an_exactly_symmetric_product(config, dtype, way):
    for n in (600, 136):
        options = {"precision": "tf32"} if dtype == "float32" else {}
        call = Structured("cupy", Values().random((n, 1000), dtype), layouts=ALIGNED, **options)
        verify_on(config, call, way)


def test_tiny_products():
    z = Values().random((70, 7, 5), "complex64")
    verify_on("tiny 1x1", Structured("cupy", z, conjugate="b"), "whole")
    verify_on("tiny 1x1", Structured("cupy", z, z[0].T, conjugate="a", triangle="upper"))


def test_a_gram_matrix_by_ozaki_whole_and_in_blocks():
    for layouts in ({}, {"a": COLUMNS, "out": COLUMNS}):
        call = Structured("cupy", Values().random((900, 300), "float64"), layouts=layouts)
        plan = call.plan(Ozaki(moduli=15))
        call.verify(plan)
    call = Structured("cupy", Values().random((900, 100), "float64"))
    plan = call.plan(Ozaki(moduli=15))
    call.verify(plan, workspace=call.library.allocate(plan.workspace_size // 4))
    call.verify("ozaki")


def test_triangles_by_ozaki():
    draw = Values().random
    for m, n in SIDES:
        call = Structured("cupy", draw((2, m, 90), "float64"), draw((90, n), "float64"), triangle="lower")
        plan = call.plan(Ozaki(moduli=15))
        call.verify(plan)
        if m > 5:
            call.verify(plan, workspace=call.library.allocate(plan.workspace_size // 5))
    Structured("cupy", draw((300, 90), "float64"), triangle="upper").verify(Ozaki(slices=10))


def test_adjoints_by_ozaki():
    z = Values().random((2, 300, 90), "complex128")
    for b, triangle in ((None, None), (None, "lower"), (z[0].T + 1, "lower")):
        Structured("cupy", z, b, conjugate="b", triangle=triangle).verify(Ozaki(moduli=16))
    # A column-major result is computed as its transpose, with the same kernels.
    options = {"conjugate": "a", "triangle": "upper", "layouts": {"out": COLUMNS}}
    Structured("cupy", z, z[0].T + 1, **options).verify(Ozaki(moduli=16))

    import cupy

    a, b = cupy.full((2, 1), 1 + 1j), cupy.full((1, 2), 1 + 1j)
    a[0] = complex(np.inf, 1)
    result = planner.matmul(a, b, conjugate="b", triangle="lower", backend=Ozaki(moduli=16))
    np.testing.assert_array_equal(result.get(), [[complex(np.inf, -np.inf), 0], [2, 2]])


@pytest.mark.parametrize("layout", [ROWS, Layout("columns", "strided")])
def test_numpy_arrays_on_the_gpu(layout):
    a = Values().random((300, 40), "float64")
    for triangle in (None, "upper"):
        call = Structured("numpy", a, triangle=triangle, layouts={"a": layout, "out": layout})
        call.verify("cublas")
        call.verify_new("cublas")


def test_lazy_adjoints_in_a_graph():
    library = library_named("torch")
    torch, values = library.xp, Values().random((2, 70, 300), "complex64")
    z, out = torch.from_numpy(values[0]).cuda(), torch.empty((300, 300), dtype=torch.complex64, device="cuda")
    for a in [z.mH] * 3 + [z.T, z.mH]:
        torch.testing.assert_close(planner.matmul(a, z, out=out, backend="cublas"), a @ z, rtol=0, atol=1e-3)
    replay, (whole, half) = library.capture(
        lambda: [planner.matmul(z.mH, z, triangle=each, backend="cublas") for each in (None, "lower")]
    )
    z.copy_(torch.from_numpy(values[1]))
    half.fill_(1)
    replay()
    assert torch.equal(whole, whole.mH) and not half.triu(1).any()
    torch.testing.assert_close((whole, half), (z.mH @ z, (z.mH @ z).tril()), rtol=0, atol=1e-3)


def test_tuning_accepts_every_route(tmp_path, monkeypatch, caplog):
    from planner.routing import records

    monkeypatch.setattr(records, "directory", lambda: tmp_path)
    monkeypatch.setattr("planner.tuning.trials._SHORTLIST", 0)
    call = Structured("cupy", Values().random((70, 7, 5), "complex64"), conjugate="b")
    call.verify(call.plan("auto").tune())
    assert list(tmp_path.iterdir()) and "wrong result" not in caplog.text
