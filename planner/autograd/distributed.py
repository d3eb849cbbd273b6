"""Calls on DTensors. Each rank computes its own shard, so operators and gradients see only local tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from planner.model.errors import InvalidProblemError
from planner.model.layouts import contiguous_strides

_INDEXING = ("offsets", "y_offsets", "indices", "expert_ids")


def on_shards(
    compute: Callable[..., list[Tensor]], tensors: dict[str, Any], out: Any, axes: dict[str, str]
) -> list[Tensor]:
    """`axes` has a letter for each last axis of a tensor and of the "result", or "-" if it stays whole.

    Each axis of the mesh splits one letter: the first that it already splits in some tensor, in the order of
    `axes`. A letter that the result lacks is summed. Whatever is split in another way is gathered.
    """
    named = {name: tensor for name, tensor in {**tensors, "out": out}.items() if tensor is not None}
    spread = {name: tensor for name, tensor in named.items() if isinstance(tensor, DTensor)}
    if all(name in _INDEXING for name in spread):
        return compute(**{**tensors, **{name: tensor.full_tensor() for name, tensor in spread.items()}})
    first = next(iter(spread))
    mesh = spread[first].device_mesh
    for name, tensor in named.items():
        is_shared = name not in spread and (name.endswith("offsets") or tensor.ndim == 0)
        if not (is_shared or (name in spread and tensor.device_mesh == mesh)):
            raise InvalidProblemError(f"{first} is a DTensor, so {name} must be one too, on the same mesh")

    letters = {name: _letters(spread[name], axes[name]) for name in axes if name in spread}
    split = [_first_split(spread, letters, along) for along in range(mesh.ndim)]
    local = dict(tensors)
    for name in (name for name in tensors if name in spread):
        own = letters.get(name, "")
        moved = spread[name].redistribute(mesh, _placements(own, split, Replicate()))
        local[name] = moved.to_local(grad_placements=_placements(own, split, Partial()))

    results = []
    for result in compute(**local):
        own = axes.get("result", "")[-result.ndim :].rjust(result.ndim, "-")
        shape = list(result.shape)
        for name, each in letters.items():
            for axis, letter in enumerate(each):
                if letter in split and letter in own:
                    shape[own.index(letter)] = spread[name].shape[axis]
        placements, strides = _placements(own, split, Partial()), contiguous_strides(shape)
        results.append(DTensor.from_local(result, mesh, placements, shape=tuple(shape), stride=strides))
    return results


def _letters(tensor: Tensor, last: str) -> str:
    """An axis of one element may be broadcast, so it stays whole."""
    letters = last.rjust(tensor.ndim, "-")[::-1][: tensor.ndim][::-1]
    return "".join(["-" if size == 1 else letter for size, letter in zip(tensor.shape, letters, strict=True)])


def _first_split(spread: dict[str, Any], letters: dict[str, str], along: int) -> str | None:
    for name, own in letters.items():
        placement = spread[name].placements[along]
        if type(placement) is Shard and own[placement.dim] != "-":
            return own[placement.dim]
    return None


def _placements(own: str, split: list[str | None], otherwise: Any) -> list[Any]:
    """`otherwise` is for the mesh's axes that split a letter which this tensor lacks."""
    return [
        Replicate() if letter is None else Shard(own.index(letter)) if letter in own else otherwise
        for letter in split
    ]
