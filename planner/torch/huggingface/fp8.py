"""The layers of an fp8 checkpoint. They keep transformers' parameters, which each call views."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers.integrations.finegrained_fp8 import FP8GroupedLinear, FP8Linear

from planner.api.products import matmul
from planner.api.quantized import Quantized

_LAYOUTS: dict[Any, Any] = {}  # A model has a few.


def is_fp8(layer: Any, name: str) -> bool:
    own = layer._parameters
    return f"{name}_scale_inv" in own and name in own and own[name].dtype == torch.float8_e4m3fn


def weight_of(layer: Any, name: str) -> Quantized:
    """A layout is checked once. Views are not kept, as they would hold a weight that has been moved."""
    values, scales = layer._parameters[name], layer._parameters[f"{name}_scale_inv"]
    block = layer.block_size and tuple(layer.block_size)
    if torch.compiler.is_compiling() or type(values) is not Parameter:
        return _checked(values.detach(), scales.detach(), block)
    values, scales = values.detach(), scales.detach()
    if (known := _LAYOUTS.get(key := (values.shape, scales.shape, scales.dtype, block))) is None:
        q = _checked(values, scales, block)
        known = _LAYOUTS[key] = q.format, q.scales.shape, q.scales.dtype
    format, shape, dtype = known
    if (shape, dtype) != key[1:3]:
        scales = scales.reshape(shape).view(dtype)
    return Quantized._of((values, scales, None, None), format)


def _checked(values: Tensor, scales: Tensor, block: Any) -> Quantized:
    """Without a block size, a matrix has one scale, or one for its gates and one for the rest."""
    if block is None:
        scales = scales.reshape(*values.shape[:-2], -1, 1)
        block = None if scales.shape[-2] == 1 else values.shape[-2] // 2, None
    return Quantized(values, scales, block=block)


class Linear(FP8Linear):
    options: ClassVar[dict[str, Any]] = {}

    def forward(self, input: Tensor) -> Tensor:
        if not is_fp8(self, "weight"):
            return super().forward(input)
        return matmul(input, weight_of(self, "weight").T, bias=self.bias, **Linear.options)


class GroupedLinear(FP8GroupedLinear):
    def forward(self, x: Tensor) -> Tensor:
        if not is_fp8(self, "weight"):
            return super().forward(x)
        whole, groups = weight_of(self, "weight"), self.n_groups
        weights = Quantized(
            *(part.unflatten(0, (groups, -1)) for part in whole.arrays[:2]), block=whole.block
        )
        bias = None if self.bias is None else self.bias.view(groups, -1)
        y = matmul(
            x.reshape(-1, groups, x.shape[-1]).transpose(0, 1), weights.mT, bias=bias, **Linear.options
        )
        return y.transpose(0, 1).reshape(*x.shape[:-1], -1)


def take_linear_layers(model: Any, our_parts: list[Any]) -> None:
    """And give back those of other parts. transformers has no table of implementations for them."""
    ours = {id(module) for part in our_parts for module in part.modules()}
    for module in model.modules():
        for stock, own in ((FP8Linear, Linear), (FP8GroupedLinear, GroupedLinear)):
            if type(module) in (stock, own):
                module.__class__ = own if id(module) in ours else stock
