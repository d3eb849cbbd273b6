"""What a user's function gets in place of an array. It takes operators and the libraries' functions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Final, NoReturn

import numpy as np

from dsl_kernels.expressions.symbols import Symbol
from planner.model.errors import UnsupportedError
from planner.model.tracing.spellings import SPELLINGS, divide, power

_OWN_TYPE: Final = object()  # `x.dtype`, which serves only to convert back to it.
# What these mean for two truth values, in NumPy and in PyTorch.
_LOGICAL: Final = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_KNOWN: Final = "write it with arithmetic, comparisons, where, clip, exp, log, tanh, erf and the like"
_WHERE: Final = "write where(condition, x, y), maximum or clip, and join conditions with & and |"
_NO_NUMBER: Final = "call NumPy's or PyTorch's function in place of the math module's"
_ONE_ELEMENT: Final = (
    'the function sees one element at a time; for gate and up, give gate="halves" or "interleaved"'
)


def refuse(what: str, remedy: str) -> NoReturn:
    raise UnsupportedError(f"the activation {what}, which cannot be traced; {remedy}")


def _require_usual_gradient() -> None:
    """A trace starts with PyTorch's gradients on, so only the function itself can have turned them off."""
    if (torch := sys.modules.get("torch")) and not torch.is_grad_enabled():
        refuse(
            "sets its own gradient (torch.autograd.Function, or no_grad)",
            "write it as plain operations, whose slopes are then used, or apply it to the product's result",
        )


def _refusing(what: str, remedy: str = _KNOWN) -> Callable[..., Any]:
    return lambda *_, **__: refuse(what, remedy)


def _in_place(name: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: self._become(self.call(name, self, other))


class Value(Symbol):
    @property
    def dtype(self) -> Any:
        return bool if self.tape.is_truth(self.token) else _OWN_TYPE

    def lift(self, value: Any) -> Any:
        _require_usual_gradient()
        if isinstance(value, Symbol):
            if value.tape is not self.tape:
                refuse("uses a value from another trace", "keep no argument after the function returns")
            return Value(self.tape, value.token)  # A copy, as either may be changed in place.
        if isinstance(value, (Real, np.bool_)):
            return super().lift(value)
        if hasattr(value, "shape"):
            remedy = "take it as an argument and pass it in extras=, or write a Python number or full_like"
            refuse(f"uses an array of its own ({type(value).__name__} of shape {tuple(value.shape)})", remedy)
        refuse(f"uses or returns a {type(value).__name__}", "it must make one real value from its arguments")

    def apply(self, name: str, *others: Any) -> Any:
        _require_usual_gradient()
        if name in _LOGICAL and all(self.tape.is_truth(self.lift(x).token) for x in (self, *others)):
            name = _LOGICAL[name]
        result = super().apply(name, *others)
        return (
            result.to(bool) if name == "where" and all(self.lift(x).dtype is bool for x in others) else result
        )

    def call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        """A library's function of this name."""
        changes = options.pop("inplace", False) or name.endswith("_")
        if (meaning := SPELLINGS.get(name.removesuffix("_"))) is None:
            refuse(f"calls {name}", _KNOWN)
        if options.pop("out", None) is not None:
            refuse(f"calls {name} with out=", "use the value that it returns")

        def lifted(value: Any) -> Any:
            return value if value is None or isinstance(value, str) else self.lift(value)

        try:
            result = meaning(*map(lifted, arguments), **{key: lifted(x) for key, x in options.items()})
        except (TypeError, KeyError):
            given = ", ".join([f"{len(arguments)} argument(s)", *(f"{key}=" for key in options)])
            refuse(f"calls {name} with {given}", "give it its values alone")
        return arguments[0]._become(result) if changes else result

    def _become(self, other: Value) -> Value:
        self.token = other.token
        return self

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any, **options: Any) -> Any:
        name = function.__name__ if method == "__call__" else f"{function.__name__}.{method}"
        return self.call(name, *arguments, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return self.call(function.__name__, *arguments, **options)

    def __cupy_override_elementwise_kernel__(self, function: Any, *arguments: Any, **options: Any) -> Any:
        name = function.name.removeprefix("cupyx_scipy_").removeprefix("cupy_").removeprefix("special_")
        return self.call(name, *arguments, **options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options = function.__name__.removeprefix("special_"), options or {}
        if name in ("max", "min") and len(arguments) == 2 and isinstance(arguments[1], Value):
            name += "imum"
        own = next((x for x in (*arguments, *options.values()) if isinstance(x, Value)), None)
        return refuse(f"calls {name}", _ONE_ELEMENT) if own is None else own.call(name, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        """A method of arrays."""
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":
            return lambda condition, other: self.call(name, condition, self, other)
        if name.removesuffix("_") not in SPELLINGS:
            refuse(f"uses .{name}", _ONE_ELEMENT if name in ("chunk", "split", "shape", "size") else _KNOWN)
        return partial(self.call, name, self)

    def to(self, dtype: Any, copy: bool = True) -> Any:
        """To a truth value, or one that changes nothing: the arithmetic has at least float32's precision."""
        dtype = dtype.dtype if isinstance(dtype, Value) else dtype
        if dtype is bool or dtype is np.bool_ or str(dtype) in ("?", "bool", "torch.bool"):
            return Value(self.tape, self.tape.truth(self.token))
        is_wide = dtype is float or any(name in str(dtype) for name in ("float32", "float64"))
        if not (dtype is _OWN_TYPE or is_wide):
            refuse(f"converts to {dtype}", "give the result's type as out_dtype=")
        return Value(self.tape, self.tape.number(self.token))

    astype = type_as = to

    def contiguous(self) -> Value:
        return self

    def __truediv__(self, other: Any) -> Any:
        return divide(self, self.lift(other))

    def __rtruediv__(self, other: Any) -> Any:
        return divide(self.lift(other), self)

    def __pow__(self, other: Any) -> Any:
        return power(self, self.lift(other))

    def __rpow__(self, other: Any) -> Any:
        return power(self.lift(other), self)

    def __abs__(self) -> Any:
        return self.apply("abs")

    def __pos__(self) -> Any:
        return self.lift(self)

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(_in_place, ("add", "sub", "mul", "div", "pow"))
    __iand__, __ior__ = map(_in_place, ("logical_and", "logical_or"))
    __bool__ = _refusing("branches on a value (if, and, or, not, or Python's min or max)", _WHERE)
    __float__ = __int__ = __index__ = __round__ = _refusing("turns a value into a Python number", _NO_NUMBER)
    __array__ = _refusing("turns a value into an array")
    __getitem__ = __setitem__ = __iter__ = _refusing(
        "indexes a value", f"{_ONE_ELEMENT}; for a mask, write where"
    )
    __matmul__ = __rmatmul__ = _refusing("uses @", _ONE_ELEMENT)
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refusing("uses // or %", "write it with floor")
    __divmod__ = __rdivmod__ = __trunc__ = _refusing("uses divmod or trunc", "write it with floor")
    __xor__ = __rxor__ = _refusing("uses ^", "write != for two conditions")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refusing(
        "uses << or >>", "multiply by a power of 2"
    )
    __len__ = _refusing("uses len", _ONE_ELEMENT)
