"""The way from a public function to its operators, which all of them share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from dsl_kernels.operands import PARTS
from planner.arrays.coded import Coded
from planner.arrays.modes import refuse_transforms
from planner.arrays.numpy_library import require_plain
from planner.arrays.torch_library import address_of
from planner.autograd import operators
from planner.autograd.eager import is_plain, is_unwatched
from planner.autograd.operators import Operator
from planner.checking.calls import boundaries_array
from planner.checking.shapes import refuse_own_overlap
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.layouts import Layout
from planner.ops.checks import dtype_of, expect

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def call(
    compute: Callable[..., list[Tensor]],
    tensors: dict[str, Any],
    out: Any = None,
    axes: Callable[[], dict[str, str]] = dict,
) -> list[Tensor]:
    """`compute(**tensors)`, once they have passed the checks. The caller copies the first result into `out`.

    `axes` says how DTensors may be split: see `distributed.on_shards`.
    """
    named = admit(tensors, out)
    if any(is_distributed(tensor) for _, tensor in named):
        if any(isinstance(value, Coded) for value in tensors.values()):
            raise UnsupportedError("a Quantized cannot hold or meet a DTensor; pass each rank's to_local()")
        from planner.autograd import distributed

        results = distributed.on_shards(compute, tensors, out, axes())
    else:
        results = compute(**tensors)
    if out is not None:
        expect("out", out, (dtype_of(results[0]),), results[0].shape)
        if is_unwatched() and is_plain(out):  # `copy_` notices only a stride of 0.
            refuse_own_overlap("out", Layout.of(dtype_of(out), tuple(out.shape), out.stride()))
    return results


def _parts_of(name: str, operand: Coded) -> dict[str, Any]:
    if needs_gradient(operand.arrays):
        raise UnsupportedError(
            f"{name} is quantised, so no gradient reaches it, and one of its tensors requires one; detach "
            "that, or call under torch.no_grad()"
        )
    return dict(zip([name, *[f"{name}.{part}" for part in PARTS]], operand.arrays, strict=True))


def admit(tensors: dict[str, Any], out: Any) -> list[tuple[str, Any]]:
    """Checks them, and returns those that are given, with their names."""
    named = [(name, value) for name, value in {**tensors, "out": out}.items() if value is not None]
    if not (is_eager := is_unwatched()):
        refuse_transforms()
    for name, value in named:
        if is_eager and is_plain(value):
            address_of(value, name)
            continue
        if isinstance(value, Coded) and name in ("a", "b", "q", "w_in", "w_out"):
            return admit({**tensors, **_parts_of(name, value)}, out)
        if not isinstance(value, Tensor):
            raise InvalidProblemError(
                f"{name} is a {type(value).__name__}; beside PyTorch tensors, give one too"
            )
        if value.layout != torch.strided or value.is_nested:
            raise UnsupportedError(f"{name} is a sparse or nested tensor; pass an ordinary dense one")
        operators.require_memory(name, value)
    operators.require_one_device(named)
    if torch.is_grad_enabled():
        operators.refuse_fp8_gradients(named)
    if not (is_eager or torch.compiler.is_dynamo_compiling()):
        operators.tell_flop_counters()
    if out is not None and needs_gradient([tensor for _, tensor in named]):
        raise UnsupportedError(
            "out was given with tensors that require gradients, and writing to it would drop the graph; "
            "leave it out, or call under torch.no_grad()"
        )
    return named


def is_distributed(tensor: Any) -> bool:
    return type(tensor) is not Tensor and isinstance(
        tensor, getattr(getattr(torch.distributed, "tensor", None), "DTensor", ())
    )


@Operator
def _host_copy(array: Tensor | None, values: list[int]) -> Tensor:
    """Opaque, or the compiler would build a CPU kernel for it, or save the caller's array in its place."""
    return torch.tensor(values, device="cpu", dtype=torch.int64) if array is None else array.clone()


@_host_copy.fake
def _(inputs: Any) -> Tensor:
    if inputs.array is None:
        return torch.empty(len(inputs.values), device="cpu", dtype=torch.int64)
    return torch.empty_like(inputs.array)


def as_tensor(boundaries: Any, name: str = "offsets") -> Tensor | None:
    """Any other array is copied, as the backward pass reads it later and would not notice a change."""
    if boundaries is None or isinstance(boundaries, Tensor):
        return boundaries
    is_compiling = torch.compiler.is_dynamo_compiling()
    if isinstance(boundaries, (list, tuple, range)):
        if is_compiling and all(isinstance(value, int) for value in boundaries):
            return _host_copy(None, list(boundaries))
        if is_compiling or any(isinstance(value, (Tensor, torch.SymInt)) for value in boundaries):
            return torch.tensor(boundaries, device="cpu")
        return torch.tensor(boundaries_array(name, boundaries, "int64"), device="cpu")
    if isinstance(boundaries, np.ndarray):  # unlike DLPack, torch.compile can trace this
        if is_compiling:
            return _host_copy(torch.from_numpy(boundaries), [])
        require_plain(boundaries, name)
        return torch.from_numpy(boundaries.astype(boundaries.dtype.newbyteorder("="), order="C"))
    if not hasattr(boundaries, "__dlpack__"):
        raise InvalidProblemError(f"{name} is a {type(boundaries).__name__}; give an array or a list")
    if any(stride < 0 for stride in getattr(boundaries, "strides", ())):
        boundaries = boundaries.copy()  # PyTorch aborts the process on a reversed view
    return torch.from_dlpack(boundaries).clone()


def is_autocasting(tensor: Tensor) -> bool:
    return (tensor.is_cuda or tensor.is_cpu) and torch.is_autocast_enabled(
        "cuda" if tensor.is_cuda else "cpu"
    )


def autocast(operand: Any) -> Any:
    """An operand of a product, in the type that autocast wants."""
    refuse_transforms()
    tensor = snapshot(operand)
    operators.require_memory("an operand", tensor)
    if isinstance(tensor, Tensor) and tensor.dtype in _AUTOCAST_TYPES and is_autocasting(tensor):
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return operand


def snapshot(operand: Any) -> Any:
    """The array of a prepared operand."""
    return operand if isinstance(operand, Tensor) else getattr(operand, "__planner_array__", operand)


def needs_gradient(tensors: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in tensors)


def keep_wanted(values: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """An operator cannot return None, so it returns a list of the gradients that are wanted."""
    return [value for value, keep in zip(values, wanted, strict=True) if keep]


def is_column_major(matrices: Tensor) -> bool:
    return guard_or_false(matrices.stride(-2) < matrices.stride(-1))
