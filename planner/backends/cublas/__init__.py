"""The cuBLAS route: gemmEx, with copies before it and an epilogue kernel after it where it needs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from dsl_kernels.elements import exact_integer_depth
from dsl_kernels.operands import IN_FORMULA
from planner.backends import cost
from planner.backends.base import Candidate, Runner, innermost_batch, native_guarantee
from planner.backends.cublas import timing
from planner.backends.cublas.routes import Route, route
from planner.gpu import driver
from planner.model.devices import Device
from planner.model.problem import Form, Problem

# A loop of calls may be bound by the host.
_HOST_SECONDS_FOR_A_CALL = 9e-6


def _parts(problem: Problem) -> tuple[Problem, ...]:
    return problem.members or (innermost_batch(problem),)


def _notes(problem: Problem, routes: list[Route]) -> tuple[str, ...]:
    notes = []
    for name in "ab":
        if any(getattr(way, name).scratch is not None for way in routes):
            converted = routes[0].dtype != problem[name].dtype
            notes.append(f"copies {name}" + (f" to {routes[0].dtype}" if converted else ""))
    if any(way.product.scratch is not None for way in routes):
        notes.append("a second kernel applies the epilogue and copies the result")
    if problem.form is not Form.DENSE:
        notes.append("one call for each group")
    elif len(problem.batch) > 1:
        notes.append(f"{prod(problem.batch[:-1])} calls, as the batch axes do not merge")
    return tuple(notes)


class CublasBackend:
    name = "cublas"
    operands = IN_FORMULA
    reads_offsets_on_host = True

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if not device.is_gpu:
            return "it needs a GPU"
        if problem.batch_invariant:
            return "the order of its sums changes with the number of rows, which batch_invariant forbids"
        if problem.offsets and not problem.offsets.on_host:
            return "it loops over the groups, so their boundaries must be on the host, not the device"
        if problem.is_too_deep:
            depth = exact_integer_depth(problem.a.dtype, problem.b.dtype)
            return f"K is {problem.k}, and past {depth} its int32 sums could overflow"
        return None

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        parts = _parts(problem)
        routes = [route(part, device) for part in parts]
        pairs = zip(parts, routes, strict=True)
        seconds = sum(cost.seconds(timing.pieces(part, device, way)) for part, way in pairs)
        if problem.form is not Form.DENSE:
            seconds = max(seconds, problem.groups * _HOST_SECONDS_FOR_A_CALL)
        return [
            Candidate(
                self,
                problem,
                device,
                "gemmEx",
                seconds * prod(problem.batch[:-1]),
                native_guarantee(problem),
                max(way.workspace for way in routes),
                _notes(problem, routes),
                detail=routes,
                margin=timing.margin(problem, routes[0]),
            )
        ]

    def kernels(self, candidate: Candidate) -> list[Any]:
        return []  # NVRTC builds the copy and epilogue kernel in a moment, on first use.

    def build(self, candidate: Candidate) -> Runner:
        from planner.backends.cublas import runners

        return runners.build(candidate.problem, candidate.detail, candidate.device)

    def resizer(self, candidate: Candidate, steps: Mapping[str, int]) -> Callable[[int], Runner] | None:
        from planner.backends.cublas import runners

        with driver.relaxed_capture():
            return runners.resizer(candidate.problem, candidate.detail[0], candidate.device, steps)

    def list_resizer(self, candidate: Candidate) -> Runner | None:
        from planner.backends.cublas import runners

        with driver.relaxed_capture():
            return runners.list_resizer(candidate.problem, candidate.detail, candidate.device)


BACKEND = CublasBackend()
