"""The `bench` command. Every command imports the suites, so they load their libraries only when they run."""

from __future__ import annotations

import argparse
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from planner.bench import (
    accelerated,
    activations,
    chooser,
    dense,
    four_bits,
    fp8,
    grouped,
    jagged,
    layer,
    overhead,
    ozaki,
    programs,
    sizes,
    symmetric,
)
from planner.bench.cases import Model, Settings, Suite
from planner.bench.workloads import models, models_named
from planner.cli import outputs
from planner.model.errors import InvalidProblemError
from planner.model.problem import MAX_EXTENT, MAX_GROUPS

Number = TypeVar("Number", int, float)

SUITES = {
    "dense": dense.DENSE,
    "skinny": dense.SKINNY,
    "linear": dense.LINEAR,
    "residual": dense.RESIDUAL,
    "batched": dense.BATCHED,
    "tiny": dense.TINY,
    "bias": dense.BIAS,
    "activations": activations.ACTIVATIONS,
    "types": dense.TYPES,
    "fp8": fp8.FP8,
    "four_bits": four_bits.FOUR_BITS,
    "unaligned": dense.UNALIGNED,
    "moe": grouped.MOE,
    "decode": grouped.DECODE,
    "groups": grouped.MANY_GROUPS,
    "list": grouped.LIST,
    "sizes": sizes.SIZES,
    "ozaki": ozaki.OZAKI,
    "symmetric": symmetric.SYMMETRIC,
    "single": ozaki.SINGLE,
    "layer": layer.LAYER,
    "jagged": jagged.JAGGED,
    "chooser": chooser.CHOOSER,
    "programs": programs.PROGRAMS,
    "accelerate": accelerated.ACCELERATE,
    "overhead": overhead.OVERHEAD,
}


def _positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    def positive_number(text: str) -> Number:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return positive_number


def register(subparsers: Any) -> None:
    summary = "check and time this library beside the installed peers"
    parser = subparsers.add_parser("bench", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--json", type=Path, metavar="FILE", help="also write results, hardware and versions")
    add("--plot", type=Path, metavar="FILE", help="draw the suites that have a plot; several add their name")
    add("--backend", default=Settings.backend, choices=("cutlass", "auto", "cublas"), help="our route")
    add("--seconds", type=_positive(float), default=Settings.seconds, help="of timing for each contender")
    add("--only", action="append", default=[], metavar="TEXT", help="keep cases whose name holds this")
    add("--without", action="append", default=[], metavar="TEXT", help="drop peers whose name holds this")
    add("--arrays", choices=("torch", "cupy"), help="default: PyTorch if it has CUDA, as most peers need it")
    add("--jobs", type=int, metavar="N", help="processes that compile ahead; 0 compiles on first use")
    add = parser.add_argument_group("mixture-of-experts suites").add_argument
    add("--model", action="append", default=[], metavar="NAME", help="part of a model's name (default: all)")
    add(
        "--sizes",
        action="append",
        default=[],
        nargs=4,
        type=_positive(int),
        metavar=("HIDDEN", "INTERMEDIATE", "EXPERTS", "TOP_K"),
        help="a model of your own",
    )
    add("--tokens", action="append", default=[], type=_positive(int), metavar="N", help="may be repeated")
    add(
        "--concentration",
        type=_positive(float),
        default=Settings.concentration,
        help="of the routing's Dirichlet distribution: 0.1 is very skewed, 100 nearly even (default: 2)",
    )


def settings_from(args: argparse.Namespace) -> Settings:
    chosen = [model for text in args.model for model in models_named(text, "use --sizes")]
    for hidden, intermediate, experts, top_k in args.sizes:
        if top_k > experts:
            raise InvalidProblemError(f"--sizes has TOP_K {top_k}; it cannot exceed the {experts} experts")
        name = f"{experts} experts of {hidden} x {intermediate}, top {top_k}"
        chosen.append(Model(name, hidden, intermediate, experts, top_k))
    for model in chosen or models():
        _check_limits(model, max(args.tokens, default=1))
    filters = tuple(args.only), tuple(args.without)
    return Settings(
        args.backend, args.seconds, *filters, tuple(chosen), tuple(args.tokens), args.concentration
    )


def _check_limits(model: Model, tokens: int) -> None:
    for what, size, limit in (
        ("EXPERTS", model.experts, MAX_GROUPS),
        ("HIDDEN", model.hidden, MAX_EXTENT),
        ("twice INTERMEDIATE", 2 * model.intermediate, MAX_EXTENT),
        ("--tokens times TOP_K", tokens * model.top_k, MAX_EXTENT),
    ):
        if size > limit:
            raise InvalidProblemError(f"{what} is {size}, past the limit of {limit}; give a smaller one")


def _suites(args: argparse.Namespace) -> dict[str, Suite]:
    if unknown := [name for name in args.suites if name not in SUITES]:
        raise InvalidProblemError(f"there is no suite {unknown[0]!r}; the suites are {', '.join(SUITES)}")
    suites = {name: SUITES[name] for name in args.suites or SUITES}
    if args.jobs is not None and args.jobs < 0:
        raise InvalidProblemError(f"--jobs is {args.jobs}; give 0 or more")
    return suites


def _plot_paths(path: Path | None, suites: dict[str, Suite]) -> dict[str, Path]:
    if path is None:
        return {}
    if not (names := [name for name, suite in suites.items() if suite.plot]):
        raise InvalidProblemError(f"--plot is given, but {', '.join(suites)} has no plot; moe has one")
    outputs.check_plot_format(path)
    return {name: path if len(names) == 1 else path.with_stem(f"{path.stem}-{name}") for name in names}


def run(args: argparse.Namespace) -> int:
    """Exits with 1 if one of our own results was wrong or could not be had."""
    from planner.bench import report, running
    from planner.bench.toolkit import open_toolkit

    settings, suites = settings_from(args), _suites(args)
    cases = {
        name: kept
        for name, suite in suites.items()
        if (kept := [case for case in suite.cases(settings) if settings.keeps_case(case.name)])
    }
    if not cases:
        raise InvalidProblemError(f"--only is {' and '.join(args.only)}, which is in no case's name")
    plots = _plot_paths(args.plot, {name: suites[name] for name in cases})
    outputs.check([*filter(None, [args.json]), *plots.values()])
    toolkit = open_toolkit(args.arrays)
    processes = running.DEFAULT_PROCESSES if args.jobs is None else args.jobs
    running.compile_ahead([case for kept in cases.values() for case in kept], processes)

    record = {**report.machine_record(toolkit), "settings": asdict(settings), "suites": {}}
    print(f"{record['hardware']['name']}, on {record['arrays']} arrays")
    failed = False
    for name, kept in cases.items():
        results = running.run_cases(toolkit, kept, settings, name)
        report.print_results(suites[name].title, results)
        failed |= any(result.ours.error for result in results)
        record["suites"][name] = report.suite_record(results)
        if args.json:  # after every suite, so that an interrupted run keeps what it measured
            outputs.write(args.json, f"{json.dumps(record, indent=1, default=str)}\n".encode())
        if plots and (plot := suites[name].plot):
            with tempfile.TemporaryDirectory() as folder:
                draft = Path(folder, plots[name].name)
                plot(results, draft)
                outputs.write(plots[name], draft.read_bytes())
    return int(failed)
