"""A triangle of the result, and the tiles that meet it. Works on any kind of integer, and imports no DSL."""

from collections.abc import Callable
from typing import Any, Final

from schedulers.block import Block

OPPOSITE: Final[dict[str | None, str | None]] = {"lower": "upper", "upper": "lower", None: None}


def is_within(triangle: str, row: Any, col: Any) -> Any:
    """The diagonal belongs to both triangles."""
    return col <= row if triangle == "lower" else row <= col


class Stairs:
    """The rows of tiles that meet a triangle, from the shortest to the longest. No side may be empty.

    Each has `rise` tiles more than the one before, until it has all `columns`. So a tile's height must be a
    multiple of its width. The lower triangle's are counted from the top left, and the upper's from the
    bottom right. `m` and `n` leave out the rows or columns that lie wholly outside.
    """

    def __init__(self, triangle: str, block: Block, m: Any, n: Any, least: Callable[..., Any] = min) -> None:
        self._least, self.rise = least, block.m // block.n
        self.m, self.n = (m, least(m, n)) if triangle == "lower" else (least(m, n), n)
        self.rows, self.columns = (self.m - 1) // block.m + 1, (self.n - 1) // block.n + 1
        self._shortest = self.columns - (self.rows - 1) * self.rise if triangle == "upper" else self.rise
        self._rising = (self.columns + self.rise - self._shortest) // self.rise
        self.tiles = self.before(self.rows)

    def length(self, row: Any) -> Any:
        return self._least(self.columns, self._least(row, self._rising) * self.rise + self._shortest)

    def before(self, row: Any) -> Any:
        """The tiles of all earlier rows."""
        rising = self._least(row, self._rising)
        steps = (rising * rising - rising) // 2
        return rising * self._shortest + steps * self.rise + (row - rising) * self.columns
