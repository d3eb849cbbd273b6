"""The general route for quantised operands, on a GPU that only notes its launches."""

import re

import pytest

import planner
from dsl_kernels import jit
from dsl_kernels.operands import OUT, B
from dsl_kernels.quantized.specs import Expand, Quantize
from planner import Quantized, Spec
from tests.support.pretended_gpu import Array, pretended_gpu

pytest.importorskip("cutlass")


def weights(*shape, make=Array):
    """In blocks so short that no GEMM kernel reads them."""
    *stack, n, k = shape
    values, scales = make((*stack, n, k // 2), "uint8"), make((*stack, n, k // 8), "uint8")
    return Quantized(values, scales, block=(1, 8), dtype="float4_e2m1fn", scale_dtype="float8_e8m0fnu").mT


@pytest.fixture
def launched(monkeypatch):
    def swapped(x, *_):
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (x.shape, x.strides))
        return Array(shape, x.dtype, strides, x.address)

    monkeypatch.setattr(Array, "swapaxes", swapped, raising=False)
    with pretended_gpu() as launches:
        yield launches


@pytest.mark.parametrize(
    "spec",
    [
        Expand("float4_e2m1fn", "float8_e8m0fnu", None, None, "bfloat16", 8, "int32"),
        Expand("int4", "float64", "uint8", "float32", "float16", 1, "int64", limited=True),
        Expand("float16", None, None, None, "float32", 8),
        Quantize("bfloat16", "float4_e2m1fn", 8),
        Quantize("float64", "float8_e4m3fn", 2),
    ],
    ids=str,
)
def test_kernels_predicate_every_access_and_keep_subnormals(spec):
    ptx = jit.ptx(jit.Kernel(spec.entry, spec, "sm_80"))
    accesses = re.findall(r"(\S*)\s(?:ld|st|red)\.global", ptx)
    assert accesses and all(predicate.startswith("@%p") for predicate in accesses)
    assert not re.search(r"\.ftz|\.approx|fma\.|(atom|red)\.\S*f32", ptx)


def test_a_plan_says_what_it_expands_and_what_that_costs():
    x, exact = Spec((64, 4096), "bfloat16"), weights(1024, 4096, make=Spec)
    plan = planner.plan(x, exact, target="h100")
    assert "bfloat16 x float4_e2m1fn in blocks of 8 x 1 -> bfloat16" in plan.explain()
    assert f"expands b to bfloat16 ({2 * 1024 * 4096} bytes) in each call" in plan.explain()
    assert plan.workspace_size >= 2 * 1024 * 4096 and "expanding" not in plan.guarantee.bound

    rounded = Quantized(Spec((4096, 1024), "float8_e4m3fn"), Spec((512, 16), "float32"), block=(8, 64))
    assert "plus (2^-8 + 2^-21) (|A||B|)" in planner.plan(x, rounded, target="h100").guarantee.bound
    assert planner.plan(Spec((64, 4096), "float16"), rounded, target="h100").guarantee.multiply == "tf32"
    assert "plus 2^-21 (|A||B|)" in planner.plan(x, rounded, backend="host").guarantee.bound


def test_each_candidate_may_be_named():
    operands = Spec((64, 4096), "bfloat16"), weights(1024, 4096, make=Spec)
    candidates = planner.plan(*operands, target="h100").candidates
    assert {each.backend for each in candidates} == {"cutlass", "cublas"}
    for candidate in (candidates[0], candidates[-1]):
        assert planner.plan(*operands, target="h100", backend=candidate).candidates == (candidate,)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_new_row_counts_reuse_the_choice(launched, monkeypatch, dtype):
    b = weights(1024, 512)
    for rows in (700, 701):
        planner.matmul(Array((rows, 512), dtype), b, backend="cutlass")
    monkeypatch.setattr("planner.running.dispatch.check", None)
    launched.clear()
    out = planner.matmul(Array((699, 512), dtype), b, backend="cutlass")
    *copies, product = launched
    assert [each.arguments[0].rows for each in copies] == [699, 1024][dtype == "bfloat16" :]
    _, values, scales, _, _, copy, *_ = copies[-1].arguments
    assert (values, scales) == ((b.values.address, 0, 256, 1), (b.scales.address, 0, 64, 1))
    addresses = product.arguments[1:-5]
    assert (len(addresses), addresses[B], addresses[OUT]) == (OUT + 1, copy.address, out.address)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("first", [1, 300])
def test_moe_expands_each_weight_once_by_its_boundaries(launched, dtype, first):
    w_in, w_out = weights(8, 1024, 256), weights(8, 256, 512)
    for tokens in (first, first, first + 1, first + 2):
        launched.clear()
        out = planner.moe(
            Array((tokens, 256), dtype),
            w_in,
            w_out,
            Array((tokens, 2), "int32"),
            Array((tokens, 2), "float32"),
        )
        copies = [each for each in launched if getattr(each.kernel.spec, "scale_dtype", None)]
        assert [each.arguments[1].address for each in copies] == [w_in.values.address, w_out.values.address]
        assert all(each.kernel.spec.boundary_dtype and each.arguments[6].address for each in copies)
        assert (out.shape, out.dtype) == ((tokens, 256), dtype)


def test_a_plan_keeps_its_candidate_for_another_kind_of_alpha(launched):
    a, b = Array((300, 4096)), weights(6144, 4096)
    plan, slow = planner.plan(a, b, backend="cutlass"), "64x256 ping-pong narrowing 8 swapped pieces 37"
    assert slow not in [each.config for each in plan.estimates]
    plan = plan.with_candidate(*plan.candidate.backend.labelled(slow, plan.problem, plan.candidate.device))
    plan(a, b, alpha=2.0)
    assert plan.last_run["config"] == slow
