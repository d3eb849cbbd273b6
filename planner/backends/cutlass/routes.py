"""A kernel family, a choice among its configurations, and the launches that a choice comes to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final

from dsl_kernels import gemm, jit, split_sum
from dsl_kernels.hopper.config import part_bytes
from dsl_kernels.hopper.four_bits import PartSteps
from dsl_kernels.hopper.scaling import ScaleSteps
from dsl_kernels.pack import Pack
from dsl_kernels.portable.coded import PartsOfBoth
from dsl_kernels.spec import GemmSpec, Geometry, ListRecord, OperandSpec, TileConfig
from dsl_kernels.split_sum import SplitSumSpec
from planner.backends.base import WORKSPACE_ALIGNMENT, Guarantee
from planner.backends.cost import Piece
from planner.backends.cutlass.orientation import Stack
from planner.model.devices import Device
from planner.model.integers import ceil_div, round_up
from planner.model.problem import MAX_EXTENT, Form, Problem
from schedulers.block import Block
from schedulers.stairs import OPPOSITE, Stairs

BAND_ELEMENTS: Final = 2048  # About the side of the square that one wave of large tiles covers.
_MOST_BLOCKS_PER_SM: Final = 4

Array = tuple[Stack, OperandSpec, Pack | None]  # As the kernel reads it, perhaps from a copy.


class Family(ABC):
    """What differs from one GEMM kernel to another. A method that is given no size may be cached."""

    name: str
    has_one_order = False  # Whether all its configurations add a sum's terms in the same order.
    loads_terms = False  # Whether it has a use for `GemmSpec.lined_up`.

    @abstractmethod
    def configs(self) -> set[Any]:
        """Every one that some problem may be offered."""

    @abstractmethod
    def operand(self, stacks: tuple[Stack, ...], ragged: str | None, may_copy: bool) -> Array:
        """`stacks` has one for each member of a list."""

    @abstractmethod
    def accumulator(self, problem: Problem) -> str: ...

    @abstractmethod
    def finished(self, spec: GemmSpec) -> GemmSpec | str:
        """The spec to compile, or why the kernel cannot be built for it."""

    @abstractmethod
    def clusters(self, problem: Problem, device: Device, config: Any, tiles: int) -> int:
        """How many to launch. Raises IllegalChoiceError where the sizes rule the kernel out."""

    @abstractmethod
    def piece(self, problem: Problem, device: Device, route: Route) -> Piece:
        """The GEMM's work."""

    def resident(self, config: Any) -> int:
        """The blocks that an SM's registers hold."""
        return 1

    def launcher(self, spec: GemmSpec, function: Callable[..., None]) -> Callable[..., None]:
        """The loaded kernel as a function of a geometry and a runner's arguments."""
        return function

    def boxes(self, spec: GemmSpec) -> list[Any]:
        """Those of the tensor maps that a list's records hold, for a, b and the result."""
        return []

    def guarantee(self, problem: Problem, native: Guarantee) -> Guarantee:
        return native


@dataclass(frozen=True, slots=True)
class Choice:
    family: Family
    config: TileConfig
    swapped: bool = False  # The kernel computes the transposed product: wgmma's n can be small, its m cannot.
    splits: int = 1
    pieces: int = 0  # If not 0, the tiles are fitted: the kernel's columns are cut into at least this many.
    in_cluster: bool = False  # The parts of a fitted tile meet there, and not in scratch.

    def __str__(self) -> str:
        words = [
            str(self.config),
            *["swapped"] * self.swapped,
            *[f"pieces {self.pieces}"] * bool(self.pieces),
        ]
        how = ("cluster-k" if self.in_cluster else "stream-k") if self.pieces else "split"
        return " ".join(words + [f"{how} {self.splits}"] * (self.splits > 1))

    @property
    def streams(self) -> bool:
        """Whether the last wave's tiles are split, with their parts passed through scratch."""
        return self.pieces > 0 and self.splits > 1 and not self.in_cluster

    def count_pieces(self, columns: int) -> int:
        return max(self.pieces, ceil_div(columns, self.config.n * self.config.cluster_n))

    def tile(self) -> tuple[int, int]:
        """The rows of a and the columns of b that one cluster multiplies."""
        m, n = self.config.m * self.config.cluster_m, self.config.n * self.config.cluster_n
        return (n, m) if self.swapped else (m, n)


class IllegalChoiceError(Exception):
    """The choice cannot run this problem."""


@dataclass(frozen=True, slots=True)
class Finish:
    """The second kernel of a split product."""

    spec: SplitSumSpec
    geometry: Geometry
    parts_bytes: int


@dataclass(frozen=True, slots=True)
class Route:
    """What one call launches, in order: copies of the kernel's a and b, the GEMM, the sum of its parts."""

    choice: Choice
    packs: tuple[Pack | None, Pack | None]
    spec: GemmSpec
    geometry: Geometry
    finish: Finish | None
    sm_limit: int
    scales: ScaleSteps | PartSteps | PartsOfBoth | None = None
    part_packs: tuple[tuple[str, Pack], ...] = ()  # Copies of RARE operands, by name.

    def reporting_overflow(self, address: int) -> Route:
        finish = self.finish and replace(
            self.finish, geometry=self.finish.geometry._replace(overflow=address)
        )
        return replace(self, geometry=self.geometry._replace(overflow=address), finish=finish)

    def workspace(self) -> tuple[dict[str, int], int]:
        """Where each piece of scratch starts, and the total. A list's counter is sent with its table."""
        sizes = {
            "table": 8 * ListRecord.WORDS * self.geometry.batches if self.spec.form == "list" else 0,
            "counter": 4 * self.choice.config.dynamic + self.choice.streams * self._streamed_bytes(),
            "a": self.packs[0].nbytes if self.packs[0] else 0,
            "b": self.packs[1].nbytes if self.packs[1] else 0,
            "parts": self.finish.parts_bytes if self.finish else 0,
            **{name: pack.nbytes for name, pack in self.part_packs},
        }
        starts, total = {}, 0
        for name, size in sizes.items():
            starts[name] = total
            total += round_up(size, WORKSPACE_ALIGNMENT)
        return starts, total

    def _streamed_bytes(self) -> int:
        return self.geometry.blocks * part_bytes(self.choice.config)

    @property
    def copies(self) -> list[Pack]:
        return [*filter(None, self.packs), *(pack for _, pack in self.part_packs)]

    def kernels(self, arch: str) -> list[jit.Kernel]:
        finish = [split_sum.kernel(self.finish.spec, arch)] if self.finish else []
        packs = [pack.kernel(arch, self.sm_limit) for pack in self.copies]
        return [*packs, gemm.kernel(self.spec, arch), *finish]


def most_tiles(device: Device) -> int:
    """A block counts tiles in int32, and its count runs past the last by up to the number of blocks."""
    return MAX_EXTENT - _MOST_BLOCKS_PER_SM * device.total_sms


def stairs_of(problem: Problem, choice: Choice) -> Stairs | None:
    """None unless there is a triangle, and the choice's tiles can be laid over it."""
    (height, width), sides, triangle = choice.tile(), (problem.m, problem.n), problem.triangle
    if choice.swapped:
        height, width, sides, triangle = width, height, sides[::-1], OPPOSITE[triangle]
    if not triangle or choice.pieces or height % width:
        return None
    return Stairs(triangle, Block(height, width, 0), *sides)


def count_tiles(problem: Problem, choice: Choice) -> int:
    """The clusters' tiles before splitting. Where offsets decide, the most that there can be."""
    rows, columns = choice.tile()
    if problem.form is Form.LIST:
        return sum(count_tiles(member, choice) for member in problem.members)
    if problem.triangle and (stairs := stairs_of(problem, choice)):
        return problem.batch[-1] * stairs.tiles
    down, across = ceil_div(problem.m, rows), ceil_div(problem.n, columns)
    if choice.pieces:
        rows, columns = (across, problem.m) if choice.swapped else (down, problem.n)
        return problem.batch[-1] * rows * choice.count_pieces(columns)
    # Each group, and each range that no group owns, may end in a tile that is not full.
    if problem.form is Form.RAGGED_ROWS:
        return min(down + problem.groups + 1, problem.m) * across
    if problem.form is Form.RAGGED_COLUMNS:
        return down * min(across + problem.groups + 1, problem.n)
    return problem.batch[-1] * problem.groups * down * across
