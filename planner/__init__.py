"""Matrix products on NVIDIA GPUs, by the fastest route that keeps the promised accuracy."""

from planner.api import grouped_matmul, matmul, plan, plan_grouped
from planner.errors import InvalidProblemError, PlannerError, UnsupportedError, WorkspaceError
from planner.layouts import Spec

__all__ = [
    "InvalidProblemError",
    "PlannerError",
    "Spec",
    "UnsupportedError",
    "WorkspaceError",
    "grouped_matmul",
    "matmul",
    "plan",
    "plan_grouped",
]
