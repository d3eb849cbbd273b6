"""The predicted time of a route.

`pieces` counts a route's work, in numbers that no constant enters. Each piece turns its counts into time by
plain arithmetic, so the same code prices one route here and whole arrays of them in a fit.
"""

from __future__ import annotations

from typing import NamedTuple

from planner.backends import constants, cost
from planner.backends.constants import PassConstants
from planner.backends.cost import Piece
from planner.backends.cutlass.routes import Route
from planner.model.devices import Device
from planner.model.problem import Problem

# Where the portable kernel has not been timed, it must promise this much more to be chosen over cuBLAS.
_UNTIMED_MARGIN = 1.2


class PassWork(NamedTuple):
    """Times are at the memory's peak rate, or at the share of it that `max_sms` leaves."""

    packs: int
    lines: int
    pack_us: float
    cached_us: float
    transposing_us: float
    parts: int
    sum_us: float
    result_us: float

    def microseconds(self, c: PassConstants) -> float:
        packing = self.packs * c.pack_us + self.pack_us * c.pack_factor + self.lines * c.pack_line_ns / 1e3
        packing += self.cached_us * c.pack_cached_factor + self.transposing_us * c.pack_transposing_factor
        summing = (self.parts > 0) * c.sum_us + self.parts * c.sum_part_ns / 1e3
        return packing + summing + self.sum_us * c.sum_factor + self.result_us * c.sum_result_factor


def seconds(problem: Problem, device: Device, route: Route) -> float:
    margin = 1 if device.capability == cost.FITTED_ON.capability else _UNTIMED_MARGIN
    return margin * cost.seconds(pieces(problem, device, route))


def pieces(problem: Problem, device: Device, route: Route) -> list[Piece]:
    product = route.choice.family.piece(problem, device, route)
    if not (route.finish or route.copies):
        return [product]
    return [product, Piece(_passes(problem, device, route), constants.PASSES)]


def _passes(problem: Problem, device: Device, route: Route) -> PassWork:
    packs = route.copies
    copied = 2 * sum(pack.nbytes for pack in packs)
    cached = min(copied, device.l2_bytes // 2)
    transposed = sum(pack.nbytes for pack in packs if abs(pack.source_strides[pack.axis]) > 1)
    parts = route.finish.parts_bytes if route.finish else 0
    result = problem.bytes_of("out") + problem.bytes_of("c") if route.finish else 0
    per_byte = 1e6 / device.bandwidth * cost.pass_slowdown(device)
    return PassWork(
        len(packs),
        sum(pack.shape[0] * pack.shape[3 - pack.axis] for pack in packs),
        (copied - cached) * per_byte,
        cached * per_byte,
        transposed * per_byte,
        route.choice.splits * bool(route.finish),
        parts * per_byte,
        result * per_byte,
    )
