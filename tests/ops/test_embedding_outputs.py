"""The embeddings' `c=`, `out=`, `stream=` and winning rows on the host, and on a pretended GPU."""

import tracemalloc
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import planner
from planner import InvalidProblemError, UnsupportedError
from planner.gpu import driver
from planner.ops import embeddings
from tests.contracts.embedding_outputs import EmbeddingOutputContract
from tests.support.arrays import library_named
from tests.support.pretended_tensors import pretended_tensors

TABLE, INDICES, OFFSETS = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([0, 3, 1]), np.array([0, 2])
ROWS = np.zeros((2, 3), np.int32)


@pytest.fixture(params=["numpy", "torch-cpu"])
def library(request):
    return library_named(request.param)


class TestEmbeddingOutputs(EmbeddingOutputContract):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"c": TABLE[:3]}, r"c has shape \(3, 3\); it must be \(4, 3\)"),
        ({"c": TABLE.astype(np.float64)}, "c has type float64; give float32$"),
        ({"c": 1.0}, "c is a float"),
        ({"c": torch.ones(4, 3)}, "c is a PyTorch array"),
        ({"out": np.ones((4, 3))}, "out has type float64; give float32"),
        ({"out": np.ones((3, 4), np.float32)}, r"out has shape \(3, 4\)"),
        ({"out": np.broadcast_to(TABLE, (4, 3))}, "out is read-only"),
        ({"out": np.lib.stride_tricks.as_strided(TABLE.copy(), (4, 3), (4, 4))}, "out overlaps itself"),
        ({"out": torch.ones(4, 3)}, "out is a PyTorch array"),
        ({"rows": ROWS}, "rows needs mode=\"max\", but mode is 'sum'"),
        ({"rows": ROWS.astype(np.int64), "mode": "max"}, "rows has type int64; give int32"),
        ({"rows": ROWS[:1], "mode": "max"}, r"rows has shape \(1, 3\)"),
        ({"indices": np.array([0, 1, 4])}, r"indices\[2\] is 4"),
        ({"stream": "default"}, "stream is 'default'"),
    ],
)
def test_a_refused_call_writes_nothing(change, message):
    out = np.full_like(TABLE, np.nan)
    arguments = {"weight": TABLE, "indices": INDICES, "c": TABLE, "out": out} | change
    with pytest.raises(InvalidProblemError, match=message):
        planner.embedding_bag_backward(TABLE[:2], offsets=OFFSETS, **arguments)
    if "rows" not in change:
        with pytest.raises(InvalidProblemError, match=message):
            planner.embedding_backward(TABLE[:3], **arguments)
    assert np.isnan(out).all()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_only_a_maximum_has_rows(requires_grad):
    arrays = torch.ones(4, 3, requires_grad=requires_grad), torch.tensor(INDICES), torch.tensor(OFFSETS)
    with pytest.raises(InvalidProblemError, match='return_rows=True needs mode="max"'):
        planner.embedding_bag(*arrays, return_rows=True)
    with pytest.raises(InvalidProblemError, match="return_rows is 'no'"):
        planner.embedding_bag(*arrays, mode="max", return_rows="no")


@pytest.mark.parametrize("kind", ["swapped", "reversed", "negated"])
def test_an_unusual_out(kind):
    arrays, expected = (TABLE[:3], TABLE, INDICES), TABLE + TABLE[[0, 2, 0, 1]] * [[1], [1], [0], [1]]
    total = TABLE.astype(">f4") if kind == "swapped" else TABLE[::-1, ::-1].copy()[::-1, ::-1]
    if kind == "negated":
        arrays, total = map(torch.tensor, arrays), torch.tensor(-TABLE)._neg_view()
    assert planner.embedding_backward(*arrays, c=total, out=total) is total
    assert total.tolist() == expected.tolist()


def test_negated_views_are_added_in_place_under_autocast():
    grad, total = (torch.tensor(-values)._neg_view() for values in (TABLE[:3], TABLE))
    with torch.autocast("cpu"):
        planner.embedding_backward(grad, total, torch.tensor(INDICES), c=total, out=total)
    assert total.tolist() == (TABLE + TABLE[[0, 2, 0, 1]] * [[1], [1], [0], [1]]).tolist()


def add_gradients(table, mode):
    indices, grad = torch.arange(300).reshape(100, 3), torch.ones(100, 3, table.shape[1])
    if mode is None:
        return planner.embedding_backward(grad, table, indices, c=table, out=table)
    return planner.embedding_bag_backward(grad[:, 0], table, indices, None, mode=mode, c=table, out=table)


@pytest.mark.parametrize("context", [nullcontext, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("mode", [None, "mean", "max"])
def test_memory_on_the_host_does_not_follow_the_table(mode, context):
    table = torch.zeros(2**22, 2)
    with context():
        add_gradients(table, mode)
        with torch.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            add_gradients(table, mode)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert max(peak, *(event.cpu_memory_usage for event in profile.events())) < len(table)


@pytest.mark.parametrize("mode", [None, "mean", "max"])
def test_work_on_a_gpu_does_not_follow_the_table(mode):
    def work(table_rows):
        """Of a repeated call, which must not be replayed into a new result."""
        table = torch.empty(table_rows, 4)
        for _ in range(4):
            launched.clear()
            library.made = []
            assert add_gradients(table, mode) is table
        return [kernel for kernel, _ in launched], [array.shape for array in library.made]

    with pretended_tensors() as (library, launched):
        assert work(400_000) == work(4_000_000)


def test_a_replay_runs_on_the_stream_that_is_given():
    @contextmanager
    def on_stream(device, stream):
        with mock.patch.object(library, "stream", stream):
            yield

    arrays = torch.empty(4, 8), torch.tensor([1, 3])
    with (
        pretended_tensors() as (library, launched),
        mock.patch.object(library, "on_stream", on_stream),
        mock.patch.object(torch.Tensor, "get_device", return_value=0),
        mock.patch.object(embeddings, "lookup", wraps=embeddings.lookup) as lookup,
    ):
        for stream in range(70, 76):
            planner.embedding(*arrays, stream=stream)
    assert [arguments[-1] for _, arguments in launched] == [*range(70, 76)] and lookup.call_count < 6


def test_the_host_waits_for_a_stream():
    with mock.patch.object(driver, "wait_on_host") as wait:
        np.testing.assert_array_equal(planner.embedding(TABLE, INDICES, stream=7), TABLE[INDICES])
    wait.assert_called_once_with(7)


@pytest.mark.parametrize("strides", [(0, 1), (1, 1)])
def test_autocast_does_not_let_out_overlap_itself(strides):
    out = torch.zeros(6).as_strided((3, 3), strides)
    with torch.autocast("cpu"), pytest.raises(InvalidProblemError, match="out overlaps itself"):
        planner.embedding(torch.tensor(TABLE), torch.tensor(INDICES), out=out)
    assert not out.any()


def test_autograd_notices_a_write_to_out():
    out, factor = torch.ones(3, 3), torch.ones(3, 3, requires_grad=True)
    product = out * factor
    planner.embedding(torch.tensor(TABLE), torch.tensor(INDICES), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_out_takes_the_gradient_of_a_table_in_training_but_not_its_rows():
    weight, indices, total = torch.ones(4, 3, requires_grad=True), torch.tensor([[1, 1]]), torch.ones(4, 3)
    planner.embedding_backward(torch.ones(1, 2, 3), weight, indices, c=total, out=total)
    planner.embedding_bag_backward(torch.ones(1, 3), weight, indices, None, c=total, out=total)
    assert total[:, 0].tolist() == [1, 5, 1, 1] and not total.requires_grad
    with pytest.raises(UnsupportedError, match="out was given with tensors that require gradients"):
        planner.embedding(weight, indices, out=torch.ones(1, 2, 3))


def test_a_compiled_program_adds_in_place_and_takes_no_stream():
    def step(weight, total, indices, scales, stream=None):
        arrays = weight, indices, None
        maxima, rows = planner.embedding_bag(*arrays, mode="max", return_rows=True, stream=stream)
        planner.embedding_bag_backward(maxima, *arrays, mode="max", rows=rows, c=total, out=total)
        planner.embedding_backward(maxima, weight, indices[:, 0], c=total, out=total)
        return planner.embedding_bag_backward(maxima, *arrays, per_sample_weights=scales, c=total, out=total)[
            1
        ]

    weight, indices, scales = torch.tensor(TABLE), torch.tensor([[1, 2], [3, 3]]), torch.ones(2, 2)
    total = torch.ones(4, 3)
    found = torch.compile(step, fullgraph=True, backend="aot_eager")(weight, total, indices, scales)
    torch.testing.assert_close(total, 1 + weight[[0, 2, 2, 3]] * torch.tensor([[0], [2], [2], [4]]))
    torch.testing.assert_close(found, (weight[indices] * weight[2:, None]).sum(2))
    with pytest.raises(Exception, match=r"stream was given under torch\.compile"):
        torch.compile(step, fullgraph=True, backend="eager")(weight, total, indices, scales, 0)
