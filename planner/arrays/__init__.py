"""The one place that tells CuPy, PyTorch and NumPy apart."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from planner.arrays.base import HOST_INDEX, Description, Library, Unreadable
from planner.arrays.cupy_library import CuPyLibrary
from planner.arrays.foreign import CudaArray
from planner.arrays.modes import has_own_dispatch
from planner.arrays.numpy_library import NumPyLibrary, has_own_arithmetic, is_irregular, require_plain
from planner.arrays.stand_ins import StandIn
from planner.gpu import driver, lifetimes
from planner.model.errors import InvalidProblemError, PlannerError, UnsupportedError

__all__ = ["HOST_INDEX", "NUMPY", "READERS", "Description", "Library", "Unreadable"]

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 1, 2, 3, 13

NUMPY = NumPyLibrary()

# `Library.read` for each type of array that has been seen.
READERS: dict[type, Callable[[Any], tuple[Hashable, int]]] = {type(None): lambda _: (None, 0)}
_libraries: dict[type, Library] = {}


@cache
def get_cupy() -> Library:
    return CuPyLibrary()


@cache
def get_torch() -> Library:
    from planner.arrays.torch_library import TorchLibrary

    return TorchLibrary()


def find_library(array: Any) -> Library | None:
    """The library of a NumPy, CuPy or PyTorch array; None for anything else."""
    kind = type(array)
    if kind in _libraries:
        return _libraries[kind]
    library: Library
    if isinstance(array, np.ndarray):
        library = NUMPY
        if has_own_arithmetic(array):
            return library  # which refuses it when asked to describe it
    elif isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        library = get_torch()
        if has_own_dispatch(array):
            return library  # such as a fake tensor, whose address must not be asked for
    elif isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        library = get_cupy()
    else:
        return array.library if kind is StandIn else None
    READERS[kind] = library.read
    _libraries[kind] = library
    return library


def library_of(array: Any, argument: str = "an argument") -> Library:
    library = find_library(array)
    if library is None:
        raise InvalidProblemError(
            f"{argument} is a {type(array).__name__}; give a CuPy, PyTorch or NumPy array, or a DLPack one"
        )
    return library


def is_foreign(array: Any) -> bool:
    """Whether it is an array of some other library, which `adopt` can read."""
    return find_library(array) is None and (
        hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")
    )


def _dlpack_device(producer: Any, argument: str) -> int:
    kind, index = producer.__dlpack_device__()
    if kind in (_DLPACK_CPU, _DLPACK_PINNED):
        return HOST_INDEX
    if kind in (_DLPACK_CUDA, _DLPACK_MANAGED):
        return int(index)
    raise UnsupportedError(f"{argument} is on DLPack device type {kind}; it must be on the CPU or a CUDA GPU")


def adopt(array: Any, argument: str, into: Library | None = None, stream: int | None = None) -> Any:
    """An input as an array that a backend can read, copied only if it is an irregular NumPy array.

    A DLPack producer becomes a view in the library `into`, or else in CuPy or NumPy, ready on `stream`.
    """
    array = getattr(array, "__planner_array__", array)
    require_plain(array, argument)
    if is_foreign(array):
        array = _view_through_dlpack(array, argument, into, stream)
    if find_library(array) is NUMPY and is_irregular(array):
        return np.array(array, array.dtype.newbyteorder("="), order="C")
    return array


def _view_through_dlpack(array: Any, argument: str, into: Library | None, stream: int | None) -> Any:
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise UnsupportedError(
            f"{argument} is a JAX tracer, which has no memory yet; under jax.jit, make the call from a "
            'buffer_callback, as the section "JAX" of docs/api.md shows'
        )
    try:
        producer = array if hasattr(array, "__dlpack__") else CudaArray(array)
        device = _dlpack_device(producer, argument)
        if into is None or into.name != "PyTorch":
            into = NUMPY if device == HOST_INDEX else get_cupy()
        if device == HOST_INDEX:
            return into.from_dlpack(producer)
        with driver.on_device(device):
            with into.on_stream(device, into.current_stream(device) if stream is None else stream):
                return into.from_dlpack(producer)
    except PlannerError:
        raise
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{argument} is a {type(array).__name__} that cannot be read through DLPack ({error}); convert "
            "it to a PyTorch or NumPy array"
        ) from error


def hold(values: Iterable[Any], device: int, stream: Any) -> None:
    """Keep these arrays' memory from reuse until the work now on the caller's `stream` is done.

    A library orders reuse only on its own current stream, so it would hand out a dropped array at once.
    """
    if device == HOST_INDEX:
        return
    handle = driver.stream_handle(stream)
    plain = [value for value in values if type(value) in _libraries]
    owners = [_libraries[type(value)].protect(value, device, stream, handle) for value in plain]
    if any(owner is not None for owner in owners):
        with driver.on_device(device):
            lifetimes.keep(owners, handle)


@contextmanager
def working_on(library: Library, device: int, stream: Any = None) -> Iterator[None]:
    """For a block of the library's own operations on that device's arrays, in the order of `stream`."""
    if device == HOST_INDEX:
        if stream is not None:
            driver.wait_on_host(driver.stream_handle(stream))
        yield
        return
    handle = library.current_stream(device) if stream is None else driver.stream_handle(stream)
    with driver.on_device(device), library.on_stream(device, handle):
        yield


def capturing_library(device: int, stream: int) -> Library:
    """The library to take memory from for a capture. PyTorch's own graphs can share theirs."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized() and get_torch().owns_capture(device, stream):
        return get_torch()
    return get_cupy()
