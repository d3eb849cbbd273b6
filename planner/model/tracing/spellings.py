"""What each function of NumPy, CuPy, SciPy and PyTorch means, by its name, in the expression's own functions.

Arguments arrive as symbols, but for options. Compound ones keep the slopes that PyTorch has at kinks.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, Final

from dsl_kernels import formula
from dsl_kernels.expressions.symbols import Symbol

_MOST_MULTIPLIED: Final = 16  # A whole power up to this is a few products.


def _own(name: str) -> Callable[..., Any]:
    return lambda x, /, *others: x.apply(name, *others)


def _where(condition: Any, x: Any = None, y: Any = None, *, input: Any = None, other: Any = None) -> Any:
    return condition.apply("where", input if x is None else x, other if y is None else y)


def _number_in(x: Symbol) -> float | None:
    return float(x.token) if x.token[0] in "-0123456789" else None


def _exponent_in(x: Any, added: str | None = None) -> Any:
    """u, if x is exp(u), or with `added`, that number plus exp(u). Otherwise None."""
    token = x.token
    if added:
        if added not in (terms := x.tape.arguments_of(token, "add")):
            return None
        token = terms[terms[0] == added]
    return next((type(x)(x.tape, each) for each in x.tape.arguments_of(token, "exp")), None)


def divide(a: Any, b: Any) -> Any:
    """A sigmoid that is written out becomes one, as its slope would overflow."""
    if (exponent := _exponent_in(b, "1.0")) is None:
        return a.apply("div", b)
    if (above := _exponent_in(a)) is not None and above.token == exponent.token:
        return exponent.apply("sigmoid")
    if exponent.apply("exp").token in a.tape.leading_to(a.token):  # It grows as the sigmoid underflows.
        return a.apply("div", b)
    return a * (-exponent).apply("sigmoid")


def _log(x: Any) -> Any:
    """Likewise a softplus."""
    return x.apply("log") if (u := _exponent_in(x, "1.0")) is None else _softplus(u)


def _log1p(x: Any) -> Any:
    return x.apply("log1p") if (u := _exponent_in(x)) is None else _softplus(u)


def _softplus(x: Any) -> Any:
    return x.apply("maximum", 0) + (-x.apply("abs")).apply("exp").apply("log1p")


def _torch_softplus(x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    return _where(x * beta > threshold, x, _softplus(x * beta) * (1 / beta))


def _logaddexp(a: Any, b: Any) -> Any:
    return a.apply("maximum", b) + (-_where(a == b, 0, a - b).apply("abs")).apply("exp").apply("log1p")


def power(x: Any, exponent: Any) -> Any:
    number = _number_in(exponent)
    if number is None or not (abs(number) == 0.5 or (number % 1 == 0 and abs(number) <= _MOST_MULTIPLIED)):
        return x.apply("pow", exponent)
    if number < 0:
        return x.lift(1).apply("div", power(x, x.lift(-number)))
    if number == 0.5:
        return x.apply("sqrt")
    result = x.lift(1)
    for bit in bin(int(number))[2:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _clip(x: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    for name, limit in (("at_least", min), ("at_least", a_min), ("at_most", max), ("at_most", a_max)):
        x = x if limit is None else x.apply(name, limit)
    return x


def _hardtanh(x: Any, min_val: Any = -1, max_val: Any = 1) -> Any:
    return _where(x <= min_val, min_val, _where(x >= max_val, max_val, x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    return {"none": formula.gelu, "tanh": formula.gelu_tanh}[approximate](x)


def _elu(x: Any, alpha: Any = 1) -> Any:
    return _where(x > 0, x, x.apply("expm1") * alpha)


def _sinh(x: Any) -> Any:
    """This and cosh take half the argument, as exp overflows before they do."""
    up, down = (x * 0.5).apply("expm1"), (x * -0.5).apply("expm1")
    return (up - down) * ((up + down) * 0.5 + 1)


def _cosh(x: Any) -> Any:
    chord = (x * 0.5).apply("expm1") - (x * -0.5).apply("expm1")
    return chord * (chord * 0.5) + 1


_ROWS: Final[dict[str, Callable[..., Any]]] = {
    "add": operator.add,
    "sub subtract": operator.sub,
    "rsub": lambda a, b: b - a,
    "mul multiply": operator.mul,
    "div divide true_divide": divide,
    "neg negative": operator.neg,
    "positive clone copy": lambda x: x.lift(x),
    "float double": lambda x: x * 1.0,
    "bool": lambda x: x.to(bool),
    "pow power float_power": power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "lt less": operator.lt,
    "le less_equal": operator.le,
    "gt greater": operator.gt,
    "ge greater_equal": operator.ge,
    "eq equal": operator.eq,
    "ne not_equal": operator.ne,
    "logical_and bitwise_and": operator.and_,
    "logical_or bitwise_or": operator.or_,
    "logical_not bitwise_not invert": operator.invert,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "maximum": _own("maximum"),
    "minimum": _own("minimum"),
    "clip clamp": _clip,
    "clamp_min": lambda x, min: _clip(x, min),
    "clamp_max": lambda x, max: _clip(x, None, max),
    "abs absolute fabs": _own("abs"),
    "sign sgn": lambda x: _where(x == x, (x > 0) * 1.0 - (x < 0), x),
    "floor": _own("floor"),
    "ceil": lambda x: -(-x).apply("floor"),
    "rint round": lambda x: x.apply("rint"),
    **{name: _own(name) for name in "sqrt exp expm1 tanh erf erfc sin cos relu".split()},
    "exp2": lambda x: x.lift(2).apply("pow", x),
    "log": _log,
    "log1p": _log1p,
    "log2": lambda x: _log(x) * (1 / math.log(2)),
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "logaddexp": _logaddexp,
    "tan": lambda x: x.apply("sin").apply("div", x.apply("cos")),
    "atan arctan": _own("atan"),
    "sinh": _sinh,
    "cosh": _cosh,
    "sigmoid expit": _own("sigmoid"),
    "log_sigmoid logsigmoid log_expit": lambda x: -_softplus(-x),
    "ndtr": lambda x: (x * -math.sqrt(0.5)).apply("erfc") * 0.5,
    "softplus": _torch_softplus,
    "silu": formula.silu,
    "gelu": _gelu,
    "mish": lambda x: x * _softplus(x).apply("tanh"),
    "elu": _elu,
    "leaky_relu": lambda x, negative_slope=0.01: _where(x > 0, x, x * negative_slope),
    "hardtanh": _hardtanh,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (_hardtanh(x + 3, 0, 6) / 6),
    "zeros_like": lambda x: x.lift(0).to(x),
    "ones_like": lambda x: x.lift(1).to(x),
    "full_like": lambda x, fill_value: fill_value.to(x),
}
SPELLINGS: Final = {name: meaning for names, meaning in _ROWS.items() for name in names.split()}
