"""The epilogue, written once: activation(alpha * factors * product + addends + beta * c, *extras).

It takes values that have + and *, and an `Arithmetic` for them: NumPy arrays, the DSL's numbers or CUDA
source text. An activation is None, a name, or the text of a traced `Expression`. Does not import the DSL.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import pi, sqrt
from typing import Any, Final

from dsl_kernels.expressions.expression import Arithmetic, Expression
from dsl_kernels.expressions.slopes import derivative
from dsl_kernels.expressions.symbols import Symbol, Tape, trace
from dsl_kernels.operands import ADDENDS, FACTORS, ROW

GATE_LAYOUTS: Final = ("halves", "interleaved")


def gelu(x: Symbol) -> Any:
    return x * 0.5 * (x * sqrt(0.5)).apply("one_plus_erf")


def gelu_tanh(x: Symbol) -> Any:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative x.
    return x * (x * (x * x * (0.044715 * sqrt(8 / pi)) + sqrt(8 / pi))).apply("sigmoid")


def silu(x: Symbol) -> Any:
    return x * x.apply("sigmoid")


_NAMED: Final[dict[Any, Expression]] = {
    "relu": trace(lambda x: x.apply("relu"), None),
    "gelu": trace(gelu, None),
    "gelu_tanh": trace(gelu_tanh, None),
    "silu": trace(silu, None),
    "swiglu": trace(lambda gate, up: silu(gate) * up, "halves"),
    "geglu": trace(lambda gate, up: gelu(gate) * up, "halves"),
}
ACTIVATION_NAMES: Final = tuple(_NAMED)
_NAMED_GATES: Final = {name: expression.gate for name, expression in _NAMED.items()}


class _Activations(dict[str | None, Expression]):
    def __missing__(self, text: str) -> Expression:
        return self.setdefault(text, Expression.parse(text))


ACTIVATIONS: Final = _Activations({None: trace(lambda x: x, None), **_NAMED})
SELECTING: Final = tuple(name for name, expression in ACTIVATIONS.items() if expression.selects)


def activation_for(expression: Expression) -> str | None:
    """One that has a name goes by it, and so shares its kernels and its tuning."""
    return next((name for name in (None, *_NAMED) if ACTIVATIONS[name] == expression), expression.text)


_KEPT: Final = {None: ("kept",), "halves": ("kept_gate", "kept_up"), "interleaved": ("kept_even", "kept_odd")}


@lru_cache(maxsize=256)
def backward_of(activation: str | None) -> str:
    """The epilogue of a product y that is the gradient of row_scale * activation(kept).

    Its results are that scaled activation, the gradient of each half of `kept`, and each element's share of
    row_scale's gradient. It takes row_scale as an input, which therefore does not scale y.
    """
    forward, tape = ACTIVATIONS[activation], Tape()
    kept, extras = _KEPT[forward.gate], forward.inputs[forward.halves :]
    y, scale = Symbol(tape, "y"), Symbol(tape, "row_scale")
    value, *slopes = derivative(forward, tuple(range(forward.halves))).walk(
        [Symbol(tape, name) for name in (*kept, *extras)], lambda name, x, *rest: x.apply(name, *rest), y.lift
    )
    results = scale * value, *(scale * y * slope for slope in slopes), y * value
    return tape.expression(None, ("y", *extras, "row_scale", *kept), [each.token for each in results]).text


def wide_gate(activation: str | None) -> str | None:
    """The layout of the gate that this activation is, or is the `backward_of`."""
    expression = ACTIVATIONS[activation]
    return next((gate for gate, names in _KEPT.items() if names[0] in expression.inputs), expression.gate)


# torch.compile traces the next three, so they parse nothing.


def is_traced(activation: Any) -> bool:
    return isinstance(activation, str) and activation.startswith(("plain(y", "halves(g", "interleaved(g"))


def gate_of(activation: Any) -> str | None:
    """One of GATE_LAYOUTS, or None."""
    if not is_traced(activation):
        return _NAMED_GATES.get(activation)
    return None if activation.startswith("plain") else activation.split("(")[0]


def count_extras(activation: Any) -> int:
    return activation.split(")")[0].count("extra") if is_traced(activation) else 0


def in_words(activation: Any) -> str:
    """For messages."""
    return "a planner.Activation" if is_traced(activation) else repr(activation)


_ADDENDS: Final = sorted(ADDENDS, key=lambda name: ROW[name].takes_beta)  # The first shares alpha's rounding.


def before_activation(math: Arithmetic, product: Any, terms: Mapping[str, Any], alpha: Any, beta: Any) -> Any:
    """`terms` has those that the call has, by name. An alpha or beta of None is 1."""
    for name in (name for name in FACTORS if name in terms):
        if ROW[name].axes == "n" and alpha is not None:  # Once for each column, and not for each element.
            alpha = alpha * terms[name]
        else:
            product = product * terms[name]
    for name in (name for name in _ADDENDS if name in terms):
        if ROW[name].takes_beta and beta is not None:
            product = math.fma(terms[name], beta, product if alpha is None else product * alpha)
        else:
            product = product + terms[name] if alpha is None else math.fma(product, alpha, terms[name])
        alpha = None
    return product if alpha is None else product * alpha


def activate(math: Arithmetic, activation: str | None, inputs: Sequence[Any]) -> Any:
    """`inputs` are the value, or a gate's two, and then the extras."""
    return ACTIVATIONS[activation].evaluate(math, inputs)[0]


def with_slopes(
    math: Arithmetic, activation: str | None, inputs: Sequence[Any], extras: Sequence[int] = ()
) -> tuple[Any, list[Any]]:
    """The activation's value, and its derivative by each half and then by each of these extras."""
    expression = ACTIVATIONS[activation]
    by = (*range(expression.halves), *(expression.halves + at for at in extras))
    value, *slopes = derivative(expression, by).evaluate(math, inputs)
    return value, slopes
