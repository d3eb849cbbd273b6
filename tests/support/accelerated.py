"""`accelerate()` with every call forced our way, and real CuPy arrays over host memory."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from planner import arrays
from planner.accelerating import Acceleration
from planner.accelerating.referee import Policy
from planner.arrays import HOST_INDEX
from planner.arrays.cupy_library import CuPyLibrary
from planner.model.layouts import Layout, numpy_dtype


def forced(backend="host"):
    return Acceleration(Policy(forced=backend))


def reasons(acceleration):
    return " ".join(row.reason for row in acceleration.report().rows if not row.is_routed)


def as_cupy(values):
    """CuPy's views and checks work on it. Its kernels would not."""
    import cupy

    memory = cupy.cuda.UnownedMemory(values.ctypes.data, values.nbytes, values, 0)
    return cupy.ndarray(values.shape, values.dtype, cupy.cuda.MemoryPointer(memory, 0), values.strides)


def as_numpy(array):
    strides = [stride // array.itemsize for stride in array.strides]
    return Layout.of(array.dtype.name, array.shape, strides).view(array.data.ptr).copy()


class _CuPyOnTheHost(CuPyLibrary):
    def __init__(self):
        self.current_stream = lambda device: 0

    def describe(self, array, argument="an array"):
        return super().describe(array, argument)._replace(device=HOST_INDEX)

    def empty(self, shape, dtype, device, stream=None):
        return as_cupy(np.full(shape, np.nan, numpy_dtype(dtype)))


@contextmanager
def cupy_on_the_host():
    """Yields the calls that reach CuPy's four compiled products, for which NumPy stands in."""
    import cupy

    library, reached = _CuPyOnTheHost(), []

    def compiled(function):
        def run(a, b, *others, **keywords):
            reached.append(function)
            return as_cupy(np.asarray(function(as_numpy(a), as_numpy(b), *others[1:])))

        return run

    def tensordot(a, b, m, n, k, shape):
        return (a.reshape(k, m).T @ b.reshape(k, n)).reshape(shape)

    with (
        mock.patch.dict(arrays.READERS, {cupy.ndarray: library.read}),
        mock.patch.dict(arrays._libraries, {cupy.ndarray: library}),
        mock.patch.object(cupy.cuda.runtime, "getDevice", lambda: 0),
        mock.patch.multiple(cupy, asarray=lambda array: array, asanyarray=lambda array: array),
        mock.patch.multiple(cupy.ndarray, __matmul__=compiled(np.matmul), dot=compiled(np.dot)),
        mock.patch.multiple(cupy._core, matmul=compiled(np.matmul), tensordot_core=compiled(tensordot)),
    ):
        yield reached
