"""What the cublas route asks of cuBLAS, for which NumPy stands in."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from nvmath.bindings import cublas, cublasLt

import planner
from dsl_kernels.operands import Addresses
from planner import arrays
from planner.backends import elementwise
from planner.backends.cublas import gemm, handles
from planner.model.layouts import Layout
from tests.support.elements import Values
from tests.support.fake_cuda import BlasError

Compute = cublas.ComputeType
TYPES = {0: "float32", 1: "float64", 2: "float16", 3: "int8", 4: "complex64", 5: "complex128", 10: "int32"}
MIB = 2**20


class Blas:
    """With alpha = 1 and beta = 0. `calls` has the settings of each."""

    def __init__(self):
        self.calls, self.handles, self.takes_batches = [], [], True

    def create(self):
        self.handles.append(SimpleNamespace())
        return self.handles[-1]

    def set_math_mode(self, handle, mode):
        handle.mode = mode

    def set_stream(self, handle, stream):
        handle.stream, handle.workspace = stream, None

    def set_workspace(self, handle, address, size):
        handle.workspace, handle.room = address, size

    def set_sm_count_target(self, handle, sms):
        handle.sms = sms

    def gemm_ex(self, handle, *arguments):
        head, a, b, beta, c, tail = (arguments[slice(*at)] for at in SPANS)
        self.gemm_strided_batched_ex(handle, *head, *a, 0, *b, 0, *beta, *c, 0, 1, *tail)

    def gemm_strided_batched_ex(self, handle, turn_a, turn_b, m, n, k, alpha, *rest):
        batch, compute, _ = rest[13:]
        if batch > 1 and not self.takes_batches:
            raise BlasError(int(cublas.Status.NOT_SUPPORTED))

        def matrices(address, dtype, leading, step, *shape, turned=False):
            strides = (step, leading, 1) if turned else (step, 1, leading)
            return Layout.of(TYPES[dtype], (batch, *shape), strides).view(address)

        c = matrices(*rest[9:13], m, n)
        a, b = matrices(*rest[:4], m, k, turned=turn_a), matrices(*rest[4:8], k, n, turned=turn_b)
        c[...] = a.astype(np.result_type(c, "float32")) @ b
        self.calls.append(SimpleNamespace(**vars(handle), compute=compute))


SPANS = ((0, 6), (6, 9), (9, 12), (12, 13), (13, 16), (16, 18))  # of gemm_ex's arguments


@pytest.fixture
def blas(fake_cuda, monkeypatch):
    blas = Blas()
    for name in vars(Blas):
        if not name.startswith("_"):
            monkeypatch.setattr(cublas, name, getattr(blas, name))
    monkeypatch.setattr(cublasLt, "create", object)
    monkeypatch.setattr(cublas, "cuBLASError", BlasError)
    monkeypatch.setattr(handles, "this_thread", handles._Thread())
    monkeypatch.setattr(handles, "_idle", defaultdict(list))
    monkeypatch.setattr(gemm, "_emulation_was_asked_for", False)
    monkeypatch.delenv("CUBLAS_EMULATE_DOUBLE_PRECISION", raising=False)
    return blas


def product(dtype="float32", m=16, n=32, k=48, batch=(), order="C", **keywords):
    """A call that takes a stream, checks the result, and returns the runner's report."""
    values, keywords = Values(), {"out_dtype": "float32" if dtype == "float16" else None, **keywords}
    a, b = values.small_integers((*batch, m, k), dtype), values.small_integers((*batch, n, k), dtype).mT
    out = np.empty((*batch, m, n), keywords["out_dtype"] or ("int32" if dtype == "int8" else dtype))
    out = out if order == "C" else out.mT.copy().mT
    specs = [planner.Spec(x.shape, x.dtype, [step // x.itemsize for step in x.strides]) for x in (a, b, out)]
    plan = planner.plan(*specs[:2], out=specs[2], backend="cublas", target="h100", **keywords)
    runner = plan.candidate.backend.build(plan.candidate)

    def call(stream=0):
        out[...] = 99
        report = runner(*Addresses(*(x.ctypes.data for x in (a, b, out))), 0, 0, 1.0, 1.0, stream)
        np.testing.assert_array_equal(out, a.astype(complex) @ b.astype(complex))
        return report

    return call


@pytest.mark.parametrize(
    ("dtype", "precision", "usual", "when_emulating"),
    [
        ("float32", None, "32F_PEDANTIC", None),
        ("complex64", None, "32F_PEDANTIC", None),
        ("float32", "tf32", "32F_FAST_TF32", None),
        ("float16", None, "32F", None),
        ("int8", None, "32I", None),
        ("float64", None, "64F", "64F_PEDANTIC"),
        ("complex128", None, "64F", "64F_PEDANTIC"),
    ],
)
def test_only_what_the_environment_could_change_is_pedantic(
    blas, monkeypatch, dtype, precision, usual, when_emulating
):
    call = product(dtype, precision=precision)
    for value in ("0", "1", "0"):
        monkeypatch.setenv("CUBLAS_EMULATE_DOUBLE_PRECISION", value)
        call()
    names = [usual, *[when_emulating or usual] * 2]
    assert [each.compute for each in blas.calls] == [Compute[f"COMPUTE_{name}"] for name in names]
    assert {each.mode for each in blas.calls} == {cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION}


def test_a_limit_on_sms_does_not_reach_the_next_call(blas):
    product(max_sms=8)(), product()()
    assert [each.sms for each in blas.calls] == [8, 0]


def test_busy_streams_never_share_a_workspace_and_idle_ones_pass_theirs_on(blas, fake_cuda):
    call = product()
    for stream in (0, 16, 32, 48) * 2:
        call(stream)
    first, second = ([each.workspace for each in blas.calls[at : at + 4]] for at in (0, 4))
    assert first == second and len(set(first)) == 4 and {each.room for each in blas.calls} == {32 * MIB}
    for stream in range(48, 4800, 16):
        fake_cuda.catch_up(stream)
        call(stream + 16)
        assert blas.calls[-1].workspace == first[3]
    fake_cuda.ids[16] = 17  # destroyed while busy, and made again
    call(16)
    assert blas.calls[-1].workspace not in first and fake_cuda.allocations == [32 * MIB] * 5


def test_a_thread_has_its_own_handle_and_leaves_it_to_the_next(blas):
    call = product()
    call()
    for _ in range(3):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call, 2).result()
    assert len(blas.handles) == 2 and len({each.workspace for each in blas.calls}) == 2


def test_a_captured_call_takes_its_workspace_from_the_graph(blas, fake_cuda, monkeypatch):
    graphs = SimpleNamespace(empty=lambda shape, *rest: shape, address=lambda shape: 512)
    monkeypatch.setattr(arrays, "capturing_library", lambda device, stream: graphs)
    call = product()
    call(16)
    fake_cuda.begin_capture(16)
    call(16), call(32)
    assert [each.workspace == 512 for each in blas.calls] == [False, True, False]
    assert not fake_cuda.spoilt_a_capture


def test_a_full_gpu_goes_without_a_workspace_and_says_so(blas, fake_cuda):
    call, fake_cuda.is_full = product(), True
    assert "no room" in call()["memory"] and blas.calls[-1].room == 0
    fake_cuda.is_full = False
    assert call() is None and blas.calls[-1].room == 32 * MIB


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("takes_batches", [True, False])
def test_a_batch_that_cublas_refuses_runs_entry_by_entry(blas, order, takes_batches):
    blas.takes_batches = takes_batches
    product("complex64", batch=(3,), order=order)()
    assert len(blas.calls) == (1 if takes_batches else 3)


def terms_summed(k, parts):
    """By the faulty algorithm."""
    return min(k, parts * -(-(k // parts) // 64) * 64)


def test_no_count_of_splits_that_is_allowed_drops_terms():
    assert [terms_summed(k, parts) for k, parts in ((11528, 9), (57608, 45))] == [11520, 57600]
    for k in (*range(1, 3000), *range(8000, 70000, 56)):
        most = gemm.safe_splits(k, 64, 132)
        assert all(terms_summed(k, parts) == k for parts in range(1, min(most or 132, k // 256) + 1))
        assert most is None or terms_summed(k, most + 1) < k
    assert not any(gemm.safe_splits(k, 64, 132) for k in range(64, 16385, 64))


def test_the_workspace_has_no_room_for_a_split_that_drops_terms(blas):
    product("float16", 32, 32, 11528)(), product("float16", 32, 32, 11520)(), product("float32", k=11528)()
    assert [each.room for each in blas.calls] == [8 * 32 * 32 * 4, 32 * MIB, 32 * MIB]


def test_the_kernel_around_cublas_keeps_subnormals(fake_cuda, monkeypatch):
    cupy, loaded = pytest.importorskip("cupy"), []
    module = SimpleNamespace(load=loaded.append, get_function=lambda name: name)
    monkeypatch.setattr(elementwise, "import_cupy", lambda: cupy)
    monkeypatch.setattr(cupy.cuda, "Module", lambda: module)
    monkeypatch.setattr(
        cupy.cuda.compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=compute_90", "ptx")
    )
    x = planner.Spec((64, 64), "float32")
    problem = planner.plan(x, x, c=x, alpha=2, activation="relu", backend="cublas", target="h100").problem
    for source in (
        elementwise.epilogue_source(problem, "float32"),
        elementwise.copy_source("float32", "float64"),
    ):
        elementwise.loaded.__wrapped__(source, "elementwise", 0)
    assert b"fma.rn.f32" in loaded[0] and b"cvt.f64.f32" in loaded[1] and b".ftz" not in b"".join(loaded)
