"""The embeddings' `c=`, `out=`, `stream=` and winning rows on a GPU."""

import numpy as np
import pytest

import planner
from tests.contracts.embedding_outputs import (
    EmbeddingOutputContract,
    assert_holds,
    guarded,
    integers,
    lookup_gradient,
    verify_added,
)
from tests.contracts.embeddings import draw
from tests.support.arrays import Guarded, library_named, put
from tests.support.elements import Values

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cupy", "torch"])
def library(request):
    return library_named(request.param)


class TestEmbeddingOutputs(EmbeddingOutputContract):
    pass


def test_an_added_gradient_has_the_bits_of_the_dense_one():
    cupy = library_named("cupy")
    indices = put(cupy, np.minimum(np.random.default_rng(0).zipf(1.2, 100_000), 999))
    c, grad = Values().random((1000, 20), "float32"), put(cupy, Values(1).random((100_000, 20), "float32"))
    expected = c + cupy.read(planner.embedding_backward(grad, put(cupy, c), indices))
    for _ in range(5):
        total = put(cupy, c)
        planner.embedding_backward(grad, total, indices, c=total, out=total)
        np.testing.assert_array_equal(cupy.read(total), expected)


@pytest.mark.bad_data
def test_a_bad_index_is_skipped_and_reported(library):
    verify_added(library, np.array([3, 20, -1, 3], np.int32), 20, 20)


def test_each_replay_of_a_graph_adds_the_present_data(library):
    grad, first, second = integers((300, 20)), draw(600, 300, "int32"), draw(3, 300, "int32")
    total, indices = guarded(library, np.zeros((600, 20), np.float32)), guarded(library, first)
    arrays = put(library, grad), total.array, indices.array
    replay, _ = library.capture(lambda: planner.embedding_backward(*arrays, c=total.array, out=total.array))
    replay()
    indices.fill(second)
    replay()
    assert_holds(total, lookup_gradient(grad, first, 600) + lookup_gradient(grad, second, 600))


def test_runs_on_the_stream_that_is_given(library):
    """Also once the call is replayed."""
    values, indices = integers((20, 20)), draw(20, 20, "int32")
    source, late = guarded(library, values), Guarded(library, values.shape, values.dtype)
    on_device, stream = put(library, indices), library.new_stream()
    for _ in range(4):
        late.fill()
        total = guarded(library, values)
        with library.use(stream):
            library.copy_late(late.buffer, source.buffer)
        found = planner.embedding(late.array, on_device, stream=stream)
        planner.embedding_backward(found, late.array, on_device, c=late.array, out=total.array, stream=stream)
        np.testing.assert_array_equal(library.read(found), values[indices])
        assert_holds(total, values + lookup_gradient(values[indices], indices, 20))
