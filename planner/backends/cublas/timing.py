"""The predicted time of a cuBLAS route. Its heuristics are hidden, so each kernel family has a fit."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from dsl_kernels.elements import COMPLEX, HALF, ITEMSIZE
from planner.backends import constants
from planner.backends.constants import CublasConstants, CublasPassConstants
from planner.backends.cost import Piece, overlapped, pass_slowdown, positive, wave_footprint
from planner.backends.cublas.routes import Matrix, Route
from planner.model.devices import Device
from planner.model.integers import ceil_div, round_up
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import Form, Problem

_FEW_ROWS, _SHALLOW_K, _MANY_RESULTS = 16, 8, 50_000  # About where its choice of kernel changes.
_FEW_ALIGNED_ROWS = 256  # Up to here the memory bounds a layer.
_TINY_SIDE, _MANY_TINY_ROWS = 32, 4096  # Its smallest tiles are then mostly empty, in any type.
_LONG_SECONDS, _LONG_ERROR = 1e-3, 0.08  # A family's larger errors come from its short products.
_LARGE_TILE = 128 * 256
# Its shorter and longer sides, where they are not 32.
_SMALLEST_TILE = {
    "aligned": (8, 64),
    "few aligned": (8, 64),
    "int8": (8, 64),
    "vector": (1, 1),
    "few singles": (16, 16),
}


class GemmWork(NamedTuple):
    calls: int
    mma_us: float  # Like all below, for each call.
    reread_us: float
    read_us: float
    write_us: float
    stages: float
    matrices: float
    straddling_reads: float
    straddling_writes: float

    def microseconds(self, c: CublasConstants) -> float:
        depth = overlapped(-4, self.stages * c.stage_us, c.split_us + self.stages**0.5 * c.split_root_us)
        arithmetic = self.mma_us * (c.mma_factor + self.straddling_reads * c.straddling_factor)
        arithmetic += self.mma_us**0.5 * c.ramp_us + self.reread_us * c.reread_factor
        arithmetic += self.write_us * c.epilogue_factor
        write_factor = c.write_factor + self.straddling_writes * c.straddling_write_factor
        memory = self.read_us * c.read_factor + self.write_us * write_factor
        busy = overlapped(c.sharpness, depth, arithmetic, memory, self.matrices * c.matrix_ns / 1e3)
        return self.calls * (c.launch_us + busy)


class PassWork(NamedTuple):
    launches: int
    memory_us: float

    def microseconds(self, c: CublasPassConstants) -> float:
        return self.launches * c.launch_us + self.memory_us * c.memory_factor


def pieces(problem: Problem, device: Device, way: Route) -> list[Piece]:
    """For a problem with one batch axis."""
    calls, per_byte = problem.groups, 1e6 / device.bandwidth
    sides = [problem.m, problem.n, problem.k]
    if problem.form not in (Form.DENSE, Form.PADDED):
        axis = (Form.RAGGED_ROWS, Form.RAGGED_COLUMNS, Form.RAGGED_SUM).index(problem.form)
        sides[axis] = ceil_div(sides[axis], calls)
    (short, long), k = sorted(sides[:2]), max(sides[2], 1)
    family = _family(problem, way, *sides[:2])
    least_short, least_long = _SMALLEST_TILE.get(family, (32, 32))
    area = round_up(short, least_short) * round_up(long, least_long)
    flops = (8 if way.dtype in COMPLEX else 2) * problem.batch[-1] * area * k

    seen, launches, copied = {}, 0, 0  # `seen` has each matrix's bytes as cuBLAS meets it.
    for name, matrix, dtype in _matrices(way):
        size, halves = problem.bytes_of(name), 1 + (name == "out" and problem.gated)
        seen[name] = size // problem[name].itemsize * ITEMSIZE[dtype] * halves
        if matrix.scratch is not None:
            launches += calls
            copied += size + seen[name] + (problem.bytes_of("c") if name == "out" else 0)
    if problem["c"] and way.product.scratch is None and not problem.may_be_in_place:  # c is copied to out.
        launches += calls
        copied += 2 * seen["out"]
    read = seen["a"] + seen["b"] + (problem.bytes_of("c") if way.product.scratch is None else 0)
    wave_bytes, missed = wave_footprint(device, _LARGE_TILE, k * ITEMSIZE[way.dtype])
    waves = problem.batch[-1] * area / _LARGE_TILE / device.sms
    gemm = GemmWork(
        calls,
        flops * 1e6 / device.peak(way.dtype, problem.precision),
        missed * positive(waves * wave_bytes - read / calls) * per_byte,
        read * per_byte / calls,
        seen["out"] * per_byte / calls,
        k * ITEMSIZE[way.dtype] / 128,
        problem.batch[-1],
        (_straddles(way.a, way.dtype) + _straddles(way.b, way.dtype)) / 2,
        _straddles(way.product, way.product_dtype),
    )
    return [
        Piece(gemm, constants.CUBLAS[family]),
        Piece(PassWork(launches, copied * per_byte * pass_slowdown(device)), constants.CUBLAS_PASSES),
    ]


def margin(problem: Problem, way: Route, seconds: float) -> float:
    """Where cuBLAS runs the call as it is, it is what the user had: a gain must exceed the model's error."""
    if problem.form is not Form.DENSE or len(problem.batch) > 1 or way.workspace:
        return 0
    error = constants.CUBLAS[_family(problem, way, problem.m, problem.n)].error
    return min(error, _LONG_ERROR) if seconds > _LONG_SECONDS else error


def _matrices(way: Route) -> tuple[tuple[str, Matrix, str], ...]:
    return ("a", way.a, way.dtype), ("b", way.b, way.dtype), ("out", way.product, way.product_dtype)


def _straddles(matrix: Matrix, dtype: str) -> float:
    return 1 - gcd(matrix.leading * ITEMSIZE[dtype], 128) / 128


def _family(problem: Problem, way: Route, rows: int, columns: int) -> str:
    if max(columns, problem.k) <= _TINY_SIDE and problem.batch[-1] * rows > _MANY_TINY_ROWS:
        return "tiny matrices" if problem.batch[-1] > 1 else "narrow"
    if way.dtype in ("float64", "complex128", "int8"):
        return way.dtype
    if way.dtype not in HALF and problem.precision != "tf32":
        return "float32"
    steps = []
    for name, matrix, dtype in _matrices(way):
        steps += [matrix.leading * ITEMSIZE[dtype], matrix.batch_stride * ITEMSIZE[dtype]]
        steps += [problem[name].alignment] * (matrix.scratch is None)
    alignment = gcd(FULL_ALIGNMENT, *steps)
    if alignment == FULL_ALIGNMENT:
        return "few aligned" if min(rows, columns) <= _FEW_ALIGNED_ROWS else "aligned"
    if problem.k == 1:
        return "outer"
    if 1 in (rows, columns):
        return "vector"
    loads = "pairs" if alignment >= 4 else "singles"
    if problem.batch[-1] > 1:
        return f"batch {loads}"
    if loads == "pairs":
        return loads
    if rows <= _FEW_ROWS:
        return "few singles"
    if problem.k < _SHALLOW_K:
        return "shallow"
    return "many singles" if rows * columns > _MANY_RESULTS and columns > _FEW_ROWS else loads
