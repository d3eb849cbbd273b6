"""How a function becomes one of PyTorch's operators. What the modes need is settled here, once for all."""

import functools
import inspect
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry, register_flop_formula

from planner.arrays.modes import flop_counters, has_own_dispatch, refuse_transforms
from planner.arrays.torch_library import address_of
from planner.autograd.eager import Eager, is_unwatched
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.ops.repeats import replayed

_ONE_TENSOR = ("Tensor", "Optional[Tensor]")
_RULES = torch.library.Library("planner", "FRAGMENT")


class Operator:
    """`torch.ops.planner.<name>`, which autograd and the compiler treat as one opaque step.

    The function's body runs on real tensors with gradients and autocast off. Its rules get the arguments as a
    named tuple. Only the first result has a gradient. One that `reads_host` takes boundaries and scalars that
    lie on the host; it has a twin for such calls, which the compiler keeps out of its CUDA graphs.
    A later result may be None, which PyTorch sees as empty. A call that no mode sees runs as `eager`.
    """

    def __init__(
        self, function: Callable[..., Any], schema: str | None = None, reads_host: bool = False
    ) -> None:
        @functools.wraps(function)
        def body(*arguments: Any) -> Any:
            refuse_transforms()
            with torch.no_grad(), torch._C._DisableAutocast():
                results = function(*arguments)
            # Autograd forbids writing to a result that is a view, even of a temporary.
            if isinstance(results, Tensor):
                return results.detach()
            return type(results)(results[0].new_empty(0) if r is None else r.detach() for r in results)

        name = function.__name__.lstrip("_")
        tags = {name: (), **({f"{name}_with_host_data": (torch.Tag.cudagraph_unsafe,)} if reads_host else {})}
        self._definitions = [
            torch.library.custom_op(f"planner::{each}", body, mutates_args=(), schema=schema, tags=tags[each])
            for each in tags
        ]
        self._packets = [getattr(torch.ops.planner, each) for each in tags]
        self._usual, self._with_host_data = self._packets[0].default, self._packets[-1].default
        parsed = self._usual._schema
        self.name, self.body, self.reads_host = name, function, reads_host
        self.schema = str(parsed).removeprefix(parsed.name)
        self.Inputs = cast(Any, namedtuple)("Inputs", [argument.name for argument in parsed.arguments])
        kinds = [str(argument.type) for argument in parsed.arguments]
        self._may_be_on_host = [at for at, kind in enumerate(kinds) if reads_host and kind in _ONE_TENSOR]
        self._holders = [at for at, kind in enumerate(kinds) if "Tensor" in kind]
        lists = [at for at in self._holders if kinds[at] not in _ONE_TENSOR]
        self.eager = Eager(name, function, self.Inputs, self._holders, lists)
        self._gives_list = str(parsed).endswith("Tensor[]")
        self.gradient(lambda *_: None, refuse_second_derivative)
        if "Tensor[]" in str(parsed):  # PyTorch loops over a batch for the others
            for each in tags:
                _RULES.impl(each, _refuse_batch, "Batched")
                _RULES.impl(each, _refuse_batch, "FuncTorchBatched")

    def __call__(self, *arguments: Any) -> Any:
        if is_unwatched() and (results := self.eager.run(arguments)) is not None:
            return list(results) if self._gives_list else results
        on_host = any(arguments[at] is not None and arguments[at].is_cpu for at in self._may_be_on_host)
        try:
            return (self._with_host_data if on_host else self._usual)(*arguments)
        except (TypeError, NotImplementedError) as error:
            _blame_subclass(self._tensors(arguments), self._usual, error)
            raise

    def _tensors(self, arguments: tuple[Any, ...]) -> Iterator[tuple[str, Tensor]]:
        for at in self._holders:
            for each in arguments[at] if isinstance(arguments[at], list) else (arguments[at],):
                if each is not None:
                    yield self.Inputs._fields[at], each

    def fake(self, rule: Callable[[Any], Any]) -> None:
        """`rule(inputs)` gives empty results, with the shapes, types and strides of the true ones."""

        def kernel(*arguments: Any) -> Any:
            require_one_device(list(self._tensors(arguments)))
            return rule(self.Inputs(*arguments))

        self.fake_rule = rule
        for definition in self._definitions:
            definition.register_fake(kernel)

    def flops(self, rule: Callable[[Any], int]) -> None:
        self.flop_rule = rule
        register_flop_formula(self._packets, get_raw=True)(lambda *given, **_: rule(self.Inputs(*given)))

    def gradient(self, save: Callable[..., None], differentiate: Callable[..., dict[str, Any]]) -> None:
        """`save(ctx, inputs, output)`, then `differentiate(ctx, saved, grad, wanted)`: gradients by name."""

        def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            refuse_fp8_gradients(list(self._tensors(inputs)))
            ctx.set_materialize_grads(False)
            save(ctx, self.Inputs(*inputs), output)

        def backward(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
            return gradients_of(ctx, grad[0] if isinstance(grad, list) else grad, ctx.needs_input_grad)

        def gradients_of(ctx: Any, grad: Any, flags: Any) -> tuple[Any, ...]:
            wanted, gradients = self.Inputs(*flags), {}
            if grad is not None:
                saved = ctx.saved_tensors
                require_memory("the result's gradient", grad)
                for tensor in saved:
                    if tensor is not None:
                        require_memory("a tensor that was saved for the backward pass", tensor)
                gradients = differentiate(ctx, saved, grad.to_dense() if grad.is_sparse else grad, wanted)
            return tuple(
                [
                    gradients.get(name, [None] * len(needed) if isinstance(needed, list) else None)
                    for name, needed in zip(wanted._fields, flags, strict=True)
                ]
            )

        self.save, self.differentiate = save, differentiate
        self.eager.save, self.eager.differentiate = save, gradients_of
        for definition in self._definitions:
            definition.register_autograd(backward, setup_context=setup)


class InPlaceOperator:
    """An operator that updates its first argument and returns nothing. No tensor may need a gradient."""

    def __init__(self, function: Callable[..., None]) -> None:
        name, self._names = function.__name__.lstrip("_"), list(inspect.signature(function).parameters)
        self._definition = torch.library.custom_op(f"planner::{name}", function, mutates_args=self._names[:1])
        self._usual = getattr(torch.ops.planner, name).default
        # The body reads and writes negated views itself. PyTorch's own way needs a result.
        _RULES.impl(name, torch.library.fallthrough_kernel, "Negative")

    def __call__(self, *arguments: Any) -> None:
        try:
            self._usual(*arguments)
        except (TypeError, NotImplementedError) as error:
            _blame_subclass(zip(self._names, arguments, strict=True), self._usual, error)
            raise


def _blame_subclass(arguments: Iterable[tuple[str, Any]], operator: Any, error: Exception) -> None:
    for name, value in arguments:
        if isinstance(value, Tensor) and has_own_dispatch(value):
            raise UnsupportedError(
                f"{name} is a {type(value).__name__}, which has no rule for {operator}; pass an "
                "ordinary dense tensor"
            ) from error


def replayed_operator(function: Callable[..., Any]) -> Operator:
    """For a body of tensors, options and lists of these, whose launches a repeated call can replay."""
    return Operator(replayed(function, is_public=False))


def refuse_second_derivative(*_: Any) -> dict[str, Any]:
    raise UnsupportedError(
        "this call has a first derivative, but no second; write that part with PyTorch's own operators"
    )


def _refuse_batch(*_: Any) -> None:
    raise UnsupportedError(
        "this call cannot take a batch of gradients; leave out is_grads_batched=True or vectorize=True"
    )


def tell_flop_counters() -> None:
    """A counter copies the formulas when it is made, which may be before ours are loaded."""
    for counter in flop_counters():
        counter.flop_registry = flop_registry | counter.flop_registry


def is_in_memory(tensor: Any) -> bool:
    """Whether its values are meant to lie in its own storage."""
    return (
        isinstance(tensor, Tensor)
        and not (torch.compiler.is_dynamo_compiling() or has_own_dispatch(tensor) or tensor.is_meta)
        and torch._C._has_storage(tensor)
        and not tensor._is_zerotensor()
    )


def require_memory(name: str, tensor: Any) -> None:
    """PyTorch's own operators would crash on a tensor whose storage was freed."""
    if is_in_memory(tensor):
        address_of(tensor, name)


def require_one_device(tensors: list[tuple[str, Tensor]]) -> None:
    """Boundaries and scalars may lie on the host."""
    first, device = (tensors[0][0], tensors[0][1].device) if tensors else (None, None)
    for name, tensor in tensors[1:]:
        if tensor.device != device and not (tensor.is_cpu and (name.endswith("offsets") or tensor.ndim == 0)):
            raise InvalidProblemError(f"{name} is on {tensor.device} and {first} on {device}; use one device")


def refuse_fp8_gradients(tensors: list[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        if tensor.requires_grad and tensor.dtype.itemsize == 1:
            raise UnsupportedError(
                f"{name} is {tensor.dtype} and requires a gradient, which that type cannot hold; detach it, "
                "or give it a type of 16 bits or more"
            )
