"""Every public function with each kind of gradient that autograd hands on."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from tests.autograd.test_modes import each_differentiable, negated, pytestmark, refused_if  # noqa: F401
from tests.support.autograd import assert_close
from tests.support.functions import CASES, expected, gradient_for, leaves_of, tensors_of


class Handing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out, grad):
        ctx.grad = grad
        return out.sum()

    @staticmethod
    def backward(ctx, _):
        return ctx.grad, None


GRADIENTS = {
    "expanded": lambda grad: grad.flatten()[:1].reshape(()).expand(grad.shape),
    "strided": lambda grad: torch.stack([grad, grad * torch.nan], -1)[..., 0],
    "negated": negated,
    "imaginary part of a conjugate": lambda grad: torch.complex(grad * torch.nan, -grad).conj().imag,
    "zero tensor": lambda grad: torch._efficientzerotensor(grad.shape),
    "sparse": lambda grad: grad.to_sparse(),
    "subclass": AsyncCollectiveTensor,
    "none": lambda grad: None,
}


@each_differentiable
@pytest.mark.parametrize("kind", GRADIENTS)
def test_kinds_of_gradient(name, kind):
    tensors, wide = tensors_of(name), tensors_of(name, dtype=torch.float64)
    out = CASES[name].call(*tensors)
    # PyTorch's own `cat` and `reshape` cannot hand on a sparse one.
    kind = "negated" if kind == "sparse" and name in ("list", "tensordot") else kind
    grad = GRADIENTS[kind](gradient_for(out))
    found = torch.autograd.grad(Handing.apply(out, grad), leaves_of(tensors), materialize_grads=True)
    plain = torch.zeros(out.shape) + (0 if grad is None else grad)
    true = torch.autograd.grad(CASES[name].reference(*wide), leaves_of(wide), plain.double())
    size = max(gradient.abs().max().item() for gradient in (*true, plain))  # Some cancel to zero.
    for actual, wanted in zip(found, true, strict=True):
        torch.testing.assert_close(actual.double() + 0, wanted, rtol=0, atol=4e-6 * size)


@each_differentiable
@pytest.mark.parametrize("batching", ["is_grads_batched", "vmap"])
def test_a_batch_of_gradients(name, batching):
    tensors = tensors_of(name)
    out, leaves = CASES[name].call(*tensors), leaves_of(tensors)
    grads = torch.stack([gradient_for(out), -2 * gradient_for(out)])
    takes_lists = name.startswith(("moe", "jagged", "embedding_bag")) and not name.endswith("bmm")
    with refused_if(takes_lists):
        if batching == "vmap":
            found = torch.func.vmap(lambda grad: torch.autograd.grad(out, leaves, grad))(grads)
        else:
            found = torch.autograd.grad(out, leaves, grads, is_grads_batched=True)
        for actual, true in zip(found, expected(name)[1:], strict=True):
            assert_close(actual, torch.stack([true, -2 * true]), torch.float32, layers=2)


ONLY_FIRST = ("epilogue", "ragged rows", "moe", "embedding", "softmax", "attention", "multiply", "prepend")


@each_differentiable
def test_second_derivatives(name):
    def curvature(function, tensors):
        leaves = leaves_of(tensors)
        gradients = torch.autograd.grad(function(*tensors).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)

    with refused_if(any(word in name for word in (*ONLY_FIRST, "differences", "traced"))):
        found = curvature(CASES[name].call, tensors_of(name))
        true = curvature(CASES[name].reference, tensors_of(name, dtype=torch.float64))
        for actual, wanted in zip(found, true, strict=True):
            assert_close(actual, wanted, torch.float32, layers=4)
