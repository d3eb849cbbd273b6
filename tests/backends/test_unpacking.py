"""4-bit weights in the Hopper kernel, without a GPU: its plans, its launches and its code."""

import re

import numpy as np
import pytest

import planner
from dsl_kernels import jit
from dsl_kernels.hopper.config import UnpackingConfig
from dsl_kernels.operands import RARE
from planner import Quantized, Spec
from planner.gpu import driver
from planner.routing.records import bucket_of
from planner.tuning.specimen import Specimen
from tests.backends.test_expanding import launched  # noqa: F401
from tests.backends.test_scaled import plan_of
from tests.support.arrays import library_named
from tests.support.four_bits import E2M1, UNPACKED
from tests.support.pretended_gpu import Array
from tests.support.quantized import E8M0, Sample

pytest.importorskip("cutlass")


def weights(*shape, make=Spec, block=(1, 32), prepared=True, dtype=E2M1, scales="uint8", **others):
    *stack, n, k = shape
    height, groups = n // block[0], -(-k // block[1])
    strides = (*[height * groups] * len(stack), 1, height) if prepared else None
    arrays = make((*stack, n, k // 2), "uint8"), make((*stack, height, groups), scales, strides)
    q = Quantized(
        *arrays, block=block, dtype=dtype, scale_dtype=E8M0 if scales == "uint8" else None, **others
    )
    return q._of(q.arrays, q.format._replace(woven=prepared)).mT


@pytest.mark.parametrize("case", UNPACKED, ids=str)
def test_the_cases_hold_on_the_host_and_name_one_kernel(case):
    case.check(library_named("numpy"), backend="host")
    assert len({plan_of(case, config).candidate.detail.spec for config in case.configs}) == 1


@pytest.mark.parametrize("dtype", [E2M1, "uint4"])
def test_prepared_words_hold_what_a_lane_multiplies(dtype):
    """The steps of `dsl_kernels.hopper.nibbles`, in NumPy."""
    sample = Sample.drawn((3, 64), dtype, (1, 32))
    prepared = planner.prepare(sample.on("numpy").T, "b").T
    words = prepared.arrays[0].copy().view(np.uint32).reshape(3, 2, 4)
    pairs = [words >> 4 * pair & 0x000F000F for pair in range(4)]
    if dtype == E2M1:
        placed = words, words >> 3 | words << 29, words >> 6 | words << 26, (words & 0x001B001B) * 0x4108
        pairs = [(word >> 6 & 0x00070007) | (word >> 12 & 0x00080008) for word in placed]
    assert (np.stack(pairs, 2).view(np.uint16).reshape(3, 64) == sample.codes).all()
    assert (prepared.values == sample.on("numpy").values).all()


@pytest.mark.parametrize("rows", [1, 100, 4096])
@pytest.mark.parametrize("prepared", [False, True])
def test_only_weights_that_were_not_prepared_cost_a_copy_of_their_scales(rows, prepared):
    x, w = Spec((rows, 2880), "bfloat16"), weights(8, 1024, 2880, prepared=prepared)
    for plan in (
        planner.plan(x, w[0], target="h100", batch_invariant=True),
        planner.plan_grouped(x, w, Spec((9,), "int32"), activation="swiglu", target="h100"),
    ):
        assert "unpacking" in plan.candidate.config and "plus" not in plan.guarantee.bound
        assert ("copies b_scales" in plan.explain()) == (len(plan.candidate.kernels) == 2) == (not prepared)


@pytest.mark.parametrize(
    ("tokens", "scales", "added"),
    [("bfloat16", "bfloat16", "2^-8"), ("float16", "float16", "2^-11"), ("float16", "bfloat16", "2^-21")],
)
def test_the_bound_says_whether_weights_are_rounded(tokens, scales, added):
    w = weights(1024, 2048, dtype="int4", scales=scales)
    guarantee = planner.plan(Spec((16, 2048), tokens), w, target="h100").guarantee
    assert guarantee.multiply == tokens and f"plus {added} (|A||B|) from scales" in guarantee.bound


@pytest.mark.parametrize(
    "w",
    [
        weights(256, 960, block=(2, 32)),
        weights(256, 960, block=(1, 96)),
        weights(256, 960, block=(1, 16), scales="float32"),
        weights(256, 960, dtype="uint4", zero_points=7.5),
        weights(256, 960, zero_points=1),
        weights(256, 960, tensor_scale=Spec((1, 960), "float32")),
    ],
    ids=repr,
)
def test_other_formats_take_other_routes(w):
    plan = planner.plan(Spec((16, 960), "bfloat16"), w, target="h100")
    assert not any("unpacking" in each.config for each in plan.candidates)


def test_one_order_of_sum_serves_a_batch_invariant_product():
    for rows in (1, 70, 5000):
        plan = planner.plan(
            Spec((rows, 8192), "bfloat16"), weights(512, 8192), batch_invariant=True, target="h100"
        )
        assert all("unpacking" in each.config and "-k " not in each.config for each in plan.candidates)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("tokens", [1, 16, 2048])
def test_both_products_of_a_layer_unpack(launched, dtype, tokens):  # noqa: F811
    pair = [weights(*shape, make=Array) for shape in ((128, 1536, 2048), (128, 2048, 768))]
    planner.moe(
        Array((tokens, 2048), dtype), *pair, Array((tokens, 8), "int32"), Array((tokens, 8), "float32")
    )
    products = [each for each in launched if hasattr(each.kernel.spec, "config")]
    for product, w in zip(products, pair, strict=True):
        assert isinstance(product.kernel.spec.config, UnpackingConfig)
        steps, _, _, b, *rest = product.arguments
        rare = dict(zip(RARE, rest[-5 - len(RARE) : -5], strict=True))
        assert (b, rare["b_scales"], steps.group_shift) == (w.arrays[0].address, w.scales.address, 5)


def test_tuning_knows_the_elements_of_its_made_up_weights(monkeypatch):
    w = weights(48, 64, dtype="uint4", zero_points=Spec((48, 2), "uint8"), tensor_scale=0.5)
    problem = planner.plan(Spec((4, 64), "bfloat16"), w, target="h100").problem
    monkeypatch.setattr(driver, "copy", lambda *arguments: None)
    specimen = Specimen(problem, 1, lambda size: 0, 0)
    made_up, terms, columns = specimen._arrays[0]["b"], np.arange(64), np.array([0, 47])
    values = made_up.made_up((0,), np.arange(32), columns)
    q = Quantized(values.T, np.ones((2, 1)), block=(1, None), dtype="uint4", zero_points=1, tensor_scale=0.5)
    expected = q._of(q.arrays, q.format._replace(woven=True)).dequantize().T
    assert (made_up.elements((0,), terms, columns) == expected).all()


def test_weights_go_from_ldmatrix_to_wgmma_through_registers():
    ptx = jit.ptx(plan_of(UNPACKED[1], UNPACKED[1].configs[0]).candidate.kernels[-1])
    fragments = len(re.findall(r"m64n(?:16|32)k16.f32.bf16.bf16 {[^}]*}, {", ptx))
    assert (fragments, ptx.count("ldmatrix"), ptx.count("mul.rn.bf16x2")) == (64, 16, 512)


@pytest.mark.parametrize("name", ["numpy", "torch-cpu"])
def test_a_prepared_weight_can_be_saved_or_moved_by_its_members(name):
    library, sample = library_named(name), Sample.drawn((2, 8, 64), E2M1, (1, 32))
    w = planner.prepare(sample.on(library).mT, "b")
    again = Quantized(w.mT.values, w.mT.scales, block=w.mT.block, dtype=w.dtype)
    assert w.format.woven and (w.values == again.mT.values).all()
    assert (library.read(again.dequantize()) == sample.elements(np.float32)).all()


def test_formats_that_take_other_kernels_share_no_tuning():
    changes = [{}, {"prepared": False}, {"scales": "bfloat16"}, {"scales": "float32"}]
    changes.append({"zero_points": Spec((256, 16), "uint8")})
    x, kinds = Spec((16, 512), "bfloat16"), [weights(256, 512, dtype="uint4", **each) for each in changes]
    assert len({bucket_of(planner.plan(x, w, target="h100").problem) for w in kinds}) == len(kinds)


def test_a_plan_says_that_a_weight_was_prepared_after_it():
    x, q = np.ones((2, 64), np.float16), Sample.drawn((8, 64), E2M1, (1, 32)).on("numpy").T
    words = r"b is a Quantized with values that prepare\(\) has woven; the plan is for .* usual order"
    with pytest.raises(planner.InvalidProblemError, match=words):
        planner.plan(x, q)(x, planner.prepare(q, "b"))
