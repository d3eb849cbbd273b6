"""Batch invariance on the host, and what it leaves a GPU to choose from."""

import itertools
import re

import numpy as np
import pytest
import torch

import planner
from dsl_kernels import jit
from planner import Spec
from planner.gpu import driver
from planner.routing import records
from tests.contracts.invariance import InvarianceContract, assert_rows_repeat
from tests.support.arrays import library_named
from tests.support.elements import Values
from tests.support.pretended_gpu import Array, pretended_gpu


class TestInvariance(InvarianceContract):
    @pytest.fixture
    def library(self):
        return library_named("numpy")

    @pytest.fixture
    def counts(self):
        return [130, 33, 7, 2, 1]

    @pytest.fixture
    def depth(self):
        return 300

    @pytest.fixture
    def dtype(self):
        return "float32"


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [
        ("complex64", "auto"),
        ("complex128", planner.Ozaki(moduli=10)),
        ("float64", planner.Ozaki(moduli=9)),
        ("float64", planner.Ozaki(slices=4)),
    ],
    ids=str,
)
def test_rows_of_very_different_sizes(dtype, backend):
    a, b = Values().random((30, 200), dtype), Values(1).random((200, 24), dtype)
    a = np.asfortranarray(a * np.logspace(9, -9, 30, dtype=dtype)[:, None])
    assert_rows_repeat(
        library_named("numpy"),
        lambda rows: planner.matmul(a[rows], b, backend=backend, batch_invariant=True),
        [30, 5, 1],
    )


def test_a_row_keeps_its_bits_among_any_groups():
    a, b = Values().random((50, 300), "float32"), Values(1).random((3, 300, 40), "float32")
    whole = planner.grouped_matmul(a, b, ends=[20, 20, 50], batch_invariant=True)
    alone = planner.grouped_matmul(a[33:34], b, ends=[0, 0, 1], batch_invariant=True)
    listed = planner.grouped_matmul([a[:4], a[30:]], [b[0], b[2]], batch_invariant=True)
    assert whole[33].tobytes() == alone[0].tobytes() == listed[1][3].tobytes()


def _linear(x, w_in, w_out, ids):
    return planner.matmul(x, w_in[0], activation="silu", batch_invariant=True)


def _experts(x, w_in, w_out, ids):
    return planner.moe(x, w_in, w_out, ids, torch.ones(ids.shape), batch_invariant=True)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("function", [_linear, _experts])
def test_the_result_and_the_inputs_gradient_under_autograd(function, compiles):
    generator = torch.Generator().manual_seed(0)
    x, w_in, w_out = (torch.randn(s, generator=generator) for s in [(200, 40), (3, 200, 96), (3, 48, 200)])
    ids = torch.randint(3, (40, 2), generator=generator)
    run = torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function

    def last_row(count):
        rows = x.T[-count:].detach().requires_grad_()
        out = run(rows, w_in, w_out, ids[-count:])
        return torch.cat([out[-1], torch.autograd.grad(out, rows, out.detach())[0][-1]])

    assert torch.equal(last_row(40), last_row(1))


@pytest.mark.parametrize(
    ("dtype", "precision", "family"),
    [
        ("bfloat16", None, "wgmma"),
        ("float8_e4m3fn", None, "wgmma"),
        ("float32", "tf32", "wgmma"),
        ("float32", None, "portable"),
        ("float64", None, "portable"),
    ],
)
def test_every_candidate_of_a_gpu_sums_in_one_order(dtype, precision, family):
    """So neither tuning, short memory nor a kernel that stands in can change it."""
    options = {"precision": precision, "target": "h100", "batch_invariant": True}
    for m, (n, k), activation in itertools.product(
        (1, 7, 200, 8192), [(2, 3), (516, 8191)], (None, "swiglu")
    ):
        a, b = Spec((m, k), dtype), Spec((k, n), dtype)
        plans = [
            planner.plan(a, b, activation=activation, **options),
            planner.plan_grouped(
                a, Spec((4, k, n), dtype), Spec((5,), "int32"), activation=activation, **options
            ),
        ]
        orders = {each.backend.order_of_sum(each) for plan in plans for each in plan.estimates}
        assert len(orders) == 1 and None not in orders
        assert {each.family for plan in plans for each in plan.candidates} == {family}


def test_a_written_activation_leaves_the_compilers_no_sum_to_fuse():
    """They fuse a product that few elements share, and how many do depends on the tile."""
    activation = planner.Activation(lambda y, rows, columns: y + rows * 0.3 - columns * 0.7)
    a, b, extras = (
        Spec((16, 64), "bfloat16"),
        Spec((64, 64), "bfloat16"),
        (Spec((16, 1), "float32"), Spec((64,), "float32")),
    )
    plan = planner.plan(a, b, activation=activation, extras=extras, target="h100", batch_invariant=True)
    used = set(re.findall(r"\b((?:add|sub|fma)[.\w]*)\.f32", jit.ptx(plan.candidate.kernels[-1])))
    assert used == {"fma.rn"}


def test_an_interleaved_gate_has_one_family_too():
    options = {
        "activation": planner.Activation(lambda gate, up: gate * up, gate="interleaved"),
        "target": "h100",
    }
    b = Spec((256, 256), "bfloat16")
    plans = [planner.plan(Spec((m, 256), "bfloat16"), b, batch_invariant=True, **options) for m in (1, 4096)]
    assert len({each.family for plan in plans for each in plan.candidates}) == 1


def test_a_list_takes_one_kernel_whether_or_not_its_members_are_aligned():
    for pitch in (64, 65):
        a, b = Spec((9, 64), "float16", (pitch, 1)), Spec((64, 64), "float16")
        plan = planner.plan_grouped([a], [b], target="h100", batch_invariant=True)
        assert {each.family for each in plan.candidates} == {"portable"}


def test_a_deep_integer_sum_is_still_split():
    a, b = Spec((4, 1 << 18), "int8"), Spec((1 << 18, 64), "int8")
    plan = planner.plan(a, b, out_dtype="float64", target="h100", batch_invariant=True)
    assert plan.guarantee.accumulate == "int64"


def test_a_few_tokens_take_the_kernels_of_many():
    weights = [Array((8, k, n), strides=(k * n, 1, k)) for k, n in ((256, 256), (128, 256))]
    arrays = Array((1, 256)), *weights, Array((1, 2), "int64"), Array((1, 2))
    with pretended_gpu() as launched:
        planner.moe(*arrays)
        assert all("few_tokens" in each.kernel.entry for each in launched)
        launched.clear()
        planner.moe(*arrays, batch_invariant=True)
    entries = [each.kernel.entry for each in launched]
    assert sum("hopper" in entry for entry in entries) == 2 and "few_tokens" not in "".join(entries)


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [("float16", "cublas"), ("float64", "ozaki"), ("complex64", "auto"), ("complex128", "auto")],
)
def test_a_route_that_cannot_keep_the_promise_refuses(dtype, backend):
    a = Spec((4096, 4096), dtype)
    with pytest.raises(planner.UnsupportedError, match="batch_invariant"):
        planner.plan(a, a, backend=backend, target="h100", batch_invariant=True)


def test_a_candidate_that_splits_is_refused_and_tuning_is_kept_apart():
    a, b = Spec((16, 8192), "bfloat16"), Spec((8192, 256), "bfloat16")
    usual, invariant = (planner.plan(a, b, target="h100", batch_invariant=flag) for flag in (False, True))
    assert records.bucket_of(usual.problem) != records.bucket_of(invariant.problem)
    split = next(each for each in usual.candidates if "split" in each.config)
    with pytest.raises(planner.UnsupportedError, match="does not suit"):
        planner.plan(a, b, backend=split, target="h100", batch_invariant=True)


def test_numpy_arrays_stay_on_the_host_at_any_size(monkeypatch):
    monkeypatch.setattr(driver, "is_lost_to_a_fork", lambda: False)
    a = np.broadcast_to(np.float32(1), (8192, 8192))
    with pretended_gpu():
        assert planner.plan(a, a).backend != "host" == planner.plan(a, a, batch_invariant=True).backend


@pytest.mark.parametrize("value", ["yes", None, 2, []], ids=repr)
def test_the_flag_is_checked(value):
    x, ids = np.ones((2, 2), "float32"), np.zeros((2, 1), "int64")
    with pytest.raises(planner.InvalidProblemError, match="batch_invariant"):
        planner.matmul(x, x, batch_invariant=value)
    with pytest.raises(planner.InvalidProblemError, match="batch_invariant"):
        planner.moe(x, x[None], x[None], ids, x[:, :1], activation=None, batch_invariant=value)
