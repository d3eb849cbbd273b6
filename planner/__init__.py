"""Matrix products on NVIDIA GPUs, by the fastest route that keeps the promised accuracy."""

from planner.errors import InvalidProblemError, PlannerError, UnsupportedError, WorkspaceError

__all__ = ["InvalidProblemError", "PlannerError", "UnsupportedError", "WorkspaceError"]
