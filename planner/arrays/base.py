"""What the planner needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from planner.arrays.modes import is_compiling
from planner.model.errors import UnsupportedError
from planner.model.layouts import Layout

HOST_INDEX = -1


# The addresses of a, b and out if they are like those that it was made from, and may be used now; else None.
Recogniser = Callable[[Any, Any, Any], tuple[int, int, int] | None]


class Unreadable(Exception):
    """An object cannot be passed to a backend as it is."""


class NeedsGradientError(UnsupportedError):
    """Only a call that autograd records may take this array."""


class Description(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: int  # a GPU's index, or HOST_INDEX
    address: int

    @property
    def layout(self) -> Layout:
        return Layout.of(self.dtype, self.shape, self.strides, self.address)


class Library(ABC):
    """Streams are raw handles. Whatever touches a GPU expects it to be the current one."""

    name: str
    out_of_memory: type[BaseException] = MemoryError
    current_stream: Callable[[int], int]  # of a GPU
    current_device: Callable[[], int]
    # Tells the library that these arrays were changed behind its back, if it wants to know.
    mark_written: Callable[[Sequence[Any]], None] | None = None

    @staticmethod
    @abstractmethod
    def read(array: Any) -> tuple[Hashable, int]:
        """A key, equal only for arrays that can share a launch, and the address. Runs in every call."""

    def key_of(self, array: Description) -> Hashable:
        """The key that `read` gives for such an array on a GPU."""
        raise NotImplementedError

    @abstractmethod
    def describe(self, array: Any, argument: str = "an array") -> Description: ...

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str, device: int, stream: int | None = None) -> Any:
        """A new row-major array, safe to use and then drop on `stream` (by default, the current one).

        In a capture its memory belongs to the graph.
        """

    def empties(self, shapes: Iterable[Sequence[int]], dtype: str, device: int, stream: int) -> list[Any]:
        """`empty` for each shape, on a GPU."""
        return [self.empty(shape, dtype, device, stream) for shape in shapes]

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def from_dlpack(self, producer: Any) -> Any:
        """A view, ready on the current stream."""

    @abstractmethod
    def to_numpy(self, array: Any) -> np.ndarray:
        """The values of an integer array. For one on a GPU, waits for the current stream."""

    def recogniser(self, a: Any, b: Any, out: Any) -> Recogniser | None:
        """Quicker than three calls of `read`, if the library has a way. It keeps no array."""
        return None

    def watcher(self, arrays: tuple[Any, ...]) -> Callable[[], bool]:
        """Tells whether these distinct arrays are surely as they are now, and may be used as they may now."""
        read = self.read
        readings = [*map(read, arrays)]
        return lambda: not is_compiling() and [*map(read, arrays)] == readings

    def on_stream(self, device: int, stream: int) -> AbstractContextManager[Any]:
        """Makes `stream` the library's current one for a block."""
        return nullcontext()

    def available(self, device: int, free: int) -> int:
        """The bytes that `empty` may still get, given those that the driver has free."""
        return free

    def owns_capture(self, device: int, stream: int) -> bool:
        """Whether its allocator knows of the capture under way on `stream`, and serves that graph."""
        return False

    def _empty_on(self, stream: int, shape: Sequence[int], dtype: str, device: int) -> Any:
        """A pool keeps each stream's blocks apart, so this one needs no protection on `stream`."""
        with self.on_stream(device, stream):
            array = self.empty(shape, dtype, device)
        with suppress(AttributeError):  # memory from no pool
            self._owner_of(array).planner_stream = stream
        return array

    def _owner_of(self, array: Any) -> Any:
        """What keeps the memory of a GPU array from being reused."""
        return array

    def protect(self, array: Any, device: int, stream: Any, handle: int) -> Any:
        """What must outlive the work on `array` now queued on the caller's `stream`, or None."""
        if handle == self.current_stream(device):
            return None
        owner = self._owner_of(array)
        return None if getattr(owner, "planner_stream", None) == handle else owner

    def is_writable(self, array: Any) -> bool:
        return True

    def needs_gradient(self, array: Any) -> bool:
        return False

    def is_lazy(self, array: Any) -> bool:
        """Whether it is conjugated or negated without its memory showing it. Its key shows it."""
        return False

    def is_conjugated(self, array: Any) -> bool:
        """Whether it is lazy in that way alone."""
        return False

    def resolved(self, array: Any, layout: Layout) -> Any:
        """The span of an array, with its true values in memory."""
        return array
