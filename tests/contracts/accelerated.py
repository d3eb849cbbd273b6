"""PyTorch under `accelerate()`, on any device: all that a program sees is as it would be without."""

import subprocess
import sys
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.accelerated import forced, reasons


def outcome(call):
    """All that a program can see of a call's result, or of its error."""
    try:
        result = call()
    except Exception as error:
        return (type(error), str(error)), []
    kind = (type(result), result.dtype, result.shape, result.stride(), result.is_conj(), result._is_view())
    return (*kind, result.grad_fn and result.grad_fn.name()), [result.detach().clone()]


class Accelerated:
    """A subclass names its `device`, and the `backend` that is forced."""

    def random(self, *shape, dtype=torch.float64):
        generator = torch.Generator().manual_seed(len(shape) + sum(shape))
        values = torch.randint(-4, 5, (*shape, 2), generator=generator).double()
        return (torch.view_as_complex(values) if dtype.is_complex else values[..., 0]).to(self.device, dtype)

    def same(self, call, **tolerances):
        """Returns the acceleration under which the call gave what it gives without."""
        kind, values = outcome(call)
        with forced(self.backend) as acceleration:
            our_kind, our_values = outcome(call)
        assert our_kind == kind, (our_kind, kind)
        torch.testing.assert_close(
            our_values, values, equal_nan=True, **(tolerances or {"rtol": 0, "atol": 0})
        )
        return acceleration

    def test_opinfo_samples(self):
        pytest.importorskip("expecttest")
        command = [sys.executable, "-m", "tests.support.opinfo", self.device, self.backend]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    def test_addmm_takes_an_addend_of_any_shape_that_broadcasts(self):
        zeros = 0 * self.random(2, 2)
        with forced(self.backend) as acceleration:
            assert torch.addmm(zeros.new_tensor([[1], [2]]), zeros, zeros).tolist() == [[1, 1], [2, 2]]
            assert torch.addmm(zeros.new_tensor([1, 2]), zeros, zeros).tolist() == [[1, 2], [1, 2]]
            assert torch.addmm(zeros * torch.nan, zeros, zeros, beta=0).tolist() == [[0, 0], [0, 0]]
        assert acceleration.report().routed == 3

    def test_the_backward_pass_is_routed(self):
        x, w = 1 + 0 * self.random(2, 3), self.random(3, 4).requires_grad_()
        with forced(self.backend) as acceleration:
            (x @ torch.ops.aten.mm(w.new_ones(3, 3).triu().tril(), w)).sum().backward()  # one has no gate
        assert (w.grad == 2).all()
        found = {(row.function, row.calls, row.is_routed) for row in acceleration.report().rows}
        assert found == {("Tensor.__matmul__", 1, True), ("Tensor.__matmul__, backward", 1, True)}
        assert not torch._C._dispatch_tls_is_dispatch_key_included("Negative")

    def test_an_out_that_must_be_resized_is_left_to_pytorch(self):
        a = self.random(2, 2)
        with forced(self.backend) as acceleration:
            torch.mm(a, a, out=(out := a.new_empty(0)))
        assert torch.equal(out, a @ a) and acceleration.report().declined == 1

    def test_in_place_and_out_forms_are_routed(self):
        a, c = self.random(3, 3), self.random(3, 6)
        for call in (
            lambda: c.clone()[:, ::2].addmm_(a, a, alpha=2),
            lambda: torch.mm(a, a, out=a.T.clone()),
        ):
            assert self.same(call).report().routed == 1

    def test_every_thread_is_covered(self):
        a, results = self.random(3, 3), []
        with forced(self.backend) as acceleration:
            thread = threading.Thread(target=lambda: results.append(a @ a))
            thread.start()
            thread.join()
        assert torch.equal(results[0], a @ a) and acceleration.report().routed == 1

    @pytest.mark.parametrize("mode", ["inference", "autocast", "default device", "no_grad"])
    def test_modes(self, mode):
        x, w, bias = (self.random(*shape, dtype=torch.float32) for shape in [(2, 8, 8), (16, 8), (16,)])
        around = {
            "inference": torch.inference_mode,
            "autocast": partial(torch.autocast, self.device, torch.bfloat16),
            "default device": partial(torch.device, self.device),
            "no_grad": torch.no_grad,
        }[mode]

        def call():
            with around():
                return functional.linear(x, w.requires_grad_(), bias)

        assert self.same(call).report().routed == 1

    def test_lazy_tensors(self):
        a = self.random(3, 3, dtype=torch.complex128)
        for call in lambda: a.mH @ a, lambda: a.T @ a, lambda: torch.addmm(a.conj(), a, a.conj(), beta=2j):
            assert self.same(call).report().routed == 1
        assert "negated" in reasons(self.same(lambda: a.conj().imag @ a.real))
        assert torch.equal(a.conj().imag @ a.real, -a.imag @ a.real)

    @pytest.mark.parametrize("forward", [True, False])
    def test_a_checkpoint_may_be_routed_in_one_pass_alone(self, forward):
        def gradient(first=nullcontext, second=nullcontext):
            w = self.random(3, 3).requires_grad_()
            with first():
                loss = checkpoint(
                    lambda x: (x @ w).square() @ w, self.random(2, 3), use_reentrant=False
                ).sum()
            with second():
                return torch.autograd.grad(loss, w)[0]

        on = partial(forced, self.backend)
        assert torch.equal(gradient(on) if forward else gradient(second=on), gradient())
        assert self.same(gradient).report().routed >= 5

    def test_errors_are_pytorchs_own(self):
        a, cube = self.random(3, 3), self.random(2, 3, 3)
        assert self.same(lambda: torch.addmm(a, a, a, alpha=2)).report().routed == 1
        for call in (
            lambda: a @ a.float(),
            lambda: a @ a[:2],
            lambda: torch.mm(cube, a),
            lambda: torch.bmm(cube, cube[:1]),
            lambda: torch.addmm(cube[:1], a, a),
            lambda: torch.addmm(a.float(), a, a),
            lambda: torch.addmm(a[:2], a, a),
            lambda: torch.addmm(a, a, a, alpha=1j),
            lambda: torch.addmm(a.float(), a.float(), a.float(), alpha=1e60),
            lambda: a[0].clone().addmm_(a, a),
            lambda: torch.mm(a, a, out=a.float()),
            lambda: torch.mm(a, a, out=a[0].clone().expand(3, 3)),
            lambda: torch.mm(a.clone().requires_grad_(), a, out=a.clone()),
            lambda: torch.matmul(a),
            lambda: torch.mm(a, None),
            lambda: a @ 2,
        ):
            assert self.same(call).report().routed == 0
