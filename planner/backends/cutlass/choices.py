"""The ways to run a problem that are worth weighing: kernel family, tile, operand order and split."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import Final

from dsl_kernels.elements import BYTE_INTEGERS, FP8, exact_integer_depth
from dsl_kernels.hopper import config as hopper
from dsl_kernels.hopper.config import HopperConfig
from dsl_kernels.portable import config as portable
from dsl_kernels.portable.config import PortableConfig
from planner.devices import Device
from planner.problem import Form, Problem

_LEAST_STAGES_IN_A_SPLIT: Final = 4


@dataclass(frozen=True, slots=True)
class Choice:
    config: HopperConfig | PortableConfig
    swapped: bool = (
        False  # The kernel computes the transposed product. wgmma's n can be as small as 8; its m is 64.
    )
    splits: int = 1

    def __str__(self) -> str:
        tile = str(self.config) if isinstance(self.config, HopperConfig) else self.config.label
        return tile + " swapped" * self.swapped + f" split {self.splits}" * (self.splits > 1)

    def tile(self) -> tuple[int, int]:
        """The rows of a and the columns of b that one cluster multiplies."""
        m, n = self.config.m, self.config.n
        if isinstance(self.config, HopperConfig):
            m, n = m * self.config.cluster_m, n * self.config.cluster_n
        return (n, m) if self.swapped else (m, n)

    @property
    def cluster(self) -> int:
        return self.config.cluster if isinstance(self.config, HopperConfig) else 1


def _pingpong(m: int, n: int, cluster_m: int = 1, cluster_n: int = 1, **options: int) -> HopperConfig:
    return HopperConfig(
        m, n, cluster_m, cluster_n, True, options.get("narrowing", 0), bool(options.get("dynamic"))
    )


_LARGE: Final = (
    HopperConfig(128, 256, 2),
    HopperConfig(128, 256),
    HopperConfig(256, 128, 1, 2),
    _pingpong(128, 192, 2),
    _pingpong(128, 128, 2),
    _pingpong(128, 128),
)
_SMALL: Final = (HopperConfig(128, 128), HopperConfig(128, 64), _pingpong(64, 128), _pingpong(64, 64))
_FEW_ROWS: Final = (_pingpong(64, 16), _pingpong(64, 32), _pingpong(128, 16), _pingpong(128, 64))
# The ragged axis lies along n, where a group's last tile costs only the columns that it has.
_RAGGED: Final = (
    _pingpong(128, 192, 2, narrowing=16, dynamic=True),
    HopperConfig(128, 256, 2, narrowing=16, dynamic=True),
    HopperConfig(256, 128, narrowing=16),
    _pingpong(128, 128, narrowing=16),
    _pingpong(128, 64, narrowing=16),
    _pingpong(128, 16),
)
_UNEVEN: Final = (
    _pingpong(128, 192, 2, dynamic=True),
    HopperConfig(128, 256, 2, dynamic=True),
    HopperConfig(128, 256, dynamic=True),
    _pingpong(128, 128, dynamic=True),
    _pingpong(128, 128),
    _pingpong(64, 64),
)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    """Some may prove illegal. Those of the portable kernel never do."""
    for whole in _tilings(problem, device):
        if whole.cluster <= device.sms:
            for splits in _splits(problem, device, whole):
                yield Choice(whole.config, whole.swapped, splits)


def count_tiles(problem: Problem, choice: Choice) -> int:
    """The clusters' tiles before splitting. Where offsets decide, the most that there can be."""
    rows, columns = choice.tile()
    if problem.form is Form.LIST:
        return sum(count_tiles(member, choice) for member in problem.members)
    down, across = -(-problem.m // rows), -(-problem.n // columns)
    # Each group, and each range that no group owns, may end in a tile that is not full.
    if problem.form is Form.RAGGED_ROWS:
        return min(down + problem.groups + 1, problem.m) * across
    if problem.form is Form.RAGGED_COLUMNS:
        return down * min(across + problem.groups + 1, problem.n)
    return problem.batch[-1] * problem.groups * down * across


def can_split(problem: Problem) -> bool:
    return problem.form in (Form.DENSE, Form.RAGGED_SUM)


def least_splits(problem: Problem) -> int:
    """The parts that an integer sum needs, so that none can overflow int32."""
    if problem.a.dtype not in BYTE_INTEGERS or problem.k <= (
        depth := exact_integer_depth(problem.a.dtype, problem.b.dtype)
    ):
        return 1
    return ceil(_count_stages(problem) / (depth // hopper.LINE_BYTES))


def _count_stages(problem: Problem) -> int:
    return -(-problem.k * problem.a.itemsize // hopper.LINE_BYTES)


def _tilings(problem: Problem, device: Device) -> Iterator[Choice]:
    tf32 = problem.precision == "tf32"
    if device.capability == (9, 0) and hopper.multiplies(problem.a.dtype, tf32):
        yield from _hopper_tilings(problem)
    yield from map(Choice, portable.configs(problem.a.dtype, tf32))


def _hopper_tilings(problem: Problem) -> Iterator[Choice]:
    if problem.form is Form.DENSE:
        yield from map(Choice, _LARGE + _SMALL)
        if problem.m <= max(config.n for config in _FEW_ROWS):
            yield from (Choice(config, swapped=True) for config in _FEW_ROWS)
    elif problem.form in (Form.RAGGED_ROWS, Form.RAGGED_COLUMNS):
        yield from (Choice(config, swapped=problem.form is Form.RAGGED_ROWS) for config in _RAGGED)
    else:
        yield from map(Choice, _UNEVEN)
        if problem.a.dtype in FP8:
            yield Choice(HopperConfig(256, 128, dynamic=True))


def _splits(problem: Problem, device: Device, choice: Choice) -> list[int]:
    least = least_splits(problem)
    if not can_split(problem):
        return [least]
    room = device.sms // choice.cluster // count_tiles(problem, choice)
    filling = min(room, _count_stages(problem) // problem.groups // _LEAST_STAGES_IN_A_SPLIT)
    return sorted({least, max(least, filling)})
