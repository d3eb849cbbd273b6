"""A list with new row counts, at little more than the cost of reading its arrays and making its results.

Lists that differ only in their members' rows share a *pattern*, which is checked once. What this path does
not take, the dispatcher's general one does, with the same choice and so the same bits.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import compress
from operator import mul
from typing import Any, Final, NamedTuple

from dsl_kernels.operands import EXTRAS, FACTORS, OUT, ROW, ROWS, SCALES, SLOT, SLOTS
from planner import arrays
from planner.arrays import HOST_INDEX, READERS, Unreadable
from planner.backends.base import Runner
from planner.checking import calls
from planner.checking.aliasing import ListSpans
from planner.checking.calls import Arguments, Options
from planner.checking.validation import Checked, check
from planner.gpu import driver, faults
from planner.model.errors import PlannerError
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import Problem, list_of
from planner.routing import buckets, chooser, placement
from planner.running.bounded import Bounded

_MOST_ENTRIES: Final = 1024
_MOST_MEMBERS: Final = 2**14  # in all the entries of one cache
_MOST_ROWS: Final = 2**30
_UNTRIED: Final[Any] = object()


def read_list(arguments: Arguments) -> tuple[Hashable, list[int], Any, Any]:
    """For the general path: a key, and the addresses, alphas and betas for its launch."""
    count = len(arguments.a)
    key: list[Any] = ["list"]
    addresses = [0] * (SLOTS * count + 1)
    alphas: tuple[Any, ...] = (1.0,) * count
    betas = alphas
    for name, values in calls.columns_of(arguments).items():
        kinds = set(map(type, values))
        if name in EXTRAS and any(calls.as_number(value) is not None for value in values):
            addresses[SLOT[name] : -1 : SLOTS] = [calls.extra_address(name, value) for value in values]
            key.append(name)
            continue
        if kinds == {type(None)}:
            continue
        if name in SCALES:
            numbers = values if kinds == {float} else list(map(calls.as_number, values))
            factors = tuple([1.0 if number is None else number for number in numbers])
            alphas, betas = (alphas, factors) if name == "beta" else (tuple(map(mul, alphas, factors)), betas)
            if kinds == {float}:
                continue
            key.append(tuple(map(type, factors)))
            values = [
                value if number is None else None for value, number in zip(values, numbers, strict=True)
            ]
        keys, addresses[SLOT[name] : -1 : SLOTS] = _read_all(values, count)
        key += name, keys
    key += [tuple([(x == 1) + 2 * (x == 0) for x in scalars]) for scalars in (alphas, betas)]
    return tuple(key), addresses, alphas, betas


class _Reading(NamedTuple):
    key: Hashable  # the pattern's
    rows: tuple[int, ...]
    addresses: list[Sequence[int]]  # for each operand, each member's
    alpha: float
    with_rows: dict[str, Any]  # the lists of arrays that have rows, by name


def _read_all(values: Any, count: int) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The keys and addresses of a list of arrays, or of one array that serves every member."""
    if not calls.is_sequence(values):
        key, address = READERS[type(values)](values)
        return (key,) * count, (address,) * count
    keys, addresses = zip(*[READERS[type(value)](value) for value in values], strict=True)
    return keys, addresses


def _read(given: Arguments) -> _Reading | None:
    """None unless each array that may have rows has `a`'s. An array's key begins with its type and shape."""
    a, b, out, terms, beta, offsets, ends = given
    if not (offsets is ends is None and type(beta) in (float, int) and beta and calls.is_sequence(b)):
        return None
    addresses: list[Sequence[int]] = [(0,) * len(a)] * SLOTS
    alpha, others, rows, with_rows = 1.0, list[Any](), (), {}
    for name, value in (("a", a), ("b", b), ("out", out), *terms.items()):
        if type(value) in (float, int) and name in FACTORS:
            alpha *= value
        elif value is not None:
            keys, addresses[SLOT[name]] = _read_all(value, len(a))
            if "m" in ROW[name].axes:
                if None in keys or not calls.is_sequence(value):
                    return None
                dtypes, shapes, *rest = zip(*keys, strict=True)
                own, *sides = zip(*shapes, strict=True)
                rows, keys, with_rows[name] = rows or own, (dtypes, *sides, *rest), value
                if own != rows or 1 + len(sides) != len(ROW[name].axes):
                    return None
            others.append((name, keys))
    return _Reading((*others, alpha == 1, alpha == 0, beta == 1), rows, addresses, alpha, with_rows)


class _Way(NamedTuple):
    runner: Runner  # which takes the members' rows first
    scratch: int
    summary: dict[str, Any]  # for `last_run`


class _Pattern:
    """From a list that has been checked with two rows in each member."""

    def __init__(self, checked: Checked, short: list[int], with_rows: list[str]) -> None:
        call, members = checked.call, checked.problem.members
        assert call.library is not None and call.device is not None
        self.library, self.device, self.dtype = call.library, call.device, checked.problem.out.dtype
        self.reports = faults.reports_of(call.device)
        self.members, self._short = members, short
        # Members that are alike share a number, so it does not matter which of them are empty.
        numbers: dict[Problem, int] = {}
        self.kinds = tuple(numbers.setdefault(member, place) for place, member in enumerate(members))
        self.columns = [member.out_n for member in members]
        self.costs = list(map(buckets.row_cost, members))
        # A single row hides its stride from the general path, which then takes it for packed and aligned.
        self.takes_one_row = {*with_rows} <= {"a", "out"} and all(
            operand.row_stride == width and width * operand.itemsize % FULL_ALIGNMENT == 0
            for member in members
            for operand, width in ((member.a, member.k), (member.out, member.out_n))
        )
        self.spans = (
            ListSpans(call.layouts, [SLOT[name] for name in with_rows]) if "out" in with_rows else None
        )
        self.last_apart: Any = None  # the addresses and rows that last passed its test

    def check_strides(self, with_rows: dict[str, Any], rows: Sequence[int]) -> None:
        """Of the members that have never had two rows, as a library judges only strides that are taken."""
        for place in (short := self._short):
            for name, each in with_rows.items() if rows[place] else ():
                self.library.describe(each[place], f"{name}[{place}]")
        self._short = [place for place in short if rows[place] < 2]

    def problem(self, kinds: Sequence[int], rows: Sequence[int]) -> Problem:
        pairs = list(zip(kinds, rows, strict=True))
        made = {(kind, m): replace(self.members[kind], m=m) for kind, m in set(pairs)}
        return list_of([made[pair] for pair in pairs])


def _is_regular(checked: Checked) -> bool:
    """Whether the rows decide nothing but the work, and the runner needs nothing but addresses."""
    call, problem = checked.call, checked.problem
    return (
        call.device != HOST_INDEX
        and checked.needs_backend
        and len(problem.members) == len(call.scalars)
        and not (call.has_lazy or problem.must_fit or problem.zero_alpha)
        and all(
            member.a.column_stride == member.out.column_stride == 1 and member.out_n > 1
            for member in problem.members
        )
        and not any(
            len(layout.shape) > len(ROWS[slot % SLOTS].axes)
            for slot, layout in enumerate(call.layouts)
            if layout
        )
    )


class Lists:
    """One dispatcher's, which chooses as `placement.winner` does."""

    def __init__(self, options: Options, record: threading.local) -> None:
        self._options, self._record = options, record
        self._patterns: Bounded[_Pattern | None] = Bounded(_MOST_ENTRIES, _MOST_MEMBERS)
        self._tuned: Bounded[Any] = Bounded(_MOST_ENTRIES, _MOST_MEMBERS)
        self._ways: Bounded[_Way | None] = Bounded(_MOST_ENTRIES, _MOST_MEMBERS)

    def run(self, given: Arguments, stream: Any) -> list[Any] | None:
        """None, with nothing done, for a call that the general path must run or refuse."""
        try:
            reading = _read(given)
        except (KeyError, Unreadable, RuntimeError, ValueError):  # no plain matrices
            return None
        if reading is None:
            return None
        key, rows, addresses, alpha, with_rows = reading
        if (pattern := self._patterns.get(key, _UNTRIED)) is _UNTRIED:
            with suppress(PlannerError):  # The general path says what is wrong with the true sizes.
                pattern = self._patterns.put(key, self._pattern(given, with_rows), len(rows))
        if not isinstance(pattern, _Pattern) or pattern.reports.word[0]:
            return None
        if not 0 < max(rows) <= _MOST_ROWS or (1 in rows and not pattern.takes_one_row):
            return None
        if pattern.spans and (addresses, rows) != pattern.last_apart:
            if pattern.spans.may_overlap(addresses, rows):
                return None
            pattern.last_apart = addresses, rows
        pattern.check_strides(with_rows, rows)

        library, device = pattern.library, pattern.device
        live = tuple(filter(None, rows))
        with driver.on_device(device):
            if (way := self._way(pattern, tuple(compress(pattern.kinds, rows)), live)) is None:
                return None
            handle = library.current_stream(device) if stream is None else driver.stream_handle(stream)
            if given.out is None:
                shapes = zip(rows, pattern.columns, strict=True)
                results = library.empties(shapes, pattern.dtype, device, handle)
                addresses[OUT] = tuple(map(library.address, results))
            else:
                results = list(given.out)
                if library.mark_written:
                    library.mark_written(results)
            if len(live) < len(rows):
                addresses = [tuple(compress(column, rows)) for column in addresses]
            # An asynchronous allocator frees on the current stream.
            with nullcontext() if stream is None else library.on_stream(device, handle):
                try:
                    scratch = library.empty((way.scratch,), "uint8", device, handle) if way.scratch else None
                except library.out_of_memory:
                    return None
                workspace = 0 if scratch is None else library.address(scratch)
                scalars = (alpha,) * len(live), (float(given.beta),) * len(live)
                report = way.runner(live, *addresses, 0, workspace, *scalars, handle)
                del scratch
            if stream is not None:
                arrays.hold(calls.flattened([results, *given.named().values()], True), device, stream)
        self._record.last = way.summary if report is None else {**way.summary, **report}
        return results

    def _pattern(self, given: Arguments, with_rows: dict[str, Any]) -> _Pattern | None:
        call = calls.describe(given, self._options)
        layouts = list(call.layouts)
        for name, each in with_rows.items():
            for slot, array in zip(range(SLOT[name], len(layouts), SLOTS), each, strict=True):
                # Not from the layout, which forgets the strides and the alignment of what has too few rows.
                described = arrays.library_of(array).describe(array)
                layouts[slot] = described._replace(shape=(2, *described.shape[1:])).layout
        checked = check(replace(call, layouts=tuple(layouts)), self._options)
        short = [place for place, a in enumerate(given.a) if a.shape[0] < 2]
        return _Pattern(checked, short, list(with_rows)) if _is_regular(checked) else None

    def _way(self, pattern: _Pattern, kinds: tuple[int, ...], rows: tuple[int, ...]) -> _Way | None:
        costs, most = [pattern.costs[kind] for kind in kinds], max(rows)
        # Of the rows, this is all that names a stored tuning result.
        key = (pattern, kinds, buckets.rounded_up(most), buckets.rounded_up(sum(map(mul, rows, costs))))
        if (tuned := self._tuned.get(key, _UNTRIED)) is _UNTRIED:
            problem, device = pattern.problem(kinds, rows), driver.facts(pattern.device)
            tuned = self._tuned.put(
                key, placement.tuned_for(problem, device, self._options.backend), len(rows)
            )
        choice = (pattern, kinds, buckets.list_edge(rows, costs), max(buckets.rounded_up(most, 1), 2), tuned)
        if (way := self._ways.get(choice, _UNTRIED)) is _UNTRIED:
            way = self._ways.put(choice, self._built(*choice), len(rows))
        return way

    def _built(
        self, pattern: _Pattern, kinds: Sequence[int], edge: int, most: int, tuned: Any
    ) -> _Way | None:
        """Chosen as if each member had `edge` rows, and with the grid and scratch for `most`."""
        backend, device = self._options.backend, driver.facts(pattern.device)
        backends: Any = chooser.backends_for(backend)
        at_edge, largest = (pattern.problem(kinds, [rows] * len(kinds)) for rows in (edge, most))
        with suppress(PlannerError):  # The call's own sizes may be within a limit that these are past.
            if first := placement.winner_at_edge(at_edge, device, backends, backend, tuned):
                candidate = chooser.resized(first, largest)
                resizer = getattr(candidate.backend, "list_resizer", None)
                if candidate.label == first.label and resizer and (runner := resizer(candidate)):
                    summary = {"backend": candidate.backend.name, "config": candidate.config}
                    return _Way(runner, candidate.scratch, summary)
        return None
