"""What the device schedulers and their models share. Does not import the DSL."""

from typing import Final, NamedTuple

UNOWNED: Final = -1
"""The group of rows or columns that no group owns. The kernel writes zeros there."""

DONE: Final = -2
"""The group of an index past the last tile."""

WHOLE: Final = -1
"""The split of a fitted tile that sums all its terms, where others sum a part."""


class Block(NamedTuple):
    """The most rows and columns that one cluster computes at a time, and its step along K."""

    m: int
    n: int
    k: int
