"""Exact steps on float64 bits. Floating-point ones are spelled in PTX, so that no compiler fuses them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from cutlass import Float64, Int32, Int64, Uint32

from dsl_kernels import ptx
from dsl_kernels.ozaki.constants import KEY_BITS, LOG_BITS, SUBNORMAL_LIFT

ROUNDER = 1.5 * 2.0**52  # Adding it rounds to an integer, which the sum's low bits then hold.


def multiply(a: Float64, b: Any) -> Float64:
    return ptx.compute("mul.rn.f64", Float64, a, Float64(b))


def add(a: Float64, b: Any) -> Float64:
    return ptx.compute("add.rn.f64", Float64, a, Float64(b))


def subtract(a: Any, b: Any) -> Float64:
    return ptx.compute("sub.rn.f64", Float64, Float64(a), Float64(b))


def fma(a: Float64, b: Any, c: Any) -> Float64:
    return ptx.compute("fma.rn.f64", Float64, a, Float64(b), Float64(c))


def largest(values: Sequence[Any]) -> Any:
    kind = type(values[0])
    suffix = {Int32: "s32", Uint32: "u32", Int64: "s64"}[kind]
    return reduce(lambda a, b: ptx.compute(f"max.{suffix}", kind, a, kind(b)), values)


def smaller(a: Int32, b: Any) -> Int32:
    return ptx.compute("min.s32", Int32, a, Int32(b))


def from_words(low: Any, high: Any) -> Float64:
    return ptx.asm("mov.b64 $0, {$1, $2};", [Float64], [low, high], pure=True)[0]


def high_word(x: Float64) -> Uint32:
    return Uint32(x.bitcast(Int64) >> 32)


def factors_of(exponent: Int32) -> tuple[Float64, Float64]:
    """Two powers of two that make 2^exponent. Applied in order, only the second can round."""
    last = smaller(largest([exponent, -1022]), 1023)
    first = smaller(largest([exponent - last, -1022]), 1023)
    return from_words(0, (first + 1023) << 20), from_words(0, (last + 1023) << 20)


def scaled(x: Float64, factors: tuple[Float64, Float64]) -> Float64:
    return multiply(multiply(x, factors[0]), factors[1])


def ldexp(x: Float64, exponent: Int32) -> Float64:
    return scaled(x, factors_of(exponent))


def key_of(x: Float64) -> Uint32:
    """See `constants.KEY_BITS`."""
    magnitude = high_word(x) & Uint32(0x7FFFFFFF)
    lifted = high_word(multiply(ptx.compute("abs.f64", Float64, x), 2.0**SUBNORMAL_LIFT))
    return ptx.select(
        magnitude < Uint32(1 << KEY_BITS), lifted, magnitude + Uint32(SUBNORMAL_LIFT << KEY_BITS)
    )


def log_below(x: Any) -> Int32:
    """See `constants.LOG_BITS`."""
    return Int32(high_word(Float64(x)) >> (20 - LOG_BITS)) - (1023 << LOG_BITS)
