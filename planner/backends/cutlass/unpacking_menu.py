"""Which 4-bit weights the Hopper kernel can expand in its registers, and in which tiles."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

from dsl_kernels.elements import HALF
from dsl_kernels.hopper.config import UnpackingConfig
from dsl_kernels.hopper.four_bits import DEEPEST, PartSteps, Weights, can_unpack, group_of
from dsl_kernels.operands import PARTS, number_as_address
from dsl_kernels.pack import Pack
from dsl_kernels.quantized.weaving import RUN
from planner.backends.cost import Piece
from planner.backends.cutlass import unpacking_timing
from planner.backends.cutlass.hopper import Hopper
from planner.backends.cutlass.orientation import Stack, strides_of
from planner.backends.cutlass.routes import Choice, IllegalChoiceError, Route
from planner.model.devices import Device
from planner.model.problem import Form, Problem


class _Unpacking(Hopper):
    def contiguous_axes(self, stack: Stack, ragged: str | None) -> list[str]:
        return ["k"]

    def piece(self, problem: Problem, device: Device, route: Route) -> Piece:
        return unpacking_timing.piece(problem, device, route.choice)


_FAMILY: Final = _Unpacking()


def _tile(*sides: Any, **options: Any) -> Choice:
    """Only the kernel's a can come from registers, so the weights lie there."""
    options.setdefault("narrowing", 16)
    return Choice(_FAMILY, UnpackingConfig(*sides, **options), swapped=True)


# With few rows, weights come in whole lines. Many rows need the room, so their stages are less deep.
DENSE: Final = (
    _tile(128, 64),
    _tile(256, 64),
    _tile(128, 128, depth=128),
    _tile(256, 160, depth=128),
    _tile(128, 256, 2, depth=64, narrowing=32),
)
RAGGED: Final = (
    _tile(128, 32),
    _tile(256, 32),
    _tile(256, 96, depth=128),
    _tile(256, 160, depth=128, dynamic=True),
)


def has_label(config: str) -> bool:
    return "unpacking" in config.split()


def tiles_for(problem: Problem, device: Device) -> Iterator[Choice]:
    """No number of rows enters here."""
    if weights := device.capability == (9, 0) and _weights(problem):
        for tile in DENSE if problem.form is Form.DENSE else RAGGED:
            config: Any = tile.config
            if config.cluster <= device.sms:
                yield replace(tile, config=replace(config, weights=weights))


def _weights(problem: Problem) -> Weights | None:
    format, (scales, zeros, factor) = problem.format_of("b"), (problem[f"b_{part}"] for part in PARTS)
    has_tokens = problem.a.dtype in HALF and problem.form in (Form.DENSE, Form.RAGGED_ROWS) and problem.k > 0
    if not (has_tokens and format and can_unpack(format, problem.k, zeros and zeros.dtype)):
        return None
    weights = Weights(
        format.dtype,
        format.woven,
        format.scale_dtype,
        min(group_of(format, problem.k), DEEPEST),
        None if zeros else int(format.zero_point),
        factor.dtype if factor else None if format.tensor_scale == 1 else "number",
    )
    is_served = (
        (weights.group >= RUN or not weights.promotes(problem.a.dtype))
        and not (factor and factor.row_stride)
        and all(each.itemsize <= 4 for each in (scales, factor) if each)
    )
    return weights if is_served else None


def with_parts(route: Route, problem: Problem) -> Route:
    """Scales and zero points that TMA cannot read along N are copied. Raises IllegalChoiceError."""
    format: Any = problem.format_of("b")
    strides, packs = {part: strides_of(problem[f"b_{part}"], swapped=True) for part in PARTS}, []
    for part in PARTS[:2]:
        if problem[name := f"b_{part}"] and not (stack := _stack(problem, name)).is_aligned_along("m"):
            packs.append((name, pack := Pack(problem[name].itemsize, stack.shape, stack.strides, 1)))
            if not (copy := stack.with_strides(pack.strides)).is_aligned_along("m"):
                raise IllegalChoiceError("TMA cannot start at the scales of a gate's second half")
            strides[part] = copy.strides
    shift, factor = (group_of(format, problem.k) - 1).bit_length(), number_as_address(format.tensor_scale)
    steps = PartSteps(**strides, group_shift=shift, factor=factor)
    return replace(route, scales=steps, part_packs=tuple(packs))


def _stack(problem: Problem, name: str) -> Stack:
    operand, (count, groups, lines) = problem[name], problem.shape_of(name)
    shape, half = (
        (count if operand.batch_stride else 1, lines, groups),
        problem.out_n * (problem.gate == "halves"),
    )
    return Stack(operand.dtype, "mk", shape, strides_of(operand, swapped=True), operand.alignment, (half, 0))
