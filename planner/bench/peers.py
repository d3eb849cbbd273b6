"""The libraries that we are timed against, each called in its fastest ordinary way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import planner
from dsl_kernels.elements import BYTE_INTEGERS, FP8, HALF
from planner.bench.cases import Call
from planner.bench.specialists import Tiles, is_usable, quack_product, quack_tiles
from planner.bench.toolkit import Toolkit, open_toolkit
from planner.bench.workloads import Arrays, Listed, Packed, Product, Ragged, Residual, Workload

MOST_LOOPED_GROUPS = 512  # beyond this a loop only measures launches, and takes long to capture


class Peer(NamedTuple):
    name: str
    run: Callable[[Arrays], Any]  # returns the result
    variant: str = ""
    checked: bool = True  # False for a yardstick that computes something else


def peers_of(toolkit: Toolkit, workload: Workload) -> Iterator[Peer]:
    multiply = _cublas(toolkit, workload)
    if isinstance(workload, Ragged):
        if toolkit.is_torch:
            grouped_mm = toolkit.xp._grouped_mm
            yield Peer("torch._grouped_mm", lambda x: grouped_mm(x["a"], x["b"], offs=x["offsets"][1:]))
        if len(workload.sizes) <= MOST_LOOPED_GROUPS:
            yield Peer("cuBLAS loop", functools.partial(_group_loop, multiply, workload))
        if workload.offsets[-1] >= len(workload.sizes):
            yield Peer("even split", functools.partial(_even_split, multiply, workload), checked=False)
    elif isinstance(workload, Listed):
        yield Peer("cuBLAS loop", lambda arrays: list(map(multiply, arrays["a"], arrays["b"], arrays["out"])))
    elif workload.activation:
        yield _with_activation(toolkit, workload.activation)
    elif isinstance(workload, Residual) and toolkit.is_torch:
        yield Peer("addmm_", lambda x: x["out"].addmm_(x["a"], x["b"], alpha=x.get("alpha", 1)))
    elif isinstance(workload, Residual):
        yield Peer("cuBLAS", lambda arrays: planner.matmul(**arrays, backend="cublas"))
    else:
        yield Peer("cuBLAS", lambda arrays: multiply(arrays["a"], arrays["b"], arrays["out"]))
    for tiles in _quack_variants(workload) if toolkit.is_torch else []:
        yield Peer("quack", functools.partial(quack_product, workload, tiles), str(tiles))


def _cublas(toolkit: Toolkit, workload: Workload) -> Callable[[Any, Any, Any], Any]:
    """A call (a, b, out) -> out."""
    # torch._int_mm is a third slower than gemmEx, which the cublas backend calls.
    if not toolkit.is_torch or workload.dtype in BYTE_INTEGERS:
        return lambda a, b, out: planner.matmul(a, b, out=out, precision=workload.precision, backend="cublas")
    torch = toolkit.xp
    if workload.dtype in FP8:
        one = torch.ones_like(toolkit.empty((), "float32"))
        return lambda a, b, out: torch._scaled_mm(
            a, b, one, one, out_dtype=out.dtype, use_fast_accum=False, out=out
        )

    def multiply(a: Any, b: Any, out: Any) -> Any:
        settings = torch.backends.cuda.matmul
        allowed, settings.allow_tf32 = settings.allow_tf32, workload.precision == "tf32"
        try:
            return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out=out)
        finally:
            settings.allow_tf32 = allowed

    return multiply


def _with_activation(toolkit: Toolkit, activation: str) -> Peer:
    if not toolkit.is_torch:
        return Peer("cuBLAS + pass", lambda x: planner.matmul(**x, activation=activation, backend="cublas"))
    torch = toolkit.xp

    def fused_gelu(x: Arrays) -> Any:
        return torch._addmm_activation(x["bias"], x["a"], x["b"], use_gelu=True, out=x["out"])

    def then_silu(x: Arrays) -> Any:
        return torch.nn.functional.silu(torch.addmm(x["bias"], x["a"], x["b"], out=x["out"]), inplace=True)

    peers = {"gelu_tanh": Peer("cuBLASLt fused", fused_gelu), "silu": Peer("addmm + SiLU", then_silu)}
    return peers[activation]


def _group_loop(multiply: Callable[..., Any], workload: Ragged, arrays: Arrays) -> Any:
    """It knows the group sizes on the host, which a real layer would have to wait for."""
    for group, size in enumerate(workload.sizes):
        if size or workload.sums:
            multiply(*workload.block(arrays, arrays["out"], group))
    return arrays["out"]


def _even_split(multiply: Callable[..., Any], workload: Ragged, arrays: Arrays) -> Any:
    """One batched product, as if every group had the same number of rows."""
    groups = len(workload.sizes)
    rows = workload.offsets[-1] // groups

    def split(matrix: Any) -> Any:
        return matrix[: groups * rows].reshape(groups, rows, -1)

    if workload.sums:
        return multiply(split(arrays["a"].T).swapaxes(1, 2), split(arrays["b"]), arrays["out"])
    return multiply(split(arrays["a"]), arrays["b"], split(arrays["out"]))


def _quack_variants(workload: Workload) -> list[Tiles]:
    plain = isinstance(workload, Product | Ragged) and workload.dtype in HALF and not workload.activation
    plain = plain and not isinstance(workload, Packed)  # Its TMA cannot address such short rows.
    return quack_tiles(workload) if plain and is_usable("quack") else []


def quack_compile_jobs(workload: Workload) -> dict[str, Call]:
    """quack compiles on first use, so each job runs a small problem that needs the same kernel."""
    small = workload
    if isinstance(workload, Ragged):
        small = replace(workload, sizes=(256, 256), n=256, k=256)
    elif isinstance(workload, Product):
        small = replace(workload, m=256, n=256, k=2048, batch=workload.batch and 2)
    return {f"quack {t} {small}": functools.partial(_run_quack, small, t) for t in _quack_variants(workload)}


def _run_quack(workload: Workload, tiles: Tiles) -> None:
    quack_product(workload, tiles, workload.allocate(open_toolkit("torch")))
