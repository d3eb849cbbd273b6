"""The activations, on Float32 or Float64 (relu on Int64 too). All of them keep NaN."""

import math
from typing import Any

from cutlass import Float32, cute

from dsl_kernels import ptx
from dsl_kernels.spec import GATES

GELU_CUBIC = 0.044715
_TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = _TANH_LINEAR * GELU_CUBIC


def activate(name: str | None, *halves: Any) -> Any:
    """The activation of one value, or a gate of two."""
    if name in GATES:
        gate, up = halves
        return activate(GATES[name], gate) * up
    (x,) = halves
    return x if name is None else _PLAIN[name](x)


def _relu(x: Any) -> Any:
    if isinstance(x, Float32):
        return ptx.compute("max.NaN.f32", Float32, x, Float32(0))
    return ptx.select(x < 0, type(x)(0), x)


def _gelu(x: Any) -> Any:
    return x * 0.5 * (type(x)(cute.math.erf(x * math.sqrt(0.5))) + 1.0)


def _gelu_tanh(x: Any) -> Any:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u. The hardware's tanh has only 11 bits, which would cancel here.
    return _times_sigmoid(x, lambda scale: x * (x * x * (scale * _TANH_CUBIC) + scale * _TANH_LINEAR))


def _silu(x: Any) -> Any:
    return _times_sigmoid(x, lambda scale: x * scale)


def _times_sigmoid(x: Any, argument: Any) -> Any:
    """x / (1 + exp(-argument(1))). `argument` takes a factor, so that constants merge while tracing."""
    if isinstance(x, Float32):
        decay = ptx.compute("ex2.approx.ftz.f32", Float32, argument(-math.log2(math.e)))
        return x * ptx.compute("rcp.approx.ftz.f32", Float32, decay + 1.0)
    return x / (type(x)(cute.math.exp(argument(-1.0))) + 1.0)


_PLAIN = {"relu": _relu, "gelu": _gelu, "gelu_tanh": _gelu_tanh, "silu": _silu}
