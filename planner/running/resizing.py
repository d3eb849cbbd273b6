"""A new number of rows in microseconds: one launch serves a whole bucket, and takes the number at run time.

Calls that differ only in their rows share a *pattern*. What a launch holds is constant or linear in the
rows, so checking the call at two sizes checks it at all that are smaller.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Final

from dsl_kernels.operands import OUT, RARE, ROW, A
from dsl_kernels.quantized.formats import WHOLE
from planner.backends.base import Candidate
from planner.checking.calls import FORMATS, Call, Options
from planner.checking.validation import Checked, check
from planner.gpu import driver
from planner.model.errors import PlannerError, UnsupportedError
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import Form
from planner.routing import buckets, placement
from planner.running.bounded import Bounded
from planner.running.direct import Direct
from planner.running.launches import Launch, NearOut, distances_that_overlap

_MOST_PATTERNS: Final = 1024
_MOST_BUCKETS: Final = 4096
_BUCKETS_THAT_SHOW_VARYING_ROWS: Final = 3
STANDS_IN: Final = "stands_in"
MAY_BE_SYMMETRIC: Final = "one start"  # In a key: a and b have one address, and transposed shapes.
_UNTRIED: Final[Any] = object()
# Where the axis lies in each operand that has it, counted from the end.
_PLACES: Final = {
    axis: {name: row.axes.index(axis) - len(row.axes) for name, row in ROW.items() if axis in row.axes}
    for axis in "mk"
}
_GATHERED_PLACES: Final = {
    axis: {name: place for name, place in places.items() if name != "a"} | {"index": -1}
    for axis, places in _PLACES.items()
}

Pattern = tuple[Hashable, int, dict[str, int]]  # the call's key less its rows; the rows; where they lie


def pattern_of(key: Any, grouped: bool) -> Pattern | None:
    """From a dispatcher's key, in which an array's entry begins with its type, shape and strides."""
    a, b, _, *rest = key
    parts = [*key]
    if a is None or b is None or len(a[1]) < 2 or len(b[1]) < 2:
        return None
    if not grouped and MAY_BE_SYMMETRIC in rest:  # Other rows would make it a product of another kind.
        return None
    places = _PLACES[axis := "k" if grouped and len(b[1]) == 2 else "m"]
    if FORMATS in rest and not _has_whole_rows(rest[rest.index(FORMATS) + 1], axis):
        return None
    rows = a[1][places["a"]]
    if "index" in rest:
        # The rows are the index's. Of a's own number, it matters only whether its stride is ever taken.
        parts[0], rows = (a[0], rows > 1, a[1][-1 - places["a"]], a[2:]), rest[rest.index("index") + 1][1][0]
        places = _GATHERED_PLACES[axis]
    if rows < 2:
        return None
    for at, name in enumerate(("a", "b", "out", None, *rest[:-1]) if rest else ("a", "b", "out")):
        if type(name) is str and name in places and type(entry := parts[at]) is tuple:
            if len(shape := entry[1]) >= -(place := places[name]):
                if len(shape) > 1 and len(ROW[name].axes) == 1:
                    return None  # Which of its readings are possible depends on the rows.
                parts[at] = entry[0], _resized(shape, entry[2], place, rows, None), entry[3:]
    return tuple(parts), rows, places


def _has_whole_rows(formats: Any, axis: str) -> bool:
    """Whether no scale and no byte is shared by just some of the rows. Their number would not be linear."""
    a = formats[A]
    return axis == "m" and (a is None or (a.block[0] in (1, WHOLE) and a.packed != -2))


def _resized(shape: Any, strides: Any, place: int, rows: int, other: int | None) -> tuple[Any, Any]:
    """For `other` rows, or for any. A stride that steps over all the rows, or a multiple, grows with them."""
    if shape[place] != rows:
        return shape, strides
    shape, steps = [*shape], [*strides]
    shape[place] = other
    if size := rows * strides[place]:
        for axis, stride in enumerate(strides):
            if not stride % size:
                steps[axis] = (stride // rows,) if other is None else stride // rows * other
    return tuple(shape), tuple(steps)


def _call_with(call: Call, places: dict[str, int], rows: int, other: int) -> Call:
    layouts = list(call.layouts)
    for slot, (name, layout) in enumerate(zip(ROW, layouts, strict=False)):
        if layout and name in places and len(layout.shape) >= -places[name]:
            shape, strides = _resized(layout.shape, layout.strides, places[name], rows, other)
            layouts[slot] = layout._replace(shape=shape, strides=strides)
    return replace(call, layouts=tuple(layouts))


def _growth(edge: Checked, less: Checked) -> dict[str, int] | None:
    """The batch strides that follow the extent, for each unit of it; None if anything else does."""
    axis, problem, steps = buckets.axis_of(edge.problem.form), edge.problem, {}
    if len(problem.batch) > 1 or problem.batch != less.problem.batch:
        return None
    for name, operand in problem.present.items():
        step, *others = (x - y for x, y in zip(operand.strides, less.problem[name].strides, strict=True))
        is_proportional = operand.batch_stride == step * getattr(problem, axis)
        can_grow = is_proportional and name not in RARE and not step * operand.itemsize % FULL_ALIGNMENT
        if any(others) or (step and not can_grow):
            return None
        if step:
            steps[name] = step
    return steps


class _Bucket:
    def __init__(self, launch: Launch, less: Checked, edge: int, runner_for: Callable[[int], Any]) -> None:
        direct, problem = Direct.of(launch), launch.checked.problem
        self._setting, self._edge, self._runner_for = direct.setting, edge, runner_for
        self._folded = getattr(problem, buckets.axis_of(problem.form)) // edge
        smaller = distances_that_overlap((*less.layouts, less.call.offsets)) if direct.near_out else ()
        self._near_out = [
            (
                slot,
                low,
                high,
                harmless if harmless == less_harmless else None,
                low - less_low,
                high - less_high,
            )
            for (slot, low, high, harmless), (_, less_low, less_high, less_harmless) in zip(
                direct.near_out, smaller, strict=True
            )
        ]
        self._out_shape = direct.out_shape
        self._has_rows = direct.out_shape != less.layouts[OUT].shape  # type: ignore[union-attr]

    def at(self, rows: int, general: Callable[[Any], Launch]) -> Direct:
        fewer, shape = self._edge - rows, self._out_shape
        near_out: NearOut = ()
        for slot, low, high, harmless, low_step, high_step in self._near_out:
            near_out += ((slot, low - fewer * low_step, high - fewer * high_step, harmless),)
        shape = (*shape[:-2], rows, shape[-1]) if self._has_rows else shape
        return Direct(self._setting, self._runner_for(rows * self._folded), shape, near_out, general)


@dataclass(eq=False)
class _Known:
    call: Call
    rows: int
    form: Form
    folded: int  # batch axes that joined the rows
    edge_of: Callable[[int, Form], int]
    edges: set[int] = field(default_factory=set)


class Resizer:
    """One dispatcher's. If it `chooses`, `select` gives each size's winner, and not a plan's candidate."""

    def __init__(
        self,
        options: Options,
        select: Callable[[Checked], Candidate],
        bind: Callable[[Checked, Candidate], Any],
        chooses: bool,
    ) -> None:
        self._options, self._select, self._bind, self._chooses = options, select, bind, chooses
        self._known: Bounded[_Known] = Bounded(_MOST_PATTERNS)
        self._buckets: Bounded[_Bucket | None] = Bounded(_MOST_BUCKETS)
        self._stand_ins: Bounded[tuple[_Bucket | None, list[Any]]] = Bounded(_MOST_PATTERNS)

    def learn(self, pattern: Pattern, checked: Checked) -> None:
        """A call has passed its checks, and runs directly."""
        (key, rows, _), problem = pattern, checked.problem
        if problem.form is not Form.RAGGED_COLUMNS and not (
            problem.zero_alpha or problem.triangle or problem.is_padded
        ):
            extent = getattr(problem, buckets.axis_of(problem.form))
            edge_of = buckets.fine_edge if placement.has_tuning() else buckets.edge
            known = _Known(checked.call, rows, problem.form, extent // rows, edge_of)
            self._meet(self._known.put(key, known), checked)

    def direct(self, pattern: Pattern, general: Callable[[Any], Launch], may_stand_in: bool) -> Direct | None:
        key, rows, places = pattern
        if (known := self._known.get(key)) is None:
            return None
        edge = known.edge_of(rows * known.folded, known.form) // known.folded
        if (bucket := self._buckets.get((known, edge), _UNTRIED)) is _UNTRIED:
            bucket = self._new_bucket(known, places, edge, may_stand_in and self._chooses)
        return bucket.at(rows, general) if bucket else None

    def _new_bucket(
        self, known: _Known, places: dict[str, int], edge: int, may_stand_in: bool
    ) -> _Bucket | None:
        from dsl_kernels import jit  # too slow for `import planner`
        from planner.running import compiling

        call: Any = known.call
        # A graph would keep the slower kernel for good.
        may_stand_in = may_stand_in and not driver.is_capturing(call.library.current_stream(call.device))
        bucket, awaited = self._stand_ins.get((known, edge), (None, []))
        if may_stand_in and any(map(jit.is_building, awaited)):
            return bucket
        bucket = None
        # The call's own size may be within a limit that the edge is past.
        with driver.on_device(call.device), suppress(PlannerError):
            checked, less = (
                check(_call_with(call, places, known.rows, size), self._options) for size in (edge, edge - 1)
            )
            if edge > 2 and (steps := _growth(checked, less)) is not None:  # One row has other strides.
                winner = self._select(checked)
                other = compiling.stand_in(self._options, winner) if may_stand_in else None
                bucket = _bucket(self._bind(checked, other or winner), less, edge, steps, other is not None)
                self._meet(known, checked)
                if other:
                    return self._stand_ins.put((known, edge), (bucket, winner.kernels))[0]
        return self._buckets.put((known, edge), bucket)

    def _meet(self, known: _Known, checked: Checked) -> None:
        if self._chooses and len(known.edges) < _BUCKETS_THAT_SHOW_VARYING_ROWS:
            known.edges.add(buckets.edge(getattr(checked.problem, buckets.axis_of(known.form)), known.form))
            if len(known.edges) == _BUCKETS_THAT_SHOW_VARYING_ROWS:
                from planner.running import compiling

                with suppress(UnsupportedError):
                    compiling.prepare_every_bucket(checked, self._options)


def _bucket(
    launch: Launch, less: Checked, edge: int, steps: dict[str, int], stands_in: bool
) -> _Bucket | None:
    candidate = launch.way.candidate
    resizer = getattr(candidate.backend, "resizer", None)
    if not (launch.is_direct and resizer and (runner_for := resizer(candidate, steps))):
        return None
    if stands_in:
        launch.way.summary[STANDS_IN] = True
    return _Bucket(launch, less, edge, runner_for)
