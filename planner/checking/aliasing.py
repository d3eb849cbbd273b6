"""Finds the inputs that a call would overwrite before it has read them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.operands import OUT, SLOTS, C
from planner.checking.calls import slot_name
from planner.model.errors import InvalidProblemError
from planner.model.layouts import Layout, overlaps, overlaps_itself


def updates_in_place(c: Layout | None, out: Layout | None) -> bool:
    """Whether `c` and `out`, if they start at one address, are the same array, which backends allow."""
    return c is not None and out is not None and c[:3] == out[:3]


class _Interval(NamedTuple):
    low: int
    high: int
    slot: int
    layout: Layout
    is_result: bool


def overwritten(layouts: Sequence[Layout | None], addresses: Sequence[int], width: int = SLOTS) -> set[int]:
    """The slots of the inputs that share memory with a result. Results that share memory are an error."""
    spans = [
        _Interval(address + span[0], address + span[1], slot, layout, slot % width == OUT)
        for slot, (layout, address) in enumerate(zip(layouts, addresses, strict=True))
        if layout and (span := layout.span) != (0, 0)
    ]
    found: set[int] = set()
    for cluster in _clusters(spans):
        for result, source in _meetings(_folded(cluster, addresses) if len(cluster) > 2 else cluster, found):
            distance = addresses[source.slot] - addresses[result.slot]
            is_own_c = distance == 0 and source.slot - result.slot == C - OUT
            if is_own_c and updates_in_place(source.layout, result.layout):
                continue
            if not overlaps(result.layout, source.layout, distance):
                continue
            if _is_result(source):
                first, second = (slot_name(s, is_list=True) for s in sorted((result.slot, source.slot)))
                raise InvalidProblemError(f"{first} and {second} overlap; each result needs its own memory")
            found.add(source.slot)
    return found


class ListSpans:
    """A quick test for a list at any row counts, from its layouts with two rows in the slots `with_rows`."""

    def __init__(self, layouts: Sequence[Layout | None], with_rows: Sequence[int]) -> None:
        columns = {slot: layouts[slot::SLOTS] for slot in (OUT, *range(SLOTS)) if any(layouts[slot::SLOTS])}
        self._slots = list(columns)  # the results' first

        def reach(slot: int, layout: Layout | None) -> tuple[int, int, int]:
            """The span of one row, and the bytes from a row to the next."""
            if layout is None or slot not in with_rows:
                return *(layout.span if layout else (0, 0)), 0
            one_row = layout._replace(shape=(1, *layout.shape[1:]))
            return *one_row.span, layout.strides[0] * ITEMSIZE[layout.dtype]

        self._reaches = np.array(
            [[reach(slot, each) for each in own] for slot, own in columns.items()], np.int64
        )
        self._may_update = np.array(list(map(updates_in_place, layouts[C::SLOTS], layouts[OUT::SLOTS])))

    def may_overlap(self, addresses: Sequence[Sequence[int]], rows: Sequence[int]) -> bool:
        """Whether a result's span meets another's, or an input's other than its own `c` in place."""
        starts, counts = np.array([addresses[slot] for slot in self._slots], np.int64), np.array(rows)
        grown = self._reaches[..., 2] * (counts - 1)
        lows = starts + self._reaches[..., 0] + np.minimum(grown, 0)
        highs = starts + self._reaches[..., 1] + np.maximum(grown, 0)
        is_used = np.repeat([counts > 0], len(starts), axis=0)
        if C in self._slots:
            at = self._slots.index(C)
            is_used[at] &= ~(self._may_update & (starts[at] == starts[0]))
        # Sorted apart, spans that meet still show as a start before the previous end.
        firsts, ends = np.sort(lows[0, is_used[0]]), np.sort(highs[0, is_used[0]])
        begun = np.searchsorted(firsts, highs[1:][is_used[1:]], "left")
        ended = np.searchsorted(ends, lows[1:][is_used[1:]], "right")
        return bool((firsts[1:] < ends[:-1]).any() or (begun > ended).any())


def check_irregular_results(outs: Sequence[Any]) -> None:
    """For NumPy results that are written by way of copies, which would hide how they overlap."""
    layouts: list[Layout | None] = [None] * (SLOTS * len(outs))
    addresses = [0] * len(layouts)
    for slot, out in zip(range(OUT, len(layouts), SLOTS), outs, strict=True):
        if isinstance(out, np.ndarray):
            layouts[slot] = layout = Layout.of("uint8", (*out.shape, out.itemsize), (*out.strides, 1))
            addresses[slot] = out.ctypes.data
            if overlaps_itself(layout):
                raise InvalidProblemError(
                    f"{slot_name(slot, len(outs) > 1)} overlaps itself; give a plain array"
                )
    overwritten(layouts, addresses)


def _is_result(interval: _Interval) -> bool:
    return interval.is_result


def _clusters(spans: list[_Interval]) -> Iterator[list[_Interval]]:
    """The runs of two or more spans with no gap between them, and a result among them."""
    runs: list[list[_Interval]] = []
    reach = 0
    for span in sorted(spans):
        if not runs or span.low >= reach:
            runs.append([])
            reach = span.high
        runs[-1].append(span)
        reach = max(reach, span.high)
    return (run for run in runs if len(run) > 1 and any(map(_is_result, run)))


def _folded(spans: list[_Interval], addresses: Sequence[int]) -> list[_Interval]:
    """Where the arrays lie modulo a pitch. That parts a matrix's column blocks, whose spans all meet."""
    widest = max(filter(_is_result, spans), key=lambda span: span.high - span.low).layout
    pitches = [abs(stride) * ITEMSIZE[widest.dtype] for stride in widest.strides if stride]
    if not pitches:
        return spans

    def within(layout: Layout, pitch: int) -> tuple[int, int]:
        strides = tuple(step if step * ITEMSIZE[layout.dtype] % pitch else 0 for step in layout.strides)
        low, high = layout._replace(strides=strides).span
        return low, min(high - low, pitch)

    pitch = min(pitches, key=lambda pitch: within(widest, pitch)[1] / pitch)
    folded = []
    for _, _, slot, layout, is_result in spans:
        low, width = within(layout, pitch)
        low = (addresses[slot] + low) % pitch
        starts = (low, low - pitch) if low + width > pitch else (low,)  # It wraps round.
        folded += [_Interval(start, start + width, slot, layout, is_result) for start in starts]
    return folded


def _meetings(intervals: list[_Interval], settled: set[int]) -> Iterator[tuple[_Interval, _Interval]]:
    """Each result with each other interval that meets it, until that one's slot is in `settled`."""
    inputs: list[_Interval] = []
    results: list[_Interval] = []
    for new in sorted(intervals):
        results = [old for old in results if old.high > new.low]
        yield from ((old, new) for old in results if new.slot not in settled)
        if _is_result(new):
            inputs = [old for old in inputs if old.high > new.low and old.slot not in settled]
            yield from ((new, old) for old in inputs)
        (results if _is_result(new) else inputs).append(new)
