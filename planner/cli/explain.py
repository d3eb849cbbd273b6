"""The `explain` command."""

from __future__ import annotations

import argparse
from typing import Any

from planner.cli import products


def register(subparsers: Any) -> None:
    summary = "show the routes for an (M, K) x (K, N) product, and the winner"
    parser = subparsers.add_parser("explain", help=summary, description=summary)
    parser.set_defaults(run=run)
    for side in "MNK":
        parser.add_argument(side, type=products.size)
    products.add_options(parser, targets=True)


def run(args: argparse.Namespace) -> int:
    print(products.plan_of(args, args.M, args.N, args.K, products.target_of(args)).explain())
    return 0
