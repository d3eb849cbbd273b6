"""Calls that no mode sees leave out PyTorch's dispatcher, and mean the same."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import planner
from planner import InvalidProblemError
from planner.autograd import product_operator
from tests.support.functions import CASES, gradient_for, leaves_of, tensors_of

each_differentiable = pytest.mark.parametrize("name", [n for n, case in CASES.items() if case.differentiable])


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def step(function, tensors):
    out = function(*tensors)
    return [out, *torch.autograd.grad(out, leaves_of(tensors), gradient_for(out))]


def operators_called(monkeypatch):
    called, call = [], torch._ops.OpOverload.__call__

    def record(self, /, *arguments, **keywords):
        called.extend([self] if self.namespace == "planner" else [])
        return call(self, *arguments, **keywords)

    monkeypatch.setattr(torch._ops.OpOverload, "__call__", record)
    return called


@each_differentiable
def test_an_eager_step_calls_no_operator_and_gives_their_bits(name, monkeypatch):
    tensors, called = tensors_of(name), operators_called(monkeypatch)
    eager = step(CASES[name].call, tensors)
    assert not called
    with Watching():
        watched = step(CASES[name].call, tensors)
    assert called
    torch.testing.assert_close(eager, watched, rtol=0, atol=0)


@each_differentiable
def test_checkpointing_gives_the_same_bits(name):
    tensors, call = tensors_of(name), CASES[name].call
    found = step(lambda *given: checkpoint(call, *given, use_reentrant=False), tensors)
    torch.testing.assert_close(found, step(call, tensors), rtol=0, atol=0)


@each_differentiable
def test_a_graph_holds_no_cycle(name):
    tensors = tensors_of(name)
    CASES[name].call(*tensors)
    gc.disable()
    try:
        result = weakref.ref(CASES[name].call(*tensors))
        assert result() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["matmul", "ragged rows", "moe", "embedding", "jagged block_products"])
def test_compiled_autograd_follows_an_eager_forward_pass(name):
    tensors = tensors_of(name)
    _, *true = step(CASES[name].call, tensors)
    out = CASES[name].call(*tensors)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        out.backward(gradient_for(out))
    torch.compiler.reset()
    torch.testing.assert_close([leaf.grad for leaf in leaves_of(tensors)], true)


def bare(a, b, **options):
    """The first of a run of calls with gradients takes the operator's way."""
    planner.matmul(torch.ones(1, 1, requires_grad=True), torch.ones(1, 1))
    return planner.matmul(a, b, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    "shapes", [((3, 4), (4, 2)), ((4,), (4,)), ((2, 1, 3, 4), (3, 4, 2)), ((2, 3, 4), (4,)), ((0, 4), (4, 2))]
)
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_a_bare_product_has_two_derivatives(dtype, shapes, wanted):
    a, b = (torch.randn(s, dtype=dtype, requires_grad=w) for s, w in zip(shapes, wanted, strict=True))
    assert bare(a, b).grad_fn.name() == "planner_matmul_Backward"
    torch.testing.assert_close(bare(a.conj(), b), a.conj() @ b)
    assert torch.autograd.gradcheck(lambda a, b: bare(a.conj(), b), (a, b), fast_mode=True)
    assert torch.autograd.gradgradcheck(bare, (a, b), fast_mode=True)


def test_a_bare_product_serves_what_the_operator_does():
    a, b = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True), torch.ones(3, 4, dtype=torch.bfloat16)
    assert bare(a.to("meta"), b.to("meta")).is_meta
    assert bare(a, b.float()).dtype == torch.float32
    assert bare(a, b, activation="swiglu").shape == (2, 2)
    with pytest.raises(planner.UnsupportedError, match="cannot carry a gradient"):
        bare(a, b, out_dtype="float8_e4m3fn")
    with pytest.raises(planner.UnsupportedError, match="sparse"):
        bare(a, b.to_sparse())
    out = checkpoint(bare, a, b, out_dtype="float32", use_reentrant=False).mul_(2)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        bare(a, b).sum().backward()
    torch.compiler.reset()
    out.sum().backward()
    assert out.dtype == torch.float32 and a.grad.eq(12).all()


def test_a_saved_operand_that_needs_no_gradient_may_not_change():
    a, b = torch.ones(2, 3), torch.ones(3, 4, requires_grad=True)
    out = bare(a, b)
    a += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_an_activation_is_checked_once_for_all_row_counts(monkeypatch):
    b, checked = torch.ones(3, 4, requires_grad=True), []
    planner.matmul(torch.ones(2, 3), b, activation="swiglu")
    with monkeypatch.context() as patch:
        patch.setattr(product_operator, "check", lambda *given: checked.append(given))
        assert planner.matmul(torch.ones(977, 3), b, activation="swiglu").shape == (977, 2)
    assert not checked
    with pytest.raises(InvalidProblemError, match="must be even"):
        planner.matmul(torch.ones(2, 3), b[:, :3], activation="swiglu")
