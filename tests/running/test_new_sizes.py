"""A row count not seen before launches what it would have as a first call, and is not planned again."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from dsl_kernels import jit
from dsl_kernels.spec import Geometry
from planner import InvalidProblemError
from planner.backends.cutlass.fitted_menu import KERNELS
from planner.model.problem import MAX_EXTENT, Form
from planner.routing import buckets, chooser
from planner.routing.steering import Candidate
from planner.running import dispatch
from planner.running.bounded import Bounded
from planner.running.products import choose_afresh, dispatcher_for, multiply
from tests.support.pretended_gpu import Array, pretended_gpu


@pytest.fixture
def launched():
    with pretended_gpu() as launches:
        yield launches


def dense(a, b, **keywords):
    return planner.matmul(a, b, backend="cutlass", **keywords)


def offsets():
    return Array((9,), "int32")


def gathered(rows):
    x, index = Array((rows // 2, 512)), Array((rows,), "int32")
    return multiply(x, Array((8, 512, 4096), strides=(2**21, 1, 512)), offsets(), index=index)


def gram_matrices(rows):
    x = Array((rows, 256))
    return planner.grouped_matmul(Array((256, rows), strides=(1, 256), address=x.address), x, offsets())


RESIZED = {
    "plain": lambda t: dense(Array((t, 512)), Array((512, 1024))),
    "split": lambda t: dense(Array((t, 2**15)), Array((2**15, 128)), activation="swiglu"),
    "epilogue": lambda t: dense(
        Array((t, 256), strides=(512, 1)),
        Array((256, 256)),
        out=Array((t, 256)),
        c=Array((t, 256)),
        bias=Array((256,)),
        row_scale=Array((t,), "float32"),
        alpha=2,
    ),
    "extras": lambda t: dense(
        Array((2, t, 256)),
        Array((2, 256, 256)),
        activation=planner.Activation(lambda g, u, x, y, z, s: g * x + u * y + z * s, gate="interleaved"),
        extras=(Array((2, t, 128)), Array((t, 1), "float32"), Array((128,)), 0.5),
    ),
    "one column": lambda t: dense(Array((t, 512)), Array((512, 1))),
    "float64": lambda t: dense(Array((t, 64), "float64"), Array((64, 64), "float64")),
    "folded": lambda t: dense(Array((3, t, 256)), Array((256, 256))),
    "batched": lambda t: dense(Array((3, t, 256)), Array((3, 256, 256)), c=Array((3, t, 256))),
    "batched and split": lambda t: dense(Array((2, t, 2**15)), Array((2, 2**15, 64)), c=Array((2, t, 64))),
    "part of a buffer": lambda t: dense(Array((3, t, 64), strides=(9973 * 64, 64, 1)), Array((3, 64, 64))),
    "weights that are copied": lambda t: dense(Array((t, 2048)), Array((2048, 2047))),
    "ragged rows": lambda t: planner.grouped_matmul(Array((t, 512)), Array((8, 512, 512)), offsets()),
    "ragged sum": lambda t: planner.grouped_matmul(
        Array((256, t), strides=(1, 256)), Array((t, 512)), offsets()
    ),
    "gathered": gathered,
    "ragged sum with its own transpose": gram_matrices,
}
OTHERS = {
    "rows that are copied": lambda t: dense(Array((t, 2047)), Array((2047, 2048))),
    "by columns": lambda t: dense(Array((t, 512), strides=(1, t)), Array((512, 512))),
    "into longer columns": lambda t: dense(
        Array((t, 512)), Array((512, 512)), out=Array((t, 512), strides=(1, 8192))
    ),
    "two batch axes": lambda t: dense(
        Array((2, 3, t, 64), strides=(t * 192, 64, 192, 1)), Array((2, 3, 64, 64))
    ),
    "ragged columns": lambda t: planner.grouped_matmul(Array((8, 64, 64)), Array((64, t)), offsets()),
}
ROWS = [2, 3, 5, 17, 18, 63, 64, 100, 127, 129, 500, 512, 999, 1023, 1030, 4099]


def essence(result, launches):
    """What decides the result: not the addresses, the grid, the stages or the parts' layout."""
    kept = [result.shape]
    for kernel, arguments in launches:
        if "gather" in kernel.entry:
            kept.append((kernel, arguments[0][3:]))
        elif "pack" in kernel.entry:
            kept.append((kernel, arguments[2:]))
        else:
            geometry = Geometry(*arguments[0])
            strides = list(map(tuple, geometry.strides))
            if geometry.splits > 1 and not geometry.fit[0]:
                del strides[0 if "split_sum" in kernel.entry else 2]
            streams = geometry.fit[0] and geometry.splits > geometry.fit[2]
            band = geometry.band if streams else 0  # It decides which tiles are last, and split.
            present = [bool(address) for address in arguments[1:-4]]
            kept.append(
                (
                    kernel,
                    geometry._replace(blocks=0, band=band, strides=strides, fit=tuple(geometry.fit)[:3]),
                    present,
                    arguments[-3:],
                )
            )
    launches.clear()
    return kept


@pytest.mark.parametrize("name", [*RESIZED, *OTHERS])
def test_a_call_launches_the_same_whatever_ran_before(launched, name):
    call, firsts = {**RESIZED, **OTHERS}[name], {}
    for rows in ROWS:
        dispatcher_for.cache_clear()
        firsts[rows] = essence(call(rows), launched)
    choose_afresh()
    for rows in [777, *reversed(ROWS)]:
        later = essence(call(rows), launched)
        assert later == firsts.get(rows, later), rows


@pytest.mark.parametrize("name", RESIZED)
def test_a_new_size_in_a_known_bucket_is_neither_checked_nor_chosen_for(launched, monkeypatch, name):
    RESIZED[name](500)
    RESIZED[name](1000)
    monkeypatch.setattr(dispatch, "check", None)
    monkeypatch.setattr(chooser, "choose", None)
    launched.clear()
    RESIZED[name](1001)
    assert launched


def test_an_extra_that_is_a_number_has_no_rows(launched):
    options = {"activation": planner.Activation(lambda y, s: y * s), "extras": (0.5,), "backend": "cutlass"}
    b = Array((256, 128))
    for rows in (300, 301):
        for beta in (2.0, 2):
            out = planner.matmul(Array((rows, 256)), b, c=Array((rows, 128)), beta=beta, **options)
            assert out.shape == (rows, 128)


def test_rows_that_are_copied_are_not_chosen_for_again(launched, monkeypatch):
    OTHERS["rows that are copied"](1000)
    monkeypatch.setattr(chooser, "choose", None)
    assert OTHERS["rows that are copied"](1001).shape == (1001, 2048)


def test_a_plan_and_a_call_take_the_same_route(launched):
    for rows in ROWS:
        a, b = Array((rows, 4096)), Array((4096, 1024))
        plan = planner.plan(a, b, backend="cutlass")
        assert essence(plan(a, b), launched) == essence(dense(a, b), launched)


def test_a_candidate_splits_the_same_tiles_whatever_ran_before(launched):
    """The bucket's edge needs one piece more than these rows do."""
    a, b = Array((2300, 4096)), Array((4096, 3072))
    config = "128x192 ping-pong cluster 1x2 narrowing 8 swapped pieces 1 stream-k 3"
    backend = replace(planner.plan(a, b, backend="cutlass").candidates[0], config=config)
    first = essence(planner.matmul(Array((4200, 4096)), b, backend=backend), launched)
    dispatcher_for.cache_clear()
    essence(planner.matmul(a, b, backend=backend), launched)
    assert essence(planner.matmul(Array((4200, 4096)), b, backend=backend), launched) == first


def test_a_plan_keeps_its_candidate_for_another_kind_of_alpha(launched):
    """Chosen at the bucket's edge, it need not be among the few that are offered at the plan's own size."""
    for rows in (130, 260, 1030, 2050, 4100, 8200, 16400):
        a, b = Array((rows, 4096)), Array((4096, 6144))
        plan = planner.plan(a, b, backend="cutlass")
        plan(a, b, alpha=2.0)
        assert plan.last_run["config"] == plan.candidate.config
        assert launched[-1].kernel == plan.candidate.kernels[-1]


@pytest.mark.parametrize(("n", "counts"), [(2480, (2440, 2490, 2560)), (9000, (4100, 4230, 4352))])
def test_the_same_tiles_are_split_in_a_plan_and_in_a_call(launched, n, counts):
    label = f"{next(kernel for kernel in KERNELS if kernel.swapped)} pieces 1 stream-k 2"
    route, b = Candidate("cutlass", label, "cutlass"), Array((4096, n))
    for rows in counts:
        a = Array((rows, 4096))
        planned = essence(planner.plan(a, b, backend=route)(a, b), launched)
        assert planned == essence(planner.matmul(a, b, backend=route), launched)


@pytest.mark.parametrize("out_dtype", ["float8_e4m3fn", "int8"])
def test_no_fitted_tile_ends_within_16_bytes_of_the_result(launched, out_dtype):
    plan = planner.plan(Array((3000, 4096)), Array((4096, 4096)), out_dtype=out_dtype, backend="cutlass")
    assert not any(each.detail.spec.fitted for each in plan.estimates)


def test_a_plan_keeps_its_route_at_another_alignment(launched):
    a, b, c = Array((520, 4096)), Array((4096, 4096)), Array((520, 4096))
    plan = planner.plan(a, b, c=c, backend="cutlass")
    label = f"{KERNELS[0]} pieces 9"  # Too slow to be among those that are weighed.
    (slow,) = plan.candidate.backend.labelled(label, plan.problem, plan.candidate.device)
    plan = plan.with_candidate(slow)
    for skip, by_tma in ((0, ("c",)), (2, ())):
        plan(a, b, c=Array(c.shape, address=c.address + skip))
        assert (plan.last_run["config"], launched.pop().kernel.spec.lined_up) == (label, by_tma)


def test_sizes_that_disagree_are_refused_though_they_share_a_bucket(launched):
    b = Array((64, 64))
    for rows in (500, 1000):
        dense(Array((rows, 64)), b, out=Array((rows, 64)), c=Array((rows, 64)))
    for out, c in ((1024, 1001), (1001, 1024), (1000, 1000)):
        with pytest.raises(InvalidProblemError, match="has shape"):
            dense(Array((1001, 64)), b, out=Array((out, 64)), c=Array((c, 64)))
    plan = planner.plan(Array((1024, 64)), b, backend="cutlass")
    plan(Array((1024, 64)), b)
    with pytest.raises(InvalidProblemError, match="the plan is for"):
        plan(Array((1001, 64)), b)


@pytest.mark.parametrize(("gap", "copies"), [(0, 0), (-1, 1)])
@pytest.mark.parametrize("side", [-1, 1])
def test_overlap_is_judged_at_the_calls_own_size(launched, monkeypatch, side, gap, copies):
    copied, b = [], Array((64, 64))
    monkeypatch.setattr("planner.gpu.driver.copy", lambda *arguments: copied.append(arguments))
    for rows in (500, 1000):
        dense(Array((rows, 64)), b, out=Array((rows, 64)))
    a = Array((1001, 64))
    dense(a, b, out=Array(a.shape, address=a.address + side * (1001 + gap) * 128))
    assert len(copied) == copies


@pytest.fixture
def compiler(launched, monkeypatch):
    """Kernels are built once they have been launched, and others stay in the making."""
    state = SimpleNamespace(started=[], is_busy=True)
    monkeypatch.setenv("PLANNER_COMPILE_WORKERS", "2")
    monkeypatch.setattr(jit, "is_built", lambda kernel: kernel in [each.kernel for each in launched])
    monkeypatch.setattr(jit, "start_building", state.started.extend)
    monkeypatch.setattr(jit, "is_building", lambda kernel: state.is_busy and kernel in state.started)
    return state


def test_a_built_kernel_stands_in_until_the_winner_is_ready(launched, compiler, monkeypatch):
    RESIZED["plain"](200)
    winner = planner.plan(Array((8000, 512)), Array((512, 1024)), backend="cutlass").candidate.kernels
    for _ in range(2):
        RESIZED["plain"](8000)
        assert launched[-1].kernel == launched[0].kernel and compiler.started == winner != [
            launched[0].kernel
        ]
    compiler.is_busy = False
    RESIZED["plain"](8000)
    assert [launched[-1].kernel] == winner


def test_a_capture_waits_for_the_winner(launched, compiler, monkeypatch):
    RESIZED["plain"](200)
    monkeypatch.setattr("planner.gpu.driver.is_capturing", lambda stream: True)
    RESIZED["plain"](8000)
    assert launched[-1].kernel != launched[0].kernel and not compiler.started


def test_rows_that_vary_have_every_kernel_started(launched, compiler, monkeypatch):
    compiler.is_busy = False
    for rows in (200, 500, 1000):
        RESIZED["plain"](rows)
    started = set(compiler.started)
    monkeypatch.setattr(chooser, "choose", None)
    monkeypatch.setattr(jit, "is_built", lambda kernel: True)
    for rows in range(2, 8193, 37):
        RESIZED["plain"](rows)
    assert {each.kernel for each in launched} <= started


@given(extent=st.integers(1, 9000) | st.integers(1, MAX_EXTENT), form=st.sampled_from([*Form][:2]))
def test_buckets_are_intervals_and_lie_within_those_of_tuning(extent, form):
    edge, fine = buckets.edge(extent, form), buckets.fine_edge(extent, form)
    assert extent <= fine <= edge == buckets.edge(edge, form) <= max(1.5 * extent, 16, extent + 15)
    assert buckets.fine_edge(fine, form) == fine
    bits = 4 if form is Form.DENSE else 1
    assert buckets.rounded_up(fine, bits) == buckets.rounded_up(extent, bits)


def test_there_are_few_buckets():
    edges = list(buckets.edges(Form.DENSE, 8192))
    assert len(edges) <= 72 and all(
        buckets.edge(low + 1, Form.DENSE) == high for low, high in pairwise(edges)
    )


def test_a_cache_keeps_to_its_count_and_weight_but_holds_the_newest():
    cache = Bounded(3, 10)
    for key in "abcd":
        cache.put(key, key)
    assert cache.put("d", "another") == "d" and list(cache) == ["b", "c", "d"]
    cache.put("e", "e", 9)
    assert list(cache) == ["d", "e"]
    cache.put("f", "f", 99)
    assert list(cache) == ["f"]
