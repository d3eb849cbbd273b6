"""A plan's candidates as values of `backend=`."""

import pickle

import numpy as np
import pytest

import planner
from planner import Spec
from tests.support.pretended_gpu import Array, pretended_gpu


def dense(m, n, k, backend="auto", dtype="bfloat16", target="h100", **options):
    return planner.plan(Spec((m, k), dtype), Spec((k, n), dtype), backend=backend, target=target, **options)


def test_the_records_are_what_explain_lists():
    plan = dense(16, 4096, 4096)
    rows = plan.explain().splitlines()[1:]
    assert all(
        f"{c.backend} " in row and c.config in row for c, row in zip(plan.candidates, rows, strict=False)
    )
    assert [c.seconds for c in plan.candidates] == [c.seconds for c in plan.estimates]
    facts = {c.config: (c.family, c.tile, c.schedule) for c in plan.candidates}
    assert facts["64x16 ping-pong swapped"] == ("wgmma", (64, 16), "ping-pong swapped")
    assert facts["gemmEx"] == (None, None, None)
    assert "portable" in {family for family, _, _ in facts.values()}
    assert pickle.loads(pickle.dumps(plan.candidates)) == plan.candidates


@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("sizes", [(16, 4096, 4096), (8192, 8192, 4096)])
def test_every_candidate_serves_other_sizes(sizes, activation):
    for candidate in dense(*sizes, activation=activation).candidates:
        for other in (sizes, (3, 64, 4096), (5000, 3000, 8192)):
            assert dense(*other, candidate, activation=activation).candidates == (candidate,)


def test_calls_launch_the_candidates_own_kernel_at_any_row_count():
    with pretended_gpu() as launched:
        weight = Array((1024, 512))
        for candidate in planner.plan(Array((16, 1024)), weight, backend="cutlass").candidates:
            for rows in (16, 1, 700, 701):
                launched.clear()
                planner.matmul(Array((rows, 1024)), weight, backend=candidate)
                tile = launched[0].kernel.spec.config
                assert (tile.m, tile.n) == candidate.tile
                assert len(launched) == 1 + ("split" in candidate.schedule)


def test_grouped_calls_take_candidates():
    with pretended_gpu() as launched:
        experts, offsets = Array((4, 256, 512)), Array((5,), "int32")
        plan = planner.plan_grouped(Array((100, 256)), experts, offsets, backend="cutlass")
        for candidate in plan.candidates:
            planner.grouped_matmul(Array((3000, 256)), experts, offsets, backend=candidate)
            assert candidate.config.startswith(str(launched[-1].kernel.spec.config))


def test_a_candidate_that_cannot_run_is_refused():
    split = next(c for c in dense(16, 256, 65536).candidates if "split" in c.config and c.family == "wgmma")
    for changed in ({"k": 64}, {"dtype": "float64"}, {"target": "a100"}):
        with pytest.raises(planner.UnsupportedError, match=f"{split.config}.*take one from a plan"):
            dense(**{"m": 16, "n": 256, "k": 65536, "backend": split, **changed})


def test_autos_ozaki_can_still_go_native():
    plan = dense(8192, 8192, 8192, dtype="float64")
    ozaki = next(c for c in plan.candidates if c.backend == "ozaki")
    assert "goes native" in dense(4096, 4096, 4096, ozaki, "float64").guarantee.bound


@pytest.mark.parametrize("backend", ["auto", planner.Ozaki(moduli=16)], ids=str)
def test_candidates_run_on_the_host_and_under_autograd(backend):
    torch = pytest.importorskip("torch")
    a, b = np.arange(12.0).reshape(3, 4), np.arange(8.0).reshape(4, 2)
    (candidate,) = planner.plan(a, b, backend=backend).candidates
    np.testing.assert_allclose(planner.matmul(a[:2], b, backend=candidate), a[:2] @ b, rtol=1e-13)

    def product(x, w):
        return planner.matmul(x, w, backend=candidate)

    for run in (product, torch.compile(product, backend="aot_eager", fullgraph=True)):
        x = torch.tensor(a, requires_grad=True)
        run(x, torch.tensor(b)).sum().backward()
        np.testing.assert_allclose(x.grad, np.ones((3, 2)) @ b.T, rtol=1e-13)
