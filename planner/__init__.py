"""Matrix products on NVIDIA GPUs, by the fastest route that keeps the promised accuracy."""

import importlib as _importlib
import typing as _typing

from planner.api import grouped_matmul, matmul, plan, plan_grouped
from planner.backends.ozaki.options import Ozaki
from planner.backends.ozaki.prepared import prepare
from planner.errors import InvalidProblemError, PlannerError, UnsupportedError, WorkspaceError
from planner.layouts import Spec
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

# The layers load when first asked for: they would slow every import, and planner.torch imports PyTorch.
_SUBMODULES = ("jagged", "torch")
_LAYERS = {
    "embedding": "embeddings",
    "embedding_backward": "embeddings",
    "embedding_bag": "embeddings",
    "embedding_bag_backward": "embeddings",
    "moe": "experts",
}

if _typing.TYPE_CHECKING:
    from planner import jagged
    from planner import torch as torch
    from planner.ops.embeddings import embedding, embedding_backward, embedding_bag, embedding_bag_backward
    from planner.ops.experts import moe
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _importlib.import_module(f"planner.{name}")
        if name not in _LAYERS:
            raise AttributeError(f"module 'planner' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"planner.ops.{_LAYERS[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    """The public names, without the internal modules that happen to be loaded."""
    return [*__all__, "__version__"]
