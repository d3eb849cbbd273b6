"""Bad device data is reported without a wait, once, and the GPU stays usable."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import planner
from planner import InvalidProblemError, jagged
from tests.support.arrays import library_named, put
from tests.support.elements import full, widen

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[3]


@pytest.fixture
def cupy():
    return library_named("cupy").xp


def ones(*shape, dtype="bfloat16"):
    return put("cupy", full(shape, 1, dtype))


def integers(values, dtype="int64"):
    return put("cupy", np.array(values, dtype))


def products(a, b, dtype="bfloat16", keyword="offsets", index="int32"):
    return lambda values: planner.grouped_matmul(
        ones(*a, dtype=dtype), ones(*b, dtype=dtype), **{keyword: integers(values, index)}
    )


def on_rows(function):
    return lambda values: function(ones(8, 16), integers(values))


def bags(values):
    return planner.embedding_bag(ones(8, 16), integers([1, 2, 3, 4]), integers(values))


def in_one_bag(function, *grad):
    return lambda values: function(
        *(ones(*shape) for shape in grad), ones(8, 16), integers(values), integers([0])
    )


MANY = list(range(5000))
# A call, the kind of its data, good values and bad ones.
CASES = {
    "rows": (products((64, 64), (2, 64, 64)), "boundaries", [3, 3, 64], [[0, 9, 8], [-1, 0, 9], [0, 9, 65]]),
    "columns": (products((2, 64, 64), (64, 64), keyword="ends"), "boundaries", [0, 64], [[9, 8], [-1, 8]]),
    "sums": (products((64, 64), (64, 64), index="int64"), "boundaries", [0, 9, 60], [[0, 9, 2**32 + 9]]),
    "portable": (products((64, 16), (2, 16, 16), "float64"), "boundaries", [0, 9, 64], [[0, 9, 8]]),
    "the last of many": (products((5000, 64), (4999, 64, 64)), "boundaries", MANY, [[*MANY[:-1], 7]]),
    "lookup": (on_rows(planner.embedding), "indices", [0, 7], [[0, 8], [-1, 0], [2**32, 0]]),
    "lookup's gradient": (
        lambda values: planner.embedding_backward(ones(2, 16), ones(8, 16), integers(values)),
        "indices",
        [0, 7],
        [[0, 8]],
    ),
    "bag": (in_one_bag(planner.embedding_bag), "indices", [0, 1, 2, 3, 7], [[0, 1, 2, 3, 8]]),
    "bag's gradient": (in_one_bag(planner.embedding_bag_backward, (1, 16)), "indices", [7], [[-1]]),
    "bag offsets": (bags, "bag offsets", [0, 4, 4], [[2, 4], [0, 3, 2], [0, 5]]),
    "sequences": (on_rows(jagged.jagged_softmax), "jagged", [1, 1, 8], [[0, 5, 4], [-1, 2], [0, 9]]),
    "blocks": (
        lambda values: jagged.jagged2_softmax(ones(13), integers(values)),
        "jagged",
        [0, 2, 5],
        [[0, 4]],
    ),
    "rectangular blocks": (
        lambda values: jagged.jagged_jagged_bmm_jagged_out(
            ones(5, 72), ones(8, 72), integers([0, 2, 5]), y_offsets=integers(values), total=20
        ),
        "jagged",
        [0, 4, 8],
        [[0, 5, 4], [-1, 2, 4], [0, 8, 9], [0, 1, 8]],
    ),
    "room": (
        lambda values: jagged.dense_to_jagged(ones(2, 3, 16), integers(values), total=6),
        "jagged",
        [0, 3, 6],
        [[0, 4, 6], [4, 6, 7]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_is_named_once_and_good_data_is_not(cupy, name):
    call, kind, good, bad = CASES[name]
    for values in bad:
        call(values)
        with pytest.raises(InvalidProblemError, match=kind):
            planner.synchronize()
        call(good)
        planner.synchronize()


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_the_next_call_raises_before_it_writes(cupy, library):
    x, out = put(library, full((64, 64), 1)), put(library, full((64, 64), 7))
    bad, row = put(library, np.array([64])), put(library, np.array([0]))
    plan = planner.plan(x, x, out=out)
    for _ in range(2):  # the second takes the shortcut
        plan(x, x, out=put(library, full((64, 64), 0)))
    for call in (
        lambda: plan(x, x, out=out),
        lambda: planner.matmul(x, x, out=out),
        lambda: planner.embedding(x, row),
        lambda: planner.prepare(x, "b"),
    ):
        planner.embedding(x, bad)
        cupy.cuda.Device().synchronize()
        with pytest.raises(InvalidProblemError, match="embedding indices"):
            call()
        assert (widen(library_named(library).read(out)) == 7).all()
    assert (widen(library_named(library).read(plan(x, x, out=out))) == 64).all()


def test_every_replay_of_bad_data_is_reported(cupy):
    table, indices = ones(8, 16), integers([1, 2])
    replay, _ = library_named("cupy").capture(lambda: planner.embedding(table, indices))
    for _ in range(2):
        indices[1] = 8
        cupy.cuda.Device().synchronize()
        replay()
        with pytest.raises(InvalidProblemError, match="indices"):
            planner.synchronize()
    indices[1] = 7
    cupy.cuda.Device().synchronize()
    replay()
    planner.synchronize()


def test_foreign_experts_stay_valid(cupy):
    ids = integers([[0, -1], [2, 1]])
    out = planner.moe(ones(2, 64), ones(2, 64, 64), ones(2, 64, 64), ids, ones(2, 2), activation=None)
    planner.synchronize()
    assert (widen(out.get()) == 64 * 64).all()


def test_a_forked_worker_uses_the_host_and_the_end_of_the_process_tells():
    program = """
import sys
sys.modules["torch"] = None
import os, cupy, numpy as np, planner
x = np.ones((1024, 1024))
plan = planner.plan(x, x)
assert plan.backend != "host" and (plan(x, x) == 1024).all() and (planner.matmul(x, x) == 1024).all()
if not os.fork():
    results = plan(x, x), planner.matmul(x, x), planner.matmul(x[1:], x)
    os._exit(int(not all((each == 1024).all() for each in results) or plan.last_run["backend"] != "host"))
assert os.wait()[1] == 0
planner.embedding(cupy.ones((8, 16), "float32"), cupy.array([8]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "gemm-planner: an earlier call on GPU 0 was given embedding indices" in done.stderr
