"""`triangle=` and `conjugate=` under autograd and torch.compile."""

import pytest
import torch

import planner

CUTS = {"lower": torch.tril, "upper": torch.triu, None: torch.clone}
SCALED_LOG = planner.Activation(lambda y, scale: scale * torch.log(y))


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in shapes]


def assert_alike(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    (grad,) = leaves(ours.shape, dtype=ours.dtype)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, grad) for result in (ours, theirs)))


@pytest.mark.parametrize("triangle", ["lower", "upper"])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_only_the_triangle_has_gradients(triangle, activation):
    a, b, c, bias, rows, beta = inputs = leaves((2, 5, 3), (3, 4), (5, 4), (4,), (5,), ())
    terms = {"c": c, "bias": bias, "row_scale": rows, "beta": beta}
    theirs = rows[:, None] * a @ b + beta * c + bias
    theirs = getattr(torch.nn.functional, activation)(theirs) if activation else theirs
    ours = planner.matmul(a, b, **terms, activation=activation, triangle=triangle)
    assert_alike(ours, CUTS[triangle](theirs), inputs)


def test_what_lies_beyond_the_triangle_spoils_no_gradient():
    a, scale, beta = inputs = leaves((4, 3), (4,), ())
    x, c = a.exp(), torch.ones(4, 4, dtype=a.dtype)
    ours = planner.matmul(x, x.T, activation=SCALED_LOG, extras=(scale,), triangle="lower")
    assert_alike(ours, (scale * (a.exp() @ a.exp().T).log()).tril(), inputs[:2])
    ours = planner.matmul(a, a.T, c=c + (c * torch.nan).triu(1), beta=beta, triangle="lower")
    assert_alike(ours, (a @ a.T + beta * c).tril(), (a, beta))


@pytest.mark.parametrize(("conjugate", "triangle"), [("a", None), ("b", "upper")])
def test_conjugates_to_the_second_derivative(conjugate, triangle):
    a, b, alpha = inputs = leaves((3, 2), (2, 4), (4,), dtype=torch.complex128)

    def ours(a, b, alpha):
        return planner.matmul(a, b, alpha=alpha, conjugate=conjugate, triangle=triangle)

    theirs = alpha * (a.conj() @ b if conjugate == "a" else a @ b.conj())
    assert_alike(ours(*inputs), CUTS[triangle](theirs), inputs)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


def test_a_lazy_adjoint_that_needs_gradients_is_recognised():
    (a,) = leaves((33, 7), dtype=torch.complex64)
    for _ in range(2):  # The second call expects the gradient.
        ours = planner.matmul(a.mH, a)
        assert torch.equal(ours, ours.mH)
        assert_alike(ours, a.mH @ a, a)


def test_compiled():
    def gram(a, out=None):
        return planner.matmul(a.T, a, conjugate="a", triangle="lower", out=out)

    (a,) = leaves((6, 4), dtype=torch.complex128)
    compiled = torch.compile(gram, backend="aot_eager", fullgraph=True)
    assert_alike(compiled(a), (a.mH @ a).tril(), a)
    with torch.no_grad():
        out = compiled(a, torch.full((4, 4), 7, dtype=a.dtype))
        torch.testing.assert_close(out, (a.mH @ a).tril() + torch.full_like(out, 7).triu(1))
