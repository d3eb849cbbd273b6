"""Run-time control flow as functions, so that the kernels can be ordinary Python.

A state is a DSL number, or nested lists and tuples of them.
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, cute


@cute.jit
def when(condition: Boolean, work: Constexpr[Callable[[], Any]]) -> None:
    if condition:
        work()


@cute.jit
def either(
    condition: Boolean, work: Constexpr[Callable[[], Any]], otherwise: Constexpr[Callable[[], Any]]
) -> None:
    if condition:
        work()
    else:
        otherwise()


@cute.jit
def update_when(condition: Boolean, update: Constexpr[Callable[[Any], Any]], state: Any) -> Any:
    if condition:
        state = update(state)
    return state


@cute.jit
def each(start: Any, stop: Any, step: Any, work: Constexpr[Callable[[Any], Any]]) -> None:
    index = type(stop)(start)
    while index < stop:
        work(index)
        index += step


@cute.jit
def fold(count: Any, update: Constexpr[Callable[[Any, Any], Any]], state: Any) -> Any:
    """`state = update(index, state)` for each index below `count`."""
    for index in cutlass.range(count, unroll=1):
        state = update(index, state)
    return state
