"""Lists whose row counts and addresses change at every call."""

import random

import numpy as np
import pytest

import planner
from tests.support.arrays import library_named, put
from tests.support.elements import Values, round_to, widen

pytestmark = pytest.mark.gpu

SIDES = [(64, 256), (136, 72), (64, 256), (256, 128), (64, 256), (72, 136)]
WITH_MAPS = "128x192 ping-pong cluster 2x1 dynamic"


class Members:
    """Small integers, so that every sum is exact."""

    def __init__(self, library):
        self.library, self.values, self.generator = library, Values(), random.Random(0)
        self.weights = [self.values.small_integers(sides) for sides in SIDES]
        self.b = [put(library, weights) for weights in self.weights]

    def new_rows(self):
        """Slices of one matrix for each member."""
        most = self.generator.choice([40, 700])
        rows = [self.generator.choice([0, 1, *[self.generator.randint(2, most)] * 6]) for _ in SIDES]
        whole = [self.values.small_integers((m + 2, k)) for m, (k, _) in zip(rows, SIDES, strict=True)]
        self.inputs = [each[1:-1] for each in whole]
        return [put(self.library, each)[1:-1] for each in whole]

    def backend(self, config):
        """Lists this small would all go to the portable kernel, which has no tensor maps."""
        a = [planner.Spec((300, k), "bfloat16") for k, _ in SIDES]
        found = [each for each in planner.plan_grouped(a, self.b).candidates if each.config == config]
        return found[0] if found else pytest.skip(f"this GPU has no {config}")

    def check(self, results):
        for result, a, b in zip(results, self.inputs, self.weights, strict=True):
            assert tuple(result.shape) == (len(a), b.shape[1])
            if len(a):
                expected = round_to(widen(a) @ widen(b), a.dtype)
                np.testing.assert_array_equal(widen(self.library.read(result)), widen(expected))


@pytest.fixture(params=["cupy", "torch"])
def members(request):
    return Members(library_named(request.param))


@pytest.mark.parametrize("config", [WITH_MAPS, "portable 64x64x64", "gemmEx"])
def test_many_changing_row_counts(members, config):
    backend = members.backend(config)
    for call in range(30):
        a, stream = members.new_rows(), members.library.new_stream() if call % 5 == 4 else None
        members.check(planner.grouped_matmul(a, members.b, backend=backend, stream=stream))


@pytest.mark.parametrize("config", [WITH_MAPS, "gemmEx"])
def test_results_that_are_given(members, config):
    backend = members.backend(config)
    for _ in range(8):
        a = members.new_rows()
        unset = [
            np.full((len(x) + 2, n), np.nan, x.dtype) for x, (_, n) in zip(members.inputs, SIDES, strict=True)
        ]
        out = [put(members.library, each)[1:-1] for each in unset]
        planner.grouped_matmul(a, members.b, out=out, backend=backend)
        members.check(out)


def test_a_replay_keeps_its_rows_while_other_calls_change_theirs(members):
    backend = members.backend(WITH_MAPS)

    def multiply(a):
        return planner.grouped_matmul(a, members.b, backend=backend)

    multiply(members.new_rows())
    a, inputs = members.new_rows(), members.inputs
    replay, results = members.library.capture(lambda: multiply(a))
    for _ in range(5):
        members.check(multiply(members.new_rows()))
    replay()
    members.inputs = inputs
    members.check(results)
