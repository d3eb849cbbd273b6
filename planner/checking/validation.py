"""Turns the description of a call into a Problem, or says what is wrong with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from dsl_kernels.elements import COMPLEX
from dsl_kernels.formula import ACTIVATION_NAMES, is_traced
from dsl_kernels.operands import BETA, EXTRAS, OPERANDS, OUT, SLOTS, A, B, C
from planner.checking import shapes
from planner.checking.aliasing import updates_in_place
from planner.checking.batching import simplify
from planner.checking.calls import BY_SIZES, NAMES, Call, Options, Scalars
from planner.checking.element_types import beside_quantized, require_fp8, result_dtype
from planner.checking.sizes import sizes_of, with_sizes
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.layouts import Layout, dtype_name
from planner.model.problem import Offsets, Operand, Problem, list_of
from planner.model.tracing.activation import require_extras


@dataclass(frozen=True)
class Checked:
    """A valid call. Where no backend is needed, `problem` is a tiny one of the same kind, to choose by."""

    call: Call
    problem: Problem
    layouts: tuple[Layout | None, ...]  # the call's, with every result that it leaves to us filled in
    needs_backend: bool  # false for an empty result, and for one that no group owns any of
    ragged_extent: int  # T


def check(call: Call, options: Options) -> Checked:
    check_options(options)
    if call.is_list:
        return _check_list(call, options)
    a, b = call.layouts[A], call.layouts[B]
    assert a is not None and b is not None
    if call.formats:
        a, b = (
            x._replace(shape=f.elements(x.shape)) if f else x
            for x, f in zip((a, b), call.formats, strict=True)
        )
    of_groups = sizes_of if options.grouped == BY_SIZES else shapes.grouped_sizes
    sizes = of_groups(a, b, call) if options.grouped else shapes.dense_sizes(a, b, OPERANDS)
    problem, out = _problem(call.layouts, NAMES, call.scalars[0], sizes, options, call.formats)
    problem = _structured(_guarded(problem, _names_type(call, options)), call, sizes, options)
    extent = 0
    if call.offsets is not None:
        offsets = Offsets("int32", False, True)
        if not call.offsets_on_host:
            offsets = Offsets(call.offsets.dtype, call.ends, False)
        problem = replace(problem, batch=(1,), groups=sizes.stack[0], offsets=offsets)
        problem = with_sizes(problem, call.offsets) if options.grouped == BY_SIZES else problem
        extent = problem.ragged_extent
    needs_backend = not out.is_empty and problem.groups > 0
    problem = simplify(problem) if needs_backend else _tiny(problem)
    layouts = (*call.layouts[:OUT], out, *call.layouts[OUT + 1 :])
    return Checked(call, problem, layouts, needs_backend, extent)


def check_options(options: Options) -> None:
    if options.activation not in (None, *ACTIVATION_NAMES) and not is_traced(options.activation):
        raise InvalidProblemError(
            f"activation is {options.activation!r}; give None, a planner.Activation or one of "
            f"{', '.join(ACTIVATION_NAMES)}"
        )
    if options.precision not in (None, "strict", "normwise", "tf32", "fp8"):
        raise InvalidProblemError(
            f"precision is {options.precision!r}; give 'strict', 'normwise', 'tf32' or 'fp8'"
        )
    if not isinstance(options.batch_invariant, Integral | np.bool_) or options.batch_invariant not in (0, 1):
        raise InvalidProblemError(f"batch_invariant is {options.batch_invariant!r}; give True or False")
    for name, allowed in (("triangle", ("lower", "upper")), ("conjugate", ("a", "b"))):
        if (value := getattr(options, name)) is not None and not (
            isinstance(value, str) and value in allowed
        ):
            raise InvalidProblemError("{} is {!r}; give None, {!r} or {!r}".format(name, value, *allowed))
    if options.out_dtype is not None:
        dtype_name(options.out_dtype, "out_dtype")


def _structured(problem: Problem, call: Call, sizes: shapes.Sizes, options: Options) -> Problem:
    """With its triangle, its conjugates and its symmetry."""
    if not (options.triangle or options.conjugate or call.lazily_conjugated or call.own_transpose):
        return problem
    if options.triangle and sizes.dropped:
        raise InvalidProblemError("triangle was given with a 1-D operand; give two matrices, or leave it out")
    if options.triangle and problem.gated:
        raise InvalidProblemError(
            "triangle was given with a gate, whose result has other columns than the product; leave one out"
        )
    if options.triangle and call.formats:
        raise UnsupportedError("triangle was given with a Quantized; pass its .dequantize(dtype)")
    is_complex = problem.a.dtype in COMPLEX
    conjugated = "".join(x for x in "ab" if (x in call.lazily_conjugated) != (x == options.conjugate))
    has_pairs = problem.m > 1 or (
        is_complex and len(conjugated) == 1
    )  # An element and its conjugate are one.
    # With batch_invariant, a row's bits must not depend on whether the other rows happen to complete b.
    is_free = not (problem.batch_invariant or problem.gated or problem.zero_alpha) and problem.k > 0
    return replace(
        problem,
        triangle=options.triangle,
        conjugated=conjugated * is_complex,
        symmetric=call.own_transpose and has_pairs and is_free,
    )


def _check_list(call: Call, options: Options) -> Checked:
    if not call.scalars:
        raise InvalidProblemError("a is an empty list; a plan needs at least one product")
    layouts = list(call.layouts)
    members, live, is_named = [], [], _names_type(call, options)
    for index, scalars in enumerate(call.scalars):
        slots = range(index * SLOTS, (index + 1) * SLOTS)
        own, names = layouts[slots.start : slots.stop], list(map(call.name, slots))
        a, b = own[A], own[B]
        assert a is not None and b is not None
        for name, layout in ((names[A], a), (names[B], b)):
            if len(layout.shape) != 2:
                raise InvalidProblemError(f"{name} has shape {layout.shape}; a list holds 2-D matrices")
        member, out = _problem(own, names, scalars, shapes.dense_sizes(a, b, names), options)
        member, layouts[slots[OUT]] = _guarded(member, is_named), out
        members.append(member)
        if not out.is_empty:
            live.append(member)

    for operand, name in enumerate(NAMES[:SLOTS]):
        dtypes = {layout.dtype for layout in layouts[operand::SLOTS] if layout}
        if dtypes and OPERANDS[operand] in EXTRAS and not all(layouts[operand::SLOTS]):
            dtypes.add("numbers")
        if len(dtypes) > 1:
            raise InvalidProblemError(f"{name} mixes {' and '.join(sorted(dtypes))}; give a list of one type")
    return Checked(call, list_of(live or [_tiny(members[0])]), tuple(layouts), bool(live), 0)


def _names_type(call: Call, options: Options) -> bool:
    return options.out_dtype is not None or any(call.layouts[OUT :: call.width])


def _guarded(problem: Problem, type_is_named: bool) -> Problem:
    """Only a type that the caller named saturates."""
    if type_is_named or problem.out.dtype != "int32":
        return problem
    may_overflow = problem.is_too_deep or problem.scaled or problem.terms or problem.gated
    return replace(problem, must_fit=bool(may_overflow or is_traced(problem.activation)))


def _tiny(problem: Problem) -> Problem:
    sizes = {"m": 1, "n": 2 if problem.gated else 1, "k": 1, "batch": (1,), "groups": 1, "symmetric": False}
    return problem.mapped(lambda operand: Operand(operand.dtype, (0, 0, 0)), **sizes)


def _problem(
    layouts: Sequence[Any],
    names: Sequence[str],
    scalars: Scalars,
    sizes: shapes.Sizes,
    options: Options,
    formats: tuple[Any, ...] = (),
) -> tuple[Problem, Layout]:
    """One product with its batch axes as given, and the layout of its result."""
    require_extras(options.activation, scalars.extras)
    dtypes = [layout and layout.dtype for layout in layouts]
    if options.precision == "fp8":
        require_fp8(names[B], formats[B] if formats else None)
    if formats:
        dtypes[A] = dtypes[B] = beside_quantized(dtypes[A], dtypes[B], formats)
    dtype = result_dtype(dtypes, names, scalars.is_complex, options)
    out = shapes.result_layout(names[OUT], layouts[OUT], dtype, sizes, options.activation)
    operands: list[Any] = [
        layout
        and Operand(layout.dtype, shapes.strides_of(slot, names[slot], layout, sizes, out), layout.alignment)
        for slot, layout in enumerate([*layouts[:OUT], out, *layouts[OUT + 1 :]])
    ]
    unit_beta = scalars.unit_beta and operands[BETA] is None
    if operands[C] is None and not (unit_beta or scalars.zero_beta):
        raise InvalidProblemError(
            f"{names[BETA]} was given without {names[C]}, which it scales; to add to what out holds, pass "
            "c=out, and otherwise leave beta out"
        )
    if scalars.zero_beta:
        operands[C] = None
    problem = Problem(
        sizes.form,
        sizes.m,
        sizes.n,
        sizes.k,
        operands[A],
        operands[B],
        operands[OUT],
        tuple(operands[OUT + 1 : SLOTS]),
        formats=formats,
        rare=tuple(operands[SLOTS:]),
        batch=sizes.stack or (1,),
        activation=options.activation,
        precision=options.precision or "strict",
        unit_alpha=scalars.unit_alpha,
        zero_alpha=scalars.zero_alpha,
        unit_beta=unit_beta or operands[C] is None,
        batch_invariant=bool(options.batch_invariant),
        may_be_in_place=operands[C] is not None and updates_in_place(layouts[C], layouts[OUT]),
    )
    return problem, out
