"""Calls that are replayed: from the third on, with other arrays and other data."""

from unittest import mock

import numpy as np
import pytest
import torch

import planner
from planner.running.products import REPEATS
from planner.running.replays import Replay
from tests.contracts import jagged
from tests.contracts.embeddings import verify_bags, verify_lookup
from tests.contracts.experts import exact_layer, reference_layer
from tests.contracts.quantized import mxfp4
from tests.support import jagged_functions
from tests.support.arrays import COLUMNS, ROWS, Guarded, library_named, put
from tests.support.elements import Values, widen

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cupy", "torch"])
def library(request):
    return library_named(request.param)


@pytest.fixture
def replayed():
    """The results of replays. They stay alive, so that no later result finds right values in its memory."""
    results, run = [], Replay.run

    def noting(replay, addresses):
        results.append(run(replay, addresses))
        assert results[-1] is not None
        return results[-1]

    REPEATS.clear()
    with mock.patch.object(Replay, "run", noting):
        yield results


def layout_of(name, weights):
    return weights if name.startswith("w_") else ROWS


@pytest.mark.parametrize(("tokens", "weights"), [(1, COLUMNS), (300, ROWS)])
def test_experts(library, replayed, tokens, weights):
    layers = [exact_layer(tokens, 7, 3, seed=seed) for seed in range(4)]
    held = [{name: put(library, v, layout_of(name, weights)) for name, v in each.items()} for each in layers]
    for layer, arrays in zip(layers, held, strict=True):
        out = planner.moe(**arrays, activation="relu")
        np.testing.assert_array_equal(widen(library.read(out)), reference_layer(layer))
    assert len(replayed) >= 2


def test_experts_with_quantised_weights(library, replayed):
    for seed, tokens in enumerate((300, 300, 300, 299, 270)):
        samples = [mxfp4(shape, size=0.2, seed=seed + shape[1]) for shape in ((4, 128, 64), (4, 64, 64))]
        rng = np.random.default_rng(seed)
        x, ids = rng.standard_normal((tokens, 64)).astype("bfloat16"), rng.integers(4, size=(tokens, 1))
        slots = put(library, ids), put(library, np.ones((tokens, 1), np.float32))
        out = planner.moe(put(library, x), *(w.on(library).mT for w in samples), *slots)
        w_in, w_out = (w.elements()[ids[:, 0]] for w in samples)
        gate, up = np.split(np.einsum("th,tih->ti", widen(x), w_in), 2, 1)
        terms = (gate / (1 + np.exp(-gate)) * up)[:, None] * w_out
        assert (abs(widen(library.read(out)) - terms.sum(2)) <= 2**-6 * abs(terms).sum(2)).all()
    assert len(replayed) == 3


def test_experts_at_new_token_counts(library, replayed):
    for tokens in (300, 301, 299, 290, 317, 270):
        layer = exact_layer(tokens, 7, 3, seed=tokens)
        out = planner.moe(**{name: put(library, v) for name, v in layer.items()}, activation="relu")
        np.testing.assert_array_equal(widen(library.read(out)), reference_layer(layer))
    assert len(replayed) >= 2


def test_training_steps_at_new_token_counts(replayed):
    def step(tokens):
        layer = exact_layer(tokens, 7, 3, seed=tokens)
        tensors = {name: put("torch", v, layout_of(name, COLUMNS)).detach() for name, v in layer.items()}
        del tensors["bias_out"]  # Its share of the routing weights' gradient is added by PyTorch.
        leaves = [tensor.requires_grad_() for tensor in tensors.values() if tensor.is_floating_point()]
        out = planner.moe(**tensors, activation="relu")
        return [out, *torch.autograd.grad(out, leaves, leaves[0].detach().clone())]

    *_, last = map(step, (300, 301, 302))
    assert sum(isinstance(result, list) for result in replayed) >= 2
    REPEATS.clear()
    torch.testing.assert_close(last, step(302), rtol=0, atol=0)


def test_embeddings(library, replayed):
    for seed in range(4):
        values = Values(seed)
        weight, indices = values.small_integers((20, 136)), values.generator.integers(20, size=60 + seed)
        offsets = np.sort([0, *values.generator.integers(60, size=5 + seed)])
        verify_lookup(library, weight, indices)
        verify_bags(library, weight, indices, offsets, weights=values.small_integers(60 + seed))
    assert len(replayed) >= 4


@pytest.mark.parametrize("name", ["softmax", "prepend", "attention"])
def test_jagged(library, replayed, name):
    for turn in range(4):
        edges = jagged_functions.edges_of(np.roll(jagged_functions.LENGTHS, turn))
        function = jagged_functions.function_for(name, edges)
        values = [np.roll(array, turn, axis=0) for array in jagged.inputs_of(function, "bfloat16")]
        result = function.call(put(library, edges), *(put(library, array) for array in values))
        expected = function.reference(edges, *(torch.from_numpy(widen(array)) for array in values))
        jagged.assert_close(library.read(result), expected.numpy(), function.exact)
    assert len(replayed) >= 2


def test_in_a_capture(library, replayed):
    first, changed = exact_layer(300, 7, 3), exact_layer(300, 7, 3, seed=1)
    held = {name: Guarded(library, v.shape, v.dtype, values=v) for name, v in first.items()}

    def work():
        return planner.moe(**{name: guarded.array for name, guarded in held.items()}, activation="relu")

    work(), work()
    replay, out = library.capture(work)
    assert replayed[-1] is out
    for name, values in changed.items():
        held[name].fill(values)
    replay()
    np.testing.assert_array_equal(widen(library.read(out)), reference_layer(changed))
