"""Where an array's elements lie in memory, and whether two arrays share any."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from math import gcd, prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from dsl_kernels.elements import FP8, ITEMSIZE
from planner.model.errors import InvalidProblemError

FULL_ALIGNMENT = 16

# Deciding overlap exactly is NP-hard. Past this much search, the answer is "it may".
_OVERLAP_EFFORT = 100_000
# Every spelling of a type, in lower case, for the API and the command line alike. NumPy's own serve too.
_SPELLINGS = {name: name for name in ITEMSIZE} | {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "double": "float64",
}
_TWO_READINGS = ("float", "int")  # 64 bits to NumPy, and 32 to PyTorch


def dtype_name(dtype: Any, argument: str = "dtype") -> str:
    """The name of a NumPy or PyTorch type, or of one given by name."""
    name = str(dtype).removeprefix("torch.")
    if name.lower() in _SPELLINGS:
        return _SPELLINGS[name.lower()]
    if dtype is not None and name not in _TWO_READINGS:  # NumPy takes None for float64.
        if name != str(dtype):
            return name
        with suppress(TypeError, ValueError, SyntaxError):
            return np.dtype(dtype).name
    raise InvalidProblemError(
        f"{argument} is {dtype!r}, which is not a type or not just one; give one such as 'float32' or 'bf16'"
    )


@cache
def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16" or name in FP8:
        import ml_dtypes  # takes most of a second, which only those who need it should pay

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def turned(values: Sequence[int]) -> tuple[int, ...]:
    """The shape or strides of an array's transposed matrices. A vector's stay as they are."""
    return (*values[:-2], *values[:-3:-1])


@dataclass(frozen=True, init=False)
class Spec:
    """Stands for an array when planning. Strides count elements, and default to row-major."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]

    def __init__(self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> None:
        try:
            sizes = tuple(map(operator.index, shape))
            steps = contiguous_strides(sizes) if strides is None else tuple(map(operator.index, strides))
        except TypeError:
            raise InvalidProblemError(
                f"Spec has shape {shape!r} and strides {strides!r}; give sequences of integers"
            ) from None
        if any(size < 0 for size in sizes):
            raise InvalidProblemError(f"Spec has shape {sizes}; no size may be negative")
        if len(steps) != len(sizes):
            raise InvalidProblemError(f"Spec has strides {steps}; shape {sizes} needs one for each axis")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "strides", steps)


class Layout(NamedTuple):
    """Strides count elements, and are 0 where they mean nothing: on axes of size 1, and in empty arrays."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int

    @staticmethod
    def of(
        dtype: str, shape: Sequence[int], strides: Sequence[int] | None = None, address: int = 0
    ) -> Layout:
        if 0 in shape:
            return Layout(dtype, tuple(shape), (0,) * len(shape), FULL_ALIGNMENT)
        axes = zip(shape, contiguous_strides(shape) if strides is None else strides, strict=True)
        steps = tuple([stride if size > 1 else 0 for size, stride in axes])
        return Layout(dtype, tuple(shape), steps, gcd(address, FULL_ALIGNMENT))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_contiguous(self) -> bool:
        return self.strides == Layout.of(self.dtype, self.shape).strides

    @property
    def span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, counted from the first element."""
        if self.is_empty:
            return 0, 0
        itemsize = ITEMSIZE[self.dtype]
        reaches = [
            (size - 1) * stride * itemsize for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize

    @property
    def has_gaps(self) -> bool:
        """False only if every byte of the span belongs to an element."""
        covered = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if stride > covered:
                return True
            covered += stride * (size - 1)
        return False

    def view(self, address: int) -> np.ndarray:
        """A NumPy array over the memory at `address`, which it does not own."""
        dtype = numpy_dtype(self.dtype)
        return np.empty(self.shape, dtype) if self.is_empty else self.untyped_view(address).view(dtype)

    def untyped_view(self, address: int) -> np.ndarray:
        itemsize = ITEMSIZE[self.dtype]
        interface = {
            "version": 3,
            "data": (address, False),
            "typestr": f"|V{itemsize}",
            "shape": self.shape,
            "strides": tuple(stride * itemsize for stride in self.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


# NumPy's overlap solver looks only at addresses, so it can be asked about memory that is not there.
_ANYWHERE = 1 << 60


def _shares_memory(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


@lru_cache(maxsize=4096)
def overlaps(first: Layout, second: Layout, distance: int) -> bool:
    """Whether two arrays share a byte when the second starts `distance` bytes after the first."""
    return _shares_memory(first.untyped_view(_ANYWHERE), second.untyped_view(_ANYWHERE + distance))


def overlaps_itself(layout: Layout) -> bool:
    if layout.is_empty or layout.is_contiguous:
        return False
    # Two indices that meet first differ on some axis, and shifting both moves one of them to 0 there.
    view = layout.untyped_view(_ANYWHERE)
    for _ in layout.shape:
        if _shares_memory(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False
