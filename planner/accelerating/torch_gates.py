"""PyTorch's functions that multiply, each behind a test of size.

A Python kernel in the dispatcher would cost every tiny product several microseconds. So only a large call
turns our kernels on, and PyTorch's own function then runs as ever: its checks, autocast, views and autograd.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial, update_wrapper
from math import prod
from operator import attrgetter, getitem, itemgetter
from types import MethodType
from typing import Any, Final

import torch
from torch import Tensor
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.overrides import handle_torch_function
from torch.utils._device import DeviceContext

from planner.accelerating import referee, torch_kernels
from planner.accelerating.referee import AS_FAST, NO_GPU, OTHER_TYPE, SLIGHT, decline, now
from planner.accelerating.report import SMALL, TALLY
from planner.arrays.modes import torch_is_watching
from planner.running.products import VERDICTS

_PLAIN: Final = (Tensor, torch.nn.Parameter)
_PLAIN_ARGUMENTS: Final = {*_PLAIN, int, float, type(None)}
_is_compiling, _has_handler = torch.compiler.is_dynamo_compiling, torch._C._has_torch_function
_modes, _mode_at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
_BETWEEN: Final = (__name__, "torch.functional", "torch.overrides", "torch.utils._device")  # us and a caller
_FIRST, _SECOND = itemgetter(0, 1), itemgetter(1, 2)


def _of_einsum(args: tuple[Any, ...]) -> Any:
    if len(operands := args[1]) == 2:
        return operands
    if any(type(operand) not in _PLAIN for operand in operands):
        return None, None
    return [max(operands, key=attrgetter("nbytes"))] * 2


_BOTH: Final = {"matmul": _FIRST, "mm": _FIRST, "bmm": _FIRST, "addmm": _SECOND, "baddbmm": _SECOND}
# Each owner, its name in the report, and how to find the operands among each function's arguments.
_PLACES: Final[list[tuple[Any, str, dict[str, Callable[[Any], Any]]]]] = [
    (torch, "torch", {**_BOTH, "_grouped_mm": _FIRST}),
    (Tensor, "Tensor", {**_BOTH, "__matmul__": _FIRST, "addmm_": _SECOND, "baddbmm_": _SECOND}),
    (torch.linalg, "torch.linalg", {"matmul": _FIRST}),
    (torch.nn.functional, "F", {"linear": _FIRST}),
    (torch._VF, "torch", {"einsum": _of_einsum, "tensordot": _FIRST}),  # what the public two call
]


class Gate(partial[Any]):
    """Equal to the function that it stands for, so that tables of functions find it under either.

    Calling a `partial` takes less time than a `__call__` of our own would.
    """

    __wrapped__: Any

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self.__wrapped__, "__get__")
        return MethodType(self, instance) if is_method else self

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == getattr(other, "__wrapped__", other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self.__wrapped__,), 0)


def _guarded(original: Any, name: str, operands: Callable[[Any], Any], shown: list[Gate]) -> Any:
    """`shown` has what to give to handlers of `__torch_function__`, where PyTorch would give `original`."""
    small, other_type = (name, SMALL), (name, OTHER_TYPE)
    unknown = (name, "an operand is not a plain dense tensor, or is given by name")

    def gate(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or now.policy is None:
            return original(*args, **kwargs)
        if _has_handler(args) or (kwargs and _has_handler((*kwargs.values(),))):
            return handled(args, kwargs)
        try:
            a, b = operands(args)
            if type(a) in _PLAIN and type(b) in _PLAIN:
                reason = None if a.nbytes * b.nbytes >= now.least[a.dtype] else small
            else:
                reason = unknown
        except KeyError:
            reason = other_type
        except (IndexError, TypeError, ValueError, RuntimeError):
            reason = unknown
        if reason is None:
            return _run_large(original, name, a, b, args, kwargs)
        TALLY[reason] += 1
        return original(*args, **kwargs) if kwargs else original(*args)  # An empty dict slows its parser.

    def handled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A handler calls again for the plain product. It may ask if its function `is torch.matmul`."""
        if not shown:
            return original(*args, **kwargs)
        if _modes() == 1 and type(_mode_at(0)) is DeviceContext and _are_plain(args, kwargs):
            with torch._C.DisableTorchFunction():  # The default device means nothing to a product.
                return gate(*args, **kwargs)
        return handle_torch_function(shown[0], (*args, *kwargs.values()), *args, **kwargs)

    return gate


def _are_plain(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return {*map(type, args), *map(type, kwargs.values())} <= _PLAIN_ARGUMENTS


def _run_large(original: Any, name: str, a: Tensor, b: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """Once a call like this one has been found not to gain, it is spared our kernels too."""
    casts, is_tf32 = torch._C._is_any_autocast_enabled(), torch_kernels.is_tf32()
    if not (reason := _obstacle(name, a, b, casts or is_tf32)):
        equation = args[0] if type(args[0]) is str else None
        layouts = (a.dtype, a.get_device(), a.shape, b.shape, a.stride(), b.stride())
        key: Any = (name, now.policy, casts, is_tf32, equation, *layouts)
        if not (reason := VERDICTS.get(key)):
            result, products = torch_kernels.run_with_kernels(name, original, args, kwargs)
            if products == 0:
                decline(name, "it has no product of two matrices")
            elif products == 1 and referee.last.reason in (AS_FAST, SLIGHT, NO_GPU):
                VERDICTS.put(key, referee.last.reason)
            return result
    decline(name, reason)
    return original(*args, **kwargs)


def _obstacle(name: str, a: Tensor, b: Tensor, may_round: bool) -> str | None:
    if torch_is_watching(False):
        return "a tracer, a transform or a dispatch mode is on"
    if not (a.is_cuda or a.is_cpu):
        return NO_GPU
    if a.is_nested or b.is_nested or not a.layout == b.layout == torch.strided:
        return "an operand is sparse or nested"
    least = now.least[torch.bfloat16] * 4 if may_round and a.dtype is torch.float32 else now.least[a.dtype]
    if min(a.ndim, b.ndim) > 2 and ("bmm" in name or "matmul" in name):  # Both sizes count the batch.
        least *= min(prod(a.shape[:-2]), prod(b.shape[:-2])) ** (2 / 3)
    if a.nbytes * b.nbytes < least:
        return SMALL
    caller: Any = sys._getframe()
    while caller.f_back and caller.f_globals.get("__name__") in _BETWEEN:
        caller = caller.f_back
    is_inductors = str(caller.f_globals.get("__name__")).startswith("torch._inductor")
    if is_inductors or caller.f_code.co_filename.startswith("<eval_with_key>"):
        return "it is in a compiled region"
    return None


@cache
def _gate(place: int, attribute: str, original: Any) -> Any:
    """One for good, since TorchScript knows it by its id."""
    (owner, prefix, operands), shown = _PLACES[place], list[Gate]()
    function = _guarded(original, f"{prefix}.{attribute}", operands[attribute], shown)
    if attribute == "__matmul__":  # No handler ever sees it, and a function is quicker to bind.
        return update_wrapper(function, original)
    gate = Gate(function)
    update_wrapper(gate, original)
    if owner not in (Tensor, torch._VF):
        shown.append(gate)
    if builtin := _find_builtin(original):
        _register_builtin(gate, builtin)
    return gate


def gates() -> Iterator[tuple[Any, str, Any]]:
    referee.learn_types({getattr(torch, name): name for name in referee.TYPES})
    for place, (owner, _, operands) in enumerate(_PLACES):
        for attribute in operands:
            yield owner, attribute, _gate(place, attribute, getattr(owner, attribute))
