"""The tiny kernel without a GPU: who computes what, when it is chosen, and what it is told."""

import random
from collections import Counter
from itertools import product

import pytest

import planner
from dsl_kernels import jit
from dsl_kernels.tiny.config import THREADS, Walk, configs
from planner import Spec
from tests.support.pretended_gpu import Array, pretended_gpu


def plan(batch, m, n, k, dtype="float64", **options):
    return planner.plan(Spec((batch, m, k), dtype), Spec((batch, k, n), dtype), target="h100", **options)


def patches_of(walk, batches):
    entry, line = walk.start
    while entry < batches:
        yield entry, line, walk.place
        entry, line = walk.after(entry, line)


@pytest.mark.parametrize("config", configs("float32"), ids=str)
def test_every_result_has_one_thread(config):
    draw = random.Random(0).choice
    for _ in range(40):
        batches, m, n = draw([1, 2, 23]), draw([1, 2, 3, 9, 32, 150]), draw(range(1, 33))
        threads, computed = THREADS * draw([1, 2, 5]), Counter()
        for thread in range(threads):
            walk = Walk(config, m, n, batches, thread, threads, lambda holds, yes, no: yes if holds else no)
            for entry, line, place in patches_of(walk, batches):
                rows, cols = range(line, m, walk.down), range(place, n, walk.across)
                assert rows and cols
                computed.update(product([entry], rows[: config.rows], cols[: config.cols]))
        assert computed == Counter(product(range(batches), range(m), range(n)))


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "complex64", "bfloat16"])
def test_one_kernel_serves_the_smallest_sides_in_any_batch_and_layout(dtype):
    sizes = [(10**6, 3, 3, 3), (10**5, 2, 2, 2), (77777, 4, 4, 4), (10**6, 3, 1, 3)]
    plans = [plan(*each, dtype) for each in sizes]
    batch_last = Spec((10**6, 3, 3), dtype, (1, 10**6, 3 * 10**6))
    plans.append(planner.plan(batch_last, batch_last, out=batch_last, target="h100"))
    assert {each.candidate.config for each in plans} == {"tiny 1x1"}
    assert len({kernel for each in plans for kernel in each.candidate.kernels}) == 1


@pytest.mark.parametrize("sizes", [(16000, 32, 32, 32), (1, 10**6, 32, 32), (2000, 256, 16, 16)], ids=str)
def test_tensor_cores_keep_the_products_that_fill_them(sizes):
    assert "tiny" not in plan(*sizes, "bfloat16").candidate.config


@pytest.mark.parametrize("sizes", [(1000, 3, 33, 3), (1000, 3, 3, 33), (63, 3, 3, 3)], ids=str)
def test_other_complex_products_are_refused_with_the_limits(sizes):
    with pytest.raises(planner.UnsupportedError, match="complex64 only with N and K up to 32, in batches"):
        plan(*sizes, "complex64", backend="cutlass")
    assert plan(*sizes, "complex64").backend == "cublas"


def test_a_gate_goes_elsewhere():
    assert not any("tiny" in each.config for each in plan(10**5, 4, 4, 4, activation="swiglu").estimates)


def test_complex_scalars_reach_the_kernel_in_parts():
    a, b, c = (Array((1000, 3, 3), "complex128") for _ in range(3))
    with pretended_gpu() as launched:
        planner.matmul(a, b, c=c, alpha=1 - 2j, beta=3 + 4j)
    ((_, arguments),) = launched
    assert arguments[1:5] == (-2, 4, a.address, b.address) and arguments[-3:-1] == (1, 3)


@pytest.mark.parametrize(
    ("dtype", "target", "load"), [("float64", "h100", "u64"), ("complex64", "a100", "v2.f32")]
)
def test_all_loads_of_a_step_are_in_flight_together(dtype, target, load):
    pytest.importorskip("cutlass")
    matrices = Spec((10**6, 3, 3), dtype)
    (kernel,) = planner.plan(matrices, matrices, target=target).candidate.kernels
    text = jit.ptx(kernel)
    assert text.count(f"ld.global.{load}") == 16 and ".local" not in text
    assert text.index("griddepcontrol.wait" if target == "h100" else "div.u32") < text.index("ld.global")
