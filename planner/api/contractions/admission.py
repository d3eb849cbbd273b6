"""Checks a contraction's arrays, once for each set of layouts, and runs it."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from planner import arrays
from planner.api.products import matmul
from planner.arrays import HOST_INDEX, NUMPY, READERS, Library, Unreadable
from planner.arrays.base import NeedsGradientError
from planner.arrays.modes import needs_torch, torch_is_watching
from planner.arrays.operations import dtype_of
from planner.checking.calls import Options, place
from planner.checking.validation import check_options
from planner.gpu import driver, lifetimes
from planner.model.errors import InvalidProblemError
from planner.model.layouts import dtype_name, overlaps_itself
from planner.ops.einsum.running import Recipe, Request, recipe_for, run
from planner.routing import chooser
from planner.running.bounded import Bounded

_recipes: Bounded[Recipe] = Bounded(4096)


def contract(fields: tuple[Any, ...], out: Any, *operands: Any) -> Any:
    """Takes the fields of a Request."""
    key = None
    if not torch_is_watching(out is not None):
        try:
            key = (fields, *[READERS[type(array)](array)[0] for array in (out, *operands)])
            recipe = _recipes.get(key)
        except (KeyError, TypeError, Unreadable, RuntimeError, NeedsGradientError):
            key = recipe = None
        if recipe:
            return run(recipe, operands, out, matmul)
    request = Request(*fields)
    check_options(Options(out_dtype=request.out_dtype, precision=request.precision))
    chooser.backends_for(request.backend)
    if needs_torch(out, *operands):
        return _through_torch(request, out, operands)
    library, device, adopted = _adopted(operands, out)
    recipe = _recipe(request, adopted, out, library.name == "PyTorch")
    if device == HOST_INDEX:
        return run(_recipes.put(key, recipe) if key else recipe, adopted, out, matmul)
    with arrays.working_on(library, device):
        result = run(recipe, adopted, out, matmul)
        # Another library does not know our stream, and would reuse a dropped array while a kernel reads it.
        if any(map(arrays.is_foreign, operands)):
            lifetimes.keep(adopted, library.current_stream(device))
    if key and driver.gpu_count() == 1:  # With more, CuPy's own operations need theirs made current.
        _recipes.put(key, recipe)
    return result


def _through_torch(request: Request, out: Any, operands: Sequence[Any]) -> Any:
    import torch

    from planner.autograd import glue

    named = {f"operand {number}": operand for number, operand in enumerate(operands)}
    glue.admit({name: operand if operand is not None else () for name, operand in named.items()}, out)
    recipe = _recipe(request, operands, out, of_tensors=True)
    if out is None:
        return run(recipe, operands, None, matmul)
    with torch._C._DisableAutocast():  # PyTorch's own products do not autocast with out= either.
        return run(recipe, operands, out, matmul)


def _adopted(operands: Sequence[Any], out: Any) -> tuple[Library, int, list[Any]]:
    if not operands:
        raise InvalidProblemError("no operand was given; give one for each term of the subscripts")
    into = next(filter(None, map(arrays.find_library, (*operands, out))), None)
    named = {}
    for number, operand in enumerate(operands):
        if into in (None, NUMPY) and isinstance(operand, (Number, np.generic, list, tuple)):
            operand = np.asarray(operand)
        named[f"operand {number}"] = arrays.adopt(operand, f"operand {number}", into)
    adopted = list(named.values())
    library = arrays.library_of(adopted[0], "operand 0")
    device = library.describe(adopted[0], "operand 0").device
    for name, array in (named if out is None else {**named, "out": out}).items():
        own = arrays.library_of(array, name)
        if (own, where := own.describe(array, name).device) != (library, device):
            raise InvalidProblemError(
                f"{name} is a {own.name} array on {place(where)} and operand 0 a {library.name} one on "
                f"{place(device)}; give arrays of one library on one device"
            )
    if out is not None:
        layout = library.describe(out).layout._replace(dtype="uint8")  # Strides count elements.
        if not library.is_writable(out) or overlaps_itself(layout):
            raise InvalidProblemError("out is read-only or overlaps itself; give a plain, writable array")
    return library, device, adopted


def _recipe(request: Request, operands: Sequence[Any], out: Any, of_tensors: bool) -> Recipe:
    named = None if request.out_dtype is None else dtype_name(request.out_dtype, "out_dtype")
    if out is not None:
        if named not in (None, dtype_of(out)):
            raise InvalidProblemError(f"out is {dtype_of(out)} and out_dtype is {named}; they must agree")
        named = dtype_of(out)
    request = request._replace(out_dtype=named)
    shapes, dtypes = tuple(tuple(array.shape) for array in operands), tuple(map(dtype_of, operands))
    if any(type(size) is not int for shape in shapes for size in shape):
        recipe = recipe_for(request, shapes, dtypes, of_tensors, is_symbolic=True)
    else:
        key = (request, shapes, dtypes, of_tensors)
        recipe = _recipes.get(key) or _recipes.put(key, recipe_for(*key, is_symbolic=False))
    if out is not None and tuple(out.shape) != recipe.steps.shape:
        raise InvalidProblemError(f"out has shape {tuple(out.shape)}; the result has {recipe.steps.shape}")
    return recipe
