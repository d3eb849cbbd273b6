"""The libraries that we are timed against, each called in its fastest ordinary way."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import planner
from dsl_kernels.elements import BYTE_INTEGERS, FP8, HALF
from planner.bench.cases import Call
from planner.bench.toolkit import Toolkit, default_library, open_toolkit
from planner.bench.workloads import Arrays, Listed, Product, Ragged, Workload

# (tile_n, ping-pong, cluster_m); the tile is 128 rows high.
QUACK_CONFIGS = {"A": (192, True, 2), "B": (256, False, 2), "C": (256, False, 1), "D": (128, True, 1)}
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
            yield Peer("torch._grouped_mm", functools.partial(_torch_grouped, toolkit.xp))
        if len(workload.sizes) <= MOST_LOOPED_GROUPS:
            yield Peer("cuBLAS loop", functools.partial(_group_loop, multiply, workload))
        if workload.offsets[-1] >= len(workload.sizes):
            yield Peer("even split", functools.partial(_even_split, multiply, workload), checked=False)
    elif isinstance(workload, Listed):
        yield Peer("cuBLAS loop", functools.partial(_list_loop, multiply))
    elif workload.activation:
        yield _with_activation(toolkit, workload.activation)
    else:
        yield Peer("cuBLAS", lambda arrays: multiply(arrays["a"], arrays["b"], arrays["out"]))
    if toolkit.is_torch and _quack_runs(workload):
        for variant in QUACK_CONFIGS:
            yield Peer("quack", functools.partial(_quack, workload, variant), variant)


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
        return Peer(
            "cuBLAS + pass", lambda arrays: planner.matmul(**arrays, activation=activation, backend="cublas")
        )
    torch = toolkit.xp

    def fused_gelu(arrays: Arrays) -> Any:
        return torch._addmm_activation(
            arrays["bias"], arrays["a"], arrays["b"], use_gelu=True, out=arrays["out"]
        )

    def then_silu(arrays: Arrays) -> Any:
        out = torch.addmm(arrays["bias"], arrays["a"], arrays["b"], out=arrays["out"])
        return torch.nn.functional.silu(out, inplace=True)

    return {"gelu_tanh": Peer("cuBLASLt fused", fused_gelu), "silu": Peer("addmm + SiLU", then_silu)}[
        activation
    ]


def _torch_grouped(torch: Any, arrays: Arrays) -> Any:
    return torch._grouped_mm(arrays["a"], arrays["b"], offs=arrays["offsets"][1:])


def _group_loop(multiply: Callable[..., Any], workload: Ragged, arrays: Arrays) -> Any:
    """It knows the group sizes on the host, which a real layer would have to wait for."""
    for group, size in enumerate(workload.sizes):
        if size or workload.sums:
            multiply(*workload.block(arrays, arrays["out"], group))
    return arrays["out"]


def _list_loop(multiply: Callable[..., Any], arrays: Arrays) -> Any:
    return list(map(multiply, arrays["a"], arrays["b"], arrays["out"]))


def _even_split(multiply: Callable[..., Any], workload: Ragged, arrays: Arrays) -> Any:
    """One batched product, as if every group had the same number of rows."""
    groups = len(workload.sizes)
    rows = workload.offsets[-1] // groups

    def split(matrix: Any) -> Any:
        return matrix[: groups * rows].reshape(groups, rows, -1)

    if workload.sums:
        return multiply(split(arrays["a"].T).swapaxes(1, 2), split(arrays["b"]), arrays["out"])
    return multiply(split(arrays["a"]), arrays["b"], split(arrays["out"]))


def _quack_runs(workload: Workload) -> bool:
    plain = isinstance(workload, Product | Ragged) and workload.dtype in HALF and not workload.activation
    return plain and importlib.util.find_spec("quack") is not None


def _quack(workload: Workload, variant: str, arrays: Arrays) -> Any:
    from quack.gemm_config import GemmConfig
    from quack.gemm_interface import gemm_tuned

    tile_n, pingpong, cluster_m = QUACK_CONFIGS[variant]
    # A static scheduler is what quack's own tuner tries on Hopper.
    config = GemmConfig(128, tile_n, pingpong=pingpong, cluster_m=cluster_m, is_dynamic_persistent=False)
    groups = {}
    if isinstance(workload, Ragged):
        groups["cu_seqlens_k" if workload.sums else "cu_seqlens_m"] = arrays["offsets"]
    gemm_tuned.fn(arrays["a"], arrays["b"], arrays["out"], config=config, **groups)
    return arrays["out"]


def quack_compile_jobs(workload: Workload) -> dict[str, Call]:
    """quack compiles on first use, so each job runs a small problem that needs the same kernel."""
    if not _quack_runs(workload):
        return {}
    small: Workload
    if isinstance(workload, Ragged):
        small = replace(workload, sizes=(256, 256), n=256, k=256)
    else:
        assert isinstance(workload, Product)
        small = replace(workload, m=256, n=256, k=256, batch=workload.batch and 2)
    return {f"quack {name} {small}": functools.partial(_run_quack, small, name) for name in QUACK_CONFIGS}


def _run_quack(workload: Workload, variant: str) -> None:
    if default_library() == "torch":
        _quack(workload, variant, workload.allocate(open_toolkit()))
