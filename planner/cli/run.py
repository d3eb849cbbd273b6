"""The `run` command."""

from __future__ import annotations

import argparse
import atexit
import os
import runpy
import sys
from typing import Any

from planner.model.errors import InvalidProblemError


def register(subparsers: Any) -> None:
    summary = "run an unchanged CuPy or PyTorch program under planner.accelerate()"
    usage = "%(prog)s [--report] [--precision P] (script.py | -m module) ..."
    parser = subparsers.add_parser("run", help=summary, description=summary, usage=usage, allow_abbrev=False)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--report", action="store_true", help="at the end, say on stderr what was routed and what was not")
    add("--precision", metavar="P", help="as in planner.matmul (default: each library's own settings)")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")


def run(args: argparse.Namespace) -> int:
    """Exits as the program does. Acceleration stays on for the threads that outlive its main module."""
    from planner.accelerating import accelerate

    is_module = args.module is not None
    if not (words := [*(args.module or ()), *args.script]):
        raise InvalidProblemError("there is nothing to run; give a script, or -m and a module")
    if not is_module:
        os.stat(words[0])
    acceleration, process = accelerate(args.precision), os.getpid()
    if args.report:
        atexit.register(lambda: os.getpid() == process and print(acceleration.report(), file=sys.stderr))
    sys.argv = words
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    try:
        if is_module:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    except Exception as error:  # It is the program's, and is shown as Python would show it.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0
