"""PyTorch drop-ins and the transformers hook. Importing this package imports PyTorch."""

from planner.torch.drop_ins import grouped_mm
from planner.torch.huggingface import register_transformers

__all__ = ["grouped_mm", "register_transformers"]
