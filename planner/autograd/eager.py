"""An operator's body and gradient without PyTorch's dispatcher, which takes longer than most launches.

This serves calls that no mode sees, on tensors for which the dispatcher would only record the graph.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from planner.arrays.modes import torch_is_watching

_KEY = torch._C.DispatchKey
_PLAIN_KEYS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView".split()
# Any other key marks a tensor as lazy, sparse, nested, batched, wrapped or without data.
_OTHER_KEYS = ~reduce(or_, [torch._C.DispatchKeySet(getattr(_KEY, key)).raw_repr() for key in _PLAIN_KEYS])
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_AUTOGRAD = _KEY.AutogradFunctionality
_keys_of, _is_excluded = torch._C._dispatch_keys, torch._C._dispatch_tls_is_dispatch_key_excluded
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_autocasting = torch._C._is_any_autocast_enabled
_compiler_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_unwatched() -> bool:
    """Where torch.compile has given up on a caller, its hook would still try to trace a body."""
    return not (torch_is_watching(False) or _has_function_mode() or _compiler_hook())


def records_unseen() -> bool:
    """The rest of `is_unwatched`, once `torch_is_watching` is false, and whether autograd would record."""
    return not (_has_function_mode() or _compiler_hook() or _is_excluded(_AUTOGRAD))


def recorder(function: Any) -> Callable[..., Any]:
    """What `Function.apply` adds to its base's is for torch.func alone."""
    return super(torch.autograd.Function, function).apply


def is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and not _keys_of(tensor).raw_repr() & _OTHER_KEYS


class Eager:
    """`holders` are the places of the arguments that hold tensors, and `lists` those of the lists among them.

    The rules are `save(ctx, inputs, results)` and `differentiate(ctx, grad, wanted)`, with flags and
    gradients laid out like the arguments.
    """

    save: Callable[[Any, Any, Any], None]
    differentiate: Callable[[Any, Any, list[Any]], tuple[Any, ...]]

    def __init__(
        self, name: str, body: Callable[..., Any], Inputs: Any, holders: list[int], lists: list[int]
    ) -> None:
        self._body, self._holders, self._lists = body, holders, lists

        def forward(ctx: Any, arguments: tuple[Any, ...], places: list[int], *_: Tensor) -> Any:
            results = self._compute(arguments)
            ctx.places = places
            if lists:
                ctx.members = {at: [tensor.requires_grad for tensor in arguments[at]] for at in lists}
            ctx.set_materialize_grads(False)
            self.save(ctx, tuple.__new__(Inputs, arguments), results)
            return tuple(results) if type(results) is list else results

        def backward(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
            wanted: list[Any] = [False] * len(Inputs._fields)
            for at in ctx.places:
                wanted[at] = ctx.members[at] if at in lists else True
            found = self.differentiate(ctx, grad, wanted)
            gradients: list[Any] = []
            for at in ctx.places:
                gradients += found[at] if at in lists else [found[at]]
            return None, None, *gradients

        rules = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"planner_{name}_", (torch.autograd.Function,), rules)
        self._record = recorder(function)

    def run(self, arguments: tuple[Any, ...]) -> Any:
        """The results, or None if a tensor needs the dispatcher. For a caller that `is_unwatched`."""
        records, places, tensors = torch.is_grad_enabled(), [], []
        for at in self._holders:
            if (value := arguments[at]) is None:
                continue
            if type(value) is list and at in self._lists:
                if not all(map(is_plain, value)):
                    return None
                if records and any(tensor.requires_grad for tensor in value):
                    places.append(at)
                    tensors += value
            elif not is_plain(value):
                return None
            elif records and value.requires_grad:
                places.append(at)
                tensors.append(value)
        if not tensors:
            return self._compute(arguments)
        for tensor in tensors:
            if tensor.itemsize == 1:  # It cannot hold a gradient.
                return None
        if _is_excluded(_AUTOGRAD):  # as in inference mode
            return None
        return self._record(arguments, places, *tensors)

    def _compute(self, arguments: tuple[Any, ...]) -> Any:
        if _is_autocasting():
            with torch._C._DisableAutocast():
                results = self._body(*arguments)
        else:
            results = self._body(*arguments)
        # Autograd forbids writing to a result that is a view, even of a temporary.
        if type(results) not in (tuple, list):
            return results.detach() if results._is_view() else results
        for result in results:
            if result is not None and result._is_view():
                return type(results)([None if each is None else each.detach() for each in results])
        return results
