"""Runs a contraction: views and sums in the arrays' own library, and each product by `matmul`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from planner.arrays.modes import is_tensor
from planner.arrays.operations import cast, diagonal, permuted, strides_of, summed
from planner.model.errors import UnsupportedError
from planner.model.layouts import contiguous_strides
from planner.ops.einsum.labels import Labels, Sublists, equation_of, tensordot_equation, typical
from planner.ops.einsum.pairs import Axes, Pairing, pairing, regrouping
from planner.ops.einsum.promotion import Types, types_of
from planner.ops.einsum.steps import Opening, Step, Steps, steps_of

Term = tuple[Any, Labels]  # an array, and a label for each of its axes


class Request(NamedTuple):
    """A call, but for its arrays."""

    is_tensordot: bool
    subscripts: Any  # or tensordot's axes
    optimize: Any
    out_dtype: str | None
    precision: str | None
    backend: Any


class Recipe(NamedTuple):
    request: Request
    steps: Steps
    types: Types
    is_symbolic: bool  # Its sizes are a tracer's, so that nothing may be cached or decided by them.


def recipe_for(
    request: Request, shapes: Sequence[Any], dtypes: Sequence[str], of_tensors: bool, is_symbolic: bool
) -> Recipe:
    if request.is_tensordot:
        equation = tensordot_equation(request.subscripts, shapes)
    else:
        subscripts = request.subscripts
        equation = equation_of(subscripts if isinstance(subscripts, str) else Sublists(*subscripts), shapes)
    steps = steps_of(equation, shapes, request.optimize)
    has_sums = any(opening.sums for opening in steps.openings)
    is_one_product = len(steps.products) == 1 and steps.products[0].has_sum and not has_sums
    types = types_of(dtypes, request.out_dtype, is_one_product, of_tensors)
    if len(shapes) == 1 and not has_sums and request.out_dtype in (None, *dtypes):  # It is a view.
        types = Types((None,), None, False)
    return Recipe(request, steps, types, is_symbolic)


def run(recipe: Recipe, operands: Sequence[Any], out: Any, matmul: Callable[..., Any]) -> Any:
    _, (openings, products, labels, _, squeeze, unsqueeze), types, _ = recipe
    terms = list(map(_opened, operands, openings, types.casts))
    into = out[squeeze] if squeeze and out is not None else out
    for step in products:
        x, y, terms[step.second] = terms[step.first], terms[step.second], (None, ())
        if step.has_sum:
            terms[step.first] = _product(recipe, step, x, y, into, matmul)
        else:
            terms[step.first] = _multiplied(x, y, step.kept)
    result, own = terms[products[-1].first if products else 0]
    if result is into and products:
        return out
    if types.result:
        result = cast(result, types.result)
    if own != labels:
        result = permuted(result, [own.index(label) for label in labels])
    if unsqueeze:
        result = result[unsqueeze]
    if out is None:
        return result[...] if result is operands[0] else result
    # With one operand it may be a view of `out` itself.
    out[...] = result if products else result.clone() if is_tensor(result) else result.copy()
    return out


def _product(recipe: Recipe, step: Step, x: Term, y: Term, out: Any, matmul: Callable[..., Any]) -> Term:
    """The last one is written into `out` if its strides allow."""
    request, steps, types, is_symbolic = recipe
    is_last = step is steps.products[-1]
    if is_symbolic:
        pair = pairing(_typical_axes(*x), _typical_axes(*y), step.kept, None)
    else:
        into = None if out is None or types.is_exact or not is_last else _axes(out, step.kept)
        pair = _known_pairing(_axes(*x), _axes(*y), step.kept, into)
    left, right = (y[0], x[0]) if pair.swaps else (x[0], y[0])
    left, right = pair.left.of(left), pair.right.of(right)
    if types.is_exact:
        result = _exact_product(left, right, request.backend)
    else:
        result = matmul(
            left,
            right,
            out=pair.out and pair.out.of(out),
            out_dtype=types.result if is_last else None,
            precision=request.precision,
            backend=request.backend,
        )
        if pair.out:
            return out, step.kept
    return result if pair.shape is None else result.reshape(pair.shape), pair.labels


def _opened(array: Any, opening: Opening, dtype: str | None) -> Term:
    for first, second in opening.diagonals:
        array = diagonal(array, first, second)
    if opening.squeeze:
        array = array[opening.squeeze]
    if opening.is_emptied:
        array = array[..., None][..., :0]
    if dtype:
        array = cast(array, dtype)
    return summed(array, opening.sums) if opening.sums else array, opening.labels


def _multiplied(x: Term, y: Term, kept: Labels) -> Term:
    groups = [(label,) for label in kept]
    left, right = (regrouping(labels, array.shape, groups).of(array) for array, labels in (x, y))
    return left * right if kept else (left * right)[...], kept  # NumPy would give a scalar.


def _axes(array: Any, labels: Labels) -> tuple[Any, ...]:
    """The fields of Axes, in a plain tuple because that is quicker to make."""
    return labels, array.shape, strides_of(array)


def _typical_axes(array: Any, labels: Labels) -> Axes:
    return Axes(labels, tuple(array.shape), contiguous_strides(list(map(typical, array.shape))))


@lru_cache(maxsize=4096)
def _known_pairing(x: Any, y: Any, kept: Labels, out: Any) -> Pairing:
    return pairing(Axes(*x), Axes(*y), kept, out and Axes(*out))


def _exact_product(left: Any, right: Any, backend: Any) -> Any:
    if backend != "auto" or (is_tensor(left) and (left.is_cuda or str(left.dtype) == "torch.bool")):
        raise UnsupportedError(
            f"no backend multiplies {left.dtype} here, and the arrays' library cannot or was not allowed to; "
            'give out_dtype="float64", or "int32" for one product of int8 or uint8'
        )
    return left @ right
