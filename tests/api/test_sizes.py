"""`grouped_matmul(sizes=)` on the host and under autograd, and how it is planned for a GPU."""

import numpy as np
import pytest
import torch

import planner
from dsl_kernels import jit
from planner import Spec
from tests.contracts.sizes import COUNTS, SHAPE, TABLE, SizesContract
from tests.support.calls import Route


@pytest.fixture
def route():
    return Route("numpy", "host")


class TestOnTheHost(SizesContract):
    pass


A, B = np.ones((2, 3, 4), "float32"), np.ones((2, 4, 6), "float32")
QUANTIZED = planner.quantize(B, "int8", block=(1, 2))


@pytest.mark.parametrize(
    ("a", "b", "options", "words"),
    [
        (A, B, {"sizes": [1, 4]}, r"sizes\[1\] is 4; it must lie in 0..3"),
        (A, B, {"sizes": [-1, 2]}, r"sizes\[0\] is -1"),
        (A, B, {"sizes": [(1, 6, 4), (1, 6, 5)]}, r"sizes\[1, 2\] is 5; it must lie in 0..4"),
        (A[0], B, {"sizes": [2, 2]}, "add up to 4, and a has only 3 rows"),
        (A, B, {"sizes": [1, 2, 3]}, r"sizes has shape \(3,\)"),
        (A[0], B, {"sizes": [(1, 1, 1)] * 2}, r"it must be \(2,\)$"),
        (A, B[0], {"sizes": [1, 2]}, "with sizes, give"),
        (A[:1], B, {"sizes": [1, 2]}, "with sizes, give"),
        (A, B, {"sizes": np.ones(2)}, "sizes is float64"),
        (A, B, {"sizes": [(1, 2), 1]}, "sizes holds values that are not integers"),
        (A, B, {"sizes": [1, 2], "ends": [1, 2]}, "only one of the three"),
        ([A[0]], [B[0]], {"sizes": [1]}, "leave out sizes"),
        (A, B, {"sizes": [(1, 2, 1)] * 2, "activation": "swiglu"}, "a gate cannot halve"),
        (A, QUANTIZED, {"sizes": [(1, 2, 1)] * 2}, "only b may be a Quantized"),
    ],
)
def test_bad_calls_are_refused_and_write_nothing(a, b, options, words):
    with pytest.raises(planner.PlannerError, match=words):
        planner.grouped_matmul(a, b, **options)


@pytest.mark.parametrize(
    ("b", "sizes"),
    [(B[0], [1, 2]), (B, [4, -1]), (B, [2, 2]), (B, [1]), (B, [(1, 1, 1)] * 2), (B, np.ones(2))],
    ids=["one matrix", "negative", "too many rows", "too few", "a table", "floats"],
)
def test_autograd_refuses_the_same_calls_in_the_same_words(b, sizes):
    messages = []
    for requires_grad in (False, True):
        a = torch.tensor(A[0], requires_grad=requires_grad)
        with pytest.raises(planner.InvalidProblemError, match="sizes") as caught:
            planner.grouped_matmul(a, torch.tensor(b), sizes=sizes)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    with pytest.raises(planner.InvalidProblemError, match="sizes is a int"):
        planner.grouped_matmul(a, torch.tensor(B), sizes=3)


def test_a_plan_takes_sizes_only_if_it_was_made_with_them():
    sized, other = (
        planner.plan_grouped(A, B, sizes=Spec((2,), "int64")),
        planner.plan_grouped(A[0], B, ends=[1, 2]),
    )
    assert sized.bind(A, B, sizes=np.array([1, 2]))().sum() == sized(A, B, sizes=[3, 0]).sum() == 3 * 24
    assert planner.plan_grouped(A[0], B, sizes=[1, 2])(A[0, :2], B, sizes=[1, 1]).shape == (2, 6)
    for call, words in [
        (lambda: sized(A, B, [1, 2]), "sizes is missing"),
        (lambda: other(A[0], B, sizes=[1, 2]), "made without"),
        (lambda: sized(A[:, :2], B, sizes=[1, 2]), "the plan is for"),
        (lambda: sized.check(A, B, sizes=[9, 2]), "must lie in"),
    ]:
        with pytest.raises(planner.InvalidProblemError, match=words):
            call()


def test_quantised_weights():
    result = planner.grouped_matmul(A, QUANTIZED, sizes=[1, 3])
    np.testing.assert_allclose(result[..., 0], [[4, 0, 0], [4, 4, 4]], rtol=1e-6)


LOG = planner.Activation(lambda y, scale: scale * torch.log(y * y))


@pytest.mark.parametrize("sizes", [COUNTS, TABLE, None], ids=["rows", "table", "consecutive"])
@pytest.mark.parametrize("compiles", [False, True])
def test_the_padding_reaches_no_gradient(sizes, compiles):
    (groups, m, n, k), generator = SHAPE, torch.Generator().manual_seed(0)
    rows = (groups, m) if sizes else (80,)
    shapes = [(*rows, k), (groups, k, n), (*rows, n), (groups, n), rows, (groups, 1, n), ()]
    leaves = [
        torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in shapes
    ]
    grad, theirs, first = torch.randn((*rows, n), generator=generator, dtype=torch.float64), 0, 0
    used = [torch.zeros(shape, dtype=torch.bool) for shape in shapes]
    for group, size in enumerate(sizes or COUNTS):
        m, n, k = size if sizes is TABLE else (size, *SHAPE[2:])
        own, first = (group, slice(m)) if sizes else (slice(first, first + m),), first + m
        cuts = [(*own, slice(k)), (group, slice(k), slice(n)), (*own, slice(n)), (group, slice(n)), own]
        cuts += [(group, 0, slice(n)), ()]
        a, b, c, bias, row_scale, scale, beta = map(torch.Tensor.__getitem__, leaves, cuts)
        y = row_scale[:, None] * a @ b + beta * c + bias
        theirs = theirs + (scale * torch.log(y * y) * grad[cuts[2]]).sum()
        for mask, cut in zip(used, cuts, strict=True):
            mask[cut] = True

    def ours(a, b, c, bias, row_scale, scale, beta, sizes):
        terms = {"c": c, "bias": bias, "row_scale": row_scale, "beta": beta}
        return planner.grouped_matmul(a, b, sizes=sizes, **terms, activation=LOG, extras=(scale,))

    padded = [
        x.detach().where(mask, torch.nan).requires_grad_() for x, mask in zip(leaves, used, strict=True)
    ]
    function = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours
    total = (function(*padded, torch.tensor(sizes or COUNTS)) * grad).sum()
    torch.testing.assert_close(total, theirs)
    torch.testing.assert_close(torch.autograd.grad(total, padded), torch.autograd.grad(theirs, leaves))


def test_a_compiled_call_keeps_the_rest_of_out():
    function = torch.compile(planner.grouped_matmul, backend="aot_eager", fullgraph=True)
    a, b = torch.from_numpy(A), torch.from_numpy(B)
    for x, sizes in ((a, [1, 2]), (a, [(1, 2, 3), (2, 0, 1)]), (a[0], [1, 1])):
        outs = torch.full((2, *x.shape[:-1], 6), 7.0)
        for each, out in zip((function, planner.grouped_matmul), outs, strict=True):
            each(x, b, sizes=torch.tensor(sizes), out=out)
        assert torch.equal(*outs) and outs[0].flatten()[-1] == 7


def test_padded_rows_take_the_kernels_of_ragged_rows():
    b, sizes = Spec((8, 1024, 2048), "bfloat16", (2**21, 1, 1024)), Spec((8,), "int32")
    padded = planner.plan_grouped(Spec((8, 64, 1024), "bfloat16"), b, sizes=sizes, target="h100")
    ragged = planner.plan_grouped(Spec((512, 1024), "bfloat16"), b, ends=sizes, target="h100")
    assert padded.candidate.label == ragged.candidate.label and not padded.workspace_size


@pytest.mark.parametrize(("target", "has_maps"), [("h100", True), ("a100", False)])
def test_the_kernel_that_makes_the_table_compiles(target, has_maps):
    pytest.importorskip("cutlass")
    x = Spec((64, 2048, 2048), "bfloat16")
    table, _ = planner.plan_grouped(x, x, sizes=Spec((64, 3), "int64"), target=target).candidate.kernels
    assert ("tensormap.replace" in jit.ptx(table)) == has_maps
