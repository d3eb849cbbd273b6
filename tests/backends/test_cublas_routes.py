"""What the cublas route reads in place, and that its own kernel builds."""

import pytest

import planner
from planner import Spec
from planner.backends import elementwise
from planner.backends.cublas import runners
from tests.support.nvrtc import compile_with_nvrtc


def planned(a, b, **keywords):
    return planner.plan(a, b, backend="cublas", target="h100", **keywords)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("strides", [(4096, 64, 1), (4096, 1, 64), (0, 67, 1)])
def test_plain_products_are_one_call_with_no_scratch(dtype, strides):
    x = Spec((3, 64, 64), dtype, strides)
    update = {} if dtype.endswith("16") else {"c": x, "beta": 3}
    plan = planned(x, x, alpha=2, **update, out=Spec((3, 64, 64), dtype, (4096, 1, 64)))
    assert plan.workspace_size == 0 and plan.candidate.notes == ()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_c_is_added_before_a_16_bit_result_is_rounded(dtype):
    x = Spec((64, 64), dtype)
    assert planned(x, x, c=x).candidate.detail[0].product_dtype == "float32"


@pytest.mark.parametrize("k", [128, 256, 512, 1024])
@pytest.mark.parametrize("n", [3000, 8192, 16384])
def test_auto_leaves_a_shallow_trailing_update_to_cublas(n, k):
    a, b, out = (Spec(shape, "float64", (n + k, 1)) for shape in ((n, k), (k, n), (n, n)))
    assert planner.plan(a, b, c=out, out=out, alpha=-1, target="h100").backend == "cublas"


def test_only_a_c_that_cannot_be_the_result_is_charged_a_copy():
    x, turned = Spec((4096, 4096), "float64"), Spec((4096, 4096), "float64", (1, 4096))
    in_place, *copied = (planned(x, x, c=x, out=out).candidate.seconds for out in (x, turned, None))
    assert in_place + 2 * 8 * 4096**2 / 3.35e12 < min(copied)


@pytest.mark.parametrize("strides", [(128, 2), (-64, 1), (0, 1), (2**30, 1)])
def test_an_operand_that_cublas_cannot_address_is_copied(strides):
    plan = planned(Spec((64, 64), "float32", strides), Spec((64, 64), "float32"))
    assert plan.candidate.notes == ("copies a",) and plan.workspace_size == 64 * 64 * 4


def test_complex_windows_are_copied_and_interleaved_entries_are_not():
    b = Spec((8, 110, 40), "complex64")
    assert planned(Spec((8, 32, 110), "complex64", (1, 118, 1)), b).candidate.notes == ("copies a",)
    assert planned(Spec((8, 32, 110), "complex64", (110, 880, 1)), b).candidate.notes == ()


def test_int8_is_read_in_place_only_along_k():
    a = Spec((64, 64), "int8")
    assert planned(a, Spec((64, 64), "int8", (1, 64))).workspace_size == 0
    assert planned(a, a).candidate.notes == ("copies b",)


@pytest.mark.parametrize(
    ("dtype", "addend", "scale", "out_dtype", "activation"),
    [
        ("bfloat16", "float16", "float64", "float8_e4m3fn", "swiglu"),
        ("float64", "float8_e5m2", "bfloat16", "bfloat16", "gelu"),
        ("int8", "int32", None, None, "relu"),
        ("int8", "float32", "int64", None, None),
        ("complex64", "float32", "float64", "complex128", None),
        ("complex64", "complex64", "complex128", "complex64", None),
    ],
)
def test_the_epilogue_kernel_compiles_for_a_gpu_older_than_ours(dtype, addend, scale, out_dtype, activation):
    x = Spec((64, 64), dtype)
    scales = {"alpha": Spec((64,), scale), "row_scale": 2, "beta": Spec((), scale)} if scale else {}
    plan = planned(x, x, c=Spec((64, 64), addend), **scales, out_dtype=out_dtype, activation=activation)
    compile_with_nvrtc(elementwise.epilogue_source(plan.problem, plan.problem.accumulator))


def test_a_bucket_whose_edge_outgrows_the_columns_of_a_is_not_resized():
    """At the edge they would overlap and be copied, while a first call of fewer rows reads them in place."""
    candidate = planned(Spec((1024, 64), "float16", (1, 1000)), Spec((64, 64), "float16")).candidate
    assert candidate.notes == ("copies a",)
    assert runners.resizer(candidate.problem, candidate.detail[0], candidate.device, {}) is None
