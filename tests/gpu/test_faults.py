"""PLANNER_CHECK has its plain meaning, and a report is raised before anything is written."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import planner
from planner import arrays
from planner.backends.cublas import CublasBackend
from planner.gpu import driver, faults


@pytest.mark.parametrize(
    ("text", "truth"),
    [("1", True), ("True", True), ("on", True), ("false", False), ("NO", False), ("", False)],
)
def test_words_for_on_and_off(monkeypatch, text, truth):
    monkeypatch.setenv("PLANNER_CHECK", text)
    assert faults.checks_requested() is truth


def test_another_word_is_refused(monkeypatch):
    monkeypatch.setenv("PLANNER_CHECK", "never")
    with pytest.raises(planner.InvalidProblemError, match="PLANNER_CHECK is 'never'"):
        faults.checks_requested()


@pytest.fixture
def report(fake_cuda, monkeypatch):
    """Queues a kernel that meets bad data. It runs when a stream is next waited for."""
    word, queued = ctypes.c_int64(), []

    def wait(stream):
        while queued:
            ctypes.memset(faults.reports_of(0).address(queued.pop()), 1, 1)

    fake_cuda.cuMemHostAlloc = lambda size, flags: (0, ctypes.addressof(word))
    monkeypatch.setattr(driver, "synchronize", wait)
    monkeypatch.setattr(faults, "_reports", {})
    return queued.append


def test_prepare_raises_an_earlier_report(report, monkeypatch):
    x = np.ones((2, 2))
    on_gpu = arrays.NUMPY.describe(x)._replace(device=0)
    monkeypatch.setattr(arrays.NUMPY, "describe", lambda *arguments: on_gpu)
    monkeypatch.setattr(arrays.NUMPY, "current_stream", lambda device: 0, raising=False)
    report(faults.Kind.INDICES)
    driver.synchronize(0)
    with pytest.raises(planner.InvalidProblemError, match=r"an earlier call.*embedding indices"):
        planner.prepare(x, "b")
    assert planner.prepare(x, "b").shape == (2, 2)


def test_a_report_that_comes_during_a_call_on_numpy_arrays_leaves_out_alone(report, monkeypatch):
    library = SimpleNamespace(
        empty=lambda shape, dtype, *where: np.zeros(shape, dtype),
        address=lambda array: array.ctypes.data,
        current_stream=lambda index: 0,
    )
    monkeypatch.setattr(arrays, "get_cupy", lambda: library)
    monkeypatch.setattr(CublasBackend, "build", lambda self, candidate: lambda *arguments: None)
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(driver, "is_lost_to_a_fork", lambda: False)
    monkeypatch.setattr(driver, "copy", lambda *arguments: ctypes.memmove(*arguments[:3]))
    x, out = np.ones((8, 8)), np.full((8, 8), 7.0)
    report(faults.Kind.BOUNDARIES)
    with pytest.raises(planner.InvalidProblemError, match="group boundaries"):
        planner.matmul(x, x, out=out, backend="cublas")
    assert (out == 7).all()


def test_a_checked_overflow_blames_the_call_itself(report, monkeypatch):
    monkeypatch.setenv("PLANNER_CHECK", "1")
    run = faults.raising_if_checked(lambda stream: report(faults.Kind.OVERFLOW), faults.reports_of(0))
    with pytest.raises(planner.InvalidProblemError, match=r"^this call.*fit int32"):
        run(0)
