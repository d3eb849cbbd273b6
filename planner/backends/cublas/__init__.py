"""The cuBLAS route: gemmEx, with copies before it and an epilogue kernel after it where it needs them."""

from __future__ import annotations

from math import prod

from dsl_kernels.elements import HALF, ITEMSIZE, exact_integer_depth
from planner import cost
from planner.backends.base import Candidate, Runner, innermost_batch, native_guarantee
from planner.backends.cublas.routes import Route, is_aligned, route
from planner.devices import Device
from planner.problem import Form, Problem

# Without 16-byte alignment, cuBLAS has only old kernels for the tensor cores.
_MISALIGNED_SLOWDOWN = 4.5


def _parts(problem: Problem) -> tuple[Problem, ...]:
    return problem.members or (innermost_batch(problem),)


def _seconds(problem: Problem, way: Route, device: Device) -> float:
    matrices = (("a", way.a), ("b", way.b), ("out", way.product))
    misaligned = any(m.scratch is None and not is_aligned(m, getattr(problem, name)) for name, m in matrices)
    slowdown = (
        _MISALIGNED_SLOWDOWN if misaligned and (way.dtype in HALF or problem.precision == "tf32") else 1
    )
    seconds = cost.roofline_seconds(problem, device, way.dtype, slowdown)
    launches = 1
    for name, matrix in matrices:
        if matrix.scratch is not None:
            elements = problem.bytes_of(name) // getattr(problem, name).itemsize
            staged = elements * ITEMSIZE[way.product_dtype if name == "out" else way.dtype]
            seconds += cost.memory_seconds(problem.bytes_of(name) + 2 * staged, device)
            launches += 1
    # A loop over groups is bound by the host, at about three launches' time for each.
    return seconds + launches * cost.LAUNCH_SECONDS * (1 if problem.groups == 1 else 3 * problem.groups)


def _notes(problem: Problem, routes: list[Route]) -> tuple[str, ...]:
    notes = []
    for name in "ab":
        if any(getattr(way, name).scratch is not None for way in routes):
            converted = routes[0].dtype != getattr(problem, name).dtype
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
    reads_offsets_on_host = True

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if not device.is_gpu:
            return "it needs a GPU"
        if problem.offsets and not problem.offsets.on_host:
            return "it loops over the groups, so their boundaries must be on the host, not the device"
        if problem.accumulator == "int32":
            depth = exact_integer_depth(problem.a.dtype, problem.b.dtype)
            if problem.k > depth:
                return f"K is {problem.k}, and past {depth} its int32 sums could overflow"
        return None

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        parts = _parts(problem)
        routes = [route(part, device) for part in parts]
        seconds = sum(_seconds(part, way, device) for part, way in zip(parts, routes, strict=True))
        if problem.members:
            seconds += 2 * cost.LAUNCH_SECONDS * len(parts)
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
            )
        ]

    def compile(self, candidate: Candidate) -> None:
        """Nothing to do: NVRTC builds the copy and epilogue kernel in a moment, on first use."""

    def build(self, candidate: Candidate) -> Runner:
        from planner.backends.cublas import runners

        return runners.build(candidate.problem, candidate.detail, candidate.device)


BACKEND = CublasBackend()
