"""What the operators promise beyond the table in test_modes.py."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import planner
from planner import InvalidProblemError, UnsupportedError, arrays, jagged
from planner.running.dispatch import Dispatcher
from tests.contracts.float16 import Float16OnTheHost
from tests.support.autograd import assert_close, moe_arguments, normal, reference_moe

ROOT = Path(__file__).parents[2]


@pytest.fixture
def device():
    return "cpu"


class TestFloat16(Float16OnTheHost):
    pass


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def ones(*shape, **options):
    return torch.ones(shape, **options)


INDICES = {"dtype": torch.int64}


@pytest.mark.parametrize("kind", ["real", "meta", "fake"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: planner.matmul(ones(2, 3), ones(5, 2)), "the summed axes"),
        (lambda: planner.matmul(ones(2, 2, 3), ones(3, 3, 2)), "batch axes"),
        (lambda: planner.matmul(ones(), ones(1)), "at least one axis"),
        (lambda: planner.matmul(ones(2, 3), ones(3, 2).to(torch.int8)), "one type"),
        (lambda: planner.matmul(ones(2, 3), ones(3, 2), bias=ones(3)), "bias has shape"),
        (lambda: planner.matmul(ones(2, 3), ones(3, 3), activation="swiglu"), "N must be even"),
        (lambda: planner.matmul(ones(2, 3), ones(3, 2), alpha=1j), "complex"),
        (lambda: planner.matmul(ones(2, 3), ones(3, 2), backend="none"), "backend"),
        (lambda: planner.matmul(ones(2, 3), ones(3, 2), out=ones(1, 2, 2)), "out has shape"),
        (lambda: planner.grouped_matmul(ones(2, 3), ones(2, 3, 2), [0, 2]), "2 groups"),
        (lambda: planner.grouped_matmul(ones(2, 3), ones(1, 3, 2), ones(2)), "int32 or int64"),
        (lambda: planner.grouped_matmul([ones(1, 2, 3)], [ones(3, 2)]), "2-D matrices"),
        (lambda: planner.grouped_matmul(*[[ones(2, 2), ones(2, 2).half()]] * 2), "list of one type"),
        (lambda: planner.grouped_matmul(*[[ones(2, 2)] * 2] * 2, out=[ones(2, 2)] * 2), "overlap"),
        (lambda: planner.embedding(ones(2, 3), ones(2)), "indices has type"),
        (lambda: planner.embedding_backward(ones(2, 4), ones(2, 3), ones(2, **INDICES)), "grad has shape"),
        (
            lambda: planner.embedding_bag_backward(ones(3, 3), ones(2, 3), ones(2, 2, **INDICES), None),
            "grad has",
        ),
        (lambda: planner.moe(ones(2, 3), *[ones(1, 3, 3)] * 2, ones(2, 1, **INDICES), ones(2, 1)), "columns"),
        (lambda: jagged.jagged_softmax(ones(2, 3, 4), [0, 2]), "x has shape"),
    ],
)
def test_tensors_without_data_are_checked_as_real_ones_are(call, message, kind):
    mode = {"real": contextlib.nullcontext, "meta": lambda: torch.device("meta"), "fake": FakeTensorMode}[
        kind
    ]
    with mode(), pytest.raises(InvalidProblemError, match=message):
        call()


def test_a_weight_that_was_freed_before_the_backward_pass():
    a, flat = ones(2, 3, requires_grad=True), ones(70)
    out = planner.matmul(a, flat[64:].view(3, 2))
    flat.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedError, match="saved for the backward pass has no memory"):
        out.sum().backward()


def test_a_zero_tensor_is_read_as_zeros():
    zeros = torch._efficientzerotensor(3, 3)[1:]
    assert not planner.matmul(zeros, ones(3, 3)).any()
    assert not planner.embedding_backward(zeros, ones(4, 3), ones(2, **INDICES)).any()


def test_skipped_indices_are_skipped_in_the_backward_pass_too():
    weight, indices = ones(2, 1, requires_grad=True), torch.tensor([[1, 5]])
    planner.embedding(weight, indices, out_of_range="skip").sum().backward()
    planner.embedding_bag(weight, indices, None, out_of_range="skip").sum().backward()
    assert weight.grad.tolist() == [[0], [2]]


def test_a_conjugated_gradient():
    a, b, grad = (normal(shape, torch.complex128, "cpu") for shape in ((4, 3), (2, 3, 5), (4, 5)))
    bias = normal((2, 5), torch.complex128, "cpu")
    ours = planner.grouped_matmul(a, b, [0, 1, 4], bias=bias)
    theirs = torch.cat([a[:1] @ b[0] + bias[0], a[1:] @ b[1] + bias[1]])
    found, true = (torch.autograd.grad(out, (a, b, bias), grad.conj()) for out in (ours, theirs))
    torch.testing.assert_close(found, true)


def test_a_plans_shortcut_declines_what_the_full_path_must_see():
    a, b, flat = ones(4, 4), ones(4, 4, requires_grad=True), ones(80)
    out, seen = flat[64:].view(4, 4), []
    addresses = arrays.library_of(a).recogniser(a, b, out)
    assert addresses(a, b, out) is None
    with torch.no_grad():
        assert addresses(a, b, out)
        with forward_ad.dual_level():
            assert addresses(forward_ad.make_dual(a, a), b, out) is None
        for tracer in make_fx, lambda f: make_fx(f, pre_dispatch=True), torch.func.vmap:
            tracer(lambda x: (seen.append(addresses(a, b, out)), x + 1)[1])(a)
        assert seen == [None] * 3
        flat.untyped_storage().resize_(0)
        assert addresses(a, b, out) is None


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("retains", [False, True])
def test_moe_does_not_read_what_a_failed_backward_pass_overwrote(monkeypatch, hooks, retains):
    arguments = moe_arguments("cpu", torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(*[lambda t: t] * 2) if hooks else contextlib.nullcontext():
        loss = planner.moe(**arguments).sum()

    def run_short(self, given, *others):
        if given[0].ndim == given[1].ndim:  # a weight's gradient
            raise torch.OutOfMemoryError
        return run(self, given, *others)

    run = Dispatcher.run
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(Dispatcher, "run", run_short)
        torch.autograd.grad(loss, arguments["w_out"], retain_graph=retains)
    with contextlib.nullcontext() if retains else pytest.raises(Exception, match="inplace operation"):
        (found,) = torch.autograd.grad(loss, arguments["w_out"])
    if retains:
        (true,) = torch.autograd.grad(reference_moe(**arguments).sum(), arguments["w_out"])
        assert_close(found, true, torch.float64)


def test_autograd_notices_that_a_workspace_was_lent():
    weight, saved = ones(1024, requires_grad=True), ones(1024)
    loss = (weight * saved).sum()
    planner.plan(ones(2, 2), ones(2, 2))(ones(2, 2), ones(2, 2), workspace=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_numpy_boundaries_may_change_before_the_backward_pass(prepare):
    a, offsets = ones(4, 1, requires_grad=True), np.array([0, 3])
    out = prepare(lambda a, offsets: planner.grouped_matmul(a, ones(1, 1, 1), offsets))(a, offsets)
    offsets[1] = 1
    out.sum().backward()
    assert a.grad.flatten().tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("differentiates", [False, True])
@pytest.mark.parametrize("middle", [None, 1.5, "1", [1], 2**70])
def test_a_list_of_boundaries_holds_integers(middle, differentiates):
    x = ones(4, 1, requires_grad=differentiates)
    with pytest.raises(InvalidProblemError, match="flat list of integers"):
        planner.grouped_matmul(x, ones(2, 1, 1), [0, middle, 4])
    with pytest.raises(InvalidProblemError, match="flat list of integers"):
        jagged.jagged_softmax(x, [0, middle, 4])


def test_a_call_with_gradients_is_planned_once(monkeypatch):
    def record(self, checked, *others):
        bound.append(checked.problem.activation)
        return bind(self, checked, *others)

    bound, bind = [], Dispatcher._bind
    monkeypatch.setattr(Dispatcher, "_bind", record)
    planner.matmul(ones(2, 3, requires_grad=True), ones(3, 4), activation="gelu")
    assert bound == [None]


def test_a_compiled_list_reads_its_operands_before_it_writes():
    a, b, last = ones(2, 2), ones(2, 2), ones(2, 2)
    compiled(lambda: planner.grouped_matmul([a, a], [a, b], out=[b, last]))()
    assert (b == 2).all() and (last == 2).all()


def test_a_list_writes_nothing_if_a_later_member_is_refused():
    a, outs = ones(2, 2), [torch.zeros(2, 2), torch.zeros(2, 2)]
    with pytest.raises(UnsupportedError, match="out was given"):
        planner.grouped_matmul([a, ones(2, 2, requires_grad=True)], [a, a], out=outs)
    assert not any(out.any() for out in outs)


def test_numpy_numbers_under_the_compiler():
    def scaled(a):
        return planner.matmul(a, a, c=a, alpha=1 / np.sqrt(a.shape[1]), beta=np.float32(3))

    a = ones(4, 4, requires_grad=True)
    out = compiled(scaled)(a)
    assert (out == 5).all() and (torch.autograd.grad(out.sum(), a)[0] == 7).all()


def test_a_prepared_operand_keeps_its_side_with_gradients():
    with pytest.raises(InvalidProblemError, match="prepared with side='a'"):
        planner.matmul(ones(2, 2, requires_grad=True), planner.prepare(ones(2, 2), "a"))


def test_prepared_operands_are_cast_by_autocast():
    a, b = (planner.prepare(ones(2, 2), side) for side in "ab")
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(planner.matmul(a, b), 2 * ones(2, 2).bfloat16())


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_only_operators_that_read_the_host_are_kept_out_of_cuda_graphs(where):
    def step(a, b, bias, offsets):
        out = jagged.jagged_softmax(planner.grouped_matmul(a, b, offsets, bias=bias), offsets)
        return torch.autograd.grad(out.sum(), (a, bias))

    tensors = [ones(*shape, device="meta", requires_grad=True) for shape in ((4, 3), (2, 3, 5), (2, 5))]
    graph = make_fx(step)(*tensors, torch.tensor([0, 1, 4], device=where)).graph
    ours = [node for node in graph.nodes if getattr(node.target, "namespace", None) == "planner"]
    readers = [node for node in ours if any(getattr(x, "name", "") == "offsets_1" for x in node.args)]
    unsafe = [node for node in ours if torch.Tag.cudagraph_unsafe in node.target.tags]
    assert len(readers) == 6 and unsafe == (readers if where == "cpu" else [])


def test_more_batch_entries_than_a_grid_has_rows():
    a, b = normal((70_000, 1, 2), torch.float64, "cpu"), normal((70_000, 2, 2), torch.float64, "cpu")
    found, true = (torch.autograd.grad(f(a, b).square().sum(), (a, b)) for f in (planner.matmul, torch.bmm))
    torch.testing.assert_close(found, true)


def test_the_first_call_is_counted_and_dtensors_are_split_over_two_ranks(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    command = [sys.executable, "-m", "tests.support.two_ranks", (tmp_path / "store").as_uri()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
