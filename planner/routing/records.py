"""Tuned winners on disk: a JSON file for each, named by a digest of its key.

A file appears by rename and is never changed, so writers need no lock and readers see no half of one.
"""

from __future__ import annotations

import hashlib
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Final, NamedTuple

from dsl_kernels import storage
from dsl_kernels.operands import OPERANDS
from planner.gpu import driver
from planner.model import devices
from planner.model.devices import Device
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import Form, Operand, Problem
from planner.model.versions import __version__, installed_versions
from planner.routing.buckets import rounded_up
from planner.routing.chooser import Choice, with_label

logger = logging.getLogger("planner.tuning")

FORMAT: Final = 1

_DISTRIBUTIONS: Final = ("nvidia-cutlass-dsl", "nvidia-cublas", "nvidia-cublas-cu12")


class Timing(NamedTuple):
    backend: str
    config: str
    seconds: float


class Record(NamedTuple):
    gpu: str
    versions: dict[str, str]
    backend: str  # The plan's `backend=`.
    bucket: str
    measured_on: str  # The problem itself, in words.
    timings: tuple[Timing, ...]  # Fastest first.


def directory() -> Path:
    return storage.cache_directory() / "tuning"


def record_of(problem: Problem, device: Device, backend: Any, words: str, timings: list[Timing]) -> Record:
    fastest_first = tuple(sorted(timings, key=lambda timing: timing.seconds))
    return Record(*_key(problem, device, backend), words, fastest_first)


def path_of(record: Record) -> Path:
    return _path(*record[:4])


def save(record: Record) -> None:
    fields = {**record._asdict(), "timings": [timing._asdict() for timing in record.timings]}
    text = json.dumps({"format": FORMAT, **fields}, indent=1) + "\n"
    try:
        storage.make_folder(directory())
        storage.write_whole(path_of(record), text.encode(), storage.private_mode())
    except OSError as error:
        logger.warning("only the returned plan is tuned: %s; %s", error, storage.REMEDY)


def read(path: Path) -> Record | None:
    """None for a file that is missing, damaged or of a later format."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            return None
        timings = tuple(
            Timing(str(timing["backend"]), str(timing["config"]), float(timing["seconds"]))
            for timing in fields["timings"]
        )
        gpu, backend, bucket, words = (
            str(fields[key]) for key in ("gpu", "backend", "bucket", "measured_on")
        )
        record = Record(gpu, dict(fields["versions"]), backend, bucket, words, timings)
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    return record if timings and all(0 < timing.seconds < math.inf for timing in timings) else None


def read_own(path: Path) -> Record | None:
    """None also for a file that does not have the name which `save` gives to its content."""
    record = read(path) if path.is_file() else None
    return record if record and path_of(record).name == path.name else None


def stored() -> Iterator[tuple[Path, Record | None]]:
    return ((path, read(path)) for path in storage.files_in(directory()) if path.suffix == ".json")


def recalled(problem: Problem, device: Device, backend: Any) -> Record | None:
    if devices.is_named(device):
        return None
    try:
        return read_own(_path(*_key(problem, device, backend))) if directory().is_dir() else None
    except OSError:  # There is no cache, or it is closed to this user.
        return None


def led_by(choice: Choice, winner: Timing | None) -> Choice:
    """Unchanged where the winner cannot run at these sizes."""
    choice = with_label(choice, winner[:2]) if winner else choice
    for place, candidate in enumerate(choice.candidates):
        if winner and candidate.label == winner[:2]:
            tuned = replace(candidate, measured=winner.seconds)
            others = choice.candidates[:place] + choice.candidates[place + 1 :]
            return replace(choice, candidates=(tuned, *(replace(c, measured=None) for c in others)))
    return choice


def bucket_of(problem: Problem) -> str:
    """All that problems must share to share a winner."""
    m, n, k = (rounded_up(size) for size in (problem.m, problem.n, problem.k))
    # T changes from call to call, and uneven groups blur the waves.
    if problem.form is Form.RAGGED_ROWS:
        m = rounded_up(problem.m, 1)
    elif problem.form is Form.RAGGED_COLUMNS:
        n = rounded_up(problem.n, 1)
    elif problem.form is Form.RAGGED_SUM:
        k = rounded_up(problem.k, 1)
    words = [problem.form.value, f"{rounded_up(problem.batch_count * problem.groups)} of {m}x{n}x{k}"]
    if problem.form is Form.LIST:
        words.append(f"{rounded_up(problem.flops)} flops")
    for place, name in enumerate(OPERANDS):
        operands = filter(None, (member.operands[place] for member in problem.members or (problem,)))
        if kinds := sorted(set(map(_kind_of, operands))):
            words.append(f"{name} {' or '.join(kinds)}")
    for name, format in zip("ab", problem.formats, strict=False):
        if format:
            zeros = " and zero points" * bool(problem[f"{name}_zero_points"])
            words.append(f"{name} {format} with {format.scale_dtype} scales{zeros}")
    if problem.offsets and problem.offsets.on_host:
        words.append("host offsets")
    if problem.batch_invariant:
        words.append("batch invariant")
    return ", ".join([*words, *problem.structure, problem.activation or "no activation", problem.precision])


@cache
def library_versions() -> dict[str, str]:
    own = {"gemm-planner": __version__}  # A copy that is only on the path has no metadata.
    return {**own, **installed_versions(_DISTRIBUTIONS)}


@cache
def versions() -> dict[str, str]:
    return {**library_versions(), "cuda-driver": driver.version()}


def _kind_of(operand: Operand) -> str:
    order = "rows" if operand.column_stride == 1 else "columns" if operand.row_stride == 1 else "strided"
    steps = [operand.alignment, *(stride * operand.itemsize for stride in operand.strides if stride != 1)]
    unaligned = any(step < 0 or step % FULL_ALIGNMENT for step in steps)
    return f"{operand.dtype} {order}" + " unaligned" * unaligned + " stacked" * bool(operand.batch_stride)


def _key(problem: Problem, device: Device, backend: Any) -> tuple[str, dict[str, str], str, str]:
    return f"{device.name}, {device.sms} SMs", versions(), str(backend), bucket_of(problem)


def _path(*key: Any) -> Path:
    digest = hashlib.sha256(json.dumps([FORMAT, *key], sort_keys=True).encode()).hexdigest()
    return directory() / f"{digest[:32]}.json"
