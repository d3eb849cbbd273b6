"""Which calls take our route, on a pretended H100."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import planner
from dsl_kernels import jit, resources
from planner.accelerating import referee
from planner.accelerating.imports import after_import
from planner.accelerating.referee import COMPILING, UNPLANNED, Product
from planner.gpu import driver
from planner.running.plans import Plan
from tests.support.accelerated import reasons
from tests.support.pretended_gpu import Array, pretended_gpu
from tests.support.pretended_tensors import pretended_tensors


@pytest.fixture
def ran(monkeypatch):
    """The plans that run."""
    plans = []
    monkeypatch.setattr(Plan, "__call__", lambda plan, *arrays, **terms: plans.append(plan) or "ours")
    monkeypatch.setattr(referee, "_names", {name: name for name in referee.TYPES})
    monkeypatch.setattr(referee.now, "gpu", None)
    monkeypatch.setattr(referee.now, "least", {})
    monkeypatch.setattr(resources, "chosen", lambda: 0)
    with pretended_gpu():
        yield plans


def square(side, dtype):
    return Product(Array((side, side), dtype), Array((side, side), dtype))


def why(product, calls=1, is_tf32=False, precision=None):
    """What became of the last call."""
    for _ in range(calls):
        with planner.accelerate(precision) as acceleration:
            result = referee.multiply("f", product, is_tf32)
    assert (result is None) == bool(reasons(acceleration))
    return result or reasons(acceleration)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_large_single_precision_is_emulated(ran, dtype):
    assert why(square(8192, dtype), calls=2) == "ours" and ran[0].backend == "fp16x3"


def test_normwise_reaches_the_types_that_take_it(ran):
    assert why(square(10240, "float64"), precision="normwise") == "ours"
    assert "|a|_2 |b|_2" in ran[0].guarantee.bound
    assert why(square(32768, "bfloat16"), precision="normwise") != referee.UNUSUAL


def test_large_float64_is_routed_at_once_and_small_never(ran):
    assert why(square(10240, "float64")) == "ours" and ran[0].backend == "ozaki"
    assert why(square(1024, "float64")) == UNPLANNED
    assert 1024**4 < referee.now.least["float64"] / 8**2 < 4096**4 < referee.now.least["bfloat16"] / 2**2
    assert why(square(1024, "float64"), calls=1000) not in ("ours", UNPLANNED)


def test_a_gain_must_repay_our_host_time(ran, monkeypatch):
    monkeypatch.setattr(referee, "_HOST_SECONDS", 1.0)
    assert "host time" in why(square(10240, "float64"))


def test_the_librarys_precision_is_followed_and_raced(ran, monkeypatch):
    product = square(16384, "float32")
    assert why(product) == "ours" and ran[-1].problem.precision == "strict"
    assert "as fast" in why(product, is_tf32=True, precision="strict", calls=2)
    assert why(product, 2, precision="tf32") == "ours" and ran[-1].problem.precision == "tf32"
    assert why(square(10240, "float64"), precision="tf32") == "ours" and ran[-1].problem.precision == "strict"
    assert "TF32" in why(square(8192, "complex64"), is_tf32=True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert why(square(8192, "float32")) == "NVIDIA_TF32_OVERRIDE is set"


def test_no_call_waits_for_the_compiler(ran, monkeypatch):
    monkeypatch.setattr(resources, "chosen", lambda: None)
    started, product = [], square(10240, "float64")
    with mock.patch.multiple(jit, start_building=started.extend, is_building=lambda kernel: True):
        assert why(product, calls=2) == COMPILING and started and not ran
    with mock.patch.multiple(jit, start_building=len, is_building=lambda kernel: False, is_built=bool):
        assert why(product) == "ours"
    with mock.patch.multiple(jit, start_building=len, is_built=lambda kernel: False):
        assert "could not be compiled" in why(square(10000, "float64"), calls=2)


def test_a_capture_and_short_memory_are_left_to_the_library(ran, monkeypatch):
    product = square(10240, "float64")
    with mock.patch.object(driver, "is_capturing", lambda stream: True):
        assert "captured" in why(product)
    with mock.patch.object(Plan, "__call__", side_effect=MemoryError):
        assert "memory" in why(product)
    with mock.patch.object(Plan, "__call__", side_effect=planner.InvalidProblemError("an earlier report")):
        with pytest.raises(planner.InvalidProblemError, match="earlier report"):
            why(product)
    assert why(product) == "ours"


def test_data_that_ozaki_cannot_serve_stays_with_the_library_for_a_while(ran):
    product = square(10240, "float64")
    with mock.patch.object(Plan, "last_run", {"backend": "ozaki", "native": True}):
        assert why(product) == "ours"
    assert "could not serve" in why(product, calls=referee._RESTING_CALLS) and len(ran) == 1
    assert why(product) == "ours"


def test_experts_are_routed_where_their_sums_are_short(ran):
    def experts(rows, depth, width, groups):
        return Product(Array((rows, depth)), Array((groups, depth, width)), ends=Array((groups,), "int32"))

    assert why(experts(65536, 2048, 2048, 64), calls=50) == "ours"
    assert "as fast" in why(experts(16384, 14336, 4096, 8), calls=50)


def test_a_gpu_with_slow_float64_gains_at_smaller_sizes(ran, monkeypatch):
    gpu = driver.facts(0)
    monkeypatch.setattr(driver, "facts", lambda index: replace(gpu, rates=gpu.rates._replace(float64=1e12)))
    assert why(square(1024, "float64"), calls=20) == "ours"


def test_a_large_layer_reaches_our_kernel_from_pytorchs_own_call(monkeypatch):
    monkeypatch.setattr(referee.now, "gpu", None)
    monkeypatch.setattr(resources, "chosen", lambda: 0)
    monkeypatch.setattr(referee, "_PLANNING_SECONDS", 0)
    monkeypatch.setattr(referee, "_library_seconds", lambda *given: 1.0)
    x, w, bias = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(2, 4096, 4096), (4096, 4096), 4096])
    with pretended_tensors() as (_, launched), planner.accelerate() as acceleration:
        y = torch.nn.functional.linear(x, w, bias)
    assert acceleration.report().rows == (("F.linear", 1, True, "cutlass, bfloat16"),)
    assert y.shape == x.shape and len(launched) == 1


def test_the_watch_on_imports_may_end_after_the_import_system(monkeypatch):
    """As when a program never stops `accelerate()`, and the interpreter collects it."""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "meta_path", finders := [])
        with after_import((), print):
            sys.meta_path = None
    assert len(finders) == 1
