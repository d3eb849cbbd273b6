"""One small piece of work for each route and layer, for the tests of what all of them promise."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import planner
from planner import jagged
from tests.contracts.embeddings import assert_rounded, draw, reference_bags
from tests.contracts.experts import exact_layer, reference_layer
from tests.contracts.grouped import int32, listed, ragged
from tests.support.arrays import Layout, put
from tests.support.calls import Call
from tests.support.elements import Values, full, widen


def dense(m, n, k, dtype="bfloat16", seed=0, **keywords):
    values = Values(seed)
    return {"a": values.small_integers((m, k), dtype), "b": values.small_integers((k, n), dtype), **keywords}


# name: (backend, the call's values for a seed). Together they need every kind of helper kernel and copy.
WORK = {
    "cutlass": ("cutlass", lambda seed: dense(256, 256, 256, seed=seed)),
    "split-k": ("cutlass", lambda seed: dense(64, 64, 16384, seed=seed)),
    "packed": (
        "cutlass",
        lambda seed: dense(640, 640, 640, seed=seed, layouts={"a": Layout(spacing="strided")}),
    ),
    "float64": ("cutlass", lambda seed: dense(64, 64, 64, "float64", seed)),
    "rows": ("cutlass", lambda seed: ragged("rows", 3, 300, seed=seed) | {"ends": int32([1, 130, 280])}),
    "host-offsets": ("cutlass", lambda seed: ragged("rows", 3, 300, seed=seed) | {"ends": [1, 130, 280]}),
    "list": ("cutlass", lambda seed: listed([(64, 256, 256), (200, 72, 8)], seed=seed)),
    "cublas": ("cublas", lambda seed: dense(256, 256, 256, seed=seed)),
    "cublas-float64": ("cublas", lambda seed: dense(7, 9, 11, "float64", seed)),
    "cublas-epilogue": (
        "cublas",
        lambda seed: dense(64, 64, 64, seed=seed, bias=full(64, 3), activation="relu"),
    ),
    "ozaki": (planner.Ozaki(moduli=15), lambda seed: dense(130, 140, 150, "float64", seed)),
}


class Job(NamedTuple):
    """`run()` gives a list of new arrays, and `check(those)` holds them to the reference."""

    run: Callable
    check: Callable


def _product(library, backend, values):
    call = Call(library, **values, exact=True, allocates=True)
    if isinstance(values["a"], list):
        return Job(lambda: call.run(backend), call.check)
    return Job(lambda: [call.run(backend)], lambda results: call.check(*results))


def _exactly(library, expected, dtype):
    def check(results):
        for result, values in zip(results, expected, strict=True):
            assert_rounded(library, result, values, dtype)

    return check


def _moe(library, seed):
    layer = exact_layer(300, 7, 3, seed=seed)
    arrays = {name: put(library, values) for name, values in layer.items()}
    check = _exactly(library, [reference_layer(layer)], layer["x"].dtype)
    return Job(lambda: [planner.moe(**arrays, activation="relu")], check)


def _bags(library, seed):
    weight, grad = (Values(seed).small_integers((rows, 136)) for rows in (20, 4))
    indices, offsets = draw(20, 150), np.array([0, 3, 3, 90])
    expected = reference_bags(weight, indices, [*offsets, len(indices)], grad)[:2]
    incoming, *arrays = (put(library, values) for values in (grad, weight, indices, offsets))
    return Job(
        lambda: [planner.embedding_bag(*arrays), planner.embedding_bag_backward(incoming, *arrays)],
        _exactly(library, expected, weight.dtype),
    )


def _jagged(library, seed):
    x, offsets = Values(seed).small_integers((70, 16)), np.array([0, 5, 5, 70])
    pieces = [widen(x[begin:end]) for begin, end in pairwise(offsets)]
    blocks = np.concatenate([(piece @ piece.T).ravel() for piece in pieces])
    padded = np.stack([np.pad(piece, ((0, 66 - len(piece)), (0, 0))) for piece in pieces])
    values, edges = put(library, x), put(library, offsets)
    return Job(
        lambda: [
            jagged.jagged_jagged_bmm_jagged_out(values, values, edges, total=blocks.size),
            jagged.jagged_to_padded_dense(values, edges, 66),
        ],
        _exactly(library, [blocks, padded], x.dtype),
    )


_OTHERS = {
    "jagged": _jagged,
    "moe": _moe,
    "bags": _bags,
    "automatic-ozaki": lambda library, seed: _product(library, "ozaki", WORK["ozaki"][1](seed)),
}
JOBS = [*WORK, *_OTHERS]
JOBS_THAT_NEVER_WAIT = [name for name in JOBS if name != "automatic-ozaki"]


def make_job(library, name, seed=0):
    if name in _OTHERS:
        return _OTHERS[name](library, seed)
    backend, values = WORK[name]
    return _product(library, backend, values(seed))
