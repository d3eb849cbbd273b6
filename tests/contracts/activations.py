"""What a traced activation means, on any route. The reference runs the user's own function in float64."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy import special

import planner
from tests.support.arrays import ROWS, Guarded, put
from tests.support.elements import Values, dtype_of, roundoff, widen


class Written(NamedTuple):
    function: object
    gate: str | None = None

    @property
    def traced(self):
        return planner.Activation(self.function, gate=self.gate)

    def __call__(self, y, *extras):
        half = y.shape[-1] // 2
        gates = {"halves": (y[..., :half], y[..., half:]), "interleaved": (y[..., ::2], y[..., 1::2])}
        return self.function(*gates.get(self.gate, (y,)), *extras)


def _mixed(y, matrix, row, column, number):
    """Every extra plays another part, and zero does not stay zero."""
    return torch.tanh(y * number + row) * matrix + torch.cos(column - y)


def _clamped(gate, up, matrix, row, column, number):
    gate, up = gate.clamp(max=2.1), up.clamp(-1.6, 1.6)
    return (up + column) * gate * torch.sigmoid(gate * number) + matrix * row


MIXED = {None: Written(_mixed), **{gate: Written(_clamped, gate) for gate in ("halves", "interleaved")}}
GATES = pytest.mark.parametrize("gate", MIXED)


def every_function(y, z):
    """Each row of the table of functions, each near 1 in size."""
    size = np.abs(y) + 0.25
    terms = (
        y / size - np.floor(z) + np.rint(z * 2) + size**z + np.sqrt(size) + np.exp(-size) + np.expm1(-size),
        np.log(size) + np.log1p(size) + special.expit(y) + np.tanh(y) + special.erf(y) + special.erfc(y),
        np.sin(y * 50) + np.cos(z * 1024) + np.arctan(y) + np.maximum(y, z) - np.minimum(y, -z),
        np.where((y < z) & ~(z <= 0) | (y == 0), np.clip(y, -0.5, 0.5), np.minimum(z, np.inf)),
    )
    return sum(terms)


def as_tensors(*values):
    return [torch.tensor(widen(value)) for value in values]


def assert_close(found, expected, dtype):
    """The sums are exact, so only the epilogue and the last rounding err."""
    arithmetic = 1e-13 if dtype == "float64" else 2e-5
    np.testing.assert_allclose(
        widen(found), expected, rtol=roundoff(dtype_of(dtype)) + arithmetic, atol=arithmetic, equal_nan=False
    )


def exact_operands(values, a, b, dtype):
    """Their products are small multiples of 1/8, in any order of summing."""
    return values.small_integers(a, dtype), (widen(values.small_integers(b, dtype)) / 8).astype(
        dtype_of(dtype)
    )


def mixed_extras(values, shape, dtype):
    *batch, m, n = shape
    row, column = values.random((m, 1), "float32"), values.random((*batch, 1, n), "float16")
    return values.random((m, n), dtype), row, column, -1.25


def placed(library, extras):
    return tuple(put(library, x) if isinstance(x, np.ndarray) else x for x in extras)


def best(plan, *words, without="no such word"):
    """The plan on its best candidate that is described by these words."""
    described = ((each, str((each.config, each.notes))) for each in plan.estimates)
    fitting = (
        each for each, text in described if all(word in text for word in words) and without not in text
    )
    return plan.with_candidate(next(fitting))


def verify_dense(library, backend, gate, dtype, sizes, *words, batch=(), layout=ROWS, **choice):
    """With c, a bias and each kind of extra. `sizes` are the result's m and n, and k."""
    (m, n, k), values, written = sizes, Values(), MIXED[gate]
    wide = 2 * n if gate else n
    a, b = exact_operands(values, (*batch, m, k), (*batch, k, wide), dtype)
    c, bias = values.random((m, wide), dtype), values.random(wide, dtype)
    extras = mixed_extras(values, (*batch, m, n), dtype)
    out = Guarded(library, (*batch, m, n), dtype_of(dtype))
    given = {"c": put(library, c), "bias": put(library, bias), "extras": placed(library, extras)}
    operands = put(library, a), put(library, b, layout)
    plan = planner.plan(*operands, **given, out=out.array, activation=written.traced, backend=backend)
    best(plan, *words, **choice)(*operands, **given, out=out.array)
    y = widen(a) @ widen(b) + widen(c) + widen(bias)
    assert_close(out.read(), written(*as_tensors(y, *extras)).numpy(), dtype)
    assert not out.stray_bytes(writable=True).size


def verify_ragged_rows(library, backend, gate, dtype, sizes, *words, layout=ROWS, **choice):
    """One extra has a row for each group. The rows that no group owns are zero."""
    (m, n, k), values, written = sizes, Values(), MIXED[gate]
    bounds, wide = np.array([2, 9, 9, m - 5], np.int32), 2 * n if gate else n
    a, b = exact_operands(values, (m, k), (3, k, wide), dtype)
    bias, (matrix, row, _, number) = values.random((3, wide), dtype), mixed_extras(values, (m, n), dtype)
    extras = matrix, row, values.random((3, 1, n), dtype), number
    out = Guarded(library, (m, n), dtype_of(dtype))
    operands = put(library, a), put(library, b, layout), put(library, bounds)
    given = {"bias": put(library, bias), "extras": placed(library, extras), "out": out.array}
    plan = planner.plan_grouped(*operands, **given, activation=written.traced, backend=backend)
    best(plan, *words, **choice)(*operands, **given)
    expected = np.zeros((m, n))
    for group, rows in enumerate(map(slice, bounds, bounds[1:])):
        y = widen(a[rows]) @ widen(b[group]) + widen(bias[group])
        expected[rows] = written(*as_tensors(y, matrix[rows], row[rows], extras[2][group], number))
    assert_close(out.read(), expected, dtype)
    assert not out.stray_bytes(writable=True).size


def verify_list(library, backend, gate, dtype):
    """An extra is a list with an entry for each member, or serves them all."""
    values, written, rows, n = Values(), MIXED[gate], (3, 0, 70), 24
    pairs = [exact_operands(values, (m, 16), (16, 2 * n if gate else n), dtype) for m in rows]
    matrices, by_row, _, _ = zip(*(mixed_extras(values, (m, n), dtype) for m in rows), strict=True)
    column, numbers = values.random(n, "float32"), [0.5, 1, -2.0]
    a, b, *extras = (list(placed(library, each)) for each in (*zip(*pairs, strict=True), matrices, by_row))
    extras += [put(library, column), numbers]
    found = planner.grouped_matmul(a, b, activation=written.traced, extras=extras, backend=backend)
    for result, (a, b), matrix, row, number in zip(found, pairs, matrices, by_row, numbers, strict=True):
        expected = written(*as_tensors(widen(a) @ widen(b), matrix, row, column, number))
        assert_close(library.read(result), expected.numpy(), dtype)


def verify_every_function(library, backend, dtype, *words):
    values = Values()
    (a, b), z = exact_operands(values, (64, 2, 16), (64, 16, 8), dtype), values.random((64, 2, 8), "bfloat16")
    z = z.astype(dtype)
    z[0, 0] = np.nan
    operands, extras = (put(library, a), put(library, b)), (put(library, z),)
    activation = planner.Activation(every_function)
    plan = planner.plan(*operands, activation=activation, extras=extras, backend=backend)
    found = library.read(best(plan, *words)(*operands, extras=extras))
    tolerance = 1e-12 if dtype == "float64" else 2e-5
    expected = every_function(widen(a) @ widen(b), widen(z))
    np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=True)


def layer_tensors(gate, tokens, dtype, device, is_linear=True, hidden=32, inner=16, experts=3):
    """Leaves for `moe`, with an extra of each shape; and the ids, of which some drop their slots."""
    generator, wide = torch.Generator().manual_seed(0), 2 * inner if gate else inner
    shapes = {
        "x": (tokens, hidden),
        "w_in": (experts, wide, hidden) if is_linear else (experts, hidden, wide),
        "w_out": (experts, hidden, inner) if is_linear else (experts, inner, hidden),
        "expert_weights": (tokens, 2),
        "bias_in": (experts, wide),
        "matrix": (experts, inner),
        "row": (experts, 1),
        "column": (inner,),
    }
    leaves = {}
    for name, shape in shapes.items():
        values = torch.randint(-2, 3, shape, generator=generator) / (8 if "w_" in name else 2)
        leaves[name] = (
            (values.mT if is_linear and "w_" in name else values).to(device, dtype).requires_grad_()
        )
    ids = torch.randint(0, experts, (tokens, 2), generator=generator)
    ids[-1, -1] = -1
    return leaves, ids.to(device)


def fused_layer(activation, ids, matrix, row, column, **arrays):
    return planner.moe(expert_ids=ids, activation=activation, extras=(matrix, row, column, 1.25), **arrays)


def plain_layer(written, ids, x, w_in, w_out, expert_weights, bias_in, matrix, row, column):
    y = torch.einsum("th,tkhi->tki", x, w_in[ids]) + bias_in[ids]
    hidden = written(y, matrix[ids], row[ids], column, 1.25)
    return torch.einsum("tki,tkih,tk->th", hidden, w_out[ids], expert_weights * (ids >= 0))


def assert_same_training(ours, theirs, leaves, tolerance):
    """Results and gradients, beside float64 autograd's, relative to the largest of each."""
    exact = {name: leaf.detach().double().cpu().requires_grad_() for name, leaf in leaves.items()}
    found, expected = ours(**leaves), theirs(**exact)
    grad = torch.randint(-2, 3, expected.shape, generator=torch.Generator().manual_seed(1)) / 2
    with torch.no_grad():
        inferred = ours(**leaves)
    found = inferred, found, *torch.autograd.grad(found, list(leaves.values()), grad.to(found))
    expected = expected, expected, *torch.autograd.grad(expected, list(exact.values()), grad.double())
    for name, x, y in zip(("inference", "result", *leaves), found, expected, strict=True):
        assert x.shape == y.shape, name
        assert ((x.double().cpu() - y).abs() <= tolerance * y.abs().max()).all(), name


def verify_layer(gate, tokens, dtype, device, tolerance, wrap=lambda function: function, **sizes):
    leaves, ids = layer_tensors(gate, tokens, dtype, device, **sizes)
    activation = MIXED[gate].traced
    assert_same_training(
        wrap(lambda **given: fused_layer(activation, ids, **given)),
        lambda **given: plain_layer(MIXED[gate], ids.cpu(), **given),
        leaves,
        tolerance,
    )


def verify_product_training(gate, dtype, device, tolerance, wrap=lambda function: function):
    generator, activation = torch.Generator().manual_seed(0), MIXED[gate].traced
    wide = 48 if gate else 24
    shapes = {
        "a": (2, 9, 16),
        "b": (16, wide),
        "bias": (wide,),
        "matrix": (9, 24),
        "row": (2, 9, 1),
        "one": (),
    }
    leaves = {
        name: (torch.randint(1 if name == "one" else -2, 3, shape, generator=generator) / 4).to(device, dtype)
        for name, shape in shapes.items()
    }
    assert_same_training(
        wrap(
            lambda a, b, bias, matrix, row, one: planner.matmul(
                a, b, bias=bias, activation=activation, extras=(matrix, row, 0.75, one)
            )
        ),
        lambda a, b, bias, matrix, row, one: MIXED[gate](a @ b + bias, matrix, row, 0.75, one),
        {name: leaf.requires_grad_() for name, leaf in leaves.items()},
        tolerance,
    )
