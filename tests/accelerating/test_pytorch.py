"""PyTorch under `accelerate()`, on CPU tensors with the host route forced."""

import copy
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import planner
from planner.accelerating import referee, torch_kernels
from tests.contracts.accelerated import Accelerated
from tests.support.accelerated import forced, reasons

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

A = torch.arange(9.0).reshape(3, 3)
SQUARE = A @ A


class TestOnTheHost(Accelerated):
    device, backend = "cpu", "host"

    @pytest.mark.parametrize("shapes", [((24, 16), (3, 16, 8)), ((8, 24), (24, 16)), ((3, 8, 16), (16, 24))])
    def test_grouped_mm(self, shapes):
        a, b = (self.random(*shape, dtype=torch.bfloat16).requires_grad_() for shape in shapes)
        ends = torch.tensor([8, 16, 24], dtype=torch.int32)

        def gradient():
            result = torch._grouped_mm(a, b, offs=ends)
            return torch.autograd.grad(result, a, torch.ones_like(result))[0]

        assert self.same(lambda: torch._grouped_mm(a, b, ends)).report().routed == 1
        assert self.same(gradient).report().routed == 2
        assert self.same(lambda: torch._grouped_mm(a, b, ends.long())).report().routed == 0
        assert self.same(lambda: torch._grouped_mm(a[..., 1:], b[..., 1:, :], ends)).report().routed == 0


def state():
    owners = torch, torch.Tensor, torch.linalg, functional, torch._VF
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners], [*sys.meta_path]


def test_stopping_restores_everything_in_any_order():
    forced().stop()  # Its imports may add names.
    before, original = state(), torch.matmul
    first, second = forced(), planner.accelerate()
    kept = torch.matmul
    first.stop()
    first.stop()
    assert torch.matmul is kept is not original
    second.stop()
    assert state() == before
    with pytest.raises(ZeroDivisionError), forced():
        kept(A, A) + 1 // 0
    assert state() == before and torch.equal(kept(A, A), SQUARE)
    assert first.report().rows == second.report().rows == ()


def test_a_graph_that_outlives_it_runs_as_ever():
    w = A.clone().requires_grad_()
    with forced() as acceleration:
        loss = (A @ w).sum()
    loss.backward()
    assert torch.equal(w.grad, A.T @ torch.ones(3, 3)) and acceleration.report().routed == 1


def test_the_report_says_why(monkeypatch):
    monkeypatch.setattr(referee.now, "gpu", None)
    large = torch.zeros(700, 700)
    with planner.accelerate() as acceleration:
        for _ in range(3):
            A @ A
        torch.mm(large, large)
        with mock.patch.object(torch_kernels, "run_with_kernels", side_effect=AssertionError):
            torch.mm(large, large)
        torch.mm(A.long(), A.long())
        np.ones((2, 2)) @ np.ones((2, 2))
    assert str(acceleration.report()).splitlines() == [
        "gemm-planner routed 0 products, and left 6 to their library",
        "        3  Tensor.__matmul__  left: too small to gain",
        "        2  torch.mm           left: it is not on a GPU",
        "        1  torch.mm           left: its type has no faster route",
    ]


def test_a_bad_precision_is_refused_with_nothing_changed():
    original = torch.mm
    with pytest.raises(planner.InvalidProblemError, match="precision"):
        planner.accelerate("fast")
    assert torch.mm is original


def test_our_own_calls_do_not_come_back():
    w = A.clone().requires_grad_()
    with forced() as acceleration:
        planner.einsum("ij,jk", A, w).sum().backward()
    assert acceleration.report().rows == ()


def test_handlers_of_torch_functions_recognise_theirs():
    earlier, seen = {torch.matmul: "matmul", functional.linear: "linear", torch.Tensor.mm: "mm"}, []

    def note(function):
        if function is torch.matmul or function is functional.linear or function is torch.Tensor.mm:
            seen.append(earlier[function])

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            note(function)
            return function(*args, **(kwargs or {}))

    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            note(function)
            return super().__torch_function__(function, types, args, kwargs)

    with forced() as acceleration:
        with Noting():
            torch.matmul(A, A), functional.linear(A, A), A.mm(A)
        tagged = A.as_subclass(Tagged)
        assert type(torch.matmul(A, tagged)) is type(functional.linear(A, A, bias=tagged[0])) is Tagged
    assert seen == ["matmul", "linear", "mm", "matmul", "linear"]
    assert acceleration.report().routed >= 3


def program(x):
    return torch.einsum("ij,jk", torch.matmul(x, x), functional.linear(x, x.T)) + x.mm(x) + x @ x


TOOLS = {
    "compile": lambda: torch.compile(program, backend="aot_eager", fullgraph=True),
    "compile to a plain graph": lambda: torch.compile(program, backend="eager", fullgraph=True),
    "script": lambda: torch.jit.script(program),
    "trace": lambda: torch.jit.trace(program, A, check_trace=False),
    "fx": lambda: torch.fx.symbolic_trace(program),
    "export": lambda: torch.export.export(torch.fx.symbolic_trace(program), (A,)).module(),
    "vmap": lambda: lambda x: torch.func.vmap(program)(x[None])[0],
}


@pytest.mark.parametrize("tool", TOOLS)
def test_compiled_and_transformed_regions_are_left_alone(tool):
    true = program(A)
    with forced() as acceleration:
        made = TOOLS[tool]()
        assert torch.equal(made(A), true)
    assert acceleration.report().routed == 0 and torch.equal(made(A), true)


def test_a_dispatch_mode_sees_every_product():
    w = A.clone().requires_grad_()
    with forced() as acceleration:
        loss = (A @ w).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
            A @ A
    assert counter.get_total_flops() == 2 * 54 and acceleration.report().routed == 1


def test_a_kept_function_is_saved_as_pytorchs_own():
    class Holder:
        original = torch.mm

    with forced():
        Holder.function = torch.mm
        copies = pickle.loads(pickle.dumps(torch.mm)), copy.deepcopy(torch.mm)
        assert torch.equal(Holder().function(A, A), SQUARE) and torch.mm.__name__ == "mm"
    assert all(each is Holder.original for each in copies)


def test_what_is_not_a_dense_product_of_matrices():
    with forced() as acceleration:
        assert torch.equal(A.to_sparse() @ A, SQUARE) and torch.equal(
            A @ A[0], SQUARE.new_tensor([5, 14, 23])
        )
        assert (A.to("meta") @ A.to("meta")).is_meta and torch.equal(torch.mm(input=A, mat2=A), SQUARE)
    assert acceleration.report().routed == 0 and acceleration.report().declined == 4


def test_deterministic_algorithms_are_left_alone():
    torch.use_deterministic_algorithms(True)
    try:
        with forced() as acceleration:
            A @ A
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" in reasons(acceleration)
