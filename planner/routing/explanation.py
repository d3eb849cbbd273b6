"""Puts a plan into words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

from dsl_kernels.formula import is_traced
from dsl_kernels.operands import ADDENDS, FACTORS, C
from planner import arrays
from planner.backends.base import Candidate
from planner.checking import aliasing
from planner.checking.calls import Arguments, members_of
from planner.checking.validation import Checked
from planner.model.layouts import Layout
from planner.model.problem import RAGGED_AXES, Form, Problem
from planner.routing.chooser import Choice

_NOTICEABLE: Final = 0.01
_NOT_THE_LEAST: Final = (
    "Why not the least time: nearby sizes share one choice among the likely candidates, and near ties go to "
    "cuBLAS or to less scratch. tune() times the best few"
)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds / 1e-6:.1f} us"


def headline(problem: Problem) -> str:
    """Such as "dense, M=64 N=32 K=16, bfloat16 -> float32, bias, gelu"."""
    ragged = RAGGED_AXES.get(problem.form, "").upper()
    sizes = zip("MNK", (problem.m, problem.n, problem.k), strict=True)
    relation = "<=" if problem.form is Form.LIST else "="
    parts = [
        problem.form.value,
        " ".join(f"{'T' if n == ragged else n}{relation}{size}" for n, size in sizes),
    ]
    if problem.form is not Form.DENSE:
        parts.append(f"{problem.groups} groups")
    elif problem.batch_count > 1:
        parts.append(f"batch {' x '.join(map(str, problem.batch))}")
    inputs = " x ".join(dict.fromkeys(str(problem.format_of(name) or problem[name].dtype) for name in "ab"))
    parts.append(f"{inputs}{' as tf32' if problem.precision == 'tf32' else ''} -> {problem.out.dtype}")
    scaled = [] if problem.unit_alpha else ["alpha"]
    parts += dict.fromkeys([*scaled, *(name for name in (*FACTORS, *ADDENDS, "index") if problem[name])])
    parts += ["batch invariant"] * problem.batch_invariant + problem.structure
    activation = "traced activation" if is_traced(problem.activation) else problem.activation
    return ", ".join([*parts, activation] if activation else parts)


class _Report(NamedTuple):
    title: str
    rows: list[tuple[str, str, str, str, str]]  # a star for the winner, backend, configuration, time, notes
    refusals: Sequence[tuple[str, str]]
    conclusions: list[str]


def _report(checked: Checked, choice: Choice, chosen: Candidate, remarks: Sequence[str]) -> _Report:
    if not checked.needs_backend:
        title = (
            f"The result is empty or belongs to no group, so {chosen.backend.name} has nothing to compute."
        )
        return _Report(title, [], (), [])
    device = chosen.device
    share = f" ({device.sms} of {device.total_sms} SMs)" if device.sm_limit else ""
    rows = [
        ("*" if c == chosen else " ", c.backend.name, c.config, duration(c.seconds), "; ".join(c.notes))
        for c in choice.candidates
    ]
    conclusions = [f"Winner: {chosen.backend.name} {chosen.config}, predicted {duration(chosen.seconds)}"]
    if chosen.measured:
        conclusions.append(f"Tuned: it was the fastest, at {duration(chosen.measured)}, on about this size")
    elif any(c.seconds < (1 - _NOTICEABLE) * chosen.seconds for c in choice.candidates):
        conclusions.append(_NOT_THE_LEAST)
    conclusions += [f"Accuracy: {chosen.guarantee}", f"Workspace: {chosen.scratch:,} bytes", *remarks]
    return _Report(f"{headline(chosen.problem)}, on {device.name}{share}", rows, choice.refusals, conclusions)


def explain(checked: Checked, choice: Choice, chosen: Candidate, remarks: Sequence[str]) -> str:
    title, rows, refusals, conclusions = _report(checked, choice, chosen, remarks)
    name_width = max([len(name) for name, _ in refusals] + [len(row[1]) for row in rows], default=0)
    config_width = max((len(row[2]) for row in rows), default=0)
    lines = [
        f"{star}  {name:{name_width}}  {config:{config_width}}  {time:>9}  {notes}".rstrip()
        for star, name, config, time, notes in rows
    ]
    lines += [f"   {name:{name_width}}  cannot run: {reason}" for name, reason in refusals]
    return "\n".join([title, *lines, *conclusions])


def as_html(checked: Checked, choice: Choice, chosen: Candidate, remarks: Sequence[str]) -> str:
    """What `explain` says, as a notebook's table."""
    from html import escape

    def row(tag: str, *cells: str) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align: left">{escape(c)}</{tag}>' for c in cells) + "</tr>"
        )

    title, rows, refusals, conclusions = _report(checked, choice, chosen, remarks)
    body = [row("th" if cells[0] == "*" else "td", *cells) for cells in rows]
    body += [row("td", "", name, "", "", f"cannot run: {reason}") for name, reason in refusals]
    heading = row("th", "", "backend", "configuration", "predicted", "notes")
    table = f"<table><thead>{heading}</thead><tbody>{''.join(body)}</tbody></table>" if body else ""
    return f"<p><b>{escape(title)}</b></p>{table}<p>{'<br>'.join(map(escape, conclusions))}</p>"


def copies(arguments: Arguments, checked: Checked) -> tuple[str, ...]:
    """Remarks on what a call on these very arrays would copy, whichever route it took."""
    call = checked.call
    remarks = []
    layouts: list[Layout | None] = []
    addresses = []
    for index, member in enumerate(members_of(arguments) if call.is_list else [arguments]):
        for operand, value in enumerate(member.operands):
            library, layout = arrays.find_library(value), call.layouts[len(layouts)]
            is_read = library and layout and not (operand == C and call.scalars[index].zero_beta)
            name = call.name(len(layouts))
            if is_read and library and library.is_lazy(value) and name not in [*call.lazily_conjugated]:
                remarks.append(f"{name} is a conjugated or negated view, so a call copies it first.")
            layouts.append(layout if is_read else None)
            addresses.append(library.address(value) if library else 0)
    for slot in sorted(aliasing.overwritten(layouts, addresses, call.width)):
        remarks.append(f"out overlaps {call.name(slot)}, so a call on these arrays copies that first.")
    if call.offsets is not None and not call.offsets_on_host and not call.offsets.is_contiguous:
        remarks.append("The boundaries are strided, so a call copies them first.")
    return tuple(remarks)
