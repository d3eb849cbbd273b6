"""Tuning without a GPU: stored winners, and made-up data with host memory in place of a device's."""

import ctypes
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import planner
from dsl_kernels.operands import OUT, C
from planner import Spec
from planner.backends import host
from planner.gpu import driver
from planner.model import devices
from planner.routing import records
from planner.routing.records import Timing
from planner.tuning import trials
from planner.tuning.specimen import Specimen

FIXTURE = Path(__file__).parents[1] / "data" / "tuning_format_1.json"
GPU = replace(devices.TARGETS["h100"], name="NVIDIA H100 80GB HBM3")


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """A machine whose driver reports an H100, with an empty cache."""
    monkeypatch.setenv("PLANNER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(driver, "current_index", lambda: 0)
    monkeypatch.setattr(driver, "facts", lambda index: GPU)
    monkeypatch.setattr(records, "versions", lambda: json.loads(FIXTURE.read_text())["versions"])


def square(side=4096, dtype="bfloat16", **options):
    return planner.plan(Spec((side, side), dtype), Spec((side, side), dtype), **options)


def remember(plan, winner, seconds=1e-4):
    timings = [Timing(winner.backend.name, winner.config, seconds)]
    records.save(records.record_of(plan.problem, GPU, "auto", "a square", timings))


def test_tune_returns_a_new_plan_for_the_fastest_and_later_plans_follow(gpu, monkeypatch):
    plan = square()
    slowest = trials.shortlist(plan.estimates)[-1]

    def times(candidates, index):
        return [Timing(c.backend.name, c.config, 1e-4 if c == slowest else 2e-4) for c in candidates]

    monkeypatch.setattr(trials, "_timings", times)
    monkeypatch.setattr(trials, "_refuse_capture", lambda index: None)
    for tuned in (plan.tune(), square(), square(4000)):
        assert tuned.candidate.config == slowest.config != plan.candidate.config
        assert "Tuned: it was the fastest, at 100.0 us" in tuned.explain()
    assert "Tuned" not in plan.explain()


def test_a_winner_serves_only_its_own_bucket_backend_gpu_and_versions(gpu, monkeypatch):
    plan = square()
    remember(plan, plan.candidate)
    assert square().candidate.measured == 1e-4
    others = [square(4104), square(4095), square(dtype="float16"), square(activation="relu")]
    others += [square(backend="cutlass"), square(max_sms=130), square(target="h100")]
    monkeypatch.setattr(records, "versions", lambda: {"gemm-planner": "9"})
    assert not any(other.candidate.measured for other in [*others, square()])


def test_a_winner_that_is_no_longer_a_candidate_is_ignored(gpu):
    plan = square()
    remember(plan, replace(plan.candidate, config="a retired tile"))
    assert square().estimates == plan.estimates


def test_the_first_format_still_opens_and_is_what_is_written(gpu):
    record = records.read(FIXTURE)
    assert record.timings[0] == Timing("cublas", "gemmEx", 0.00018)
    records.save(record)
    ((path, _),) = records.stored()
    assert json.loads(path.read_text()) == json.loads(FIXTURE.read_text())
    assert square().candidate.measured == 0.00018


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace("0.0001", "NaN"),
        lambda text: text.replace('"timings"', '"times"'),
    ],
)
def test_a_damaged_or_later_record_is_ignored_and_then_replaced(gpu, spoil):
    plan = square()
    remember(plan, plan.estimates[1])
    ((path, _),) = records.stored()
    path.write_text(spoil(path.read_text()))
    assert square().estimates == plan.estimates
    remember(plan, plan.estimates[1])
    assert square().candidate.config == plan.estimates[1].config


def test_readers_never_see_half_a_record_among_concurrent_writers(gpu, monkeypatch):
    plan = square()
    remember(plan, plan.candidate)
    ((path, _),) = records.stored()

    def rename_together(draft, target):
        all_have_written.wait()
        rename(draft, target)
        renamed.append(draft)

    old, rename, meanwhile, renamed = records.read(path), os.replace, [], []
    all_have_written = threading.Barrier(3, lambda: meanwhile.append(records.read(path)), timeout=60)
    monkeypatch.setattr(os, "replace", rename_together)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(remember, [plan] * 3, plan.estimates, [1.0, 2.0, 3.0]))
    assert meanwhile == [old] and len(set(renamed)) == 3
    assert records.read(path).timings[0].seconds in (1, 2, 3)
    assert list(records.directory().iterdir()) == [path]


def test_a_cache_that_cannot_be_written_only_warns(gpu, tmp_path, caplog):
    shutil.rmtree(tmp_path)
    tmp_path.write_text("a file, so no folder can be made in it")
    plan = square()
    remember(plan, plan.candidate)
    assert "only the returned plan is tuned" in caplog.text


def test_planning_and_tuning_need_no_home_folder(gpu, no_home, caplog):
    plan = square()
    remember(plan, plan.candidate)
    assert "no home folder" in caplog.text and square().estimates == plan.estimates


def test_no_umask_lets_others_change_a_winner_and_one_that_they_can_change_still_opens(gpu, tmp_path):
    plan, umask = square(), os.umask(0)
    try:
        remember(plan, plan.candidate)
    finally:
        os.umask(umask)
    for path in tmp_path.rglob("*"):
        assert not path.stat().st_mode & 0o022
        path.chmod(0o777)
    assert square().candidate.measured == 1e-4


def test_a_winner_under_another_ones_name_is_not_taken_for_it(gpu):
    for plan in (square(), square(2048)):
        remember(plan, next(each for each in plan.estimates if each.backend.name == "cublas"))
    (first, _), (second, _) = records.stored()
    first.replace(second)
    assert not square().candidate.measured and not square(2048).candidate.measured


def test_plans_with_nothing_to_time():
    assert square(8, "float32", backend="host").tune().backend == "host"
    with pytest.raises(planner.UnsupportedError, match="target='H100'"):
        square(target="h100").tune()


def grouped(a, b, dtype="float16", **options):
    return planner.plan_grouped(Spec(a, dtype), Spec(b, dtype), np.zeros(10, int), backend="host", **options)


def dense(a, b, **options):
    return planner.plan(a, b, backend="host", **options)


PLANS = {
    "gated": lambda: square(40, bias=Spec((40,), "float32"), activation="swiglu", alpha=3, backend="host"),
    "traced": lambda: square(
        40,
        bias=Spec((40,), "float32"),
        activation=planner.Activation(lambda g, u, r, s: np.log(g + r) * np.floor(u * s), gate="interleaved"),
        extras=(Spec((40, 20), "float16"), 3),
        backend="host",
    ),
    "int8": lambda: square(33, "int8", c=Spec((33, 33), "int32"), backend="host"),
    "fp8": lambda: square(32, "float8_e4m3fn", row_scale=Spec((32,), "float32"), backend="host"),
    "complex": lambda: square(9, "complex128", c=Spec((9, 1), "complex128"), beta=2, backend="host"),
    "reversed": lambda: dense(np.ones((2, 3, 6, 9), "f4")[:, ::2, ::-1, 1:], np.ones((2, 1, 8, 7), "f4")),
    "ragged rows": lambda: grouped((30, 16), (9, 16, 24), bias=Spec((9, 24), "float16")),
    "ragged sum": lambda: grouped((8, 12), (12, 24)),
    "ragged columns": lambda: grouped((9, 8, 16), (16, 50)),
    "list": lambda: planner.plan_grouped(
        [Spec((3, 4), "f8"), Spec((9, 5), "f8")], [Spec((4, 2), "f8"), Spec((5, 7), "f8")], backend="host"
    ),
}


@pytest.mark.parametrize("name", PLANS)
def test_the_check_passes_a_right_result_and_fails_a_missing_or_misplaced_one(name, monkeypatch):
    def memset(address, byte, size, stream):
        ctypes.memset(address, byte, size)
        return (0,)

    def allocate(size):
        held.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(held[-1])

    held = []
    monkeypatch.setattr(driver, "api", lambda: SimpleNamespace(cuMemsetD8Async=memset))
    monkeypatch.setattr(driver, "copy", lambda to, source, size, stream: ctypes.memmove(to, source, size))
    monkeypatch.setattr(driver, "synchronize", lambda stream: None)
    candidate = PLANS[name]().candidate
    specimen, run = Specimen(candidate.problem, 1 << 20, allocate, 0), host.runner(candidate.problem)

    specimen.spoil_result()
    assert not specimen.result_is_right()
    run(*specimen.arguments(candidate, 0, copy=1))
    assert not specimen.result_is_right()
    run(*specimen.arguments(candidate, 0, copy=0))
    assert specimen.result_is_right()


def test_an_update_is_timed_in_place_and_checked_apart():
    x = Spec((4, 4), "f8")
    candidate = planner.plan(x, x, c=x, out=x, backend="host").candidate
    starts = iter(range(1 << 20, 1 << 30, 1 << 20))
    with mock.patch.object(driver, "copy"):
        specimen = Specimen(candidate.problem, 1, lambda size: next(starts), 0)
    checked, timed = (specimen.arguments(candidate, 0, 0, timed) for timed in (False, True))
    assert checked[C] != checked[OUT] == timed[OUT] == timed[C]
