"""Runs a call on NumPy arrays by way of a GPU."""

from __future__ import annotations

import re
import threading
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from dsl_kernels.operands import OUT, SLOTS, A, B
from planner import arrays
from planner.backends.base import Candidate
from planner.checking import aliasing
from planner.checking.calls import Arguments, Options, values_of
from planner.checking.validation import Checked
from planner.gpu import driver, faults
from planner.model import devices
from planner.model.errors import UnsupportedError
from planner.model.layouts import Layout, numpy_dtype
from planner.routing import chooser, placement
from planner.running.launches import Launch

# The driver, the runtime, cuBLAS and the DSL each have their own words for it.
_NO_MEMORY = re.compile("out.of.memory|MemoryAllocation|ALLOC_FAILED|STATUS_NOT_INITIALIZED", re.IGNORECASE)


class UploadingLaunch:
    """Stands in for a Launch: sends the inputs, runs one on the GPU, and waits for the result.

    Under backend="auto" the host takes the call if the GPU is full, or was lost to a fork.
    """

    def __init__(
        self, on_host: Checked, options: Options, candidate: Candidate, record: threading.local, promised: int
    ) -> None:
        self._on_host, self._on_gpu = on_host, placement.uploaded(on_host, options)
        self._options, self._candidate, self._record, self._promised = options, candidate, record, promised
        self._may_stay = options.backend == "auto" and not options.batch_invariant
        self._library, self._index = arrays.get_cupy(), driver.current_index()

    @cached_property
    def _launch(self) -> Launch:
        where = self._library, self._index
        return Launch(self._on_gpu, self._options, self._candidate, *where, self._record, self._promised)

    @cached_property
    def _host_launch(self) -> Launch:
        host = chooser.choose(self._on_host.problem, devices.HOST, chooser.backends_for("host")).winner
        where = arrays.NUMPY, arrays.HOST_INDEX
        return Launch(
            self._on_host, self._options, chooser.without_zero_products(host), *where, self._record, 0
        )

    def with_prepared(self, a: Any, b: Any) -> UploadingLaunch:
        return self  # what a prepared operand keeps is on the host

    def check(self, arguments: Arguments, addresses: list[int], workspace: Any, stream: Any) -> None:
        if driver.is_lost_to_a_fork() and not self._may_stay:
            raise UnsupportedError(placement.FORKED)
        self._host_launch.check(arguments, addresses, None, None)
        if not driver.is_lost_to_a_fork():
            bounds = values_of(arguments, self._on_host.call.is_list)[-1]
            self._launch.check_besides_arrays(bounds, [0] * len(addresses), workspace, stream)

    def run(
        self,
        arguments: tuple[Any, ...],
        addresses: list[int],
        alpha: Any,
        beta: Any,
        workspace: Any,
        stream: Any,
    ) -> Any:
        call, may_stay = self._on_host.call, self._may_stay
        if driver.is_lost_to_a_fork():
            if not may_stay:
                raise UnsupportedError(placement.FORKED)
            return self._host_launch.run(arguments, addresses, alpha, beta, None, None)
        if call.is_list:
            aliasing.overwritten(call.layouts, addresses[:-1])  # results must not overlap one another
        values = values_of(Arguments._make(arguments), call.is_list)
        with ExitStack() as context:
            try:
                context.enter_context(driver.on_device(self._index))
                self._launch.raise_reported(stream)
                stream = self._launch.stream_of(stream)
                buffers = self._sent(values, stream)
                on_gpu = [self._address(*each) for each in zip(buffers, values, addresses, strict=True)]
                self._launch.execute(values, on_gpu, alpha, beta, workspace, stream)
            except Exception as error:
                if not (may_stay and (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)))):
                    raise
                result = self._host_launch.run(arguments, addresses, alpha, beta, None, None)
                self._record.last = {**self._record.last, "short_of_memory": True}
                return result
            driver.synchronize(stream)  # A report, as of an overflow, must come before `out` is written.
            faults.reports_of(self._index).raise_any(None, "this call or an earlier one")
            for slot in range(OUT, len(values) - 1, call.width):
                values[slot] = self._fetch(slot, values[slot], on_gpu[slot], stream)
        return values[OUT::SLOTS] if call.is_list else values[OUT]

    def _sent(self, values: list[Any], stream: int) -> list[Any]:
        """A buffer on the GPU for each value that needs one, filled if it is an input."""
        if driver.is_capturing(stream):
            raise UnsupportedError("a call on NumPy arrays cannot be captured; move them to the GPU")
        buffers = [None] * len(values)
        for slot, layout in enumerate(self._on_gpu.layouts):
            if layout is None or layout.is_empty:
                continue
            if slot == B and self._on_gpu.call.own_transpose:
                buffers[B] = buffers[A]
                continue
            buffers[slot] = self._library.empty((layout.span[1],), "uint8", self._index, stream)
            is_kept = self._options.writes_in_part and values[slot] is not None  # in part, if it is `out`
            if slot % self._on_gpu.call.width != OUT or is_kept:
                source = values[slot] if self._keeps_strides(slot) else np.ascontiguousarray(values[slot])
                driver.copy(self._library.address(buffers[slot]), source.ctypes.data, layout.span[1], stream)
                driver.synchronize(stream)  # `source` may be a temporary
        return buffers

    def _address(self, buffer: Any, value: Any, on_host: int) -> int:
        if buffer is not None:
            return self._library.address(buffer)
        return 0 if isinstance(value, np.ndarray) else on_host  # An extra's may be a number.

    def _keeps_strides(self, slot: int) -> bool:
        here, there = self._on_host.layouts[slot], self._on_gpu.layouts[slot]
        return here is not None and there is not None and here.strides == there.strides

    def _fetch(self, slot: int, out: np.ndarray | None, address: int, stream: int) -> np.ndarray:
        layout: Layout = self._on_gpu.layouts[slot]  # type: ignore[assignment]
        result = (
            out
            if out is not None and self._keeps_strides(slot)
            else np.empty(layout.shape, numpy_dtype(layout.dtype))
        )
        if not layout.is_empty:
            driver.copy(result.ctypes.data, address, layout.span[1], stream)
            driver.synchronize(stream)
        if out is None or out is result:
            return result
        out[...] = result
        return out
