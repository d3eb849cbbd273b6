"""A layer's training step, with its products made to take over every pass that they can."""

from contextlib import contextmanager
from unittest import mock

import torch

from planner.ops import expert_gradients
from tests.contracts.activations import MIXED, assert_same_training, fused_layer, layer_tensors, plain_layer


@contextmanager
def forced(gathers):
    def run(rows, step, ways, routing, by_token, by_slot, *others):
        way = ways[-1]._replace(gathers=gathers and ways[-1].gathers)
        return step(rows, way, routing, by_token, *by_slot, *others)

    with mock.patch.object(expert_gradients, "run_fastest", run):
        yield


def verify_with_extras(gate, tokens, dtype, device, tolerance, **sizes):
    """The extras are not learned, as their gradients would need a pass."""
    leaves, ids = layer_tensors(gate, tokens, dtype, device, **sizes)
    extras = {name: leaves.pop(name).detach() for name in ("matrix", "row", "column")}
    exact, activation = {name: extra.to("cpu", torch.float64) for name, extra in extras.items()}, MIXED[gate]
    assert_same_training(
        lambda **given: fused_layer(activation.traced, ids, **given, **extras),
        lambda **given: plain_layer(activation, ids.cpu(), **given, **exact),
        leaves,
        tolerance,
    )
