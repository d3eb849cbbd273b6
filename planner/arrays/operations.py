"""The few operations that NumPy, CuPy and PyTorch spell differently. On tensors, autograd sees them."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsl_kernels.elements import COMPLEX, FLOATS, FP8, HALF
from planner.arrays.modes import is_tensor
from planner.model.layouts import numpy_dtype

PROMOTING = (FLOATS - FP8) | COMPLEX


def dtype_of(array: Any) -> str:
    """Whatever its byte order."""
    name = str(array.dtype)
    return array.dtype.name if name[0] in "<>" else name.removeprefix("torch.")


def common_type(first: str, second: str, of_tensors: bool) -> str | None:
    """What their library promotes two types to; None if it has no answer."""
    try:
        if of_tensors:
            torch = sys.modules["torch"]
            return str(torch.promote_types(getattr(torch, first), getattr(torch, second)))[len("torch.") :]
        return np.promote_types(numpy_dtype(first), numpy_dtype(second)).name
    except (AttributeError, RuntimeError, TypeError):
        return None


def cast(array: Any, dtype: str) -> Any:
    if is_tensor(array):
        return array.to(getattr(sys.modules["torch"], dtype))
    return array.astype(numpy_dtype(dtype), copy=False)


def promoted(a: Any, b: Any) -> tuple[Any, Any]:
    """Two arrays of one library in one type, if both are float or complex. Otherwise as they are."""
    if (first := dtype_of(a)) in PROMOTING and (second := dtype_of(b)) in PROMOTING:
        if dtype := common_type(first, second, is_tensor(a)):
            return cast(a, dtype), cast(b, dtype)
    return a, b


def strides_of(array: Any) -> tuple[int, ...]:
    """In the library's own unit."""
    return array.stride() if is_tensor(array) else array.strides


def permuted(array: Any, axes: Sequence[int]) -> Any:
    return array.permute(axes) if is_tensor(array) else array.transpose(axes)


def diagonal(array: Any, first: int, second: int) -> Any:
    """A view that is as writable as the array. Its last axis is the diagonal."""
    view = array.diagonal(0, first, second)
    if isinstance(view, np.ndarray):
        view.flags.writeable = array.flags.writeable
    return view


def summed(array: Any, axes: tuple[int, ...]) -> Any:
    """In the array's own type, and an array even if no axis is left."""
    dtype = dtype_of(array)
    if is_tensor(array):
        return array.sum(axes, dtype=array.dtype)
    wide = "float32" if dtype in HALF else dtype  # NumPy would round every partial sum.
    kept = [size for axis, size in enumerate(array.shape) if axis not in axes]
    return cast(array.sum(axes, numpy_dtype(wide), keepdims=True), dtype).reshape(kept)
