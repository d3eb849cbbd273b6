"""The jagged functions on the host, what they refuse, and their kernels' PTX."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

from dsl_kernels import jit
from dsl_kernels.jagged import specs
from planner import InvalidProblemError, UnsupportedError, jagged
from planner.ops.device_rows import DeviceRows
from tests.contracts.jagged import (
    JaggedContract,
    inputs_of,
    verify,
    verify_heads,
    verify_mixed_attention,
    verify_named,
    verify_rectangular,
)
from tests.support.arrays import library_named
from tests.support.jagged_functions import NAMES, RECTANGULAR, TILED, edges_of, function_for, multi_head
from tests.support.pretended_tensors import pretended_tensors


@pytest.fixture
def library():
    return library_named("torch-cpu")


class TestContract(JaggedContract):
    pass


@pytest.mark.parametrize("name", NAMES)
def test_numpy(name):
    verify_named(library_named("numpy"), name, "bfloat16", (300, 0, 5), d=8, n=3)


@pytest.mark.parametrize(
    "dtypes", [("float16", "bfloat16", "float16"), ("float32", "float8_e4m3fn", "float64")], ids=str
)
def test_numpy_attention_of_different_types(dtypes):
    verify_mixed_attention(library_named("numpy"), dtypes)


def test_attention_of_different_types_compiles_into_one_graph():
    function, offsets, (q, k, v, bias) = _small("dense_attention")
    arrays = [q.detach().bfloat16().requires_grad_(), k.detach().float().requires_grad_(), v, bias]
    compiled = torch.compile(function.call, backend="aot_eager", fullgraph=True)
    results = [call(offsets, *arrays) for call in (function.call, compiled)]
    eager, traced = ([out, *torch.autograd.grad(out.sum(), arrays)] for out in results)
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)


def test_numpy_rectangles_and_heads():
    verify_heads(library_named("numpy"), 2, (9, 0, 5), 7)
    for name in RECTANGULAR:
        verify_rectangular(library_named("numpy"), name, (9, 0, 5), (2, 3, 7))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_heads_in_other_types(library, dtype):
    function = multi_head(2, 20, 5, 3, 7)
    verify(library, function, edges_of((9, 0, 5)), inputs_of(function, dtype))


@pytest.mark.parametrize(
    ("heads", "rows", "message"), [(2**16, 1, "65536 heads"), (2, 2**30, "in all its heads")]
)
def test_limits_of_heads(heads, rows, message):
    q = np.broadcast_to(1.0, (heads, rows, 1))
    with pytest.raises(UnsupportedError, match=message):
        jagged.multi_head_jagged_flash_attention(q, q, q, [0, 1], 1)


def _small(name, dtype="float64"):
    edges = edges_of((3, 0, 2))
    function = function_for(name, edges, d=2, n=3)
    arrays = [torch.from_numpy(values).requires_grad_() for values in inputs_of(function, dtype)]
    return function, torch.from_numpy(edges), arrays


@pytest.mark.parametrize("name", ["block_products", "apply_blocks", "pad", "add"])
def test_second_derivatives(name):
    function, offsets, arrays = _small(name)
    assert torch.autograd.gradgradcheck(lambda *a: function.call(offsets, *a), arrays, fast_mode=True)


def test_a_missing_second_derivative_raises():
    function, offsets, (x,) = _small("softmax")
    (gradient,) = torch.autograd.grad(function.call(offsets, x).square().sum(), x, create_graph=True)
    with pytest.raises(UnsupportedError, match="no second"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("attention", torch.bfloat16), ("block_products", torch.bfloat16), ("add", torch.float32)],
)
def test_autocast_casts_the_products(name, dtype):
    function, offsets, arrays = _small(name, "float32")
    with torch.autocast("cpu", torch.bfloat16):
        out = function.call(offsets, *arrays)
    assert out.dtype == dtype
    assert all(gradient.dtype == torch.float32 for gradient in torch.autograd.grad(out.sum(), arrays))


@pytest.mark.parametrize("name", ["block_products", "softmax", "attention"])
def test_fp8_is_read_as_bfloat16(name):
    function, offsets, _ = _small(name)
    narrow = inputs_of(function, "float8_e4m3fn")
    result = function.call(offsets.numpy(), *narrow)
    assert result.dtype.name == "bfloat16"
    np.testing.assert_array_equal(
        result, function.call(offsets.numpy(), *(a.astype(result.dtype) for a in narrow))
    )


X, BLOCKS, OFFSETS, DENSE = np.ones((5, 2)), np.ones(13), np.array([0, 2, 5]), np.ones((2, 3, 2))
READ_ONLY, OVERLAPPING = np.broadcast_to(BLOCKS, 13), np.lib.stride_tricks.as_strided(np.ones(1), (13,), (0,))


def _rectangles(y_offsets, **keywords):
    return jagged.jagged_jagged_bmm_jagged_out(X, X[1:], OFFSETS, y_offsets=y_offsets, **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jagged.jagged_softmax(X, [0, 2, 6]), r"offsets\[2\] is 6"),
        (lambda: jagged.jagged_softmax(X, [0, 3, 2]), "must not decrease"),
        (lambda: jagged.jagged_softmax(X, []), "offsets is empty"),
        (lambda: jagged.jagged_softmax(X, [0, 2.5]), "flat list of integers"),
        (lambda: jagged.jagged_softmax(X, [OFFSETS]), r"offsets has shape \(1, 3\)"),
        (lambda: jagged.jagged_softmax(X, None), "offsets is a NoneType"),
        (lambda: jagged.jagged_softmax(OFFSETS, OFFSETS), "x has type int64"),
        (lambda: jagged.jagged_softmax(DENSE, OFFSETS), r"x has shape \(2, 3, 2\)"),
        (lambda: jagged.jagged2_softmax(BLOCKS, [0, 4, 13]), "take 97; offsets count rows"),
        (lambda: jagged.jagged2_to_padded_dense(BLOCKS[1:], OFFSETS, 3), "blocks has room for 12"),
        (lambda: jagged.array_jagged_bmm_jagged_out(BLOCKS, X[1:], OFFSETS), r"offsets\[2\] is 5"),
        (lambda: jagged.jagged_dense_bmm(X, DENSE, OFFSETS), r"y has shape \(2, 3, 2\)"),
        (lambda: jagged.jagged_jagged_bmm(X, X.astype(np.float32), OFFSETS), "y has type float32"),
        (lambda: jagged.jagged_jagged_bmm_jagged_out(X, X, OFFSETS, total=12), "the result has room for 12"),
        (lambda: jagged.jagged_jagged_bmm_jagged_out(X, X, OFFSETS, total=-1), "total is -1"),
        (lambda: jagged.jagged_jagged_bmm_jagged_out(X, X, OFFSETS, total=14, out=BLOCKS), "out has shape"),
        (lambda: jagged.jagged_jagged_bmm_jagged_out(X, X, OFFSETS, out=np.ones(13, "f")), "out has type"),
        (lambda: jagged.jagged_jagged_bmm_jagged_out(X, X, OFFSETS, out=READ_ONLY), "out is read-only"),
        (lambda: jagged.jagged_jagged_bmm_jagged_out(X, X, OFFSETS, out=OVERLAPPING), "share memory"),
        (lambda: jagged.jagged_jagged_bmm_jagged_out(X, torch.ones(5, 2).double(), OFFSETS), "one library"),
        (lambda: jagged.jagged_jagged_bmm_jagged_out(X, X[1:], OFFSETS), r"y has shape \(4, 2\)"),
        (lambda: _rectangles([0, 5]), "y_offsets has 1 sequences and offsets 2"),
        (lambda: _rectangles([0, 1, 5]), r"y_offsets\[2\] is 5; it must lie in 0..4"),
        (lambda: _rectangles([0, 3, 2], out=BLOCKS), "y_offsets must not decrease"),
        (lambda: _rectangles(OFFSETS / 2), "y_offsets has type float64"),
        (lambda: _rectangles([0, 0, 4], out=BLOCKS[:11]), "room for 11 elements, .* take 12"),
        (lambda: jagged.array_jagged_bmm_jagged_out(BLOCKS, X, OFFSETS, total=5), "total is for y_offsets"),
        (
            lambda: jagged.array_jagged_bmm_jagged_out(BLOCKS, X, OFFSETS, y_offsets=OFFSETS, total=4),
            "gives the result 4 rows",
        ),
        (
            lambda: jagged.array_jagged_bmm_jagged_out(BLOCKS, X, OFFSETS, y_offsets=[0, 0, 5]),
            "blocks has room for 13 elements, .* take 15",
        ),
        (lambda: jagged.dense_to_jagged(DENSE[:, :2], OFFSETS), "sequence 1 has 3 rows"),
        (lambda: jagged.dense_to_jagged(DENSE, OFFSETS, total=4), "total or out gives the result 4 rows"),
        (lambda: jagged.dense_to_jagged(DENSE, OFFSETS, total=True), "total is True"),
        (lambda: jagged.jagged_dense_elementwise_add(X, OFFSETS, DENSE[:, :2]), "y has room for 2"),
        (lambda: jagged.jagged_dense_elementwise_mul_jagged_out(BLOCKS, X, OFFSETS), "y has room for 2"),
        (lambda: jagged.jagged_to_padded_dense(X, OFFSETS, 2.0), "max_length is 2.0"),
        (lambda: jagged.jagged_to_padded_dense(X, OFFSETS, 2, "0"), "padding_value is '0'"),
        (lambda: jagged.jagged_to_padded_dense(OFFSETS, [0, 1], 2, 0.5), "an integer that int64 holds"),
        (lambda: jagged.dense_jagged_cat_jagged_out(BLOCKS, BLOCKS, OFFSETS), r"a has shape \(13,\)"),
        (lambda: jagged.jagged2_softmax(BLOCKS, OFFSETS, 2), "transpose is 2; give True or False"),
        (lambda: jagged.jagged_flash_attention_basic(X, X, X, OFFSETS, 3, "no"), "use_mask is 'no'"),
        (lambda: jagged.jagged_flash_attention_basic(X, X, X, OFFSETS, 3, 0.5), "use_mask is 0.5"),
        (lambda: jagged.jagged_flash_attention_basic(X, X, X, OFFSETS, 3, cut=3), "cut is 3"),
        (lambda: jagged.jagged_flash_attention_basic(X, X, X, OFFSETS, True), "max_seq_len is True"),
        (lambda: jagged.jagged_softmax(X, OFFSETS, max_seq_len=False), "max_seq_len is False"),
        (lambda: jagged.jagged_jagged_bmm(X, X, OFFSETS, max_seq_len=-1), "max_seq_len is -1"),
        (lambda: jagged.jagged_dense_elementwise_add(X.astype(int), OFFSETS, DENSE), "y has type float64"),
        (
            lambda: jagged.jagged_dense_elementwise_add(X.astype("i4"), OFFSETS, DENSE.astype("i8")),
            "give int32",
        ),
        (lambda: jagged.jagged_dense_bmm(X, DENSE[:, :2], OFFSETS, precision=True), "precision is True"),
        (lambda: jagged.jagged_jagged_bmm(X, X, OFFSETS, precision="fp8"), "give 'strict' or 'tf32'"),
        (
            lambda: jagged.jagged_jagged_bmm_jagged_out(X, X, OFFSETS, precision="tf32", out=BLOCKS),
            "for float32 alone; leave it out with float64",
        ),
        (lambda: jagged.jagged_flash_attention_basic(X, X, X, OFFSETS, 0), "max_seq_len is 0"),
        (lambda: jagged.multi_head_jagged_flash_attention(X, X, X, OFFSETS, 3), r"must be \(H, T, D\)"),
        (lambda: jagged.multi_head_jagged_flash_attention(DENSE, DENSE, DENSE[1:], [0, 3], 3), "v has shape"),
        (lambda: jagged.multi_head_jagged_flash_attention(*[DENSE] * 3, OFFSETS, 3), "must lie in 0..3"),
        (lambda: jagged.jagged_dense_flash_attention(X, *[DENSE[:, :2]] * 3, OFFSETS), "v has shape"),
        (
            lambda: jagged.jagged_dense_flash_attention(X, DENSE[:, :2], X, DENSE[:, :2], OFFSETS),
            "attn_bias has",
        ),
    ],
)
def test_refused_calls(call, message):
    with pytest.raises(InvalidProblemError, match=message):
        call()
    assert (BLOCKS == 1).all()


@pytest.mark.parametrize("flag", [True, False, 1, 0, np.True_, np.int64(0)], ids=repr)
def test_flags_with_a_plain_meaning(flag):
    blocks = np.arange(4.0) ** 2
    expected = torch.from_numpy(blocks).reshape(2, 2).softmax(0 if flag else 1).reshape(4)
    np.testing.assert_allclose(jagged.jagged2_softmax(blocks, [0, 2], flag), expected)


def test_flags_and_cuts_compile_into_one_graph():
    def call(blocks, offsets, transpose, cut):
        return jagged.jagged2_softmax(blocks, offsets, transpose, max_seq_len=cut)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    _, offsets, (blocks,) = _small("row_softmax")
    for options in [(True, 2), (True, 3), (0, None)]:
        results = [function(blocks, offsets, *options) for function in (call, compiled)]
        eager, traced = ([out, *torch.autograd.grad(out.square().sum(), blocks)] for out in results)
        torch.testing.assert_close(traced, eager, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_either_byte_order(name):
    function, offsets, _ = _small(name)
    arrays = [offsets.numpy(), *inputs_of(function, "float64")]
    swapped = [array.astype(array.dtype.newbyteorder()) for array in arrays]
    np.testing.assert_array_equal(function.call(*swapped), function.call(*arrays), strict=True)


def test_offsets_of_either_byte_order_beside_tensors():
    x = torch.zeros(5, requires_grad=True)
    result = jagged.jagged_softmax(x, OFFSETS.astype(OFFSETS.dtype.newbyteorder()))
    torch.testing.assert_close(result, 1 / torch.tensor([2, 2, 3, 3, 3]))


def test_out_of_either_byte_order():
    out = np.full(5, np.nan, np.dtype(float).newbyteorder())
    assert jagged.dense_to_jagged(DENSE[..., 0], OFFSETS, out=out) is out
    assert (out == 1).all()


def test_rectangles_of_unknown_size_under_the_compiler():
    def call(x, y, offsets, y_offsets):
        blocks = jagged.jagged_jagged_bmm_jagged_out(x, y, offsets, y_offsets=y_offsets)
        return jagged.array_jagged_bmm_jagged_out(blocks, y, offsets, y_offsets=y_offsets)

    x, y = (torch.ones(rows, 1, requires_grad=True) for rows in (3, 5))
    rows = torch.compile(call, backend="aot_eager")(x, y, torch.tensor([0, 1, 3]), [0, 2, 5])
    assert rows.ravel().tolist() == [2, 3, 3]
    assert torch.autograd.grad(rows.sum(), y)[0].ravel().tolist() == [2, 2, 4, 4, 4]


def test_autocast_does_not_let_out_overlap_itself():
    out = torch.zeros(6).as_strided((3, 3), (1, 1))
    with torch.autocast("cpu"), pytest.raises(InvalidProblemError, match="out overlaps itself"):
        jagged.array_jagged_bmm_jagged_out(torch.ones(9), torch.ones(3, 3), [0, 3], out=out)


def test_out_would_drop_the_graph():
    x = torch.ones(5, 2, requires_grad=True)
    with pytest.raises(UnsupportedError, match="would drop the graph"):
        jagged.jagged_jagged_bmm_jagged_out(x, x, OFFSETS, out=torch.empty(13))


@pytest.mark.parametrize(
    "spec",
    [
        specs.Combine("add", ("float16", "float16", "float32"), 4),
        specs.Combine("multiply", ("int64", "int64", "bfloat16"), 2),
        specs.Lines("softmax", "bfloat16", 8, 4),
        specs.Lines("recomputed_gradient", "float16", 8, 4),
        specs.Tiles("scores_grad", "float16", specs.tile_shape("scores_grad", "float16", 64, False)),
        specs.Tiles(
            "blocks", "bfloat16", specs.tile_shape("blocks", "bfloat16", 64, False), rectangular=True
        ),
        specs.Tiles("attend", "bfloat16", specs.tile_shape("attend", "bfloat16", 64, False), multi_head=True),
        specs.Tiles("scores", "bfloat16", specs.tile_shape("scores", "bfloat16", 64, False)),
        specs.Tiles(
            "scores_grad", "float32", specs.tile_shape("scores_grad", "float32", 64, False), deep=True
        ),
    ],
    ids=str,
)
def test_kernels_compile_for_ampere_with_wide_accesses_and_no_atomics(spec):
    pytest.importorskip("cutlass")
    ptx = jit.ptx(jit.Kernel(spec.entry, spec, "sm_80"))
    assert re.search(r"st\.global\.v[24]\.b|cp\.async\.cg", ptx)
    assert not re.search(r"\b(atom|red)\.", ptx)


@pytest.mark.parametrize("precision", [None, "strict", "tf32"])
@pytest.mark.parametrize("name", TILED)
def test_precision_reaches_every_product_forwards_and_backwards(name, precision):
    edges = edges_of((3, 0, 2))
    function = function_for(name, edges, precision=precision)
    arrays = [torch.from_numpy(values).requires_grad_() for values in inputs_of(function, "float32")]
    with pretended_tensors(), mock.patch.object(DeviceRows, "launch") as launch:
        out = function.call(torch.from_numpy(edges), *arrays)
        torch.autograd.grad(out, arrays, torch.ones_like(out))
    products = [call.args[0] for call in launch.call_args_list if isinstance(call.args[0], specs.Tiles)]
    assert len(products) >= 3
    assert all(spec.tf32 == (precision == "tf32") for spec in products)


def test_tf32_rounds_its_factors_and_needs_no_float64():
    pytest.importorskip("cutlass")
    shape = specs.tile_shape("attend", "float32", 64, False)
    spec = specs.Tiles("attend", "float32", shape, deep=True, tf32=True)
    ptx = jit.ptx(jit.Kernel(spec.entry, spec, "sm_80"))
    assert "cvt.rna.tf32.f32" in ptx and "f32.tf32.tf32.f32" in ptx and ".f64" not in ptx
