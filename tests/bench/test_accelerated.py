"""The `accelerate` suite, at tiny sizes and with NumPy in CuPy's place."""

from types import SimpleNamespace

import numpy as np

from planner.bench import accelerated, report, running, toolkit
from planner.bench.cases import Settings
from planner.gpu import driver
from planner.model import devices


class Gettable(np.ndarray):
    def get(self):
        return np.asarray(self)


def test_every_cupy_case_is_checked_and_timed(monkeypatch, capsys):
    like_cupy = SimpleNamespace(
        ones=np.ones,
        random=SimpleNamespace(
            RandomState=lambda seed: SimpleNamespace(
                standard_normal=lambda shape: np.random.default_rng(seed).random(shape).view(Gettable)
            )
        ),
        einsum=lambda *given: np.einsum(*given).view(Gettable),
        tensordot=lambda *given: np.tensordot(*given).view(Gettable),
        cuda=SimpleNamespace(get_current_stream=lambda: SimpleNamespace(synchronize=tuple)),
    )
    for name, value in {
        "SIDE": 3,
        "TINY_CALLS": 2,
        "TINY_TURNS": 2,
        "import_cupy": lambda: like_cupy,
    }.items():
        monkeypatch.setattr(accelerated, name, value)
    monkeypatch.setattr(driver, "facts", lambda index: devices.TARGETS["h100"])
    monkeypatch.setattr(toolkit.Toolkit, "wait", lambda self: None)
    cases = [case for case in accelerated.ACCELERATE.cases(Settings()) if "CuPy" in case.name]
    results = running.run_cases(toolkit.Toolkit(), cases, Settings())
    assert [outcome.error for result in results for outcome in result.outcomes] == [None] * 12
    report.print_results("accelerate", results)
    assert "0 of 3" in capsys.readouterr().out
