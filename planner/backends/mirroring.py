"""A symmetric product as one triangle, by any route, and a pass that copies it to the other.

An epilogue that would break the symmetry waits for a second pass, and the product then goes to scratch.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

from dsl_kernels.elements import COMPLEX
from dsl_kernels.operands import IN_EPILOGUE, OUT, SLOT, A, Addresses, B
from planner.backends import cost, elementwise
from planner.backends.base import WORKSPACE_ALIGNMENT, Candidate, Runner, over_outer_batches
from planner.gpu import driver
from planner.model.devices import Device
from planner.model.integers import ceil_div, round_up
from planner.model.layouts import Layout
from planner.model.problem import MAX_EXTENT, Operand, Problem

_PASS_SECONDS: Final = 6e-6  # with the host's share, which a short product cannot hide
_LEAST_ELEMENT_BYTES: Final = 4  # Shorter elements take as long to mirror.
_THREADS: Final = 256
_WORDS: Final = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}
_PARAMETERS: Final = struct.Struct("6q")  # struct Parameters
_NO_ROOM: Final = "has no room to make the product exactly symmetric"

Estimate = Callable[[Problem, Device], list[Candidate]]


def is_needed(problem: Problem) -> bool:
    return problem.symmetric and not problem.triangle


def _is_in_place(problem: Problem) -> bool:
    """Whether the result is as symmetric as the product. A complex alpha would spoil a Hermitian one."""
    return not problem.terms and (problem.unit_alpha or not problem.is_hermitian)


def _half(problem: Problem) -> Problem:
    if _is_in_place(problem):
        by_columns = abs(problem.out.row_stride) < abs(problem.out.column_stride)
        return replace(problem, triangle="upper" if by_columns else "lower", may_spill=True)
    dtype = problem.epilogue_dtype
    if problem.accumulator == "int32":
        dtype = "float64" if problem.is_too_deep else "int32"
    sums = Operand(dtype, Layout.of(dtype, (*problem.batch, problem.m, problem.n)).strides)
    plain = {"activation": None, "unit_alpha": True, "unit_beta": True, "must_fit": False}
    return problem.with_operands(
        {"a": problem.a, "b": problem.b, "out": sums}, triangle="lower", may_spill=True, **plain
    )


def _scratch(problem: Problem) -> int:
    return 0 if _is_in_place(problem) else round_up(_half(problem).bytes_of("out"), WORKSPACE_ALIGNMENT)


def candidates(problem: Problem, device: Device, estimate: Estimate) -> list[Candidate]:
    """Those that `estimate` gives for one triangle, each with the passes."""
    half, scratch, limit = _half(problem), _scratch(problem), device.workspace_limit
    if limit is not None and scratch > limit:
        whole = estimate(replace(problem, symmetric=False), device)
        return [replace(each, problem=problem, notes=(*each.notes, _NO_ROOM)) for each in whole]
    size = half.bytes_of("out") * max(_LEAST_ELEMENT_BYTES // half.out.itemsize, 1)
    passes, note = 1, "computes one triangle and mirrors it"
    if scratch:
        size += scratch + cost.traffic(problem) - problem.bytes_of("a") - problem.bytes_of("b")
        passes, note = 2, f"{note} in scratch, before a pass for the epilogue"
    seconds = cost.memory_seconds(size, device) * cost.pass_slowdown(device)
    seconds += passes * _PASS_SECONDS * problem.batch_count / problem.batch[-1]
    return [
        replace(
            each,
            problem=problem,
            device=device,
            seconds=each.seconds + seconds,
            workspace=scratch + each.workspace,
            notes=(note, *each.notes),
            mirrors=True,
        )
        for each in estimate(
            half, device if limit is None else replace(device, workspace_limit=limit - scratch)
        )
    ]


def runner(candidate: Candidate, build: Callable[[Candidate], Runner]) -> Runner:
    """For a candidate that `mirrors`."""
    problem, half, scratch = candidate.problem, _half(candidate.problem), _scratch(candidate.problem)
    multiply = build(replace(candidate, problem=half, mirrors=False))
    with driver.relaxed_capture():
        passes = _passes(problem, half, candidate.device)
    # To the passes, the triangle is `a`.
    complete = over_outer_batches(problem.with_operands(problem.present | {"a": half.out}), passes)

    def run(*arguments: Any) -> dict[str, Any] | None:
        if scratch:
            sums, stream = arguments[-4], arguments[-1]
            report = multiply(
                *Addresses(arguments[A], arguments[B], sums), 0, sums + scratch, 1.0, 1.0, stream
            )
        else:
            sums, report = arguments[OUT], multiply(*arguments)
        complete(sums, *arguments[B:])
        return report

    return run


def _passes(problem: Problem, half: Problem, device: Device) -> Runner:
    batches, side = problem.batch[-1], problem.m
    mirror = _mirror(half.out if half.triangle == "lower" else half.out.transposed(), problem, device)
    if _is_in_place(problem):
        return lambda sums, *rest: mirror(sums, rest[-1])
    source = elementwise.epilogue_source(problem, half.out.dtype)
    epilogue = elementwise.Kernel(source, device.sm_limit, problem.must_fit)
    extent, array = elementwise.Extent(batches, side, side, side, side), elementwise.array_of

    def run(*arguments: Any) -> None:
        *addresses, _offsets, _workspace, alpha, beta, stream = arguments
        mirror(addresses[A], stream)
        terms = [array(problem[name], addresses[SLOT[name]]) for name in IN_EPILOGUE]
        sums, out = array(half.out, addresses[A]), array(problem.out, addresses[OUT])
        epilogue(extent, sums, out, stream, terms, alpha, beta)

    return run


def mirror_source(matrices: Operand, is_hermitian: bool) -> str:
    words = 2 if matrices.dtype in COMPLEX else 1
    names = {"SIDE": _tile_side(matrices), "THREADS": _THREADS, "HERMITIAN": int(is_hermitian)}
    return elementwise.defining(
        {**names, "WORDS": words, "WORD": _WORDS[matrices.itemsize // words]}, "mirror"
    )


def _tile_side(matrices: Operand) -> int:
    return 64 if matrices.itemsize < 8 else 32


def _mirror(matrices: Operand, problem: Problem, device: Device) -> Callable[[int, int], None]:
    """A function of the matrices' address and a stream."""
    index, across = driver.current_index(), ceil_div(problem.m, _tile_side(matrices))
    function = elementwise.loaded(mirror_source(matrices, problem.is_hermitian), "mirror", index)
    blocks = min(problem.batch[-1] * across * (across + 1) // 2, device.sm_limit or MAX_EXTENT)
    sizes = (*matrices.strides[-3:], problem.batch[-1], problem.m)

    def launch(address: int, stream: int) -> None:
        parameters = ctypes.c_char_p(_PARAMETERS.pack(address, *sizes))
        shape = (blocks, 1, 1, _THREADS, 1, 1, 0)
        with driver.on_device(index):
            driver.checked(
                driver.api().cuLaunchKernel(function.ptr, *shape, stream, ctypes.addressof(parameters), 0)
            )

    return launch
