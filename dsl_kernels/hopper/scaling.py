"""Block scales of fp8 operands: what is compiled in, and what comes at run time. Does not import the DSL."""

from math import gcd
from typing import Final, NamedTuple

BLOCK: Final = 128  # A stage's terms, which share a scale; and the lines that share a coarse one.
BATCH: Final = 4  # The stages whose scales are loaded together.
BATCHES: Final = 4  # Those that shared memory holds.


class Scales(NamedTuple):
    """An operand's. Its lines are the rows of the kernel's a, or the columns of its b."""

    dtype: str
    coarse: bool  # They change only every BLOCK lines of a group. A gate's halves start on half a BLOCK.


class Steps(NamedTuple):
    """Where an operand's scales lie. Strides count elements; a block is a power of two each way."""

    batch: int = 0
    line: int = 0
    term: int = 0
    line_shift: int = 0
    term_shift: int = 0


class ScaleSteps(NamedTuple):
    a: Steps
    b: Steps


class StagedScales(NamedTuple):
    """An operand's float32 scales for one stage, half by half: one for every `span` lines of the tile."""

    dtype: str
    span: int
    half: int  # How many each half has.
    halves: int
    start: int  # The place of the first, among the stage's.

    @classmethod
    def of(cls, scales: Scales, lines: int, halves: int, unit: int, start: int) -> "StagedScales":
        """A warpgroup's part of a half starts at a multiple of `unit` lines."""
        span = gcd(BLOCK // halves, unit) if scales.coarse else 1
        return cls(scales.dtype, span, lines // span, halves, start)

    @property
    def end(self) -> int:
        return self.start + self.half * self.halves


def pitch_of(count: int) -> int:
    """The bytes for a stage's scales, such that a batch's stages start in different banks."""
    return 4 * (count + (8 - count) % 32)
