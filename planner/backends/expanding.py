"""The general route for quantised operands: a pass that expands them into scratch, then a plain product."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from dsl_kernels import jit
from dsl_kernels.operands import ARRAYS_OF, RARE, SLOT, SLOTS
from dsl_kernels.portable.config import LEAST_CAPABILITY
from planner.backends import cost
from planner.backends.base import WORKSPACE_ALIGNMENT, Candidate, Runner, refusal_of, with_expansion
from planner.backends.coding import Expansion, runs_down_columns
from planner.model.devices import Device
from planner.model.integers import round_up
from planner.model.problem import Problem


def _wide_type(problem: Problem) -> tuple[str, str]:
    """The type and precision of the plain product.

    float16 and fp8 lack the range of a scale, and two roundings to bfloat16 would be coarse. tf32 holds them.
    """
    if all(problem.formats) or problem.multiplied not in ("bfloat16", "float32", "float64"):
        return "float32", "tf32"
    return problem.multiplied, "tf32" if problem.precision == "tf32" else "strict"


@lru_cache(maxsize=256)
def _expanded(problem: Problem) -> tuple[Problem, dict[str, Expansion]]:
    """The plain product, and the copy that takes the place of a, of b or of each."""
    dtype, precision = _wide_type(problem)
    copies = {}
    for name, extents in (("a", (problem.m, problem.k)), ("b", (problem.k, problem.n))):
        if (format := problem.format_of(name)) or problem[name].dtype != dtype:
            shape = (*((problem.groups,) if problem.offsets else problem.batch), *extents)
            transposes = runs_down_columns(problem[name], format) if format else name == "b"
            copies[name] = Expansion.of(
                shape, [problem[n] for n in ARRAYS_OF[name]], format, dtype, transposes, True
            )
    operands = problem.present | {name: copy.result for name, copy in copies.items()}
    return problem.with_operands(operands, formats=(), rare=(), precision=precision), copies


@dataclass(frozen=True)
class ExpandFirst:
    """It takes the name of the route that it is handed, and offers each candidate of that route."""

    inner: Any

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def operands(self) -> frozenset[str]:
        return self.inner.operands | frozenset(RARE)

    @property
    def reads_offsets_on_host(self) -> bool:
        return self.inner.reads_offsets_on_host

    def refusal(self, problem: Problem, device: Device) -> str | None:
        plain, copies = _expanded(problem)
        if problem["index"] and "a" in copies:
            return "it cannot gather rows that it must convert"
        if reason := refusal_of(self.inner, plain, device):
            return reason
        return "expanding needs compute capability 8.0" if device.capability < LEAST_CAPABILITY else None

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        plain, copies = _expanded(problem)
        inner = device
        if device.workspace_limit is not None:
            inner = replace(device, workspace_limit=max(device.workspace_limit - _starts(0, copies)[-1], 0))
        return [self._before(each, problem, device) for each in self.inner.estimate(plain, inner)]

    def labelled(self, config: str, problem: Problem, device: Device) -> list[Candidate]:
        labelled = getattr(self.inner, "labelled", None)
        found = labelled(config, _expanded(problem)[0], device) if labelled else ()
        return [self._before(each, problem, device) for each in found]

    def resize(self, candidate: Candidate, problem: Problem) -> Candidate | None:
        resize = getattr(self.inner, "resize", None)
        resized = resize and resize(candidate.detail, _expanded(problem)[0])
        return resized and self._before(resized, problem, candidate.device)

    def _before(self, plain: Candidate, problem: Problem, device: Device) -> Candidate:
        copies, dtype = _expanded(problem)[1], plain.problem.a.dtype
        traffic = sum(copy.nbytes + problem.bytes_of(name) for name, copy in copies.items())
        seconds = len(copies) * cost.LAUNCH_SECONDS + cost.memory_seconds(
            traffic, device
        ) * cost.pass_slowdown(device)
        notes = [
            f"expands {name} to {dtype} ({copy.nbytes} bytes) in each call" for name, copy in copies.items()
        ]
        return replace(
            plain,
            backend=self,
            problem=problem,
            device=device,
            seconds=plain.seconds + seconds,
            guarantee=with_expansion(plain.guarantee, problem, dtype),
            workspace=_starts(plain.workspace, copies)[-1],
            notes=(*notes, *plain.notes),
            detail=plain,
        )

    def order_of_sum(self, candidate: Candidate) -> Hashable:
        return self.inner.order_of_sum(candidate.detail) if hasattr(self.inner, "order_of_sum") else None

    def alike(self, candidate: Candidate) -> Iterator[Candidate]:
        for other in self.inner.alike(candidate.detail) if hasattr(self.inner, "alike") else ():
            yield self._before(other, candidate.problem, candidate.device)

    def _copies(self, problem: Problem) -> dict[str, Expansion]:
        offsets = problem.offsets
        is_on_device = offsets and not (offsets.sizes or (offsets.on_host and self.reads_offsets_on_host))
        return {
            name: replace(copy, offsets=offsets) if is_on_device and copy.copy.batch_stride else copy
            for name, copy in _expanded(problem)[1].items()
        }

    def kernels(self, candidate: Candidate) -> list[jit.Kernel]:
        own = [copy.kernel(candidate.device) for copy in self._copies(candidate.problem).values()]
        return [*own, *candidate.detail.kernels]

    def build(self, candidate: Candidate) -> Runner:
        return self._expanding(candidate)(None, self.inner.build(candidate.detail))

    def resizer(self, candidate: Candidate, steps: Mapping[str, int]) -> Callable[[int], Runner] | None:
        a = self._copies(candidate.problem).get("a")
        if not hasattr(self.inner, "resizer") or (a and ("a" in steps or a.is_transposed)):
            return None
        plain, expanding = self.inner.resizer(candidate.detail, steps), self._expanding(candidate)
        return plain and (lambda rows: expanding(rows, plain(rows)))

    def _expanding(self, candidate: Candidate) -> Callable[[int | None, Runner], Runner]:
        copies, device = self._copies(candidate.problem), candidate.device
        slots = {name: [SLOT[each] for each in ARRAYS_OF[name]] for name in copies}
        starts = dict(zip(copies, _starts(candidate.detail.workspace, copies), strict=False))
        planned = {name: copy.launcher(device) for name, copy in copies.items()}

        def runner(rows: int | None, multiply: Runner) -> Runner:
            launchers = planned
            if rows and "a" in copies:
                launchers = planned | {"a": copies["a"].with_rows(rows).launcher(device)}

            def run(*arguments: Any) -> dict[str, Any] | None:
                *addresses, offsets, workspace, alpha, beta, stream = arguments
                for name, expand in launchers.items():
                    expand(
                        [*map(addresses.__getitem__, slots[name]), workspace + starts[name]], offsets, stream
                    )
                    addresses[SLOT[name]] = workspace + starts[name]
                return multiply(*addresses[:SLOTS], offsets, workspace, alpha, beta, stream)

            return run

        return runner


def _starts(first: int, copies: Mapping[str, Expansion]) -> list[int]:
    """Where each copy starts, after `first` bytes of the workspace, and then the workspace's size."""
    starts = [round_up(first, WORKSPACE_ALIGNMENT)]
    for copy in copies.values():
        starts.append(round_up(starts[-1] + copy.nbytes, WORKSPACE_ALIGNMENT))
    return starts


@cache
def expanding(backend: Any) -> Any:
    """The backend itself, if it applies scales. There is one for each, so that `is` tells them apart."""
    return backend if backend.operands.issuperset(RARE) else ExpandFirst(backend)


def multiplying(candidate: Candidate) -> Candidate:
    """The plain product's candidate, if this one expands first."""
    return candidate.detail if isinstance(candidate.backend, ExpandFirst) else candidate
