"""A straight-line program, and the text that stands for it in specs, keys and PyTorch's operators.

halves(gate, up, extra0): t0 = sigmoid(gate); t1 = mul(gate, t0); t2 = mul(t1, up); t3 = mul(t2, 2.0); t3
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, Protocol

from dsl_kernels.expressions.functions import FUNCTIONS, Function

_CALL: Final = re.compile(r"(\w+)\((.*?)\)")


class Step(NamedTuple):
    function: str
    arguments: tuple[str, ...]  # Inputs, earlier steps as t0, t1 and so on, or the reprs of floats.


class Arithmetic(Protocol):
    """What a kind of value needs besides + and *."""

    def fma(self, a: Any, b: Any, c: Any, /) -> Any: ...
    def apply(self, function: Function, /, *arguments: Any) -> Any: ...
    def constant(self, number: float, like: Any, /) -> Any: ...


class _Product(NamedTuple):
    left: Any
    right: Any


class Expression(NamedTuple):
    gate: str | None  # "halves" or "interleaved", if two columns make one of the result.
    inputs: tuple[str, ...]  # y, or gate and up; then the extras.
    steps: tuple[Step, ...]
    results: tuple[str, ...]

    @property
    def halves(self) -> int:
        return 2 if self.gate else 1

    @property
    def extras(self) -> int:
        return sum(name.startswith("extra") for name in self.inputs)

    @property
    def selects(self) -> bool:
        """Whether it keeps a value or zeroes it: exact, free, and its result tells its slope."""
        return self.inputs == ("y",) and (self.steps, self.results) in (
            ((), ("y",)),
            ((("relu", ("y",)),), ("t0",)),
        )

    @property
    def text(self) -> str:
        steps = [f"t{at} = {name}({', '.join(given)}); " for at, (name, given) in enumerate(self.steps)]
        return f"{self.gate or 'plain'}({', '.join(self.inputs)}): {''.join(steps)}{', '.join(self.results)}"

    @staticmethod
    def parse(text: str) -> "Expression":
        (gate, inputs), *steps = (Step(name, tuple(given.split(", "))) for name, given in _CALL.findall(text))
        results = tuple(re.split("[:;] ", text)[-1].split(", "))
        return Expression(None if gate == "plain" else gate, inputs, tuple(steps), results)

    def evaluate(self, math: Arithmetic, inputs: Sequence[Any]) -> list[Any]:
        """Constants take the type of the first input. A product that only a sum reads becomes an fma."""
        reads = Counter([*self.results, *(token for step in self.steps for token in step.arguments)])
        sums = {token for step in self.steps if step.function in ("add", "sub") for token in step.arguments}
        tokens = (f"t{at}" for at in range(len(self.steps)))

        def call(name: str, *arguments: Any) -> Any:
            if reads[token := next(tokens)] == 1 and name == "mul" and token in sums:
                return _Product(*arguments)
            if _Product not in map(type, arguments):
                return math.apply(FUNCTIONS[name], *arguments)
            a, b = arguments
            if type(b) is _Product:
                a = call_now("mul", *a) if type(a) is _Product else a
                return math.fma(call_now("neg", b.left) if name == "sub" else b.left, b.right, a)
            return math.fma(a.left, a.right, call_now("neg", b) if name == "sub" else b)

        def call_now(name: str, *arguments: Any) -> Any:
            return math.apply(FUNCTIONS[name], *arguments)

        return self.walk(inputs, call, lambda number: math.constant(number, inputs[0]))

    def walk(
        self, inputs: Sequence[Any], call: Callable[..., Any], constant: Callable[..., Any]
    ) -> list[Any]:
        """The results, from `call(name, *arguments)` for each step."""
        values = dict(zip(self.inputs, inputs, strict=True))

        def read(tokens: Sequence[str]) -> list[Any]:
            return [values[token] if token in values else constant(float(token)) for token in tokens]

        for at, (name, arguments) in enumerate(self.steps):
            values[f"t{at}"] = call(name, *read(arguments))
        return read(self.results)
