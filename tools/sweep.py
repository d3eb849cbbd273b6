"""Times every candidate of random problems on this GPU, for `tools.fit` to fit the cost model to.

    python -m tools.sweep --count 1200

It leaves out the benchmarks' shapes, which judge the fit, except float64 at 8192 x 8192 x 8192.
A line of its file has a family, a kind of workload, its fields, and each candidate's microseconds.
"""

from __future__ import annotations

import argparse
import gc
import json
import math
import multiprocessing
import os
import random
import re
import sys
import time
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from dsl_kernels import jit
from dsl_kernels.operands import Addresses
from planner.backends import cutlass
from planner.backends.base import Candidate, innermost_batch
from planner.backends.cutlass.choices import choices
from planner.bench.chooser import JUDGED_SEED, log_uniform, random_problems, uneven
from planner.bench.ozaki import SINGLE_SIZES
from planner.bench.toolkit import Toolkit, open_toolkit
from planner.bench.workloads import Arrays, Listed, Packed, Product, Ragged, Stored, Workload, models, table
from planner.gpu import driver
from planner.gpu.timing import copies_beyond_l2
from planner.model.problem import Operand

STORED = Path(__file__).parent / "timings" / "h100.jsonl"

_MOST_BYTES = 2.5e9
_LONG_SECONDS = 5e-5  # Longer products meet the power limit in use, and get the time to do so here.
_MOST_FITTED = 14
_MOST_RESTARTS = 3
_MOST_FAILED_SHARE = 0.05


@dataclass(frozen=True)
class Varied(Product):
    row_major_b: bool = False
    with_c: bool = False

    def layout(self) -> dict[str, Any]:
        stored = super().layout()
        stored["b"] = stored["b"]._replace(transposed=not self.row_major_b)
        return {**stored, "c": stored["out"]} if self.with_c else stored


@dataclass(frozen=True)
class Gathered(Ragged):
    """Its rows come from a quarter as many tokens."""


WORKLOADS = {kind.__name__: kind for kind in (Product, Packed, Ragged, Listed, Varied, Gathered)}


def _families(generator: random.Random) -> dict[str, tuple[int, Callable[[], Workload]]]:
    """Each with how often it is drawn."""
    size, pick = partial(log_uniform, generator), generator.choice
    anything = random_problems(generator.randrange(JUDGED_SEED + 1, 2**32), 2**31)

    def experts(least_rows: int, most_rows: int) -> tuple[tuple[int, ...], int, int]:
        groups = 2 ** generator.randrange(3, 8)
        rows = groups * size(least_rows, most_rows)
        return uneven(generator, groups, rows), size(768, 8192, 64), size(768, 8192, 64)

    def deep_experts() -> Workload:
        groups = pick([2, 4, 8])
        step: Any = pick(["forward", "input gradient"])
        rows, side, depth = groups * size(512, 4096), size(2048, 8192, 256), size(8192, 32768, 512)
        sides = (side, depth) if step == "forward" else (depth, side)
        return Ragged(uneven(generator, groups, rows), *sides, step)

    def sequences() -> Workload:
        groups = size(256, 8192)
        step: Any = pick(["forward", "weight gradient"])
        return Ragged(
            uneven(generator, groups, groups * size(4, 300)), size(64, 512, 64), size(64, 512, 64), step
        )

    def other_type() -> Workload:
        dtype = pick(["int8", "float8_e4m3fn", "tf32", "float32", "float64", "float64", "complex128"])
        sides = size(32, 8192, 16), size(256, 8192, 128), size(256, 8192, 128)
        return Product(
            *sides, dtype=dtype.replace("tf32", "float32"), precision=dtype if dtype == "tf32" else None
        )

    def numerical() -> Workload:
        multiple, dtype = pick([1, 8, 64]), pick(["float32", "float32", "float32", "float64"])
        m, n, k = (size(128, 2560, multiple) for _ in range(3))
        return Varied(m, n, k, row_major_b=True, dtype=dtype)

    def listed() -> Workload:
        side = partial(size, 32, size(128, 4096), 8)
        return Listed(tuple((side(), side(), side()) for _ in range(size(4, 64))))

    def tiny() -> Workload:
        m, n, k = (size(2, 32) for _ in range(3))
        dtype = pick(["float64", "complex128", "float32", "complex64", "bfloat16"])
        return Packed(m, n, k, size(10**6, 10**7) // (m * n), dtype=dtype)

    def layer() -> tuple[int, int, int]:
        return size(512, 16384, 128), size(768, 16384, 256), size(512, 8192, 128)

    return {
        "random": (24, lambda: next(anything)[1]),
        "aligned": (5, lambda: Product(size(1, 8192), size(8, 16384, 8), size(8, 16384, 8))),
        "middling": (4, lambda: Product(*(size(256, 4096, pick([8, 64, 256])) for _ in range(3)))),
        "few rows": (
            4,
            lambda: Product(2 ** generator.randrange(10), size(1024, 32768, 512), size(512, 16384, 512)),
        ),
        "layers": (
            40,
            lambda: Product(size(1, 8192), size(768, 65536, 128), size(768, 24576, 128)),
        ),
        "large": (5, lambda: Product(size(2048, 32768, 512), size(768, 16384, 256), size(768, 16384, 256))),
        "batched": (
            2,
            lambda: Product(size(64, 2048, 64), size(64, 2048, 64), size(64, 2048, 64), size(2, 2048)),
        ),
        "activation": (1, lambda: Product(*layer(), activation="gelu_tanh")),
        "varied": (1, lambda: Varied(*layer(), None, *pick([(True, False), (False, True)]))),
        "other types": (4, other_type),
        "numerical": (12, numerical),
        "decoding": (2, lambda: Ragged(*experts(1, 64))),
        "experts": (4, lambda: Ragged(*experts(128, 2048))),
        "deep experts": (2, deep_experts),
        "gathered": (2, lambda: Gathered(*experts(64, 2048))),
        "weight gradient": (2, lambda: Ragged(*experts(32, 2048), "weight gradient")),
        "sequences": (2, sequences),
        "list": (1, listed),
        "tiny": (4, tiny),
    }


def problems(seed: int) -> Iterator[tuple[str, Workload]]:
    generator = random.Random(seed)
    families = _families(generator)
    names = [name for name, (share, _) in families.items() for _ in range(share)]
    # Where emulation starts to pay, and far larger than any that is drawn.
    yield "other types", Product(8192, 8192, 8192, dtype="float64")
    for name in cycle(generator.sample(names, len(names))):
        while not _is_affordable(workload := families[name][1]()) or _is_benchmarked(workload):
            pass
        yield name, workload


def _is_benchmarked(workload: Workload) -> bool:
    return isinstance(workload, Product | Ragged) and (workload.n, workload.k) in _benchmarked_weights()


@cache
def _benchmarked_weights() -> set[tuple[int, ...]]:
    """Their N and K, which no row count may bring into the fit."""
    shapes = [shape for name, shapes in table().items() if name.endswith("mnk") for shape in shapes]
    shapes += table().get("linear_layers", {}).get("weights_nk", [])
    shapes += [(side, side) for side in (*table()["float64_n"], *SINGLE_SIZES)]
    shapes += [(each["n"], each["k"]) for each in table()["jagged"]]
    for model in models():
        shapes += [(2 * model.intermediate, model.hidden), (model.hidden, model.intermediate)]
    return {tuple(shape[-2:]) for shape in shapes}


def _is_affordable(workload: Workload) -> bool:
    slow = workload.dtype in ("float32", "float64", "complex128") and not workload.precision
    most = 3e11 if slow else 1.2e12
    if isinstance(workload, Ragged) and max(workload.n, workload.k) > 8192:  # Tiles drift apart only in time.
        most = 4e12
    return workload.bytes < _MOST_BYTES and workload.flops < most


def candidates_of(workload: Workload, plan: Any, timed: Container[str] | None = None) -> list[Candidate]:
    """Those for an `auto` plan's problem that the fit is about. `timed` has the initials wanted."""
    problem, device = plan.problem, plan.candidate.device
    if isinstance(workload, Gathered):
        problem = problem.with_operands(problem.present | {"index": Operand("int32", (0, 1, 0))})
    menu = choices(innermost_batch(problem), device, most_fitted=None)
    ours = cutlass.BACKEND.legal(
        (choice for choice in menu if timed is None or initials(str(choice)) in timed), problem, device
    )
    others = () if isinstance(workload, Listed | Gathered) else plan.estimates
    return ours + [candidate for candidate in others if candidate.backend.name == "cublas"]


def _contenders(workload: Workload, plan: Any) -> list[Candidate]:
    """To save time it leaves out what is far behind, and rare kernels all but the best few."""
    candidates = sorted(candidates_of(workload, plan), key=lambda candidate: candidate.seconds)
    ours = [candidate for candidate in candidates if candidate.backend.name == "cutlass"]
    near = [candidate for candidate in ours if candidate.seconds < 1.2 * ours[0].seconds + 2e-6]
    rare = workload.dtype != "bfloat16" or isinstance(workload, Varied)
    fitted = [candidate for candidate in near if candidate.detail.choice.pieces]
    near = [each for each in near if each not in fitted[_MOST_FITTED:]][: 4 if rare else None]
    return near + [candidate for candidate in candidates if candidate.backend.name == "cublas"]


def compile_ahead(workloads: list[Workload]) -> None:
    kernels: set[jit.Kernel] = set()
    for workload in workloads:
        with suppress(Exception):  # It fails again in its turn, and is named then.
            kernels.update(*(each.kernels for each in _contenders(workload, workload.plan("auto"))))
    _say(f"compiling {len(kernels)} kernels")
    try:
        jit.build_all(kernels)
    except Exception as error:
        missing = sum(not jit.entry_path(kernel).exists() for kernel in kernels)
        _say(f"{missing} kernels were not built, and their candidates are left out: {error!r}")


def _caller(toolkit: Toolkit, workload: Workload, plan: Any, candidate: Candidate) -> Callable[[Arrays], Any]:
    if not isinstance(workload, Gathered):
        forced = plan.with_candidate(candidate)
        return lambda arrays: forced(**arrays)
    torch, rows = toolkit.xp, workload.offsets[-1]
    runner, index = candidate.backend.build(candidate), torch.randint(rows // 4, (rows,)).int().cuda()
    scratch = Stored((candidate.workspace + 1,), "uint8").make(toolkit.empty)

    def call(arrays: Arrays) -> None:
        a, b, out, offsets = (arrays[name].data_ptr() for name in ("a", "b", "out", "offsets"))
        stream = torch.cuda.current_stream().cuda_stream
        runner(*Addresses(a, b, out, index=index.data_ptr()), offsets, scratch.data_ptr(), 1.0, 1.0, stream)

    return call


def measure(toolkit: Toolkit, workload: Workload) -> dict[str, float]:
    """Each compiled candidate's microseconds. Turns are shorter than the benchmarks', and unchecked."""
    count = copies_beyond_l2(workload.input_bytes, driver.facts(toolkit.index).l2_bytes)
    copies = [workload.allocate(toolkit) for _ in range(count)]
    plan = workload.plan("auto", copies[0])
    turn_seconds, rounds = (2e-3, 8) if plan.candidate.seconds > _LONG_SECONDS else (1.5e-4, 4)
    turns = {}
    with toolkit:
        for candidate in _contenders(workload, plan):
            if all(jit.entry_path(kernel).exists() for kernel in candidate.kernels):
                call = _caller(toolkit, workload, plan, candidate)
                call(copies[0])
                calls = [partial(call, arrays) for arrays in copies]
                turns[candidate.config] = toolkit.turn(calls, seconds=turn_seconds)
        times = toolkit.race(turns, rounds * turn_seconds)
    return {label: round(each.seconds * 1e6, 3) for label, each in times.items()}


def gpu_of(path: Path) -> str:
    """The target whose timings a file holds. The two have the same SMs, and so share their constants."""
    return "h200" if path.name.startswith("h200") else "h100"


def initials(config: str) -> str:
    """`128x192 p c2x1 s` for `128x192 ping-pong cluster 2x1 swapped`, which halves a file."""
    return re.sub(r"( [a-z])[a-z-]+( (?=\d))?", r"\1", config)


def line_of(family: str, workload: Workload, times: dict[str, float]) -> str:
    """The model never sees offsets, so only the number of groups and their total are kept."""
    values = ((field, getattr(workload, field.name)) for field in fields(workload))
    given = {field.name: value for field, value in values if value != field.default}
    if sizes := given.pop("sizes", None):
        given |= {"groups": len(sizes), "rows": sum(sizes)}
    short = {initials(config): float(f"{time:.4g}") for config, time in times.items()}
    return json.dumps([family, type(workload).__name__, given, short], separators=(",", ":"))


def parsed(line: str) -> tuple[str, Workload, dict[str, float]]:
    """A line's family, a workload that the model cannot tell from the timed one, and times by `initials`."""
    family, kind, given, times = json.loads(line)
    if groups := given.pop("groups", None):
        given["sizes"] = (given.pop("rows"), *[0] * (groups - 1))
    return family, WORKLOADS[kind](**given), times


def _say(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def _start_worker() -> None:
    open_toolkit("torch")
    gc.freeze()  # Otherwise a collection walks all of PyTorch.


def _attempt(workload: Workload) -> dict[str, float]:
    """No times if the problem fails. It raises if that has left the GPU unusable for this process."""
    toolkit, times = open_toolkit("torch"), {}
    try:
        times = measure(toolkit, workload)
    except Exception as error:
        _say(repr(error))
    toolkit.xp.cuda.synchronize()
    if not times or toolkit.xp.cuda.memory_reserved() > 8 * _MOST_BYTES:  # Each graph has a pool of its own.
        gc.collect()
        toolkit.release()
    return times


def _measured(workloads: list[Workload]) -> Iterator[dict[str, float]]:
    """From a worker, since only a new process recovers from a fault on the GPU."""
    remaining = iter(workloads)
    for _ in range(1 + _MOST_RESTARTS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker) as worker:
            try:
                yield from (worker.submit(_attempt, workload).result() for workload in remaining)
                return
            except Exception as error:
                _say(f"the worker is lost: {error!r}")
        yield {}
    yield from ({} for _ in remaining)


def sweep(path: Path, chosen: list[tuple[str, Workload]], seconds: float = math.inf) -> None:
    """Lines go to a draft as they are measured. It takes the place of `path` only after a sound run."""
    workloads, failed, timed = [workload for _, workload in chosen], 0, 0
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.stem}.{os.getpid()}.partial.jsonl")
    with draft.open("w") as file:
        compile_ahead(workloads)
        _say(f"timing {len(chosen)} problems into {draft}")
        deadline = time.monotonic() + seconds
        for (family, workload), times in zip(chosen, _measured(workloads), strict=True):
            if times:
                print(line_of(family, workload, times), file=file, flush=True)
                timed += 1
            else:
                _say(f"failed: {line_of(family, workload, times)}")
                failed += 1
            if time.monotonic() > deadline:
                break
    _say(f"{timed} problems timed, {failed} failed")
    if failed > _MOST_FAILED_SHARE * (timed + failed):
        sys.exit(f"too many failed, so {path} is unchanged; the others' timings are in {draft}")
    draft.replace(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=Path, default=STORED)
    parser.add_argument("--count", type=int, default=1200, help="of problems; only their kernels are built")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop timing after this long")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args(arguments)
    if args.count < 1 or not args.seconds > 0 or args.file.is_dir():
        parser.error("give a file that is no folder, and a positive --count and --seconds")
    gpu = driver.facts(0).name if driver.gpu_count() else "none"
    if (wanted := gpu_of(args.file).upper()) not in gpu:
        parser.error(f"the fit reads {args.file.name} as an {wanted}'s, and this machine's GPU is {gpu}")
    sweep(args.file, list(islice(problems(args.seed), args.count)), args.seconds)


if __name__ == "__main__":
    main()
