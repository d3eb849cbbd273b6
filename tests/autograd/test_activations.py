"""The gradients of traced activations and their extras, on the host."""

from functools import partial

import pytest
import torch

import planner
from tests.contracts import activations
from tests.contracts.activations import GATES, MIXED, assert_same_training

compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)


@GATES
def test_a_product(gate):
    activations.verify_product_training(gate, torch.float64, "cpu", 1e-12)


@GATES
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 4e-3)], ids=str)
def test_a_layer(gate, dtype, tolerance):
    activations.verify_layer(gate, 9, dtype, "cpu", tolerance)


def test_under_torch_compile():
    activations.verify_product_training("interleaved", torch.float64, "cpu", 1e-12, compiled)
    activations.verify_layer("halves", 9, torch.float64, "cpu", 1e-12, compiled)


def test_a_compiled_program_follows_a_new_activation_and_a_new_number():
    x = torch.ones(1, 1, requires_grad=True)
    run = compiled(lambda activation, s: planner.matmul(x, x, activation=activation, extras=(s,)))
    times, plus = planner.Activation(lambda y, s: y * s), planner.Activation(lambda y, s: y + s)
    assert [run(*given).item() for given in [(times, 2.0), (times, 3.0), (plus, 3.0), (plus, 5)]] == [
        2,
        3,
        4,
        6,
    ]


def leaves_of(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        n: torch.randn(s, dtype=torch.float64, generator=generator).requires_grad_()
        for n, s in shapes.items()
    }


@GATES
def test_rows_that_no_group_owns_stay_zero_and_give_no_gradient(gate):
    bounds, activation = [1, 4, 4, 7], MIXED[gate].traced

    def ours(a, b, matrix, row, column):
        return planner.grouped_matmul(a, b, bounds, activation=activation, extras=(matrix, row, column, 2))

    def theirs(a, b, matrix, row, column):
        parts = (
            MIXED[gate](a[rows] @ b[group], matrix[rows], row[rows], column[group], 2)
            for group, rows in enumerate(map(slice, bounds, bounds[1:]))
        )
        return torch.nn.functional.pad(torch.cat(list(parts)), (0, 0, 1, 2))

    leaves = leaves_of(a=(9, 3), b=(3, 3, 8 if gate else 4), matrix=(9, 4), row=(9, 1), column=(3, 1, 4))
    assert_same_training(ours, theirs, leaves, 1e-12)


def test_a_slope_that_is_infinite_at_zero_does_not_leak_from_unowned_columns():
    root = planner.Activation(lambda y, s: (y * y).sqrt().log() * s)

    def ours(a, b, bias, s):
        return planner.grouped_matmul(a, b, [1, 4], bias=bias, activation=root, extras=(s,))

    def theirs(a, b, bias, s):
        return torch.nn.functional.pad((a[0] @ b[:, 1:4] + bias[1:4]).abs().log() * s, (1, 1))

    assert_same_training(ours, theirs, leaves_of(a=(1, 2, 3), b=(3, 5), bias=(5,), s=(2, 1)), 1e-12)


def test_a_list():
    scaled = planner.Activation(lambda y, s, t: y.sin() * s + t)

    def ours(a, b, s, t):
        return torch.cat(planner.grouped_matmul([a, a], [b, b], activation=scaled, extras=([s, t], [1, 2.0])))

    def theirs(a, b, s, t):
        return torch.cat([(a @ b).sin() * s + 1, (a @ b).sin() * t + 2])

    assert_same_training(ours, theirs, leaves_of(a=(2, 3), b=(3, 4), s=(4,), t=(2, 1)), 1e-12)


def test_a_layer_that_was_traced_without_gradients_has_them():
    def traced(function):
        class Layer(torch.nn.Module):
            def forward(self, given):
                return function(**given)

        def run(**given):
            with torch.no_grad():
                program = torch.export.export(Layer(), ({name: x.detach() for name, x in given.items()},))
            return program.module()(given)

        return run

    activations.verify_layer("interleaved", 9, torch.float64, "cpu", 1e-12, traced)


def test_a_bad_extra_is_refused_in_training_too():
    x, scaled = torch.ones(2, 2, requires_grad=True), planner.Activation(lambda y, s: y * s)
    planner.matmul(x, x, activation=scaled, extras=(torch.ones(2),))
    with pytest.raises(planner.InvalidProblemError, match=r"extras\[0\] has shape \(3,\)"):
        planner.matmul(x, x, activation=scaled, extras=(torch.ones(3),))
