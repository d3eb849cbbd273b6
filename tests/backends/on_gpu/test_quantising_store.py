"""The Hopper kernel's store that quantises, and the expert layer that uses it."""

from unittest import mock

import numpy as np
import pytest

import planner
from planner.ops import handover
from planner.running.products import REPEATS
from tests.support.arrays import library_named, put
from tests.support.quantising import CASES
from tests.support.scaled import WEIGHTS, small

pytestmark = pytest.mark.gpu
CLAMPED = planner.Activation(lambda gate, up, limit: np.minimum(gate, limit) * (up + 1), gate="interleaved")


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.sanitize] * (at in (0, 3))) for at, case in enumerate(CASES)],
    ids=str,
)
def test_each_kind_of_tile(case):
    case.check(library_named("cupy"))
    case.check(library_named("torch"), max_sms=2)  # With many tiles for each block.


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_a_layer_has_the_same_bits_either_way_at_any_token_count(name):
    library, rng = library_named(name), np.random.default_rng(0)
    samples = small((4, 2 * 320, 272), WEIGHTS), small((4, 272, 320), WEIGHTS, seed=1)
    x, ids = rng.standard_normal((300, 272)).astype("bfloat16"), rng.integers(-1, 4, (300, 2), np.int32)
    x[5, 0], x[6], ids[5] = np.inf, 0, 1
    shares, limit = np.full((300, 2), 0.5, np.float32), rng.uniform(1, 9, (4, 320)).astype(np.float32)
    bias = rng.standard_normal((4, 2 * 320)).astype(np.float32)
    weights = [sample.on(library).mT for sample in samples]
    options = {"activation": CLAMPED, "extras": [put(library, limit)], "bias_in": put(library, bias)}

    def layer(tokens):
        first, *others = (put(library, each[:tokens]) for each in (x, ids, shares))
        found = planner.moe(first, *weights, *others, **options, precision="fp8", batch_invariant=True)
        return library.read(found).astype(np.float32)

    with mock.patch.object(handover, "_is_quantised", lambda *_: False):
        passed = layer(300)
    REPEATS.clear()
    with mock.patch.object(handover, "_is_quantised", lambda *_: True):
        for tokens in (300, 300, 300, 299, 270):
            np.testing.assert_array_equal(layer(tokens), passed[:tokens])
    assert sum(known.replay is not None for known in REPEATS.values()) == 3

    x[5] = 0
    z = np.einsum("th,eih->tei", x.astype(np.float64), samples[0].elements()) + bias
    hidden = np.minimum(z[..., ::2], limit) * (z[..., 1::2] + 1)
    share = (shares[..., None] * (ids[..., None] == np.arange(4))).sum(1)
    expected = np.einsum("tei,ehi->th", hidden * share[..., None], samples[1].elements(), optimize=True)
    errors, sizes = (np.linalg.norm(np.delete(each, 5, 0), axis=1) for each in (passed - expected, expected))
    assert np.isnan(passed[5]).all() and (errors <= 0.1 * sizes).all()
