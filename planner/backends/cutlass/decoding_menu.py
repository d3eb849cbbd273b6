"""Which quantised products the portable kernel can decode itself, in which tiles, and in what time."""

from dataclasses import replace
from math import ceil, gcd
from typing import Any, Final, NamedTuple

from dsl_kernels.elements import FP8, HALF
from dsl_kernels.operands import ARRAYS_OF, number_as_address
from dsl_kernels.portable import coded
from dsl_kernels.portable.coded import LONGEST_SPAN, STEP, Coding, Parts, PartsOfBoth
from dsl_kernels.portable.config import LEAST_CAPABILITY
from dsl_kernels.quantized.formats import CODES, WHOLE
from dsl_kernels.spec import GemmSpec
from planner.backends import constants
from planner.backends.cost import FITTED_ON, Piece, effort_of, overlapped, traffic
from planner.backends.cutlass.orientation import strides_of
from planner.backends.cutlass.portable import Portable
from planner.backends.cutlass.routes import Choice, IllegalChoiceError, Route
from planner.backends.cutlass.tiling import tiling_of
from planner.model.devices import Device
from planner.model.problem import Form, Problem

# The values of each type of integer code, and the arrays of zero points whose differences from them are exact
# in bfloat16.
_INTEGERS: Final = {
    "int8": (range(-128, 128), ("int8",)),
    "uint8": (range(256), ("uint8",)),
    "int4": (range(-8, 8), ("int8",)),
    "uint4": (range(16), ("int8", "uint8")),
}


def is_decodable(problem: Problem, device: Device) -> bool:
    """Neither the number of rows nor a layout of values enters here."""
    has_form = problem.form in (Form.DENSE, Form.RAGGED_ROWS, Form.RAGGED_COLUMNS)
    if not (problem.formats and has_form and problem.k > 0 and device.capability >= LEAST_CAPABILITY):
        return False
    has_zeros = (_has_zeros_past_the_end(problem, name) for name in "ab")
    return all(_is_decodable(problem, name) for name in "ab") and any(has_zeros)


def _is_decodable(problem: Problem, name: str) -> bool:
    if (format := problem.format_of(name)) is None:
        return problem[name].dtype in HALF | FP8
    scales, zeros, factors = (problem[part] for part in ARRAYS_OF[name][1:])
    values, zero_types = _INTEGERS.get(format.dtype, ((0,), ()))
    along_k, terms = -1 if name == "a" else -2, problem.block_of(name)[1]
    return (
        not format.woven
        and format.packed in (0, along_k)
        and (terms == WHOLE or terms % STEP == 0)
        and (zeros.dtype in zero_types if zeros else format.zero_point in values)
        and not (factors and factors.strides[along_k])
        and "float64" not in (scales.dtype, factors and factors.dtype)
    )


def _has_zeros_past_the_end(problem: Problem, name: str) -> bool:
    """A tile is filled up with bytes of 0. One operand must take them, and its last half byte, for 0."""
    format = problem.format_of(name)
    return not (format and (format.zero_point or format.odd or problem[f"{name}_zero_points"]))


def _coding(problem: Problem, name: str) -> Coding | None:
    if (format := problem.format_of(name)) is None:
        return Coding(problem[name].dtype) if problem[name].dtype in FP8 else None
    zeros, factors = (problem[part] and problem[part].dtype for part in ARRAYS_OF[name][2:])
    return Coding(format.dtype, format.scale_dtype, zeros, factors, int(format.zero_point))


def tilings(problem: Problem) -> list[Choice]:
    depths = (problem.block_of(name)[1] for name in "ab" if problem.format_of(name))
    span = gcd(LONGEST_SPAN, *(terms for terms in depths if terms != WHOLE))
    a, b = (_coding(problem, name) for name in "ab")
    return [Choice(_FAMILY, replace(tile, a=a, b=b, span=span)) for tile in coded.TILES]


def parts_of(problem: Problem) -> PartsOfBoth:
    def parts(name: str) -> Parts:
        if (format := problem.format_of(name)) is None:
            return Parts()
        scales, zeros, factors = (strides_of(problem[part], name == "b") for part in ARRAYS_OF[name][1:])
        return Parts(scales, zeros, factors, *problem.block_of(name), number_as_address(format.tensor_scale))

    return PartsOfBoth(parts("a"), parts("b"))


def has_label(config: str) -> bool:
    return "decoding" in config.split()


class _Decoding(Portable):
    def accumulator(self, problem: Problem) -> str:
        return "float32"

    def finished(self, spec: GemmSpec) -> GemmSpec | str:
        return coded.refusal(spec) or replace(spec, out=replace(spec.out, aligned=False))

    def clusters(self, problem: Problem, device: Device, config: Any, tiles: int) -> int:
        if not config.blocks_per_sm(problem.a.dtype, device.shared_memory):
            raise IllegalChoiceError("its stages do not fit the shared memory")
        return super().clusters(problem, device, config, tiles)

    def piece(self, problem: Problem, device: Device, route: Route) -> Piece:
        return Piece(_work_of(problem, device, route), constants.PORTABLE)


_FAMILY: Final = _Decoding()

# Estimates, which the fit does not cover. The rest of a tile is priced as in the plain kernel.
_INSTRUCTION_US: Final = 0.8e-3  # A warp's, while each of an SM's four schedulers has warps to pick from.
_LONE_INSTRUCTION_US: Final = 1.4e-3  # And while it has one.
_STAGE_US: Final = 0.35  # The wait for scales, and the barrier.
_MMA_FACTOR: Final = 1.5
_MEMORY_FACTOR: Final = 1.15
_LAUNCH_US: Final = 2.5
_BYTE_INSTRUCTIONS: Final = 8  # To copy an element of an operand that is not aligned.
_SCALE_INSTRUCTIONS: Final = 24
_LOOP_INSTRUCTIONS: Final = 50
_E4M3_INSTRUCTIONS: Final = 7  # For a pair, before compute capability 8.9.


class DecodingWork(NamedTuple):
    shared: float  # Tiles for the busiest SM.
    in_turn: float  # Those of them that cannot be resident together.
    stages: float
    instructions: float  # A warp's, for a stage.
    mma_us: float
    elements: float
    activated: float
    memory_us: float

    def microseconds(self, c: constants.PortableConstants) -> float:
        epilogue = (self.elements * c.element_ns + self.activated * c.activation_ns) / 1e3
        stage = overlapped(2, self.instructions * _INSTRUCTION_US, self.mma_us * _MMA_FACTOR)
        working = self.shared * (self.stages * stage + epilogue)
        waiting = (self.stages + 2) * _STAGE_US + self.stages * self.instructions * _LONE_INSTRUCTION_US
        waits = self.in_turn * (waiting + epilogue)
        return _LAUNCH_US + overlapped(4, working, waits, self.memory_us * _MEMORY_FACTOR)


def _work_of(problem: Problem, device: Device, route: Route) -> DecodingWork:
    config: Any = route.choice.config
    tiling, values = tiling_of(problem, route.choice), problem.bytes_of("a") + problem.bytes_of("b")
    resident = 1 if device.sm_limit else config.blocks_per_sm(problem.a.dtype, device.shared_memory)
    peak = min(gpu.peak("float16") / gpu.sms for gpu in (device, FITTED_ON))
    elements = config.m * config.n / 1e3
    return DecodingWork(
        tiling.rounded_up(tiling.tiles / device.sms),
        tiling.rounded_up(tiling.tiles / device.sms / resident),
        ceil(problem.k / route.choice.splits / config.k),
        _instructions(route.spec, device),
        2e6 * config.m * config.n * config.k / peak,
        elements,
        elements * effort_of(route.spec.epilogue.activation),
        1e6 * traffic(problem) * tiling.operand_bytes / values / device.bandwidth,
    )


def _instructions(spec: GemmSpec, device: Device) -> float:
    config: Any = spec.config
    columns, spans = config.n // config.warps_n, config.k // config.span
    is_bfloat16, sums = "bfloat16" in (spec.a.dtype, spec.b.dtype), config.m * columns / 32
    count = sums * (config.k / STEP / 4 + spans * len([each for each in (config.a, config.b) if each]))
    for operand, coding, extent, own in (
        (spec.a, config.a, config.m, config.m),
        (spec.b, config.b, config.n, columns),
    ):
        copied = extent * config.k * (CODES[coding.dtype].bits / 8 if coding else 2) / config.threads
        count += copied * (_BYTE_INSTRUCTIONS if not operand.aligned else 1 / 3)
        if coding:
            pair = 5 + (coding.bits == 8) * (2 * is_bfloat16 + 2 * (operand.contiguous != "k") - 1)
            pair += _E4M3_INSTRUCTIONS * (coding.dtype == "float8_e4m3fn" and device.capability < (8, 9))
            arrays = bool(coding.scale_dtype) + bool(coding.zero_dtype)
            count += own * config.k / 64 * (pair + bool(coding.zero_dtype))
            count += arrays * spans * (own / 8 + extent / config.threads * _SCALE_INSTRUCTIONS)
    return count + _LOOP_INSTRUCTIONS
