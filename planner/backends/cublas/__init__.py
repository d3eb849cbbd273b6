"""The cuBLAS route: gemmEx, with copies before it and an epilogue kernel after it where it needs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

from dsl_kernels.elements import exact_integer_depth
from dsl_kernels.operands import IN_FORMULA
from planner.backends import cost, mirroring
from planner.backends.base import STRUCTURE, Candidate, Runner, innermost_batch, native_guarantee
from planner.backends.cublas import strips, timing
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


def _strips_seconds(problem: Problem, device: Device, parts: list[strips.Part]) -> float:
    pieces = (timing.pieces(replace(problem, m=part.m, n=part.n), device, part.way) for part in parts)
    calls = sum(1 + (part.way.product.scratch is not None) for part in parts)
    return max(sum(map(cost.seconds, pieces)), calls * _HOST_SECONDS_FOR_A_CALL)


def _may_stay_whole(problem: Problem) -> bool:
    """Of a symmetric one, which is faster so if it is small or shallow.

    Real elements that mirror each other add the same terms. In float32 and float64 cuBLAS has always been
    seen to add them in one order, but not in tf32, so no narrow float is trusted. Complex ones round
    differently. That is accepted where the epilogue has arrays, which would take two more passes for a
    result that need not be symmetric.
    """
    is_wide = problem.a.dtype in ("float32", "float64") and problem.precision != "tf32"
    return is_wide or problem.accumulator == "int32" or bool(problem.terms)


class CublasBackend:
    name = "cublas"
    operands = IN_FORMULA | STRUCTURE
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
        if problem.triangle:
            return [self._in_strips(problem, device)]
        if not problem.symmetric:
            return [self._whole(problem, device)]
        found = mirroring.candidates(problem, device, self.estimate)
        if _may_stay_whole(problem):
            whole = self._whole(problem, device)
            found.append(replace(whole, notes=(*whole.notes, "computes both triangles")))
        return [min(found, key=lambda each: each.seconds)]

    def _whole(self, problem: Problem, device: Device) -> Candidate:
        parts = _parts(problem)
        routes = [route(part, device) for part in parts]
        pairs = zip(parts, routes, strict=True)
        seconds = sum(cost.seconds(timing.pieces(part, device, way)) for part, way in pairs)
        if problem.form is not Form.DENSE:
            seconds = max(seconds, problem.groups * _HOST_SECONDS_FOR_A_CALL)
        return Candidate(
            self,
            problem,
            device,
            "gemmEx",
            seconds * prod(problem.batch[:-1]),
            native_guarantee(problem),
            max(way.workspace for way in routes),
            _notes(problem, routes),
            detail=routes,
            margin=timing.margin(problem, routes[0], seconds),
        )

    def _in_strips(self, problem: Problem, device: Device) -> Candidate:
        inner = innermost_batch(problem)
        way = route(inner, device)
        timed = [(_strips_seconds(inner, device, parts), parts) for parts in strips.cuts(inner, way)]
        room = device.workspace_limit  # The first has the narrowest strips, which need the least.
        timed = [each for each in timed if room is None or each[1][0].way.workspace <= room] or timed[:1]
        seconds, parts = min(timed, key=lambda each: each[0])
        notes = (
            *_notes(problem, [way]),
            f"covers the triangle with {len(parts)} product{'s' * (len(parts) > 1)}",
        )
        seconds, guarantee = seconds * prod(problem.batch[:-1]), native_guarantee(problem)
        return Candidate(
            self, problem, device, "gemmEx", seconds, guarantee, parts[0].way.workspace, notes, parts
        )

    def kernels(self, candidate: Candidate) -> list[Any]:
        return []  # NVRTC builds the copy and epilogue kernel in a moment, on first use.

    def build(self, candidate: Candidate) -> Runner:
        from planner.backends.cublas import runners

        if candidate.mirrors:
            return mirroring.runner(candidate, self.build)
        if candidate.problem.triangle:
            return runners.triangle(candidate.problem, candidate.detail, candidate.device)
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
