"""The one formula: its slopes, and that a backend refuses an operand that it does not declare."""

import numpy as np
import pytest
import torch

from dsl_kernels.formula import ACTIVATION_NAMES, ACTIVATIONS, with_slopes
from planner import Spec
from planner.backends.host import ARITHMETIC
from planner.checking.calls import Options
from planner.running.plans import plan_gathered

F = torch.nn.functional
IN_PYTORCH = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
}


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_values_and_slopes_are_pytorchs(name):
    x = np.array([-800, -30, -3, -0.5, 0, 1e-9, 0.7, 4, 90, 800])
    halves = [x, x[::-1] + 1][: ACTIVATIONS[name].halves]
    leaves = [torch.tensor(half, requires_grad=True) for half in halves]
    expected = IN_PYTORCH[name](*leaves)
    with np.errstate(over="ignore"):
        value, slopes = with_slopes(ARITHMETIC, name, halves)
    np.testing.assert_allclose(value, expected.detach(), rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(slopes, torch.stack(torch.autograd.grad(expected.sum(), leaves)), 1e-13, 1e-14)


@pytest.mark.parametrize(("target", "routes"), [("h100", {"cutlass", "gather"}), ("a100", {"gather"})])
def test_only_backends_that_declare_an_index_are_weighed(target, routes):
    plan = plan_gathered(Spec((64, 256), "float16"), Spec((8, 256, 512), "float16"), 256, Options(), target)
    assert {candidate.backend.name for candidate in plan.estimates} == routes
    assert plan.explain().count("it does not take index") == 4
