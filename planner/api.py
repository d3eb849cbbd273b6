"""The public products: one call that plans and runs, or a plan to keep."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

from planner import chooser, driver, placement
from planner.arrays import HOST_INDEX, needs_torch, torch_is_watching
from planner.backends.base import Candidate
from planner.calls import Arguments, Options
from planner.dispatch import MAX_LAUNCHES, Dispatcher
from planner.errors import UnsupportedError
from planner.plans import Plan, make_plan
from planner.problem import Problem
from planner.validation import Checked, check_options

# A ragged T changes from call to call. Within this factor of one that was chosen for, the choice stands,
# which saves both choosing and compiling.
_SIMILAR_EXTENT = 1.25


def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    row_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    stream: Any = None,
) -> Any:
    """activation(alpha * row_scale * a @ b + beta * c + bias), with shapes as in `numpy.matmul`.

    Arrays are CuPy, PyTorch or NumPy, and the result is of their kind. `alpha` may hold one factor for each
    column and `row_scale` one for each row. `backend="auto"` takes the fastest route; a named one runs or
    raises.
    """
    arguments = (a, b, out, c, bias, alpha, row_scale, beta, None, None)
    return _run(arguments, (False, activation, out_dtype, precision, backend), stream)


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any = None,
    *,
    ends: Any = None,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    row_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    stream: Any = None,
) -> Any:
    """`matmul` for each group, given by G + 1 boundaries (`offsets`) or G running totals (`ends`).

    (T, K) x (G, K, N) -> (T, N) splits the rows, (M, T) x (T, N) -> (G, M, N) the sum, and
    (G, M, K) x (K, T) -> (M, T) the columns. Two lists of matrices give a list. What no group owns is zero.
    """
    arguments = (a, b, out, c, bias, alpha, row_scale, beta, offsets, ends)
    return _run(arguments, (True, activation, out_dtype, precision, backend), stream)


def plan(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    row_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    target: str | None = None,
    max_sms: int | None = None,
) -> Plan:
    """Choose a route for `matmul` once. Any array may be a `Spec`.

    `target` plans for a named GPU, such as "h100", without one. `max_sms` leaves the other SMs free.
    """
    arguments = Arguments(a, b, out, c, bias, alpha, row_scale, beta)
    return make_plan(arguments, Options(False, activation, out_dtype, precision, backend), target, max_sms)


def plan_grouped(
    a: Any,
    b: Any,
    offsets: Any = None,
    *,
    ends: Any = None,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    row_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    target: str | None = None,
    max_sms: int | None = None,
) -> Plan:
    """`plan` for `grouped_matmul`. A plan for ragged rows accepts any T."""
    arguments = Arguments(a, b, out, c, bias, alpha, row_scale, beta, offsets, ends)
    return make_plan(arguments, Options(True, activation, out_dtype, precision, backend), target, max_sms)


def _run(arguments: tuple[Any, ...], options: tuple[Any, ...], stream: Any) -> Any:
    """Takes the fields of Arguments and Options. torch.compile traces this as far as `_through_torch`."""
    if torch_is_watching() and needs_torch(*arguments):
        return _through_torch(arguments, options, stream)
    try:
        dispatcher = dispatcher_for(*options)
    except TypeError:  # an option that cannot be hashed, so cannot be valid
        check_options(Options(*options))
        chooser.backends_for(options[-1])
        raise
    try:
        return dispatcher.run(arguments, None, stream)
    except UnsupportedError:
        # Tensors that need gradients or have no memory are refused before anything is written. Finding them
        # this way costs the other calls nothing.
        if not needs_torch(*arguments):
            raise
    return _through_torch(arguments, options, stream)


def _through_torch(arguments: tuple[Any, ...], options: tuple[Any, ...], stream: Any) -> Any:
    from planner.torch import products

    return products.run(Arguments(*arguments), Options(*options), stream)


@lru_cache(maxsize=64)
def dispatcher_for(*fields: Any) -> Dispatcher:
    """The plan cache behind `matmul` and `grouped_matmul`: one bounded dispatcher for each set of Options."""
    options = Options(*fields)
    chosen: dict[Problem, list[Candidate]] = {}  # for ragged problems, by all but T

    def select(checked: Checked) -> Candidate:
        problem = checked.problem
        if problem.offsets is None or not checked.needs_backend or checked.call.device == HOST_INDEX:
            return placement.choices(checked, options).winner
        if len(chosen) > MAX_LAUNCHES:
            chosen.clear()
        earlier = chosen.setdefault(problem.with_ragged_extent(0), [])
        device = driver.facts(checked.call.device)
        for candidate in earlier:
            low, high = sorted((candidate.problem.ragged_extent, problem.ragged_extent))
            if high <= low * _SIMILAR_EXTENT and candidate.device == device:
                with suppress(UnsupportedError):
                    return chooser.choose_again(candidate, problem, device)
        winner = placement.choices(checked, options).winner
        earlier.append(winner)
        return winner

    return Dispatcher(options, select)
