"""Quantised matrices with random codes, and their elements in float64 by way of ml_dtypes."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import planner
from tests.support.arrays import ROWS, library_named, put

TYPES = ["float8_e4m3fn", "float8_e5m2", "int8", "uint8", "float4_e2m1fn", "int4", "uint4"]
E8M0 = "float8_e8m0fnu"


def type_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def is_packed(dtype):
    return dtype in TYPES[4:]


def decoded(codes, dtype):
    """ml_dtypes keeps a 4-bit value in a byte's low half."""
    return codes.astype(np.uint8).view(type_named(dtype)).astype(np.float32).astype(np.float64)


def packed(codes):
    """A half that holds no element is set, so that reading it shows."""
    padded = np.concatenate([codes, np.full((*codes.shape[:-1], codes.shape[-1] % 2), 15)], -1)
    return (padded[..., ::2] + 16 * padded[..., 1::2]).astype(np.uint8)


def spread(array, block, shape):
    rows, columns = (
        np.arange(size) // (step or max(size, 1)) for size, step in zip(shape[-2:], block, strict=True)
    )
    return array[..., rows[:, None], columns]


@dataclass
class Sample:
    codes: np.ndarray
    dtype: str
    scales: np.ndarray
    scale_dtype: str
    block: tuple
    zero_points: object = None
    tensor_scale: object = None

    @staticmethod
    def drawn(shape, dtype, block, scale_dtype="float32", zeros=None, factor=None, seed=0, size=1.0):
        """Elements are finite and at most about `size`. `zeros` is a number or a type; `factor` a number, or
        the count of axes that it lacks.
        """
        rng, count = np.random.default_rng(seed), 16 if is_packed(dtype) else 256
        values = decoded(np.arange(count), dtype)
        usable = np.flatnonzero(np.abs(values) <= 255)
        grid = (
            *shape[:-2],
            *(-(-n // (step or max(n, 1))) for n, step in zip(shape[-2:], block, strict=True)),
        )
        scales = (rng.uniform(0.5, 2, grid) * size / np.abs(values[usable]).max()).astype(
            type_named(scale_dtype)
        )
        if isinstance(zeros, str):
            zeros = rng.integers(0, 16, grid).astype(type_named(zeros))
        if isinstance(factor, int):
            factor = rng.uniform(0.5, 2, shape[:-factor]).astype(np.float32)
        return Sample(rng.choice(usable, shape), dtype, scales, scale_dtype, block, zeros, factor)

    def elements(self, number=np.float64):
        """Each step is rounded to `number`."""
        shape, zeros = self.codes.shape, self.zero_points
        zeros = spread(zeros, self.block, shape) if isinstance(zeros, np.ndarray) else zeros or 0
        factor = np.asarray(1 if self.tensor_scale is None else self.tensor_scale)
        factor = factor.reshape(factor.shape + (1,) * (len(shape) - factor.ndim))
        steps = decoded(self.codes, self.dtype), zeros, spread(self.scales, self.block, shape), factor
        values, zeros, scales, factor = (np.asarray(step).astype(number) for step in steps)
        with np.errstate(all="ignore"):
            return (values - zeros) * scales * factor

    def on(self, library, layout=ROWS, scale_layout=ROWS):
        """Each array lies among bytes of 0xFF. Types of one byte go as bytes, which CuPy needs."""
        library = library_named(library)

        def placed(array, layout):
            return put(library, array, layout) if isinstance(array, np.ndarray) else array

        scales = self.scales.view(np.uint8) if self.scales.itemsize == 1 else self.scales
        return planner.Quantized(
            placed(packed(self.codes) if is_packed(self.dtype) else self.codes.astype(np.uint8), layout),
            placed(scales, scale_layout),
            block=self.block,
            dtype=self.dtype,
            scale_dtype=self.scale_dtype,
            zero_points=placed(self.zero_points, scale_layout),
            tensor_scale=placed(self.tensor_scale, ROWS),
            shape=self.codes.shape,
        )
