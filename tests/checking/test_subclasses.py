"""A NumPy array that means more than its memory holds is refused, as any argument of any function."""

import numpy as np
import pytest
import torch

import planner
from planner import jagged

ROWS, STACK, LINE = np.ones((4, 4)), np.ones((2, 4, 4)), np.ones(4)
OFFSETS, INDICES, BLOCKS = np.array([0, 2, 4]), np.array([0, 1, 2, 3]), np.ones(8)
TERMS = {"c": ROWS, "bias": LINE, "alpha": LINE, "row_scale": LINE, "beta": np.array(2.0), "out": ROWS}
BAG = {"weight": ROWS, "indices": INDICES, "offsets": OFFSETS[:2], "per_sample_weights": LINE}
EXPERTS = {"w_in": STACK, "w_out": STACK, "bias_in": STACK[:, 0], "bias_out": STACK[:, 0], "activation": None}
ATTENTION = {"q": ROWS, "v": ROWS, "offsets": OFFSETS}


def run_plan(**arguments):
    return planner.plan(ROWS, ROWS)(**arguments)


def einsum(a, b, out):
    return planner.einsum("ij,jk", a, b, out=out)


def listed(a, b, out):
    return planner.grouped_matmul([ROWS, a], [ROWS, b], out=[ROWS.copy(), out])


def with_gradients(offsets):
    return planner.grouped_matmul(torch.ones(4, 4, requires_grad=True), torch.ones(2, 4, 4), offsets)


def jagged_with_gradients(offsets):
    return jagged.jagged_softmax(torch.ones(4, 4, requires_grad=True), offsets)


CALLS = {
    planner.matmul: {"a": ROWS, "b": ROWS, **TERMS},
    planner.plan: {"a": ROWS, "b": ROWS, **TERMS},
    planner.grouped_matmul: {"a": ROWS, "b": STACK, "offsets": OFFSETS, **TERMS},
    planner.plan_grouped: {"a": ROWS, "b": STACK, "ends": OFFSETS[1:], **TERMS},
    run_plan: {"a": ROWS, "b": ROWS, "out": ROWS, "workspace": ROWS},
    listed: {"a": ROWS, "b": ROWS, "out": ROWS},
    with_gradients: {"offsets": OFFSETS},
    jagged_with_gradients: {"offsets": OFFSETS},
    einsum: {"a": ROWS, "b": ROWS, "out": ROWS},
    planner.tensordot: {"a": ROWS, "b": ROWS, "axes": 1, "out": ROWS},
    planner.prepare: {"x": ROWS, "side": "a"},
    planner.embedding: {"weight": ROWS, "indices": INDICES},
    planner.embedding_backward: {"grad": ROWS, "weight": ROWS, "indices": INDICES},
    planner.embedding_bag: BAG,
    planner.embedding_bag_backward: {"grad": ROWS[:2], **BAG},
    planner.moe: {"x": ROWS, "expert_ids": INDICES[:, None] % 2, "expert_weights": ROWS[:, :1], **EXPERTS},
    jagged.jagged_dense_bmm: {"x": ROWS, "y": STACK, "offsets": OFFSETS},
    jagged.jagged_jagged_bmm: {"x": ROWS, "y": ROWS, "offsets": OFFSETS},
    jagged.jagged_jagged_bmm_jagged_out: {
        "x": ROWS,
        "y": ROWS,
        "offsets": OFFSETS,
        "y_offsets": OFFSETS,
        "out": BLOCKS,
    },
    jagged.array_jagged_bmm_jagged_out: {"blocks": BLOCKS, "y": ROWS, "offsets": OFFSETS},
    jagged.jagged_softmax: {"x": ROWS, "offsets": OFFSETS},
    jagged.jagged2_softmax: {"blocks": BLOCKS, "offsets": OFFSETS},
    jagged.jagged_to_padded_dense: {"x": ROWS, "offsets": OFFSETS, "max_length": 2},
    jagged.dense_to_jagged: {"dense": STACK, "offsets": OFFSETS, "out": ROWS},
    jagged.jagged2_to_padded_dense: {"blocks": BLOCKS, "offsets": OFFSETS, "max_length": 2},
    jagged.jagged_dense_elementwise_add: {"x": ROWS, "offsets": OFFSETS, "y": STACK},
    jagged.jagged_dense_elementwise_mul_jagged_out: {"blocks": BLOCKS, "y": ROWS, "offsets": OFFSETS},
    jagged.dense_jagged_cat_jagged_out: {"a": LINE[:2], "b": LINE, "offsets": OFFSETS},
    jagged.jagged_self_substraction_jagged_out: {"a": LINE, "offsets": OFFSETS, "out": LINE[:2]},
    jagged.jagged_flash_attention_basic: {"k": ROWS, "max_seq_len": 2, **ATTENTION},
    jagged.jagged_dense_flash_attention: {"k": STACK, "attn_bias": STACK, **ATTENTION},
    jagged.multi_head_jagged_flash_attention: {
        **dict.fromkeys("qkv", STACK),
        "offsets": OFFSETS,
        "max_seq_len": 2,
    },
    planner.quantize: {"x": ROWS, "dtype": "int8", "block": (1, 2)},
}


class Metres(np.ndarray):
    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


class Tagged(np.ndarray):
    pass


def test_every_public_function_is_in_the_table():
    functions = [getattr(module, name) for module in (planner, jagged) for name in module.__all__]
    taking_arrays = {f for f in functions if getattr(getattr(f, "__code__", None), "co_varnames", ())}
    assert {function.__name__ for function in taking_arrays - set(CALLS)} <= {
        "accelerate",
        "synchronize",
        "einsum",
    }


@pytest.mark.parametrize("kind", [np.ma.MaskedArray, np.matrix, Metres], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_every_argument_of_every_function(function, kind):
    given = CALLS[function]
    plain = {name: value.copy() for name, value in given.items() if isinstance(value, np.ndarray)}
    function(**given | plain)
    for name, array in plain.items():
        if kind is not np.matrix or array.ndim == 2:
            with pytest.raises(planner.InvalidProblemError, match=f"is a {kind.__name__}, whose own meaning"):
                function(**given | plain | {name: array.view(kind)})


def test_a_copy_does_not_lose_the_mask():
    with pytest.raises(planner.InvalidProblemError, match=r"b is a MaskedArray.*filled"):
        planner.matmul(ROWS, np.ma.array(ROWS.astype(">f8"), mask=np.eye(4)))


def test_subclasses_that_compute_as_ndarray_does_are_taken(tmp_path):
    mapped = np.memmap(tmp_path / "out", "float64", "w+", shape=(4, 4))
    assert planner.matmul(ROWS.view(Tagged), ROWS, out=mapped) is mapped
    assert (planner.matmul(mapped, mapped) == 64).all()
