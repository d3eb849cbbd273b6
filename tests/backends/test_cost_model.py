"""The cost model's choices and bounds."""

from itertools import islice

import numpy as np
import pytest

import planner
from planner import Spec
from planner.backends.cutlass.tiling import tiling_of
from planner.bench.workloads import Product, Ragged
from planner.model import devices
from tools import sweep


def winner(workload, backend="cutlass", target="h100", **options):
    return workload.plan(backend, target=target, **options).candidate


def experts(rows_each, groups=64, n=2048, k=2048):
    return Ragged((rows_each,) * groups, n, k)


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        (Product(8, 8192, 8192), ["swapped"]),
        (Product(256, 256, 65536), ["split"]),
        (Product(16384, 4096, 512, activation="gelu_tanh"), ["ping-pong"]),
        (experts(49, groups=7, n=136, k=3736), ["64x16"]),
        (experts(1024), ["narrowing", "dynamic", "cluster"]),
        (experts(2048, groups=8, n=5120, k=24576), ["cooperative"]),
        (Product(832, 1088, 2304, dtype="float32"), ["128x64"]),  # 64 x 64 tiles would crowd three to an SM.
    ],
)
def test_each_kind_of_problem_gets_its_remedy(workload, words):
    assert all(word in winner(workload).config for word in words)


def test_auto_leaves_cublas_where_it_is_weak_and_takes_it_where_it_is_strong():
    weak = [Product(4001, 4003, 4005), Product(8192, 4096, 512, activation="silu")]
    assert {winner(workload, "auto").backend.name for workload in weak} == {"cutlass"}
    for target in ("a100", "l40s", "rtx4090", "b200"):
        assert winner(Product(4096, 4096, 4096), "auto", target).backend.name == "cublas"
    assert winner(Product(1, 4097, 4097), "auto").backend.name == "cublas"


@pytest.mark.parametrize(
    ("sides", "backend"), [((1, 8192, 8192), "cublas"), ((20000, 8, 20000), "cublas"), ((4096,) * 3, "ozaki")]
)
def test_float64_leaves_cublas_only_for_long_arithmetic(sides, backend):
    assert winner(Product(*sides, dtype="float64"), "auto").backend.name == backend


@pytest.mark.parametrize("target", devices.TARGETS)
def test_no_prediction_is_far_below_the_roofline(target):
    device = devices.named(target)
    for _, workload in islice(sweep.problems(seed=7), 30):
        for candidate in sweep.candidates_of(workload, workload.plan("auto", target=target)):
            # Strict float32 may run on the float64 units, and empty groups' weights go unread.
            peak = max(device.peak(workload.dtype, workload.precision or "strict"), device.rates.float64)
            bytes_ = 0 if isinstance(workload, Ragged) else workload.bytes
            assert 0.8 * max(workload.flops / peak, bytes_ / device.bandwidth) < candidate.seconds < 10


def test_fewer_sms_and_more_work_take_longer():
    times = [winner(Product(4096, 4096, 4096), max_sms=sms).seconds for sms in (132, 66, 8, 1)]
    assert times == sorted(times) and times[-1] > 100 * times[0]
    times = [winner(Product(side, side, side)).seconds for side in (64, 512, 4096, 32768, 2**18)]
    assert times == sorted(times)


def test_ragged_rows_have_the_same_candidates_at_every_t():
    plans = [experts(rows).plan("cutlass", target="h100") for rows in (1, 40, 5000)]
    assert len({frozenset(each.config for each in plan.estimates) for plan in plans}) == 1


@pytest.mark.parametrize("rows_each", [0.25, 3, 100, 2000])
def test_the_expected_tiles_are_those_of_simulated_routing(rows_each):
    groups, generator = 4000, np.random.default_rng(0)
    total = int(groups * rows_each)
    sizes = generator.multinomial(total, generator.dirichlet(np.full(groups, 2.0)))
    a, b, offsets = (
        Spec((total, 64), "float16"),
        Spec((groups, 64, 64), "float16"),
        Spec((groups + 1,), "int32"),
    )
    for candidate in planner.plan_grouped(a, b, offsets, backend="cutlass", target="h100").estimates:
        choice = candidate.detail.choice
        simulated = np.ceil(sizes / choice.tile()[0]).sum()
        assert tiling_of(candidate.problem, choice).tiles == pytest.approx(simulated, rel=0.04)
