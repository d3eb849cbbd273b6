"""Decides whether a library's product takes our route, and runs it if so."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any, Final, NamedTuple

from dsl_kernels.elements import COMPLEX, HALF, ITEMSIZE
from planner import arrays
from planner.accelerating.report import ROUTED, TALLY
from planner.api.products import plan, plan_grouped
from planner.arrays import HOST_INDEX, Library, Unreadable
from planner.backends.cost import COMPUTE_EFFICIENCY
from planner.gpu import driver
from planner.model.devices import Device
from planner.model.errors import PlannerError, UnsupportedError
from planner.model.layouts import Spec
from planner.running.plans import Plan
from planner.running.products import VERDICTS

TYPES: Final = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_LEAST_WORK: Final = 2**28  # multiply-adds, below which no GPU gains
_LEAST_SECONDS: Final = 2.5e-4  # of the library's. On less, even looking at a call would show.
_HOST_SECONDS: Final = 8e-5  # What a routed call may take beyond the library's own.
_MARGIN: Final = 0.04  # Of the library's time, for the errors of both predictions.
_PLANNING_SECONDS: Final = 0.03  # Once the library has spent this on a shape, a gain would repay planning it.
_RESTING_CALLS: Final = 16  # After data that Ozaki could not serve, whose checks were wasted.
_FLOAT32_SETTINGS: Final = ("NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION")
# These change what the library's cuBLAS computes, and so how fast.
_SETTINGS: Final = {
    **dict.fromkeys(("float32", "complex64"), _FLOAT32_SETTINGS),
    **dict.fromkeys(("float64", "complex128"), ("CUBLAS_EMULATE_DOUBLE_PRECISION",)),
}
UNPLANNED: Final = "its shape had not yet run long enough to repay planning"
COMPILING: Final = "its kernels were still being compiled"
AS_FAST: Final = "the library is predicted to be as fast"
SLIGHT: Final = "the gain would not repay our host time"
NO_GPU: Final = "it is not on a GPU"
OTHER_TYPE: Final = "its type has no faster route"
UNUSUAL: Final = "its shapes, types or layouts are not those of a plain product"


class Policy(NamedTuple):
    precision: str | None = None
    forced: str | None = None  # For tests: the backend of every product that is understood, on any device.


class Product(NamedTuple):
    """alpha * a @ b + beta * c, in arrays of one type."""

    a: Any
    b: Any
    out: Any = None
    c: Any = None
    alpha: Any = 1.0
    beta: Any = 1.0
    ends: Any = None


# `least` has, for each type, the product of the operands' bytes below which a call is not looked at.
now: Final = SimpleNamespace(policy=None, least={}, gpu=None)
last: Final = threading.local()  # `reason` is why this thread's last product was left, or None
_names: Final[dict[Any, str]] = {}


def learn_types(names: dict[Any, str]) -> None:
    """A library's objects for the types."""
    _names.update(names)
    _set_least()


def follow(policy: Policy | None) -> None:
    now.policy = policy
    _set_least()


def _set_least() -> None:
    def size(dtype: str) -> int:
        """For square matrices, the product of their sizes is the work to the power 4/3."""
        work = _LEAST_SECONDS / _seconds(1, dtype, None, now.gpu) if now.gpu else 0
        is_forced = now.policy and now.policy.forced
        return 0 if is_forced else int(max(work, _LEAST_WORK) ** (4 / 3)) * ITEMSIZE[dtype] ** 2

    now.least = {dtype: size(name) for dtype, name in list(_names.items())}


def _seconds(work: int, dtype: str, precision: str | None, gpu: Device) -> float:
    """A first guess at the library's time."""
    return (
        (8 if dtype in COMPLEX else 2) * work / (gpu.peak(dtype, precision or "strict") * COMPUTE_EFFICIENCY)
    )


@dataclass
class _Verdict:
    """On all the calls with one set of layouts."""

    device: int
    reason: str | None = None  # why none of them is routed
    spent: float = 0.0  # seconds, by the library
    plan: Plan | None = None
    missing: list[Any] | None = None  # the plan's kernels that are not built
    resting: int = 0


def decline(function: str, reason: str) -> None:
    TALLY[function, reason] += 1
    last.reason = reason


def multiply(function: str, product: Product, is_tf32: bool) -> Any:
    """The result, or None if the library is to run it. `is_tf32` is the library's own setting."""
    a, b, out, c, alpha, beta, ends = product
    if (policy := now.policy) is None:
        return None
    if (dtype := _names.get(a.dtype)) is None:
        return decline(function, OTHER_TYPE)
    if any(array is not None and array.dtype != a.dtype for array in (b, out, c)):
        return decline(function, "its types differ")
    try:
        library = arrays.library_of(a)
        readings = [array if array is None else library.read(array)[0] for array in (a, b, out, c, ends)]
        is_one = library.address(a) == library.address(b)  # It may then be symmetric.
        key: Any = (policy, is_tf32, is_one, *readings, *[(type(n), n == 0, n == 1) for n in (alpha, beta)])
        verdict = VERDICTS.get(key) or VERDICTS.put(key, _Verdict(library.describe(a).device))
    except (PlannerError, Unreadable):
        return decline(function, "its arrays cannot be read")
    terms = {"alpha": alpha, "out": out} if ends is None else {"ends": ends}
    if c is not None:
        terms |= {"bias": c} if beta == 1 and c.shape == b.shape[-1:] else {"c": c, "beta": beta}
    if verdict.plan is None and verdict.reason is None:
        try:
            _judge(verdict, policy, product, terms, dtype, is_tf32)
        except PlannerError:  # The library has its own error for it, or its own meaning.
            verdict.reason = UNUSUAL
    if reason := verdict.reason or _obstacle(verdict, policy, library):
        return decline(function, reason)
    assert verdict.plan is not None
    try:
        result = verdict.plan(a, b, **terms)
    except (UnsupportedError, library.out_of_memory):  # Nothing has been written.
        return decline(function, "our route lacks memory, or cannot run under this mode")
    ran = verdict.plan.last_run or {}
    route = f"{ran.get('backend')}, {dtype}"
    if ran.get("native"):
        verdict.resting, route = _RESTING_CALLS, f"{route}, which went native for its data"
    TALLY[function, ROUTED + route] += 1
    return result


def _judge(
    verdict: _Verdict, policy: Policy, product: Product, terms: dict[str, Any], dtype: str, is_tf32: bool
) -> None:
    """Gives the verdict a plan or a reason, unless it is too early to say."""
    a, b, *_, ends = product
    theirs = "tf32" if is_tf32 and dtype == "float32" else None
    is_taken = dtype == "float32" or (policy.precision != "tf32" and dtype not in HALF)
    precision = (is_taken and policy.precision) or theirs
    make = plan if ends is None else plan_grouped
    if 0 in a.shape or 0 in b.shape or product.alpha == 0:
        verdict.reason = "it has nothing to multiply"
    elif policy.forced:
        verdict.plan = make(a, b, precision=precision, backend=policy.forced, **terms)
    elif verdict.device == HOST_INDEX:
        verdict.reason = NO_GPU
    elif setting := next((name for name in _SETTINGS.get(dtype, ()) if name in os.environ), None):
        verdict.reason = f"{setting} is set"
    elif is_tf32 and dtype == "complex64":
        verdict.reason = "the library may use TF32 for complex64, and we cannot"
    else:
        batch = 1 if ends is not None else max(prod(a.shape[:-2]), prod(b.shape[:-2]))
        work = batch * a.shape[-2] * a.shape[-1] * b.shape[-1]
        gpu = driver.facts(verdict.device)
        if now.gpu is None:  # Asking sooner would start CUDA in a program that may never use it.
            now.gpu = gpu
            _set_least()
        verdict.spent += _seconds(work, dtype, theirs, gpu)
        if verdict.spent >= _PLANNING_SECONDS:
            ours = make(a, b, precision=precision, **terms)
            seconds = _library_seconds(product, ours, theirs)
            gain = seconds * (1 - _MARGIN) - ours.candidate.seconds
            if gain <= 0:
                verdict.reason = AS_FAST
            elif gain <= _HOST_SECONDS:
                verdict.reason = SLIGHT
            else:
                verdict.missing, verdict.plan = ours.candidate.kernels, ours


def _library_seconds(product: Product, ours: Plan, precision: str | None) -> float:
    if product.ends is None:  # Without `c`, which cuBLAS may add for nothing, and with no symmetry.
        a, b = product[:2]
        if ours.problem.symmetric:
            dtype, shape, strides, *_ = arrays.library_of(b).describe(b)
            b = Spec(shape, dtype, strides)
        return plan(a, b, precision=precision, backend="cublas").candidate.seconds
    # PyTorch's grouped kernel has no model. In the benchmarks it loses about this much, or more.
    depth = product.a.shape[-1] / (len(product.ends) if product.a.ndim == product.b.ndim else 1)
    return ours.candidate.seconds * (1 + min(350 / depth, 0.17))


def _obstacle(verdict: _Verdict, policy: Policy, library: Library) -> str | None:
    """What keeps this call from a plan that later ones may take."""
    if verdict.plan is None:
        return UNPLANNED
    if verdict.resting > 0:
        verdict.resting -= 1
        return "Ozaki could not serve the data of a recent call"
    if verdict.device != HOST_INDEX and driver.is_capturing(library.current_stream(verdict.device)):
        return "a graph is being captured"
    return _wait(verdict) if verdict.missing else None


def _wait(verdict: _Verdict) -> str | None:
    from dsl_kernels import jit, resources  # too slow for a program that never needs them

    if resources.chosen() == 0:  # The user wants kernels compiled when they are needed.
        return None
    missing = verdict.missing or []
    try:
        jit.start_building(missing)
    except ImportError:
        verdict.reason = "the compiler is not installed"
        return verdict.reason
    if any(map(jit.is_building, missing)):
        return COMPILING
    if not all(map(jit.is_built, missing)):
        verdict.reason = "its kernels could not be compiled into the cache"
    verdict.missing = None
    return verdict.reason
