"""Operators on quantised operands. They are saved as they are, and expanded only in a backward pass."""

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from dsl_kernels.operands import PARTS
from dsl_kernels.quantized.formats import Format
from planner.arrays.coded import PART_NAMES, Coded
from planner.autograd.glue import admit, call, is_distributed, needs_gradient
from planner.autograd.operators import Operator
from planner.model.errors import UnsupportedError
from planner.ops import quantized


def _text(format: Format) -> str:
    """An operator takes no objects. torch.compile may have made symbols of the numbers."""
    dtype, scale_dtype, block, packed, odd, *floats, woven, precision = format
    numbers = [
        f"{guard_scalar(number)}" for number in (*block, packed, 1 if odd else 0, *floats, 1 if woven else 0)
    ]
    return " ".join([dtype, scale_dtype, precision, *numbers])


@lru_cache(maxsize=256)
def _format(text: str) -> Format:
    dtype, scale_dtype, precision, rows, columns, packed, odd, zero, factor, woven = text.split()
    block = int(rows), int(columns)
    numbers = float(zero), float(factor)
    return Format(dtype, scale_dtype, block, int(packed), odd == "1", *numbers, woven == "1", precision)


@Operator
def _dequantize(
    values: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    tensor_scale: Tensor | None,
    format: str,
    dtype: str,
) -> Tensor:
    return quantized.dequantize(Coded((values, scales, zero_points, tensor_scale), _format(format)), dtype)


@_dequantize.fake
def _(inputs: Any) -> Tensor:
    shape = _format(inputs.format).elements(inputs.values.shape)
    return inputs.values.new_empty(shape, dtype=getattr(torch, inputs.dtype))


def _expanded(q: Coded, dtype: str) -> Tensor:
    return _dequantize(*q.arrays, _text(q.format), dtype)


def dequantize(q: Coded, dtype: str) -> Tensor:
    return call(lambda q: [_expanded(q, dtype)], {"q": q})[0]


@Operator
def _quantize(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    return quantized.quantize(x, _format(format))


@_quantize.fake
def _(inputs: Any) -> tuple[Tensor, ...]:
    results = quantized.results_of(inputs.x.shape, _format(inputs.format))
    return tuple(inputs.x.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in results)


def quantize(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    admit({"x": x}, None)
    if needs_gradient([x]):
        raise UnsupportedError("x requires gradients, which rounding would drop; quantize x.detach()")
    if is_distributed(x):
        raise UnsupportedError("x is a DTensor, which a Quantized cannot hold; quantize x.to_local()")
    return _quantize(x, _text(format))


def _for_gradients(saved: Any) -> Any:
    """No gradient is worked out in fp8."""
    if not isinstance(saved, Coded):
        return (
            saved.bfloat16()
            if saved is not None and saved.itemsize == 1 and saved.is_floating_point()
            else saved
        )
    dtype = "bfloat16" if saved.dtype.itemsize == 1 else str(saved.dtype).removeprefix("torch.")
    return _expanded(saved.mT, dtype).mT if saved.is_column_major else _expanded(saved, dtype)


def taking_quantized(plain: Operator, *names: str) -> Callable[..., Any]:
    """`plain`, or if one of these arguments is quantised, a twin that has the same body and rules.

    The twin's first arguments are the PARTS of each, their formats, and the type that they stand for.
    """
    places = [plain.Inputs._fields.index(name) for name in names]
    own = [f"Tensor? {name}_{part}" for name in names for part in PARTS] + [
        "str formats",
        "ScalarType stands_for",
    ]

    def unpacked(inputs: Any) -> Any:
        (*parts, formats, dtype), given = inputs[: len(own)], list(inputs[len(own) :])
        for number, (at, text) in enumerate(zip(places, formats.split("|"), strict=True)):
            if text:
                given[at] = Coded(
                    (given[at], *parts[number * len(PARTS) :][: len(PARTS)]), _format(text), dtype
                )
        return plain.Inputs(*given)

    def body(*inputs: Any) -> Any:
        return plain.body(*unpacked(inputs))

    def fake(inputs: Any) -> Any:
        dense = (
            x.arrays[0].new_empty(x.shape, dtype=x.dtype) if isinstance(x, Coded) else x
            for x in unpacked(inputs)
        )
        return plain.fake_rule(plain.Inputs(*dense))

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        kept: list[Any] = []
        ctx.plain = SimpleNamespace(save_for_backward=lambda *saved: kept.extend(saved))
        plain.save(ctx.plain, unpacked(inputs), output)
        del ctx.plain.save_for_backward
        ctx.kinds = [(x.format, x.dtype) if isinstance(x, Coded) else None for x in kept]
        ctx.save_for_backward(*(each for x in kept for each in (x.arrays if isinstance(x, Coded) else [x])))

    def differentiate(ctx: Any, saved: Any, grad: Tensor, wanted: Any) -> dict[str, Any]:
        rest = iter(saved)
        kept = [
            Coded(tuple(next(rest) for _ in PART_NAMES), *kind) if kind else next(rest) for kind in ctx.kinds
        ]
        return plain.differentiate(
            ctx.plain, [*map(_for_gradients, kept)], grad, plain.Inputs(*wanted[len(own) :])
        )

    body.__name__ = f"quantized_{plain.name}"
    twin = Operator(body, f"({', '.join(own)}, {plain.schema.removeprefix('(')}", plain.reads_host)
    twin.fake(fake)
    twin.flops(lambda inputs: plain.flop_rule(unpacked(inputs)))
    twin.gradient(save, differentiate)

    def either(*inputs: Any) -> Any:
        for at in places:
            if isinstance(inputs[at], Coded):
                return packed(inputs, inputs[at].dtype)
        return plain(*inputs)

    def packed(inputs: tuple[Any, ...], dtype: torch.dtype) -> Any:
        parts: list[Any] = []
        formats, given = [], list(inputs)
        for at in places:
            is_coded = isinstance(inputs[at], Coded)
            formats.append(_text(inputs[at].format) if is_coded else "")
            given[at], *others = inputs[at].arrays if is_coded else (inputs[at], *[None] * len(PARTS))
            parts += others
        return twin(*parts, "|".join(formats), dtype, *given)

    return either
