"""An activation apart from its product, as training needs it, and how extras cross an operator's boundary.

An operator has a tensor for each of EXTRAS, and `numbers`, which has an entry for each extra of the call.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from dsl_kernels.formula import gate_of, is_traced
from dsl_kernels.operands import EXTRAS
from planner.autograd.epilogue_layout import COLUMN, EpilogueLayout, reshaped, summed_to
from planner.autograd.operators import Operator
from planner.model.errors import InvalidProblemError
from planner.ops.adoption import rows_of
from planner.ops.checks import dtype_of

NO_EXTRAS: Final = (None,) * (len(EXTRAS) + 1)


def split_extras(named: dict[str, Any]) -> tuple[dict[str, Any], list[float] | None]:
    """The tensors by name, and the numbers."""
    tensors, numbers = dict.fromkeys(EXTRAS), []
    for at, name in enumerate(name for name in EXTRAS if name in named):
        value = named[name]
        if isinstance(value, np.ndarray) and value.ndim == 0:  # as torch.compile takes NumPy's numbers to be
            value = torch.from_numpy(value) if torch.compiler.is_dynamo_compiling() else value.item()
        if isinstance(value, Tensor):
            tensors[name], value = value, 0.0
        elif not isinstance(value, (int, float, Real, torch.SymInt, torch.SymFloat)):
            raise InvalidProblemError(
                f"extras[{at}] is a {type(value).__name__}; give a real number or a tensor"
            )
        numbers.append(float(value))
    return tensors, numbers or None


def joined_extras(tensors: Sequence[Any], numbers: Sequence[Any] | None) -> tuple[Any, ...]:
    return tuple([x if t is None else t for t, x in zip(tensors, numbers or (), strict=False)])


def activated_shape(shape: Any, activation: str | None) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // 2) if gate_of(activation) and shape else tuple(shape)


def _as_matrix(tensor: Tensor) -> Tensor:
    return reshaped(tensor, (tensor.shape[:-1].numel(), tensor.shape[-1] if tensor.ndim else 1))


def _over(shape: Sequence[int], extra: Any, like: Tensor) -> Any:
    """An extra as the row kernels take it: a matrix over a result of this shape, or a number."""
    if not isinstance(extra, Tensor):
        return extra
    if extra.device != like.device:  # a scalar on the host
        return float(extra.item())
    columns = extra.shape[-1] if extra.ndim else 1
    return _as_matrix(extra.resolve_neg().expand(*shape[:-1], columns))


def _spread(layout: EpilogueLayout | None, extra: Any) -> Any:
    return layout.spread(extra, COLUMN) if layout and layout.is_by_group(extra) else extra


def activate(
    layout: EpilogueLayout | None, z: Tensor, activation: str, extras: Sequence[Any], dtype: torch.dtype
) -> Tensor:
    """In an operator's body. `layout` is from `layout_for`."""
    shape = activated_shape(z.shape, activation)
    extras = [_over(shape, _spread(layout, extra), z) for extra in extras]
    out = rows_of(z).activate(_as_matrix(z), activation, str(dtype).removeprefix("torch."), extras)
    return layout.owned_part(out.reshape(shape)) if layout else reshaped(out, shape)


def layout_for(a: Tensor, b: Tensor, offsets: Any, ends: bool, activation: Any) -> EpilogueLayout | None:
    """Only groups need one, and only with a traced activation, which may not keep zero."""
    if offsets is None or not is_traced(activation):
        return None
    return EpilogueLayout(a, b, offsets, ends, halves=2 if gate_of(activation) else 1)


def _activation_backward(
    z: Tensor,
    grad: Tensor,
    activation: str,
    extra0: Tensor | None,
    extra1: Tensor | None,
    extra2: Tensor | None,
    extra3: Tensor | None,
    numbers: list[float] | None,
    learned: list[int] | None,
) -> tuple[Tensor, Tensor]:
    """The gradient of z, and a stack with that of each element of the `learned` extras."""
    rows, given = rows_of(z), joined_extras((extra0, extra1, extra2, extra3), numbers)
    z_grad, stack = rows.empty(z.shape, dtype_of(grad)), _stack_for(z, grad, learned) if learned else None
    rows.activate_backward(
        _as_matrix(z),
        _as_matrix(rows.contiguous(grad)),
        activation,
        _as_matrix(z_grad),
        extras=[_over(grad.shape, extra, z) for extra in given],
        extra_grads={} if stack is None else dict(zip(learned or (), map(_as_matrix, stack), strict=True)),
    )
    return z_grad, stack


def _stack_for(z: Tensor, grad: Tensor, learned: list[int]) -> Tensor:
    wide = torch.float64 if torch.float64 in (z.dtype, grad.dtype) else torch.float32
    return grad.new_empty((len(learned), *grad.shape), dtype=wide)


activation_backward = Operator(_activation_backward, reads_host=True)


@activation_backward.fake
def _(inputs: Any) -> tuple[Tensor, Tensor]:
    z, grad, learned = inputs.z, inputs.grad, inputs.learned
    return grad.new_empty(z.shape), _stack_for(z, grad, learned) if learned else grad.new_empty(0)


def activation_gradients(
    layout: EpilogueLayout | None,
    z: Tensor,
    grad: Tensor,
    activation: str,
    tensors: Sequence[Any],
    numbers: list[float] | None,
    wanted: Any,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The gradient of z, and by name those of the extras that are flagged in `wanted`."""
    if numbers is None:
        return activation_backward(z, grad, activation, *NO_EXTRAS, None)[0], {}
    learned = [at for at, name in enumerate(EXTRAS) if getattr(wanted, name)]
    spread = [_spread(layout, tensor) for tensor in tensors]
    z_grad, stack = activation_backward(z, grad, activation, *spread, numbers, learned or None)
    gradients = {}
    for place, at in enumerate(learned):
        extra, shares = tensors[at], stack[place]
        if layout and layout.is_by_group(extra):
            gradients[EXTRAS[at]] = layout.collect(shares, extra.shape, COLUMN)
        else:
            gradients[EXTRAS[at]] = summed_to(layout.owned_part(shares) if layout else shares, extra.shape)
    return z_grad, gradients
