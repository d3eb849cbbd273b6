"""Operations on a batch of variable-length sequences, under FBGEMM's names.

A batch is one array of rows and B + 1 `offsets`, which always count rows. Sequence i has the n_i rows x_i.
"Blocks" are the n_i x n_i matrices, row-major, one after another in a flat array; `y_offsets=` makes them
rectangular. What no sequence owns is zero in every result. Where a result's size depends on device offsets,
`total=` or `out=` avoids reading them back.
"""

from planner.api.jagged import (
    array_jagged_bmm_jagged_out,
    dense_jagged_cat_jagged_out,
    dense_to_jagged,
    jagged2_softmax,
    jagged2_to_padded_dense,
    jagged_dense_bmm,
    jagged_dense_elementwise_add,
    jagged_dense_elementwise_mul_jagged_out,
    jagged_dense_flash_attention,
    jagged_flash_attention_basic,
    jagged_jagged_bmm,
    jagged_jagged_bmm_jagged_out,
    jagged_self_substraction_jagged_out,
    jagged_softmax,
    jagged_to_padded_dense,
    multi_head_jagged_flash_attention,
)

__all__ = [
    "array_jagged_bmm_jagged_out",
    "dense_jagged_cat_jagged_out",
    "dense_to_jagged",
    "jagged2_softmax",
    "jagged2_to_padded_dense",
    "jagged_dense_bmm",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_mul_jagged_out",
    "jagged_dense_flash_attention",
    "jagged_flash_attention_basic",
    "jagged_jagged_bmm",
    "jagged_jagged_bmm_jagged_out",
    "jagged_self_substraction_jagged_out",
    "jagged_softmax",
    "jagged_to_padded_dense",
    "multi_head_jagged_flash_attention",
]
