"""The `gemm-planner` command. Each subcommand is a module whose `register` adds its parser and its `run`."""

from __future__ import annotations

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor

from planner.model.errors import PlannerError
from planner.model.versions import __version__


def make_parser() -> argparse.ArgumentParser:
    from planner.cli import bench, cache, compile, demo, explain, info, run, tune  # slow enough for a Ctrl-C

    parser = argparse.ArgumentParser(
        prog="gemm-planner", description="Matrix products on NVIDIA GPUs, by the fastest accurate route."
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="log each kernel that is compiled")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="command", required=True)
    for command in (demo, run, explain, compile, tune, cache, info, bench):
        command.register(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be more than the locale can spell.
    try:
        parsed = make_parser().parse_args(arguments)
        if parsed.verbose:
            logging.basicConfig(level=logging.INFO, format="%(message)s")
        status = parsed.run(parsed)
        sys.stdout.flush()  # So that a full disk is reported here, and not as Python exits.
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        pass
    except BrokenExecutor:
        _complain("a compiling process was killed, perhaps for want of memory; give fewer --jobs")
    except MemoryError as error:
        _complain(f"out of memory. {error}")
    except (PlannerError, OSError) as error:
        _complain(str(error))
    try:
        sys.stdout.flush()
    except OSError:  # Python would try once more, and print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1


def _complain(message: str) -> None:
    print(f"gemm-planner: {message}", file=sys.stderr)
