"""`einsum` and `tensordot` on the host."""

from unittest import mock

import numpy as np
import pytest
import torch

import planner
from planner import InvalidProblemError, UnsupportedError
from planner.api.contractions import admission
from tests.contracts.contractions import Contractions
from tests.support.foreign import Producer


class TestNumPy(Contractions):
    backend = "host"

    def put(self, values):
        return values

    def get(self, array):
        assert type(array) is np.ndarray
        return array


class TestPyTorch(Contractions):
    examples = 100

    def put(self, values):
        return torch.from_numpy(values)

    def get(self, array):
        return array.numpy()


def integers(*shape, dtype="float64"):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


@pytest.fixture
def products():
    with mock.patch.object(admission, "matmul", wraps=planner.matmul) as spy:
        yield spy.call_args_list


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ji,kj->ki", [(3, 4), (5, 3)]),
        ("abij,ijcd->abcd", [(2, 3, 4, 5), (4, 5, 6, 7)]),
        ("ijab,cdij->cdab", [(4, 5, 2, 3), (6, 7, 4, 5)]),
        ("bqhd,bkhd->bhqk", [(2, 5, 3, 4), (2, 6, 3, 4)]),
        ("akb,kc->acb", [(20, 3, 64), (3, 5)]),
        ("iij,jk->ik", [(3, 3, 4), (4, 5)]),
        ("...ij,...jk", [(1, 3, 4), (6, 4, 5)]),
    ],
)
def test_nothing_is_copied_where_strides_serve(subscripts, shapes, products):
    operands = [integers(*shape) for shape in shapes]
    true = np.einsum(subscripts, *operands)
    out = np.full(true.shape, np.nan)
    np.testing.assert_array_equal(planner.einsum(subscripts, *operands, out=out), true)
    ((views, keywords),) = products
    assert all(any(np.shares_memory(view, operand) for view in views) for operand in operands)
    assert np.shares_memory(keywords["out"], out)


def test_the_order_of_the_products(products):
    a, b, c = integers(30, 2), integers(2, 30), integers(30, 3)
    from_numpy = np.einsum_path("ij,jk,kl", a, b, c)[0]
    for optimize, first in [(True, 6), ("dp", 6), (("greedy", 10**6), 6), (from_numpy, 6), (False, 900)]:
        products.clear()
        np.testing.assert_array_equal(planner.einsum("ij,jk,kl", a, b, c, optimize=optimize), a @ b @ c)
        left, right = products[0].args
        assert left.shape[0] * right.shape[1] == first


def test_a_repeated_call_plans_nothing_and_the_cache_is_bounded():
    a = integers(3, 3)
    for _ in range(2):
        planner.einsum("ij,jk,kl", a, a, a)
    with mock.patch.object(admission, "_recipe", side_effect=AssertionError):
        np.testing.assert_array_equal(planner.einsum("ij,jk,kl", a + 1, a, a), (a + 1) @ a @ a)
    with mock.patch.object(admission, "_recipes", type(admission._recipes)(8)) as cache:
        assert [planner.einsum("i->", np.ones(size)) for size in range(20)] == list(range(20))
    assert len(cache) == 8


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("subscripts", ["bij,bjk->kbi", "iij,jk,l->ki", "ij,ij,j->", "ij,kl->ikj", "iji->j"])
def test_gradients(subscripts, dtype):
    torch.manual_seed(0)
    terms = subscripts.partition("->")[0].split(",")
    tensors = [torch.randn([2] * len(term), dtype=dtype, requires_grad=True) for term in terms]
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda *given: planner.einsum(subscripts, *given), tensors, fast_mode=True)


def test_gradients_of_mixed_types_come_in_each_operands_own():
    for call in planner.matmul, lambda a, b: planner.tensordot(a, b, 1):
        a, b = torch.ones(2, 3, requires_grad=True), torch.full((3, 4), 2j, dtype=torch.complex128)
        call(a, b.requires_grad_()).imag.sum().backward()
        assert (a.grad.dtype, b.grad.dtype) == (a.dtype, b.dtype)
        assert (a.grad == 8).all() and (b.grad == 2j).all()


def test_promotion_is_each_librarys_own():
    half, brain = torch.ones(2, 2).half(), torch.ones(2, 2).bfloat16()
    assert planner.matmul(half, brain).dtype == planner.einsum("ij,jk", half, brain).dtype == torch.float32
    assert planner.einsum("ij,jk", half, half.long()).dtype == torch.float16
    assert planner.einsum("ij,jk", half.numpy(), half.long().numpy()).dtype == np.float64
    with pytest.raises(InvalidProblemError, match="one type"):
        planner.einsum("ij,jk", half.to(torch.uint16), half.to(torch.int8))


def test_integers_mean_what_they_do_in_numpy():
    for dtype in "int64", "int8", "bool":
        a = (50 * integers(3, 3)).astype("int64").astype(dtype)
        for subscripts, count in ("ij,jk", 2), ("ii", 1), ("ij,ij,jk->k", 3):
            found, true = (f(subscripts, *[a] * count) for f in (planner.einsum, np.einsum))
            assert found.dtype == true.dtype and (found == true).all()
    full = np.full(3, 100, "int8")
    assert planner.einsum("i,i", full, full, out_dtype="int32", backend="host") == 30000
    with pytest.raises(UnsupportedError, match="int64"):
        planner.einsum("i,i", [1, 2], [3, 4], backend="host")


def test_sums_of_16_bit_values_are_rounded_once():
    assert (planner.einsum("ij->j", np.ones((4096, 2), "float16")) == 4096).all()
    x = np.array([2048, 1], "float16")
    assert planner.einsum("i,i", x, np.ones_like(x), out_dtype="float32") == 2049


def test_lists_numbers_foreign_and_reversed_arrays():
    a = integers(2, 3)
    assert planner.einsum(",i,i", 2.0, [1.0, 2.0], (3.0, 4.0)) == 22
    np.testing.assert_array_equal(planner.einsum("ij,kj", Producer(a), a[::-1].astype(">f8")), a @ a[::-1].T)


def test_a_long_contraction_compiles_whole():
    a = torch.from_numpy(integers(3, 3))

    def program(a):
        return planner.einsum(a, [0, 1], a, [1, 2], a, [2, ...], [..., 0], out_dtype=torch.float32)

    assert torch.equal(torch.compile(program, backend="aot_eager", fullgraph=True)(a), (a @ a @ a).T.float())


A, B = np.ones((2, 3)), np.ones((3, 2))
REFUSED = {
    "stray '-'": ("ij,jk-ik", A, B),
    "stray '.'": ("i..,jk", A, B),
    "stray '1'": ("i1,1k", A, B),
    "two ellipses": ("...i...,jk", A, B),
    "for 2 operands, and 1": ("ij,jk", A),
    "no operand": ("",),
    "subscripts and then operands": (A,),
    "3 labels": ("ijk,kl", A, B),
    "1 labels": ("i,kl", A, B),
    "label 'i' has size 3": ("ij,ij", A, B),
    "label 'z' must occur": ("ij,jk->iz", A, B),
    "label 'i' must occur": ("ij,jk->ii", A, B),
    "give the result one": ("...j,jk->k", A, B),
    "integers from 0": (A, [0, -1], B, [1, 2]),
    "one library": ("ij,jk", A, torch.ones(3, 2)),
    "NoneType": ("ij,jk", A, None),
    "MaskedArray": ("ij,jk", A, np.ma.ones((3, 2))),
    "object": ("ij,jk", A, B.astype(object)),
    "cannot be float64": ("ij,jk", A, B * 1j),
    r"result has \(3, 3\)": ("ji,kj", A, B),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_calls_are_refused_before_anything_is_written(message):
    out = np.full((2, 2), np.nan)
    with pytest.raises(InvalidProblemError, match=message):
        planner.einsum(*REFUSED[message], out=out)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize": "best"}, "does not know"),
        ({"optimize": 3}, "optimize is 3"),
        ({"optimize": [(0, 2)]}, "distinct places"),
        ({"optimize": ["einsum_path"]}, "leaves 2"),
        ({"precision": "fast"}, "precision"),
        ({"backend": ["host"]}, "backend"),
        ({"out_dtype": "float"}, "out_dtype"),
        ({"out": np.ones((2, 3)), "out_dtype": "float32"}, "must agree"),
        ({"out": np.broadcast_to(0.0, (2, 3))}, "read-only"),
    ],
)
def test_bad_options_are_refused_even_with_no_product(options, message):
    with pytest.raises(InvalidProblemError, match=message):
        planner.einsum("ij,ij->ij", A, A, **options)


@pytest.mark.parametrize("axes", [-1, 3, 2, ([0], [0]), ([0, 1], [0]), ([2], [0]), 1.0, (0, 1, 2), None])
def test_bad_axes_are_refused(axes):
    with pytest.raises(InvalidProblemError, match=r"ax[ei]s"):
        planner.tensordot(A, B, axes)
