"""cuBLAS handles of our own, on which no other code leaves a setting, and a workspace for each stream.

With the workspace that a handle comes with, the bits depend on how many streams are busy, and a captured call
allocates inside its graph.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from planner import arrays
from planner.arrays.cupy_library import install_command
from planner.backends.cublas.bucketed import Matmul
from planner.gpu import driver
from planner.model.errors import UnsupportedError

_MOST_SHAPES = 1024  # of weights, for which a handle remembers Lt's algorithms


@cache
def nvmath() -> Any:
    try:
        import nvmath.bindings.cublas
        import nvmath.bindings.cublasLt
    except ImportError as error:
        raise UnsupportedError("the cublas route needs nvmath-python: pip install nvmath-python") from error
    return nvmath


class Workspace(NamedTuple):
    address: int  # 0 if the GPU has no room for one
    used: Any = None  # an event to record after each call, if the memory may pass to another stream
    owner: Any = None  # in a capture, an array to hold during the call


class Handle:
    """Serves one thread at a time, since a call is several kernels that pass data through the workspace."""

    def __init__(self, index: int) -> None:
        """For the current GPU."""
        cublas, lt = nvmath().bindings.cublas, nvmath().bindings.cublasLt
        try:
            with driver.relaxed_capture():
                self.pointer, lt_handle = cublas.create(), lt.create()
        except (cublas.cuBLASError, lt.cuBLASLtError) as error:
            raise UnsupportedError(
                f"cuBLAS did not start ({error}): free some of the GPU's memory"
            ) from error
        except (ImportError, OSError, RuntimeError) as error:
            raise UnsupportedError(f"cuBLAS did not load ({error}): {install_command()}") from error
        cublas.set_math_mode(self.pointer, int(cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION))
        self.workspace_size = (
            32 if driver.facts(index).capability >= (9, 0) else 4
        ) << 20  # as NVIDIA advises
        self.matmul = lru_cache(_MOST_SHAPES)(partial(Matmul, nvmath(), lt_handle, self.workspace_size))
        self.setting: tuple[int, ...] | None = None  # the stream, workspace and SMs that it last had
        self._index = index
        self._workspaces: dict[int | None, Workspace] = {}  # by the stream's id; None for the default stream

    def workspace(self, stream: int) -> Workspace:
        key = None
        if stream > driver.LEGACY_STREAM:
            if driver.is_capturing(stream):
                return self._graphs_own(stream)
            # A new stream may get the handle of a destroyed one that is still at work, but never its id.
            key = int(driver.checked(driver.api().cuStreamGetId(stream)))
        return self._workspaces.get(key) or self._claim(key)

    def _graphs_own(self, stream: int) -> Workspace:
        """A graph may be replayed on any stream, beside any other."""
        with driver.on_device(self._index):
            library = arrays.capturing_library(self._index, stream)
            array = library.empty((self.workspace_size,), "uint8", self._index, stream)
        return Workspace(library.address(array), owner=array)

    def _claim(self, key: int | None) -> Workspace:
        """That of a stream which has caught up, or else a new one."""
        with driver.on_device(self._index), driver.relaxed_capture():
            for other, workspace in self._workspaces.items():
                if None not in (key, other) and driver.has_happened(workspace.used):
                    self._workspaces[key] = self._workspaces.pop(other)
                    return workspace
            allocated = driver.api().cuMemAlloc(self.workspace_size)
            if allocated[0].name == "CUDA_ERROR_OUT_OF_MEMORY":
                return Workspace(0)
            address = int(driver.checked(allocated))
            self._workspaces[key] = Workspace(address, None if key is None else driver.new_event())
        return self._workspaces[key]


class _Handles(dict[int, Handle]):
    """One thread's, by GPU. They pass to later threads, as destroying one would wait for the whole GPU."""

    def __missing__(self, index: int) -> Handle:
        with driver.on_device(index):  # also gives a new thread the context that cuBLAS needs
            try:
                handle = _idle[index].pop()
            except IndexError:
                handle = Handle(index)
        self[index] = handle
        weakref.finalize(self, _idle[index].append, handle).atexit = False
        return handle


class _Thread(threading.local):
    def __init__(self) -> None:
        self.handles = _Handles()


_idle: defaultdict[int, list[Handle]] = defaultdict(list)
this_thread = _Thread()
