"""PyTorch drop-ins and the transformers hook. Importing this package imports PyTorch."""

# These register every operator, without which an exported program cannot be loaded.
import planner.autograd.embeddings
import planner.autograd.experts
import planner.autograd.jagged
import planner.autograd.products  # noqa: F401
from planner.torch.drop_ins import grouped_mm
from planner.torch.huggingface import register_transformers

__all__ = ["grouped_mm", "register_transformers"]
