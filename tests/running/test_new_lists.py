"""A list with new row counts sends what a plan for it would, and is not checked or chosen for again."""

import random
from itertools import count

import numpy as np
import pytest

import planner
from dsl_kernels.operands import OPERANDS, SLOT, SLOTS
from dsl_kernels.spec import Geometry, ListRecord
from planner import InvalidProblemError
from planner.backends.cublas import gemm
from planner.checking import aliasing
from planner.gpu import faults
from planner.model.layouts import Layout
from planner.routing import chooser, records
from planner.running import dispatch, lists
from planner.running.products import choose_afresh, dispatcher_for
from tests.support import pretended_gpu as pretended
from tests.support.pretended_gpu import Array

SIDES = [(256, 512), (1024, 256), (256, 512), (64, 2048), (256, 512), (512, 512)]
# name: (a of these rows and K, b of this K and N, keywords for these Ns)
PATTERNS = {
    "plain": (Array, Array, lambda _: {}),
    "transposed weights": (Array, lambda shape: Array(shape, strides=(1, shape[0])), lambda _: {}),
    "epilogue": (
        Array,
        Array,
        lambda ns: {"bias": [None, *(Array((n,)) for n in ns[1:])], "alpha": 2, "activation": "swiglu"},
    ),
    "float32": (lambda shape: Array(shape, "float32"), lambda shape: Array(shape, "float32"), lambda _: {}),
    "slices": (lambda shape: Array(shape, strides=(4096, 1)), Array, lambda _: {}),
    "misaligned": (lambda shape: Array(shape, strides=(4099, 1)), Array, lambda _: {}),
    "by columns": (lambda shape: Array(shape, strides=(1, 4096)), Array, lambda _: {}),
    "no product": (Array, Array, lambda _: {"alpha": 0.0}),
}


@pytest.fixture
def observe(monkeypatch, tmp_path):
    """Gives all that decides a call's results. Each call's allocations lie at the same addresses."""
    monkeypatch.setenv("PLANNER_CACHE_DIR", str(tmp_path))
    with pretended.pretended_gpu() as launched, pretended.pretended_lists() as tables:

        def observed(function, *arguments, **keywords):
            with monkeypatch.context() as patch:
                patch.setattr(pretended, "_addresses", count(1 << 44, 1 << 36))
                results = function(*arguments, **keywords)
            seen = [(result.shape, result.dtype, result.strides, result.address) for result in results]
            for kernel, (geometry, *rest) in launched:
                seen.append((kernel, Geometry(*geometry).batches, rest))
            seen += map(without_idle_strides, tables)
            launched.clear()
            tables.clear()
            return seen

        yield observed


def without_idle_strides(table):
    words = np.frombuffer(table, np.int64).copy()
    members = words[: len(words) // ListRecord.WORDS * ListRecord.WORDS].reshape(-1, ListRecord.WORDS)
    for record in members:
        if record[ListRecord.SIZES] == 1:
            record[ListRecord.MATRICES + 1 :: 3][:SLOTS] = 0
            record[ListRecord.TENSOR_MAPS :].reshape(3, 16)[::2, 4:6] = 0
    return words.tolist()


def weights():
    return list(map(Array, SIDES))


def inputs(rows, make=Array):
    return [make((m, k)) for m, (k, _) in zip(rows, SIDES, strict=True)]


def row_counts(seed, calls):
    generator = random.Random(seed)
    for _ in range(calls):
        most = generator.choice([3, 100, 100, 3000])
        yield [generator.choice([0, 1, *[generator.randint(2, most)] * 8]) for _ in SIDES]


@pytest.mark.parametrize("name", PATTERNS)
def test_a_call_sends_what_a_plan_does_whatever_ran_before(observe, name):
    make_a, make_b, keywords = PATTERNS[name]
    b, keywords = list(map(make_b, SIDES)), keywords([n for _, n in SIDES])
    for rows in [*row_counts(1, 20), [0] * 6, [1] * 6]:
        a = inputs(rows, make_a)
        plan = planner.plan_grouped(a, b, backend="cutlass", **keywords)
        called = observe(planner.grouped_matmul, a, b, backend="cutlass", **keywords)
        assert called == observe(plan, a, b, bias=keywords.get("bias")), rows


def results_for(rows, make=Array):
    return [make((m, n)) for m, (_, n) in zip(rows, SIDES, strict=True)]


WITH_ROWS = {
    "out": lambda rows: {"out": results_for(rows)},
    "padded out": lambda rows: {"out": results_for(rows, lambda shape: Array(shape, strides=(4099, 1)))},
    "c": lambda rows: {"c": results_for(rows), "beta": 0.5},
    "in place": lambda rows: dict.fromkeys(("c", "out"), results_for(rows)),
    "row_scale": lambda rows: {"row_scale": [Array((m,), "float32") for m in rows], "out": results_for(rows)},
}


@pytest.mark.parametrize("name", WITH_ROWS)
def test_other_arrays_may_have_the_new_rows(observe, monkeypatch, name):
    b = weights()
    for rows in row_counts(4, 12):
        a, keywords = inputs(rows), WITH_ROWS[name](rows)
        planned = observe(planner.plan_grouped(a, b, backend="cutlass", **keywords), a, b, **keywords)
        with monkeypatch.context() as patch:
            if name == "out" or 1 not in rows:
                patch.setattr(dispatch, "check", None)
            assert observe(planner.grouped_matmul, a, b, backend="cutlass", **keywords) == planned


def test_results_that_overlap_or_do_not_fit_are_still_refused(observe):
    b = weights()
    observe(planner.grouped_matmul, inputs([9] * 6), b, out=results_for([9] * 6), backend="cutlass")
    a, out = inputs([10] * 6), results_for([10] * 6)
    last_row = Array(out[2].shape, address=out[0].address + 9 * 512 * 2)
    for wrong, message in [(last_row, "overlap"), (Array((9, 512)), r"out\[2\] has shape")]:
        with pytest.raises(InvalidProblemError, match=message):
            planner.grouped_matmul(a, b, out=[*out[:2], wrong, *out[3:]], backend="cutlass")


def test_the_quick_test_misses_no_overlap():
    generator, outcomes = random.Random(0), []
    for _ in range(400):
        rows = [generator.randint(0, 4) for _ in range(3)]
        steps = {name: generator.choice([3, 3, 5, -4]) for name in ("a", "out", "c")}
        at = {SLOT[name]: [generator.randrange(100, 900, 2) for _ in rows] for name in ("a", "b", "out", "c")}
        at[SLOT["c"]] = at[SLOT[generator.choice(["c", "out"])]]

        def layouts(rows, steps=steps):
            shapes = [{"b": ((3, 3),), **{n: ((m, 3), (step, 1)) for n, step in steps.items()}} for m in rows]
            return [Layout.of("float16", *own[n]) if n in own else None for own in shapes for n in OPERANDS]

        spans = aliasing.ListSpans(layouts([2] * 3), [SLOT[name] for name in steps])
        outcomes.append(spans.may_overlap([at.get(slot, ()) for slot in range(SLOTS)], rows))
        if not outcomes[-1]:
            used = [each if rows[slot // SLOTS] else None for slot, each in enumerate(layouts(rows))]
            addresses = [at.get(slot, [0] * 3)[member] for member in range(3) for slot in range(SLOTS)]
            assert not aliasing.overwritten(used, addresses)
    assert 50 < sum(outcomes) < 350


def test_cublas_is_called_as_by_a_plan(observe, monkeypatch):
    made, b = [], weights()
    monkeypatch.setattr(gemm, "bind", lambda problem, way, device: lambda *call: made.append((way, call)))
    for rows in row_counts(2, 10):
        a = inputs(rows)
        observe(planner.plan_grouped(a, b, backend="cublas"), a, b)
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "check", None)
            observe(planner.grouped_matmul, a, b, backend="cublas")
        live = sum(map(bool, rows))
        assert len(made) == 2 * live and made[:live] == made[live:]
        made.clear()


def test_new_rows_in_a_known_bucket_are_neither_checked_nor_chosen_for(observe, monkeypatch):
    b = weights()
    observe(planner.grouped_matmul, inputs([500, 0, 490, 510, 505, 1]), b, backend="cutlass")
    for module, name in ((dispatch, "check"), (lists, "check"), (chooser, "choose"), (chooser, "resized")):
        monkeypatch.setattr(module, name, None)
    seen = observe(planner.grouped_matmul, inputs([1, 0, 499, 511, 480, 300]), b, backend="cutlass")
    assert [shape for shape, *_ in seen[:2]] == [(1, 512), (0, 256)]


def test_a_named_candidate_takes_new_rows_unchecked(observe, monkeypatch):
    b = weights()
    candidates = planner.plan_grouped(inputs([300] * 6), b, backend="cutlass").candidates
    monkeypatch.setattr(dispatch, "check", None)
    for candidate in candidates:
        for rows in row_counts(3, 4):
            *_, (kernel, _, _), _ = observe(planner.grouped_matmul, inputs(rows), b, backend=candidate)
            assert str(kernel.spec.config) == candidate.config


def test_stored_tuning_is_honoured_only_at_its_own_sizes(observe):
    b, tuned, other = weights(), [500] * 6, [470] * 6
    plan = planner.plan_grouped(inputs(tuned), b, backend="cutlass")
    slowest = plan.estimates[-1]
    timings = [records.Timing(*slowest.label, 1e-6)]
    records.save(records.record_of(plan.problem, slowest.device, "cutlass", "a list", timings))
    choose_afresh()
    for rows in (other, tuned, other, [499, *tuned[1:]]):
        observe(planner.grouped_matmul, inputs(rows), b, backend="cutlass")
        config = dispatcher_for(True, None, None, None, "cutlass", False).record.last["config"]
        assert (config == slowest.config) == (rows != other)


def test_faults_are_raised_though_the_pattern_is_known(observe, monkeypatch):
    a, b = inputs([100] * 6), weights()
    observe(planner.grouped_matmul, a, b, backend="cutlass")
    for wrong_a, wrong_b, message in [
        (a, b[:5], "b has 5 entries"),
        ([Array((100, 255)), *a[1:]], b, r"a\[0\]"),
        ([Array((2, 100, 256)), *a[1:]], b, "2-D"),
        ([Array((2**31, 256)), *a[1:]], b, "limit"),
        ([None, *a[1:]], b, r"a\[0\]"),
    ]:
        with pytest.raises(planner.PlannerError, match=message):
            planner.grouped_matmul(wrong_a, wrong_b, backend="cutlass")

    def report(stream):
        raise InvalidProblemError("bad boundaries")

    monkeypatch.setattr(faults.reports_of(0), "raise_any", report)
    faults.reports_of(0).word[0] = 1
    with pytest.raises(InvalidProblemError, match="bad boundaries"):
        planner.grouped_matmul(a, b, backend="cutlass")


def test_the_caches_are_bounded(observe, monkeypatch):
    monkeypatch.setattr(lists, "_MOST_MEMBERS", 18)
    for n in range(8, 80, 8):
        observe(planner.grouped_matmul, [Array((n, 64))] * 6, [Array((64, n))] * 6, backend="cutlass")
    kept = vars(dispatcher_for(True, None, None, None, "cutlass", False)._lists).values()
    assert [len(cache) for cache in kept if isinstance(cache, dict)] == [3, 3, 3]
