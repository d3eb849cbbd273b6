"""`Plan.check` and `Plan.bind`: on the host, and on a GPU that only notes its launches."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import planner
from planner import InvalidProblemError, UnsupportedError, arrays
from planner.gpu import faults
from tests.support.pretended_gpu import Array, pretended_gpu

torch = pytest.importorskip("torch")


def whole(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype("float32")


@contextmanager
def tensors_on_a_gpu():
    """CPU tensors take the paths of a GPU's."""
    library = arrays.get_torch()
    describe = library.describe
    pretence = {
        "describe": lambda *given: describe(*given)._replace(device=0),
        "current_stream": lambda device: 7,
    }
    with pretended_gpu() as launched, mock.patch.multiple(library, **pretence):
        yield launched


@pytest.fixture(params=["host", "cutlass"])
def bound(request):
    a, b, out = (torch.ones(64, 64, dtype=torch.bfloat16) for _ in range(3))
    if request.param == "host":
        yield planner.plan(a, b, out=out).bind(a, b, out=out), a, out
        return
    with tensors_on_a_gpu():
        yield planner.plan(a, b, out=out, backend="cutlass").bind(a, b, out=out), a, out


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_bound_call_follows_its_arrays_values(convert):
    a, b, bias, out = map(convert, (whole(5, 4), whole(4, 3), whole(3), np.full((5, 3), np.nan, "float32")))
    plan = planner.plan(a, b, bias=bias, alpha=2.0)
    run, allocating = plan.bind(a, b, bias=bias, out=out), plan.bind(a, b, bias=bias, alpha=3.0)
    assert np.isnan(np.asarray(out)).all()
    for _ in range(2):
        a += 1
        assert run() is out and (out == 2 * a @ b + bias).all()
        assert (allocating() == 3 * a @ b + bias).all() and allocating() is not allocating()


def test_lists_boundaries_prepared_operands_and_overlaps_can_be_bound():
    a, b, out = [whole(2, 4), whole(3, 5)], [whole(4, 3), whole(5, 2)], [whole(2, 3), whole(3, 2)]
    expected = [x @ y for x, y in zip(a, b, strict=True)]
    run = planner.plan_grouped(a, b).bind(a, b, out=out)
    a.reverse()
    run().clear()
    assert all(x is y and (x == z).all() for x, y, z in zip(run(), out, expected, strict=True))

    x, w = whole(4, 4), whole(2, 4, 4)
    for ends in ([1, 4], np.array([1, 4])):
        run = planner.plan_grouped(x, w, ends=ends).bind(x, w, ends=ends)
        assert (run() == np.vstack([x[:1] @ w[0], x[1:] @ w[1]])).all()
    ends[0] = 9
    with pytest.raises(InvalidProblemError, match="ends"):
        run()

    assert (planner.plan(x, w[0]).bind(x, planner.prepare(w[0], "b"))() == x @ w[0]).all()
    square = x @ x
    assert (planner.plan(x, x).bind(x, x, out=x)() == square).all()


def test_a_bound_call_keeps_its_arrays_for_as_long_as_it_lives():
    a = whole(4, 4)
    run, held = planner.plan(a, a).bind(a, a), weakref.ref(a)
    del a
    gc.collect()
    assert held() is not None
    del run
    assert held() is None


MOVES = {
    "resized": lambda x: x.resize_(4096, 64),
    "replaced": lambda x: setattr(x, "data", x.clone()),
    "freed": lambda x: x.untyped_storage().resize_(0),
    "transposed": lambda x: x.t_(),
    "cut": lambda x: setattr(x, "data", x[:8]),
}


@pytest.mark.parametrize("move", MOVES)
def test_moved_storage_raises(bound, move):
    run, _, out = bound
    run()
    MOVES[move](out)
    with pytest.raises(InvalidProblemError, match=r"storage of out has moved.*bind again"):
        run()


def test_a_run_counts_as_a_write(bound):
    run, _, out = bound
    saved = (torch.ones_like(out, requires_grad=True) * out).sum()
    assert run() is out
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_pytorch_would_miss_is_refused(bound):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    run, a, out = bound
    for trace in (
        torch.vmap,
        make_fx,
        lambda f: make_fx(f, pre_dispatch=True),
        lambda f: lambda x: torch.jit.trace(f, x),
    ):
        run()
        with pytest.raises(UnsupportedError):
            trace(lambda x: x + run())(a.clone())
    for mode in (FlopCounterMode(display=False), torch.autograd.forward_ad.dual_level()):
        with mode, pytest.raises(UnsupportedError):
            run()
    version = out._version
    assert torch.compile(lambda: run(), backend="eager")() is out and out._version > version
    a.requires_grad_()
    for _ in range(2):
        with pytest.raises(UnsupportedError, match="gradients"):
            run()
        with torch.inference_mode():
            assert run() is out
        with torch.no_grad():
            assert run() is out


@pytest.mark.parametrize(("depth", "beta"), [(64, 0.5), (64, 0.0), (65536, 0.5)])
def test_a_bound_call_launches_what_the_plan_does(depth, beta):
    with pretended_gpu() as launched:
        a, b, out = Array((64, depth)), Array((depth, 64)), Array((64, 64))
        given = {"out": out, "c": out, "beta": beta, "alpha": 3.0}
        plan = planner.plan(a, b, backend="cutlass", **given)
        given["workspace"] = Array((plan.workspace_size,), "uint8") if plan.workspace_size else None
        plan.check(a, b, **given)
        run = plan.bind(a, b, **given)
        assert not launched and plan.last_run is None
        assert run() is out and plan.last_run["backend"] == "cutlass"
        ours = launched.copy()
        plan(a, b, **given)
        assert ours and launched == 2 * ours


def test_a_bound_call_takes_the_current_stream_and_raises_earlier_reports():
    a, out = torch.ones(2, 64, 64, dtype=torch.bfloat16)
    with tensors_on_a_gpu() as launched:
        run = planner.plan(a, a, backend="cutlass").bind(a, a, out=out)
        run()
        assert launched[0].arguments[-1] == 7
        reports = faults.reports_of(0)
        reports.word[0], reports.raise_any = 1, mock.Mock(side_effect=InvalidProblemError("an earlier call"))
        with pytest.raises(InvalidProblemError, match="an earlier call"):
            run()
        assert len(launched) == 1


def bad_calls():
    x, w, out = whole(4, 4), whole(2, 4, 4), whole(4, 4)
    dense, ragged = planner.plan(x, x), planner.plan_grouped(x, w, [0, 1, 4])
    listed, z = planner.plan_grouped([x, x], [x, x]), torch.ones(4, 4, dtype=torch.complex64)
    yield dense, (x[:2], x), {}
    yield dense, (x, "b"), {}
    yield dense, (x, x), {"bias": x[0]}
    yield dense, (x, x), {"out": np.broadcast_to(out, (4, 4))}
    yield dense, (x, x), {"workspace": x.T}
    yield dense, (torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)), {}
    yield planner.plan(z, z), (z, z), {"out": z.clone().conj()}
    yield ragged, (x, w, [0, 3, 2]), {}
    yield listed, ([], []), {}
    yield listed, ([x, x], [x, x]), {"out": [out, out]}


def test_check_and_bind_raise_what_the_call_raises():
    for plan, positional, keywords in bad_calls():
        errors = set()
        for method in (plan.check, plan.bind, plan):
            with pytest.raises(planner.PlannerError) as caught:
                method(*positional, **keywords)
            errors.add(repr(caught.value))
        assert len(errors) == 1


def test_check_refuses_a_small_workspace_and_bind_a_stream():
    with pretended_gpu():
        a, b = Array((64, 65536)), Array((65536, 64))
        plan = planner.plan(a, b, backend="cutlass")
        with pytest.raises(planner.WorkspaceError):
            plan.check(a, b, workspace=Array((256,), "uint8"))
        with pytest.raises(InvalidProblemError, match="current one"):
            plan.bind(a, b, stream=0)
        assert plan.bind(a, b, stream=None)().shape == (64, 64)
