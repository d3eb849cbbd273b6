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


def test_many_tiles_with_empty_experts_and_dropped_slots(gathering_in_the_load):
    """The last tile has half of its rows, and the last box of the gathered columns is short."""
    arguments = moe_arguments("cuda", torch.bfloat16, tokens=9000, hidden=328, inner=320, biases=True)
    with torch.autograd.set_detect_anomaly(True):  # It finds what was left unwritten.
        torch.full((1 << 26,), torch.nan, dtype=torch.bfloat16, device="cuda")
        first, second = (verify(planner.moe, reference_moe, arguments, torch.bfloat16)[1] for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("gate", ["interleaved", None])
def test_written_activations(gate):
    with forced(gathers=False):
        verify_with_extras(gate, 300, torch.bfloat16, "cuda", 0.04, hidden=72, inner=192, is_linear=not gate)
