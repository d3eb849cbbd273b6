"""What PyTorch's modes do only on a GPU. One small case each."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import planner
from planner import UnsupportedError
from planner.running.products import REPEATS
from tests.contracts.float16 import Float16Contract
from tests.contracts.training import OFFSETS, SHAPES, leaves, model_arguments, reference_grouped, small_model
from tests.support.autograd import assert_close, moe_arguments, normal, reference_moe, verify
from tests.support.functions import CASES, gradient_for, leaves_of, tensors_of

pytestmark = pytest.mark.gpu

BFLOAT16 = torch.bfloat16


@pytest.fixture
def device():
    return "cuda"


class TestFloat16(Float16Contract):
    pass


def test_inference_mode_and_other_defaults():
    arguments = model_arguments("cuda", BFLOAT16)
    with torch.no_grad():
        expected = small_model(**arguments)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.device("cuda"):
            out = small_model(**{name: tensor.clone() for name, tensor in arguments.items()})
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("name", ["moe", "embedding", "jagged softmax"])
def test_repeated_steps_are_replayed_with_the_same_bits(name):
    def step(variant):
        tensors = [tensor.cuda() for tensor in tensors_of(name, variant, dtype=BFLOAT16)]
        out = CASES[name].call(*tensors)
        return [out, *torch.autograd.grad(out, leaves_of(tensors), gradient_for(out).cuda())]

    REPEATS.clear()
    steps = [step(variant) for variant in (0, 1, 0, 1)]
    assert any(known.replay for known in REPEATS.values())
    torch.testing.assert_close(steps[2:], steps[:2], rtol=0, atol=0)


def test_graphed_callables():
    def layer(*tensors):
        return planner.moe(*tensors)

    graphed = torch.cuda.make_graphed_callables(layer, tuple(moe_arguments("cuda", BFLOAT16).values()))
    arguments = moe_arguments("cuda", BFLOAT16)
    arguments["expert_ids"] = arguments["expert_ids"].flip(0)
    verify(lambda **given: graphed(*given.values()), reference_moe, arguments, BFLOAT16)


def grouped_arguments(**vectors):
    a, b = SHAPES["rows"]
    return leaves("cuda", BFLOAT16, a=a, b=b, **vectors)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_the_compilers_graphs_follow_new_boundaries(where):
    torch.compiler.reset()
    compiled = torch.compile(planner.grouped_matmul, fullgraph=True, mode="reduce-overhead")
    a, b = (tensor.detach() for tensor in grouped_arguments().values())
    for shift in range(4):  # The first call warms up, the second records, and the others replay.
        offsets = torch.tensor(OFFSETS) + shift
        out = compiled(a, b, offsets.to(where)).cpu()
        assert_close(out, reference_grouped(a.cpu().double(), b.cpu().double(), offsets), BFLOAT16)


def test_a_backward_pass_sends_host_boundaries_without_waiting():
    arguments, ends = grouped_arguments(bias=(4, 32)), OFFSETS[1:]
    reference = functools.partial(reference_grouped, offsets=torch.tensor([0, *ends]))
    out = planner.grouped_matmul(**arguments, ends=ends)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out.backward(torch.ones_like(out))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    verify(functools.partial(planner.grouped_matmul, ends=ends), reference, arguments, BFLOAT16)


def test_a_known_call_still_notices_modes_and_tensors_without_plain_memory():
    a, b = (normal(shape, BFLOAT16, "cuda").detach() for shape in ((24, 16), (16, 32)))
    flat = a.new_empty(64 + 24 * 32)
    out, true = flat[64:].view(24, 32), a.double() @ b.double()
    plan = planner.plan(a, b, out=out, backend="cutlass")
    calls = plan, planner.matmul
    for call in 2 * calls:
        assert_close(call(a, b, out=out), true, BFLOAT16)
    assert plan._shortcut
    for call in calls:
        assert_close(call(a._neg_view(), b, out=out), -true, BFLOAT16)
        with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
            call(forward_ad.make_dual(a, a), b, out=out)
    with pytest.raises(UnsupportedError, match="tracing"):
        make_fx(lambda a, b, out: plan(a, b, out=out))(a, b, out)
    flat.untyped_storage().resize_(0)
    for call in calls:
        with pytest.raises(UnsupportedError, match="out has no memory"):
            call(a, b, out=out)


@pytest.mark.parametrize("backend", ["cutlass", "cublas"])
def test_more_batch_entries_than_a_grid_has_rows(backend):
    """K is past the tiny kernel's limit."""
    a, b = (normal((70_000, *sides), BFLOAT16, "cuda", 0.5).detach() for sides in ((8, 40), (40, 8)))
    out = planner.matmul(a, b, out=a.new_full((70_000, 8, 8), torch.nan), backend=backend)
    assert_close(out, a.cpu().double() @ b.cpu().double(), BFLOAT16)
