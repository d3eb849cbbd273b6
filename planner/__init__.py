"""Matrix products on NVIDIA GPUs, by the fastest route that keeps the promised accuracy."""

import typing as _typing

from planner.api.products import grouped_matmul, matmul, plan, plan_grouped, prepare
from planner.api.quantized import Quantized, quantize
from planner.backends.ozaki.options import Ozaki
from planner.gpu.faults import synchronize
from planner.model.errors import InvalidProblemError, PlannerError, UnsupportedError, WorkspaceError
from planner.model.layouts import Spec
from planner.model.tracing.activation import Activation
from planner.model.versions import __version__ as __version__
from planner.routing.steering import Candidate
from planner.running.plans import Plan

__all__ = [
    "Activation",
    "Candidate",
    "InvalidProblemError",
    "Ozaki",
    "Plan",
    "PlannerError",
    "Quantized",
    "Spec",
    "UnsupportedError",
    "WorkspaceError",
    "accelerate",
    "einsum",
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
    "quantize",
    "synchronize",
    "tensordot",
]

if _typing.TYPE_CHECKING:
    from planner import jagged
    from planner import torch as torch
    from planner.accelerating import accelerate
    from planner.api.contractions import einsum, tensordot
    from planner.api.layers import embedding, embedding_backward, embedding_bag, embedding_bag_backward, moe
else:

    def __getattr__(name: str) -> object:
        """The layers load when first asked for: they would slow every import, and one imports PyTorch."""
        if name == "jagged":
            import planner.jagged
        elif name == "torch":
            import planner.torch
        elif name == "accelerate":
            import planner.accelerating

            globals()[name] = planner.accelerating.accelerate
        elif name in ("einsum", "tensordot"):
            import planner.api.contractions

            globals()[name] = getattr(planner.api.contractions, name)
        elif name in __all__:
            import planner.api.layers

            globals()[name] = getattr(planner.api.layers, name)
        else:
            raise AttributeError(f"module 'planner' has no attribute {name!r}")
        return globals()[name]


def __dir__() -> list[str]:
    """The public names, without the internal modules that happen to be loaded."""
    return [*__all__, "__version__"]
