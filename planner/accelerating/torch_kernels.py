"""Our kernels for PyTorch's matrix products, which run below autograd and only where they are turned on.

They sit at the dispatch key of lazily negated tensors. It is off for ordinary tensors, a thread can turn it
on for itself, and every other operator then passes through it unchanged.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial, reduce
from operator import or_
from typing import Any, Final

import torch
from torch import Tensor

from planner.accelerating import referee
from planner.accelerating.referee import UNUSUAL, Product, decline, now

_KEY: Final = torch._C.DispatchKey.Negative
_is_on = partial(torch._C._dispatch_tls_is_dispatch_key_included, _KEY)
_turn = partial(torch._C._dispatch_tls_set_dispatch_key_included, _KEY)
_PLAIN_KEYS: Final = ("Negative", "Conjugate", "BackendSelect", "CPU", "CUDA")
_OTHER_KEYS: Final = ~reduce(
    or_, [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS]
)
_NODES: Final = {f"{name}Backward0" for name in ("Mm", "Bmm", "Addmm", "Baddbmm", "GroupedMm")}
_LARGEST_SCALAR: Final = 3e38  # PyTorch refuses one that float32 cannot hold.
_MOST_GROUPS: Final = 1023  # PyTorch refuses more.


class _Thread(threading.local):
    function = ""  # whose products these are
    products = 0


_thread = _Thread()
_registering = threading.Lock()


def _dense(rank: int, *tensors: Tensor, out: Any = None, alpha: Any = 1, beta: Any = 1) -> Product | None:
    """None for what PyTorch refuses, unless planning refuses it too."""
    *addends, a, b = tensors
    if not (a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2]):
        return None
    if not all(type(n) in (int, float, complex) and abs(n) < _LARGEST_SCALAR for n in (alpha, beta)):
        return None
    if any(c.ndim > rank or c.device != a.device for c in addends):
        return None
    return Product(a, b, out, addends[0] if addends else None, alpha * 1.0, beta * 1.0)


def _in_place(rank: int, c: Tensor, a: Tensor, b: Tensor, **scalars: Any) -> Product | None:
    return _dense(rank, c, a, b, out=c, **scalars)


def _grouped(
    a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Product | None:
    """Only what PyTorch's own kernel takes, and where it does not pad the result's rows."""
    if offs is None or bias is not None or out_dtype is not None or a.dtype is not torch.bfloat16:
        return None
    if offs.dtype is not torch.int32 or offs.stride() != (1,) or offs.device != a.device:
        return None
    for operand in a, b:
        if operand.ndim not in (2, 3) or operand.data_ptr() % 16:
            return None
        *steps, (one, length) = sorted(zip(operand.stride(), operand.shape, strict=True), reverse=True)
        if one != 1 or 1 not in operand.stride()[-2:] or any(step % 8 or step < length for step, _ in steps):
            return None
    return Product(a, b, ends=offs) if len(offs) <= _MOST_GROUPS and b.shape[-1] % 8 == 0 else None


_OPERATORS: Final[dict[str, Callable[..., Product | None]]] = {
    **dict.fromkeys(("mm", "mm.out", "addmm", "addmm.out"), partial(_dense, 2)),
    **dict.fromkeys(("bmm", "bmm.out", "baddbmm", "baddbmm.out"), partial(_dense, 3)),
    "addmm_": partial(_in_place, 2),
    "baddbmm_": partial(_in_place, 3),
    "_grouped_mm": _grouped,
}


def is_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def _ours(product: Product | None) -> Any:
    function = _thread.function
    if product is None:
        return decline(function, UNUSUAL)
    a, _, out, *_ = product
    if any(isinstance(each, Tensor) and each.is_neg() for each in product) or (
        out is not None and out.is_conj()
    ):
        return decline(function, "a tensor is lazily negated, or out is lazily conjugated")
    if torch._C._get_deterministic_algorithms():  # What is routed depends on what is compiled.
        return decline(function, "deterministic algorithms are asked for")
    if a.dtype is torch.float16 and torch._C._get_cublas_allow_fp16_accumulation():
        return decline(function, "the library may sum in float16, and we cannot")
    was_recording = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # Autograd has seen the call already.
    try:
        return referee.multiply(function, product, is_tf32())
    finally:
        torch._C._set_grad_enabled(was_recording)


def _kernel(read: Callable[..., Product | None], theirs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_on():  # A tensor is really negated.
        return theirs(keys, *args, **kwargs)
    _turn(False)  # Neither we nor PyTorch's kernel come back here.
    _thread.products += 1
    referee.last.reason = None
    try:
        if keys.raw_repr() & _OTHER_KEYS:
            decline(_thread.function, "a tensor is not a plain one, or a dispatch mode is on")
        elif (result := _ours(read(*args, **kwargs))) is not None:
            return result
        return theirs(keys, *args, **kwargs)
    finally:
        _turn(True)


@cache
def _registered() -> Any:
    """For good, as another thread may be inside one. With the key off they do what PyTorch's would."""
    library = torch.library.Library("aten", "IMPL")
    for name, read in _OPERATORS.items():
        theirs = torch.library.get_kernel(f"aten::{name}", _KEY).call_boxed
        library.impl(name, partial(_kernel, read, theirs), _KEY.name, with_keyset=True)
    return library


def run_with_kernels(function: str, original: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
    """The result, and the number of products that it took."""
    with _registering:
        _registered()
    before, products = (_is_on(), _thread.function), _thread.products
    first_node = torch.autograd._get_sequence_nr()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    _thread.function = function
    _turn(True)
    try:
        # Unpacking may run a whole checkpointed region again, which is no part of a product.
        with (
            torch.autograd.graph.saved_tensors_hooks(hooks[0], partial(_off, hooks[1]))
            if hooks
            else nullcontext()
        ):
            result = original(*args, **kwargs)
    finally:
        was_on, _thread.function = before
        _turn(was_on)
    products = _thread.products - products
    if products and isinstance(result, Tensor) and result.grad_fn:
        _follow_backward(result.grad_fn, range(first_node, torch.autograd._get_sequence_nr()), function)
    return result, products


def _off(function: Callable[[Any], Any], argument: Any) -> Any:
    was_on = _is_on()
    _turn(False)
    try:
        return function(argument)
    finally:
        _turn(was_on)


def _follow_backward(last: Any, numbers: range, function: str) -> None:
    """Turns the kernels on for this call's gradients. The engine resets the key after each node."""

    def begin(_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and now.policy is not None:
            _thread.function = f"{function}, backward"
            _turn(True)

    nodes = {last}
    while nodes:
        if (node := nodes.pop()) is not None and node._sequence_nr() in numbers:
            nodes.update(earlier for earlier, _ in node.next_functions)
            if node.name() in _NODES:
                node.register_prehook(begin)
