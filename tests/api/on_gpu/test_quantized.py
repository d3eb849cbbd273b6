"""Quantised operands on a GPU."""

import numpy as np
import pytest

import planner
from planner.routing import records
from planner.tuning import trials
from tests.contracts.checkpoints import CheckpointContract
from tests.contracts.quantized import (
    QuantizedContract,
    QuantizedGradientContract,
    assert_product,
    fp8_blocks,
    mxfp4,
    normal,
    same,
)
from tests.support.arrays import library_named, put
from tests.support.quantized import Sample

pytestmark = pytest.mark.gpu


class TestOnEachLibrary(QuantizedContract, CheckpointContract):
    @pytest.fixture(params=["cupy", "torch"])
    def library(self, request):
        return library_named(request.param)


class TestGradients(QuantizedGradientContract):
    @pytest.fixture
    def library(self):
        return library_named("torch")


@pytest.mark.sanitize
@pytest.mark.parametrize("depth", [2880, 37])
def test_arrays_that_end_at_the_edge_of_mapped_memory(depth):
    from tests.support.edge import EdgeCuPy

    sample, x = (
        Sample.drawn((33, depth), "uint4", (1, 32), "float16", "uint8", 1),
        normal((33, depth), "float32"),
    )
    on_host = planner.quantize(x, "int4", block=(2, 32))
    with EdgeCuPy() as library:
        same(library.read(sample.on(library).dequantize()), sample.elements(np.float32))
        q = planner.quantize(put(library, x), "int4", block=(2, 32))
        same(library.read(q.values), on_host.values)


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_a_replay_follows_new_data_and_repeats_its_bits(name):
    library, weight = library_named(name), fp8_blocks((72, 136))
    q, x = weight.on(library), put(library, normal((5, 136), "bfloat16"))

    def work():
        return planner.matmul(planner.quantize(x, "float8_e4m3fn", block=(1, 128)), q.T, out_dtype="float32")

    first = library.read(work())
    replay, out = library.capture(work)
    scales = q.scales
    for factor in (1, 2, 4):
        library.read(scales)  # which waits for the change
        replay()
        same(library.read(out), factor * first)
        scales *= 2


@pytest.mark.parametrize("drawn", [fp8_blocks, mxfp4])
def test_no_dequantised_copy_of_a_weight_is_made_or_kept(drawn):
    library = library_named("torch")
    torch = library.xp
    w_in, w_out = (planner.Quantized.stack([drawn((n, 1024)).on(library)] * 64).mT for n in (2048, 1024))
    x, ids = (
        put(library, normal((4, 1024), "bfloat16")),
        put(library, np.arange(8, dtype=np.int32).reshape(4, 2)),
    )
    shares, one_expert = put(library, np.ones((4, 2), np.float32)), 2 * 2048 * 1024

    def bytes_of(call):
        """Those at the peak, and those that stay."""
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):  # The last may be a replay.
            call()
        return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before

    peak, kept = bytes_of(lambda: planner.moe(x, w_in, w_out, ids, shares))
    assert max(kept, peak - w_in.scales.nbytes) < one_expert // 8  # Unprepared scales may be copied.
    peak, kept = bytes_of(lambda: planner.matmul(x, w_in[:8], backend="cublas"))
    assert kept < one_expert and peak >= 8 * one_expert


def test_numpy_arrays_go_to_a_named_route():
    weight, x = mxfp4((72, 96)), normal((5, 96), "bfloat16")
    plan = planner.plan(x, (b := weight.on("numpy").T), out_dtype="float32", backend="cublas")
    assert_product(plan(x, b), x, weight.elements().T)
    assert plan.last_run["backend"] == "cublas"


def test_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "directory", lambda: tmp_path)
    monkeypatch.setattr(trials, "_SHORTLIST", 1)
    library, weight, x = library_named("cupy"), mxfp4((72, 96)), normal((5, 96), "bfloat16")
    operands = put(library, x), weight.on(library).T
    tuned = planner.plan(*operands, out_dtype="float32").tune()
    assert "Tuned" in planner.plan(*operands, out_dtype="float32").explain()
    assert_product(library.read(tuned(*operands)), x, weight.elements().T)
