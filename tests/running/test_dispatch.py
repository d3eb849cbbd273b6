"""The plan cache, and arguments that must become arrays before a backend sees them."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import planner
from planner import arrays
from planner.running import dispatch
from planner.running.products import dispatcher_for
from tests.support.foreign import Producer
from tests.support.pretended_gpu import Array, pretended_gpu

SQUARE = np.arange(16.0).reshape(4, 4)


def test_the_cache_stays_bounded_and_right_under_threads(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_LAUNCHES", 8)

    def product(rows):
        return (planner.matmul(np.full((rows, 4), rows, float), SQUARE) == rows * SQUARE.sum(0)).all()

    def bind_together(*arguments):
        all_have_missed.wait()
        return bind(*arguments)

    all_have_missed, bind = threading.Barrier(4, timeout=60), dispatch.Dispatcher._bind
    monkeypatch.setattr(dispatch.Dispatcher, "_bind", bind_together)
    with ThreadPoolExecutor(4) as pool:
        for rows in ([1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 13, 13, 13]):
            assert all(list(pool.map(product, rows)))
    assert len(dispatcher_for(False, None, None, None, "auto", False).launches) == 8


def test_scalars_that_change_the_epilogue_do_not_share_a_launch():
    poison = np.full((4, 4), np.nan)
    plan = planner.plan(SQUARE, SQUARE, c=SQUARE)
    for alpha, beta in [(1.0, 1.0), (2.0, 1.0), (1, 3), (np.float32(0.5), 0), (1.0, 0.0), (3, 1)]:
        result = plan(SQUARE, SQUARE, c=SQUARE if beta else poison, alpha=alpha, beta=beta)
        np.testing.assert_array_equal(result, alpha * SQUARE @ SQUARE + beta * SQUARE)


def test_last_run_belongs_to_the_thread():
    plan, seen = planner.plan(SQUARE, SQUARE), []
    plan(SQUARE, SQUARE)
    thread = threading.Thread(target=lambda: seen.append(plan.last_run))
    thread.start()
    thread.join()
    assert seen == [None] and plan.last_run["backend"] == "host"


def test_irregular_numpy_arrays():
    records = np.zeros((4, 4), [("flag", "int8"), ("value", "float64")])
    records["value"] = SQUARE
    for a in (records["value"], SQUARE.astype(">f8")):
        np.testing.assert_array_equal(planner.matmul(a, SQUARE), SQUARE @ SQUARE)
        assert planner.matmul(SQUARE, SQUARE, c=a, out=a) is a
        np.testing.assert_array_equal(a, SQUARE @ SQUARE + SQUARE)
    assert not records["flag"].any()


def test_a_dlpack_producer_joins_the_library_of_the_other_arrays():
    for b in (SQUARE, torch.tensor(SQUARE)):
        result = planner.matmul(Producer(SQUARE), b)
        assert type(result) is type(b)
        np.testing.assert_array_equal(result, SQUARE @ SQUARE)
    with pytest.raises(planner.InvalidProblemError, match="out is a Producer"):
        planner.matmul(SQUARE, SQUARE, out=Producer(SQUARE.copy()))


def test_conjugated_and_negated_tensors_are_read_by_their_values():
    z = torch.tensor(SQUARE + 1j * SQUARE.T)
    for a in (z, z.conj(), z.mH, z.imag, z.conj().imag):
        assert torch.equal(planner.matmul(a, a), a @ a)
    assert "conjugated" in planner.plan(z.mH, z).explain()
    with pytest.raises(planner.InvalidProblemError, match="conjugated"):
        planner.matmul(z, z, out=z.clone().conj())


def test_tensors_are_recognised_only_if_they_can_share_a_launch():
    a, b, out = (torch.ones(4, 4) for _ in range(3))
    addresses = arrays.library_of(a).recogniser(a, b, out)
    assert addresses(b, out, a) == (b.data_ptr(), out.data_ptr(), a.data_ptr())
    unlike = [
        a.T,
        a[:2],
        a.double(),
        a.to("meta"),
        a.clone().requires_grad_(),
        a._neg_view(),
        a.numpy(),
        None,
    ]
    assert not any(addresses(other, b, out) for other in unlike)


def test_a_plan_never_drops_the_graph():
    weight = torch.tensor(SQUARE, requires_grad=True)
    plan = planner.plan(weight, weight)
    with torch.no_grad():
        assert torch.equal(plan(weight, weight), weight @ weight)
    with pytest.raises(planner.UnsupportedError, match="gradients"):
        plan(weight, weight)


def test_autograd_notices_that_out_overwrote_a_saved_tensor():
    weight, saved = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)
    loss = (weight * saved).sum()
    planner.matmul(torch.ones(4, 4), torch.ones(4, 4), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("tensor", [torch.eye(4).to_sparse(), torch.empty(4, 4, device="meta")])
def test_a_plan_refuses_tensors_without_plain_memory(tensor):
    dense = torch.ones(4, 4)
    plan = planner.plan(dense, dense)
    plan(dense, dense)
    with pytest.raises(planner.UnsupportedError, match=r"^b is"):
        plan(dense, tensor)


@pytest.mark.parametrize("option", ["activation", "out_dtype", "precision", "backend"])
def test_an_unhashable_option_is_named(option):
    with pytest.raises(planner.InvalidProblemError, match=option):
        planner.matmul(SQUARE, SQUARE, **{option: ["relu"]})


def test_the_ozaki_class_is_no_backend():
    with pytest.raises(planner.InvalidProblemError, match=r"Ozaki\(\.\.\.\)"):
        planner.matmul(SQUARE, SQUARE, backend=planner.Ozaki)


def test_no_groups_and_no_members():
    out = np.full((4, 4), np.nan)
    assert not planner.grouped_matmul(SQUARE, np.empty((0, 4, 4)), [0], bias=SQUARE[0], out=out).any()
    assert planner.grouped_matmul([], []) == []


def test_a_model_that_holds_a_plan_can_be_copied():
    model = copy.deepcopy({"plan": planner.plan(SQUARE, SQUARE)})
    assert isinstance(model["plan"], planner.Plan)
    assert (model["plan"](SQUARE, SQUARE) == SQUARE @ SQUARE).all()


def test_the_ozaki_class_is_not_taken_for_its_options():
    with pytest.raises(planner.InvalidProblemError, match=r"planner.Ozaki\(...\)"):
        planner.matmul(SQUARE, SQUARE, backend=planner.Ozaki)


def test_max_sms_may_be_a_numpy_integer():
    assert "(100 of 132 SMs)" in planner.plan(SQUARE, SQUARE, target="h100", max_sms=np.int64(100)).explain()


def test_a_kernel_is_given_no_address_after_the_last_that_it_uses():
    a, b, out, bias = Array((512, 512)), Array((512, 512)), Array((512, 512)), Array((512,))
    with pretended_gpu() as launched:
        plan = planner.plan(a, b, backend="cutlass")
        for _ in range(4):
            plan(a, b, out=out)
        plan.bind(a, b, out=out)()
        plan(a, b, out=out, alpha=1)
        planner.matmul(a, b, bias=bias, out=out, backend="cutlass")
    plain, scalars = (a.address, b.address, out.address), (0, 0, 1.0, 1.0, 0)
    expected = [(*plain, *scalars)] * 6 + [(*plain, 0, bias.address, *scalars)]
    assert [launch.arguments[1:] for launch in launched] == expected
    assert [launch.kernel.spec.slots for launch in launched] == [3] * 6 + [5]
