"""The sweep that times candidates, its file, and the fit that turns the file into constants."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partialmethod
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from dsl_kernels import jit
from planner.backends import constants
from planner.bench.chooser import JUDGED_PROBLEMS, JUDGED_SEED, random_problems
from planner.bench.workloads import Product, table
from planner.gpu import driver
from planner.model import devices
from tools import fit, sweep

PROBLEMS = list(islice(sweep.problems(seed=1), 120))


def predictions(workload):
    candidates = sweep.candidates_of(workload, workload.plan("auto", target="h100"))
    return {candidate.config: 1e6 * candidate.seconds for candidate in candidates}


def test_the_judged_problems_are_not_among_those_fitted():
    judged = {w for _, w in random_problems(JUDGED_SEED, JUDGED_PROBLEMS) if w.flops > 1000}
    judged |= {Product(*shape) for shape in table()["dense_mnk"] + table()["skinny_mnk"]}
    fitted = [workload for _, workload in islice(sweep.problems(seed=JUDGED_SEED), 1200)]
    assert judged.isdisjoint(fitted) and Product(8192, 8192, 8192, dtype="float64") in fitted


def test_a_line_keeps_all_that_the_model_reads():
    assert {type(workload) for _, workload in PROBLEMS} == set(sweep.WORKLOADS.values())
    for family, workload in PROBLEMS:
        times = predictions(workload)
        same_family, stand_in, stored = sweep.parsed(sweep.line_of(family, workload, times))
        assert same_family == family and predictions(stand_in) == times
        assert list(stored.values()) == pytest.approx(list(times.values()), rel=1e-3)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An H100 with a thread for the worker. `faults` has what goes wrong, by the problem's number."""
    machine = SimpleNamespace(path=tmp_path / "h100.jsonl", faults={}, built=[], workers=0, broken=False)
    machine.path.write_text("old")

    def measure(toolkit, workload):
        fault = machine.faults.get([w for _, w in PROBLEMS].index(workload))
        machine.broken |= fault is RuntimeError
        if fault:
            raise fault("planted")
        return {"gemmEx": 1.0}

    def synchronize():
        if machine.broken:
            raise RuntimeError("an illegal memory access")

    def start_worker(*_):
        machine.workers, machine.broken = machine.workers + 1, False
        return ThreadPoolExecutor(1)

    cuda = SimpleNamespace(synchronize=synchronize, memory_reserved=lambda: 0)
    toolkit = SimpleNamespace(xp=SimpleNamespace(cuda=cuda), release=lambda: None)
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(driver, "facts", lambda _: devices.named("h100"))
    monkeypatch.setattr(sweep.Workload, "plan", partialmethod(sweep.Workload.plan, target="h100"))
    monkeypatch.setattr(jit, "build_all", machine.built.extend)
    monkeypatch.setattr(sweep, "measure", measure)
    monkeypatch.setattr(sweep, "open_toolkit", lambda _: toolkit)
    monkeypatch.setattr(sweep, "ProcessPoolExecutor", start_worker)
    machine.sweep = lambda count: sweep.main([str(machine.path), "--count", str(count)])
    return machine


def families_in(path):
    return [sweep.parsed(line)[0] for line in path.read_text().splitlines()]


def test_a_sweep_outlives_a_lack_of_memory_and_a_fault_on_the_gpu(machine, capsys):
    machine.faults = {3: MemoryError, 7: RuntimeError}
    machine.sweep(50)
    expected = [family for number, (family, _) in enumerate(PROBLEMS[:50]) if number not in machine.faults]
    assert families_in(machine.path) == expected and machine.workers == 2
    assert list(machine.path.parent.iterdir()) == [machine.path]
    assert "48 problems timed, 2 failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "ending"),
    [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, SystemExit), (RuntimeError, SystemExit)],
)
def test_a_spoiled_sweep_keeps_the_old_file_and_what_it_has_measured(machine, fault, ending):
    machine.faults = dict.fromkeys(range(4, 12), fault)
    with pytest.raises(ending):
        machine.sweep(12)
    (draft,) = machine.path.parent.glob("*.partial.jsonl")
    assert machine.path.read_text() == "old"
    assert families_in(draft) == [family for family, _ in PROBLEMS[:4]]


def test_a_sweep_builds_only_its_own_problems_kernels_and_goes_on_if_one_fails(machine, monkeypatch):
    machine.sweep(1)
    assert machine.built and all("float64" in repr(kernel) for kernel in machine.built)
    monkeypatch.setattr(jit, "build_all", lambda kernels: 1 / 0)
    machine.sweep(2)
    assert len(families_in(machine.path)) == 2


def test_a_sweep_refuses_another_gpu(machine, monkeypatch, capsys):
    monkeypatch.setattr(driver, "facts", lambda _: replace(devices.named("h200"), name="NVIDIA H200"))
    with pytest.raises(SystemExit):
        machine.sweep(1)
    assert "NVIDIA H200" in capsys.readouterr().err and machine.path.read_text() == "old"


def test_the_fit_finds_the_constants_behind_its_timings(tmp_path, monkeypatch, capsys):
    timings, written = tmp_path / "timings", tmp_path / "constants.json"
    with monkeypatch.context() as slower:
        slower.setattr(constants.HOPPER, "launch_us", 2 * constants.HOPPER.launch_us)
        slower.setattr(constants.HOPPER, "mma_factor", 1.4 * constants.HOPPER.mma_factor)
        timings.write_text("".join(f"{sweep.line_of(*each, predictions(each[1]))}\n" for each in PROBLEMS))
    monkeypatch.setattr(constants, "PATH", written)
    fit.main([str(timings), "--write", "--pull", "0.06"])
    assert capsys.readouterr().out.count("median error") == 2

    sample, stored = fit.Sample(list(fit.read([timings]))), json.loads(written.read_text())
    for family, row in stored["cublas"].items():
        stored[family] = dict(zip(stored["cublas columns"], row, strict=True))
    assert np.abs(sample.predict(fit.PRESENT) / sample.times - 1).max() > 0.3
    assert np.abs(sample.predict(stored) / sample.times - 1).max() < 0.05


@pytest.mark.parametrize("text", [None, "", "{}\n", '["random","Product",{"m":1'])
def test_the_fit_refuses_a_missing_empty_or_damaged_file(tmp_path, capsys, text):
    if text is not None:
        (tmp_path / "timings").write_text(text)
    with pytest.raises(SystemExit):
        fit.main([str(tmp_path / "timings")])
    assert "sweep" in capsys.readouterr().err


def test_the_constants_in_use_are_written_back_as_they_are_stored():
    assert fit.as_json(fit.PRESENT) == constants.PATH.read_text()


def test_the_stored_constants_predict_the_stored_timings_with_a_median_error_under_6_percent():
    sample = fit.Sample(list(fit.read([sweep.STORED])))
    stored = sum(len(sweep.parsed(line)[2]) for line in sweep.STORED.read_text().splitlines())
    assert len(sample.timings) > 0.8 * stored, "many timed candidates are gone; sweep again"
    assert sample.median_error(fit.PRESENT) < 0.06
