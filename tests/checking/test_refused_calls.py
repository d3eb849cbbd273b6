"""A call that makes no sense raises before it writes, and the message names the argument."""

import numpy as np
import pytest

import planner
from planner import Spec

A, B = np.ones((4, 6), np.float32), np.ones((6, 8), np.float32)
STACK, OFFSETS = np.ones((2, 6, 8), np.float32), np.array([0, 1, 4])


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def typed(a, b=None):
    return {"a": A.astype(a), "b": B.astype(b or a), "out": None}


# name: (what differs from a good call, a pattern for the message)
DENSE = {
    "depths": ({"b": ones(5, 8)}, r"\(4, 6\).*\(5, 8\)"),
    "batches": ({"a": ones(2, 4, 6), "b": ones(3, 6, 8)}, "batch"),
    "scalar operand": ({"a": ones()}, r"a has shape \(\)"),
    "no array": ({"a": "text"}, "a is a str"),
    "missing operand": ({"b": None}, "b is"),
    "a Spec": ({"a": Spec((4, 6), "float32")}, "Spec"),
    "mixed types": (typed(np.float32, np.int8), "float32.*int8"),
    "float meets integer": (typed(np.int8, np.float16), "int8.*float16"),
    "int32 operands": (typed(np.int32), "a is int32"),
    "bool operands": (typed(bool), "bool"),
    "c shape": ({"c": ones(3, 8)}, r"c has shape \(3, 8\)"),
    "c adds a batch": ({"c": ones(2, 4, 8)}, "c has shape"),
    "integer c": ({"c": ones(4, 8, dtype=np.int32)}, "c is int32"),
    "bias length": ({"bias": ones(4)}, r"bias has shape \(4,\).*\(8,\)"),
    "bias for each row": ({"bias": ones(4, 8)}, "bias has shape"),
    "complex bias": ({"bias": ones(8, dtype=np.complex64)}, "bias is complex64"),
    "alpha type": ({"alpha": ones(8, dtype=np.complex64)}, "alpha is complex64.*float32"),
    "alpha length": ({"alpha": ones(4)}, "alpha has shape"),
    "alpha text": ({"alpha": "2"}, "alpha"),
    "complex alpha": ({"alpha": 1j}, "alpha"),
    "beta vector": ({"c": ones(4, 8), "beta": ones(8)}, r"beta has shape \(8,\)"),
    "beta text": ({"c": ones(4, 8), "beta": "2"}, "beta is a str"),
    "complex beta array": ({"c": ones(4, 8), "beta": ones(dtype=np.complex64)}, "beta is complex64"),
    "beta without c": ({"beta": 0.5}, "beta was given without c.*c=out"),
    "beta array without c": ({"beta": ones()}, "beta was given without c.*c=out"),
    "row_scale length": ({"row_scale": ones(8)}, r"row_scale has shape \(8,\).*\(4,\)"),
    "row_scale for rows or for batches": (
        {"a": ones(4, 4, 6), "row_scale": ones(4, 1), "out": None},
        r"row_scale has shape \(4, 1\).*either.*\(4, 1, 1\).*\(1, 4, 1\)",
    ),
    "activation": ({"activation": "tanh"}, "activation is 'tanh'.*relu"),
    "callable activation": ({"activation": np.tanh}, "activation"),
    "odd gate": ({"b": ones(6, 7), "activation": "swiglu", "out": None}, "even"),
    "complex activation": (typed(np.complex64) | {"activation": "relu"}, "activation"),
    "precision": ({"precision": "fast"}, "precision is 'fast'.*tf32"),
    "tf32 on float16": (typed(np.float16) | {"precision": "tf32"}, "precision"),
    "backend": ({"backend": "cudnn"}, "backend is 'cudnn'.*cutlass"),
    "out_dtype": ({"out_dtype": "float12", "out": None}, "out_dtype"),
    "out_dtype against out": ({"out_dtype": np.float16}, "out is float32.*float16"),
    "real result of complex": (typed(np.complex64) | {"out_dtype": np.float32}, "out_dtype"),
    "out shape": ({"out": ones(8, 4)}, r"out has shape \(8, 4\).*\(4, 8\)"),
    "out before the gate": ({"activation": "geglu"}, r"\(4, 4\)"),
    "read-only out": ({"out": read_only(ones(4, 8))}, "read-only"),
    "out no array": ({"out": [[0.0] * 8] * 4}, "out"),
}

GROUPED = {
    "no boundaries": ({"offsets": None}, "offsets.*ends"),
    "both boundaries": ({"ends": OFFSETS[1:]}, "offsets.*ends"),
    "ends as offsets": ({"offsets": OFFSETS[1:]}, "offsets has 2 entries.*ends"),
    "offsets as ends": ({"offsets": None, "ends": OFFSETS}, "ends has 3 entries"),
    "float offsets": ({"offsets": OFFSETS.astype(float)}, "offsets is float64"),
    "fractional offsets": ({"offsets": [0, 1.5, 4]}, "offsets"),
    "2-D offsets": ({"offsets": OFFSETS[None]}, "offsets has shape"),
    "falling offsets": ({"offsets": [0, 3, 2]}, r"offsets\[2\] is 2"),
    "offsets past T": ({"offsets": [0, 3, 5]}, r"offsets\[2\] is 5.*0\.\.4"),
    "offsets past int32": ({"offsets": [0, 3, 2**32 + 4]}, r"offsets\[2\]"),
    "negative ends": ({"offsets": None, "ends": [-1, 4]}, r"ends\[0\] is -1"),
    "two stacks": ({"a": ones(2, 4, 6)}, r"\(T, K\)"),
    "depths": ({"b": ones(2, 5, 8)}, r"\(2, 5, 8\)"),
    "bias groups": ({"bias": ones(3, 8)}, r"bias has shape \(3, 8\).*\(2, 8\)"),
    "beta without c": ({"beta": 2}, "c=out"),
    "gated columns": ({"a": ones(2, 4, 6), "b": B, "activation": "swiglu", "out": None}, "columns"),
}

LISTS = {
    "lengths": ({"b": [B]}, "b has 1"),
    "no list": ({"b": STACK}, "b is"),
    "offsets": ({"offsets": OFFSETS}, "offsets"),
    "member depth": ({"b": [B, ones(5, 8)]}, r"b\[1\]"),
    "member rank": ({"a": [A, ones(6)]}, r"a\[1\]"),
    "member bias": ({"bias": [ones(8), ones(7)]}, r"bias\[1\]"),
    "beta without any c": ({"beta": 0.5}, r"beta\[0\].*c=out"),
    "a member's beta without its c": ({"c": [ones(8), None], "beta": [2, 3]}, r"beta\[1\].*c\[1\]"),
    "scalar count": ({"alpha": [1.0, 2.0, 3.0]}, "alpha has 3"),
    "mixed types": ({"a": [A, A.astype(float)], "b": [B, B.astype(float)]}, "float32 and float64"),
}


def assert_refused(function, good, change, pattern):
    with pytest.raises(planner.InvalidProblemError, match=pattern):
        function(**good | change)
    assert np.isnan(good["out"]).all()


def poisoned():
    return np.full((4, 8), np.nan, np.float32)


@pytest.mark.parametrize("name", DENSE)
def test_dense(name):
    assert_refused(planner.matmul, {"a": A, "b": B, "out": poisoned(), "backend": "host"}, *DENSE[name])


@pytest.mark.parametrize("name", GROUPED)
def test_grouped(name):
    good = {"a": A, "b": STACK, "offsets": OFFSETS, "out": poisoned(), "backend": "host"}
    assert_refused(planner.grouped_matmul, good, *GROUPED[name])


@pytest.mark.parametrize("name", LISTS)
def test_lists(name):
    good = {"a": [A, A], "b": [B, B], "out": [poisoned(), poisoned()], "backend": "host"}
    assert_refused(planner.grouped_matmul, good, *LISTS[name])


def test_two_members_cannot_share_an_out():
    shared = poisoned()
    good = {"a": [A, A], "b": [B, B], "out": [shared, shared], "backend": "host"}
    assert_refused(planner.grouped_matmul, good, {}, "out")


def test_a_bad_call_is_refused_even_after_a_good_one_of_the_same_shapes():
    planner.grouped_matmul(A, STACK, OFFSETS, out=poisoned(), backend="host")
    good = {"a": A, "b": STACK, "offsets": OFFSETS, "out": poisoned(), "backend": "host"}
    assert_refused(planner.grouped_matmul, good, {"offsets": np.array([0, 3, 2])}, "offsets")
    assert_refused(planner.grouped_matmul, good, {"out": read_only(poisoned())}, "read-only")


@pytest.mark.parametrize("shape", [(2**31, 8, 8), (8, 2**31, 8), (8, 8, 2**31)], ids=list("MNK"))
def test_sides_past_the_limit_are_refused_at_once(shape):
    m, n, k = shape
    with pytest.raises(planner.UnsupportedError, match="limit"):
        planner.plan(Spec((m, k), "float16"), Spec((k, n), "float16"), target="h100")


def test_groups_past_the_limit_are_refused_at_once():
    def plan(groups):
        a, b, ends = Spec((64, 8), "float16"), Spec((groups, 8, 8), "float16"), Spec((groups,), "int32")
        return planner.plan_grouped(a, b, ends=ends, target="h100")

    assert plan(2**20).backend == "cutlass"
    with pytest.raises(planner.UnsupportedError, match="limit"):
        plan(2**20 + 1)


def test_the_errors_share_one_base():
    for error in (planner.InvalidProblemError, planner.UnsupportedError, planner.WorkspaceError):
        assert issubclass(error, planner.PlannerError)
    assert issubclass(planner.InvalidProblemError, ValueError)
