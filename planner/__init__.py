"""Matrix products on NVIDIA GPUs, by the fastest route that keeps the promised accuracy."""

import importlib as _importlib

from planner import jagged
from planner.api import grouped_matmul, matmul, plan, plan_grouped
from planner.backends.ozaki.options import Ozaki
from planner.backends.ozaki.prepared import prepare
from planner.errors import InvalidProblemError, PlannerError, UnsupportedError, WorkspaceError
from planner.layouts import Spec
from planner.ops.embeddings import embedding, embedding_backward, embedding_bag, embedding_bag_backward
from planner.ops.experts import moe
from planner.plans import Plan

__version__ = "0.1.0"

__all__ = [
    "InvalidProblemError",
    "Ozaki",
    "Plan",
    "PlannerError",
    "Spec",
    "UnsupportedError",
    "WorkspaceError",
    "embedding",
    "embedding_backward",
    "embedding_bag",
    "embedding_bag_backward",
    "grouped_matmul",
    "jagged",
    "matmul",
    "moe",
    "plan",
    "plan_grouped",
    "prepare",
]


def __getattr__(name: str) -> object:
    if name == "torch":  # it imports PyTorch, so it waits until it is asked for
        return _importlib.import_module("planner.torch")
    raise AttributeError(f"module 'planner' has no attribute {name!r}")
