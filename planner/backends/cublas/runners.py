"""Strings copies, gemmEx and the epilogue together, for one product, for groups and for lists."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import add
from typing import Any

from dsl_kernels.operands import IN_EPILOGUE, OPERANDS, OUT, SLOT, A, B, C
from planner.backends.base import Runner, innermost_batch, over_members, over_outer_batches, sized_groups
from planner.backends.cublas import gemm
from planner.backends.cublas.routes import Matrix, Route, is_always_addressable
from planner.backends.cublas.strips import Part
from planner.backends.elementwise import NOTHING, Extent, Kernel, array_of, copy_source, epilogue_source
from planner.gpu import driver
from planner.model.devices import Device
from planner.model.layouts import Layout
from planner.model.problem import RAGGED_AXES, Form, Operand, Problem, matrix_axes


class _Product:
    """Runs the problem's operands at any sizes up to its own, which is what a group needs."""

    def __init__(self, problem: Problem, way: Route, device: Device) -> None:
        self._problem, self._way = problem, way
        self._batch = problem.batch[-1]
        self._gemm = gemm.bind(problem, way, device)
        self._copies = {
            name: Kernel(
                copy_source(problem[name].dtype, way.dtype, name in problem.conjugated), device.sm_limit
            )
            for name in "ab"
            if getattr(way, name).scratch is not None
        }
        self._writes_result = way.product.scratch is None
        if (c := problem["c"]) and self._writes_result:
            self._copy_c = Kernel(copy_source(c.dtype, c.dtype), device.sm_limit)
        if not self._writes_result or problem.k == 0 or problem.form in (Form.RAGGED_SUM, Form.PADDED):
            self._epilogue = Kernel(
                epilogue_source(problem, way.product_dtype), device.sm_limit, problem.must_fit
            )

    def __call__(
        self,
        m: int,
        n: int,
        k: int,
        addresses: Sequence[int],
        workspace: int,
        alpha: Any,
        beta: Any,
        stream: int,
    ) -> gemm.Report:
        problem, way, batch = self._problem, self._way, self._batch
        a, b, out, c = addresses[A], addresses[B], addresses[OUT], problem["c"]
        product, report = NOTHING, None
        if k:
            a = self._staged("a", way.a, a, m, k, workspace, stream)
            b = self._staged("b", way.b, b, k, n, workspace, stream)
            if way.product.scratch is None:
                if c and (addresses[C] != out or c.strides != problem.out.strides):
                    arrays = array_of(c, addresses[C]), array_of(problem.out, out)
                    self._copy_c(Extent(batch, m, n, m, n), *arrays, stream)
                return self._gemm(m, n, k, batch, a, b, out, alpha, beta if c else 0.0, stream)
            product = (workspace + way.product.scratch, *way.product.strides)
            report = self._gemm(
                way.padded(m), way.padded(n), way.padded(k), batch, a, b, product[0], 1.0, 0.0, stream
            )
        extent = Extent(batch, m, n // 2 if problem.gated else n, m if k else 0, n)
        terms = [array_of(problem[name], addresses[SLOT[name]]) for name in IN_EPILOGUE]
        self._epilogue(extent, product, array_of(problem.out, out), stream, terms, alpha, beta)
        return report

    def _staged(
        self, name: str, matrix: Matrix, address: int, rows: int, columns: int, workspace: int, stream: int
    ) -> int:
        if matrix.scratch is None:
            return address
        batches = self._batch if matrix.batch_stride else 1
        extent = Extent(batches, self._way.padded(rows), self._way.padded(columns), rows, columns)
        copy = workspace + matrix.scratch
        self._copies[name](extent, array_of(self._problem[name], address), (copy, *matrix.strides), stream)
        return copy


def _any_rows(problem: Problem, way: Route, device: Device) -> Callable[..., gemm.Report]:
    """A runner that takes the number of rows first."""
    n, k, batch = problem.n, problem.k, problem.batch[-1]
    if k and not way.workspace and not problem["c"]:
        multiply = gemm.bind(problem, way, device)

        def run_plain(m: int, a: int, b: int, out: int, *rest: Any) -> gemm.Report:
            return multiply(m, n, k, batch, a, b, out, rest[-3], 0.0, rest[-1])

        return run_plain

    product = _Product(problem, way, device)

    def run(m: int, *arguments: Any) -> gemm.Report:
        return product(m, n, k, arguments[: len(OPERANDS)], *arguments[-4:])

    return run


def _dense(problem: Problem, way: Route, device: Device) -> Runner:
    return partial(_any_rows(problem, way, device), problem.m)


def triangle(problem: Problem, parts: Sequence[Part], device: Device) -> Runner:
    inner = innermost_batch(problem)
    products = {way: _Product(inner, way, device) for way in {part.way for part in parts}}

    def start_of(part: Part, name: str) -> int:
        if (operand := inner[name]) is None:
            return 0
        down, across = ({"m": part.row, "n": part.col}.get(axis, 0) for axis in matrix_axes(name))
        return (down * operand.row_stride + across * operand.column_stride) * operand.itemsize

    steps = [
        (partial(products[part.way], part.m, part.n, inner.k), [start_of(part, name) for name in OPERANDS])
        for part in parts
    ]

    def run(*arguments: Any) -> gemm.Report:
        report = None
        for product, starts in steps:
            report = product(list(map(add, starts, arguments)), *arguments[-4:]) or report
        return report

    return over_outer_batches(problem, run)


def resizer(
    problem: Problem, way: Route, device: Device, steps: Mapping[str, int]
) -> Callable[[int], Runner] | None:
    """Not where the rows decide what is copied."""
    if way.multiple > 1 or not is_always_addressable(way) or (steps and (way.workspace or problem["c"])):
        return None
    if problem.a.row_stride == 1 and 1 < problem.a.column_stride < problem.m:
        return None  # The columns overlap, as those of fewer rows may not.
    if not steps:
        return partial(partial, _any_rows(problem, way, device))

    index = driver.current_index()

    def grown(rows: int) -> Runner:
        matrices: dict[str, Any] = {
            field: replace(getattr(way, field), batch_stride=steps[name] * rows)
            for name, field in (("a", "a"), ("out", "product"))
            if name in steps
        }
        with driver.on_device(index):
            return partial(_any_rows(problem, replace(way, **matrices), device), rows)

    return grown


def list_resizer(problem: Problem, routes: Sequence[Route], device: Device) -> Runner | None:
    if any(way.multiple > 1 or not is_always_addressable(way) for way in routes):
        return None
    members = [_any_rows(*pair, device) for pair in zip(problem.members, routes, strict=True)]
    return lambda rows, *arguments: over_members(list(map(partial, members, rows)))(*arguments)


def _steps(problem: Problem, name: str) -> tuple[int, int]:
    """The bytes from one group to the next, and from one index of the ragged axis to the next."""
    operand: Operand | None = problem[name]
    if operand is None:
        return 0, 0
    axes = matrix_axes(name)
    ragged = RAGGED_AXES.get(problem.form, "m")
    stride = operand.strides[1 + axes.index(ragged)] if ragged in axes else 0
    return operand.batch_stride * operand.itemsize, stride * operand.itemsize


def _ragged(problem: Problem, way: Route, device: Device) -> Runner:
    product = _Product(problem, way, device)
    form, sizes = problem.form, (problem.m, problem.n, problem.k)
    axis = "mnk".index(RAGGED_AXES[form])
    steps = [_steps(problem, name) for name in OPERANDS]
    table = Layout.of("int32", (problem.groups + 1,))
    source = copy_source(problem.out.dtype, problem.out.dtype)
    zero = Kernel(source, device.sm_limit) if form is not Form.RAGGED_SUM else None

    def run(*arguments: Any) -> gemm.Report:
        *addresses, offsets, workspace, alpha, beta, stream = arguments
        bounds, report = table.view(offsets).tolist(), None
        for group, (start, stop) in enumerate(pairwise(bounds)):
            if start < stop or form is Form.RAGGED_SUM:
                m, n, k = (stop - start if index == axis else size for index, size in enumerate(sizes))
                moved = [
                    at + group * step[0] + start * step[1] for at, step in zip(addresses, steps, strict=True)
                ]
                report = product(m, n, k, moved, workspace, alpha, beta, stream) or report
        if zero is not None:
            for start, stop in ((0, bounds[0]), (bounds[-1], sizes[axis])):
                rows, columns = (stop - start, problem.out_n) if axis == 0 else (problem.m, stop - start)
                unowned = array_of(problem.out, addresses[OUT] + start * steps[OUT][1])
                zero(Extent(1, rows, columns, 0, 0), NOTHING, unowned, stream)
        return report

    return run


def _sized(problem: Problem, way: Route, device: Device) -> Runner:
    product, steps = _Product(problem, way, device), [_steps(problem, name) for name in OPERANDS]

    def run(*arguments: Any) -> gemm.Report:
        *addresses, sizes, workspace, alpha, beta, stream = arguments
        report = None
        for group, first, m, n, k in sized_groups(problem, sizes):
            moved = [
                at + group * step[0] + first * step[1] for at, step in zip(addresses, steps, strict=True)
            ]
            report = product(m, n, k, moved, workspace, alpha, beta, stream) or report
        return report

    return run


def build(problem: Problem, routes: Sequence[Route], device: Device) -> Runner:
    if problem.form is Form.LIST:
        return over_members([_dense(*pair, device) for pair in zip(problem.members, routes, strict=True)])
    if problem.form is Form.DENSE:
        return over_outer_batches(problem, _dense(innermost_batch(problem), routes[0], device))
    return (_sized if problem.offsets and problem.offsets.sizes else _ragged)(problem, routes[0], device)
