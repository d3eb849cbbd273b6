"""Predicted times: pure functions of a problem and a device's facts."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from dsl_kernels.formula import ACTIVATIONS
from planner.model.devices import TARGETS, Device
from planner.model.problem import Problem

FITTED_ON = TARGETS["h100"]
LAUNCH_SECONDS = 3e-6
HOST_CALL_SECONDS = 2e-5
# Shares of the data sheet's peaks that good kernels reach.
COMPUTE_EFFICIENCY = 0.72
MEMORY_EFFICIENCY = 0.85
# Copies between pageable host memory and a GPU.
TRANSFER_BYTES_PER_SECOND = 1e10
TRANSFER_SECONDS = 2e-4
# A pass with one block on an SM has about two thirds of the loads in flight. An estimate, not a fit.
_LONE_BLOCK_SLOWDOWN = 1.5
# In the machine code for float32. An expression's other functions take one.
_INSTRUCTIONS = {
    **{"div": 7, "sqrt": 4, "pow": 47, "exp": 9, "expm1": 23, "log": 25, "log1p": 27, "sigmoid": 4},
    **{"tanh": 16, "erf": 25, "erfc": 47, "one_plus_erf": 26, "sin": 19, "cos": 19, "atan": 26},
}


class Piece(NamedTuple):
    """Counts of some work, whose method `microseconds` takes a table of constants, and that table."""

    work: Any
    constants: Any


def seconds(pieces: Iterable[Piece]) -> float:
    return 1e-6 * sum(work.microseconds(constants) for work, constants in pieces)


def overlapped(sharpness: float, *times: float) -> float:
    """The time of things that go on at once: a little over the longest (negative sharpness: shortest)."""
    total = 0.0
    if type(sharpness) is int and sharpness == 8:  # On arrays, squares and roots are far quicker than powers.
        for time in times:
            total = total + ((time**2) ** 2) ** 2
        return ((total**0.5) ** 0.5) ** 0.5
    scale = sum(times) + 1e-30  # A high power of a long time itself would overflow.
    for time in times:
        total = total + (time / scale) ** sharpness
    return scale * total ** (1 / sharpness)


def positive(value: float) -> float:
    return (value + abs(value)) / 2


def smaller(one: float, other: float) -> float:
    """Like `min`, on arrays too."""
    return (one + other - abs(one - other)) / 2


def wave_footprint(device: Device, tile_elements: int, depth_bytes: float) -> tuple[float, float]:
    """The operands' bytes for a square wave of tiles, and the share of them that L2 does not keep."""
    size = 2 * (device.sms * tile_elements) ** 0.5 * depth_bytes
    return size, evicted_share(device, size)


def evicted_share(device: Device, distance: float) -> float:
    """Of the lines that are read again after this many other bytes. Each half of L2 keeps its own copy."""
    return distance**2 / (distance**2 + (device.l2_bytes / 2) ** 2)


def traffic(problem: Problem) -> int:
    """The bytes that any route must move."""
    return sum(map(problem.bytes_of, problem.present))


def memory_seconds(size: int, device: Device) -> float:
    return size / (device.bandwidth * MEMORY_EFFICIENCY)


def pass_slowdown(device: Device) -> float:
    """How much longer a copy or another pass around a GEMM takes under `max_sms`."""
    return _LONE_BLOCK_SLOWDOWN * device.total_sms / device.sms if device.sm_limit else 1


def roofline_seconds(
    problem: Problem, device: Device, dtype: str | None = None, slowdown: float = 1
) -> float:
    """The longer of the arithmetic, done in `dtype`, and the traffic."""
    rate = device.peak(dtype or problem.multiplied, problem.precision) * COMPUTE_EFFICIENCY / slowdown
    share = 1 / 2 if problem.symmetric else problem.wanted_share
    return max(share * problem.flops / rate, memory_seconds(traffic(problem), device))


def transfer_seconds(problem: Problem) -> float:
    """The time to send host operands to a GPU and fetch the result."""
    return TRANSFER_SECONDS + traffic(problem) / TRANSFER_BYTES_PER_SECOND


@lru_cache(maxsize=256)
def effort_of(activation: str | None) -> float:
    """Its length, in units of the tanh GELU that the constants were fitted on. Nothing shorter was timed."""
    own, unit = (
        sum(_INSTRUCTIONS.get(step.function, 1) for step in ACTIVATIONS[each].steps)
        for each in (activation, "gelu_tanh")
    )
    return 0 if ACTIVATIONS[activation].selects else max(own / unit, 1)
