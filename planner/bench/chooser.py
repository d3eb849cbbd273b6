"""Judges the cost model: the untuned choice against every candidate, on problems it was not fitted on."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from planner.bench.cases import Case, Settings, Suite, Trial
from planner.bench.products import Data
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import Product, Ragged, Workload
from planner.routing.chooser import ranked

JUDGED_SEED = 1  # The cost model is fitted on problems from other seeds.
JUDGED_PROBLEMS = 150

_LONGEST_SIDE = 16384
_KINDS = ("plain", "plain", "plain", "batched", "bias", "grouped")
# Those of one product of the longest sides. A stack that has more is drawn again.
_MOST_BYTES, _MOST_FLOPS = 6 * _LONGEST_SIDE**2, 2 * _LONGEST_SIDE**3


def log_uniform(generator: random.Random, low: int, high: int, multiple: int = 1) -> int:
    value = math.exp(generator.uniform(math.log(low), math.log(high)))
    return multiple * max(1, round(value / multiple))


def uneven(generator: random.Random, groups: int, total: int) -> tuple[int, ...]:
    numbers = np.random.default_rng(generator.getrandbits(32))
    return tuple(numbers.multinomial(total, numbers.dirichlet(np.full(groups, 2.0))).tolist())


def random_problems(seed: int, count: int) -> Iterator[tuple[str, Workload]]:
    """Each with its kind. Sides are log-uniform and not rounded, so most rows are not aligned."""
    generator = random.Random(seed)
    for number in range(count):
        kind = _KINDS[number % len(_KINDS)]
        while (workload := _draw(generator, kind)).bytes > _MOST_BYTES or workload.flops > _MOST_FLOPS:
            pass
        yield kind, workload


def _draw(generator: random.Random, kind: str) -> Workload:
    m, n, k = (log_uniform(generator, 1, _LONGEST_SIDE) for _ in range(3))
    stack = log_uniform(generator, 2, 64)
    if kind == "grouped":
        return Ragged(uneven(generator, stack, m), n, k)
    return Product(
        m, n, k, stack if kind == "batched" else None, activation="gelu_tanh" if kind == "bias" else None
    )


def _name(kind: str, workload: Workload) -> str:
    if isinstance(workload, Ragged):
        return f"{kind} {workload.offsets[-1]} x {workload.n} x {workload.k} in {len(workload.sizes)}"
    assert isinstance(workload, Product)
    return f"{kind} {workload.sides()}"


def _case(kind: str, workload: Workload) -> Case:
    def build(toolkit: Toolkit) -> Trial:
        data = Data(toolkit, workload)
        plan = workload.plan("auto", data.copies[0])
        candidates = plan.estimates if plan.candidate.measured is None else ranked(plan.estimates)  # untuned
        rivals = [
            data.contender(plan.with_candidate(candidate), "best candidate", candidate.config)
            for candidate in candidates
        ]
        peers = [peer for peer in data.peers() if kind == "plain" and peer.name == "cuBLAS"]
        notes = {"plan": candidates[0].config, "predicted, us": candidates[0].seconds * 1e6}
        return Trial([replace(rivals[0], name="ours", variant=""), *rivals, *peers], notes)

    jobs = {f"candidates {workload}": functools.partial(workload.compile, "auto", every_candidate=True)}
    return Case(_name(kind, workload), build, workload.flops, workload.bytes, compile_jobs=jobs)


def _cases(settings: Settings) -> list[Case]:
    return [_case(*problem) for problem in random_problems(JUDGED_SEED, JUDGED_PROBLEMS)]


CHOOSER = Suite('Untuned backend="auto" on random bfloat16 problems, M x N x K', _cases)
