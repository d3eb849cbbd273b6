"""The functions that an expression is made of, a row for each. All of them keep NaN."""

import operator
from collections.abc import Callable
from math import pi, sqrt
from typing import Any, Final, NamedTuple

import numpy as np


class Gated(NamedTuple):
    """A slope that holds where `alive` does. Elsewhere it is zero, whatever multiplies it."""

    slope: Any
    alive: Any


class Function(NamedTuple):
    numpy: Callable[..., Any]
    dsl: Callable[..., Any]  # Its first argument is the module `dsl_kernels.epilogue.arithmetic`.
    cuda: str  # In CUDA C++, where MATH is the type of the numbers.
    # From the symbols of the result and the arguments, the slope by each argument. None is a flat function.
    slopes: Callable[..., tuple[Any, ...]] | None = None
    truths: int = 0  # How many of its first arguments are truth values.
    gives_truth: bool = False


def _special(name: str) -> Callable[[Any], Any]:
    def call(x: Any) -> Any:
        from scipy import special  # takes a quarter of a second, which only those who need it should pay

        return getattr(special, name)(x)

    return call


def _infix(function: Any, sign: str, slopes: Any = None, **kinds: Any) -> Function:
    return Function(function, lambda _, a, b: function(a, b), f"{{0}} {sign} {{1}}", slopes, **kinds)


def _rounded(function: Any, sign: str, slopes: Any) -> Function:
    return _infix(function, sign, slopes)._replace(dsl=lambda m, a, b: m.rounded(function.__name__, a, b))


def _library(name: str, numpy: Any, slope: Any = None, dsl: Any = None) -> Function:
    """One of CUDA's mathematical library. `slope` takes the result and the argument."""
    in_dsl = dsl or (lambda m, x: m.library(name, x))
    return Function(numpy, in_dsl, f"{name}({{0}})", slope and (lambda y, x: (slope(y, x),)))


def _larger(slopes: Any) -> Function:
    return Function(np.maximum, lambda m, a, b: m.larger(a, b), "{0} > {1} || {0} != {0} ? {0} : {1}", slopes)


def _smaller(slopes: Any) -> Function:
    return Function(
        np.minimum, lambda m, a, b: m.smaller(a, b), "{0} < {1} || {0} != {0} ? {0} : {1}", slopes
    )


def _shared(a: Any, b: Any, a_loses: Any, b_loses: Any) -> tuple[Gated, Gated]:
    share = (a == b).apply("where", 0.5, 1.0)
    return Gated(share, ~a_loses), Gated(share, ~b_loses)


def _bell(x: Any) -> Any:
    return (-x * x).apply("exp")


def _power_slopes(y: Any, x: Any, power: Any) -> tuple[Gated, Gated]:
    by_power = Gated(y * x.apply("log"), (x != 0) | (power < 0))
    return Gated(power * x.apply("pow", power - 1), power != 0), by_power


FUNCTIONS: Final[dict[str, Function]] = {
    "add": _rounded(operator.add, "+", lambda y, a, b: (1, 1)),
    "sub": _rounded(operator.sub, "-", lambda y, a, b: (1, -1)),
    "mul": _rounded(operator.mul, "*", lambda y, a, b: (b, a)),
    "div": Function(np.divide, lambda m, a, b: m.divide(a, b), "{0} / {1}", lambda y, a, b: (1 / b, -y / b)),
    "neg": Function(np.negative, lambda _, x: -x, "-{0}", lambda y, x: (-1,)),
    "pow": Function(np.power, lambda m, *xs: m.library("pow", *xs), "pow({0}, {1})", _power_slopes),
    "lt": _infix(operator.lt, "<", gives_truth=True),
    "le": _infix(operator.le, "<=", gives_truth=True),
    "eq": _infix(operator.eq, "==", gives_truth=True),
    "and": _infix(operator.and_, "&&", truths=2, gives_truth=True),
    "or": _infix(operator.or_, "||", truths=2, gives_truth=True),
    "not": Function(np.logical_not, lambda m, x: m.untrue(x), "!{0}", truths=1, gives_truth=True),
    "where": Function(
        np.where,
        lambda m, *xs: m.select(*xs),
        "{0} ? {1} : {2}",
        lambda y, condition, a, b: (None, Gated(1, condition), Gated(1, ~condition)),
        truths=1,
    ),
    # These differ in who gets the slope at a tie, as in PyTorch: half each, all to x, and none.
    "maximum": _larger(lambda y, a, b: _shared(a, b, a < b, b < a)),
    "minimum": _smaller(lambda y, a, b: _shared(a, b, a > b, b > a)),
    "at_least": _larger(lambda y, x, low: (Gated(1, x >= low), Gated(1, x < low))),
    "at_most": _smaller(lambda y, x, high: (Gated(1, x <= high), Gated(1, x > high))),
    "relu": Function(
        lambda x: np.maximum(x, 0),
        lambda m, x: m.relu(x),
        "{0} < 0 ? MATH(0) : {0}",
        lambda y, x: (Gated(1, ~(x <= 0)),),
    ),
    "abs": _library("fabs", np.abs, lambda y, x: (x > 0) * 1.0 - (x < 0), lambda m, x: m.magnitude(x)),
    "floor": _library("floor", np.floor, dsl=lambda m, x: m.whole(x, "rmi")),
    "rint": _library("rint", np.rint, dsl=lambda m, x: m.whole(x, "rni")),
    "sqrt": _library("sqrt", np.sqrt, lambda y, x: 0.5 / y, lambda m, x: m.sqrt(x)),
    "exp": _library("exp", np.exp, lambda y, x: y),
    "expm1": _library("expm1", np.expm1, lambda y, x: x.apply("exp")),
    "log": _library("log", np.log, lambda y, x: 1 / x),
    "log1p": _library("log1p", np.log1p, lambda y, x: 1 / (x + 1)),
    "sigmoid": Function(
        lambda x: 1 / (1 + np.exp(-x)),
        lambda m, x: m.sigmoid(x),
        "1 / (1 + exp(-{0}))",
        lambda y, x: (y * (1 - y),),
    ),
    "tanh": _library("tanh", np.tanh, lambda y, x: 1 - y * y),
    "erf": _library("erf", _special("erf"), lambda y, x: _bell(x) * (2 / sqrt(pi))),
    "erfc": _library("erfc", _special("erfc"), lambda y, x: _bell(x) * (-2 / sqrt(pi))),
    "one_plus_erf": Function(
        lambda x: _special("erfc")(-x),
        lambda m, x: m.one_plus_erf(x),
        "erfc(-{0})",
        lambda y, x: (_bell(x) * (2 / sqrt(pi)),),
    ),
    "sin": _library("sin", np.sin, lambda y, x: x.apply("cos"), lambda m, x: m.wave("sin", x)),
    "cos": _library("cos", np.cos, lambda y, x: -x.apply("sin"), lambda m, x: m.wave("cos", x)),
    "atan": _library("atan", np.arctan, lambda y, x: 1 / (x * x + 1)),
}
