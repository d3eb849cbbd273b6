"""Where `matmul` and `grouped_matmul` send calls that autograd, autocast or the compiler must see."""

from functools import lru_cache, partial
from numbers import Complex
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsl_kernels.elements import ELEMENTS
from dsl_kernels.formula import SELECTING, gate_of
from dsl_kernels.operands import ADDENDS, EXTRAS, FACTORS, ROW, SCALES, TERMS
from planner.arrays import get_torch, hold
from planner.arrays.coded import Coded, standing_for
from planner.arrays.modes import needs_torch
from planner.arrays.operations import dtype_of, promoted
from planner.autograd.activations import NO_EXTRAS, split_extras
from planner.autograd.eager import is_plain, is_unwatched
from planner.autograd.glue import as_tensor, autocast, call, needs_gradient, snapshot
from planner.autograd.partial_results import computed
from planner.autograd.product_operator import encode_backend, product, require_gradient_type
from planner.autograd.quantized import taking_quantized
from planner.backends.ozaki.options import Ozaki
from planner.checking.calls import (
    BY_SIZES,
    Arguments,
    Options,
    flattened,
    members_of,
    refuse_quantized,
    require_side,
)
from planner.checking.sizes import check_form, checked_values
from planner.checking.validation import check_options
from planner.gpu import driver
from planner.model.errors import InvalidProblemError, PlannerError, UnsupportedError
from planner.model.layouts import dtype_name
from planner.routing.steering import Candidate
from planner.running.prepared import Prepared
from planner.running.products import dispatcher_for

_any_product = taking_quantized(product, "a", "b")


def run(arguments: tuple[Any, ...], options: tuple[Any, ...], stream: Any) -> Any:
    """Takes the fields of Arguments and Options."""
    if stream is not None:
        return _run_on(stream, Arguments(*arguments), Options(*options))
    if is_unwatched() and (results := _run_plain(arguments, options)) is not None:
        return results[0]
    result = _run(Arguments(*arguments), Options(*options))
    if not torch.compiler.is_dynamo_compiling():
        for operand in flattened(arguments[:2], is_list=True):
            if isinstance(operand, Prepared):
                operand.keep_for(None)
    return result


def _run_plain(arguments: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """The operator's results, if given only plain tensors and floats, which its body checks. Else None."""
    a, b, out, terms, beta, offsets, ends = arguments
    if out is not None or type(beta) is not float or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return None
    if (options[0] and (offsets is None) == (ends is None)) or EXTRAS[0] in terms:
        return None
    if options[0] == BY_SIZES and a.ndim == 2:
        return None
    scale, arrays, differentiable = 1.0, [], a.requires_grad or b.requires_grad
    for name in TERMS:
        if (value := terms.get(name)) is not None:
            if type(value) is float and name in FACTORS:
                scale, value = scale * value, None
            elif isinstance(value, Tensor) and value.is_cpu == a.is_cpu:
                differentiable = differentiable or value.requires_grad
            else:
                return None
        arrays.append(value)
    if torch._C._is_any_autocast_enabled():
        if not (is_plain(a) and is_plain(b)):
            return None
        a, b = autocast(a), autocast(b)
    if a.dtype is not b.dtype:
        return None
    try:
        settings = known_settings(options, a.dtype, differentiable and torch.is_grad_enabled())
    except (PlannerError, TypeError):  # The long way names the first fault.
        return None
    bounds = offsets if ends is None else ends
    return product.eager.run(
        (a, b, *arrays, None, bounds, *NO_EXTRAS, ends is not None, scale, beta, *settings)
    )


@lru_cache(maxsize=256)
def known_settings(fields: tuple[Any, ...], a_dtype: torch.dtype, differentiable: bool) -> tuple[Any, ...]:
    options = Options(*fields)
    check_options(options)
    return _settings(options, a_dtype, None, differentiable)


def _settings(options: Options, a_dtype: torch.dtype, out: Any, differentiable: bool) -> tuple[Any, ...]:
    """The operator's arguments from the activation on."""
    if not isinstance(_unpinned(options.backend), (str, Ozaki)):
        raise UnsupportedError(
            f"backend is {options.backend!r}; PyTorch's operators take a name, an Ozaki or their candidates"
        )
    dtype, activation = _result_dtype(a_dtype, out, options.out_dtype), options.activation
    if differentiable:
        require_gradient_type(dtype)
    # Only a type that the caller named may saturate.
    is_default = dtype == torch.int32 and out is None and options.out_dtype is None
    keep = differentiable and activation not in SELECTING
    route = options.precision, encode_backend(options.backend), bool(options.batch_invariant)
    return (
        activation,
        None if is_default else dtype,
        *route,
        options.triangle,
        options.conjugate,
        options.grouped == BY_SIZES,
        keep,
    )


def _run(arguments: Arguments, options: Options) -> Any:
    casts = arguments.out is None  # PyTorch's own products do not autocast with out= either
    arguments = arguments._replace(a=_cast("a", arguments.a, casts), b=_cast("b", arguments.b, casts))
    if isinstance(a := arguments.a, Tensor) and isinstance(b := arguments.b, Tensor) and a.dtype != b.dtype:
        a, b = promoted(a, b)
        arguments = arguments._replace(a=a, b=b)
    if not torch.compiler.is_dynamo_compiling():
        check_options(options)
        with torch._C._DisableAutocast():
            if not needs_torch(*arguments):
                return dispatcher_for(*options).run(arguments, None, None)
    is_list = options.grouped and isinstance(arguments.a, (list, tuple))
    members = members_of(arguments) if is_list else [arguments]
    if is_list:
        options = options._replace(grouped=False, backend=_unpinned(options.backend))
        _check_members(members)
    results = [_run_one(member, options) for member in members]
    # Only now, when every member has passed its checks and read its operands.
    results = [r if m.out is None else _written(m, options, r) for m, r in zip(members, results, strict=True)]
    return results if is_list else results[0]


def _written(arguments: Arguments, options: Options, result: Tensor) -> Tensor:
    if options.triangle or options.grouped == BY_SIZES:
        result = torch.where(
            computed(result, result.shape[-2:], options.triangle, as_tensor(arguments.offsets)),
            result,
            arguments.out,
        )
    return arguments.out.copy_(result)


def _unpinned(backend: Any) -> Any:
    return backend.parent if isinstance(backend, Candidate) else backend


def _cast(name: str, operand: Any, casts: bool) -> Any:
    if isinstance(operand, (list, tuple)):
        return [_cast(name, member, casts) for member in operand]
    if not isinstance(operand, Tensor):
        require_side(name, operand)
    return autocast(operand) if casts else operand


def _check_members(members: list[Arguments]) -> None:
    """What makes a list wrong though each of its products is right."""
    for name in ("a", "b", "out", *TERMS):
        given = [snapshot(member.named().get(name)) for member in members]
        for value in given:
            refuse_quantized(name, value)
        tensors = [value for value in given if isinstance(value, Tensor)]
        if name in ("a", "b") and any(tensor.ndim != 2 for tensor in tensors):
            raise InvalidProblemError(f"{name} has an entry that is not 2-D; a list holds 2-D matrices")
        if name not in FACTORS and any(tensor.dtype != tensors[0].dtype for tensor in tensors):
            raise InvalidProblemError(f"{name} mixes types; give a list of one type")
        if name == "out" and len({id(tensor) for tensor in tensors}) < len(tensors):
            raise InvalidProblemError("two entries of out overlap; each result needs its own memory")


def _run_on(stream: Any, arguments: Arguments, options: Options) -> Any:
    """Autograd runs the backward pass on the stream that was current in the forward pass."""
    if torch.compiler.is_dynamo_compiling():
        raise UnsupportedError(
            "stream was given under torch.compile, which chooses streams itself; leave it out"
        )
    unpacked = arguments.unpacked()
    operands = [x for side in unpacked[:2] for x in (side if isinstance(side, (list, tuple)) else [side])]
    device = next((operand.get_device() for operand in operands if isinstance(operand, Tensor)), -1)
    if device < 0:
        driver.wait_on_host(driver.stream_handle(stream))
    with get_torch().on_stream(device, driver.stream_handle(stream)):
        result = run(arguments, options, None)
    hold(flattened(unpacked.named().values(), is_list=True), device, stream)
    return result


def _run_one(arguments: Arguments, options: Options) -> Tensor:
    """The result, for the caller to copy into `out`."""
    a, b, out, terms, beta, offsets, ends = arguments
    if options.grouped and (offsets is None) == (ends is None):
        given = "neither was" if ends is None else "both were"
        raise InvalidProblemError(
            f"give offsets (G + 1 boundaries) or ends (G running totals); {given} given"
        )
    if options.grouped == BY_SIZES:
        offsets = as_tensor(offsets, BY_SIZES)
        if len(getattr(a, "shape", ())) == 2:
            offsets, ends, options = None, _ends_of(offsets, a, b), options._replace(grouped=True)
    scales = {name: _scale(name, {**terms, "beta": beta}.get(name)) for name in SCALES}
    numbers = {name: 1.0 if isinstance(scales[name], Tensor) else scales[name] for name in SCALES}
    extras, extra_numbers = split_extras(terms)
    tensors = {
        "a": snapshot(a),
        "b": snapshot(b),
        **{name: terms.get(name) for name in ADDENDS},
        **{name: scales[name] if isinstance(scales[name], Tensor) else None for name in SCALES},
        "offsets": as_tensor(offsets if ends is None else ends),
        **extras,
    }
    for name in ("a", "b"):
        if tensors[name] is None:
            raise InvalidProblemError(f"{name} is None; give a tensor")

    def compute(a: Tensor, b: Tensor, beta: Any, offsets: Any, **terms: Any) -> list[Tensor]:
        keeps = needs_gradient((a, b, beta, *terms.values()))
        if isinstance(a, Coded) or isinstance(b, Coded):  # The backward pass works out what is not kept.
            dtype = a.dtype if isinstance(a, Tensor) else b.dtype if isinstance(b, Tensor) else torch.bfloat16
            a, b, keeps = standing_for(a, dtype), standing_for(b, dtype), False
        settings = _settings(options, a.dtype, out, keeps)
        scale = 1.0
        for name in FACTORS:
            scale = scale * numbers[name]
        arrays = (
            a,
            b,
            *[terms[name] for name in TERMS],
            beta,
            offsets,
            *[terms[name] for name in EXTRAS],
            extra_numbers,
        )
        return [_any_product(*arrays, ends is not None, scale, numbers["beta"], *settings)[0]]

    return call(compute, tensors, out, partial(_axes, tensors, out, options))[0]


def _ends_of(sizes: Any, a: Any, b: Any) -> Tensor:
    """Checked as sizes first: ends have other names in errors, and another meaning beside a 2-D b."""
    if hasattr(b, "shape"):
        check_form(tuple(a.shape), tuple(b.shape), tuple(sizes.shape), dtype_of(sizes))
        if not torch.compiler.is_dynamo_compiling() and is_unwatched() and is_plain(sizes) and sizes.is_cpu:
            checked_values(sizes.numpy(), (a.shape[0], b.shape[-1]), a.shape[1])
    return sizes.cumsum(0)


def _axes(tensors: dict[str, Any], out: Any, options: Options) -> dict[str, str]:
    """How a dense product of matrices may be split. A vector with a batch axis is not followed."""
    vectors = [tensors[name] for name in TERMS if len(ROW[name].axes) == 1 and tensors[name] is not None]
    is_whole = options.grouped or options.triangle
    if is_whole or min(tensors["a"].ndim, tensors["b"].ndim) < 2 or any(v.ndim > 1 for v in vectors):
        return {}
    dtype = _result_dtype(tensors["a"].dtype, out, options.out_dtype)
    is_linear = options.activation is None and all(tensors[name] is None for name in ADDENDS)
    k = "k" if is_linear and dtype in (torch.bfloat16, torch.float32, torch.float64) else "-"
    n = "-" if gate_of(options.activation) else "n"
    letters = {name: ROW[name].axes.replace("k", k).replace("n", n) for name in ("b", "a", *TERMS)}
    return {
        **{name: f"gh{own}" if len(own) == 2 else own for name, own in letters.items()},
        **dict.fromkeys((*EXTRAS, "result"), f"ghm{n}"),
    }


def _scale(name: str, value: Any) -> Any:
    """A tensor or a number."""
    if value is None:
        return 1.0
    if isinstance(value, (Tensor, int, float, complex, torch.SymInt, torch.SymFloat)):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:  # torch.compile takes NumPy's numbers for these too
        return torch.from_numpy(value) if torch.compiler.is_dynamo_compiling() else value.item()
    if not isinstance(value, Complex):
        raise InvalidProblemError(f"{name} is a {type(value).__name__}; give a number or a tensor")
    return complex(value) if value.imag else float(value.real)


def _result_dtype(a_dtype: torch.dtype, out: Tensor | None, out_dtype: Any) -> torch.dtype:
    if out_dtype is not None:
        dtype = (
            out_dtype if isinstance(out_dtype, torch.dtype) else getattr(torch, dtype_name(out_dtype), None)
        )
        if not isinstance(dtype, torch.dtype):
            raise InvalidProblemError(f"out_dtype is {out_dtype!r}; give a type such as torch.float32")
        return dtype
    element = ELEMENTS.get(str(a_dtype).removeprefix("torch."))
    return out.dtype if out is not None else getattr(torch, element.result, a_dtype) if element else a_dtype
