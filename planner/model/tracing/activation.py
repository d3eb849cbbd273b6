"""`planner.Activation`, and how a call's `extras=` become operands."""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Final, Literal

from dsl_kernels.expressions.symbols import trace
from dsl_kernels.formula import GATE_LAYOUTS, activation_for, count_extras, in_words
from dsl_kernels.operands import EXTRAS
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.tracing.values import Value

MOST_STEPS: Final = 256


class Activation:
    """An element-wise function to fuse into a product: `function(y, *extras)`.

    With `gate="halves"` or `"interleaved"` it is `function(gate, up, *extras)`, and the result has half the
    columns. The function is traced once, here, so the numbers that it closes over are fixed. Each further
    argument that has no default is an extra, whose value a call gives in `extras=`.
    """

    __slots__ = ("expression",)
    expression: str | None  # As `dsl_kernels.formula` takes it. No part of the public API.

    def __init__(
        self, function: Callable[..., Any], *, gate: Literal["halves", "interleaved"] | None = None
    ) -> None:
        if not callable(function):
            raise InvalidProblemError(f"function is {function!r}; give a function of one element")
        if not (gate is None or (isinstance(gate, str) and gate in GATE_LAYOUTS)):
            raise InvalidProblemError(f'gate is {gate!r}; give "halves", "interleaved" or None')
        extras = _count_extras(function, ("gate", "up") if gate else ("y",))
        with getattr(sys.modules.get("torch"), "enable_grad", nullcontext)():
            expression = trace(function, gate, extras, Value)
        if len(expression.steps) > MOST_STEPS:
            raise UnsupportedError(
                f"the activation has {len(expression.steps)} operations, past the limit of {MOST_STEPS}; "
                "apply the rest to the product's result"
            )
        self.expression = activation_for(expression)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and self.expression == other.expression

    def __hash__(self) -> int:
        return hash(self.expression)

    def __repr__(self) -> str:
        return f"<Activation {self.expression}>"


def _count_extras(function: Any, first: tuple[str, ...]) -> int:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # a built-in function
        return 0
    parameters = signature.parameters.values()
    required = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    try:
        signature.bind(*range(max(required, len(first))))
    except TypeError:
        wanted = f"({', '.join(first)}, *extras)"
        raise InvalidProblemError(f"function takes {signature}; it must take {wanted}") from None
    if required >= len(first) and any(p.kind is p.VAR_POSITIONAL for p in parameters):
        raise InvalidProblemError(f"function takes {signature}; give each extra an argument of its own")
    if (count := max(required - len(first), 0)) > len(EXTRAS):
        raise UnsupportedError(
            f"function takes {count} extras, past the limit of {len(EXTRAS)}; close over the numbers that "
            "stay the same, and give what is added to the product as c= or bias="
        )
    return count


def expression_of(activation: Any) -> Any:
    return activation.expression if isinstance(activation, Activation) else activation


def named_extras(activation: Any, extras: Any) -> dict[str, Any]:
    """By their rows' names. `activation` has been through `expression_of`."""
    if not (extras is None or isinstance(extras, (tuple, list))):
        raise InvalidProblemError(f"extras is a {type(extras).__name__}; give a tuple, such as extras=(x,)")
    extras = extras or ()
    require_extras(activation, len(extras))
    if any(extra is None for extra in extras):
        raise InvalidProblemError("extras holds None; give a number or an array")
    return dict(zip(EXTRAS, extras, strict=False))


def require_extras(activation: Any, count: int) -> None:
    if count != (wanted := count_extras(activation)):
        raise InvalidProblemError(
            f"extras has {count} entries, and activation is {in_words(activation)}, which takes {wanted}; "
            "give one for each further argument of a planner.Activation's function"
        )
