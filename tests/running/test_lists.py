"""A list is checked whole before it writes, in little time and memory."""

import numpy as np
import pytest
import torch

import planner
from planner import UnsupportedError
from planner.checking import aliasing
from planner.running import dispatch, prepared
from planner.running.products import dispatcher_for

# name: (the second member's a, its out)
FAULTS = {
    "depth": lambda x: (x[:, :3], x.clone()),
    "shape of out": lambda x: (x, x[:3].clone()),
    "type of out": lambda x: (x, x.to(torch.complex128)),
    "conjugated out": lambda x: (x, x.clone().conj()),
    "self-overlapping out": lambda x: (x, x[:1].clone().expand(4, 4)),
    "a requires gradients": lambda x: (x.clone().requires_grad_(), x.clone()),
    "out requires gradients": lambda x: (x, x.clone().requires_grad_()),
    "a has no memory": lambda x: (x.to("meta"), x.clone()),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_a_later_members_fault_leaves_the_first_out_alone(name, autocast):
    x, first = torch.ones(4, 4, dtype=torch.complex64), torch.zeros(4, 4, dtype=torch.complex64)
    a, out = FAULTS[name](x)
    with torch.autocast("cpu", enabled=autocast), pytest.raises(planner.PlannerError):
        planner.grouped_matmul([x, a], [x, x], out=[first, out])
    assert not first.any()


def test_results_that_had_to_be_copied_may_not_overlap_either():
    x, shared = np.ones((4, 4)), np.zeros((4, 4), ">f8")
    with pytest.raises(planner.InvalidProblemError, match=r"out\[0\] and out\[1\] overlap"):
        planner.grouped_matmul([x, x], [x, x], out=[shared, shared])
    assert not shared.any()


def test_the_cache_counts_members(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_MEMBERS", 25, raising=False)
    launches = dispatcher_for(True, None, None, None, "host", False).launches
    for rows, members, kept in [(1, 10, 1), (2, 10, 2), (3, 10, 2), (4, 1, 3), (5, 40, 1), (6, 1, 1)]:
        planner.grouped_matmul([np.ones((rows, 2))] * members, [np.ones((2, 2))] * members, backend="host")
        assert len(launches) == kept


BLOCKS = {
    "columns": lambda matrix: np.split(matrix, 128, axis=1),
    "reversed columns": lambda matrix: np.split(matrix[::-1, ::-1], 128, axis=1),
    "rows, column-major": lambda matrix: np.split(matrix.T, 128),
    "interleaved columns": lambda matrix: [matrix[:, first::128] for first in range(128)],
    "grid": lambda matrix: [block for band in np.split(matrix, 2) for block in np.split(band, 64, axis=1)],
}


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_of_one_matrix_are_not_compared_pair_by_pair(name, monkeypatch):
    compared, overlaps = [], aliasing.overlaps
    monkeypatch.setattr(aliasing, "overlaps", lambda *pair: compared.append(pair) or overlaps(*pair))
    out = BLOCKS[name](np.ones((8, 256)))
    a, b = np.ones((len(out[0]), 3)), np.ones((3, out[0].shape[1]))
    planner.grouped_matmul([a] * 128, [b] * 128, c=out, alpha=list(range(1, 129)), out=out, backend="host")
    assert all((block == 3 * place + 1).all() for place, block in enumerate(out, 1))
    assert len(compared) <= len(out)


class Unlisted(list):
    def __len__(self):
        return 2**20 + 1

    def __iter__(self):
        raise AssertionError("a member was looked at")


@pytest.mark.parametrize("function", [planner.grouped_matmul, planner.plan_grouped])
def test_too_many_groups_are_refused_before_any_is_looked_at(function):
    with pytest.raises(UnsupportedError, match="limit"):
        function(Unlisted(), Unlisted())
    with pytest.raises(UnsupportedError, match="limit"):
        function(np.ones((4, 4)), np.ones((4, 4)), range(2**50))


@pytest.mark.parametrize(
    ("shape", "dtype", "pattern"),
    [
        ((2**31, 1), "int8", "limit"),
        ((2**31,), ">f4", "limit"),
        ((2**16, 2**15, 1, 1), "int8", "limit"),
        ((4, 4), "int64", "x is int64"),
    ],
)
def test_prepare_checks_before_it_copies(shape, dtype, pattern, monkeypatch):
    monkeypatch.setattr(prepared.arrays.NUMPY, "empty", None)
    with pytest.raises(planner.PlannerError, match=pattern):
        planner.prepare(np.broadcast_to(np.ones((), dtype), shape), "a")
