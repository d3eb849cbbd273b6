"""Keeps a product whose rows vary from waiting for the compiler."""

from typing import Final

from dsl_kernels import jit, resources
from planner.backends.base import Candidate
from planner.checking.calls import Options
from planner.checking.validation import Checked
from planner.model.problem import Problem
from planner.routing import buckets, placement
from planner.running.bounded import Bounded

_MOST_ROWS: Final = 8192  # Few products change their kernel beyond this.
_prepared: Bounded[bool] = Bounded(4096)


def note_prepared(problem: Problem) -> None:
    """A layer has built this product's kernels, for all the row counts that it can give it."""
    _prepared.put(buckets.with_extent(problem, _MOST_ROWS), True)


def prepare_every_bucket(checked: Checked, options: Options) -> None:
    """Choose for each, and build their kernels in the background, the nearest to this call's first."""
    problem = checked.problem
    if resources.chosen() == 0 or buckets.with_extent(problem, _MOST_ROWS) in _prepared:
        return
    extent = getattr(problem, buckets.axis_of(problem.form))
    edges = sorted(
        buckets.edges(problem.form, _MOST_ROWS), key=lambda edge: max(edge / extent, extent / edge)
    )
    # One row has other strides, and so perhaps other kernels.
    problems = [buckets.with_extent(problem, edge) for edge in edges if edge > 1]
    winners = [placement.winner_on_gpu(each, checked.call.device, options) for each in problems]
    jit.start_building(kernel for winner in winners for kernel in winner.kernels)


def stand_in(options: Options, winner: Candidate) -> Candidate | None:
    """If the winner is not built, one that is and gives its bits. The winner is then started."""
    alike = getattr(winner.backend, "alike", None) if isinstance(options.backend, str) else None
    if resources.chosen() == 0 or not alike or all(map(jit.is_built, winner.kernels)):
        return None
    for other in alike(winner):
        if all(map(jit.is_built, other.kernels)):
            jit.start_building(winner.kernels)
            return other if any(map(jit.is_building, winner.kernels)) else None
    return None
