"""The four places that all of CuPy's products pass, `einsum`'s too. Its public functions stay themselves."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from planner.accelerating import referee
from planner.accelerating.referee import OTHER_TYPE, UNUSUAL, Product, decline, now
from planner.accelerating.report import SMALL, TALLY
from planner.model.layouts import numpy_dtype


def gates(cupy: Any) -> Iterator[tuple[Any, str, Any]]:
    referee.learn_types({numpy_dtype(name): name for name in referee.TYPES})
    for owner, attribute, function, run in (
        (cupy.ndarray, "__matmul__", "cupy @", _matmul),
        (cupy.ndarray, "dot", "cupy.dot", _dot),
        (cupy._core, "matmul", "cupy.matmul or einsum", _matmul),
        (cupy._core, "tensordot_core", "cupy.tensordot or inner", _tensordot),
    ):
        yield owner, attribute, _gate(cupy, getattr(owner, attribute), function, run)


def _gate(cupy: Any, original: Callable[..., Any], function: str, run: Callable[..., Any]) -> Any:
    ndarray, small = cupy.ndarray, (function, SMALL)

    @wraps(original)
    def gate(*args: Any, **kwargs: Any) -> Any:
        if now.policy is None:
            pass
        elif len(args) < 2 or not type(a := args[0]) is type(b := args[1]) is ndarray:
            decline(function, "an operand is not a plain array, or is given by name")
        elif (least := now.least.get(a.dtype)) is None:
            decline(function, OTHER_TYPE)
        elif a.nbytes * b.nbytes < least:
            TALLY[small] += 1
        elif a.data.device_id != cupy.cuda.runtime.getDevice():
            decline(function, "its arrays are not on the current GPU")
        elif run is _tensordot:
            return _tensordot(cupy, function, original, *args, **kwargs)
        elif len(args) + len(kwargs) <= 3 and kwargs.keys() <= {"out"}:
            if (result := run(cupy, function, *args, **kwargs)) is not None:
                return result
        return original(*args, **kwargs)

    return gate


def _matmul(cupy: Any, function: str, a: Any, b: Any, out: Any = None) -> Any:
    if min(a.ndim, b.ndim) < 2:
        return decline(function, "an operand is not a matrix")
    if out is not None and type(out) is not cupy.ndarray:
        return decline(function, "out is not a plain array")
    is_tf32 = False
    if a.dtype.char in "efdFD":
        known, setting = cupy._core._routines_linalg, cupy._core.get_compute_type(a.dtype)
        # Batches ignore the setting.
        is_tf32 = setting == known.COMPUTE_TYPE_TF32 and a.ndim == b.ndim == 2
        if not (is_tf32 or setting == known.COMPUTE_TYPE_DEFAULT):
            return decline(function, "CuPy's compute type is set")
    return referee.multiply(function, Product(a, b, out), is_tf32)


def _dot(cupy: Any, function: str, a: Any, b: Any, out: Any = None) -> Any:
    if b.ndim > 2 or (type(out) is cupy.ndarray and not out.flags.c_contiguous):
        return decline(function, UNUSUAL)
    return _matmul(cupy, function, a, b, out)


def _tensordot(
    cupy: Any, function: str, original: Any, a: Any, b: Any, out: Any, m: int, n: int, k: int, shape: Any
) -> Any:
    """Both operands have their summed axes first."""
    if out is not None or min(m, n, k) < 2 or a.dtype != b.dtype:
        decline(function, UNUSUAL)
        return original(a, b, out, m, n, k, shape)
    a, b = a.reshape(k, m), b.reshape(k, n)  # CuPy's own first step, so no copy is made twice.
    result = _matmul(cupy, function, a.T, b)
    return original(a, b, out, m, n, k, shape) if result is None else result.reshape(shape)
