"""A snapshot of an operand, with which a route may keep what it derives from it."""

from math import prod
from typing import Any

from dsl_kernels.operands import ROW
from planner import arrays
from planner.arrays.numpy_library import is_irregular
from planner.backends.ozaki.kept import Store
from planner.checking.shapes import check_limit
from planner.gpu import driver, faults, lifetimes
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.layouts import contiguous_strides
from planner.model.problem import MAX_EXTENT


class Prepared:
    """What `planner.prepare` returns. Pass it as the operand that it was prepared for."""

    def __init__(self, snapshot: Any, side: str, replayed: bool = False) -> None:
        """Nothing can be kept with a snapshot that was taken in a capture, as each replay takes it anew."""
        self.__planner_array__ = snapshot
        self.side = side
        library = arrays.library_of(snapshot)
        device = library.describe(snapshot).device
        self.store = None if replayed or device == arrays.HOST_INDEX else Store(library, device)
        self._library, self._device = library, device
        self._stream = None if device == arrays.HOST_INDEX else library.current_stream(device)

    def keep_for(self, stream: int | None) -> None:
        """The caller cannot see the snapshot, so a graph or another stream that has just read it holds it."""
        if self._stream is None:
            return
        stream = self._library.current_stream(self._device) if stream is None else stream
        if stream != self._stream or driver.is_capturing(stream):
            with driver.on_device(self._device):
                lifetimes.keep(self.__planner_array__, stream)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.__planner_array__.shape)

    @property
    def dtype(self) -> Any:
        return self.__planner_array__.dtype

    def __repr__(self) -> str:
        return f"<prepared {self.side}: {self.dtype} {self.shape}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self.__planner_array__, self.side)


def _check_operand(dtype: str, shape: tuple[int, ...], side: str) -> None:
    """What no product would take is refused before it is copied."""
    if dtype not in (allowed := ROW[side].dtypes(dtype)):
        raise InvalidProblemError(f"x is {dtype}; it must be {', '.join(sorted(allowed))}")
    if not shape:
        raise InvalidProblemError("x is a scalar; give an array with at least one axis")
    check_limit("a side of x", max(shape[-2:]), MAX_EXTENT)
    check_limit("the batch size", prod(shape[:-2]), MAX_EXTENT)


def check_side(side: Any) -> None:
    if not isinstance(side, str) or side not in ("a", "b"):
        raise InvalidProblemError(f'side is {side!r}; give "a" for the left operand or "b" for the right')


def snapshot_of(x: Any, side: str) -> Prepared:
    check_side(side)
    is_foreign = arrays.is_foreign(x)
    x = x if arrays.find_library(x) else arrays.adopt(x, "x")
    library = arrays.library_of(x, "x")
    if library.needs_gradient(x):
        raise UnsupportedError("x requires gradients, which a snapshot would drop; prepare x.detach()")
    dtype, shape, strides, device, _ = library.describe(x, "x")
    _check_operand(dtype, shape, side)
    if library is arrays.NUMPY and is_irregular(x):
        strides = contiguous_strides(shape)  # as a plan for x has it
    with driver.on_device(device):
        if device != arrays.HOST_INDEX:
            faults.reports_of(device).raise_any(library.current_stream(device))
        if len(shape) > 1 and 0 < abs(strides[-2]) < abs(strides[-1]):  # so that a plan for x takes it too
            snapshot = library.empty((*shape[:-2], shape[-1], shape[-2]), dtype, device).swapaxes(-1, -2)
        else:
            snapshot = library.empty(shape, dtype, device)
        snapshot[...] = x
        if device == arrays.HOST_INDEX:
            return Prepared(snapshot, side)
        stream = library.current_stream(device)
        if is_foreign:  # Its library does not know our stream, and could reuse it before the copy has run.
            lifetimes.keep(x, stream)
        return Prepared(snapshot, side, driver.is_capturing(stream))
