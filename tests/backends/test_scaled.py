"""Block-scaled fp8 in the Hopper kernel, without a GPU: its plans, its launches and its code."""

import re

import numpy as np
import pytest

import planner
from dsl_kernels import jit
from dsl_kernels.hopper.scaling import Steps
from dsl_kernels.operands import RARE
from dsl_kernels.quantized.specs import Expand, QuantizeTokens
from planner import Quantized, Spec
from tests.backends.test_expanding import launched  # noqa: F401
from tests.support.arrays import library_named
from tests.support.pretended_gpu import Array
from tests.support.scaled import CASES, WIDENED, small

pytest.importorskip("cutlass")


def fp8(shape, block, make=Spec, dtype="float8_e4m3fn", **others):
    grid = (*shape[:-2], *(-(-size // (step or size)) for size, step in zip(shape[-2:], block, strict=True)))
    return Quantized(make(shape, "uint8"), make(grid, "float32"), block=block, dtype=dtype, **others)


def plan_of(case, config, **where):
    out = Spec(case.expected()[0].shape, case.out)
    return case.plan(library_named("numpy"), config, out, target="h100", **where)[0]


@pytest.mark.parametrize("case", CASES + WIDENED, ids=str)
def test_the_cases_hold_on_the_host_and_name_one_kernel(case):
    case.check(library_named("numpy"), backend="host")
    assert len({plan_of(case, config).candidate.detail.spec for config in case.configs}) == 1


@pytest.mark.parametrize(
    ("x_block", "w_block"),
    [
        ((1, 128), (128, 128)),
        ((128, 128), (1, 128)),
        ((1, 128), (1, 128)),
        ((1, None), (1, None)),
        ((None, None),) * 2,
    ],
)
@pytest.mark.parametrize("rows", [1, 100, 4096])
def test_usual_blocks_need_no_expansion(rows, x_block, w_block):
    x, w = fp8((rows, 2048), x_block), fp8((8, 1024, 2048), w_block).mT
    for plan in (
        planner.plan(x, w[0], target="h100"),
        planner.plan_grouped(x, w, Spec((9,), "int32"), activation="swiglu", target="h100"),
    ):
        assert "scaled" in plan.candidate.config and "from scales" in plan.guarantee.bound
        assert any("scaled" not in each.config for each in plan.candidates)


@pytest.mark.parametrize(
    "w",
    [
        fp8((256, 512), (128, 64)),
        fp8((256, 512), (96, 128)),
        fp8((256, 512), (128, 128), dtype="int8"),
        fp8((256, 512), (128, 128), tensor_scale=0.5),
    ],
    ids=repr,
)
def test_other_formats_are_expanded(w):
    plan = planner.plan(fp8((64, 512), (1, 128)), w.T, target="h100")
    assert not any("scaled" in each.config for each in plan.candidates)


@pytest.mark.parametrize("plain", "ab")
def test_bytes_that_hold_fp8_meet_a_plain_operand_at_any_rows(plain):
    a, b = Spec((61, 512), "float8_e5m2"), Spec((512, 256), "float8_e4m3fn", (1, 512))
    operands = (a, fp8((256, 512), (128, 128)).T) if plain == "a" else (fp8((61, 512), (1, 128)), b)
    candidate = planner.plan(*operands, target="h100").candidate
    assert "scaled" in candidate.config and jit.ptx(candidate.kernels[-1]).count("mul.rn.f32 ") == 0


def test_one_order_of_sum_serves_a_batch_invariant_product():
    for rows in (1, 70, 5000):
        x, w = fp8((rows, 8192), (1, 128)), fp8((512, 8192), (128, 128)).T
        candidates = planner.plan(x, w, batch_invariant=True, target="h100").candidates
        assert all("scaled" in each.config and "-k " not in each.config for each in candidates)


def test_a_launch_gets_the_scales_of_each_outer_batch(launched):  # noqa: F811
    x, w = fp8((2, 1, 16, 512), (1, 128), Array), fp8((3, 256, 512), (128, 128), Array)
    pinned = planner.Candidate(
        "cutlass", "128x160 cooperative narrowing 8 scaled swapped pieces 1", "cutlass"
    )
    planner.matmul(x, w.mT, backend=pinned)
    assert len(launched) == 2
    for entry, (_, (steps, _, a, b, _, *rest)) in enumerate(launched):
        assert steps == (Steps(8, 4, 1, 7, 7), Steps(0, 4, 1, 0, 7))
        assert (a, b) == (x.values.address + entry * 16 * 512, w.values.address)
        rare = dict(zip(RARE, rest[:-5], strict=True))
        assert (rare["a_scales"], rare["b_scales"]) == (x.scales.address + entry * 16 * 16, w.scales.address)


def test_prepared_weights_are_not_copied_in_a_call():
    def count_kernels(q):
        specs = (Spec(x.shape, x.dtype, [step // x.itemsize for step in x.strides]) for x in q.arrays[:2])
        b = Quantized(*specs, block=q.block, dtype=q.dtype)
        x = Spec((16, 136), "bfloat16")
        return len(planner.plan(x, b, batch_invariant=True, target="h100").candidate.kernels)

    w = small((136, 256), (128, 128)).on("numpy")
    assert (count_kernels(w), count_kernels(planner.prepare(w, "b"))) == (2, 1)


def test_a_zero_alpha_reads_no_operand(launched):  # noqa: F811
    planner.matmul(fp8((16, 512), (1, 128), Array), fp8((256, 512), (128, 128), Array).T, alpha=0.0)
    assert not any("scaled" in str(each.kernel.spec).lower() for each in launched)


def test_a_sum_costs_one_fma_and_scales_are_read_under_a_predicate():
    ptx = jit.ptx(plan_of(CASES[0], CASES[0].configs[0]).candidate.kernels[-1])
    assert (ptx.count("fma.rn.f32"), ptx.count("mul.rn.f32 ")) == (128, 4)
    assert ptx.count("ld.global.u32") == 128 // 16 + 1 == ptx.count(" ld.global")


def test_precision_fp8_gathers_and_quantises_in_one_pass(launched, monkeypatch):  # noqa: F811
    monkeypatch.setattr("planner.ops.handover.is_quantised", lambda *_: False)
    weights = [fp8(shape, (128, 128), Array).mT for shape in ((8, 1024, 512), (8, 512, 512))]
    for tokens in (4000, 4000, 4001, 3999):
        launched.clear()
        x, slots = Array((tokens, 512)), (Array((tokens, 2), "int32"), Array((tokens, 2), "float32"))
        planner.moe(x, *weights, *slots, precision="fp8", batch_invariant=True)
        places = [at for at, each in enumerate(launched) if isinstance(each.kernel.spec, QuantizeTokens)]
        assert [launched[at].kernel.spec.gathers for at in places] == [True, False]
        assert launched[places[0]].arguments[0].x == (x.address, 0, 512, 1)
        for at, w in zip(places, weights, strict=True):
            rows, (steps, _, a, b, *rest) = launched[at].arguments[0], launched[at + 1].arguments
            own = steps.b if launched[at + 1].kernel.spec.swapped else steps.a
            assert (rows.rows, a, b, own[:3]) == (2 * tokens, rows.values, w.values.address, (0, 4, 1))
            assert rest[-11:-5:3] == [rows.scales, w.scales.address]


@pytest.mark.parametrize(
    "spec", [QuantizeTokens("bfloat16", True, True), QuantizeTokens("float32", False, False, True)], ids=str
)
def test_the_pass_predicates_every_access(spec):
    ptx = jit.ptx(jit.Kernel(spec.entry, spec, "sm_90a"))
    assert all(before.startswith("@%p") for before in re.findall(r"(\S*)\s(?:ld|st)\.global", ptx))
    assert "e4m3x2" in ptx and ".ftz" not in ptx.replace("rcp.approx.ftz", "")  # A scale is normal.


def test_precision_fp8_states_its_bound_and_needs_fp8_weights():
    x = Spec((4096, 512), "bfloat16")
    plan = planner.plan(
        x, fp8((4096, 512), (128, 128)).T, precision="fp8", batch_invariant=True, target="h100"
    )
    assert "quantises a to float8_e4m3fn" in plan.explain() and "2^-4 of itself" in plan.guarantee.bound
    for b in (Spec((512, 64), "bfloat16"), fp8((512, 64), (128, 128), dtype="int8")):
        with pytest.raises(planner.InvalidProblemError, match="needs an fp8 Quantized"):
            planner.plan(x, b, precision="fp8")
    ones = np.ones((2, 2, 2), np.float32)
    with pytest.raises(planner.InvalidProblemError, match="w_in is not quantised"):
        planner.moe(ones[0], ones, ones, np.zeros((2, 2), int), ones[0], activation=None, precision="fp8")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}])
def test_decoding_expands_no_expert(launched, dtype, options):  # noqa: F811
    weights = [fp8(shape, (128, 128), Array).mT for shape in ((64, 1024, 2048), (64, 2048, 512))]
    for tokens in (1, 64):
        launched.clear()
        slots = Array((tokens, 8), "int32"), Array((tokens, 8), "float32")
        planner.moe(Array((tokens, 2048), dtype), *weights, *slots, **options)
        specs = [each.kernel.spec for each in launched]
        assert [spec.config.widens for spec in specs if hasattr(spec, "config")] == [True, True]
        assert not any(isinstance(spec, Expand) for spec in specs)


def test_widened_weights_reach_wgmma_through_registers():
    plan = plan_of(WIDENED[1], WIDENED[1].configs[0])
    assert "2^-6" not in plan.guarantee.bound
    assert re.search(r"m64n32k16.f32.bf16.bf16 {[^}]*}, {", jit.ptx(plan.candidate.kernels[-1]))
