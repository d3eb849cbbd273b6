"""`planner.prepare`: a snapshot of an operand, which keeps what the CRT scheme derives from it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Literal

from planner import arrays, driver, lifetimes
from planner.errors import InvalidProblemError, UnsupportedError


class _Kept:
    """Device memory that one stream fills and any stream may read."""

    def __init__(self, key: Hashable, memory: Any, stream: int) -> None:
        self.key, self.memory = key, memory
        self._filled = driver.new_event()
        weakref.finalize(self, driver.api().cuEventDestroy, self._filled).atexit = False
        driver.checked(driver.api().cuEventRecord(self._filled, stream))

    def use_on(self, stream: int) -> None:
        if not driver.has_happened(self._filled):
            flags = driver.api().CUevent_wait_flags
            flag = (
                flags.CU_EVENT_WAIT_EXTERNAL if driver.is_capturing(stream) else flags.CU_EVENT_WAIT_DEFAULT
            )
            driver.checked(driver.api().cuStreamWaitEvent(stream, self._filled, int(flag)))


class Prepared:
    """What `planner.prepare` returns. Pass it as the operand that it was prepared for."""

    def __init__(self, snapshot: Any, side: str, replayed: bool = False) -> None:
        self.__planner_array__ = snapshot
        self.side = side
        self._replayed = replayed  # Taken in a capture: each replay takes it anew, so nothing can be kept.
        self._kept: dict[str, _Kept] = {}
        self._lock = threading.Lock()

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


class Loan:
    """One call's use of what prepared operands keep. Ending it holds that memory until the stream is done."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._used: list[_Kept] = []

    def __enter__(self) -> Loan:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._used:
            lifetimes.keep(self._used, self._stream)

    def kept(self, owner: Prepared, name: str, key: Hashable, size: int, fill: Callable[[int], None]) -> int:
        """The address of `size` bytes that `fill` has written for this key, or 0 where they cannot be kept.

        Each name holds its latest key only.
        """
        if owner._replayed:
            return 0
        snapshot, stream = owner.__planner_array__, self._stream
        library = arrays.library_of(snapshot)
        with owner._lock:
            kept = owner._kept.get(name)
            if kept is not None and kept.key == key:
                kept.use_on(stream)
            elif driver.is_capturing(stream):  # Captured work has not run, so it cannot serve other calls.
                return 0
            else:
                kept = None
                owner._kept.pop(name, None)
                try:
                    memory = library.empty((size,), "uint8", library.describe(snapshot).device, stream)
                except library.out_of_memory:
                    return 0
                fill(library.address(memory))
                kept = owner._kept[name] = _Kept(key, memory, stream)
        self._used.append(kept)
        return library.address(kept.memory)


def is_on_gpu(operand: Prepared) -> bool:
    snapshot = operand.__planner_array__
    return arrays.library_of(snapshot).describe(snapshot).device != arrays.HOST_INDEX


def prepare(x: Any, side: Literal["a", "b"]) -> Prepared:
    """A snapshot of `x` that serves as operand `side` of `matmul` and of plans, on every route.

    Later changes to `x` do not reach it. On a GPU, the first product by the CRT scheme leaves its residues
    with the snapshot, and later products with the same count of moduli reuse them.
    """
    if not isinstance(side, str) or side not in ("a", "b"):
        raise InvalidProblemError(f'side is {side!r}; give "a" for the left operand or "b" for the right')
    is_foreign = arrays.is_foreign(x)
    x = arrays.adopt(x, "x")
    library = arrays.library_of(x, "x")
    if library.requires_grad(x) and library.records_gradients():
        raise UnsupportedError("x requires gradients, which a snapshot would drop; prepare x.detach()")
    dtype, shape, strides, device, _ = library.describe(x, "x")
    if not shape:
        raise InvalidProblemError("x is a scalar; give an array with at least one axis")
    with driver.on_device(device):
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
