"""Activations and their gradients, for training, where the product's result must be kept."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from dsl_kernels.epilogue import arithmetic
from dsl_kernels.formula import activate, gate_of, with_slopes
from dsl_kernels.rows.memory import Strip, Value, read, read_extra, write
from dsl_kernels.rows.specs import (
    PEAK_EXPONENT,
    Activate,
    ActivateArguments,
    ActivateBackward,
    ActivateBackwardArguments,
    ActivateScaled,
    ActivateScaledArguments,
    accumulator,
)
from dsl_kernels.rows.threads import launch_threads, row_and_strip, thread_number, warp_sum
from schedulers.warp import LANES, over_lanes

_Spec = Activate | ActivateScaled | ActivateBackward
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127  # of float32


def _places(spec: _Spec, place: Int64, strips: Value) -> list[Int64]:
    """The strips of z that make one of the result."""
    if gate_of(spec.activation) == "interleaved":
        return [2 * place, 2 * place + 1]
    return [place, place + strips] if gate_of(spec.activation) else [place]


def _load_inputs(spec: _Spec, arguments: Any, row: Int64, place: Int64) -> list[tuple[Value, ...]]:
    """The activation's, for each element of a strip of the result, in the type of the arithmetic."""
    strip, kind, wanted = Strip(spec.z_dtype, spec.strip), _arithmetic(spec), row < arguments.rows
    places = _places(spec, place, arguments.strips)
    loaded = [strip.load(strip.within(arguments.z, row, at * spec.strip), wanted) for at in places]
    inputs = [[kind(value) for value in values] for values in loaded]
    if gate_of(spec.activation) == "interleaved":
        inputs = [(inputs[0] + inputs[1])[half::2] for half in (0, 1)]
    for dtype, matrix in zip(spec.extras, arguments.extras or (), strict=False):
        columns = (place * spec.strip + at for at in range(spec.strip))
        inputs.append([read_extra(dtype, matrix, row, column, wanted, kind) for column in columns])
    return list(zip(*inputs, strict=True))


def _in_use(spec: _Spec, arguments: Any) -> Any:
    """The driver copies a kernel's parameters one by one."""
    unused = {name: None for name in ("extras", "extra_grads") if name in arguments._fields}
    return arguments if spec.extras else arguments._replace(**unused)


def _arithmetic(spec: _Spec) -> Any:
    return Strip(accumulator(spec.z_dtype, spec.dtype)).value_type


@cute.jit
def launch_forward(spec: Constexpr, arguments: ActivateArguments, stream: Any) -> None:
    launch_threads(_forward(spec, _in_use(spec, arguments)), arguments.rows * arguments.strips, stream)


@cute.kernel
def _forward(spec: Constexpr, arguments: ActivateArguments) -> None:
    _forward_strip(spec, arguments)


def _forward_strip(spec: Activate, arguments: ActivateArguments) -> None:
    _, out, rows, strips, _ = arguments
    row, place = row_and_strip(strips)
    strip = Strip(spec.dtype, spec.strip)
    strip.store(strip.at(out, row * strips + place), _activated(spec, arguments, row, place), row < rows)


def _activated(spec: _Spec, arguments: Any, row: Int64, place: Int64) -> list[Value]:
    return [
        activate(arithmetic, spec.activation, inputs) for inputs in _load_inputs(spec, arguments, row, place)
    ]


@cute.jit
def launch_scaled(spec: Constexpr, arguments: ActivateScaledArguments, stream: Any) -> None:
    launch_threads(_scaled(spec, _in_use(spec, arguments)), arguments.rows * LANES, stream)


@cute.kernel
def _scaled(spec: Constexpr, arguments: ActivateScaledArguments) -> None:
    """A warp to each row, which it computes twice: to find the largest exponent, and to store it."""
    row, lane = thread_number() // LANES, cute.arch.lane_idx()
    peak = Int32(PEAK_EXPONENT + 1)  # keeps the scale a normal number
    for place in range(lane, Int32(arguments.strips), LANES):
        peak = _largest_exponent(peak, _activated(spec, arguments, row, Int64(place)))
    exponent = over_lanes(peak, cutlass.max, (16, 8, 4, 2, 1)) - PEAK_EXPONENT
    write("float32", arguments.scales, row, _power_of_two(exponent), (row < arguments.rows) & (lane == 0))
    inverse = _power_of_two(2 * _EXPONENT_BIAS - exponent)
    for place in range(lane, Int32(arguments.strips), LANES):
        _store_scaled(spec, arguments, row, Int64(place), inverse)


def _largest_exponent(peak: Int32, values: list[Value]) -> Int32:
    for value in values:
        peak = Int32(cutlass.max(peak, (value.bitcast(Int32) >> _FRACTION_BITS) & 0xFF))
    return peak


def _power_of_two(biased_exponent: Int32) -> Float32:
    return (biased_exponent << _FRACTION_BITS).bitcast(Float32)


def _store_scaled(
    spec: ActivateScaled, arguments: ActivateScaledArguments, row: Int64, place: Int64, factor: Float32
) -> None:
    strip = Strip(spec.dtype, spec.strip)
    values = [value * factor for value in _activated(spec, arguments, row, place)]
    strip.store(strip.at(arguments.out, row * arguments.strips + place), values, row < arguments.rows)


@cute.jit
def launch_backward(spec: Constexpr, arguments: ActivateBackwardArguments, stream: Any) -> None:
    if cutlass.const_expr(spec.weight_dtype is None):
        launch_threads(_backward(spec, _in_use(spec, arguments)), arguments.rows * arguments.strips, stream)
    else:
        launch_threads(_weighted_backward(spec, _in_use(spec, arguments)), arguments.rows * LANES, stream)


@cute.kernel
def _backward(spec: Constexpr, arguments: ActivateBackwardArguments) -> None:
    row, place = row_and_strip(arguments.strips)
    _backward_strip(spec, arguments, row, place, _arithmetic(spec)(1))


@cute.kernel
def _weighted_backward(spec: Constexpr, arguments: ActivateBackwardArguments) -> None:
    """A warp to each row, since a weight's gradient sums along it."""
    row, lane = thread_number() // LANES, cute.arch.lane_idx()
    exists = row < arguments.rows
    weight = _arithmetic(spec)(read(spec.weight_dtype, arguments.weights, row, exists))
    total = _arithmetic(spec)(0)
    for place in range(lane, Int32(arguments.strips), LANES):
        total += _backward_strip(spec, arguments, row, Int64(place), weight)
    total = warp_sum(total)
    write(accumulator(spec.z_dtype, spec.dtype), arguments.weights_grad, row, total, exists & (lane == 0))


def _backward_strip(
    spec: ActivateBackward, arguments: ActivateBackwardArguments, row: Int64, place: Int64, weight: Value
) -> Value:
    """Write one strip's gradients, and return its share of the weight's."""
    strip, kind, strips = Strip(spec.dtype, spec.strip), type(weight), arguments.strips
    exists = row < arguments.rows
    grad_address = strip.within(arguments.grad, row, place * spec.strip)
    grads = [kind(grad) for grad in strip.load(grad_address, exists)]
    elements, places = _load_inputs(spec, arguments, row, place), _places(spec, place, strips)
    results = [with_slopes(arithmetic, spec.activation, inputs, spec.learned) for inputs in elements]
    shares = [[weight * grad * slope for slope in own] for grad, (_, own) in zip(grads, results, strict=True)]
    by_input = list(zip(*shares, strict=True))
    z_grads: Any = by_input[: len(places)]
    if gate_of(spec.activation) == "interleaved":
        paired = [value for pair in zip(*z_grads, strict=True) for value in pair]
        z_grads = paired[: spec.strip], paired[spec.strip :]
    for at, values in zip(places, z_grads, strict=True):
        strip.store(strip.at(arguments.z_grad, row * len(places) * strips + at), values, exists)
    wide = Strip(accumulator(spec.z_dtype, spec.dtype), spec.strip)
    for extra, values in zip(spec.learned, by_input[len(places) :], strict=True):
        wide.store(wide.at(arguments.extra_grads[extra].address, row * strips + place), values, exists)
    if spec.weight_dtype:
        strip.store(grad_address, [weight * value for value, _ in results], exists)
    return sum((grad * value for grad, (value, _) in zip(grads, results, strict=True)), kind(0))
