"""The products that write several results, and the weight gradient that gathers."""

from unittest import mock

import pytest
import torch

import planner
from planner.backends.gathering import GatherFirst
from planner.running.products import choose_afresh
from tests.contracts.fused_training import forced, verify_with_extras
from tests.support.autograd import moe_arguments, reference_moe, verify

pytestmark = pytest.mark.gpu


@pytest.fixture
def gathering_in_the_load():
    choose_afresh()
    with forced(gathers=True), mock.patch.object(GatherFirst, "refusal", lambda *_: "the test forbids it"):
        yield
    choose_afresh()


def layer_arguments():
    """The last tile has half of its rows, and the last box of the gathered columns is short."""
    return moe_arguments("cuda", torch.bfloat16, tokens=9000, hidden=328, inner=320, biases=True)


def test_many_tiles_with_empty_experts_and_dropped_slots(gathering_in_the_load):
    arguments = layer_arguments()
    with torch.autograd.set_detect_anomaly(True):  # It finds what was left unwritten.
        torch.full((1 << 26,), torch.nan, dtype=torch.bfloat16, device="cuda")
        first, second = (verify(planner.moe, reference_moe, arguments, torch.bfloat16)[1] for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("gate", ["interleaved", None])
def test_written_activations(gate):
    with forced(gathers=False):
        verify_with_extras(gate, 300, torch.bfloat16, "cuda", 0.04, hidden=72, inner=192, is_linear=not gate)


def step(layer, arguments):
    out = layer(**arguments)
    leaves = [tensor for tensor in arguments.values() if tensor.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, leaves, arguments["x"].detach())]


def test_a_replay_follows_new_tokens_and_routing(gathering_in_the_load):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        arguments = layer_arguments()
        step(planner.moe, arguments)
        with torch.cuda.graph(graph, stream=stream):
            replayed = step(planner.moe, arguments)
        arguments["x"].detach().neg_()
        arguments["expert_ids"].copy_(4 - arguments["expert_ids"])
        graph.replay()
        assert all(map(torch.equal, replayed, step(planner.moe, arguments)))


def test_a_compiled_step_has_the_same_bits(gathering_in_the_load):
    arguments, compiled = layer_arguments(), torch.compile(planner.moe, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, step(compiled, arguments), step(planner.moe, arguments)))
