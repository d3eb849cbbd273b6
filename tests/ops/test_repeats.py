"""A replayed call makes the launches of an ordinary one. What a replay would get wrong is not replayed."""

import gc
import weakref
from functools import partial
from itertools import combinations
from unittest import mock

import numpy as np
import pytest
import torch

import planner
from planner.arrays.base import Description
from planner.arrays.cupy_library import CuPyLibrary
from planner.backends import constants
from planner.gpu import faults
from planner.model.layouts import numpy_dtype
from planner.ops import experts, repeats
from planner.ops.adoption import rows_of
from planner.ops.repeats import replayed
from planner.running import replays
from planner.running.bounded import Bounded
from planner.running.products import REPEATS, choose_afresh
from tests.support.functions import CASES, leaves_of, tensors_of
from tests.support.pretended_tensors import pretended_tensors

NEVER = ("moe with a callable", "jagged of unknown size")
LAYERS = [name for name in CASES if name.startswith(("moe", "embedding", "jagged")) and name not in NEVER]


@pytest.fixture
def gpu():
    with pretended_tensors() as pair, torch.no_grad():
        yield pair


def layer(tokens=1, dtype=torch.bfloat16, linear=True):
    shapes = ((16, 256, 64), (16, 64, 128)) if linear else ((16, 64, 256), (16, 128, 64))
    weights = [torch.empty(shape, dtype=dtype) for shape in shapes]
    ids, shares = torch.zeros(tokens, 4, dtype=torch.int64), torch.ones(tokens, 4)
    return [torch.empty(tokens, 64, dtype=dtype), *(w.mT if linear else w for w in weights), ids, shares]


def numbers(values):
    return [n for value in values for n in (numbers(value) if isinstance(value, tuple) else [value])]


def observed(gpu, call, tensors):
    """The result, each launch's kernel and numbers, and what was allocated."""
    (library, launched), made = gpu, []
    library.made = made
    launched.clear()
    result = call(*tensors)
    library.made = None
    return result, [(kernel, numbers(arguments)) for kernel, arguments in launched], made


def holder(arrays, number):
    storages = (array.untyped_storage() for array in arrays)
    return next((s for s in storages if 0 <= number - s.data_ptr() < s.nbytes()), None)


def assert_replayed_alike(gpu, call, first, later, operators=1):
    for _ in range(2):
        call(*first)
    assert replays_like_an_ordinary_call(gpu, call, later) == operators


def replays_like_an_ordinary_call(gpu, call, later):
    """How many replays the call took."""
    replays._bound.clear()
    with mock.patch.object(replays.Replay, "_bind", autospec=True, side_effect=replays.Replay._bind) as bind:
        result, launches, made = observed(gpu, call, later)
    if not bind.called:
        return 0
    with mock.patch.object(repeats, "REPEATS", Bounded(100)):
        expected, ordinary, temporaries = observed(gpu, call, later)
    assert (result.shape, result.dtype, result.stride()) == (
        expected.shape,
        expected.dtype,
        expected.stride(),
    )
    assert [kernel for kernel, _ in launches] == [kernel for kernel, _ in ordinary]

    # An array's addresses all move by one distance, and arrays that are in use together stay apart.
    spans, steps = {}, {}
    for step, ((_, ours), (_, theirs)) in enumerate(zip(launches, ordinary, strict=True)):
        for our, their in zip(ours, theirs, strict=True):
            if (block := holder(temporaries, their)) is None:
                assert our == their
                continue
            start = our - their + block.data_ptr()
            span = spans.setdefault(block.data_ptr(), (start, start + block.nbytes()))
            assert span[0] == start and start % 64 == 0
            assert holder(made, start).data_ptr() == holder(made, span[1] - 1).data_ptr()
            steps.setdefault((*span, block.data_ptr()), []).append(step)
    assert spans[expected.data_ptr()][0] == result.data_ptr()
    for (one, uses), (other, others) in combinations(steps.items(), 2):
        assert one[1] <= other[0] or other[1] <= one[0] or uses[-1] < others[0] or others[-1] < uses[0]
    return bind.call_count


@pytest.mark.parametrize("name", LAYERS)
def test_every_function(gpu, name):
    first, later = (tensors_of(name, variant, dtype=torch.bfloat16) for variant in (0, 1))
    with mock.patch.object(torch.Tensor, "__setitem__", zeroing(gpu[1])):
        assert_replayed_alike(gpu, CASES[name].call, first, later)


@pytest.mark.parametrize("name", [n for n in LAYERS if CASES[n].differentiable and not n.endswith("bmm")])
def test_every_function_with_gradients(gpu, name):
    first, later = (tensors_of(name, variant, dtype=torch.bfloat16) for variant in (0, 1))
    with mock.patch.object(torch.Tensor, "__setitem__", zeroing(gpu[1])), torch.enable_grad():
        assert_replayed_alike(gpu, CASES[name].call, first, later, 3 if name.startswith("moe") else 1)
        assert CASES[name].call(*later).requires_grad


@pytest.mark.parametrize("name", ["embedding", "jagged softmax", "jagged masked_attention"])
def test_backward_passes(gpu, name):
    def backward(out, leaf, grad):
        return torch.autograd.grad(out, leaf, grad, retain_graph=True)[0]

    with mock.patch.object(torch.Tensor, "__setitem__", zeroing(gpu[1])), torch.enable_grad():
        both = [tensors_of(name, variant, dtype=torch.bfloat16) for variant in (0, 1)]
        outs = [(CASES[name].call(*tensors), leaves_of(tensors)[0]) for tensors in both]
        assert_replayed_alike(gpu, backward, *[(out, leaf, torch.ones_like(out)) for out, leaf in outs])


@pytest.mark.parametrize("keeps_graph", [False, True])
@pytest.mark.parametrize("linear", [False, True])
def test_the_backward_pass_of_experts(gpu, linear, keeps_graph):
    def step(tokens):
        tensors = layer(tokens, linear=linear)
        leaves = [tensors[place].requires_grad_() for place in (0, 1, 2, 4)]
        out = planner.moe(*tensors)
        backward = partial(torch.autograd.grad, out, leaves, torch.ones_like(out), retain_graph=keeps_graph)
        gradients, launches, made = observed(gpu, backward, [])
        assert [(each.shape, each.stride()) for each in gradients] == [(x.shape, x.stride()) for x in leaves]
        assert {each.data_ptr() for each in gradients[:3]} < {n for _, numbers in launches for n in numbers}
        return [(kernel, [n for n in numbers if n < 1 << 32]) for kernel, numbers in launches], len(made)

    with torch.enable_grad():
        *_, (launches, allocations) = map(step, (200, 201, 202))
        REPEATS.clear()
        ordinary, more = step(202)
    assert launches == ordinary and allocations == 6 < more


def zeroing(launched):
    def note(tensor, index, value):
        assert index is ... and value == 0
        launched.append(("zero", (tensor.data_ptr(), tensor.nbytes, 0)))

    return note


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("tokens", "linear"), [(1, True), (1, False), (3, True), (200, True)])
def test_experts(gpu, tokens, linear, dtype):
    assert_replayed_alike(gpu, planner.moe, layer(tokens, dtype, linear), layer(tokens, dtype, linear))


@pytest.mark.parametrize("name", LAYERS)
def test_every_function_at_new_lengths(gpu, name, monkeypatch):
    monkeypatch.setattr(constants.PASSES, "pack_us", 10)  # A route that copies rows is not replayed.
    with mock.patch.object(torch.Tensor, "__setitem__", zeroing(gpu[1])):
        counts = [
            replays_like_an_ordinary_call(gpu, CASES[name].call, tensors_of(name, 0, rows, torch.bfloat16))
            for rows in (200, 201, 202, 203, 204, 205, 206, 207, 5000, 11, 1, 2, 129, 600_000 // 50)
        ]
    copies_rows = name in ("jagged jagged_bmm", "moe with a quantised weight")  # They are unaligned here.
    assert all(counts[5:8]) or copies_rows or "multi-head" in name  # whose rows are not its first axis


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_experts_at_new_token_counts(gpu, dtype):
    counts = np.random.default_rng(0).permutation([*range(1, 40), *range(40, 3000, 37)]).tolist()
    replayed = [replays_like_an_ordinary_call(gpu, planner.moe, layer(count, dtype)) for count in counts]
    assert sum(replayed) > 0.8 * len(counts)


def test_a_new_length_is_checked(gpu):
    for tokens in (200, 201):
        planner.moe(*layer(tokens))
    assert is_replayed(lambda: planner.moe(*layer(202)))
    for place, name in enumerate(["expert_ids", "w_out", "w_out", "expert_ids", "expert_weights"]):
        tensors = layer(203)
        tensors[place] = tensors[place][:-1]
        with pytest.raises(planner.InvalidProblemError, match=f"{name} has shape"):
            planner.moe(*tensors)
    assert planner.moe(*layer(0)).shape == (0, 64)


def test_lengths_that_no_recording_serves_are_recorded_rarely(gpu):
    body = mock.Mock(wraps=lambda x: rows_of(x).empty((len(x),), "int32"), __name__="by_length")
    call = replayed(body)
    assert all(call(torch.empty(rows)).shape == (rows,) for rows in range(1, 200))
    assert body.call_count < 199 + 8


def test_misaligned_arrays(gpu):
    first, later = ([torch.empty(9, 17)[1:, 1:], torch.zeros(5, dtype=torch.int32)[1:]] for _ in range(2))
    assert_replayed_alike(gpu, planner.embedding, first, later)


def test_scratch_is_reused_within_a_call(gpu):
    tensors = layer(200, torch.float16)
    ordinary, _, third = (observed(gpu, planner.moe, tensors)[2] for _ in range(3))
    assert len(third) == 2
    assert sum(array.nbytes for array in third) < 0.8 * sum(array.nbytes for array in ordinary)


def test_an_operators_body_with_several_results(gpu):
    body = mock.Mock(wraps=lambda ids: experts.route(rows_of(ids), ids, 16), __name__="route")
    route, ids = replayed(body, is_public=False), layer(5)[3]
    with torch.autocast("cpu"):
        first, _ = route(ids), route(ids)
        body.reset_mock()
        routing, launches, _ = observed(gpu, route, [ids])
    assert not body.called and type(routing) is experts.Routing
    assert [array.shape for array in routing] == [array.shape for array in first]
    assert {array.data_ptr() for array in routing} < set(launches[0][1])


def is_replayed(call):
    with mock.patch.object(experts, "check_experts", wraps=experts.check_experts) as check:
        call()
    return not check.called


@pytest.fixture
def repeated(gpu):
    tensors = layer()
    for _ in range(2):
        planner.moe(*tensors)
    assert is_replayed(lambda: planner.moe(*tensors))
    return tensors


def test_a_replay_follows_the_current_stream(gpu, repeated):
    gpu[0].stream = 77
    assert {launch[-1] for _, launch in observed(gpu, planner.moe, repeated)[1]} == {77}


def test_a_report_of_bad_data_is_raised(gpu, repeated):
    reports = faults.reports_of(0)
    reports.word[0], reports.raise_any = 1, mock.Mock(side_effect=planner.InvalidProblemError("earlier"))
    with pytest.raises(planner.InvalidProblemError, match="earlier"):
        planner.moe(*repeated)


def test_planner_check_reads_the_data(gpu, monkeypatch):
    weight, indices = torch.empty(4, 8), torch.tensor([1, 4])
    for _ in range(3):
        planner.embedding(weight, indices)
    monkeypatch.setenv("PLANNER_CHECK", "1")
    with pytest.raises(planner.InvalidProblemError, match=r"indices\[1\] is 4"):
        planner.embedding(weight, indices)


def test_short_memory_takes_the_ordinary_path(gpu, repeated):
    failures, empty = [torch.OutOfMemoryError()], gpu[0].empty

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return empty(*arguments)

    with mock.patch.object(gpu[0], "empty", failing_once):
        assert not is_replayed(lambda: planner.moe(*repeated))


def test_tuning_forgets_replays(repeated):
    choose_afresh()
    assert not is_replayed(lambda: planner.moe(*repeated))


def test_a_call_that_was_not_replayed_is_tried_again(gpu):
    tensors = layer(200)
    with mock.patch.object(replays, "MOST_SCRATCH", 0):
        assert not any(is_replayed(lambda: planner.moe(*tensors)) for _ in range(3))
    assert any(is_replayed(lambda: planner.moe(*tensors)) for _ in range(300))


def test_gradients_and_autocast_are_not_skipped(repeated):
    with torch.enable_grad():
        assert planner.moe(repeated[0].clone().requires_grad_(), *repeated[1:]).requires_grad
    with torch.autocast("cpu", torch.float16):
        assert planner.moe(*repeated).dtype == torch.float16


@pytest.mark.parametrize("change", ["strided", "negated", "fp8", "large"])
def test_what_a_recording_cannot_see_is_not_replayed(gpu, change, monkeypatch):
    *others, shares = layer(2)
    changed = {"strided": shares.T.contiguous().T, "negated": shares._neg_view()}
    shares = changed.get(change, shares.to(torch.float8_e4m3fn) if change == "fp8" else shares)
    if change == "large":
        monkeypatch.setattr(replays, "MOST_SCRATCH", 256)
    assert not any(is_replayed(lambda: planner.moe(*others, shares)) for _ in range(4))


@pytest.mark.parametrize("name", NEVER)
def test_callables_and_read_backs_are_not_replayed(gpu, name):
    tensors = tensors_of(name)
    for _ in range(3):
        CASES[name].call(*tensors)
    replaying = {key[0].__name__ for key, known in REPEATS.items() if known.replay}
    assert replaying <= {"moe_route", "_expand", "_contract"}  # the operators around the callable


def test_out_is_not_replayed(gpu):
    dense, offsets, out = torch.empty(2, 3, 8), torch.tensor([0, 1, 4]), torch.empty(4, 8)
    assert all(planner.jagged.dense_to_jagged(dense, offsets, out=out) is out for _ in range(4))


def test_options_that_compare_equal_are_told_apart(gpu):
    x, offsets = torch.empty(4, 8), torch.tensor([0, 1, 4])
    fills = {}
    for fill in (0.0, 0.0, 0.0, -0.0):
        launches = observed(gpu, planner.jagged.jagged_to_padded_dense, (x, offsets, 1, fill))[1]
        fills[repr(fill)] = launches[-1][1][-2]
    assert fills["0.0"] == 0 != fills["-0.0"]
    with pytest.raises(planner.InvalidProblemError, match="max_length is True"):
        planner.jagged.jagged_to_padded_dense(x, offsets, True, 0.0)


def test_no_array_is_kept(gpu):
    tensors, results = layer(), []
    gc.disable()
    try:
        results += [weakref.ref(planner.moe(*tensors)) for _ in range(4)]
        references = [*results, *map(weakref.ref, tensors)]
        del tensors
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int32"])
def test_a_stand_in_has_the_key_of_a_cupy_array(dtype):
    library, element = object.__new__(CuPyLibrary), numpy_dtype(dtype)
    like = np.empty((3, 5), element).T
    array = mock.Mock(
        dtype=element, shape=like.shape, strides=like.strides, data=mock.Mock(ptr=40, device_id=1)
    )
    assert library.key_of(Description(dtype, (5, 3), (1, 5), 1, 2**80 + 8)) == library.read(array)[0]
