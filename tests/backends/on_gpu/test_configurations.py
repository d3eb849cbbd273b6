"""Every candidate of the cutlass backend, not only the winner, on data whose sums are exact."""

from collections import defaultdict

import numpy as np
import pytest

from dsl_kernels.operands import Addresses
from planner.checking.calls import Arguments, Options
from planner.running.plans import make_plan
from tests.support.arrays import Layout, put
from tests.support.calls import Call
from tests.support.elements import Values

pytestmark = pytest.mark.gpu

ROWS, COLUMNS = Layout("rows", "padded"), Layout("columns", "padded")
SHARDS = 3
# Few SMs give each block many tiles, so that every ring wraps.
FEW_SMS = 6
# Empty groups, an odd and an even number of tiles, every narrowed width, and rows that no group owns.
SIZES = [0, 128, 256, 1, 0, 17, 33, 50, 70, 90, 100, 140, 150, 170, 190, 200, 220, 240, 390, 0]
OFFSETS = np.cumsum([5, *SIZES], dtype=np.int32)
TOTAL = int(OFFSETS[-1]) + 300


def call(a, b, layouts=(ROWS, COLUMNS), out=ROWS, **keywords):
    layouts = {"a": layouts[0], "b": layouts[1], "out": out}
    return Call("cupy", a, b, layouts=layouts, exact="activation" not in keywords, **keywords)


def dense(draw):
    return call(draw((3, 650, 520)), draw((520, 584))), FEW_SMS


def other_majors(draw):
    a, b = draw((2, 650, 200), "float16"), draw((2, 200, 584), "float16")
    return call(a, b, (COLUMNS, ROWS), bias=draw((2, 584), "float32"), out_dtype="float32"), FEW_SMS


def odd_result(draw):
    return call(draw((333, 72)), draw((72, 585)), out=Layout("rows", "shifted")), FEW_SMS


def few_rows(draw):
    return call(draw((13, 2120)), draw((2120, 328))), None


def integers(draw):
    return call(draw((650, 1040), "uint8"), draw((1040, 584), "int8")), FEW_SMS


def ragged_rows(draw):
    return call(
        draw((TOTAL, 392)), draw((len(SIZES), 392, 392)), offsets=OFFSETS, bias=draw((len(SIZES), 392))
    ), FEW_SMS


def gated_rows(draw):
    a, b = draw((TOTAL, 72)), draw((len(SIZES), 72, 400))
    return call(a, b, (ROWS, ROWS), offsets=OFFSETS, activation="swiglu", alpha=0.125), FEW_SMS


def ragged_sum(draw):
    return call(draw((328, TOTAL)), draw((TOTAL, 264)), (COLUMNS, ROWS), offsets=OFFSETS), FEW_SMS


def listed(draw):
    shapes = [(200, 136, 0), (300, 264, 72), (8, 8, 8), (129, 520, 400), (1, 64, 1000), (400, 16, 64)]
    return call([draw((m, k)) for m, _, k in shapes], [draw((k, n)) for _, n, k in shapes]), FEW_SMS


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(
    "scenario",
    [dense, other_majors, odd_result, few_rows, integers, ragged_rows, gated_rows, ragged_sum, listed],
)
def test_every_candidate_is_right(scenario, shard):
    checked, max_sms = scenario(Values().small_integers)
    plan = checked.plan("cutlass", max_sms=max_sms)
    assert len(plan.estimates) >= SHARDS
    for candidate in plan.estimates[shard::SHARDS]:
        checked.reset()
        checked.verify(plan.with_candidate(candidate))


@pytest.mark.parametrize("scenario", [dense, few_rows, gated_rows, ragged_sum])
def test_candidates_that_may_stand_in_for_each_other_give_the_same_bits(scenario):
    checked, max_sms = scenario(Values().random)
    plan, bits = checked.plan("cutlass", max_sms=max_sms), defaultdict(list)
    for candidate in plan.estimates:
        if order := candidate.backend.order_of_sum(candidate):
            checked.run(plan.with_candidate(candidate))
            bits[order].append(checked.guarded["out"][0].read().tobytes())
    assert max(map(len, bits.values())) > 2 and all(len(set(results)) == 1 for results in bits.values())


@pytest.mark.parametrize("family", ["64x128 ping-pong", "portable 64x64"])
def test_a_list_follows_new_pointers_when_members_lack_operands(family):
    def with_gaps(seed):
        draw = Values(seed).small_integers
        shapes = [(72, 136, 0), (300, 264, 72), (8, 8, 8), (0, 8, 8), (129, 520, 400), (8, 8, 0)]
        return call(
            [draw((m, k)) for m, _, k in shapes],
            [draw((k, n)) for _, n, k in shapes],
            c=[draw((m, n)) if place % 2 else None for place, (m, n, _) in enumerate(shapes)],
            bias=[draw((n,)) if place % 3 else None for place, (_, n, _) in enumerate(shapes)],
            alpha=[1.0, -2.0, 0.5, 1.0, 1.0, 3.0],
        )

    calls = [with_gaps(seed) for seed in range(3)]
    plan = calls[0].plan("cutlass")
    plan = plan.with_candidate(next(each for each in plan.estimates if each.config.startswith(family)))
    for checked in calls:
        checked.run(plan)
    for checked in calls:
        checked.check()
    calls[-1].reset()
    calls[-1].verify(plan, workspace=put("cupy", np.full(plan.workspace_size + 256, 255, np.uint8)))


@pytest.mark.parametrize(
    ("layout", "activation"), [pytest.param(COLUMNS, None, marks=pytest.mark.sanitize), (ROWS, "swiglu")]
)
def test_every_gathering_candidate_is_right(layout, activation):
    draw = Values().small_integers
    tokens, weights = draw((97, 392)), draw((len(SIZES), 392, 400))
    index = np.random.default_rng(0).integers(0, len(tokens), TOTAL, np.int32)
    extra = {"activation": activation, "alpha": 0.125} if activation else {}
    checked = call(tokens[index], weights, (ROWS, layout), offsets=OFFSETS, **extra)
    arrays, alpha = checked.arguments, extra.get("alpha", 1.0)
    a, rows = put("cupy", tokens, ROWS), put("cupy", index)
    arguments = Arguments(
        a, arrays["b"], arrays["out"], {"index": rows, "alpha": alpha}, 1.0, arrays["offsets"]
    )
    candidates = make_plan(arguments, Options(True, activation), None, FEW_SMS).estimates
    assert {candidate.backend.name for candidate in candidates} == {"cutlass", "gather"}
    checked.verify("cutlass")
    addresses = Addresses(a.data.ptr, arrays["b"].data.ptr, arrays["out"].data.ptr, index=rows.data.ptr)
    for candidate in candidates:
        checked.reset()
        workspace = put("cupy", np.ones(candidate.workspace + 1, np.uint8))
        candidate.backend.build(candidate)(
            *addresses, arrays["offsets"].data.ptr, workspace.data.ptr, alpha, 1.0, 0
        )
        checked.check()
