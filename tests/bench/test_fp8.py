"""The fp8 suite's data and checks, with CPU tensors and a DeepGEMM that multiplies in float32."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

import planner
from planner.bench import fp8, fp8_layer
from planner.bench.cases import Model, Settings
from planner.gpu import driver
from planner.tuning.judging import WrongResultError
from tests.bench.test_bench import PaperToolkit


def dense(a, b, out, compiled_dims):
    assert a[1].stride(0) == 1 and a[1].stride(1) % 4 == 0
    x, w = planner.Quantized(*a, block=(1, 128)), planner.Quantized(*b, block=(128, 128))
    out.copy_(x.dequantize() @ w.dequantize().T)


def grouped(a, b, out, groups, compiled_dims):
    for start in range(0, len(out), 128):
        rows = slice(start, start + 128)
        dense([each[rows] for each in a], [each[groups[start]] for each in b], out[rows], compiled_dims)


@pytest.mark.parametrize(
    "shape", [fp8.Shape((5,), 136, 256, False), fp8.Shape((3, 0, 130, 7), 136, 200, True)]
)
def test_each_contender_is_checked(monkeypatch, shape):
    peer = SimpleNamespace(fp8_gemm_nt=dense, m_grouped_fp8_gemm_nt_contiguous=grouped)
    peer.__spec__ = ModuleSpec("deep_gemm", None)
    monkeypatch.setitem(sys.modules, "deep_gemm", peer)
    monkeypatch.setattr(driver, "facts", lambda index: SimpleNamespace(l2_bytes=1))
    ours, theirs = fp8._trial(shape, Settings(backend="host"), PaperToolkit()).contenders
    assert ours.check() < 1 and theirs.check() < 1
    peer.fp8_gemm_nt = peer.m_grouped_fp8_gemm_nt_contiguous = lambda a, b, out, *_, **__: out.neg_()
    with pytest.raises(WrongResultError):
        theirs.check()


@pytest.mark.parametrize("precision", ["fp8", None])
def test_a_whole_layer_is_checked(monkeypatch, precision):
    ours, theirs = fp8_layer._trial(
        Model("tiny", 136, 72, 3, 2), (5, 0, 7), precision, PaperToolkit()
    ).contenders
    ours.check(), theirs.check()
    moe = planner.moe
    monkeypatch.setattr(planner, "moe", lambda *arrays, **options: 1.2 * moe(*arrays, **options))
    with pytest.raises(WrongResultError):
        ours.check()
