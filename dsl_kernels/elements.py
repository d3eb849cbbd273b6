"""Element types, named as NumPy and ml_dtypes name them. Does not import the DSL."""

from typing import Final

ITEMSIZE: Final = {
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int8": 1,
    "uint8": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "int32": 4,
    "float64": 8,
    "int64": 8,
    "complex64": 8,
    "complex128": 16,
}

# As tensor-core instructions spell them.
PTX_NAME: Final = {
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "int32": "s32",
}

FP8: Final = frozenset({"float8_e4m3fn", "float8_e5m2"})
HALF: Final = frozenset({"float16", "bfloat16"})
FLOATS: Final = FP8 | HALF | {"float32", "float64"}
COMPLEX: Final = frozenset({"complex64", "complex128"})
BYTE_INTEGERS: Final = frozenset({"int8", "uint8"})

INTEGER_RANGE: Final = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int32": (-(2**31), 2**31 - 1),
}


def exact_integer_depth(a: str, b: str) -> int:
    """The largest K at which no sum of products of these integer types can overflow int32."""
    largest_a, largest_b = (max(map(abs, INTEGER_RANGE[name])) for name in (a, b))
    return INTEGER_RANGE["int32"][1] // (largest_a * largest_b)
