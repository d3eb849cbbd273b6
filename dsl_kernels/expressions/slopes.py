"""An expression's derivative, as another expression.

A slope carries the condition under which it is alive, and is set to zero only where it meets another. So
neither `where(x > 0, x, exp(x))` at 100 nor `sqrt(relu(x))` at -1 multiplies an infinity by zero.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from dsl_kernels.expressions.expression import Expression
from dsl_kernels.expressions.functions import FUNCTIONS, Gated
from dsl_kernels.expressions.symbols import Symbol, Tape

_Sloped = tuple[Symbol, dict[int, Gated]]  # By each input that it depends on. An `alive` of None is always.


@lru_cache(maxsize=256)
def derivative(expression: Expression, by: Sequence[int]) -> Expression:
    """It has the same inputs. Its results are the value, and then the slope by each of the inputs `by`."""
    tape = Tape()
    zero = Symbol(tape, "0.0")
    inputs = [
        (Symbol(tape, name), {at: Gated(zero.lift(1), None)} if at in by else {})
        for at, name in enumerate(expression.inputs)
    ]
    ((value, slopes),) = expression.walk(inputs, _chained, lambda number: (zero.lift(number), {}))
    results = [value, *(_settled(slopes[at]) if at in slopes else zero for at in by)]
    return tape.expression(expression.gate, expression.inputs, [result.token for result in results])


def _chained(name: str, *arguments: _Sloped) -> _Sloped:
    first, *others = (value for value, _ in arguments)
    result, rule = first.apply(name, *others), FUNCTIONS[name].slopes
    slopes: dict[int, Gated] = {}
    for own, (_, inner) in zip(rule(result, first, *others) if rule else (), arguments, strict=False):
        factor, alive = own if isinstance(own, Gated) else (own, None)
        for at, (slope, inner_alive) in inner.items():
            part = Gated(factor * slope, _both(alive, inner_alive))
            slopes[at] = _sum(slopes[at], part) if at in slopes else part
    return result, slopes


def _both(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return first if first.token == second.token else first & second


def _sum(first: Gated, second: Gated) -> Gated:
    if first.alive is None or second.alive is None:
        return Gated(_settled(first) + _settled(second), None)
    if first.alive.token == second.alive.token:
        return Gated(first.slope + second.slope, first.alive)
    if first.alive.token == (~second.alive).token:
        return Gated(first.alive.apply("where", first.slope, second.slope), None)
    return Gated(_settled(first) + _settled(second), first.alive | second.alive)


def _settled(gated: Gated) -> Any:
    return gated.slope if gated.alive is None else gated.alive.apply("where", gated.slope, 0)
