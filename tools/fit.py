"""Fits planner/backends/constants.json to timings from `tools.sweep`, and says how well it then chooses.

    python -m tools.fit --write

It is least squares on the logarithms of the times. Errors that all of a problem's candidates share count for
less, as do slow candidates, since neither changes the choice.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from planner.backends import constants
from planner.backends.cost import Piece
from planner.backends.cublas import timing as cublas_timing
from planner.backends.cutlass import timing as cutlass_timing
from tools.sweep import STORED, candidates_of, gpu_of, initials, parsed

Tables = dict[str, dict[str, float]]

_IN_USE = {
    "hopper": constants.HOPPER,
    "fitted": constants.FITTED,
    "portable": constants.PORTABLE,
    "tiny": constants.TINY,
    "passes": constants.PASSES,
    "cublas passes": constants.CUBLAS_PASSES,
    **constants.CUBLAS,
}
PRESENT: Tables = {name: vars(table) for name, table in _IN_USE.items()}

_OUTLIER = 0.05  # Errors beyond this count linearly.
# Towards the present constants. With less, the choice gets worse on problems that are held out.
_PULL = 4
_SHARED_DISCOUNT = 0.5
_LONG_US, _LONG_WEIGHT = 100, 3  # Long products are timed more exactly, and matter more.
_MOST_STEPS = 60
_HELD_OUT = 5  # One problem in so many.
# A fit takes the first past the data sheet's rate, and no timing of the second is bound by the memory.
# Either way the portable kernel would be chosen where cuBLAS is faster.
_FIXED = {("portable", "float64_mma_factor"), ("float64", "read_factor")}


class Timing(NamedTuple):
    problem: int
    family: str
    label: str
    microseconds: float
    pieces: list[Piece]
    margin: float = 0


def read(paths: Iterable[Path]) -> Iterator[Timing]:
    """The timings of those candidates that still exist."""
    lines = ((gpu_of(path), *parsed(line)) for path in paths for line in path.read_text().splitlines())
    for number, (gpu, family, workload, times) in enumerate(lines):
        for candidate in candidates_of(workload, workload.plan("auto", target=gpu), times):
            if time := times.get(initials(candidate.config)):
                if candidate.backend.name == "cublas":
                    pieces = cublas_timing.pieces(candidate.problem, candidate.device, candidate.detail[0])
                else:
                    pieces = cutlass_timing.pieces(candidate.problem, candidate.device, candidate.detail)
                yield Timing(number, family, candidate.config, time, pieces, candidate.margin)


class Sample:
    """Timings as arrays, so that one pass through a model's formula predicts them all."""

    def __init__(self, timings: list[Timing]) -> None:
        self.timings = timings
        self.times = np.array([timing.microseconds for timing in timings])
        self._problems = np.array([timing.problem for timing in timings])
        self._ours = np.array([timing.label != "gemmEx" for timing in timings])
        by_table = defaultdict(list)
        for row, timing in enumerate(timings):
            for work, table in timing.pieces:
                by_table[next(name for name, known in _IN_USE.items() if known is table)].append((row, work))
        self.work = {}
        for name, entries in by_table.items():
            rows, works = zip(*entries, strict=True)
            self.work[name] = np.array(rows), type(works[0])(*np.array(works, float).T)
        best = np.full(self._problems.max() + 1, np.inf)
        np.minimum.at(best, self._problems[self._ours], self.times[self._ours])
        nearness = np.where(self._ours, np.maximum((best[self._problems] / self.times) ** 2, 0.15), 1)
        self._weights = nearness * (1 + (_LONG_WEIGHT - 1) * self.times / (self.times + _LONG_US))
        # A fit varies one constant at a time, which leaves the other tables' shares as they were.
        self._share = functools.lru_cache(2 * len(self.work))(self._share_of)

    def _share_of(self, name: str, values: tuple[tuple[str, float], ...]) -> np.ndarray:
        return self.work[name][1].microseconds(constants.Constants(values))

    def predict(self, tables: Tables) -> np.ndarray:
        predicted = np.zeros(len(self.times))
        for name, (rows, _) in self.work.items():
            predicted[rows] += self._share(name, tuple(tables[name].items()))
        return predicted

    def median_error(self, tables: Tables) -> float:
        return float(np.median(np.abs(self.predict(tables) / self.times - 1)))

    def regrets(self, tables: Tables) -> dict[str, list[float]]:
        """By family: for each problem, the predicted winner's time over the true winner's."""
        by_problem = defaultdict(list)
        for timing, guess in zip(self.timings, self.predict(tables), strict=True):
            by_problem[timing.family, timing.problem].append(
                (guess * (1 - timing.margin), timing.microseconds)
            )
        regrets = defaultdict(list)
        for (family, _), pairs in sorted(by_problem.items()):
            for name in ("all", family):
                regrets[name].append(min(pairs)[1] / min(time for _, time in pairs))
        return regrets

    def errors_of_gains(self, tables: Tables) -> dict[str, float]:
        """By cuBLAS's family: the median error of its time over that of our predicted best."""
        predicted = self.predict(tables)
        errors = np.log(predicted / self.times)
        slowest_first = [row for row in np.argsort(-predicted) if self._ours[row]]
        ours = {self._problems[row]: errors[row] for row in slowest_first}
        found = {}
        for name in self.work.keys() & constants.CUBLAS.keys():
            rows = (row for row in self.work[name][0] if self._problems[row] in ours)
            if gaps := [abs(errors[row] - ours[self._problems[row]]) for row in rows]:
                found[name] = float(-np.expm1(-np.median(gaps)))
        return found

    def weighted(self, errors: np.ndarray) -> np.ndarray:
        weights = self._weights * self._ours
        shared = np.bincount(self._problems, weights * errors) / (np.bincount(self._problems, weights) + 1e-9)
        return (errors - _SHARED_DISCOUNT * self._ours * shared[self._problems]) * self._weights


def fit(sample: Sample, present: Tables, pull: float, names: Container[str] = _IN_USE) -> Tables:
    """The unknowns are the logarithms of the factors by which the constants change."""
    keys = [(name, field) for name in sample.work for field in present[name] if (name, field) not in _FIXED]
    keys = [key for key in keys if key[1] != "error" and key[0] in names]

    def tables_at(changes: np.ndarray) -> Tables:
        tables = {name: dict(table) for name, table in present.items()}
        for (name, field), factor in zip(keys, np.exp(changes).tolist(), strict=True):
            tables[name][field] *= factor
        return tables

    def residuals(changes: np.ndarray) -> np.ndarray:
        errors = sample.weighted(np.log(sample.predict(tables_at(changes)) / sample.times))
        # The squares of these are SciPy's loss "soft_l1", which as an option would soften the pull too.
        softened = errors * np.sqrt(2 * _OUTLIER / (np.hypot(errors, _OUTLIER) + _OUTLIER))
        return np.concatenate([softened, pull * changes])

    fitted = tables_at(least_squares(residuals, np.zeros(len(keys)), ftol=1e-4, max_nfev=_MOST_STEPS).x)
    for name, error in sample.errors_of_gains(fitted).items():
        if name in names:
            fitted[name]["error"] = error
    return fitted


def report(sample: Sample, fitted: Tables) -> str:
    before, after = sample.regrets(PRESENT), sample.regrets(fitted)
    errors = " -> ".join(f"{sample.median_error(tables):.1%}" for tables in (PRESENT, fitted))
    lines = [
        f"median error of a prediction: {errors}",
        f"{'regret':16}{'problems':>9}{'geometric mean':>18}{'worst':>16}",
    ]
    for name, ratios in before.items():
        means = " -> ".join(f"{statistics.geometric_mean(each):.3f}" for each in (ratios, after[name]))
        worst = " -> ".join(f"{max(each):.2f}" for each in (ratios, after[name]))
        lines.append(f"{name:16}{len(ratios):9}{means:>18}{worst:>16}")
    return "\n".join(lines)


def as_json(tables: Tables) -> str:
    """The text of constants.json, to three digits. cuBLAS's families share their names, so they are rows."""
    stored: dict[str, Any] = {
        name: {field: float(f"{value:.3g}") for field, value in table.items()}
        for name, table in tables.items()
    }
    families = {family: list(stored.pop(family).values()) for family in constants.CUBLAS}
    stored["cublas columns"] = list(tables["aligned"])

    def entries(values: dict[str, Any], indent: str) -> str:
        lines = (f'"{name}":{json.dumps(value, separators=(", ", ":"))}' for name, value in values.items())
        return ",\n".join(
            textwrap.fill(line, 120, initial_indent=indent, subsequent_indent="    ") for line in lines
        )

    return f'{{\n{entries(stored, "  ")},\n  "cublas":{{\n{entries(families, "    ")}\n  }}\n}}\n'


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, default=sorted(STORED.parent.glob("h?00.jsonl")))
    parser.add_argument("--write", action="store_true", help="replace planner/backends/constants.json")
    parser.add_argument("--pull", type=float, default=_PULL, help="how firmly the present constants are held")
    parser.add_argument("--table", action="append", choices=_IN_USE, help="fit only this; may be repeated")
    args = parser.parse_args(arguments)
    try:
        timings = list(read(args.files))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"give files that `python -m tools.sweep` wrote ({type(error).__name__}: {error})")
    held_out = [timing for timing in timings if timing.problem % _HELD_OUT == _HELD_OUT - 1]
    others = [timing for timing in timings if timing.problem % _HELD_OUT != _HELD_OUT - 1]
    if not (held_out and others):
        parser.error(f"fewer than {_HELD_OUT} problems have timings of today's candidates; sweep again")
    print(f"One problem in {_HELD_OUT}, before and after a fit on the others")
    print(
        report(Sample(held_out), fit(Sample(others), PRESENT, args.pull, args.table or _IN_USE)), flush=True
    )
    sample = Sample(timings)
    fitted = fit(sample, PRESENT, args.pull, args.table or _IN_USE)
    print(f"\nAll {len(timings)} timings, before and after a fit on them all\n{report(sample, fitted)}")
    if args.write:
        draft = constants.PATH.with_suffix(".draft")
        draft.write_text(as_json(fitted))
        draft.replace(constants.PATH)


if __name__ == "__main__":
    main()
