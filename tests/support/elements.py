"""Element types and seeded values, stated apart from the library's own tables."""

import ml_dtypes
import numpy as np

FP8 = ("float8_e4m3fn", "float8_e5m2")


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name) if name in (*FP8, "bfloat16") else name)


def is_integer(dtype):
    return np.dtype(dtype).kind in "iu"


def is_complex(dtype):
    return np.dtype(dtype).kind == "c"


def roundoff(dtype):
    return 0.0 if is_integer(dtype) else float(ml_dtypes.finfo(dtype).eps) / 2


def widen(values):
    values = np.asarray(values)
    with np.errstate(invalid="ignore"):
        return values.astype(np.complex128 if is_complex(values.dtype) else np.float64)


def round_to(values, dtype):
    """To nearest even. Integers and fp8 saturate, and an integer has 0 for NaN."""
    if is_integer(dtype):
        limits = np.iinfo(dtype)
        return np.clip(np.rint(np.nan_to_num(values, nan=0.0)), limits.min, limits.max).astype(dtype)
    if dtype.name in FP8:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = np.clip(values, -largest, largest)
    with np.errstate(over="ignore", invalid="ignore"):
        # ml_dtypes converts by way of float32, which would round twice. So round here, in float64.
        info = ml_dtypes.finfo(dtype)
        last_place = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
        return np.asarray(np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)).astype(dtype)


class Values:
    """Seeded NumPy arrays. Small integers make every sum exact, so that the least race shows."""

    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def random(self, shape, dtype="bfloat16"):
        """Standard normal values, or integers from the whole range of a byte."""
        dtype = dtype_of(dtype)
        if is_integer(dtype):
            low = 0 if dtype.kind == "u" else -128
            return self.generator.integers(low, low + 256, shape).astype(dtype)
        values = self.generator.standard_normal(shape)
        if is_complex(dtype):
            values = values + 1j * self.generator.standard_normal(shape)
        return np.asarray(values).astype(dtype)

    def small_integers(self, shape, dtype="bfloat16"):
        return self.generator.integers(0 if dtype == "uint8" else -2, 3, shape).astype(dtype_of(dtype))

    def scales(self, shape, around=1.0):
        return np.asarray(around * self.generator.uniform(0.5, 1.5, shape), np.float32)


def full(shape, value, dtype="bfloat16"):
    return np.full(shape, value, dtype_of(dtype))
