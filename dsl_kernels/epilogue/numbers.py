"""Between stored elements and the numbers that kernels compute with (float32, float64 or int64).

Stored elements travel as bits: in an Int32's low bytes, or in an Int64.
"""

from typing import Any, Final

from cutlass import Boolean, Float32, Float64, Int32, Int64

from dsl_kernels import ptx
from dsl_kernels.elements import ELEMENTS, FP8, HALF, INTEGER_RANGE, ITEMSIZE

NUMBER: Final = {"float32": Float32, "float64": Float64, "int32": Int32, "int64": Int64}

_FP8_NAN: Final = 0x7F


def load(dtype: str, address: Int64, number: Any, enabled: Boolean | bool = True) -> Any:
    """An element of global memory as a `number`; zero where not enabled."""
    return decode(dtype, fetch(dtype, address, enabled), number)


def fetch(dtype: str, address: Int64, enabled: Boolean | bool = True) -> Any:
    return ptx.load_bits(ITEMSIZE[dtype], address, enabled)


def store(dtype: str, address: Int64, value: Any, enabled: Boolean | bool = True) -> None:
    ptx.store_bits(ITEMSIZE[dtype], address, encode(dtype, value), enabled)


def decode(dtype: str, bits: Any, number: Any) -> Any:
    """The value of an element's zero-extended bits."""
    if dtype in ("float32", "float64"):
        return number(bits.bitcast(NUMBER[dtype]))
    if dtype == "bfloat16":
        return number((bits << 16).bitcast(Float32))
    if dtype == "float16":
        return number(_widen_float16(bits))
    if dtype == "float8_e5m2":
        return number(_widen_float16(bits << 8))
    if dtype == "float8_e4m3fn":
        # As a float16 with the same exponent field it is 2^8 too small.
        value = _widen_float16(((bits & 0x7F) << 7) | ((bits & 0x80) << 8)) * 256.0
        return number(ptx.select((bits & 0x7F) != _FP8_NAN, value, float("nan")))
    return number((bits << 24) >> 24 if dtype == "int8" else bits)


def encode(dtype: str, value: Any) -> Any:
    """A value's bits, rounded once to nearest even. Integers and fp8 saturate. Higher bits are arbitrary."""
    if dtype in INTEGER_RANGE:
        return _to_integer(dtype, value)
    if dtype == "float64":
        return Float64(value).bitcast(Int64)
    if dtype == "float32":
        return Float32(value).bitcast(Int32)
    if dtype in FP8:
        return _to_fp8(dtype, _narrow(value))
    return encode_pair(dtype, value, Float32(0))


def encode_pair(dtype: str, low: Any, high: Any) -> Int32:
    """Two neighbouring elements of one or two bytes each."""
    if dtype in HALF:
        return ptx.compute(f"cvt.rn.{ELEMENTS[dtype].ptx}x2.f32", Int32, _narrow(high), _narrow(low))
    return ptx.compute("prmt.b32", Int32, encode(dtype, low), encode(dtype, high), 0x0040)


def _widen_float16(bits: Int32) -> Float32:
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, low; }"
    return ptx.asm(text, [Float32], [bits], pure=True)[0]


def _narrow(value: Any) -> Float32:
    """To float32 by rounding to odd, after which rounding to a shorter type is still a single rounding."""
    if isinstance(value, Float32):
        return value
    truncated = ptx.compute("cvt.rz.f32.f64", Float32, value)
    return (truncated.bitcast(Int32) | Int32(Float64(truncated) != value)).bitcast(Float32)


def _to_integer(dtype: str, value: Any) -> Int32:
    if isinstance(value, Int32):
        return value
    kind = ELEMENTS[dtype].ptx
    if isinstance(value, Int64):
        return ptx.compute(f"cvt.sat.{kind}.s64", Int32, value)
    rounded = ptx.compute(f"cvt.rni.{kind}.f{value.width}", Int32, value)
    # Only the float32 conversion turns NaN into zero by itself.
    return rounded if isinstance(value, Float32) else ptx.select(value == value, rounded, 0)


def _to_fp8(dtype: str, value: Float32) -> Int32:
    """In software, as compute capability 8.0 has no such conversion."""
    element = ELEMENTS[dtype]
    assert element.limits is not None
    mantissa, largest = element.digits - 1, float(element.limits[1])
    least_exponent = 2 - 2 ** (element.bits - element.digits - 1)
    least_normal = (least_exponent + 127) << 23
    bits = value.bitcast(Int32)
    size = ptx.compute("min.f32", Float32, (bits & 0x7FFFFFFF).bitcast(Float32), Float32(largest))
    exponent = ptx.compute("max.s32", Int32, size.bitcast(Int32) & 0x7F800000, least_normal)
    # Adding a power of two whose last place is the fp8 step rounds, and leaves the count of steps.
    anchor = exponent + ((23 - mantissa) << 23)
    steps = (size + anchor.bitcast(Float32)).bitcast(Int32) - anchor
    code = steps + ((exponent - least_normal) >> (23 - mantissa))
    return ptx.select((bits & 0x7FFFFFFF) <= 0x7F800000, code | ((bits >> 24) & 0x80), _FP8_NAN)
