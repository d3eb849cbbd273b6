"""A candidate bound to one signature of arguments: everything between the caller's arrays and a runner."""

from __future__ import annotations

import copy
import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsl_kernels.operands import OUT, SLOT, SLOTS, C
from planner import arrays
from planner.arrays import HOST_INDEX, Library
from planner.backends.base import WORKSPACE_ALIGNMENT, Candidate
from planner.checking import aliasing
from planner.checking.calls import BY_SIZES, Arguments, Options, place, values_of
from planner.checking.shapes import boundaries
from planner.checking.sizes import checked_values
from planner.checking.validation import Checked
from planner.gpu import driver, faults, staging
from planner.model.errors import InvalidProblemError
from planner.model.integers import round_up
from planner.model.layouts import FULL_ALIGNMENT, Layout
from planner.running.scratch import Way, Ways

# For each input: its slot, the open range of distances from `out` at which their spans meet, and the one
# distance, if any, at which that is harmless.
NearOut = tuple[tuple[int, int, int, int | None], ...]
_LAZY_OUT = "out is a conjugated or negated view; give a plain tensor"


def distances_that_overlap(layouts: Sequence[Layout | None]) -> NearOut:
    out = layouts[OUT]
    assert out is not None
    ranges = []
    for slot, layout in enumerate(layouts):
        if slot != OUT and layout and not layout.is_empty:
            harmless = 0 if slot == C and aliasing.updates_in_place(layout, out) else None
            ranges.append((slot, out.span[0] - layout.span[1], out.span[1] - layout.span[0], harmless))
    return tuple(ranges)


def _aligned(size: int) -> int:
    return round_up(size, WORKSPACE_ALIGNMENT)


class Launch:
    """Holds no arrays, and may run from many threads at once.

    `values` and `addresses` have `Call.width` entries for each product, and then one for the boundaries.
    """

    def __init__(
        self,
        checked: Checked,
        options: Options,
        candidate: Candidate,
        library: Library,
        index: int,
        record: threading.local,
        promised_workspace: int,
    ) -> None:
        call = checked.call
        self.checked = checked
        self._library, self._index, self._width = library, index, call.width
        self.record = record
        self._promised_workspace = promised_workspace
        self._scratch = candidate.scratch if checked.needs_backend else 0
        self._prepared: tuple[Any, Any] | None = None
        self._ways = Ways(candidate, options, library, index, checked.needs_backend)
        self.way = self._ways.planned
        self._reports = None if index == HOST_INDEX else faults.reports_of(index)

        # What the runner touches: not a c that beta=0 leaves unread, nor boundaries that are copied anyway.
        touched = [
            None if slot % call.width == C and call.scalars[slot // SLOTS].zero_beta else layout
            for slot, layout in enumerate(checked.layouts)
        ]
        self._device_offsets = call.offsets is not None and not call.offsets_on_host
        self._packed_offsets = (
            call.offsets is not None
            and self._device_offsets
            and call.offsets.is_contiguous
            and not call.has_lazy
        )
        self._layouts = (*touched, call.offsets if self._packed_offsets else None)
        self._unread = [slot for slot, layout in enumerate(touched) if checked.layouts[slot] and not layout]
        read_lazily = [SLOT[name] for name in call.lazily_conjugated]
        self._lazy = [
            (slot, layout)
            for slot, layout in enumerate(touched)
            if layout and not layout.is_empty and call.has_lazy and slot not in read_lazily
        ]
        self._allocated = [
            (slot, layout) for slot, layout in enumerate(checked.layouts) if layout and not call.layouts[slot]
        ]
        has_blanks = options.writes_in_part and self._allocated
        self._zeroed_bytes = self._allocated[0][1].span[1] if has_blanks else 0
        self._is_sized = options.grouped == BY_SIZES
        self._last_aliasing: tuple[Sequence[int], set[int]] = ((), set())

        self.near_out = () if call.is_list or self._allocated else distances_that_overlap(self._layouts)
        self.is_direct = (
            index != HOST_INDEX
            and checked.needs_backend
            and not (call.is_list or self._lazy or self._unread or has_blanks)
            and call.device == index
            and (call.offsets is None or self._packed_offsets)
        )

    def with_prepared(self, a: Any, b: Any) -> Launch:
        """The launch for a call whose `a` or `b`, where not None, is the store of a prepared operand."""
        launch = copy.copy(self)
        launch._prepared = a, b
        return launch

    def run(
        self,
        arguments: tuple[Any, ...],
        addresses: list[int],
        alpha: Any,
        beta: Any,
        workspace: Any,
        stream: Any,
    ) -> Any:
        library, index = self._library, self._index
        self.raise_reported(stream)
        with driver.on_device(index):
            handle = self.stream_of(stream)
            values = values_of(Arguments._make(arguments), self.checked.call.is_list)
            if library.mark_written:  # first, as a call may be interrupted once it has written
                library.mark_written([out for out in values[OUT :: self._width] if out is not None])
            for slot, layout in self._allocated:
                values[slot] = library.empty(layout.shape, layout.dtype, index, handle)
                addresses[slot] = library.address(values[slot])
            if stream is None:
                self.execute(values, addresses, alpha, beta, workspace, handle)
            else:
                with library.on_stream(index, handle):  # an asynchronous allocator frees on the current one
                    self.execute(values, addresses, alpha, beta, workspace, handle)
                arrays.hold((*values, workspace), index, stream)
        return values[OUT :: self._width] if self.checked.call.is_list else values[OUT]

    def check(self, arguments: Arguments, addresses: list[int], workspace: Any, stream: Any) -> None:
        """Raise what `run` would, short of memory running out, and write nothing."""
        values = values_of(arguments, self.checked.call.is_list)
        self.check_besides_arrays(values[-1], addresses, workspace, stream)
        if self.checked.needs_backend:
            if any(out is not None and self._library.is_lazy(out) for out in values[OUT :: self._width]):
                raise InvalidProblemError(_LAZY_OUT)
            self._overwritten(addresses)

    def check_besides_arrays(self, offsets: Any, addresses: list[int], workspace: Any, stream: Any) -> None:
        self.raise_reported(stream)
        with driver.on_device(self._index):
            self._boundaries_at_hand(offsets, self.stream_of(stream))
            if workspace is not None:
                _, size = self._callers_workspace(workspace, addresses)
                if self._scratch:
                    self._ways.within_workspace(size, self._promised_workspace)

    def raise_reported(self, stream: Any) -> None:
        if self._reports and self._reports.word[0]:
            self._reports.raise_any(self.stream_of(stream))

    def stream_of(self, stream: Any) -> int:
        handle = None if stream is None else driver.stream_handle(stream)
        if self._index == HOST_INDEX:
            if handle is not None:
                driver.wait_on_host(handle)
            return 0
        return self._library.current_stream(self._index) if handle is None else handle

    def execute(
        self, values: Sequence[Any], addresses: list[int], alpha: Any, beta: Any, workspace: Any, stream: int
    ) -> None:
        """The general case. The device is current and the results exist."""
        checked = self.checked
        held: list[Any] = []  # scratch lives until the runner has queued its work
        bounds = self._boundaries_at_hand(values[-1], stream)
        (candidate, runner, summary), scratch = self._find_scratch(workspace, addresses, stream, held)
        if self._prepared and hasattr(runner, "with_prepared"):
            runner = runner.with_prepared(*self._prepared)
        if self._zeroed_bytes and self._index == HOST_INDEX:
            ctypes.memset(addresses[OUT], 0, self._zeroed_bytes)
        elif self._zeroed_bytes:
            driver.zero(addresses[OUT], self._zeroed_bytes, stream)
        if not checked.needs_backend:
            self.record.last = self.way.summary
            has_boundaries = checked.call.offsets is not None and not self._is_sized
            if has_boundaries and not checked.layouts[OUT].is_empty:  # type: ignore[union-attr]
                with self._library.on_stream(self._index, stream):
                    values[OUT][...] = 0  # there are no groups to own anything
            return

        self._copy_awkward_inputs(values, addresses, stream, held)
        if checked.call.offsets_on_host and bounds is not None:
            if candidate.uploads_offsets:
                addresses[-1] = scratch + _aligned(candidate.workspace)
                staging.send(bounds.tobytes(), addresses[-1], stream)
            else:
                addresses[-1] = bounds.ctypes.data
        if checked.call.is_list:
            report = runner(*self._by_operand(addresses, alpha, beta, scratch), stream)
        else:
            report = runner(*addresses, scratch, alpha, beta, stream)
        self.record.last = summary if report is None else {**summary, **report}

    def _by_operand(self, addresses: list[int], alphas: Any, betas: Any, scratch: int) -> list[Any]:
        """A list's arguments for the runner, which knows nothing of empty members."""
        columns = [*(addresses[slot:-1:SLOTS] for slot in range(SLOTS)), alphas, betas]
        if len(alphas) != self.checked.problem.groups:
            live = [out is not None and not out.is_empty for out in self._layouts[OUT::SLOTS]]
            columns = [[x for x, kept in zip(column, live, strict=True) if kept] for column in columns]
        return [*map(tuple, columns[:SLOTS]), 0, scratch, *map(tuple, columns[SLOTS:])]

    def _boundaries_at_hand(self, offsets: Any, stream: int) -> np.ndarray | None:
        """Check the boundaries if they are on the host, or if PLANNER_CHECK asks for them to be fetched."""
        call = self.checked.call
        if call.offsets is None:
            return None
        library = arrays.library_of(offsets)
        if call.offsets_on_host:
            return self._valid(library.to_numpy(offsets))
        if faults.checks_requested() and not driver.is_capturing(stream):
            with library.on_stream(self._index, stream):
                self._valid(library.to_numpy(offsets))
        return None

    def _valid(self, values: np.ndarray) -> np.ndarray:
        checked = self.checked
        if self._is_sized:
            return checked_values(values, checked.layouts[OUT].shape, checked.problem.offsets.depth)  # type: ignore[union-attr]
        return boundaries(values, checked.call.ends, checked.ragged_extent)

    def _copy_awkward_inputs(
        self, values: Sequence[Any], addresses: list[int], stream: int, held: list[Any]
    ) -> None:
        """Point `addresses` at copies of lazy inputs, strided boundaries and inputs that `out` overlaps."""
        library, call = self._library, self.checked.call
        for slot in self._unread:
            addresses[slot] = 0
        for slot, layout in self._lazy:
            if library.is_lazy(values[slot]):
                if slot % self._width == OUT:
                    raise InvalidProblemError(_LAZY_OUT)
                with library.on_stream(self._index, stream):
                    held.append(library.resolved(values[slot], layout))
                addresses[slot] = library.address(held[-1])
        if call.offsets is not None and self._device_offsets and not self._packed_offsets:
            owner = arrays.library_of(values[-1])
            with owner.on_stream(self._index, stream):
                held.append(owner.empty(call.offsets.shape, call.offsets.dtype, self._index))
                held[-1][...] = values[-1]
            addresses[-1] = owner.address(held[-1])

        for slot in self._overwritten(addresses):
            # The copy is of the whole span, so that it keeps the strides and alignment of the plan.
            low, high = self._layouts[slot].span  # type: ignore[union-attr]
            source = addresses[slot] + low
            target = self._allocate(high - low + FULL_ALIGNMENT, stream, held) + source % FULL_ALIGNMENT
            if self._index == HOST_INDEX:
                ctypes.memmove(target, source, high - low)
            else:
                driver.copy(target, source, high - low, stream)
            addresses[slot] = target - low

    def _overwritten(self, addresses: list[int]) -> set[int]:
        if len(self._allocated) == len(self.checked.call.scalars):
            return set()
        if not self.checked.call.is_list:
            out = addresses[OUT]
            if not any(low < addresses[slot] - out < high for slot, low, high, _ in self.near_out):
                return set()
        seen, found = self._last_aliasing
        if seen != addresses:
            found = aliasing.overwritten(self._layouts, addresses, self._width)
            self._last_aliasing = addresses.copy(), found
        return found

    def _find_scratch(
        self, workspace: Any, addresses: list[int], stream: int, held: list[Any]
    ) -> tuple[Way, int]:
        given = None if workspace is None else self._callers_workspace(workspace, addresses)
        if given and (mark_written := arrays.library_of(workspace).mark_written):
            mark_written((workspace,))
        if not self._scratch:
            return self._ways.planned, 0
        if given and (way := self._ways.within_workspace(given[1], self._promised_workspace)):
            return way, given[0]
        return self._ways.allocating(lambda size: self._allocate(size, stream, held))

    def _allocate(self, size: int, stream: int, held: list[Any]) -> int:
        padding = WORKSPACE_ALIGNMENT if self._index == HOST_INDEX else 0
        held.append(self._library.empty((size + padding,), "uint8", self._index, stream))
        address = self._library.address(held[-1])
        return _aligned(address) if padding else address

    def _callers_workspace(self, workspace: Any, addresses: list[int]) -> tuple[int, int]:
        library = arrays.library_of(workspace, "workspace")
        buffer = library.describe(workspace, "workspace")
        if buffer.device != self._index:
            raise InvalidProblemError(
                f"workspace is on {place(buffer.device)}; the plan needs it on {place(self._index)}"
            )
        if not buffer.layout.is_contiguous or not library.is_writable(workspace):
            raise InvalidProblemError("workspace is strided or read-only; give a contiguous, writable array")
        start, stop = _aligned(buffer.address), buffer.address + workspace.nbytes
        for slot, (layout, address) in enumerate(zip(self._layouts, addresses, strict=True)):
            if (
                layout
                and self._scratch
                and address + layout.span[0] < stop
                and start < address + layout.span[1]
            ):
                name = self.checked.call.name(slot) if slot < len(addresses) - 1 else "offsets"
                raise InvalidProblemError(f"workspace overlaps {name}; give it memory of its own")
        return start, max(stop - start, 0)
