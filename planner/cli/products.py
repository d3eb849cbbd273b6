"""How `explain`, `compile` and `tune` name products on the command line, and the plans for them."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import planner
from dsl_kernels.elements import FP8, INTEGER_RANGE
from dsl_kernels.formula import ACTIVATION_NAMES
from planner.bench.cases import Model
from planner.bench.workloads import Stored, models_named
from planner.gpu import driver
from planner.model import devices
from planner.model.errors import InvalidProblemError
from planner.model.layouts import dtype_name
from planner.model.problem import MAX_EXTENT
from planner.ops.experts import between_products
from planner.running.plans import Plan

_DEFAULT_TARGET = "h100"
DEFAULT_TOKENS = (1, 64, 1024, 8192)
_BETWEEN_SIDES = r"\s*[xX\u00d7*,]\s*"


def _size(text: str) -> int:
    if not text.isascii() or not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; give a whole number such as 4096")
    if float(text) > MAX_EXTENT:  # int() refuses thousands of digits
        raise argparse.ArgumentTypeError(f"{text:.30} is past the limit of {MAX_EXTENT}")
    return int(text)


def _count(text: str) -> int:
    if not _size(text):
        raise argparse.ArgumentTypeError("give 1 or more, not 0")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    """M, N and K, with one kind of mark between them, or only spaces."""
    sides = re.split(rf"{_BETWEEN_SIDES}|\s+", text.strip())
    if "," in text and (text.count(",") != len(sides) - 1 or re.search(r",0\d", text)):
        raise InvalidProblemError(
            f"{text!r} is ambiguous, as a comma may mark thousands; give MxNxK, such as 4096x6144x4096"
        )
    if len(sides) != 3:
        raise InvalidProblemError(f"{text!r} is not a shape; give MxNxK, such as 4096x6144x4096")
    try:
        return tuple(map(_size, sides))
    except argparse.ArgumentTypeError as error:
        raise InvalidProblemError(str(error)) from None


def _shapes(words: list[str]) -> list[tuple[int, ...]]:
    """Spaces part one shape from the next, except beside a mark."""
    joined = re.sub(_BETWEEN_SIDES, lambda mark: mark[0].strip(), " ".join(words))
    return list(map(shape, joined.split()))


def _dtype(text: str) -> str:
    try:
        return dtype_name(text, "the type")
    except InvalidProblemError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_options(parser: argparse.ArgumentParser, *, targets: bool) -> None:
    add = parser.add_argument
    add("--dtype", type=_dtype, default="bfloat16", help="of a and b (default: bfloat16)")
    add("--out-dtype", type=_dtype, help="of the result")
    add("--precision", choices=("strict", "normwise", "tf32"), help="as in planner.matmul")
    add(
        "--layout",
        choices=("nn", "nt", "tn", "tt"),
        default="nt",
        help="whether a and b are stored as they are (n) or transposed (t); the default, nt, is x @ w.T",
    )
    stacking = parser.add_mutually_exclusive_group()
    stacking.add_argument("--batch", type=_count, metavar="L", help="this many products")
    stacking.add_argument("--groups", type=_count, metavar="G", help="the M rows fall into this many groups")
    add("--bias", action="store_true", help="add a bias")
    add("--activation", choices=ACTIVATION_NAMES)
    add("--backend", default="auto", choices=("auto", "cutlass", "cublas", "ozaki", "fp16x3"))
    add("--max-sms", type=_count, metavar="N", help="leave the other SMs free")
    if targets:
        add("--target", help=f"{', '.join(devices.TARGETS)} (default: this GPU, or else {_DEFAULT_TARGET})")


def add_many(parser: argparse.ArgumentParser, model: str, tokens: str) -> None:
    """The arguments that `plans_of` reads, beside those of `add_options`."""
    add = parser.add_argument
    add("shapes", nargs="*", metavar="MxNxK")
    add("--model", action="append", default=[], help=f"an expert layer: {model}")
    add("--tokens", action="append", type=_count, metavar="N", help=f"for --model (default: {tokens})")
    add("--training", action="store_true", help="for --model: the backward pass too")
    add("--jobs", type=_count, metavar="N", help="processes that compile (default: as CPUs and memory allow)")


def target_of(args: argparse.Namespace) -> str | None:
    if args.target is not None or driver.gpu_count():
        return args.target
    print(
        f"This machine has no GPU: planning for {_DEFAULT_TARGET}; --target names another.", file=sys.stderr
    )
    return _DEFAULT_TARGET


def plan_of(args: argparse.Namespace, m: int, n: int, k: int, target: str | None) -> Plan:
    batch = (args.batch,) if args.batch else ()
    stack = (args.groups,) if args.groups else batch
    arrays = {
        "a": _stored((*batch, m, k), args.dtype, args.layout[0] == "t"),
        "b": _stored((*stack, k, n), args.dtype, args.layout[1] == "t"),
    }
    if args.bias:
        dtype = "int32" if args.dtype in INTEGER_RANGE else "bfloat16" if args.dtype in FP8 else args.dtype
        arrays["bias"] = planner.Spec((args.groups, n) if args.groups else (n,), dtype)
    return _plan(args, target, args.groups, activation=args.activation, **arrays)


def require_some(args: argparse.Namespace) -> None:
    if not _shapes(args.shapes) and not args.model:
        raise InvalidProblemError("no product is named; give shapes such as 4096x6144x4096, or --model")
    if not args.model and (args.tokens or args.training):
        raise InvalidProblemError("--tokens and --training describe a model; give --model too")


def plans_of(args: argparse.Namespace, target: str | None) -> list[Plan]:
    plans = [plan_of(args, m, n, k, target) for m, n, k in _shapes(args.shapes)]
    for model, tokens in _layers_of(args):
        plans += _layer_plans(args, model, tokens * model.top_k, target)
    return plans


def _layers_of(args: argparse.Namespace) -> Iterator[tuple[Model, int]]:
    """Each model with each number of tokens."""
    for model in (model for text in args.model for model in models_named(text, "give shapes")):
        yield from ((model, tokens) for tokens in args.tokens or DEFAULT_TOKENS)


def _expert_weights(args: argparse.Namespace, model: Model) -> tuple[planner.Spec, planner.Spec]:
    """`w_in` and `w_out`."""
    sides = (model.hidden, 2 * model.intermediate), (model.intermediate, model.hidden)
    w_in, w_out = (_stored((model.experts, *shape), args.dtype, args.layout[1] == "t") for shape in sides)
    return w_in, w_out


def _type_between(args: argparse.Namespace) -> str | None:
    """That of an expert layer's intermediates, if it is not the operands'."""
    between = between_products(planner.Spec((), args.dtype))
    return None if between == args.dtype else between


def _layer_plans(args: argparse.Namespace, model: Model, slots: int, target: str | None) -> Iterator[Plan]:
    """The products of `planner.moe`. Training keeps the first one's result, so it fuses no activation."""
    gate = None if args.training else args.activation or "swiglu"
    between = _type_between(args)
    # What is kept in a wider type comes to a product scaled: by row forwards, and as a whole backwards.
    by_row, whole = (planner.Spec(shape, between) if between else None for shape in ((slots,), ()))
    layers = zip(_expert_weights(args, model), (gate, None), (None, by_row), (whole, None), strict=True)
    plan = partial(_plan, args, target, model.experts)
    for weights, activation, row_scale, alpha in layers:
        experts, k, n = weights.shape
        bias = planner.Spec((experts, n), args.dtype) if args.bias else None
        rows = _stored((slots, k), args.dtype)
        yield plan(
            a=rows, b=weights, bias=bias, activation=activation, row_scale=row_scale, out_dtype=between
        )
        if args.training:
            transposed = args.layout[1] == "t"
            back = _stored((experts, n, k), args.dtype, not transposed)
            yield plan(a=_stored((slots, n), args.dtype), b=back, alpha=alpha, out_dtype=between)
            tall, wide = (n, k) if transposed else (k, n)
            a, b = _stored((tall, slots), args.dtype, True), _stored((slots, wide), args.dtype)
            yield plan(a=a, b=b, alpha=whole)


def _plan(args: argparse.Namespace, target: str | None, groups: int | None, **arguments: Any) -> Plan:
    arguments.update({name: getattr(args, name) for name in ("precision", "backend", "max_sms")})
    arguments["out_dtype"] = args.out_dtype or arguments.get("out_dtype")
    if groups:
        return planner.plan_grouped(offsets=planner.Spec((groups + 1,), "int32"), target=target, **arguments)
    return planner.plan(target=target, **arguments)


def _stored(shape: tuple[int, ...], dtype: str, transposed: bool = False) -> planner.Spec:
    return Stored(shape, dtype, transposed).spec()
