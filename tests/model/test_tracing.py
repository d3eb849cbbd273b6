"""From a user's function to an expression: its values and slopes, and what is refused."""

import math
import operator
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import special

import planner
from dsl_kernels import formula
from dsl_kernels.expressions.expression import Expression
from dsl_kernels.expressions.functions import FUNCTIONS
from planner import Activation, InvalidProblemError, UnsupportedError
from planner.backends import elementwise
from planner.backends.host import ARITHMETIC
from tests.contracts.activations import every_function

F = torch.nn.functional
POINTS = [-30, -6, -3, -1, -0.5, 0, 0.25, 0.5, 1, 2.5, 3, 6, 30]


@np.errstate(all="ignore")
def sloped(function, *inputs, dtype=np.float64):
    """The value, and the slope by each input."""
    arrays, expression = [np.array(x, dtype) for x in inputs], Activation(function).expression
    value, slopes = formula.with_slopes(ARITHMETIC, expression, arrays, range(len(inputs) - 1))
    assert np.array_equal(value, formula.activate(ARITHMETIC, expression, arrays), equal_nan=True)
    return [np.broadcast_to(x, arrays[0].shape) for x in (value, *slopes)]


def by_autograd(function, *inputs):
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    value = function(*leaves) + 0 * sum(leaves)
    return [x.detach().numpy() for x in (value, *torch.autograd.grad(value.sum(), leaves))]


OF_PYTORCH = [
    *(torch.abs, torch.atan, torch.ceil, torch.cos, torch.cosh, torch.erf, torch.erfc, torch.exp, torch.exp2),
    *(torch.expm1, torch.floor, torch.relu, torch.round, torch.sigmoid, torch.sign, torch.sin, torch.sinh),
    *(torch.square, torch.tan, torch.tanh, torch.special.ndtr, torch.special.expit, torch.special.erfc),
    *(F.elu, F.gelu, F.hardtanh, F.leaky_relu, F.logsigmoid, F.mish, F.relu, F.relu6, F.silu, F.softplus),
    *(F.sigmoid, F.tanh, F.hardswish, torch.nn.GELU("tanh"), torch.nn.LeakyReLU(0.3, inplace=False)),
    lambda x: F.softplus(x, beta=2, threshold=4),
    lambda x: F.relu(x * 1, inplace=True).square(),
    lambda x: (x * 1).clamp_(min=0) + x.clamp(-1, 1) + x.clamp(min=None, max=3) + torch.clamp_min(x, 0.5),
    lambda x: (
        torch.maximum(x, torch.zeros_like(x)) + torch.min(x, x * x) + torch.max(x, torch.full_like(x, 1))
    ),
    lambda x: torch.where(x > 0, x, 0.0) + x.where(x != 1, x * 2) + x.masked_fill(x < 0, 4) + (x >= 1) * x,
    lambda x: x**3 + x**0 + 2**x + (x * x + 1) ** -2 + (x * x + 1) ** -0.5 + torch.pow(x * x + 1, 1.3),
    lambda x: (x * x + 1).log() + (x * x + 1).log2() + torch.log10(x * x + 1) + (x * x + 2).rsqrt(),
    lambda x: torch.logaddexp(x, 1 - x) + (x * x + 1).reciprocal() + (x * x).log1p(),
    lambda x: (
        ((x > 0) + (x > 1)) * x
        + ((x > -2) * (x < 2) + (x > 0)) * x
        + torch.maximum(x > 0, x > 1).add(x > 2) * x
    ),
    lambda x: (True & (x > 0)) * x + (False | (x < 1)) * x + ((x > 0) * 1.0 + (x > 1)) * x,
    lambda x: ((x > 0).float() + (x > 1).float() + ((x > 0).to(x.dtype) + (x > 2))) * x,
    lambda x: (x.double() * 2).to(x.dtype).type_as(x) - +x,
    lambda x: x * (x * 2).type_as(x > 0) + x * (x - 1).to((x > 0).dtype) + x * (x + 3).bool(),
    lambda x: (torch.where(x > 1, x > 3, x > -1) + (x > 0)) * x,
    lambda x: (torch.ones_like(x > 0) + (x > 0)) * x + torch.full_like(x > 0, 3) * x,
]


@pytest.mark.parametrize("function", OF_PYTORCH, ids=lambda f: getattr(f, "__name__", type(f).__name__))
def test_values_and_slopes_are_pytorchs_at_kinks_too(function):
    np.testing.assert_allclose(sloped(function, POINTS), by_autograd(function, POINTS), 1e-12, 1e-14)


UNARY = [torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.erf, torch.abs, F.relu, F.silu, F.gelu, F.elu]
UNARY += [F.softplus, torch.atan, operator.neg, lambda x: x * 0.5 - 1, lambda x: x.clamp(-1, 0.5)]
UNARY += [lambda x: (x * x + 1).sqrt(), lambda x: x.abs().log1p(), lambda x: (-x * x).exp(), lambda x: x**2]
BINARY = [operator.add, operator.sub, operator.mul, torch.maximum, torch.minimum, torch.logaddexp]
BINARY += [
    lambda a, b: a / (b * b + 1),
    lambda a, b: torch.where(a < b, a * b, b),
    lambda a, b: a.clamp(min=b),
]
BINARY += [lambda a, b: (a.sigmoid() + 1) ** b.tanh(), lambda a, b: a * ((a > 0) | (b <= -1))]


@pytest.mark.parametrize("seed", range(6))
def test_random_expressions_agree_with_float64_autograd(seed):
    """Through `matmul`. Half of the inputs are whole numbers, so ties and kinks are common."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for _ in range(25):
        steps = [
            (chance.choice(chance.choice([UNARY, BINARY])), chance.random(), chance.random())
            for _ in range(8)
        ]

        def function(y, u, v, steps=steps):
            values = [y, u, v]
            for step, *places in steps:
                given = [values[int(place**0.5 * len(values))] for place in places]
                values.append(step(*given[: 2 if step in BINARY else 1]))
            return values[-1] + values[-2] * 0.5 + (y + u + v) * 0

        leaves = [
            torch.randn(shape, dtype=torch.float64, generator=generator) for shape in [(8, 6), (8, 1), (6,)]
        ]
        for leaf in leaves:
            leaf[::2] = leaf[::2].round()
            leaf.requires_grad_()
        identity = torch.eye(8, dtype=torch.float64)
        found = planner.matmul(identity, leaves[0], activation=Activation(function), extras=leaves[1:])
        expected = function(*leaves)
        pairs = ([x, *torch.autograd.grad(x.sum(), leaves)] for x in (found, expected))
        torch.testing.assert_close(*pairs, rtol=1e-10, atol=1e-10)


def test_the_shared_test_function_uses_the_whole_table():
    used = {step.function for step in formula.ACTIVATIONS[Activation(every_function).expression].steps}
    assert set(FUNCTIONS) - used == {"relu", "one_plus_erf"}  # The named activations have these.


def test_cupys_functions_are_numpys():
    cupy, scipy = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.special")

    def written(xp, special):
        return lambda y: xp.where(y > 0, xp.exp(y), xp.clip(y, -1, 1)) * special.erf(y) * special.expit(y)

    assert Activation(written(cupy, scipy)) == Activation(written(np, special))


@pytest.mark.parametrize(
    ("name", "gate", "function"),
    [
        ("silu", None, lambda y: y * torch.sigmoid(y)),
        ("silu", None, lambda y: y * special.expit(y)),
        ("silu", None, lambda y: y / (1 + np.exp(-y))),
        ("silu", None, F.silu),
        ("relu", None, torch.nn.ReLU()),
        ("gelu_tanh", None, lambda y: F.gelu(y, approximate="tanh")),
        ("swiglu", "halves", lambda gate, up: F.silu(gate) * up),
        ("geglu", "halves", lambda gate, up: F.gelu(gate) * up),
    ],
)
def test_a_function_that_has_a_name_gets_its_kernels(name, gate, function):
    assert Activation(function, gate=gate).expression == name


def test_an_activation_is_a_value():
    first, second = (
        Activation(lambda g, u, s: np.minimum(g, math.inf) * u - -0.0 * s, gate="halves") for _ in "12"
    )
    assert first == second == pickle.loads(pickle.dumps(first)) and hash(first) == hash(second)
    assert Expression.parse(first.expression).text == first.expression


def test_closed_over_numbers_are_in_the_key_of_any_process():
    def scaled(s):
        return Activation(lambda y: s * y)

    one = np.ones((1, 1), np.float32)
    assert [planner.matmul(one, one, activation=scaled(s)).item() for s in (2, 3)] == [2, 3]
    x = planner.Spec((64, 64), "float16")
    plans = (planner.plan(x, x, activation=scaled(s), target="h100", backend="cutlass") for s in (2, 3))
    assert len({repr(plan.candidate.kernels) for plan in plans}) == 2
    program = "import planner; print(planner.Activation(lambda y: 3 * y))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == repr(scaled(3))


def test_a_python_number_does_not_widen_the_arithmetic():
    one, activation = np.ones((1, 1), np.float32), Activation(lambda y, h: (y + 2.0**-30 * h) - y)
    for h in (1.0, np.float64(1), np.ones(1)):
        result = planner.matmul(one, one, activation=activation, extras=(h,))
        assert (result.dtype, result.item()) == (np.float32, 0)


@pytest.mark.parametrize(
    ("function", "at", "slope"),
    [
        (lambda x: np.where(x > 0, x, np.exp(x) - 1), 100, 1),
        (lambda x: np.where(x > 0, np.log(x), x), 0, 1),
        (lambda x: np.where(x > 0, np.sqrt(x), 0) * x + x, -1, 1),
        (lambda x: np.sqrt(np.where(x > 0, x, 0)), -1, 0),
        (lambda x: np.sqrt(np.maximum(x, 0)) + F.relu(x).sqrt() + x.clamp(min=0).sqrt(), -1, 0),
        (lambda x: np.minimum(np.exp(x), 5), 100, 0),
        (F.relu, 0, 0),
        (lambda x: np.maximum(x, 0), 0, 0.5),
        (lambda x: x.clamp(min=0), 0, 1),
        (lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), 0, 0.5),
        (lambda x: F.relu(x) + np.log1p(np.exp(-abs(x))), 0, 0),
        (F.softplus, 90, 1),
        (lambda x: np.log1p(np.exp(x)), 90, 1),
        (lambda x: np.log(1 + np.exp(x)), 90, 1),
        (lambda x: np.exp(x) / (1 + np.exp(x)), 90, 0),
        (lambda x: 1 / (np.exp(-x) + 1), -90, 0),
    ],
)
def test_slopes_in_float32_where_others_went_wrong(function, at, slope):
    assert sloped(function, at, dtype=np.float32)[1] == slope


def test_an_operation_in_place_shows_under_every_name():
    def function(y):
        same, copy = y, +y
        same *= 3
        y.contiguous().add_(2)
        mask = same_mask = y > 0
        mask &= y < 1
        return y + copy + same_mask

    assert sloped(function, 1)[0] == 6


@pytest.mark.parametrize(("function", "slope"), [(np.sinh, np.cosh), (np.cosh, np.sinh)])
def test_hyperbolic_functions_over_their_whole_range(function, slope):
    x = np.array([-np.inf, -89, -1e-20, 0, 1e-6, 89, np.inf])
    np.testing.assert_allclose(sloped(function, x, dtype=np.float32), [function(x), slope(x)], 1e-6)


def test_a_quotient_of_like_exponentials_is_no_product_with_a_sigmoid():
    """The GPU's sigmoid is 0 at -88, where the quotient is 1."""
    assert "sigmoid" not in Activation(lambda x: (np.exp(x) - 1) / (np.exp(x) + 1)).expression


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else 0.01 * x, r"branches on a value.*where\(condition"),
        (lambda x: max(x, 0), "Python's min or max"),
        (lambda x: math.exp(x), "Python number.*math module"),
        (lambda x: x * np.ones(3), r"array of its own \(ndarray of shape \(3,\)\).*extras="),
        (lambda x: np.ones(()) * x, "array of its own.*extras="),
        (lambda x: torch.ones(3) * x, "array of its own.*extras="),
        (lambda x: x - np.mean(x), "calls mean"),
        (lambda x: np.add.reduce(x), "calls add.reduce"),
        (lambda x: x / x.sum(), r"uses \.sum"),
        (lambda x: F.softmax(x, -1), "calls softmax"),
        (lambda x: special.gammaln(x), "calls gammaln"),
        (lambda x: torch.add(x, x, alpha=2), "calls add with.*alpha="),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "calls div with"),
        (lambda x: np.exp(x, out=x), "out="),
        (lambda x: x[..., ::2], "indexes a value.*gate="),
        (lambda x: x[x > 0], "indexes a value.*where"),
        (lambda x: x.chunk(2, -1), "gate="),
        (lambda x: x.to(torch.bfloat16), "converts to torch.bfloat16.*out_dtype"),
        (lambda x: x % 2, "%"),
        (lambda x: divmod(x, 2)[0], "divmod"),
        (lambda x: True ^ (x > 0), r"uses \^"),
        (lambda x: x << 1, "<<"),
        (lambda x: x / len(x), "uses len"),
        (lambda x: x * 1j, "complex"),
        (lambda x: None, "returns a NoneType"),
        (lambda x: (x, x), "returns a tuple"),
        (lambda x, a, b, c, d, e: x, "5 extras, past the limit of 4"),
        (lambda x: sum(x * n for n in range(200)), "operations, past the limit of 256"),
    ],
)
def test_what_cannot_be_traced_is_named_with_a_remedy(function, message):
    with pytest.raises(UnsupportedError, match=message):
        Activation(function)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_gradient_of_the_functions_own_is_refused_and_not_replaced(mode):
    with mode():
        was_enabled = torch.is_grad_enabled()
        for function in (StraightThrough.apply, lambda x: x * torch.no_grad()(operator.neg)(x)):
            with pytest.raises(UnsupportedError, match="sets its own gradient"):
                Activation(function)
        assert Activation(F.silu).expression == "silu" and torch.is_grad_enabled() == was_enabled


@pytest.mark.parametrize(
    ("function", "gate", "message"),
    [
        ("relu", None, "give a function"),
        (np.tanh, True, "gate is True"),
        (lambda y: y, "halves", "gate, up"),
        (lambda y, *extras: y * extras[0], None, "an argument of its own"),
    ],
)
def test_bad_arguments(function, gate, message):
    with pytest.raises(InvalidProblemError, match=message):
        Activation(function, gate=gate)


def test_the_expression_and_not_the_compiler_decides_what_is_an_fma():
    """So that every kernel gives the same bits, and a product minus itself is zero."""

    def code(function):
        arithmetic = elementwise._Arithmetic()
        result = formula.activate(arithmetic, Activation(function).expression, ["y", "s"])
        return "".join(arithmetic.statements) + result

    assert code(lambda y, s: 2 - y * s) == "auto t0 = -y;auto t1 = t0 * s + MATH(2.0);t1"
    assert code(lambda y, s: y * s - y * s) == "auto t0 = y * s;auto t1 = t0 - t0;t1"
