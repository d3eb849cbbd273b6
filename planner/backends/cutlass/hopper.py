"""The Hopper kernel as a family: its menu of tiles, and what TMA and wgmma ask of a problem."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Final

from dsl_kernels.elements import FP8, HALF, ITEMSIZE
from dsl_kernels.hopper import config as kernel
from dsl_kernels.hopper import legality
from dsl_kernels.operands import DOT_COLUMNS
from dsl_kernels.pack import Pack
from dsl_kernels.spec import GemmSpec
from planner.backends import constants
from planner.backends.base import Guarantee
from planner.backends.cost import Piece
from planner.backends.cutlass import fitted_timing, hopper_timing
from planner.backends.cutlass.orientation import Stack, common_spec, wide_lines_up
from planner.backends.cutlass.routes import Array, Choice, Family, IllegalChoiceError, Route, count_tiles
from planner.backends.cutlass.tiling import tiling_of
from planner.model.devices import Device
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import MAX_EXTENT, Form, Problem

_LEAST_DYNAMIC_WAVES: Final = 8
_MOST_NARROW_TILES: Final = 4


class Hopper(Family):
    name = "wgmma"
    has_one_order = True
    loads_terms = True

    def serves(self, problem: Problem, device: Device) -> bool:
        # wgmma reads other types only along K, and TMA cannot start a line at a group's boundary.
        readable = problem.form is not Form.RAGGED_SUM or problem.a.dtype in HALF
        multiplies = legality.multiplies(problem.a.dtype, problem.precision == "tf32")
        return device.capability == (9, 0) and multiplies and readable

    def tilings(
        self, problem: Problem, device: Device, any_size: bool = False
    ) -> Iterator[tuple[Choice, bool]]:
        """Each with whether to try splitting K. `any_size` keeps those that would be slow at these sizes."""
        for choice, divisible in _menu(problem, device, any_size):
            yield _for_fp8(choice) if problem.a.dtype in FP8 else choice, divisible

    def configs(self) -> set[Any]:
        menu = (*_DIVISIBLE, *_WHOLE, *_NARROW, *_NARROW_GATED, *_RAGGED, *_RAGGED_SUM, *_LIST, *_GATHERING)
        menu += (*_GATHERING_SUM, *_SLOPING, *_SLOPING_GATHERED)
        return {choice.config for choice in (*menu, *map(_for_fp8, menu))}

    def operand(self, stacks: tuple[Stack, ...], ragged: str | None, may_copy: bool) -> Array:
        stack = stacks[0]
        allowed = self.contiguous_axes(stack, ragged)
        spec = common_spec(stacks, allowed)
        if may_copy and not spec.aligned:
            for axis in sorted(allowed, key=lambda axis: axis != spec.contiguous):
                pack = Pack(ITEMSIZE[stack.dtype], stack.shape, stack.strides, 1 + stack.axes.index(axis))
                copy = stack.with_strides(pack.strides)
                if (copy_spec := common_spec([copy], [axis])).aligned:
                    return copy, copy_spec, pack
        return stack, spec, None

    def contiguous_axes(self, stack: Stack, ragged: str | None) -> list[str]:
        return legality.contiguous_axes(stack.dtype, stack.axes.replace("k", ""), ragged)

    def accumulator(self, problem: Problem) -> str:
        return problem.accumulator

    def finished(self, spec: GemmSpec) -> GemmSpec | str:
        # The code is the same under a limit and, without TMA's store, for every alignment.
        by_tma, in_strips = kernel.stores_by_tma(spec), spec.epilogue.quantises and spec.out.aligned
        spec = replace(spec, out=replace(spec.out, aligned=by_tma or in_strips), limited=False)
        if not (by_tma and legality.refusal(spec) is None):  # Threads can load what has no room.
            spec = replace(spec, lined_up=())
        return legality.refusal(spec) or spec

    def clusters(self, problem: Problem, device: Device, config: Any, tiles: int) -> int:
        if problem.k == 0:
            raise IllegalChoiceError("TMA cannot address an empty operand")
        if problem.offsets and problem.ragged_extent == MAX_EXTENT:
            raise IllegalChoiceError("a ragged tensor map cannot name the end of an axis this long")
        if problem["index"]:
            (_, width, a), size = problem.gathered_rows, problem.a.itemsize
            if width * size % FULL_ALIGNMENT or a.row_stride * size > MAX_EXTENT:
                raise IllegalChoiceError("gathered rows must be whole chunks, under 2 GiB apart")
        if problem["wide_out"] and not (problem.out_n % DOT_COLUMNS == 0 and wide_lines_up(problem)):
            raise IllegalChoiceError("further results must be whole boxes, which lie as those of out do")
        return min(tiles, device.sms // config.cluster)

    def piece(self, problem: Problem, device: Device, route: Route) -> Piece:
        if route.spec.fitted:
            fit, tiles = route.geometry.fit, fitted_timing.Tiles.of(route.spec)
            cut = fit.pieces, fit.cluster_k, route.geometry.splits // fit.cluster_k
            return Piece(fitted_timing.work_of(problem, device, tiles, *cut), constants.FITTED)
        tiling = tiling_of(problem, route.choice)
        return Piece(hopper_timing.work_of(problem, device, route, tiling), constants.HOPPER)

    def boxes(self, spec: GemmSpec) -> list[kernel.Box]:
        layout = kernel.SharedLayout(spec)
        return [*layout.a.boxes, *layout.b.boxes, *filter(None, [layout.tma_out_box])]

    def guarantee(self, problem: Problem, native: Guarantee) -> Guarantee:
        bound = (
            "|error| <= (1.1 2^-6 + K u) (|A||B|), u = 2^-23, with subnormals counted as the least normal: "
            "runs of 128 terms are summed with 14 bits"
        )
        return replace(native, bound=bound) if problem.a.dtype in FP8 else native


HOPPER: Final = Hopper()


def _cooperative(*sides: int, swapped: bool = False, **options: Any) -> Choice:
    return Choice(HOPPER, kernel.HopperConfig(*sides, **options), swapped)  # type: ignore[arg-type]


_pingpong = partial(_cooperative, pingpong=True)

# Each entry is a kernel that a user may have to compile, so each is here for a kind of problem that it wins.
_DIVISIBLE: Final = (  # These may also split K.
    _cooperative(128, 256, 2),  # The fewest bytes for each flop.
    _cooperative(128, 128, 2),
    _pingpong(128, 128),
    _pingpong(64, 128),
    _pingpong(64, 64),
)
_WHOLE: Final = (
    _pingpong(128, 192, 2),  # Hides the epilogue.
    _pingpong(128, 192, 2, swapped=True),  # With the next two: other ways to fill the last wave.
    _cooperative(128, 256),
    _cooperative(256, 160, 1, 2),
    _pingpong(128, 128, dynamic=True),  # Bound by stores, which some SMs finish sooner.
    _pingpong(64, 128, 1, 2),  # With the next: one wave, bound by L2.
    _pingpong(64, 64, 2),
)
# For few columns, or swapped, for few rows. A swapped gate needs 64 rows for each half.
_NARROW: Final = tuple(_pingpong(64, n, swapped=swapped) for n in (16, 32) for swapped in (False, True))
_NARROW_GATED: Final = (_pingpong(128, 16, swapped=True), _pingpong(128, 32, swapped=True))
# The ragged axis lies along n, where a group's last tile costs only the columns that it has.
_RAGGED: Final = (
    _pingpong(128, 192, 2, narrowing=16, dynamic=True),
    _cooperative(128, 256, 2, narrowing=16, dynamic=True),
    _cooperative(256, 128, narrowing=16),
    _pingpong(128, 128, narrowing=16),
    _pingpong(128, 64, narrowing=16),
    _pingpong(128, 32),
    _pingpong(128, 16),
    _pingpong(64, 16),
)
_UNEVEN: Final = (
    _pingpong(128, 192, 2, dynamic=True),
    _cooperative(128, 256, 2, dynamic=True),
    _pingpong(128, 128, dynamic=True),
)
_RAGGED_SUM: Final = (*_UNEVEN, _pingpong(128, 128), _pingpong(64, 64))
_LIST: Final = (*_UNEVEN, _pingpong(64, 128, dynamic=True))
# Gathered rows cannot be multicast, so a cluster shares the weights, or a tile is tall enough to need none.
_GATHERING: Final = (
    _pingpong(256, 96, 1, 2, narrowing=16, dynamic=True),
    _cooperative(256, 192, narrowing=16, dynamic=True),
    _pingpong(128, 64, narrowing=16),
)
_GATHERING_SUM: Final = (
    _pingpong(128, 192, 1, 2, dynamic=True),
    _pingpong(192, 128, 1, 2, dynamic=True),
    _cooperative(256, 128, 1, 2, dynamic=True),
    _cooperative(256, 128, dynamic=True),
)
# An epilogue that applies a slope needs the registers that these leave it.
_SLOPING: Final = (_pingpong(128, 160, 2, narrowing=16, dynamic=True), _pingpong(128, 64, narrowing=16))
_SLOPING_GATHERED: Final = (
    _pingpong(192, 96, 1, 2, narrowing=16, dynamic=True),
    _pingpong(256, 80, 1, 2, narrowing=16, dynamic=True),
    _pingpong(128, 64, narrowing=16),
)


def _menu(problem: Problem, device: Device, any_size: bool) -> Iterator[tuple[Choice, bool]]:
    if problem.form in (Form.RAGGED_ROWS, Form.RAGGED_COLUMNS):
        ragged: tuple[Choice, ...] = _GATHERING if problem["index"] else _RAGGED
        if problem["kept"]:
            ragged = _SLOPING_GATHERED if problem["index"] else _SLOPING
        elif problem.written:  # A long epilogue must be hidden.
            ragged = tuple(each for each in ragged if each.config.pingpong)  # type: ignore[attr-defined]
        yield from ((Choice(HOPPER, each.config, problem.form is Form.RAGGED_ROWS), False) for each in ragged)
    elif problem.form is Form.RAGGED_SUM and problem["index"]:
        yield from ((Choice(HOPPER, each.config, swapped=True), False) for each in _GATHERING_SUM)
    elif problem.form is Form.RAGGED_SUM:
        yield from ((choice, not choice.config.dynamic) for choice in _RAGGED_SUM)
    elif problem.form is Form.LIST:
        yield from ((choice, False) for choice in _LIST)
    elif any_size:  # Under autograd, a gate's tile also runs the product without the gate.
        yield from (
            (choice, True) for choice in (*_DIVISIBLE, *_NARROW_GATED, *_NARROW * (not problem.gated))
        )
        yield from ((choice, False) for choice in _WHOLE)
    else:
        yield from ((choice, True) for choice in _DIVISIBLE if _is_filled(problem, device, choice))
        yield from ((choice, False) for choice in _WHOLE if _is_filled(problem, device, choice))
        for choice in _NARROW_GATED if problem.gated else _NARROW:
            if (problem.m if choice.swapped else problem.n) <= _MOST_NARROW_TILES * choice.config.n:
                yield choice, True


def _is_filled(problem: Problem, device: Device, choice: Choice) -> bool:
    """Whether there is work for more than half of a large tile, and for a dynamic schedule to even out."""
    if choice.config.dynamic:
        return count_tiles(problem, choice) >= _LEAST_DYNAMIC_WAVES * device.sms
    rows, columns = choice.tile()
    if choice.config.cluster > 1 and problem.m <= 64:
        return False
    return (rows <= 64 or rows < 2 * problem.m) and (columns <= 128 or columns < 2 * problem.n)


def _for_fp8(choice: Choice) -> Choice:
    """Promoting its sums takes registers, and leaves gaps that a second warpgroup on the tile can fill."""
    config: Any = choice.config
    return replace(choice, config=replace(config, pingpong=False)) if config.m == 128 <= config.n else choice
