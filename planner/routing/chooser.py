"""Picks the fastest candidate: pure functions of a problem and a device's facts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from planner.backends import cost
from planner.backends.base import Backend, Candidate, refusal_of
from planner.backends.ozaki.options import Ozaki
from planner.model.devices import Device
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.problem import Form, Problem

_SCRATCH_SHARE = 0.8  # Of the memory that the operands leave: a program holds other things too.
_LEAST_ROOM = 32 << 20  # For operands larger than the GPU, as managed memory can be.


@dataclass(frozen=True)
class Choice:
    candidates: tuple[Candidate, ...]  # fastest first, after a tuned winner
    refusals: tuple[tuple[str, str], ...]  # a backend's name, and why it cannot run

    @property
    def winner(self) -> Candidate:
        if self.candidates:
            return self.candidates[0]
        if len(self.refusals) == 1:
            raise UnsupportedError("backend {!r} cannot run this: {}".format(*self.refusals[0]))
        reasons = "; ".join(f"{name}: {reason}" for name, reason in self.refusals)
        raise UnsupportedError(f"no backend can run this ({reasons})")


@cache
def _named() -> dict[str, tuple[Backend, ...]]:
    from planner.backends import cublas, cutlass, fp16x3, host  # too slow for `import planner`
    from planner.backends.ozaki.backend import OzakiBackend

    natives: tuple[Backend, ...] = (cutlass.BACKEND, cublas.BACKEND)
    others: tuple[Backend, ...] = (fp16x3.BACKEND, host.BACKEND)
    named = {backend.name: (backend,) for backend in (*natives, OzakiBackend(Ozaki()), *others)}
    return {"auto": (*natives, OzakiBackend(Ozaki(), natives), *others), **named}


def backends_for(backend: Any) -> tuple[Backend, ...]:
    """The backends that the `backend=` argument allows."""
    if isinstance(backend, Ozaki):
        from planner.backends.ozaki.backend import OzakiBackend

        return (OzakiBackend(backend),)
    if hasattr(backend, "as_backend") and not isinstance(backend, type):
        return (backend.as_backend(),)
    if not isinstance(backend, str) or backend not in _named():
        names = ", ".join(map(repr, _named()))
        raise InvalidProblemError(
            f"backend is {backend!r}; give {names}, planner.Ozaki(...) or one of a plan's candidates"
        )
    return _named()[backend]


def ranked(candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """Fastest first, less its margin. Scratch counts: a tenth of the GPU must save a tenth of the time."""

    def price(candidate: Candidate) -> float:
        scratch = candidate.workspace / max(candidate.device.memory, 1)
        return candidate.seconds * (1 - candidate.margin) * (1 + scratch)

    return tuple(sorted(candidates, key=price))


def choose(problem: Problem, device: Device, backends: Sequence[Backend], briefly: bool = False) -> Choice:
    """`briefly` leaves out the candidates that a backend does not think `likely` to win."""
    candidates: list[Candidate] = []
    refusals = []
    room = _room(problem, device)
    for backend in backends:
        reason = refusal_of(backend, problem, device)
        likely = getattr(backend, "likely", None) if briefly and not reason else None
        found = [] if reason else (likely and likely(problem, device)) or backend.estimate(problem, device)
        if found and min(candidate.workspace for candidate in found) > room:  # It may trade time for memory.
            found = backend.estimate(problem, replace(device, workspace_limit=room))
        if fitting := [candidate for candidate in found if candidate.workspace <= room]:
            candidates += fitting
            continue
        least = min((candidate.workspace for candidate in found), default=0)
        refusals.append(
            (backend.name, reason or f"it needs {least:,} bytes of scratch, and there is room for {room:,}")
        )
    return Choice(ranked(candidates), tuple(refusals))


def _room(problem: Problem, device: Device) -> int:
    """The most scratch that may be planned."""
    if device.workspace_limit is not None:
        return device.workspace_limit
    return max(int(_SCRATCH_SHARE * (device.memory - cost.traffic(problem))), _LEAST_ROOM)


def choose_again(candidate: Candidate, problem: Problem, device: Device) -> Candidate:
    """The same configuration for a problem that differs a little; failing that, the same backend's best."""
    planned = candidate.problem
    if (problem, device) == (planned, candidate.device):
        return candidate
    if problem.offsets and planned.offsets and device == candidate.device:
        if planned.with_ragged_extent(problem.ragged_extent) == problem:
            return resized(candidate, problem)
    return _labelled(candidate, problem, device)


def resized(candidate: Candidate, problem: Problem) -> Candidate:
    """`choose_again` where only the extent of the rows, or of the ragged axis, differs."""
    if problem == candidate.problem:
        return candidate
    resize = getattr(candidate.backend, "resize", None)
    if resize and (found := resize(candidate, problem)) and found.workspace <= _room(problem, found.device):
        return found
    return _labelled(candidate, problem, candidate.device)


def _labelled(candidate: Candidate, problem: Problem, device: Device) -> Candidate:
    choice = with_label(choose(problem, device, [candidate.backend]), candidate.label)
    return next((c for c in choice.candidates if c.config == candidate.config), None) or choice.winner


def with_label(choice: Choice, label: tuple[str, str]) -> Choice:
    """With that candidate too, if it can run the problem, although it was not among those weighed."""
    sibling = next((each for each in choice.candidates if each.backend.name == label[0]), None)
    labelled = getattr(sibling and sibling.backend, "labelled", None)
    if not sibling or not labelled or any(each.label == label for each in choice.candidates):
        return choice
    problem, device = sibling.problem, sibling.device
    found = (each for each in labelled(label[1], problem, device) if each.workspace <= _room(problem, device))
    return replace(choice, candidates=(*choice.candidates, *found))


def without_zero_products(candidate: Candidate) -> Candidate:
    """Where alpha is 0, a and b are not read, as in BLAS: that sum has no terms."""
    problem = candidate.problem
    members = tuple(replace(member, k=0) if member.zero_alpha else member for member in problem.members)
    if members:
        problem = replace(problem, members=members, k=max(member.k for member in members))
    elif problem.zero_alpha and problem.form is Form.RAGGED_SUM:
        problem = replace(problem, form=Form.DENSE, k=0, batch=(problem.groups,), groups=1, offsets=None)
    elif problem.zero_alpha:
        problem = replace(problem, k=0)
    try:
        return choose_again(candidate, problem, candidate.device)
    except UnsupportedError:  # as by Ozaki under "auto", which has nothing to gain
        return choose(problem, candidate.device, backends_for("auto")).winner
