"""PyTorch's modes: whether a call may work on the tensors' memory, or must be one of PyTorch's operators.

This module does not import PyTorch, and torch.compile traces it.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from planner.arrays.coded import Coded
from planner.model.errors import UnsupportedError


class _Imported:
    """`sys.modules` as attributes. torch.compile would walk the dict, and fail on a lazy module there."""


_imported: Any = _Imported()
_imported.__dict__ = sys.modules


def torch_is_watching(casts: bool) -> bool:
    """Whether any mode is on: a quick test to make before `needs_torch`. Autocast counts if the call `casts`.

    What a tensor itself asks for, `TorchLibrary.read` finds.
    """
    torch = getattr(_imported, "torch", None)
    if torch is None:
        return False
    try:
        state = torch._C
        return (
            torch.compiler.is_dynamo_compiling()
            or state._len_torch_dispatch_stack()
            or state._is_tracing()
            or (state._is_torch_function_mode_enabled() and _is_recording(torch))  # a tracer above autograd
            or state._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
            or (casts and state._is_any_autocast_enabled())
        )
    except AttributeError:  # another thread is still importing it, as TVM-FFI does on loading a first kernel
        return False


def is_compiling() -> bool:
    """Whether torch.compile is reading the caller's code, and not running it."""
    compiler = getattr(getattr(_imported, "torch", None), "compiler", None)
    return hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()  # type: ignore[union-attr]


def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it, and under torch.compile break the graph to do so."""
    if not is_compiling():
        return function(*arguments)
    from planner.arrays.graph_break import call

    return call(function, *arguments)


def needs_torch(*values: Any) -> bool:
    """Whether a call on these arguments, or lists of them, must be seen by PyTorch."""
    torch: Any = getattr(_imported, "torch", None)
    tensors = _tensors_in(values, torch.Tensor) if hasattr(torch, "Tensor") else []
    if not tensors:
        return False
    if is_compiling() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return True
    if _is_recording(torch) or _is_transforming(torch) or _dispatch_modes(torch):
        return True
    casts = torch._C._is_any_autocast_enabled()
    return any(
        tensor.is_meta
        or has_own_dispatch(tensor)
        or tensor._is_zerotensor()
        or (casts and tensor.is_floating_point())
        for tensor in tensors
    )


def either_needs_gradient(a: Any, b: Any) -> bool:
    """For a process that has imported PyTorch."""
    torch = _imported.torch
    return torch.is_grad_enabled() and (
        (isinstance(b, torch.Tensor) and b.requires_grad) or (isinstance(a, torch.Tensor) and a.requires_grad)
    )


def _tensors_in(values: Iterable[Any], kind: type) -> list[Any]:
    tensors = []
    for value in values:
        if isinstance(value, kind):
            tensors.append(value)
        elif isinstance(value, dict):
            tensors += _tensors_in(value.values(), kind)
        elif isinstance(value, Coded):
            tensors += _tensors_in(value.arrays, kind)
        elif isinstance(value, (list, tuple)):
            tensors += [] if set(map(type, value)) == {int} else _tensors_in(value, kind)
        elif not isinstance(value, (int, float)) and hasattr(value, "__planner_array__"):
            tensors += _tensors_in([value.__planner_array__], kind)
    return tensors


def is_tensor(value: Any) -> bool:
    torch = getattr(_imported, "torch", None)
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def symbolic_kind(name: str) -> Any:
    """PyTorch's `SymInt` or `SymBool`, for `isinstance`. Without PyTorch, nothing is of that kind."""
    return getattr(getattr(_imported, "torch", None), name, ())


def is_traced_size(value: Any) -> bool:
    """Whether it stands for a size in a traced program. `torch.jit.trace` makes a tensor of every size."""
    if isinstance(value, symbolic_kind("SymInt")):
        return True
    return is_tensor(value) and _imported.torch.jit.is_tracing()


def has_own_dispatch(tensor: Any) -> bool:
    """Whether it is of a subclass that gives operators their meaning, such as a fake tensor or a DTensor."""
    return type(tensor).__torch_dispatch__ is not _imported.torch.Tensor.__torch_dispatch__


def _dispatch_modes(torch: Any) -> list[Any]:
    return [torch._C._get_dispatch_stack_at(at) for at in range(torch._C._len_torch_dispatch_stack())]


def _is_transforming(torch: Any) -> bool:
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _is_recording(torch: Any) -> bool:
    """Whether a program is being made of the operators that run, or they run without data."""
    return (
        torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or any(mode.is_infra_mode() for mode in _dispatch_modes(torch))
    )


def flop_counters() -> list[Any]:
    """Every FlopCounterMode that is on."""
    counters = (getattr(mode, "counter", None) for mode in _dispatch_modes(_imported.torch))
    return [counter for counter in counters if hasattr(counter, "flop_registry")]


def refuse_transforms() -> None:
    if _is_transforming(_imported.torch):
        raise UnsupportedError(
            "forward-mode differentiation or a torch.func transform is on, and this call has no rule for it; "
            "use backward() or torch.autograd.grad, and batch axes in place of vmap"
        )


def refuse_unseen(what: str, remedy: str) -> None:
    """For work on tensors that is no operator of PyTorch's."""
    refuse_transforms()
    if _is_recording(_imported.torch):
        raise UnsupportedError(f"PyTorch is tracing, and would take {what} for a constant; {remedy}")


def surely(condition: Any) -> bool:
    """Whether a condition on sizes holds. On symbolic ones, whether it holds whatever their values."""
    if not _is_symbolic(condition):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def agree(size: Any, wanted: Any) -> bool:
    """Whether two sizes are equal. If only the data can tell, the traced program will assert it."""
    if not _is_symbolic(equal := size == wanted):
        return bool(equal)
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(equal):
        return False
    _imported.torch._check(equal)
    return True


def _is_symbolic(condition: Any) -> bool:
    """torch.compile passes a symbolic truth value off as a bool, but it is neither of the two."""
    if condition is True or condition is False:
        return False
    return isinstance(condition, (bool, getattr(getattr(_imported, "torch", None), "SymBool", bool)))
