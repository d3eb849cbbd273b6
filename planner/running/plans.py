"""Plans: a choice made once, and run many times."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dsl_kernels.operands import EXTRAS, OUT, ROWS, SCALES
from dsl_kernels.quantized.formats import Format
from planner.arrays import NUMPY, modes
from planner.arrays.modes import torch_is_watching
from planner.backends.base import Candidate, Guarantee
from planner.checking import calls
from planner.checking.calls import BY_SIZES, Arguments, Options
from planner.checking.validation import Checked, check
from planner.gpu import driver
from planner.model.errors import InvalidProblemError
from planner.model.layouts import Layout, Spec
from planner.model.problem import Form, Problem
from planner.model.tracing.activation import named_extras
from planner.routing import chooser, explanation, placement, steering
from planner.routing.chooser import Choice
from planner.running import binding
from planner.running.binding import Bound
from planner.running.direct import Direct, Shortcut
from planner.running.dispatch import Dispatcher, Found
from planner.running.products import choose_afresh

_TRIES_AT_A_SHORTCUT = 4  # a first call may be misaligned, or pass one array twice
_INTERNAL = ("problem", "needs_backend", "candidate", "estimates", "with_candidate")


@dataclass(frozen=True)
class Basis:
    """What was planned, apart from the candidate that was chosen."""

    checked: Checked
    options: Options
    # What a call may leave out: beta, factors that are numbers, and extras if all are. Tuples for a list.
    numbers: dict[str, Any]
    choice: Choice
    max_sms: int | None
    remarks: tuple[str, ...]


def make_plan(arguments: Arguments, options: Options, target: str | None, max_sms: int | None) -> Plan:
    arguments = calls.adopt(arguments, calls.is_list_call(arguments, options), None)
    checked = check(calls.describe(arguments, options, allow_specs=True), options)
    choice = placement.choices(checked, options, target, max_sms)
    given = {name: _numbers_in(arguments.named().get(name)) for name in SCALES}
    numbers = {name: number for name, number in given.items() if number is not None}
    if not any(checked.problem[name] for name in EXTRAS):
        numbers |= {name: _numbers_in(value) for name, value in arguments.terms.items() if name in EXTRAS}
    if any(checked.call.layouts[OUT :: checked.call.width]):  # A call without out still gets its type.
        options = options._replace(out_dtype=checked.problem.out.dtype)
    remarks = explanation.copies(arguments, checked)
    return Plan(Basis(checked, options, numbers, choice, max_sms, remarks), choice.winner)


def plan_gathered(
    x: Any, weights: Any, slots: int, options: Options, target: str | None = None, bias: Any = None
) -> Plan:
    """The first product of an expert layer, whose rows an index takes from x. It cannot be called."""
    terms, offsets = {"bias": bias, "index": Spec((slots,), "int32")}, Spec((weights.shape[0] + 1,), "int32")
    return make_plan(
        Arguments(x, weights, None, terms, 1.0, offsets), options._replace(grouped=True), target, None
    )


def _numbers_in(value: Any) -> Any:
    return tuple(map(calls.as_number, value)) if calls.is_sequence(value) else calls.as_number(value)


class Plan:
    """Made by `planner.plan` and `planner.plan_grouped`. Immutable, and safe to share between threads."""

    __slots__ = (
        "__weakref__",
        "_basis",
        "_candidate",
        "_dispatcher",
        "_shortcut",
        "_takes_sizes",
        "_tries_left",
    )

    def __init__(self, basis: Basis, candidate: Candidate) -> None:
        self._basis, self._candidate = basis, candidate
        self._takes_sizes = basis.options.grouped == BY_SIZES
        self._shortcut: Shortcut | None = None
        self._tries_left = _TRIES_AT_A_SHORTCUT
        offsets = basis.checked.call.offsets
        self._dispatcher = Dispatcher(
            basis.options,
            partial(_select, basis, candidate),
            self.workspace_size,
            offsets.dtype if offsets else "int64",
            any_rows=candidate.problem.form is Form.RAGGED_ROWS,
        )

    def __call__(
        self,
        a: Any,
        b: Any,
        offsets: Any = None,
        *,
        ends: Any = None,
        sizes: Any = None,
        c: Any = None,
        bias: Any = None,
        alpha: Any = None,
        beta: Any = None,
        row_scale: Any = None,
        extras: Any = None,
        out: Any = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Any:
        """Run on arrays like the planned ones. Scalars left out keep their planned values."""
        is_plain = offsets is ends is c is bias is alpha is beta is row_scale is extras is workspace is None
        if is_plain and (shortcut := self._shortcut) and sizes is None and shortcut(a, b, out, stream):
            return out
        arguments = self._arguments(a, b, offsets, ends, c, bias, alpha, beta, row_scale, out, extras, sizes)
        if torch_is_watching(False):
            return modes.uncompiled(self._run_watched, arguments, workspace, stream)
        result = self._dispatcher.run(arguments, workspace, stream)
        if is_plain and self._tries_left and out is not None and sizes is None:
            self._shortcut = self._dispatcher.shortcut(arguments)
            self._tries_left = 0 if self._shortcut else self._tries_left - 1
        return result

    def check(
        self, a: Any, b: Any, offsets: Any = None, *, workspace: Any = None, stream: Any = None, **others: Any
    ) -> None:
        """Raise what a call with these arguments would raise, and run nothing."""
        arguments = Arguments._make(self._arguments(a, b, offsets, **others))
        modes.uncompiled(self._checked, arguments, workspace, stream)

    def bind(self, a: Any, b: Any, offsets: Any = None, *, workspace: Any = None, **others: Any) -> Bound:
        """Check a call's arguments once, and return a function that runs it on the current stream.

        The function keeps the arrays alive, returns `out`, and raises if an array's storage has moved.
        """
        if others.pop("stream", None) is not None:
            raise InvalidProblemError("stream was given; a bound call runs on the current one, so set that")
        return modes.uncompiled(
            self._bind, Arguments._make(self._arguments(a, b, offsets, **others)), workspace
        )

    def _arguments(
        self,
        a: Any,
        b: Any,
        offsets: Any,
        ends: Any = None,
        c: Any = None,
        bias: Any = None,
        alpha: Any = None,
        beta: Any = None,
        row_scale: Any = None,
        out: Any = None,
        extras: Any = None,
        sizes: Any = None,
    ) -> tuple[Any, ...]:
        if (sizes is None) is self._takes_sizes:
            state = (
                "is missing; the plan needs it"
                if sizes is None
                else "was given, and the plan was made without"
            )
            raise InvalidProblemError(f"sizes {state}")
        if sizes is not None:
            offsets = calls.sizes_as_offsets(a, offsets, ends, sizes)
        terms = {"c": c, "bias": bias, "alpha": alpha, "row_scale": row_scale, "beta": beta}
        for name, planned in self._basis.numbers.items():
            if terms.get(name) is None:
                terms[name] = planned
        if extras is not None:
            terms |= named_extras(self._basis.options.activation, extras)
        return a, b, out, terms, terms.pop("beta"), offsets, ends

    def _checked(self, given: Arguments, workspace: Any, stream: Any) -> Found:
        if torch_is_watching(False):
            binding.refuse_unseen(given)
        found = self._dispatcher.find(given, None if stream is None else driver.stream_handle(stream))
        launch, arguments, (addresses, _, _) = found
        general = launch.general(arguments) if isinstance(launch, Direct) else launch
        general.check(arguments, addresses, workspace, stream)
        return found

    def _bind(self, given: Arguments, workspace: Any) -> Bound:
        # The caller's lists may change later.
        given = given if calls.is_sequence(given.a) else given.unpacked()
        own = given.mapped(lambda _, value: list(value) if isinstance(value, list) else value)
        call = partial(self._dispatcher.run, own, workspace, None)
        return binding.bind(own, self._checked(own, workspace, None), workspace, call)

    def _run_watched(self, arguments: tuple[Any, ...], workspace: Any, stream: Any) -> Any:
        binding.refuse_unseen(arguments)
        return self._dispatcher.run(arguments, workspace, stream)

    def __deepcopy__(self, memo: dict[int, Any]) -> Plan:
        return self  # it is immutable, and a model that holds one must stay copyable

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _INTERNAL]

    def __repr__(self) -> str:
        return f"<Plan {self.backend} {self._candidate.config}: {explanation.headline(self.problem)}>"

    @property
    def backend(self) -> str:
        return self._candidate.backend.name

    @property
    def workspace_size(self) -> int:
        """The scratch that a call needs, in bytes."""
        return self._candidate.scratch if self._basis.checked.needs_backend else 0

    @property
    def guarantee(self) -> Guarantee:
        """The `multiply` and `accumulate` types, and the error `bound`."""
        return self._candidate.guarantee

    @property
    def candidates(self) -> tuple[steering.Candidate, ...]:
        """The routes that `explain()` lists, the winner first. Any of them may be passed as `backend=`."""
        basis = self._basis
        return tuple(steering.record_of(each, basis.options.backend) for each in basis.choice.candidates)

    @property
    def last_run(self) -> dict[str, Any] | None:
        """What this thread's last call really did; None before its first."""
        last = getattr(self._dispatcher.record, "last", None)
        return None if last is None else dict(last)

    def explain(self) -> str:
        """Each candidate with its predicted time or the reason that it cannot run, and the winner."""
        basis = self._basis
        return explanation.explain(basis.checked, basis.choice, self._candidate, basis.remarks)

    def compile(self) -> Plan:
        """Put the plan's kernels in the disk cache now, with or without a GPU. Returns the plan."""
        if self._basis.checked.needs_backend:
            from dsl_kernels import jit  # too slow for `import planner`

            for kernel in self._candidate.kernels:
                jit.build(kernel)
        return self

    def tune(self) -> Plan:
        """Check and time the best few candidates on made-up data, and return a plan for the fastest.

        The winner is kept on disk, and later plans and calls of about this size on this GPU take it.
        """
        from planner.tuning import trials

        basis, choice = self._basis, self._basis.choice
        if basis.checked.needs_backend and self._candidate.device.is_gpu:
            choice = trials.tuned(choice, basis.options.backend, basis.checked.call.device)
            choose_afresh()
        return Plan(replace(basis, choice=choice), choice.winner)

    def _repr_html_(self) -> str:
        basis = self._basis
        return explanation.as_html(basis.checked, basis.choice, self._candidate, basis.remarks)

    # For tuning, benchmarks and tests. No part of the public API.

    @property
    def problem(self) -> Problem:
        return self._candidate.problem

    @property
    def needs_backend(self) -> bool:
        return self._basis.checked.needs_backend

    @property
    def candidate(self) -> Candidate:
        return self._candidate

    @property
    def estimates(self) -> tuple[Candidate, ...]:
        """What `candidates` describes."""
        return self._basis.choice.candidates

    def with_candidate(self, candidate: Candidate) -> Plan:
        return Plan(self._basis, candidate)


def _select(basis: Basis, candidate: Candidate, checked: Checked) -> Candidate:
    """The plan's candidate, fitted to a call that may differ in T, alignment or its scalars."""
    _require_planned(basis.checked, checked)
    device = placement.device_for(checked, candidate.device, basis.max_sms)
    if not checked.needs_backend:
        return candidate
    if device.is_gpu and checked.call.library is NUMPY:
        checked = placement.uploaded(checked, basis.options)
    return chooser.choose_again(candidate, checked.problem, device)


def _unlike(format: Format | None, other: Format | None) -> str:
    """What tells an operand of the first format from one of the second."""
    if format is None or other is None:
        return f"a Quantized of {format}" if format else "an array"
    own = [
        f"{field}={value!r}"
        for field, value, theirs in zip(format._fields, format, other, strict=True)
        if value != theirs and field != "woven"
    ]
    if format.woven != other.woven:
        own.append("values that prepare() has woven" if format.woven else "values in the usual order")
    return f"a Quantized with {', '.join(own)}"


def _require_planned(planned: Checked, given: Checked) -> None:
    before, now = planned.call, given.call
    if (before.is_list, len(before.scalars)) != (now.is_list, len(now.scalars)):
        what = [f"a list of {len(c.scalars)}" if c.is_list else "one array" for c in (now, before)]
        raise InvalidProblemError("a is {}; the plan is for {}".format(*what))
    for name, was, is_now in zip(
        "ab", before.formats or (None, None), now.formats or (None, None), strict=True
    ):
        if was != is_now:
            now_is, planned_for = _unlike(is_now, was), _unlike(was, is_now)
            raise InvalidProblemError(f"{name} is {now_is}; the plan is for {planned_for}. Plan again")
    if before.offsets and now.offsets:
        name, planned_name = ("ends" if call.ends else "offsets" for call in (now, before))
        if name != planned_name:
            raise InvalidProblemError(f"{name} was given; the plan takes {planned_name}")
        name = BY_SIZES if planned.problem.offsets and planned.problem.offsets.sizes else name
        _require_same(name, before.offsets, now.offsets._replace(strides=before.offsets.strides))

    any_rows = planned.problem.form is given.problem.form is Form.RAGGED_ROWS
    any_rows &= planned.ragged_extent != given.ragged_extent and not planned.problem.is_padded
    for slot, (old, new) in enumerate(zip(planned.layouts, given.layouts, strict=True)):
        name = now.name(slot)
        if old is None or new is None:
            if old or new:
                state = "is an array, and the plan was made without" if new else "is missing; the plan needs"
                raise InvalidProblemError(f"{name} {state} one")
            continue
        if any_rows and "m" in (axes := ROWS[slot].axes):
            rows = planned.ragged_extent, given.ragged_extent
            if planned.problem.format_of(name):  # Its arrays count bytes or blocks.
                rows = old.shape[0], new.shape[0]
            old = _with_rows_of(new, old, *rows, axes == "m")
        _require_same(name, old, new)


def _with_rows_of(new: Layout, old: Layout, planned_rows: int, rows: int, is_vector: bool) -> Layout:
    """The planned layout with the call's T, and with the call's strides wherever T decides or hides them."""
    rank = 1 if is_vector else 2
    if (
        len(old.shape) != rank
        or len(new.shape) != rank
        or (old.shape[0], new.shape[0]) != (planned_rows, rows)
    ):
        return old
    column_major = old.strides[0] == new.strides[0] == 1 and not is_vector
    free = column_major or min(planned_rows, rows) <= 1
    return old._replace(shape=(rows, *old.shape[1:]), strides=new.strides if free else old.strides)


def _require_same(name: str, planned: Layout, given: Layout) -> None:
    for field in ("dtype", "shape", "strides"):
        if getattr(planned, field) != getattr(given, field):
            raise InvalidProblemError(
                f"{name} has {field} {getattr(given, field)}; the plan is for {getattr(planned, field)}. "
                "Pass an array like the planned one, or plan again"
            )
