"""Quantised operands on the host, and what is refused."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import planner
from planner import InvalidProblemError, Quantized, Spec, UnsupportedError
from tests.contracts.quantized import QuantizedContract, assert_product, fp8_blocks, mxfp4, normal, same
from tests.support.arrays import Layout, library_named
from tests.support.quantized import E8M0, Sample

BYTES, ONES = np.zeros((4, 8), np.uint8), np.ones((4, 2), np.float32)
Q = Quantized(BYTES, ONES, block=(1, 4), dtype="int8")


class TestOnTheHost(QuantizedContract):
    @pytest.fixture(params=["numpy", "torch-cpu"])
    def library(self, request):
        return library_named(request.param)


def test_arrays_of_their_own_type_need_no_names():
    sample = mxfp4((4, 64))
    q = sample.on("torch-cpu")
    typed = Quantized(
        q.values.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e8m0fnu), block=(1, 32)
    )
    same(typed.dequantize().numpy(), sample.elements(np.float32))
    values, scale = np.array([[1.5, -448]], ml_dtypes.float8_e4m3fn), np.array(4, ml_dtypes.float8_e8m0fnu)
    assert Quantized(values, scale, block=(None, None)).dequantize().tolist() == [[6, -1792]]


def test_reversed_and_byte_swapped_arrays():
    sample, x = Sample.drawn((6, 10), "int4", (4, 3)), normal((2, 10), "float32")
    q = sample.on("numpy", *[Layout("rows", "reversed")] * 2)
    q = pickle.loads(pickle.dumps(q)), Quantized(q.values, q.scales.astype(">f4"), block=(4, 3), dtype="int4")
    for each in q:
        same(each.dequantize(), sample.elements(np.float32))
        assert_product(planner.matmul(x, each.T), x, sample.elements().T, "float32")


def test_the_other_ragged_forms_and_a_vector():
    a, b, x = (
        Sample.drawn((2, 6, 10), "int4", (4, 3)),
        Sample.drawn((10, 7), "int8", (3, 2)),
        normal((10, 7), "float32"),
    )
    found = planner.grouped_matmul(a.on("numpy"), x, [0, 4, 7])
    assert_product(found[:, 4:], a.elements()[1], x[:, 4:], "float32")
    found = planner.grouped_matmul(x.T, b.on("numpy"), [0, 4, 10])
    assert_product(found[1], x.T[:, 4:], b.elements()[4:], "float32")
    assert_product(planner.matmul(a.on("numpy"), x[:, 0]), a.elements(), x[:, 0], "float32")


def test_the_host_expands_one_expert_at_a_time():
    q, x = fp8_blocks((32, 128, 256)).on("numpy"), normal((32, 256), "float32")
    planner.grouped_matmul(x, q.mT, range(33))
    tracemalloc.start()
    planner.grouped_matmul(x, q.mT, range(33))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * q.values.nbytes


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dtype": None}, "values are bytes, so dtype must say of what"),
        ({"dtype": "int3"}, "dtype is 'int3'"),
        ({"values": BYTES.astype(np.int8), "dtype": "int4"}, "values are int8 and dtype is int4"),
        ({"values": BYTES.astype(np.float32), "dtype": None}, "type of values is float32"),
        ({"values": BYTES.astype(ml_dtypes.int4), "dtype": None}, "one to a byte"),
        ({"values": BYTES[0]}, "at least two axes"),
        ({"values": BYTES.tolist()}, "values is a list"),
        ({"values": np.ma.array(BYTES)}, "MaskedArray"),
        ({"scales": ONES.astype(np.uint8)}, f"scale_dtype must say of what: {E8M0}, float8_e4m3fn"),
        ({"scales": ONES.astype(np.int32)}, "type of scales is int32"),
        ({"scale_dtype": E8M0}, "scales are float32 and scale_dtype is"),
        ({"scales": ONES.T}, r"scales has shape \(2, 4\).* needs \(4, 2\)"),
        ({"block": 4}, "block is 4"),
        ({"block": (0, 4)}, "positive integer"),
        ({"block": (1, 4.0)}, "positive integer"),
        ({"shape": (4, 7)}, r"shape is \(4, 7\)"),
        ({"zero_points": ONES[0]}, "zero_points has shape"),
        ({"zero_points": float("nan")}, "finite"),
        ({"tensor_scale": np.ones(8)}, r"tensor_scale has shape \(8,\)"),
        ({"tensor_scale": np.ones((4, 8))}, "tensor_scale has shape"),
        ({"tensor_scale": "2"}, "tensor_scale is a str"),
    ],
)
def test_bad_parts_are_refused(changes, words):
    with pytest.raises(InvalidProblemError, match=words):
        Quantized(**{"values": BYTES, "scales": ONES, "block": (1, 4), "dtype": "int8", **changes})


def _with(**changes):
    return Quantized(**{"values": BYTES, "scales": ONES, "block": (1, 4), "dtype": "int8", **changes})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Q[0], "only the axes before the last two"),
        (lambda: Quantized.stack([Q]).T, "use .mT"),
        (lambda: Q.dequantize("int8"), "dtype is int8"),
        (lambda: _with(scales=torch.ones(4, 2)).dequantize(), "one library"),
        (lambda: _with(values=Spec((4, 8), "uint8")).dequantize(), "values is a Spec"),
        (lambda: Quantized.stack([]), "one or more"),
        (lambda: Quantized.stack([Q, Q.T]), "must be equal"),
        (lambda: Quantized.concatenate([Q, _with(dtype="uint8")]), "must agree in types"),
        (lambda: Quantized.concatenate([Q, _with(block=(1, 5))]), "must agree in types, blocks"),
        (lambda: Quantized.concatenate([_with(dtype="int4", block=(1, 8), shape=(4, 15)).T] * 2), "in pairs"),
        (lambda: planner.quantize(BYTES, "int8", block=(1, 4)), "x is uint8"),
        (lambda: planner.quantize(ONES, "float16", block=(1, 4)), "dtype is float16"),
        (lambda: planner.matmul(BYTES, Q.T), "a is uint8; beside a quantised operand"),
        (lambda: planner.matmul(ONES, Q), "summed axes, of 2 and 4"),
        (lambda: planner.matmul(torch.ones(2, 4), Q), "one library"),
        (lambda: planner.matmul(ONES.T, _with(scales=Spec((4, 2), "float32"))), "b_scales is a Spec"),
        (
            lambda: planner.plan(ONES.T, Q)(ONES.T, _with(block=(1, 5))),
            r"\(1, 5\).*the plan is for.*\(1, 4\)",
        ),
        (lambda: planner.plan(ONES.T, Q)(ONES.T, Q.dequantize()), "b is an array; the plan is for"),
        (lambda: planner.plan(ONES.T, Q)(ONES.T, _with(zero_points=ONES)), "b_zero_points is an array"),
    ],
)
def test_bad_calls_are_refused(call, words):
    with pytest.raises(InvalidProblemError, match=words):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: planner.grouped_matmul([ONES.T], [Q]),
        lambda: planner.grouped_matmul([ONES.T], Q),
        lambda: planner.matmul(ONES, ONES.T @ BYTES.astype(np.float32), c=Q),
    ],
)
def test_other_places_take_no_quantised_operand(call):
    with pytest.raises((UnsupportedError, InvalidProblemError), match="Quantized"):
        call()
