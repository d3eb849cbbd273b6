"""`accelerate()`: CuPy's and PyTorch's own products take our routes where those are predicted to win."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Final

from planner.accelerating import cupy_gates, referee
from planner.accelerating.imports import after_import
from planner.accelerating.referee import Policy
from planner.accelerating.report import TALLY, Report
from planner.checking.calls import Options
from planner.checking.validation import check_options
from planner.model.errors import InvalidProblemError

_OLDEST: Final = {"cupy": (14, 0), "torch": (2, 9)}
_lock = threading.RLock()
_running: list[Acceleration] = []
_hooks = ExitStack()
_hooked: set[str] = set()


def accelerate(precision: str | None = None) -> Acceleration:
    """Route the GPU products of CuPy and PyTorch, in every thread, until `.stop()` or the end of a `with`.

    `precision` is as in `matmul`, for the types that take it. By default it follows each library's settings.
    """
    check_options(Options(precision=precision))
    if precision == "fp8":
        raise InvalidProblemError(
            "precision is 'fp8', which needs quantised weights; give 'strict', 'normwise' or 'tf32'"
        )
    return Acceleration(Policy(precision))


class Acceleration:
    """Made by `planner.accelerate`. While several are on, the newest sets the precision."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._before = policy, Counter(dict(TALLY))
        self._after: Counter[Any] | None = None
        with _lock:
            _running.append(self)
            referee.follow(policy)
            if is_first := len(_running) == 1:
                _hooks.enter_context(after_import(_OLDEST, _hook))
        for name in _OLDEST if is_first else ():
            if sys.modules.get(name):
                __import__(name)  # Waits for another thread that is importing it, so not under the lock.
                _hook(name)

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Once none is on, both libraries are as they were. Stopping again does nothing."""
        with _lock:
            if self in _running:
                _running.remove(self)
                self._after = Counter(dict(TALLY))
                referee.follow(_running[-1]._policy if _running else None)
                if not _running:
                    _hooks.close()
                    _hooked.clear()

    def report(self) -> Report:
        """What was routed while this was on, what was not, and why. Print it."""
        return Report.of((Counter(dict(TALLY)) if self._after is None else self._after) - self._before)


def _replacements(name: str) -> Iterator[tuple[Any, str, Any]]:
    if name == "torch":
        from planner.accelerating import torch_gates

        return torch_gates.gates()
    return cupy_gates.gates(sys.modules[name])


def _hook(name: str) -> None:
    version = sys.modules[name].__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST[name]:
        TALLY[name, f"its version is {version}, and we need {'{}.{}'.format(*_OLDEST[name])}"] += 1
        return
    with _lock:
        if _running and name not in _hooked:
            _hooked.add(name)
            for owner, attribute, gate in _replacements(name):
                if attribute in vars(owner):
                    _hooks.callback(setattr, owner, attribute, vars(owner)[attribute])
                else:  # It is inherited.
                    _hooks.callback(delattr, owner, attribute)
                setattr(owner, attribute, gate)
