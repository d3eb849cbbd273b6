"""Fitted tiles, sums that are split inside the kernel, and terms that TMA loads."""

import numpy as np
import pytest

from planner.backends.base import innermost_batch
from planner.backends.cutlass import BACKEND
from planner.backends.cutlass.choices import choices
from planner.backends.cutlass.fitted_menu import KERNELS
from planner.backends.cutlass.fitting import count_slots
from tests.support.arrays import Layout, put
from tests.support.calls import Call
from tests.support.elements import Values

pytestmark = pytest.mark.gpu

ROWS, COLUMNS = Layout("rows", "padded"), Layout("columns", "padded")
# M, N, K and the SMs. With few SMs there are whole waves before the last, and every ring wraps.
SIZES = [(1, 328, 2120, None), (75, 584, 1000, None), (333, 1096, 1030, None), (650, 840, 520, 14)]


def call(a, b, **keywords):
    layouts = {"a": ROWS, "b": COLUMNS, "out": ROWS, "c": ROWS} | keywords.pop("layouts", {})
    return Call("cupy", a, b, layouts=layouts, exact="activation" not in keywords, **keywords)


def candidates(plan, config):
    """All whose label starts so, however slow."""
    problem, device = plan.problem, plan.candidate.device
    menu = choices(innermost_batch(problem), device, most_fitted=None)
    return BACKEND.legal((each for each in menu if str(each).startswith(config)), problem, device)


def check(checked, config, max_sms=None):
    """Scratch is left full of ones, and shared, as flags must neither need zeroing nor stay set."""
    plan = checked.plan("cutlass", max_sms=max_sms)
    found = candidates(plan, config)
    scratch = put("cupy", np.full(max((each.workspace for each in found), default=0) + 256, 255, np.uint8))
    for candidate in found:
        checked.reset()
        checked.verify(plan.with_candidate(candidate), workspace=scratch)
    return [candidate.detail for candidate in found]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_every_way_to_cut_a_product_is_right(kernel):
    draw, routes = Values().small_integers, []
    for m, n, k, max_sms in SIZES:
        routes += check(call(draw((m, k)), draw((k, n))), f"{kernel} pieces", max_sms)
    assert any(route.choice.in_cluster for route in routes)


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel.swapped], ids=str)
def test_the_last_wave_is_split_after_whole_ones(kernel):
    draw, slots = Values().small_integers, count_slots(22, kernel.config.cluster)
    checked = call(
        draw((100, 840)), draw((840, kernel.config.m * kernel.config.cluster_m * (2 * slots + 1) - 8))
    )
    plan = checked.plan("cutlass", max_sms=22)
    (candidate,) = BACKEND.labelled(f"{kernel} pieces 1 stream-k 3", plan.problem, plan.candidate.device)
    assert (candidate.detail.geometry.fit.whole, candidate.detail.geometry.splits) == (2 * slots, 3)
    checked.verify(plan.with_candidate(candidate))


@pytest.mark.sanitize
def test_parts_meet_before_an_epilogue_with_c():
    draw = Values().small_integers
    terms = {"c": draw((2, 90, 200)), "bias": draw((200,)), "row_scale": draw((90,)), "beta": -2.0}
    routes = check(call(draw((2, 90, 776)), draw((2, 776, 200)), **terms), f"{KERNELS[0]} pieces")
    assert {(route.choice.in_cluster, route.choice.streams) for route in routes} >= {(1, 0), (0, 1)}
    assert all(route.spec.lined_up == ("c",) for route in routes)


def test_a_gate_with_c_and_weights_stored_by_rows():
    draw = Values().small_integers
    a, b, c = (draw(shape, "float16") for shape in ((150, 520), (520, 592), (150, 592)))
    checked = call(a, b, c=c, activation="swiglu", alpha=0.125, layouts={"b": ROWS})
    routes = check(checked, f"{KERNELS[0]} pieces")
    assert {route.choice.splits for route in routes} > {1} and routes[0].spec.lined_up


def test_tiles_that_are_not_swapped_update_float32_in_place():
    """The store is bounded along its lines, and the last piece ends within a fragment."""
    draw, kernel = Values().small_integers, next(kernel for kernel in KERNELS if not kernel.swapped)
    c = draw((150, 588), "float32")
    routes = check(
        call(draw((150, 776)), draw((776, 588)), c=c, out_dtype="float32", in_place=True), f"{kernel} pieces"
    )
    assert {route.choice.in_cluster for route in routes} == {False, True}


def test_a_buckets_choice_stores_columns_that_end_within_16_bytes():
    """The threads store them. Of 16 pieces, many are empty."""
    draw = Values().small_integers
    checked = call(draw((75, 776)), draw((776, 200)), layouts={"out": COLUMNS})
    plan = checked.plan("cutlass")
    for cut in ("1 cluster-k 2", "16 stream-k 2"):
        (found,) = BACKEND.labelled(f"{KERNELS[0]} pieces {cut}", plan.problem, plan.candidate.device)
        assert not found.detail.spec.out.aligned and found.detail.geometry.splits == 2
        checked.reset()
        checked.verify(plan.with_candidate(found))


@pytest.mark.parametrize(
    ("config", "dtype"), [("128x192 ping-pong cluster 2x1", "bfloat16"), ("128x128 cooperative", "float32")]
)
def test_terms_in_more_boxes_than_slots_over_many_tiles(config, dtype):
    draw = Values().small_integers
    checked = call(draw((650, 72)), draw((72, 584)), c=draw((650, 584), dtype), out_dtype=dtype)
    assert any(route.spec.lined_up for route in check(checked, config, max_sms=4))


def test_c_of_ragged_rows_is_ignored_where_the_device_holds_a_zero_beta():
    draw, offsets = Values().small_integers, np.array([0, 1, 1, 200, 333], np.int32)
    for beta, c in ((2, draw((333, 264))), (0, np.full_like(draw((333, 264)), np.nan))):
        checked = call(
            draw((333, 72)), draw((4, 72, 264)), offsets=offsets, c=c, beta=np.array(beta, np.float32)
        )
        (route,) = check(checked, "128x64 ping-pong narrowing 16")
        assert route.spec.lined_up


def test_split_sums_repeat_their_bits():
    draw = Values().random
    checked = call(draw((200, 4104)), draw((4104, 520)))
    plan = checked.plan("cutlass")
    split = [each for each in candidates(plan, f"{KERNELS[0]} pieces") if each.detail.choice.splits > 1]
    assert split
    for candidate in split:
        results = set()
        for _ in range(20):
            checked.run(plan.with_candidate(candidate))
            results.add(checked.guarded["out"][0].read().tobytes())
        assert len(results) == 1


def test_a_cluster_adds_parts_as_the_second_kernel_does():
    """One stands in for the other while it is compiled."""
    draw = Values().random
    checked = Call("cupy", draw((13, 2120)), draw((2120, 328)), layouts={"b": COLUMNS})
    plan, results = checked.plan("cutlass"), set()
    for label in ("64x16 ping-pong swapped split 3", f"{KERNELS[0]} pieces 1 cluster-k 3"):
        (found,) = BACKEND.labelled(label, plan.problem, plan.candidate.device)
        checked.reset()
        results.add(checked.verify(plan.with_candidate(found)).tobytes())
    assert len(results) == 1


def test_a_graphs_split_sums_share_their_flags_from_replay_to_replay():
    checked = call(Values().small_integers((100, 840)), Values().small_integers((840, 520)))
    plan = checked.plan("cutlass")
    (found,) = BACKEND.labelled(f"{KERNELS[0]} pieces 1 stream-k 3", plan.problem, plan.candidate.device)
    assert found.workspace and found.detail.geometry.splits == 3
    plan = plan.with_candidate(found)
    checked.verify(plan)
    replay, _ = checked.library.capture(lambda: [checked.run(plan) for _ in range(3)])
    for seed in (1, 2):
        checked.overwrite(a=Values(seed).small_integers((100, 840)))
        checked.reset()
        replay()
        checked.check()
