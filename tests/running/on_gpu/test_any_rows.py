"""Row counts that a bucket's launch takes at run time: right, and with the bits of a first call."""

from dataclasses import replace

import numpy as np
import pytest

from planner.running.products import dispatcher_for
from tests.support.arrays import COLUMNS
from tests.support.calls import Call
from tests.support.elements import Values

pytestmark = pytest.mark.gpu


def plain(draw, rows):
    return {"a": draw((rows, 256)), "b": draw((256, 256))}


def updated(draw, rows):
    return plain(draw, rows) | {"c": draw((rows, 256)), "in_place": True}


def folded(draw, rows):
    return {"a": draw((2, rows // 2, 256)), "b": draw((256, 256)), "bias": draw((256,)), "allocates": True}


def batched(draw, rows):
    return {"a": draw((3, rows, 256)), "b": draw((3, 256, 256))}


def split(draw, rows):
    return {"a": draw((2, rows // 10, 8192)), "b": draw((2, 8192, 64)), "activation": "swiglu", "alpha": 0.01}


def double(draw, rows):
    return {"a": draw((rows, 72), "float64"), "b": draw((72, 40), "float64")}


def one_column(draw, rows):
    return {"a": draw((rows, 256)), "b": draw((256, 1))}


def ragged_rows(draw, rows):
    offsets = np.array([0, 17, 17, rows - 3], np.int32)
    return {"a": draw((rows, 256)), "b": draw((3, 256, 256)), "offsets": offsets, "layouts": {"b": COLUMNS}}


def ragged_sum(draw, rows):
    offsets = np.array([0, 17, 17, rows], np.int32)
    return {"a": draw((256, rows)), "b": draw((rows, 256)), "offsets": offsets, "layouts": {"a": COLUMNS}}


DENSE = [plain, updated, folded, batched, split, double, one_column]


@pytest.mark.parametrize(
    ("scenario", "backend"),
    [
        *((scenario, backend) for scenario in DENSE for backend in ("cutlass", "cublas")),
        (ragged_rows, "cutlass"),
        (ragged_sum, "cutlass"),
    ],
)
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_later_call_is_right_and_has_the_bits_of_a_first(library, scenario, backend):
    calls = [Call(library, **scenario(Values(rows).random, rows)) for rows in (630, 581, 640, 597, 611)]
    firsts = []
    for call in calls:
        dispatcher_for.cache_clear()
        firsts.append(call.verify(backend))
    for call, first in zip(calls, firsts, strict=True):
        call.reset()
        assert call.verify(backend).tobytes() == first.tobytes()


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_loop_of_plain_calls_follows_new_arrays_and_new_shapes(library):
    dispatcher_for.cache_clear()
    for seed, rows in enumerate([640] * 4):
        Call(library, **plain(Values(seed).random, rows)).verify("cutlass")
    assert dispatcher_for(False, None, None, None, "cutlass", False)._shortcut
    Call(library, **plain(Values().random, 640), alpha=2.0).verify("cutlass")
    Call(library, **plain(Values().random, 611)).verify("cutlass")


@pytest.mark.sanitize
@pytest.mark.parametrize("scenario", [batched, split, ragged_sum])
def test_a_buckets_launch_keeps_within_smaller_arrays(scenario):
    for rows in (640, 581):
        Call("torch", **scenario(Values().random, rows)).verify("cutlass")


@pytest.mark.sanitize
@pytest.mark.parametrize("cut", ["pieces 4", "pieces 4 cluster-k 2", "pieces 4 stream-k 3"])
def test_fitted_tiles_serve_fewer_rows_than_they_were_cut_for(cut):
    """The last piece is narrower than the others at 49 rows, and empty at 33 and 17."""
    draw, kernel = Values().random, "128x192 ping-pong cluster 1x2 narrowing 8 swapped"
    calls = [
        Call("cupy", draw((rows, 840)), draw((840, 328)), layouts={"b": COLUMNS}) for rows in (64, 49, 33, 17)
    ]
    backend = replace(calls[0].plan("cutlass").candidates[0], config=f"{kernel} {cut}")
    later = [call.verify(backend) for call in calls]
    for call, result in zip(calls, later, strict=True):
        dispatcher_for.cache_clear()
        call.reset()
        assert call.verify(backend).tobytes() == result.tobytes()
