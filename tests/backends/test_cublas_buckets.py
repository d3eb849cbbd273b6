"""What the cublas route asks of cuBLASLt, for which NumPy stands in."""

import gc
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_float, c_int32, c_uint64, string_at
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from nvmath.bindings import cublas, cublasLt

import planner
from dsl_kernels.operands import Addresses
from planner import arrays
from planner.backends.cublas import bucketed, handles
from planner.model.layouts import Layout
from tests.backends.test_cublas_calls import MIB, TYPES, blas, product  # noqa: F401
from tests.support.arrays import NumPy
from tests.support.elements import Values
from tests.support.fake_cuda import BlasError

N, K = 24, 40
KINDS = {
    "matrix_layout": (cublasLt.MatrixLayoutAttribute, ("TYPE", "ROWS", "COLS", "LD")),
    "matmul_desc": (cublasLt.MatmulDescAttribute, ("COMPUTE_TYPE", "SCALE_TYPE")),
    "matmul_preference": (cublasLt.MatmulPreferenceAttribute, ()),
}
WIDE = {"COLS", "MAX_WORKSPACE_BYTES"}  # of 8 bytes, where the other attributes have 4


def algorithm_for(rows):
    """As on an H200, where 1100 x 2560 x 9728 gets a faster one than 1088, 1104 and 1120 rows do."""
    ends = (104, 107, 521, 559, 600, 2**16) if rows % 8 else (104, 521, 600, 2**16)
    return next(most for most in ends if rows <= most)


class Lt:
    """An algorithm is the most rows for which it is the choice."""

    def __init__(self, monkeypatch):
        self.objects, self.choices, self.calls, self._pointers = {}, [], [], count(1)
        self.has_algorithms, self.status_at = True, {}
        for kind, (attributes, fields) in KINDS.items():
            monkeypatch.setattr(cublasLt, f"{kind}_create", self._creator(fields))
            monkeypatch.setattr(cublasLt, f"{kind}_set_attribute", self._setter(attributes))
            monkeypatch.setattr(cublasLt, f"{kind}_destroy", self.objects.pop)
        monkeypatch.setattr(cublasLt, "matmul_algo_get_heuristic", self._choose)
        monkeypatch.setattr(cublasLt, "matmul", self._matmul)
        monkeypatch.setattr(cublasLt, "cuBLASLtError", BlasError)

    def _creator(self, fields):
        def create(*values):
            self.objects[pointer := next(self._pointers)] = dict(zip(fields, values, strict=True))
            return pointer

        return create

    def _setter(self, attributes):
        def set_attribute(pointer, attribute, address, size):
            name = attributes(attribute).name
            assert size == (8 if name in WIDE else 4)
            self.objects[pointer][name] = int.from_bytes(string_at(address, size), "little")

        return set_attribute

    def _choose(self, handle, operation, a, b, c, d, preference, wanted, results, found):
        rows = self.objects[d]["COLS"]
        assert (wanted, self.objects[b]["COLS"]) == (1, rows)
        self.choices.append({"rows": rows, **self.objects[operation], **self.objects[preference]})
        c_uint64.from_address(results).value = algorithm_for(rows)
        c_int32.from_address(found).value = self.has_algorithms

    def _matmul(self, handle, operation, alpha, a, a_is, b, b_is, beta, c, c_is, d, d_is, algorithm, *where):
        def view(address, layout):
            dtype, rows, columns, leading = self.objects[layout].values()
            return Layout.of(TYPES[dtype], (rows, columns), (1, leading)).view(address)

        a, b, c, d = view(a, a_is), view(b, b_is), view(c, c_is), view(d, d_is)
        if status := self.status_at.get(d.shape[1]):
            raise BlasError(int(status))
        assert c_float.from_address(beta).value == 0
        a = a.T if self.objects[operation]["TRANSA"] else a
        d[...] = c_float.from_address(alpha).value * (a.astype("float32") @ b)
        algorithm = c_uint64.from_address(algorithm).value
        self.calls.append(SimpleNamespace(algorithm=algorithm, where=where, layout=d_is))


@pytest.fixture
def lt(blas, monkeypatch):  # noqa: F811
    lt = Lt(monkeypatch)
    lt.gemm_ex_calls = blas.calls
    return lt


def layer(b_order="F", k=K, out_dtype="float32", start=0, **keywords):
    """A call that takes the rows, and checks the result. Every array has a gap after each line."""

    def spaced(values):
        rows, columns = values.shape
        memory = NumPy().allocate((start + rows * (columns + 8)) * values.itemsize)
        array = NumPy().view(memory, start, values.shape, values.dtype, (columns + 8, 1))
        array[...] = values
        return array

    values = Values()
    a, b = spaced(values.small_integers((600, k), "float16")), values.small_integers((k, N), "float16")
    b, out = spaced(b) if b_order == "C" else spaced(b.T).T, spaced(np.empty((600, N), out_dtype))
    specs = [planner.Spec(x.shape, x.dtype, [step // x.itemsize for step in x.strides]) for x in (a, b, out)]
    plan = planner.plan(*specs[:2], out=specs[2], backend="cublas", target="h100", **keywords)
    runner_for = plan.candidate.backend.resizer(plan.candidate, {})

    def call(rows, stream=0, alpha=1.0):
        out[...] = np.nan
        report = runner_for(rows)(*Addresses(*(x.ctypes.data for x in (a, b, out))), 0, 0, alpha, 1.0, stream)
        np.testing.assert_array_equal(out[:rows], alpha * (a[:rows].astype("float64") @ b))
        assert np.isnan(out[rows:]).all()
        return report

    return call


@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
@pytest.mark.parametrize("b_order", "CF")
def test_a_bucket_with_one_algorithm_is_chosen_for_once_at_each_end(lt, b_order, out_dtype):
    call = layer(b_order, out_dtype=out_dtype)
    for rows in (65, 545, 72, 73, 73, 559, 70):
        call(rows, alpha=2.0)
    layer(b_order, out_dtype=out_dtype)(66)
    assert [each["rows"] for each in lt.choices] == [71, 63, 559, 543, 72, 79]


@pytest.mark.parametrize("most_choices", [3, 2048])
def test_every_row_count_gets_the_algorithm_that_cublas_would_choose(lt, monkeypatch, most_choices):
    monkeypatch.setattr(bucketed, "_MOST_CHOICES", most_choices)
    call, counts = layer(), np.random.default_rng(0).permutation(range(65, 601)).tolist()
    for rows in counts:
        call(rows)
    assert [each.algorithm for each in lt.calls] == list(map(algorithm_for, counts))
    assert len(lt.choices) < len(counts) / 3 or most_choices == 3


def test_algorithms_keep_to_float32_sums_and_to_what_every_call_has(lt):
    layer(max_sms=8)(104), layer()(104)
    expected = {"rows": 104, "COMPUTE_TYPE": cublas.ComputeType.COMPUTE_32F, "SCALE_TYPE": 0, "TRANSA": 1}
    expected |= {"MAX_WORKSPACE_BYTES": 32 * MIB, "REDUCTION_SCHEME_MASK": 2}
    expected |= {f"MIN_ALIGNMENT_{matrix}_BYTES": 16 for matrix in "ABCD"}
    assert lt.choices == [expected | {"SM_COUNT_TARGET": sms} for sms in (8, 0)]


def test_gemm_ex_keeps_the_calls_that_a_buckets_algorithm_may_not_suit(lt, fake_cuda):
    call, fake_cuda.is_full = layer(), True
    assert "no room" in call(100)["memory"]
    fake_cuda.is_full = False
    call(64), layer(start=1)(100), product("float16", 100, batch=(2,))(), product("float16", 100, order="F")()
    product("float32", 100)(), layer(k=11528)(100)
    assert not lt.calls and lt.gemm_ex_calls[-1].room == 8 * 100 * N * 4


def test_a_refusal_sends_that_call_alone_to_gemm_ex(lt):
    call, lt.status_at = layer(), {99: cublas.Status.NOT_SUPPORTED, 97: cublas.Status.EXECUTION_FAILED}
    for rows in (99, 100, 99, 98):
        call(rows)
    assert (len(lt.choices), len(lt.calls), len(lt.gemm_ex_calls)) == (2, 2, 2)
    with pytest.raises(planner.UnsupportedError, match="cuBLAS could not run"):
        call(97)
    lt.has_algorithms = False
    call(200), call(199), call(100)
    assert (len(lt.choices), len(lt.calls), len(lt.gemm_ex_calls)) == (4, 3, 4)


def test_streams_graphs_and_threads_share_no_workspace_and_threads_no_layout(lt, fake_cuda, monkeypatch):
    graphs = SimpleNamespace(empty=lambda shape, *rest: shape, address=lambda shape: 512)
    monkeypatch.setattr(arrays, "capturing_library", lambda device, stream: graphs)
    call = layer()
    fake_cuda.begin_capture(48)
    for stream in (0, 16, 32, 48):
        call(100, stream)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call, 100).result()
    workspaces, rooms, streams = zip(*(each.where for each in lt.calls), strict=True)
    assert len(set(workspaces)) == 5 and set(rooms) == {32 * MIB} and streams == (0, 16, 32, 48, 0)
    assert {each.algorithm for each in lt.calls} == {104} and lt.calls[0].layout != lt.calls[-1].layout
    assert not fake_cuda.spoilt_a_capture


def test_old_shapes_are_forgotten_and_their_descriptors_destroyed(lt, monkeypatch):
    monkeypatch.setattr(handles, "_MOST_SHAPES", 2)
    for k in (8, 16, 24, 32, 8):
        layer(k=k)(100)
    gc.collect()
    assert len(lt.objects) == 2 * 5 and [each.algorithm for each in lt.calls] == [104] * 5
