"""The tiny kernel's configurations, and which thread computes which results. Does not import the DSL."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Final

from dsl_kernels.elements import COMPLEX, ELEMENTS, ITEMSIZE
from dsl_kernels.spec import TileConfig

LONGEST_SIDE: Final = 32
THREADS: Final = 128


@dataclass(frozen=True, kw_only=True)
class TinyConfig(TileConfig):
    """A thread computes `turns` patches of `rows` x `cols` results together, `depth` terms at a time."""

    m: int = LONGEST_SIDE
    n: int = LONGEST_SIDE
    rows: int
    cols: int
    turns: int = 1
    depth: int = 4
    resident: int  # The blocks whose registers must fit one SM together.

    entry: ClassVar = "dsl_kernels.tiny.kernel:launch"

    def __str__(self) -> str:
        return f"tiny {self.rows}x{self.cols}"


@dataclass(frozen=True, kw_only=True)
class ComplexConfig(TinyConfig):
    entry: ClassVar = "dsl_kernels.tiny.kernel:launch_complex"


def configs(dtype: str) -> tuple[TinyConfig, ...]:
    """A small patch, a middling one and a large one."""
    kind, size = ComplexConfig if dtype in COMPLEX else TinyConfig, ITEMSIZE[ELEMENTS[dtype].accumulator]
    small, middling, large = {4: (8, 7, 4), 8: (6, 5, 3), 16: (7, 3, 3)}[size]
    return (
        kind(rows=1, cols=1, turns=2 if size < 16 else 1, resident=small),
        kind(rows=4, cols=1, resident=middling),
        kind(rows=8 if size < 16 else 4, cols=2, resident=large),
    )


class Walk:
    """One thread's patches, over Python's integers or the DSL's unsigned ones.

    A matrix has `down` x `across` patches. That at (line, place) has the rows line, line + down... and the
    columns place, place + across..., so neighbouring threads read and write neighbouring elements. A thread
    keeps its place and steps over a whole number of lines, which takes no division.
    """

    def __init__(
        self,
        config: TinyConfig,
        m: Any,
        n: Any,
        batches: Any,
        thread: Any,
        threads: Any,
        select: Callable[..., Any],
    ) -> None:
        self._select = select
        self.down, self.across = (m - 1) // config.rows + 1, (n - 1) // config.cols + 1
        lines, line = threads // self.across, thread // self.across
        self.place = thread % self.across
        self._step = lines // self.down, lines % self.down
        # The threads past the last whole line have no work.
        self.start = select(line < lines, line // self.down, batches), line % self.down

    def after(self, entry: Any, line: Any) -> tuple[Any, Any]:
        """The next batch entry and line."""
        entry, line = entry + self._step[0], line + self._step[1]
        wraps = line >= self.down
        return self._select(wraps, entry + 1, entry), self._select(wraps, line - self.down, line)
