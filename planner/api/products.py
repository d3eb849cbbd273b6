"""The public products: one call that plans and runs, or a plan to keep."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, Final, Literal

from dsl_kernels.operands import OUT, A, B
from planner import arrays
from planner.arrays.base import NeedsGradientError
from planner.arrays.coded import Coded
from planner.arrays.modes import either_needs_gradient, needs_torch, torch_is_watching, uncompiled
from planner.arrays.operations import dtype_of, promoted
from planner.checking.calls import BY_SIZES, Arguments, Options, check_groups, sizes_as_offsets
from planner.checking.validation import check_options
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.tracing.activation import Activation, expression_of, named_extras
from planner.routing import chooser
from planner.running import prepared
from planner.running.plans import Plan, make_plan
from planner.running.products import dispatcher_for

# Only a guess at the next call, which saves training the microseconds of an exception.
_last_call = SimpleNamespace(needed_gradient=False)


_NO_TERMS: Final[dict[str, Any]] = {"alpha": 1.0}


def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    activation: str | Activation | None = None,
    extras: Sequence[Any] | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    row_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    batch_invariant: bool = False,
    triangle: Literal["lower", "upper"] | None = None,
    conjugate: Literal["a", "b"] | None = None,
    stream: Any = None,
) -> Any:
    """activation(alpha * row_scale * a @ b + beta * c + bias), with shapes as in `numpy.matmul`.

    Arrays are CuPy, PyTorch or NumPy, and the result is of their kind. `alpha` may hold one factor for each
    column and `row_scale` one for each row. `backend="auto"` takes the fastest route; a named one runs or
    raises. With `batch_invariant`, a row's bits depend neither on the other rows nor on their number.
    `extras` are a `planner.Activation`'s further arguments: numbers, or arrays that broadcast to the result.
    With `triangle`, only that one is computed and written. `conjugate` names an operand to conjugate.
    """
    if c is bias is row_scale is None and type(alpha) is type(beta) is float and alpha == beta == 1.0:
        terms = _NO_TERMS
    else:
        terms = {"c": c, "bias": bias, "alpha": alpha, "row_scale": row_scale}
    if activation is not extras and (extras is not None or type(activation) is not str):
        activation, terms = _with_extras(activation, extras, terms)
    arguments = (a, b, out, terms, beta, None, None)
    options = (False, activation, out_dtype, precision, backend, batch_invariant)
    if triangle is conjugate is None:
        return _run(arguments, options, stream)
    return _run(arguments, (*options, triangle, conjugate), stream)


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any = None,
    *,
    ends: Any = None,
    sizes: Any = None,
    c: Any = None,
    bias: Any = None,
    activation: str | Activation | None = None,
    extras: Sequence[Any] | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    row_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    batch_invariant: bool = False,
    stream: Any = None,
) -> Any:
    """`matmul` for each group, given by G + 1 boundaries (`offsets`) or G running totals (`ends`).

    (T, K) x (G, K, N) -> (T, N) splits the rows, (M, T) x (T, N) -> (G, M, N) the sum, and
    (G, M, K) x (K, T) -> (M, T) the columns. Two lists of matrices give a list. What no group owns is zero.
    With `sizes`, of shape (G,) for rows or (G, 3), group g is a[g, :m, :k] @ b[g, :k, :n], and the rest of
    `out` is left alone. A 2-D `a` has its groups' rows one after another.
    """
    if isinstance(a, (list, tuple)):
        check_groups(len(a))
    terms = {"c": c, "bias": bias, "alpha": alpha, "row_scale": row_scale}
    if activation is not extras and (extras is not None or type(activation) is not str):
        activation, terms = _with_extras(activation, extras, terms)
    grouped: Any = True
    if sizes is not None:
        grouped, offsets = BY_SIZES, sizes_as_offsets(a, offsets, ends, sizes)
    arguments = (a, b, out, terms, beta, offsets, ends)
    return _run(arguments, (grouped, activation, out_dtype, precision, backend, batch_invariant), stream)


def plan(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    activation: str | Activation | None = None,
    extras: Sequence[Any] | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    row_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    batch_invariant: bool = False,
    triangle: Literal["lower", "upper"] | None = None,
    conjugate: Literal["a", "b"] | None = None,
    target: str | None = None,
    max_sms: int | None = None,
) -> Plan:
    """Choose a route for `matmul` once. Any array may be a `Spec`.

    `target` plans for a named GPU, such as "h100", without one. `max_sms` leaves the other SMs free.
    """
    terms = {"c": c, "bias": bias, "alpha": alpha, "row_scale": row_scale}
    activation, terms = _with_extras(activation, extras, terms)
    arguments = Arguments(a, b, out, terms, beta)
    options = Options(False, activation, out_dtype, precision, backend, batch_invariant, triangle, conjugate)
    return uncompiled(make_plan, arguments, options, target, max_sms)


def plan_grouped(
    a: Any,
    b: Any,
    offsets: Any = None,
    *,
    ends: Any = None,
    sizes: Any = None,
    c: Any = None,
    bias: Any = None,
    activation: str | Activation | None = None,
    extras: Sequence[Any] | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    row_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: Any = "auto",
    batch_invariant: bool = False,
    target: str | None = None,
    max_sms: int | None = None,
) -> Plan:
    """`plan` for `grouped_matmul`. A plan for ragged rows accepts any T."""
    terms = {"c": c, "bias": bias, "alpha": alpha, "row_scale": row_scale}
    activation, terms = _with_extras(activation, extras, terms)
    grouped: Any = True
    if sizes is not None:
        grouped, offsets = BY_SIZES, sizes_as_offsets(a, offsets, ends, sizes)
    arguments = Arguments(a, b, out, terms, beta, offsets, ends)
    options = Options(grouped, activation, out_dtype, precision, backend, batch_invariant)
    return uncompiled(make_plan, arguments, options, target, max_sms)


def prepare(x: Any, side: Literal["a", "b"]) -> Any:
    """A snapshot of `x` that serves as operand `side` of `matmul` and of plans, on every route.

    Later changes to `x` do not reach it. On a GPU, the first product by the CRT scheme leaves its residues
    with the snapshot, and later products with the same count of moduli reuse them. A `Quantized` gives
    another, whose arrays lie as the kernels read that operand.
    """
    return uncompiled(_repacked if isinstance(x, Coded) else prepared.snapshot_of, x, side)


def _repacked(q: Coded, side: str) -> Coded:
    from planner.ops.quantized import repacked

    prepared.check_side(side)
    transposes = q.is_column_major if q.format.packed else side == "b"
    by_rows = q.mT if transposes else q
    copy = q._of(*repacked(by_rows, is_weight=transposes and side == "b"))
    return copy.mT if transposes else copy


def _with_extras(activation: Any, extras: Any, terms: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    activation = expression_of(activation)
    if callable(activation):
        raise InvalidProblemError("activation is a function; to fuse it, give planner.Activation(function)")
    named = named_extras(activation, extras)
    return activation, {**terms, **named} if named else terms


def _run(arguments: tuple[Any, ...], options: tuple[Any, ...], stream: Any) -> Any:
    """Takes the fields of Arguments and Options. torch.compile traces this as far as `_through_torch`."""
    if torch_is_watching(arguments[OUT] is None) and needs_torch(*arguments):
        return _through_torch(arguments, options, stream)
    try:
        dispatcher = dispatcher_for(*options)
    except TypeError:  # an option that cannot be hashed, so cannot be valid
        check_options(Options(*options))
        chooser.backends_for(Options(*options).backend)
        raise
    if _last_call.needed_gradient:
        if either_needs_gradient(arguments[A], arguments[B]):
            if arguments[OUT + 1] is _NO_TERMS and arguments[OUT] is stream is None:
                return _imported().bare.run(dispatcher, arguments, options)
            return _imported().products.run(arguments, options, stream)
        _last_call.needed_gradient = False
    try:
        if arguments[OUT + 1] is _NO_TERMS and arguments[OUT] is not None:
            return dispatcher.run_plain(arguments, stream)
        return dispatcher.run(arguments, None, stream)
    # Tensors that need gradients or have no memory are refused before anything is planned. Finding them this
    # way costs the other calls nothing.
    except NeedsGradientError:
        _last_call.needed_gradient = True
    except UnsupportedError:
        if not needs_torch(*arguments):
            raise
    except InvalidProblemError:
        if (operands := _promoted(arguments[A], arguments[B], stream)) is None:
            raise
        return _run((*operands, *arguments[OUT:]), options, stream)
    return _imported().products.run(arguments, options, stream)


def _promoted(a: Any, b: Any, stream: Any) -> tuple[Any, Any] | None:
    """Copies in one type, if their types differ and have one in common."""
    library = arrays.find_library(a)
    if library is None or library is not arrays.find_library(b) or dtype_of(a) == dtype_of(b):
        return None
    device = library.describe(a, "a").device
    with arrays.working_on(library, device, stream):
        left, right = promoted(a, b)
    if stream is not None:
        arrays.hold((a, b), device, stream)
    return (left, right) if dtype_of(left) == dtype_of(right) else None


@cache
def _imported() -> Any:
    """An import statement takes microseconds even when it has nothing to do."""
    from planner.autograd import bare, products

    return SimpleNamespace(bare=bare, products=products)


def _through_torch(arguments: tuple[Any, ...], options: tuple[Any, ...], stream: Any) -> Any:
    from planner.autograd import products

    return products.run(arguments, options, stream)
