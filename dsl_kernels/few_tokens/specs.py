"""What the kernel for a few tokens compiles in, and what it takes at run time. Does not import the DSL."""

from dataclasses import dataclass
from typing import ClassVar, Final, NamedTuple

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.formula import ACTIVATIONS
from dsl_kernels.rows.specs import Extras, ExtraTypes, Indices, Matrix

ACCESS: Final = 16  # bytes that a thread loads at a time
MOST_SLOTS: Final = 64  # for a row of the result: their sums wait in shared memory
MOST_COLUMNS: Final = 2**17  # of the result: a grid's last axis holds fewer than 2^16 blocks


class Tiling(NamedTuple):
    lines: int = (
        8  # columns of an expert's matrix that a block reads, with both halves of a gate: 2, 4, 8 or 16
    )
    warps: int = 8
    unroll: int = 1  # A thread has `lines * unroll` loads of the matrix in flight.
    resident: int = 3  # blocks that must fit an SM's registers together; with 4 they spill
    prefetched: int = 1  # rounds of loads that the second product asks for while the first one ends


@dataclass(frozen=True)
class SlotProducts:
    """out[i] = the sum, in order, of weights[s] * activation(vectors[s // sharing] @ matrices[e] + bias[e]).

    Row i has `slots` consecutive slots s, and e = ids[s]. A slot whose id names no expert reads nothing, and
    adds zero. The layer's first product has a row for each slot and no weights; its second, a row for each
    token and no activation.
    """

    entry: ClassVar = "dsl_kernels.few_tokens.kernel:launch"
    dtype: str  # of the matrices
    vector_dtype: str
    out_dtype: str
    index_dtype: str
    bias_dtype: str | None
    tiling: Tiling
    activation: str | None = None
    weight_dtype: str | None = None
    extras: ExtraTypes = ()  # Their matrices have a row for each expert.

    @property
    def strip(self) -> int:
        return ACCESS // ITEMSIZE[self.dtype]

    @property
    def columns(self) -> int:
        """Of the result, for each block."""
        return self.tiling.lines // ACTIVATIONS[self.activation].halves


class SlotProductsArguments(NamedTuple):
    """Vectors and the matrices' columns are contiguous, and aligned to ACCESS. Strides count elements."""

    vectors: int
    vector_stride: int
    matrices: int
    expert_stride: int
    column_stride: int
    bias: Matrix
    ids: Indices
    weights: int
    out: int
    rows: int
    width: int  # of the result, a multiple of the spec's `columns`
    strips: int  # in a vector
    slots: int  # of a row
    sharing: int  # consecutive rows that have the same vector; 1 if a row has several slots
    part_bits: int  # 2^part_bits warps share each slot's sum
    extras: Extras
