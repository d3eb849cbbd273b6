"""A plan's candidates as its user sees them, and the backend that runs one of them and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from planner.backends import base
from planner.model.devices import Device
from planner.model.problem import Problem
from planner.routing import chooser


@dataclass(frozen=True)
class Candidate:
    """An entry of `Plan.candidates`, and a value for `backend=`. Those that run the same way are equal."""

    backend: str
    config: str  # as in `explain()` and `last_run`
    parent: Any = field(repr=False)  # a `backend=` that offers it
    family: str | None = field(default=None, compare=False)  # these three only for our own GEMM kernels
    tile: tuple[int, int] | None = field(default=None, compare=False)
    schedule: str | None = field(default=None, compare=False)
    seconds: float = field(default=0.0, compare=False)  # predicted, at the plan's sizes

    def as_backend(self) -> base.Backend:
        from planner.backends.cutlass.unpacking import owner_of  # too slow for `import planner`

        if (owner := owner_of(self.config)) and owner.name == self.backend:
            return _Pinned(owner, self.config)
        offered = chooser.backends_for(self.parent)
        return _Pinned(next(each for each in offered if each.name == self.backend), self.config)


def record_of(candidate: base.Candidate, backend: Any) -> Candidate:
    """`backend` is the plan's argument."""
    from planner.backends.expanding import multiplying  # too slow for `import planner`

    candidate = replace(multiplying(candidate), seconds=candidate.seconds)
    runs = candidate.backend.inner if isinstance(candidate.backend, _Pinned) else candidate.backend
    parent = backend.parent if isinstance(backend, Candidate) else backend
    if parent == "auto" and chooser.backends_for(runs.name) == (runs,):  # Only auto's Ozaki can go native.
        parent = runs.name
    kernel = runs.kernel_of(candidate) if hasattr(runs, "kernel_of") else {}
    return Candidate(runs.name, candidate.config, parent, seconds=candidate.seconds, **kernel)


@dataclass(frozen=True)
class _Pinned:
    """Its candidates name it as their backend, so that no later choice slips to another configuration."""

    inner: Any
    config: str

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def operands(self) -> frozenset[str]:
        return self.inner.operands

    @property
    def reads_offsets_on_host(self) -> bool:
        return self.inner.reads_offsets_on_host

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if (reason := self.inner.refusal(problem, device)) or self.estimate(problem, device):
            return reason
        return (
            f"its candidate {self.config!r} does not suit this call's form, types, layout, depth or GPU; "
            "take one from a plan for this call"
        )

    def estimate(self, problem: Problem, device: Device) -> list[base.Candidate]:
        if hasattr(self.inner, "labelled"):
            found = self.inner.labelled(self.config, problem, device)
        else:
            found = self.inner.estimate(problem, device)
        return [replace(each, backend=self) for each in found if each.config == self.config]

    def resize(self, candidate: base.Candidate, problem: Problem) -> base.Candidate | None:
        resized = self.inner.resize(candidate, problem) if hasattr(self.inner, "resize") else None
        return resized and replace(resized, backend=self)

    def kernels(self, candidate: base.Candidate) -> list[Any]:
        return self.inner.kernels(candidate)

    def build(self, candidate: base.Candidate) -> base.Runner:
        return self.inner.build(candidate)

    def resizer(
        self, candidate: base.Candidate, steps: Mapping[str, int]
    ) -> Callable[[int], base.Runner] | None:
        return self.inner.resizer(candidate, steps) if hasattr(self.inner, "resizer") else None

    def list_resizer(self, candidate: base.Candidate) -> base.Runner | None:
        return self.inner.list_resizer(candidate) if hasattr(self.inner, "list_resizer") else None
