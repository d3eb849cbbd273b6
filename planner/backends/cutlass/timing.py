"""The predicted time of a route."""

from __future__ import annotations

from math import ceil

from dsl_kernels.hopper.config import LINE_BYTES, HopperConfig
from planner import cost
from planner.backends.cutlass.choices import count_tiles
from planner.backends.cutlass.lowering import Route
from planner.devices import Device
from planner.problem import Form, Problem


def seconds(problem: Problem, device: Device, route: Route) -> float:
    choice, config = route.choice, route.choice.config
    on_hopper = isinstance(config, HopperConfig)
    ragged = problem.form in (Form.RAGGED_ROWS, Form.RAGGED_COLUMNS)
    tiles = count_tiles(problem, choice) * choice.splits
    n = float(config.n)
    if ragged:
        rows, columns = choice.tile()
        total, size, other = (
            (problem.m, rows, problem.n / columns)
            if problem.form is Form.RAGGED_ROWS
            else (problem.n, columns, problem.m / rows)
        )
        pieces = max(
            min(problem.groups, total),
            total / size + problem.groups / 2 * min(1, total / problem.groups / size),
        )
        tiles = ceil(pieces) * ceil(other)
        if isinstance(config, HopperConfig) and config.narrowing:
            n = min(n, total / pieces + 8)
    depth = problem.k / (problem.groups if problem.form is Form.RAGGED_SUM else 1) / choice.splits
    stages = max(1, ceil(depth * problem.a.itemsize / LINE_BYTES))
    rate = device.peak(
        route.spec.epilogue.accumulator
        if problem.a.dtype == "float32" and problem.precision != "tf32"
        else problem.a.dtype,
        problem.precision,
    )
    rate *= (0.78 if on_hopper or route.spec.epilogue.accumulator == "float64" else 0.45) / device.sms
    rate /= 1 + 2 * (not route.spec.a.aligned) + 2 * (not route.spec.b.aligned)
    mma = 2 * config.m * n * LINE_BYTES / problem.a.itemsize / rate
    load = (config.m + n) * LINE_BYTES / (70e9 if choice.cluster > 1 else 60e9)
    stage = max(mma, load) + 0.15 * min(mma, load)
    store = (
        config.m
        * n
        * 3e-11
        * (1 + 2 * bool(problem.activation) + 3 * (not route.spec.out.aligned) + 3 * bool(problem.c))
    )
    waves = ceil(tiles / (device.sms // choice.cluster))
    overlapped = isinstance(config, HopperConfig) and config.pingpong
    busy = waves * (max(stages * stage, store) if overlapped else stages * stage + store) + overlapped * store
    memory = cost.memory_seconds(cost.traffic(problem), device)
    total_seconds = (
        cost.LAUNCH_SECONDS * (1 + route.draws_tiles) + max(busy, memory) + 0.1 * min(busy, memory)
    )
    passes = [pack.nbytes for pack in route.packs if pack] + (
        [route.finish.parts_bytes] if route.finish else []
    )
    return total_seconds + sum(
        cost.LAUNCH_SECONDS * 0.7 + cost.memory_seconds(2 * size, device) for size in passes
    )
