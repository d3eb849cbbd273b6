"""One product with its epilogue as a differentiable operator, in every form but the list."""

from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import operands
from dsl_kernels.formula import SELECTING
from dsl_kernels.operands import ADDENDS, EXTRAS, FACTORS, TERMS
from planner.arrays.modes import surely
from planner.autograd.activations import (
    activate,
    activated_shape,
    activation_gradients,
    joined_extras,
    layout_for,
)
from planner.autograd.epilogue_layout import COLUMN, ROW, EpilogueLayout, product_shape, reshaped, summed_to
from planner.autograd.float16 import narrowed, roomy, roomy_type
from planner.autograd.glue import is_column_major
from planner.autograd.operators import Operator
from planner.autograd.partial_results import partial_layout, sizes_for_gradient
from planner.backends.ozaki.options import Ozaki
from planner.checking.calls import BY_SIZES, Arguments, Options, describe
from planner.checking.validation import check
from planner.model.errors import UnsupportedError
from planner.model.layouts import Spec
from planner.routing.chooser import backends_for
from planner.routing.steering import Candidate
from planner.running.bounded import Bounded
from planner.running.products import dispatcher_for


def encode_backend(backend: Any) -> str:
    """An operator takes no objects."""
    if isinstance(backend, Candidate):
        return f"{backend.backend}|{backend.config}|{encode_backend(backend.parent)}"
    return (
        f"Ozaki {backend.moduli} {backend.slices} {backend.variant}"
        if isinstance(backend, Ozaki)
        else backend
    )


@lru_cache(maxsize=64)
def _decode_backend(text: str) -> Any:
    if "|" in text:
        name, config, parent = text.split("|")
        return Candidate(name, config, _decode_backend(parent))
    if not text.startswith("Ozaki "):
        return text
    words: list[Any] = [
        int(word) if word.isdigit() else None if word == "None" else word for word in text.split()
    ]
    return Ozaki(moduli=words[1], slices=words[2], variant=words[3])


def _wide(*dtypes: torch.dtype) -> torch.dtype:
    """The type of the epilogue's arithmetic."""
    if dtypes[0].is_complex:
        return torch.complex128 if torch.complex128 in dtypes else torch.complex64
    return torch.float64 if torch.float64 in dtypes else torch.float32


_TENSORS = {
    "a": "Tensor",
    "b": "Tensor",
    **dict.fromkeys((*TERMS, "beta_array", "offsets", *EXTRAS), "Tensor?"),
}
# `scale` is the product of the factors that were given as numbers.
_OPTIONS = {
    "numbers": "float[]?",  # of the extras
    "ends": "bool",
    "scale": "Scalar",
    "beta": "Scalar",
    "activation": "str?",
    "out_dtype": "ScalarType?",  # None for the int32 that integer operands give by default
    "precision": "str?",
    "backend": "str",
    "batch_invariant": "bool",
    "triangle": "str?",
    "conjugate": "str?",
    "sized": "bool",  # `offsets` holds the sizes of padded matrices
    "keep": "bool",
}
_AXES = {name: COLUMN if operands.ROW[name].axes == "n" else ROW for name in TERMS}
_NO_ACTIVATION = {**dict.fromkeys((*EXTRAS, "numbers", "activation")), "keep": False}
_NO_EPILOGUE = {**_NO_ACTIVATION, **dict.fromkeys((*TERMS, "beta_array")), "beta": 1.0}
_EXTRAS = slice(len(_TENSORS) - len(EXTRAS), len(_TENSORS))
_KEEP = [*_TENSORS, *_OPTIONS].index("keep")
_TERM_PLACES = [(name, list(_TENSORS).index(name)) for name in TERMS]
_ADDEND_PLACES = [(name, at) for name, at in _TERM_PLACES if name in ADDENDS]
_SCHEMA = (
    f"({', '.join(f'{kind} {name}' for name, kind in (_TENSORS | _OPTIONS).items())}) -> (Tensor, Tensor)"
)


def _as_call(inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The fields of Arguments and Options."""
    beta_array, bounds = inputs[2 + len(TERMS) : _EXTRAS.start]
    (
        numbers,
        ends,
        scale,
        beta,
        activation,
        dtype,
        precision,
        backend,
        invariant,
        triangle,
        conjugate,
        sized,
        _,
    ) = inputs[_EXTRAS.stop :]
    terms = dict(zip(EXTRAS, joined_extras(inputs[_EXTRAS], numbers), strict=False)) if numbers else {}
    for name, at in _TERM_PLACES:
        if inputs[at] is not None:
            terms[name] = inputs[at]
    for name in FACTORS:
        if name not in terms:
            terms[name] = scale
            break
    beta = beta if beta_array is None else beta_array
    arguments = inputs[0], inputs[1], None, terms, beta, None if ends else bounds, bounds if ends else None
    options = (
        BY_SIZES if sized else bounds is not None,
        activation,
        dtype,
        precision,
        _decode_backend(backend),
        invariant,
    )
    return arguments, options if triangle is conjugate is None else (*options, triangle, conjugate)


def _check_shapes(inputs: Any) -> None:
    """The direct call's checks, at the sizes that it is traced with. If data decide one, they wait for it."""
    with suppress(_NoExample):
        _check_examples(*map(_example, inputs))


class _NoExample(Exception):
    pass


def _example(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(map(_example, value.shape)), value.dtype
    if isinstance(value, list):  # Of the extras' numbers, only the count matters.
        return range(len(value))
    if not isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value
    if value.node.hint is None:
        raise _NoExample
    return value.node.hint


@lru_cache(maxsize=1024)
def _check_examples(*examples: Any) -> None:
    arguments, fields = _as_call(tuple([Spec(*x) if isinstance(x, tuple) else x for x in examples]))
    options = Options(*fields)
    if options.precision == "fp8":  # Here a quantised b is known by the type that it stands for.
        options = options._replace(precision=None)
    check(describe(Arguments(*arguments), options, allow_specs=True), options)
    backends_for(options.backend)


_checked_activations: Bounded[bool] = Bounded(1024)


def _check_activation(inputs: Any) -> None:
    """The product alone would not notice what is wrong with it. Without extras, only the columns matter."""
    tensors = [None if x is None else (x.dtype, x.ndim) for x in inputs[: len(_TENSORS)]]
    key = (
        *tensors,
        inputs.b.shape[-1:],
        inputs.activation,
        inputs.out_dtype,
        inputs.precision,
        inputs.triangle,
    )
    if inputs.numbers or inputs.sized:
        key += (inputs.a.shape, inputs.b.shape, *[x if x is None else x.shape for x in inputs[_EXTRAS]])
        key += (None if inputs.offsets is None else inputs.offsets.shape, inputs.ends)
    if key not in _checked_activations:
        _check_shapes(inputs)
        _checked_activations.put(key, True)


def _product(*given: Any) -> tuple[Tensor, Tensor | None]:
    """The result and, with `keep`, the unrounded input of the activation."""
    if not given[_KEEP]:
        arguments, options = _as_call(given)
        return dispatcher_for(*options).run(arguments, None, None), None
    inputs = product.Inputs(*given)
    _check_activation(inputs)
    z = _product(*_before_activation(inputs))[0]
    layout = _activation_layout(inputs)
    extras = joined_extras(inputs[_EXTRAS], inputs.numbers)
    return activate(layout, z, inputs.activation, extras, inputs.out_dtype), z


def _before_activation(inputs: Any) -> Any:
    return inputs._replace(**_NO_ACTIVATION, out_dtype=_wide(inputs.a.dtype, inputs.out_dtype))


def _activation_layout(inputs: Any) -> EpilogueLayout | None:
    return partial_layout(inputs) or layout_for(
        inputs.a, inputs.b, inputs.offsets, inputs.ends, inputs.activation
    )


def _boundaries(inputs: Any) -> Tensor | None:
    return None if inputs.sized else inputs.offsets


product = Operator(_product, _SCHEMA, reads_host=True)


@product.fake
def _(inputs: Any) -> tuple[Tensor, Tensor]:
    _check_shapes(inputs)
    a, shape = inputs.a, product_shape(inputs.a, inputs.b, _boundaries(inputs), inputs.ends)
    out = a.new_empty(activated_shape(shape, inputs.activation), dtype=inputs.out_dtype or torch.int32)
    return out, a.new_empty(shape, dtype=_wide(a.dtype, out.dtype)) if inputs.keep else out.new_empty(0)


@product.flops
def _(inputs: Any) -> int:
    """As if the groups owned the whole of a ragged axis."""
    shape = product_shape(inputs.a, inputs.b, _boundaries(inputs), inputs.ends)
    return 2 * inputs.a.shape[-1] * prod(shape if _boundaries(inputs) is None else shape[-2:])


def require_gradient_type(dtype: torch.dtype) -> None:
    if dtype.itemsize == 1 or dtype == torch.int32:
        raise UnsupportedError(
            f"the result is {dtype}, which cannot carry a gradient; give an out_dtype of 16 bits or more, "
            "or call under torch.no_grad()"
        )


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    dtype, tensors = output[0].dtype, list(inputs[: len(_TENSORS)])
    require_gradient_type(dtype)
    ctx.options, ctx.addend_shapes, ctx.real_inputs = inputs[len(_TENSORS) :], {}, ()
    if dtype.is_complex:
        named = zip(_TENSORS, tensors, strict=True)
        ctx.real_inputs = {name for name, x in named if x is not None and not x.is_complex()}
    selects = inputs.activation in SELECTING
    z = output[1] if inputs.keep else output[0] if inputs.activation and selects else None
    for name, at in _ADDEND_PLACES:
        if tensors[at] is not None:
            ctx.addend_shapes[name] = tensors[at].shape
            learns_beta = inputs.beta_array is not None and inputs.beta_array.requires_grad
            # With neither, the program was traced without gradients, and z will be computed again.
            if (inputs.keep or selects) and not (learns_beta and operands.ROW[name].takes_beta):
                tensors[at] = None
    ctx.save_for_backward(*tensors, z)


def _differentiate(ctx: Any, saved: Any, grad: Tensor, wanted: Any) -> dict[str, Tensor]:
    *tensors, z = saved
    inputs = product.Inputs(*tensors, *ctx.options)
    if "|" in inputs.backend:  # A candidate suits only its own form.
        inputs = inputs._replace(backend=inputs.backend.rpartition("|")[2])
    if inputs.precision == "fp8":  # No gradient is worked out in fp8.
        inputs = inputs._replace(precision=None)
    if conjugate := inputs.conjugate:
        inputs = inputs._replace(conjugate=None, **{conjugate: getattr(inputs, conjugate).conj()})
    of_extras: dict[str, Tensor] = {}
    if inputs.activation is not None:
        z = product(*_before_activation(inputs))[0] if z is None else z
        grad = grad if inputs.activation in SELECTING else roomy(grad)
        layout = _activation_layout(inputs)
        extras = inputs[_EXTRAS], inputs.numbers
        grad, of_extras = activation_gradients(layout, z, grad, inputs.activation, *extras, wanted)
    names = {name for name, needed in zip(wanted._fields, wanted, strict=True) if needed}
    gradients = _linear_gradients(inputs, grad, names, ctx.addend_shapes) | of_extras
    if conjugate in gradients:
        gradients[conjugate] = gradients[conjugate].conj()
    # Autograd converts each gradient to its input's type, but not from complex to real.
    return {name: found.real if name in ctx.real_inputs else found for name, found in gradients.items()}


def _linear_gradients(
    inputs: Any, grad: Tensor, wanted: set[str], addend_shapes: dict[str, Any]
) -> dict[str, Tensor]:
    """From the gradient of the activation's input."""
    a = inputs.a.unsqueeze(0) if inputs.a.ndim == 1 else inputs.a
    b = inputs.b.unsqueeze(1) if inputs.b.ndim == 1 else inputs.b
    layout = partial_layout(inputs) or EpilogueLayout(a, b, inputs.offsets, inputs.ends)
    wide = _wide(a.dtype, grad.dtype)
    gradients = {}
    for name in (name for name in ADDENDS if name in wanted):
        if operands.ROW[name].axes == "mn":
            summed = summed_to(layout.owned_part(grad), addend_shapes[name])
        else:
            summed = layout.collect(reshaped(grad, layout.shape), addend_shapes[name], _AXES[name])
        gradients[name] = _times_beta(inputs, summed, wide) if operands.ROW[name].takes_beta else summed
    if "beta_array" in wanted:
        shares = layout.owned_part(_widened(grad, wide) * _widened(inputs.c, wide).conj())
        gradients["beta_array"] = shares.sum().reshape(inputs.beta_array.shape)
    grad = reshaped(grad, layout.shape)

    scales = {name: getattr(inputs, name) for name in FACTORS if getattr(inputs, name) is not None}
    factors = {
        name: layout.spread(_widened(array, wide).conj(), _AXES[name]) for name, array in scales.items()
    }
    # Every other product is over the same groups and by the same route.
    plain = inputs._replace(**_NO_EPILOGUE)
    if wanted & set(scales):
        unscaled = grad * product(*plain._replace(a=a, b=b, out_dtype=wide))[0].conj()
        for name in (name for name in scales if name in wanted):
            terms = _scaled(unscaled, [factor for other, factor in factors.items() if other != name])
            gradients[name] = layout.collect(terms, scales[name].shape, _AXES[name])

    if wanted & {"a", "b"}:
        plain, grad = plain._replace(scale=_conjugate(inputs.scale)), _scaled(grad, list(factors.values()))
        if inputs.triangle:
            plain, grad = plain._replace(triangle=None), layout.owned_part(grad)
        if a.dtype == torch.float16 != grad.dtype:
            if torch.is_grad_enabled():  # A second derivative would be out of range in its turn.
                a, b = a.float(), b.float()
            else:
                grad, scale = narrowed(layout.owned_part(grad))
                plain = plain._replace(alpha=scale)
        grad = grad.to(a.dtype)
        if "a" in wanted:
            gradients["a"] = reshaped(_operand_gradient(plain, grad, b.mH, a, "a"), inputs.a.shape)
        if "b" in wanted:
            if plain.batch_invariant:  # This sums over the rows, so it may as well take the fastest route.
                plain = plain._replace(batch_invariant=False)
            gradients["b"] = reshaped(_operand_gradient(plain, a.mH, grad, b, "b"), inputs.b.shape)
    return gradients


def _widened(tensor: Tensor, wide: torch.dtype) -> Tensor:
    """A real factor stays real, or its zero imaginary part would turn an Inf into NaN."""
    return tensor.to(wide if tensor.is_complex() else wide.to_real())


def _times_beta(inputs: Any, grad: Tensor, wide: torch.dtype) -> Tensor:
    if inputs.beta_array is not None:
        return _widened(grad, wide) * _widened(inputs.beta_array, wide).reshape(()).conj()
    return grad if surely(inputs.beta == 1) else roomy(grad) * _conjugate(inputs.beta)


def _conjugate(number: Any) -> Any:
    return number.conjugate() if isinstance(number, complex) else number


def _scaled(tensor: Tensor, factors: list[Tensor]) -> Tensor:
    for factor in factors:
        tensor = roomy(tensor) * factor
    return tensor


def _operand_gradient(plain: Any, left: Tensor, right: Tensor, operand: Tensor, name: str) -> Tensor:
    """left @ right, summed over the axes along which the operand was broadcast, in its memory order."""
    if plain.sized:
        sizes = sizes_for_gradient(name, plain)
        return product(*plain._replace(a=left, b=right, offsets=sizes, out_dtype=operand.dtype))[0]
    if plain.offsets is None and operand.ndim == 2 and left.ndim > 2:  # the batch joins the summed axis
        depth = prod(right.shape[:-1])
        left, right = (
            left.movedim(-2, 0).reshape(left.shape[-2], depth),
            right.reshape(depth, right.shape[-1]),
        )
    shape = product_shape(left, right, plain.offsets, plain.ends)
    is_whole = len(shape) == operand.ndim and surely(prod(shape) == operand.numel())
    dtype = operand.dtype if is_whole else roomy_type(operand.dtype)
    if not plain.batch_invariant and is_column_major(operand):  # Only rows are kept apart.
        gradient = product(*plain._replace(a=right.mT, b=left.mT, out_dtype=dtype))[0].mT
    else:
        gradient = product(*plain._replace(a=left, b=right, out_dtype=dtype))[0]
    return gradient if is_whole else summed_to(gradient, operand.shape)


product.gradient(_save, _differentiate)
