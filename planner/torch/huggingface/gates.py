"""Traces a layer's own gate, so that it can be fused.

Each call describes the gate: its code, and all that the code reads from the layer. The trace is made from
that description alone, so no change to the layer can go unnoticed. torch.compile follows the describing, and
guards on what it reads. A fused gate is never called, so only stock code is traced: it has no side effects.
"""

import dis
import functools
import logging
from contextlib import suppress
from itertools import pairwise
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Final

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.modules import module as every_module
from transformers.integrations import moe as stock

from planner.model.tracing.activation import Activation

logger = logging.getLogger("planner.transformers")

_UNTRACED: Final = "untraced"
_OPAQUE: Final = ("opaque",)
_STOCK: Final = ("transformers.", "torch.nn.")
_HUB_LAYERS: Final = {
    "SiLUActivation": "Silu.forward",
    "GELUActivation": "Gelu.forward",
    "GELUTanh": "GeluTanh.forward",
    "NewGELUActivation": "NewGELU.forward",
    "FastGELUActivation": "FastGELU.forward",
    "QuickGELUActivation": "QuickGELU.forward",
}
_DEFAULT_GATE = stock._default_apply_gate


def has_default_gate(experts: Any) -> bool:
    return type(experts)._apply_gate is _DEFAULT_GATE and "_apply_gate" not in vars(experts)


def activation_of(experts: Any) -> Any:
    """What `moe` fuses for this layer, or else the layer's own function."""
    if not experts.has_gate:
        traced = _expression(_described(experts.act_fn, None), False)
        return experts.act_fn if traced == _UNTRACED else traced
    if "_apply_gate" in experts.__dict__:
        return experts._apply_gate
    traced = _expression(_method(type(experts)._apply_gate, experts), True)
    return experts._apply_gate if traced == _UNTRACED else traced


def _method(function: Any, owner: Any) -> tuple[Any, ...]:
    description: tuple[Any, ...] = ("method", function)
    for name in _fields_read_by(function):
        # A module's `__getattr__` takes a microsecond to find a child.
        child = None if name in type(owner).__dict__ else owner._modules.get(name)
        description += (
            _described(getattr(owner, name, _OPAQUE), owner) if child is None else _module(child),
        )
    return description


def _module(module: Any) -> tuple[Any, ...]:
    kind, fields = type(module), module.__dict__
    if (
        kind.__call__ is not nn.Module.__call__
        or ("forward" in fields and not _runs_hub_layer(module))
        or fields["_forward_hooks"]
        or fields["_forward_pre_hooks"]
        or fields["_backward_hooks"]
        or fields["_backward_pre_hooks"]
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    ):
        return _OPAQUE
    return _method(kind.forward, module)


def _described(value: Any, owner: Any) -> Any:
    """A constant or a function stands for itself, and anything else is a tuple that begins with its kind."""
    if isinstance(value, nn.Module):
        return _module(value)
    if isinstance(value, (float, int)):
        return guard_scalar(value) if torch.compiler.is_dynamo_compiling() else value
    if value is None or isinstance(value, (str, FunctionType, BuiltinFunctionType)):
        return value
    if isinstance(value, MethodType) and value.__self__ is owner:
        return _method(value.__func__, owner)
    if isinstance(value, functools.partial) and not value.args:
        keywords = [("keyword", name, _described(each, owner)) for name, each in value.keywords.items()]
        return ("partial", _described(value.func, owner), *keywords)
    return _OPAQUE


def _runs_hub_layer(module: Any) -> bool:
    """from_pretrained may put in, by default, the Hub's kernel for the same function."""
    return (
        getattr(getattr(module, "_kernel_repo", None), "_repo_id", None) == "kernels-community/activation"
        and isinstance(module.forward, MethodType)
        and module.forward.__func__.__code__.co_qualname == _HUB_LAYERS.get(type(module).__name__)
    )


@torch.compiler.assume_constant_result  # It would look through a cache, but not through this.
def _fields_read_by(function: FunctionType) -> tuple[str, ...]:
    return _fields(function)


@functools.lru_cache(maxsize=256)
def _fields(function: FunctionType) -> tuple[str, ...]:
    """The names after `self.` in stock code. One that this misses is absent in the trace, which fails."""
    if not _is_stock(function):
        return ()
    pairs = pairwise(dis.get_instructions(function))
    # From Python 3.13, one instruction may load two variables.
    after_self = (step for load, step in pairs if str(load.argrepr).split(", ")[-1] == "self")
    return tuple(dict.fromkeys(s.argval for s in after_self if s.opname in ("LOAD_ATTR", "LOAD_METHOD")))


def _is_stock(function: Any) -> bool:
    """`functools.wraps` cannot fake globals. A decorator's wrapper may close over anyone's code."""
    is_plain = type(function) is FunctionType and function.__closure__ is None
    return is_plain and function.__globals__.get("__name__", "").startswith(_STOCK)


@torch.compiler.assume_constant_result
def _expression(description: Any, has_gate: bool) -> str | None:
    return _traced(description, has_gate)


@functools.lru_cache(maxsize=256)
def _traced(description: Any, has_gate: bool) -> str | None:
    try:
        function = _rebuilt(description)
        if not has_gate:
            return Activation(lambda y: function(y)).expression
        with suppress(_OtherLayout):
            return Activation(lambda gate, up: function(_Halves(gate, up)), gate="halves").expression
        return Activation(lambda gate, up: function(_Interleaved(gate, up)), gate="interleaved").expression
    except Exception as error:  # On real tensors the code either works, or raises for its caller.
        logger.info("a gate runs unfused: %s", repr(error))
        return _UNTRACED


def _rebuilt(description: Any) -> Any:
    match description:
        case ("method", FunctionType() as function, *fields):
            owner = SimpleNamespace(**dict(zip(_fields(function), map(_rebuilt, fields), strict=True)))
            return MethodType(_rebuilt(function), owner)
        case ("partial", function, *keywords):
            return functools.partial(_rebuilt(function), **{name: _rebuilt(x) for _, name, x in keywords})
        case tuple():
            raise TypeError("it uses a tensor, a hooked or patched module, or another object")
        case FunctionType() if not _is_stock(description):
            raise TypeError(f"{description.__qualname__} is not the code of transformers or PyTorch")
    return description


class _OtherLayout(Exception):
    pass


class _Interleaved:
    """Stands for the first product's result, of which a gate may only take its two parts."""

    def __init__(self, gate: Any, up: Any) -> None:
        self._parts = gate, up

    def __getitem__(self, index: Any) -> Any:
        match index:
            case (first, slice(start=None | 0 | 1 as start, stop=None, step=2)) if first is ...:
                return self._parts[start or 0]
        raise TypeError(f"it takes the columns {index}")


class _Halves(_Interleaved):
    def __getitem__(self, index: Any) -> Any:
        raise _OtherLayout

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, Any]:
        if (chunks, dim) != (2, -1):
            raise TypeError(f"it takes {chunks} chunks along axis {dim}")
        return self._parts
