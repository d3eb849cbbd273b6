"""A quantised operand as the layers below the public `Quantized` see it: its arrays and their format."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Final, TypeVar

import numpy as np

from dsl_kernels.elements import FP8
from dsl_kernels.operands import PARTS
from dsl_kernels.quantized.formats import Format
from planner.model.errors import InvalidProblemError
from planner.model.layouts import Spec, numpy_dtype

_Self = TypeVar("_Self", bound="Coded")
PART_NAMES: Final = ("values", *PARTS)


def retyped(array: Any, dtype: str) -> Any:
    """The same memory as items of another type. CuPy has no fp8, so there those stay bytes."""
    if isinstance(array, Spec):
        return Spec(array.shape, dtype, array.strides)
    if hasattr(array, "stride"):
        return array.view(getattr(sys.modules["torch"], dtype))
    return array if dtype in FP8 and not isinstance(array, np.ndarray) else array.view(numpy_dtype(dtype))


def viewed(array: Any, view: Callable[[Any], Any]) -> Any:
    """`view(array)`, for a `Spec` too."""
    if not isinstance(array, Spec):
        return view(array)
    seen = view(np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), array.shape, array.strides))
    return Spec(seen.shape, array.dtype, seen.strides)


class Coded:
    """`arrays` are the values and the PARTS, or None. All have the same number of axes.

    `dtype` is that of the values, or inside a call the type that the operand stands in for.
    """

    __array_ufunc__ = None  # NumPy would take it for a sequence of objects.

    def __init__(self, arrays: tuple[Any, ...], format: Format, dtype: Any = None) -> None:
        self.arrays, self.format = arrays, format
        self.dtype: Any = format.dtype if dtype is None else dtype

    @classmethod
    def _of(cls: type[_Self], arrays: tuple[Any, ...], format: Format, dtype: Any = None) -> _Self:
        made = object.__new__(cls)
        Coded.__init__(made, arrays, format, dtype)
        return made

    def _viewed(self: _Self, view: Callable[[Any], Any], format: Format) -> _Self:
        views = [None if array is None else viewed(array, view) for array in self.arrays]
        return self._of(tuple(views), format, self.dtype)

    def mapped(self: _Self, change: Callable[[Any], Any]) -> _Self:
        """With `change(array)` for each of its arrays."""
        changed = [None if array is None else change(array) for array in self.arrays]
        return self._of(tuple(changed), self.format, self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.elements(self.arrays[0].shape)

    @property
    def ndim(self) -> int:
        return len(self.arrays[0].shape)

    @property
    def is_column_major(self) -> bool:
        """Whether the values are packed down the columns, or else lie closer together that way."""
        values = self.arrays[0]
        *_, row, column = values.stride() if hasattr(values, "stride") else values.strides
        return self.format.packed == -2 if self.format.packed else bool(0 < abs(row) < abs(column))

    @property
    def mT(self: _Self) -> _Self:
        """Each matrix transposed, with no copy."""
        return self._viewed(lambda array: array.swapaxes(-1, -2), self.format.transposed())

    @property
    def T(self: _Self) -> _Self:
        if self.ndim != 2:
            raise InvalidProblemError(f".T is for one matrix, and the shape is {self.shape}; use .mT")
        return self.mT

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self: _Self, index: Any) -> _Self:
        """Integers and slices of the leading axes, with no copy."""
        entries = index if isinstance(index, tuple) else (index,)
        are_plain = all(isinstance(entry, (int, np.integer, slice)) for entry in entries)
        if len(entries) > self.ndim - 2 or not are_plain or any(type(entry) is bool for entry in entries):
            raise InvalidProblemError(
                f"the index is {index!r}, and the shape {self.shape}; only the axes before the last two can "
                "be indexed, by integers and slices"
            )
        return self._viewed(lambda array: array[entries], self.format)


def standing_for(operand: Any, dtype: Any) -> Any:
    """A quantised operand that passes for an array of this type. Any other is left as it is."""
    return Coded(operand.arrays, operand.format, dtype) if isinstance(operand, Coded) else operand
