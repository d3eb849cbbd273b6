"""Which specs the Hopper kernel can be built for. Does not import the DSL."""

from typing import Final

from dsl_kernels.elements import BYTE_INTEGERS, FP8, HALF, ITEMSIZE
from dsl_kernels.hopper.config import (
    MMA_ROWS,
    SharedLayout,
    UnpackingConfig,
    config_of,
    ragged_axis,
    stores_by_tma,
    summed_columns,
)
from dsl_kernels.hopper.transposing import refusal_to_quantise
from dsl_kernels.spec import GemmSpec

_LEAST_STAGES: Final = 3
_MAX_ACCUMULATORS: Final = 192  # A thread's, which leaves registers for the epilogue.
_MAX_SCALED: Final = 200  # With its `_held_registers`.


def contiguous_axes(dtype: str, own_axis: str, ragged: str | None) -> list[str]:
    """The axes along which an operand may be contiguous. TMA cannot start a line at a group's boundary."""
    return [axis for axis in (["k", own_axis] if dtype in HALF else ["k"]) if axis != ragged]


def multiplies(dtype: str, tf32: bool) -> bool:
    """Whether wgmma has this element type."""
    return dtype in HALF | FP8 | BYTE_INTEGERS or (dtype == "float32" and tf32)


def refusal(spec: GemmSpec) -> str | None:
    """Why the kernel cannot be built for this spec, or None."""
    config, epilogue = config_of(spec), spec.epilogue
    if not multiplies(spec.a.dtype, spec.tf32):
        return f"wgmma does not multiply {spec.a.dtype}"
    if (
        config.group_rows % (MMA_ROWS * epilogue.halves_m)
        or config.n % (16 * epilogue.halves_n)
        or config.n > 256
    ):
        return "the tile is not made of whole wgmma instructions"
    blocks = config.group_rows // MMA_ROWS + _promotes(spec)
    sums = blocks * config.n // 2 - (config.n - summed_columns(spec)) // 2
    if sums > _MAX_ACCUMULATORS:
        return "the accumulators do not fit in registers"
    if config.narrowing and (config.narrowing % (8 if spec.fitted else 16) or config.n % config.narrowing):
        return "narrowing must go in whole fragments, in steps that divide the tile"
    if config.narrowing and not _can_narrow(spec):
        return "narrowing is for ragged columns, or short floats in a b that lies along k"
    if spec.fitted and stores_by_tma(spec) and config.narrowing * ITEMSIZE[spec.out.dtype] % 16:
        return "TMA cannot start or end a line of the result within 16 bytes"
    if spec.form == "ragged_m" and spec.epilogue.transposed:
        return "ragged columns must not be swapped"
    if epilogue.halves_n > 1 and spec.form == "ragged_n":
        return "a gate's halves cannot lie along the ragged axis"
    layout = SharedLayout(spec)
    if layout.stages < _LEAST_STAGES:
        return "the stages do not fit in shared memory"
    for operand, side in ((spec.a, layout.a), (spec.b, layout.b)):
        if not operand.aligned or operand.contiguous not in contiguous_axes(
            operand.dtype, side.axis, ragged_axis(spec)
        ):
            return "TMA cannot address an operand"
        if side.extent // side.halves % (8 * side.peers if side.k_major else side.depth):
            return "the tile is not made of whole swizzle patterns"
    if layout.scales and (spec.a.dtype not in FP8 or spec.gather or spec.form in ("list", "ragged_k")):
        return "scales are for fp8 that is not gathered, and not for lists or ragged sums"
    if isinstance(config, UnpackingConfig):
        if (
            config.pingpong
            or not layout.b.k_major
            or spec.form not in ("dense", "ragged_n")
            or epilogue.written
        ):
            return (
                "4-bit weights need cooperative tiles, a b along k, dense or ragged columns, and one result"
            )
    elif layout.b.panels > 1 and not (layout.scales and layout.b.k_major):
        return "only scaled fp8 is widened, beside a b that is contiguous along k"
    if sums + _held_registers(layout) > _MAX_SCALED:
        return "the accumulators and scales do not fit in registers"
    if spec.gather and (ragged_axis(spec) not in ("n", "k") or layout.b.peers > 1):
        return "gathered rows must be ragged, and cannot be multicast"
    if epilogue.quantises:
        return refusal_to_quantise(spec, layout.rows, layout.columns, bool(layout.scales))
    if epilogue.written and not (spec.form == "ragged_n" and epilogue.transposed and stores_by_tma(spec)):
        return "further results need swapped ragged rows, which TMA stores"
    by_row = {name for name, _ in epilogue.terms if "m" in epilogue.axes_of(name)}
    if epilogue.written and by_row - {*spec.lined_up, *["row_scale"] * ("dots" in epilogue.written)}:
        return "beside further results, only TMA can load a term that varies with the rows"
    if "dots" in epilogue.written and ITEMSIZE[dict(epilogue.terms)["row_scale"]] > 4:
        return "beside dots, a row's scale has only 4 bytes of shared memory"
    return None


def _promotes(spec: GemmSpec) -> bool:
    """Whether it needs one more block of accumulators, in which a part of the sum is formed."""
    weights = getattr(spec.config, "weights", None)
    return weights.promotes(spec.b.dtype) if weights else spec.a.dtype in FP8 or spec.promotes


def _held_registers(layout: SharedLayout) -> int:
    """What a thread holds during a stage's wgmmas, besides sums: its columns' scales, and a widened a."""
    b = layout.scales.get("b")
    return (b.end // (4 if b.span == 1 else 1) if b else 0) + (layout.b.panels > 1) * MMA_ROWS // 2


def _can_narrow(spec: GemmSpec) -> bool:
    whole_lines = spec.b.contiguous == "k" and spec.epilogue.halves_n == 1
    if not spec.fitted:  # Beside ragged rows the store does not bound columns, so they go in whole boxes.
        in_boxes = spec.form == "ragged_m" and whole_lines and spec.config.narrowing % MMA_ROWS == 0
        return spec.form == "ragged_n" or in_boxes
    return whole_lines and spec.b.dtype in HALF | FP8 and not spec.config.dynamic
