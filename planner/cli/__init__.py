"""The `gemm-planner` command. Each subcommand is a module whose `register` adds its parser and its `run`."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from planner.errors import PlannerError

_COMMANDS = (
    "planner.cli.demo",
    "planner.cli.explain",
    "planner.cli.compile",
    "planner.cli.tune",
    "planner.cli.cache",
    "planner.cli.info",
    "planner.bench.cli",
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gemm-planner", description="Matrix products on NVIDIA GPUs, by the fastest accurate route."
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="log each kernel that is compiled")
    subparsers = parser.add_subparsers(title="commands", metavar="command", required=True)
    for command in _COMMANDS:
        import_module(command).register(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = make_parser().parse_args(arguments)
    if parsed.verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        return parsed.run(parsed)
    except PlannerError as error:
        print(f"gemm-planner: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
