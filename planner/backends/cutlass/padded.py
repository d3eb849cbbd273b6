"""Padded stacks as a list, whose table a short kernel makes from the sizes on the device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Final

from dsl_kernels import gemm, jit, tables
from dsl_kernels.operands import OPERANDS, Addresses
from planner.backends.base import Candidate, Runner, innermost_batch
from planner.backends.cutlass.lists import ListRunner
from planner.backends.cutlass.routes import Route
from planner.gpu import faults, staging
from planner.model.problem import Form, Problem, list_of

_MOST_WEIGHED: Final = 256  # members: enough to fill a GPU, and more would only slow the choice


def as_list(problem: Problem, most: int = _MOST_WEIGHED) -> Problem:
    """Of whole matrices, with the alignment that all groups share."""
    assert problem.offsets
    stacked = problem.mapped(
        lambda operand: replace(operand, strides=(operand.batch_stride, 0, *operand.strides[1:])),
        form=Form.DENSE,
        batch=(problem.groups, 1),
        groups=1,
        offsets=None,
    )
    member = innermost_batch(stacked)
    if problem.offsets.sizes > 1:  # TMA would store whole 16 bytes at the end of a shorter line.
        member = replace(member, out=replace(member.out, alignment=1))
    return list_of([member] * min(problem.groups, most))


def from_list(candidate: Candidate, problem: Problem) -> Candidate:
    """`candidate` is for `as_list(problem)`."""
    route = _with_members(candidate.detail, problem.groups)
    return replace(
        candidate,
        problem=problem,
        seconds=candidate.seconds * problem.groups / candidate.problem.groups,
        workspace=route.workspace()[1] + _with_members(route, 1).workspace()[1],
        notes=(*candidate.notes, "predicted for the whole of each matrix"),
        detail=route,
    )


def _with_members(route: Route, count: int) -> Route:
    return replace(route, geometry=route.geometry._replace(batches=count))


def kernel(problem: Problem, route: Route, arch: str) -> jit.Kernel:
    assert problem.offsets
    maps = tuple(box.inner_axis + box.outer_axis for box in route.choice.family.boxes(route.spec))
    axes, is_wide = "mnk"[: problem.offsets.sizes], problem.offsets.dtype == "int64"
    return tables.kernel(tables.TableSpec(axes, is_wide, maps, route.sm_limit > 0), arch)


def runner(problem: Problem, route: Route, arch: str) -> Runner:
    """The workspace has the table, and then that of a list of the first matrices alone, with the counter."""
    assert problem.offsets
    alone = _with_members(route, 1)
    first, start = ListRunner(as_list(problem, 1), alone, arch), route.workspace()[1]
    counter = start + alone.workspace()[0]["counter"]
    steps = Addresses(*(x.batch_stride * x.itemsize if x else 0 for x in map(problem.__getitem__, OPERANDS)))
    limits = problem.m, problem.n, problem.offsets.depth
    report = faults.address_here(faults.Kind.SIZES)
    stacks = jit.constant(tables.Stacks(problem.groups, *limits, steps, report, route.sm_limit))
    make_table = jit.load(kernel(problem, route, arch))
    multiply = gemm.launcher(gemm.kernel(route.spec, arch), route.geometry)

    def run(*arguments: Any) -> None:
        *addresses, sizes, table, alpha, beta, stream = arguments
        record = first.table((problem.m,), [(x,) for x in addresses], (alpha,), (beta,), table + start)
        staging.send(record, table + start, stream)
        make_table(stacks, sizes, table + start, table, stream)
        multiply(*Addresses(table, table, table), table, table + counter, 1.0, 1.0, stream)

    return run
