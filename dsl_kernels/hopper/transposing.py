"""The shared memory in which a quantising store transposes, and when it can. Does not import the DSL."""

from typing import Final, NamedTuple

from dsl_kernels.quantized.specs import TOKEN_BLOCK, TOKEN_LANES
from dsl_kernels.spec import EpilogueSpec, GemmSpec, OperandSpec

_LINE_BYTES: Final = TOKEN_BLOCK  # Half of a token's block, in 16 bits.
_SKEW: Final = 16  # A token's lanes read both halves at once, and so meet different banks.
_GROUP_ROWS: Final = 64  # The tokens of a warpgroup, where they lie along m.


class Transposing(NamedTuple):
    """A team has two halves, each with a line for every token. It takes the place of the store's buffers."""

    team: int  # The warpgroups that have one block between them.
    tokens: int  # Of the tile, at a time.

    @property
    def step(self) -> int:
        """The tokens that the team's lanes quantise at a time."""
        return 128 * self.team // TOKEN_LANES

    @property
    def half_bytes(self) -> int:
        return self.tokens * _LINE_BYTES + _SKEW

    @staticmethod
    def least_bytes(epilogue: EpilogueSpec) -> int:
        tokens = 32 if epilogue.transposed else _GROUP_ROWS
        return 4 * Transposing(1, tokens).half_bytes * epilogue.quantises

    @classmethod
    def of(cls, epilogue: EpilogueSpec, group_rows: int, columns: int, room: int) -> "Transposing | None":
        if not epilogue.quantises:
            return None
        if not epilogue.transposed:
            return cls(1, _GROUP_ROWS)
        team = 2 if group_rows // epilogue.halves_m < TOKEN_BLOCK else 1
        step = cls(team, 0).step
        fitting = (room * team // 4 - _SKEW) // _LINE_BYTES // step
        return cls(team, min(fitting, -(-columns // step)) * step)


def refusal_to_quantise(spec: GemmSpec, rows: int, columns: int, is_scaled: bool) -> str | None:
    """`rows` and `columns` are those of a tile's result."""
    config, is_swapped = spec.config, spec.epilogue.transposed
    if not is_scaled or spec.form != ("ragged_n" if is_swapped else "ragged_m"):
        return "only ragged rows with scales are quantised as they are stored"
    if spec.out != OperandSpec("uint8", "m" if is_swapped else "n") or len(spec.epilogue.written) > 1:
        return "codes are bytes in whole, aligned strips, with no result but their scales beside them"
    if not is_swapped and (config.narrowing or getattr(config, "group_rows", 0) != _GROUP_ROWS):
        return "with tokens along m, a warpgroup must have one wgmma's, and every column"
    return "a tile must hold whole blocks" if (rows if is_swapped else columns) % TOKEN_BLOCK else None
