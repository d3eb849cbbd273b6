"""`grouped_matmul(sizes=)` with the sizes on the device."""

import numpy as np
import pytest

import planner
from tests.contracts.sizes import TERMS, SizesContract
from tests.support.arrays import COLUMNS, library_named, put
from tests.support.calls import Route
from tests.support.sizes import Sized

pytestmark = pytest.mark.gpu

SHAPE, WEIGHTS = (6, 300, 272, 200), {"b": COLUMNS}
COUNTS = [17, 0, 300, 1, 193, 64]
TABLE = [(17, 272, 5), (0, 3, 3), (300, 77, 200), (40, 90, 0), (3, 0, 8), (259, 261, 131)]


@pytest.fixture
def route():
    return Route("cupy", "cublas")


class TestCublas(SizesContract):
    pass


def plan_with(family, call, **options):
    plan = call.plan("cutlass", **options)
    return plan.with_candidate(
        next(each for each in plan.estimates if each.detail.choice.family.name == family)
    )


@pytest.mark.parametrize("family", ["wgmma", "portable"])
@pytest.mark.parametrize("sizes", [COUNTS, TABLE], ids=["rows", "table"])
@pytest.mark.sanitize
def test_padded_groups(sizes, family):
    for on_host in (False, True):
        call = Sized("cupy", SHAPE, sizes, on_host=on_host, layouts=WEIGHTS)
        call.verify(plan_with(family, call))


def test_consecutive_rows_with_an_epilogue():
    call = Sized(
        "cupy", (6, 640, 272, 200), COUNTS, packed=True, terms=TERMS, layouts=WEIGHTS, activation="swiglu"
    )
    call.verify(plan_with("wgmma", call))


def test_rows_that_no_one_stride_walks():
    layouts = WEIGHTS | {"a": COLUMNS}
    call = Sized("cupy", (6, 304, 272, 200), COUNTS, terms=TERMS, layouts=layouts, activation="swiglu")
    call.verify(plan_with("wgmma", call))


def test_a_table_of_many_groups():
    sizes = np.random.default_rng(0).integers(0, (20, 17, 25), (1100, 3)).tolist()
    for count in (70, 1100):
        call = Sized("cupy", (count, 19, 16, 24), sizes[:count], layouts=WEIGHTS)
        call.verify(plan_with("portable", call))
        call.verify_new(call.plan("cutlass").candidates[0])


@pytest.mark.parametrize("sizes", [COUNTS, TABLE], ids=["rows", "table"])
def test_a_replay_follows_new_sizes(sizes):
    call = Sized("cupy", SHAPE, sizes, layouts=WEIGHTS)
    plan = plan_with("wgmma", call)
    replay, _ = call.library.capture(lambda: plan(**call.arrays))
    for new in (sizes[::-1], sizes[2:] + sizes[:2], sizes):
        call.sizes.set(np.array(new, "int32"))
        call.redraw(new)
        replay()
        call.check()


@pytest.mark.parametrize(
    ("bad", "clipped"),
    [
        ([17, -5, 301, 1, 193, 64], COUNTS),
        ([*TABLE[:2], (2**31 - 1, 77, 201), (40, 90, -1), *TABLE[4:]], TABLE),
        ([17, 0, 300, 1, 193, 200], [17, 0, 300, 1, 193, 129]),
    ],
    ids=["rows", "table", "consecutive"],
)
def test_bad_sizes_are_clipped_and_reported(bad, clipped):
    if clipped in (COUNTS, TABLE):
        call = Sized("cupy", SHAPE, clipped, layouts=WEIGHTS)
    else:
        options = {"packed": True, "terms": TERMS, "layouts": WEIGHTS, "activation": "swiglu"}
        call = Sized("cupy", (6, 640, 272, 200), clipped, **options)
    call.sizes = put("cupy", np.array(bad, "int32"))
    call.verify(plan_with("wgmma", call))
    with pytest.raises(planner.InvalidProblemError, match="group sizes"):
        planner.synchronize()


def test_fp8_weights_and_gradients():
    torch = library_named("torch").xp
    generator = torch.Generator("cuda").manual_seed(0)
    x, w = (
        torch.randn(s, generator=generator, device="cuda").bfloat16() for s in ((4, 32, 256), (4, 128, 256))
    )
    sizes = torch.tensor([5, 0, 32, 17], device="cuda")
    mask = torch.arange(32, device="cuda")[:, None] < sizes[:, None, None]
    padded, q = x.where(mask, torch.nan), planner.quantize(w, "float8_e4m3fn", block=(128, 128))
    true = (x.float() * mask) @ q.dequantize("float32").mT
    found = planner.grouped_matmul(padded, q.mT, sizes=sizes)
    torch.testing.assert_close(found.float(), true, atol=0.2, rtol=0.01)
    plan = planner.plan_grouped(padded, q.mT, sizes=sizes, precision="fp8")
    along_m = next(each for each in plan.estimates if each.config.endswith("scaled"))
    out = plan.with_candidate(along_m)(padded, q.mT, sizes=sizes, out=torch.full_like(found, 99))
    torch.testing.assert_close(out.float(), true.where(mask, 99), atol=3, rtol=0.01)

    leaves = padded.requires_grad_(), w.requires_grad_()
    grad = torch.ones_like(found)
    true = (grad.float() * mask) @ w.float(), (grad.float() * mask).mT @ (x.float() * mask)
    for given in (sizes, sizes.tolist()):
        result = planner.grouped_matmul(
            padded, w.mT, sizes=given, bias=torch.zeros_like(found[:, 0]).requires_grad_()
        )
        found_gradients = [each.float() for each in torch.autograd.grad(result, leaves, grad)]
        torch.testing.assert_close(found_gradients, list(true), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("sizes", [COUNTS, TABLE], ids=["rows", "table"])
def test_tuning_finds_the_results_right(sizes, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("planner.routing.records.directory", lambda: tmp_path)
    monkeypatch.setattr("planner.tuning.trials._SHORTLIST", 0)
    call = Sized("cupy", SHAPE, sizes, on_host=True, layouts=WEIGHTS)
    call.verify(call.plan("auto").tune())
    assert list(tmp_path.iterdir()) and "wrong result" not in caplog.text
