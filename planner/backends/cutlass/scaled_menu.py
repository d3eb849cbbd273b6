"""Which quantised products the Hopper kernel can scale as it promotes their sums, and in which tiles."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any, Final, NamedTuple

from dsl_kernels.elements import FP8, HALF
from dsl_kernels.hopper.config import ScaledConfig
from dsl_kernels.hopper.scaling import BLOCK, Scales, ScaleSteps, Steps
from dsl_kernels.operands import ARRAYS_OF
from dsl_kernels.quantized.formats import WHOLE
from planner.backends.cost import Piece
from planner.backends.cutlass.hopper import Hopper
from planner.backends.cutlass.orientation import Stack
from planner.backends.cutlass.routes import Choice, Route
from planner.model.devices import Device
from planner.model.problem import MAX_EXTENT, RAGGED_AXES, Form, Problem


class _Scaling(Hopper):
    def contiguous_axes(self, stack: Stack, ragged: str | None) -> list[str]:
        return ["k"]

    def piece(self, problem: Problem, device: Device, route: Route) -> Piece:
        """A stage is as deep as the weights make it, so one that widens is priced as fp8 here."""
        return super().piece(replace(problem, a=replace(problem.a, dtype=problem.b.dtype)), device, route)


_FAMILY: Final = _Scaling()


class Menu(NamedTuple):
    fixed: tuple[Choice, ...]
    fitted: tuple[Choice, ...]
    ragged: tuple[Choice, ...]  # The ragged axis lies along n.
    of_rows: tuple[Choice, ...] = ()  # Ragged rows stay along m.
    of_rows_unnarrowed: tuple[Choice, ...] = ()  # Neither a gate nor a quantising store can narrow.


def _tile(*sides: Any, swapped: bool = False, **options: Any) -> Choice:
    return Choice(_FAMILY, ScaledConfig(*sides, **options), swapped)


def _widening(*tiles: Any) -> tuple[Choice, ...]:
    return tuple(replace(tile, config=replace(tile.config, widens=True)) for tile in tiles)


_swapped = partial(_tile, swapped=True)

# A thread holds two rows and a quarter of the columns, so scales cost least where they change along m: the
# tokens lie there. Swapped, a thread keeps the tokens' scales in registers, which limits a tile's width.
_OF_FP8: Final = Menu(
    (_tile(128, 256, 2), _tile(128, 192, 2), _tile(128, 128), _tile(64, 64, pingpong=True)),
    (
        _swapped(128, 160, narrowing=8),
        _swapped(128, 160, 1, 2, narrowing=8),
        _swapped(256, 112, narrowing=8),
        _swapped(256, 112, 1, 2, narrowing=8),
    ),
    (
        _tile(256, 112, 1, 2, narrowing=16, dynamic=True),
        _tile(256, 112, narrowing=16),
        _tile(128, 160, 2, narrowing=16, dynamic=True),
        _tile(128, 32, narrowing=16, pingpong=True),
    ),
    (
        _tile(128, 256, narrowing=128, dynamic=True),
        _tile(128, 192, narrowing=64, dynamic=True),
        _tile(128, 192, narrowing=64),
    ),
    (
        _tile(128, 192, 1, 2, dynamic=True),
        _tile(128, 256, 1, 2, dynamic=True),  # It has a whole block of the result to quantise.
    ),
)
# Only the kernel's a can come from registers, so the weights lie there. They take what those scales would.
_WIDENING: Final = Menu(
    _widening(_swapped(128, 32, pingpong=True)),
    _widening(_swapped(128, 160, narrowing=8), _swapped(256, 96, narrowing=8)),
    _widening(
        _tile(256, 96, narrowing=16),
        _tile(128, 160, 2, narrowing=16, dynamic=True),
        _tile(256, 32, narrowing=16),
        _tile(128, 32, narrowing=16),
    ),
)
EVERY_TILE: Final = tuple(chain(*_OF_FP8, *_WIDENING))


def widens(problem: Problem) -> bool:
    return problem.format_of("a") is None and problem.a.dtype in HALF


def menu_for(problem: Problem) -> Menu:
    """Its `ragged` has all that serve the problem's form."""
    fixed, fitted, ragged, of_rows, of_rows_unnarrowed = _WIDENING if widens(problem) else _OF_FP8
    if problem.form is Form.RAGGED_ROWS:
        swapped = (replace(choice, swapped=True) for choice in ragged)
        ragged = (*swapped, *(of_rows_unnarrowed if problem.gated or problem["out_scales"] else of_rows))
    return Menu(*(tuple(_with_scales(tiles, problem)) for tiles in (fixed, fitted, ragged)))


def has_label(config: str) -> bool:
    return "scaled" in config.split()


def is_scalable(problem: Problem, device: Device) -> bool:
    """No number of rows enters here."""
    has_form = problem.form in (Form.DENSE, Form.RAGGED_ROWS, Form.RAGGED_COLUMNS)
    is_served = device.capability == (9, 0) and has_form and problem.k > 0 and bool(problem.formats)
    return is_served and all(_is_scalable(problem, name) for name in "ab")


def _is_scalable(problem: Problem, name: str) -> bool:
    if (format := problem.format_of(name)) is None:
        return problem[name].dtype in FP8 or (
            name == "a" and widens(problem) and problem.form is not Form.RAGGED_COLUMNS
        )
    scales, *others = (problem[part] for part in ARRAYS_OF[name][1:])
    lines, terms = problem.block_of(name)
    return (
        format.dtype in FP8
        and not (any(others) or format.zero_point or format.tensor_scale != 1)
        and all(extent == WHOLE or extent.bit_count() == 1 for extent in (lines, terms))
        and terms >= BLOCK
        and max(map(abs, scales.strides[-2:])) * scales.itemsize <= MAX_EXTENT
    )


@lru_cache(maxsize=256)
def unscaled(problem: Problem) -> Problem:
    """The product of the values alone."""
    values = {
        name: replace(problem[name], dtype=format.dtype)
        for name, format in zip("ab", problem.formats, strict=True)
        if format
    }
    return problem.with_operands(problem.present | values, formats=(), rare=())


def _with_scales(menu: tuple[Choice, ...], problem: Problem) -> Iterator[Choice]:
    a, b = (_scales(problem, name) for name in "ab")
    for choice in menu:
        sides: Any = {"a": b, "b": a} if choice.swapped else {"a": a, "b": b}
        yield replace(choice, config=replace(choice.config, **sides))


def _scales(problem: Problem, name: str) -> Scales | None:
    if (format := problem.format_of(name)) is None:
        return None
    lines = problem.block_of(name)[0]
    is_ragged = RAGGED_AXES.get(problem.form) == ("m" if name == "a" else "n")
    is_offset = is_ragged or (name == "b" and problem.gate == "halves" and problem.out_n % (BLOCK // 2))
    return Scales(format.scale_dtype, lines == WHOLE or (lines >= BLOCK and not is_offset))


def steps_of(problem: Problem, swapped: bool) -> ScaleSteps:
    def steps(name: str) -> Steps:
        if (scales := problem[f"{name}_scales"]) is None:
            return Steps()
        shifts = ((extent - 1).bit_length() for extent in problem.block_of(name))
        return Steps(*(scales if name == "a" else scales.transposed()).strides[-3:], *shifts)

    return ScaleSteps(*map(steps, "ba" if swapped else "ab"))
