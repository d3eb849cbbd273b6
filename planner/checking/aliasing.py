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
