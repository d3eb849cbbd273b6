"""The count of calls by what became of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Final, NamedTuple

ROUTED: Final = "routed to "
SMALL: Final = "too small to gain"

# By function and outcome. Neither holds a size, so it stays small.
TALLY: Final[dict[tuple[str, str], int]] = defaultdict(int)  # quicker than a Counter


class Row(NamedTuple):
    function: str
    calls: int
    is_routed: bool
    reason: str  # or the route


class Report(NamedTuple):
    rows: tuple[Row, ...]

    @staticmethod
    def of(tally: Counter[tuple[str, str]]) -> Report:
        rows = (
            Row(function, calls, outcome.startswith(ROUTED), outcome.removeprefix(ROUTED))
            for (function, outcome), calls in tally.items()
        )
        return Report(tuple(sorted(rows, key=lambda row: (not row.is_routed, -row.calls, row))))

    @property
    def routed(self) -> int:
        return sum(row.calls for row in self.rows if row.is_routed)

    @property
    def declined(self) -> int:
        return sum(row.calls for row in self.rows if not row.is_routed)

    def __repr__(self) -> str:
        width = max((len(row.function) for row in self.rows), default=0)
        lines = (
            f"{calls:>9,}  {function:<{width}}  {ROUTED if is_routed else 'left: '}{reason}"
            for function, calls, is_routed, reason in self.rows
        )
        head = f"gemm-planner routed {self.routed:,} products, and left {self.declined:,} to their library"
        return "\n".join([head, *lines])
