"""Sizes that note what is computed from them, so that code which ran at one size can be repeated at another.

A `Trace` is the body of a Python function. Arithmetic adds a line to it. Whatever looks at a value, as a
comparison or `range` does, adds a guard: the function returns None for sizes that would go another way.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any


class Trace:
    def __init__(self) -> None:
        self.parameters: list[str] = []
        self.constants: dict[str, Any] = {}
        self.lines: dict[str, None] = {}  # in order, and each once
        self._derived: dict[str, Symbol] = {}

    def parameter(self, value: int) -> Symbol:
        self.parameters.append(f"size{len(self.parameters)}")
        return Symbol(self, self.parameters[-1], value)

    def text(self, value: Any) -> str:
        """An expression for a symbol, a constant, or nested tuples of these."""
        if type(value) is Symbol:
            return value.name
        if type(value) is int:
            return f"({value})"
        if isinstance(value, tuple) and _has_symbols(value):
            return f"({', '.join(map(self.text, value))},)"
        self.constants[name := f"constant{id(value)}"] = value
        return name

    def derive(self, expression: str, value: Any) -> Symbol:
        if expression not in self._derived:
            symbol = self._derived[expression] = Symbol(self, f"value{len(self._derived)}", value)
            self.lines[f"{symbol.name} = {expression}"] = None
        return self._derived[expression]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Symbol:
        """The function gets plain values, now and at every other size, so it adds no guard."""
        expression = f"{self.text(function)}({', '.join(map(self.text, arguments))})"
        return self.derive(expression, function(*example(arguments)))

    def guard(self, condition: str, holds: bool) -> bool:
        self.lines[f"if {'not ' * holds}({condition}): return None"] = None
        return holds

    def function(self, result: str) -> Callable[..., Any]:
        """Takes the parameters, and returns this expression or None."""
        body = "\n ".join([*self.lines, f"return {result}"])
        exec(f"def traced({', '.join(self.parameters)}):\n {body}", names := dict(self.constants))
        return names.pop("traced")


def _has_symbols(values: tuple[Any, ...]) -> bool:
    return any(type(each) is Symbol or (isinstance(each, tuple) and _has_symbols(each)) for each in values)


def example(value: Any) -> Any:
    """What it is at the size that is being traced. This adds no guard."""
    if isinstance(value, tuple) and _has_symbols(value):
        return tuple(map(example, value))
    return value.value if type(value) is Symbol else value


def _binary(sign: str, function: Any, is_reflected: bool = False, is_test: bool = False) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        if type(other) is not Symbol and not isinstance(other, (int, float)):
            raise TypeError(f"a traced size met a {type(other).__name__}")
        pair, trace = (other, self) if is_reflected else (self, other), self.trace
        expression, value = f" {sign} ".join(map(trace.text, pair)), function(*example(pair))
        return trace.guard(expression, value) if is_test else trace.derive(expression, value)

    return method


def _arithmetic(sign: str, function: Any) -> tuple[Any, Any]:
    return _binary(sign, function), _binary(sign, function, is_reflected=True)


class Symbol:
    """No subclass of `int`, whose value C code would take unseen. It has no hash, so no cache can keep it."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __eq__ = _binary("==", operator.eq, is_test=True)
    __lt__ = _binary("<", operator.lt, is_test=True)
    __le__ = _binary("<=", operator.le, is_test=True)
    __gt__ = _binary(">", operator.gt, is_test=True)
    __ge__ = _binary(">=", operator.ge, is_test=True)

    def __neg__(self) -> Symbol:
        return self.trace.derive(f"-{self.name}", -self.value)

    def bit_length(self) -> Symbol:
        return self.trace.call(int.bit_length, self)

    def __bool__(self) -> bool:
        return self.trace.guard(self.name, bool(self.value))

    def __index__(self) -> int:
        self.trace.guard(f"{self.name} == {operator.index(self.value)}", True)
        return self.value
