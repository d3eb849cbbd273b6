"""The `Arithmetic` of the DSL's Float32 and Float64. Int64 has relu.

A GEMM's epilogue repeats each function for a hundred values, so float32 takes forms without a slow path.
"""

import math
import sys
from typing import Any

from cutlass import Boolean, Float32, Float64, cute

from dsl_kernels import ptx
from dsl_kernels.expressions.functions import Function
from dsl_kernels.ptx import select

# Of sin(pi r) / r in r^2. For |r| <= 1/2 the next term is below 2^-30.
_SINE_SERIES = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]


def apply(function: Function, *arguments: Any) -> Any:
    return function.dsl(sys.modules[__name__], *arguments)


def constant(number: float, like: Any) -> Any:
    """As a value of the program: the DSL would fold Python's numbers, in double precision, and may raise."""
    return type(like)(type(like)(number).ir_value())


def fma(a: Any, b: Any, c: Any) -> Any:
    return ptx.compute(f"fma.rn.f{a.width}", type(a), a, b, c)


def rounded(instruction: str, a: Any, b: Any) -> Any:
    """With a stated rounding, which keeps the compiler from fusing it in one kernel and not in another."""
    return ptx.compute(f"{instruction}.rn.f{a.width}", type(a), a, b)


def library(name: str, *arguments: Any) -> Any:
    return type(arguments[0])(getattr(cute.math, name)(*arguments))


def untrue(condition: Boolean) -> Boolean:
    return select(condition, Boolean(False), True)


def larger(a: Any, b: Any) -> Any:
    if isinstance(a, Float32):
        return ptx.compute("max.NaN.f32", Float32, a, b)
    return select(a == a, select(a > b, a, b), a)


def smaller(a: Any, b: Any) -> Any:
    if isinstance(a, Float32):
        return ptx.compute("min.NaN.f32", Float32, a, b)
    return select(a == a, select(a < b, a, b), a)


def relu(x: Any) -> Any:
    return larger(x, Float32(0)) if isinstance(x, Float32) else select(x < 0, type(x)(0), x)


def magnitude(x: Any) -> Any:
    return ptx.compute(f"abs.f{x.width}", type(x), x)


def whole(x: Any, rounding: str) -> Any:
    return ptx.compute(f"cvt.{rounding}.f{x.width}.f{x.width}", type(x), x)


def divide(a: Any, b: Any) -> Any:
    """Within two units of the last place in float32."""
    return ptx.compute("div.full.f32" if isinstance(a, Float32) else "div.rn.f64", type(a), a, b)


def sqrt(x: Any) -> Any:
    return ptx.compute("sqrt.approx.f32" if isinstance(x, Float32) else "sqrt.rn.f64", type(x), x)


def sigmoid(x: Any) -> Any:
    if isinstance(x, Float32):
        decay = ptx.compute("ex2.approx.ftz.f32", Float32, x * -math.log2(math.e))
        return ptx.compute("rcp.approx.ftz.f32", Float32, decay + 1.0)
    return type(x)(1) / (library("exp", -x) + 1.0)


def one_plus_erf(x: Any) -> Any:
    """For GELU. erf takes half the instructions, and what it cancels is below a float32 sum's rounding."""
    return library("erf", x) + 1.0 if isinstance(x, Float32) else library("erfc", -x)


def wave(name: str, x: Any) -> Any:
    """sin or cos. In float32 the angle is reduced in float64, far below its own rounding."""
    if not isinstance(x, Float32):
        return library(name, x)
    half_turns = Float64(x) * (1 / math.pi)
    half_turns = half_turns + 0.5 if name == "cos" else half_turns
    nearest = whole(half_turns, "rni")
    rest, total = Float32(half_turns - nearest), Float32(_SINE_SERIES[-1])
    for coefficient in reversed(_SINE_SERIES[:-1]):
        total = fma(total, rest * rest, Float32(coefficient))
    return select(whole(nearest * 0.5, "rni") == nearest * 0.5, rest, -rest) * total
