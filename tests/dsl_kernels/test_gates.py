"""The exchange between lanes that pairs an interleaved gate's sums, on a warp made of NumPy arrays."""

from types import SimpleNamespace

import numpy as np
import pytest

from dsl_kernels.spec import EpilogueSpec
from planner import Activation

gates = pytest.importorskip("dsl_kernels.epilogue.gates")
LANE = np.arange(32)


class Warp(np.ndarray):
    def __new__(cls, values):
        return np.broadcast_to(values, 32).view(cls)


def fragments_of(matrix):
    def four(row, col):
        return [Warp(matrix[row + LANE // 4 + r, col + LANE % 4 * 2 + c]) for r in (0, 8) for c in (0, 1)]

    return [[four(row, col) for col in range(0, matrix.shape[1], 8)] for row in range(0, len(matrix), 16)]


@pytest.mark.parametrize("transposed", [False, True])
def test_each_lane_gets_both_sums_of_its_own_results(transposed, monkeypatch):
    arch = SimpleNamespace(lane_idx=lambda: Warp(LANE), shuffle_sync=lambda values, lanes: values[lanes])
    monkeypatch.setattr(gates, "cute", SimpleNamespace(arch=arch))
    monkeypatch.setattr(gates, "ptx", SimpleNamespace(select=lambda *given: Warp(np.where(*given))))
    activation = Activation(lambda gate, up: gate * up, gate="interleaved").expression
    spec = EpilogueSpec("float32", "float32", activation=activation, transposed=transposed)
    sums = np.arange(64 * 32).reshape(64, 32)
    halves = [fragments_of(sums[half::2] if transposed else sums[:, half::2]) for half in (0, 1)]
    for i, j in np.ndindex(len(halves[0]), len(halves[0][0])):
        found = gates.halves_of(spec, [fragments_of(sums)], i, j)
        np.testing.assert_array_equal(found, [half[i][j] for half in halves])
