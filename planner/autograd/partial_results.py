"""Products that compute only a part of each matrix: a triangle, or the corner that `sizes` names."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from planner.autograd.epilogue_layout import EpilogueLayout, sent_to
from planner.autograd.operators import Operator


@partial(Operator, reads_host=True)
def _sizes_beside(matrices: Tensor, sizes: Tensor) -> Tensor:
    return sent_to(matrices, sizes)


@_sizes_beside.fake
def _(inputs: Any) -> Tensor:
    return inputs.matrices.new_empty(inputs.sizes.shape, dtype=inputs.sizes.dtype)


def computed(result: Tensor, sides: Any, triangle: str | None, sizes: Any) -> Tensor:
    """Whether each element is, in a shape that broadcasts. A 2-D result has its groups' rows end to end."""
    rows, columns = (torch.arange(extent, device=result.device) for extent in sides)
    if triangle:
        return columns <= rows[:, None] if triangle == "lower" else rows[:, None] <= columns
    sizes = sizes if sizes.device == result.device else _sizes_beside(result.detach(), sizes)
    if sizes.ndim == 1:
        return rows[:, None] < (sizes.sum() if result.ndim == 2 else sizes[:, None, None])
    return (rows[:, None] < sizes[:, :1, None]) & (columns < sizes[:, 1:2, None])


class PartialLayout(EpilogueLayout):
    """That of a dense product. What lies outside the part may be NaN, so it is replaced, not multiplied."""

    def __init__(self, inputs: Any) -> None:
        super().__init__(inputs.a, inputs.b, None, False)
        # Not the gradient's own sides: torch.compile cannot take a size that data decide from that.
        self._part = (inputs.a.shape[-2], inputs.b.shape[-1]), inputs.triangle, inputs.offsets

    def owned_part(self, grad: Tensor) -> Tensor:
        return torch.where(computed(grad, *self._part), grad, 0)

    def collect(self, grad: Tensor, shape: Any, axis: int) -> Tensor:
        return super().collect(self.owned_part(grad), shape, axis)


def partial_layout(inputs: Any) -> PartialLayout | None:
    """For the product operator's inputs."""
    return PartialLayout(inputs) if inputs.triangle or inputs.sized else None


def sizes_for_gradient(name: str, inputs: Any) -> Tensor:
    """Those of grad @ b.mH for a, and of a.mH @ grad for b."""
    if (sizes := inputs.offsets).ndim == 2:
        m, n, k = sizes.unbind(1)
    elif name == "a":
        return sizes
    else:
        m, k, n = sizes, *(sizes.new_full(sizes.shape, extent) for extent in inputs.b.shape[1:])
    return torch.stack((m, k, n) if name == "a" else (k, n, m), 1)
