"""Quantised operands in the portable kernel, without a GPU: its plans, its launches and its code."""

import re

import numpy as np
import pytest

import planner
from dsl_kernels import jit
from dsl_kernels.operands import RARE, SLOTS, number_as_address
from dsl_kernels.portable.coded import Parts
from dsl_kernels.quantized.formats import CODES
from planner import Quantized, Spec
from planner.backends.cutlass.choices import is_on_the_menu
from tests.backends.test_expanding import launched  # noqa: F401
from tests.support.arrays import library_named
from tests.support.decoding import CASES, E2M1, E4M3, SMALL
from tests.support.pretended_gpu import Array
from tests.support.quantized import E8M0

pytest.importorskip("cutlass")


def coded(shape, dtype, block, scales="float32", zeros=None, make=Spec, **others):
    grid = (*shape[:-2], *(-(-size // (step or size)) for size, step in zip(shape[-2:], block, strict=True)))
    return Quantized(
        make((*shape[:-1], -(-shape[-1] * CODES[dtype].bits // 8)), "uint8"),
        make(grid, "uint8" if scales == E8M0 else scales),
        block=block,
        dtype=dtype,
        scale_dtype=scales,
        zero_points=make(grid, zeros) if isinstance(zeros, str) else zeros,
        shape=shape,
        **others,
    )


def plan_of(case, config, target):
    out = Spec(case.expected()[0].shape, case.out)
    return case.plan(library_named("numpy"), config, out, target=target)[0]


def decodes(plan):
    return {"decoding" in each.config for each in plan.candidates}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_cases_hold_on_the_host_and_are_on_the_menu(case):
    case.check(library_named("numpy"), backend="host")
    for config in case.configs:
        assert plan_of(case, config, "a100").candidate.config == config and is_on_the_menu(config)


@pytest.mark.parametrize(("arch", "case"), [("sm_80", 3), ("sm_89", 4), ("sm_100", 0), ("sm_120", 2)])
def test_it_compiles_and_predicates_every_read(arch, case):
    (kernel,) = plan_of(CASES[case], CASES[case].configs[0], "a100").candidate.kernels
    text = jit.ptx(jit.Kernel(kernel.entry, kernel.spec, arch))
    assert f".target {arch}" in text and "mma.sync" in text and ".ftz" not in text
    assert all(before.startswith("@%p") for before in re.findall(r"(\S*)\sld\.global\.u(?:8|16|32)", text))


@pytest.mark.parametrize("target", ["a100", "rtx4090", "b200"])
@pytest.mark.parametrize(
    "format",
    [
        (E4M3, (128, 128)),
        (E2M1, (1, 32), E8M0),
        (E2M1, (1, 16), E4M3),
        ("uint4", (1, 128), "float16", "uint8"),
    ],
    ids=str,
)
def test_a_few_tokens_need_no_copy_of_a_weight(target, format):
    w, where = coded((32, 5760, 2880), *format).mT, {"target": target, "backend": "cutlass"}
    for x in (Spec((1, 2880), "bfloat16"), Spec((64, 2880), "float16")):
        for plan in (
            planner.plan(x, w[0], **where),
            planner.plan_grouped(x, w, Spec((33,), "int32"), activation="swiglu", **where),
        ):
            assert "decoding" in plan.candidate.config and decodes(plan) == {True, False}
            assert plan.workspace_size < 5760 * 2880 and plan.guarantee.multiply == x.dtype
            assert "plus 2^-21 (|A||B|) from scales" in plan.guarantee.bound


@pytest.mark.parametrize(
    ("a", "w"),
    [
        ("float32", coded((64, 96), "int8", (1, 32))),
        ("bfloat16", coded((64, 96), "int8", (1, 24))),
        ("bfloat16", coded((64, 96), "int8", (1, 32), "float64")),
        ("bfloat16", coded((64, 96), "int8", (1, 32), zeros="uint8")),
        ("bfloat16", coded((64, 96), "uint4", (1, 32), zeros="float16")),
        ("bfloat16", coded((64, 96), "uint4", (1, 32), zeros=7.5)),
        ("bfloat16", coded((64, 96), E2M1, (1, 32), zeros=1)),
        ("bfloat16", coded((96, 64), "int4", (32, 1)).T),
        ("bfloat16", coded((96, 64), "int8", (32, 1), tensor_scale=Spec((96,), "float32")).T),
        (coded((8, 96), "uint8", (1, 32), zeros=128), coded((64, 96), "uint4", (1, 32), zeros=8)),
        (coded((8, 95), "int4", (1, 32)), coded((64, 95), "int4", (1, 32))),
    ],
    ids=repr,
)
def test_what_it_cannot_read_exactly_is_expanded(a, w):
    a = Spec((8, 96), a) if isinstance(a, str) else a
    assert decodes(planner.plan(a, w.T, target="a100")) == {False}
    with pytest.raises(planner.UnsupportedError, match="does not suit"):
        planner.plan(a, w.T, target="a100", backend=planner.Candidate("cutlass", SMALL, "cutlass"))


def test_a_prepared_weight_is_decoded_only_if_its_bits_are_in_order():
    q = CASES[0].samples()[1].on("numpy").T
    prepared = planner.prepare(q, "b")
    plan = planner.plan(Spec((8, 2880), "bfloat16"), prepared, target="a100")
    assert (True in decodes(plan)) == (prepared.arrays[0] == q.values).all()


@pytest.mark.parametrize("target", ["a100", "h100"])
def test_one_order_of_sum_serves_a_batch_invariant_product(target):
    w = coded((512, 8192), "int8", (1, 128)).T
    for rows in (1, 70, 5000):
        plan = planner.plan(Spec((rows, 8192), "bfloat16"), w, batch_invariant=True, target=target)
        assert all(each.config.endswith("decoding") for each in plan.candidates)
        assert {each.detail.spec.config.span for each in plan.estimates} == {64}


def test_each_part_of_a_split_sum_gets_the_scales(launched):  # noqa: F811
    w = coded((256, 2048), "int8", (2, 32), zeros="int8", make=Array, tensor_scale=0.5)
    pinned = planner.Candidate("cutlass", f"{SMALL} split 4", "cutlass")
    for rows in (9, 10, 11):
        launched.clear()
        planner.matmul(Array((rows, 2048)), w.T, backend=pinned)
        (_, (parts, geometry, *rest)), (_, (_, *finish)) = launched
        assert parts == (Parts(), Parts((0, 64, 1), (0, 64, 1), (0, 0, 0), 2, 32, number_as_address(0.5)))
        rare = dict(zip(RARE, rest[3:-5], strict=True))
        assert (rare["b_scales"], rare["b_zero_points"]) == (w.scales.address, w.zero_points.address)
        assert (geometry[0], len(finish)) == (rows, SLOTS + 5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("options", "counts"), [({}, (1, 2, 3, 64)), ({"batch_invariant": True}, (1, 9000))])
def test_moe_expands_no_expert(launched, dtype, options, counts):  # noqa: F811
    weights = [coded(shape, "int8", (1, 64), make=Array).mT for shape in ((64, 1024, 2048), (64, 2048, 512))]
    for tokens in counts:
        launched.clear()
        slots = Array((tokens, 8), "int32"), Array((tokens, 8), "float32")
        planner.moe(Array((tokens, 2048), dtype), *weights, *slots, **options)
        configs = [str(each.kernel.spec.config) for each in launched if hasattr(each.kernel.spec, "config")]
        assert ["decoding" in each for each in configs] == [True, True]


def test_a_zero_alpha_reads_no_operand(launched):  # noqa: F811
    planner.matmul(Array((16, 512)), coded((256, 512), "int8", (1, 32), make=Array).T, alpha=0.0)
    assert not any("Decoding" in str(each.kernel.spec) for each in launched)


def test_prepare_weaves_nothing_that_only_this_kernel_reads():
    x, elements = Spec((8, 256), "bfloat16"), np.random.default_rng(0).standard_normal((64, 256))
    short, usual = (planner.quantize(elements, "int4", block=(1, terms)).T for terms in (16, 32))
    assert True in decodes(planner.plan(x, planner.prepare(short, "b"), target="h100"))
    a = planner.prepare(planner.prepare(usual, "b").T, "a")
    assert True in decodes(planner.plan(a, Spec((256, 8), "bfloat16"), target="h100"))
    assert (a.dequantize() == usual.T.dequantize()).all()
