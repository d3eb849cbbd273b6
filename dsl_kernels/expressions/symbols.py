"""Records an expression: each operation on a `Symbol` adds a step to its tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dsl_kernels.expressions.expression import Expression, Step
from dsl_kernels.expressions.functions import FUNCTIONS


class Tape:
    """Equal steps are recorded once."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self._tokens: dict[Step, str] = {}

    def record(self, name: str, *given: str) -> str:
        takes = FUNCTIONS[name].truths
        arguments = tuple(self.truth(x) if at < takes else self.number(x) for at, x in enumerate(given))
        if name == "mul" and "1.0" in arguments:
            return arguments[arguments[0] == "1.0"]
        if name in ("neg", "not") and (inner := self.arguments_of(arguments[0], name)):
            return inner[0]
        token = self._tokens.setdefault(step := Step(name, arguments), f"s{len(self._tokens)}")
        self.steps[token] = step
        return token

    def arguments_of(self, token: str, name: str) -> tuple[str, ...]:
        """Those of its step, if that is a call of `name`."""
        step = self.steps.get(token)
        return step.arguments if step and step.function == name else ()

    def is_truth(self, token: str) -> bool:
        return token in self.steps and FUNCTIONS[self.steps[token].function].gives_truth

    def truth(self, token: str) -> str:
        return token if self.is_truth(token) else self.record("not", self.record("eq", token, "0.0"))

    def number(self, token: str) -> str:
        return self.record("where", token, "1.0", "0.0") if self.is_truth(token) else token

    def leading_to(self, *results: str) -> set[str]:
        needed = set(results)
        for token in reversed(self.steps):
            if token in needed:
                needed.update(self.steps[token].arguments)
        return needed

    def expression(self, gate: str | None, inputs: Sequence[str], results: Sequence[str]) -> Expression:
        """With only the steps that lead to the results."""
        results = list(map(self.number, results))
        needed = self.leading_to(*results)
        names = {token: f"t{at}" for at, token in enumerate(filter(needed.__contains__, self.steps))}

        def renamed(tokens: Sequence[str]) -> tuple[str, ...]:
            return tuple(names.get(token, token) for token in tokens)

        steps = (Step(self.steps[token].function, renamed(self.steps[token].arguments)) for token in names)
        return Expression(gate, tuple(inputs), tuple(steps), renamed(results))


def _operator(name: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        return self.lift(other).apply(name, self) if reflected else self.apply(name, other)

    return method


class Symbol:
    def __init__(self, tape: Tape, token: str) -> None:
        self.tape, self.token = tape, token

    def lift(self, value: Any) -> Any:
        """A symbol or a number, as a symbol on this tape."""
        return value if isinstance(value, Symbol) else type(self)(self.tape, repr(float(value)))

    def apply(self, name: str, *others: Any) -> Any:
        """A row of FUNCTIONS, with this as its first argument."""
        tokens = (self.lift(other).token for other in others)
        return type(self)(self.tape, self.tape.record(name, self.token, *tokens))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__ = __rand__, __ror__ = _operator("and"), _operator("or")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __eq__(self, other: object) -> Any:
        return self.apply("eq", other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __neg__(self) -> Any:
        return self.apply("neg")

    def __invert__(self) -> Any:
        return self.apply("not")


def trace(function: Callable[..., Any], gate: str | None, extras: int = 0, kind: Any = Symbol) -> Expression:
    """`function` takes symbols of this `kind`: y, or gate and up, and then the extras."""
    tape = Tape()
    inputs = [*(("gate", "up") if gate else ("y",)), *(f"extra{at}" for at in range(extras))]
    symbols = [kind(tape, name) for name in inputs]
    return tape.expression(gate, inputs, [symbols[0].lift(function(*symbols)).token])
