"""Every public function on small PyTorch tensors, with the same mathematics in PyTorch's own operators."""

from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn import functional

import planner
import planner.torch
from tests.contracts.training import reference_grouped, reference_product
from tests.support import jagged_functions
from tests.support.autograd import reference_moe

ROWS = 11  # of a ragged axis. It is the size that varies, and no other is 11 or 13.
OFFSETS = ([1, 3, 3, 7], [0, 4, 5, 8])
AREA = 29


class Case(NamedTuple):
    call: object  # takes the tensors, and returns one
    reference: object
    tensors: (
        tuple  # a shape for each float tensor, in which "T" is the number of rows, or a key of `_indices`
    )
    differentiable: bool = True
    casts: bool = True  # under autocast


def _indices(variant, rows):
    generator = torch.Generator().manual_seed(variant)
    offsets = torch.tensor(OFFSETS[variant])
    return {
        "offsets": offsets,
        "y_offsets": torch.tensor(([0, 3, 5, 6], [2, 4, 4, 9])[variant]),
        "ends": offsets[1:].int(),
        "starts": functional.pad(offsets[1:], (1, 0)),
        "indices": torch.randint(7, (rows,), generator=generator),
        "ids": torch.randint(-1, 3, (rows, 2), generator=generator),
    }


def tensors_of(name, variant=0, rows=ROWS, dtype=torch.float32):
    """The two variants differ in every value, but in no shape."""
    generator, indices = torch.Generator().manual_seed(variant), _indices(variant, rows)
    return [
        indices[shape]
        if isinstance(shape, str)
        else torch.randn([rows if size == "T" else size for size in shape], generator=generator, device="cpu")
        .to(dtype)
        .requires_grad_(CASES[name].differentiable)
        for shape in CASES[name].tensors
    ]


def _both(call, ours, reference, *tensors, **traits):
    return Case(partial(call, ours), partial(call, reference), tensors, **traits)


def _epilogue(f, a, b, c, bias, alpha, row_scale, beta):
    return f(a, b, c=c, bias=bias, alpha=alpha, row_scale=row_scale, beta=beta, activation="swiglu")


def _per_group(f, a, b, offsets, bias, alpha):
    return f(a, b, offsets, bias=bias, alpha=alpha, activation="gelu")


def _moe(activation, f, *tensors):
    return f(*tensors[:5], activation=activation, bias_in=tensors[5], bias_out=tensors[6])


def _gate(z):
    return z[:, ::2] * z[:, 1::2].sigmoid()


def _traced_gate(gate, up, scale, shift):
    return (gate * scale).tanh() * up + shift


_TRACED = planner.Activation(_traced_gate, gate="interleaved")


def _traced_layer(x, w_in, w_out, ids, weights, scale):
    return reference_moe(
        x, w_in, w_out, ids, weights, lambda z: _traced_gate(z[:, ::2], z[:, 1::2], scale, 2)
    )


def _into_out(a, b):
    return planner.matmul(a, b, out=a.new_empty(a.shape[0], b.shape[1]))


def _bags(weight, indices, starts, scales):
    return functional.embedding_bag(indices, weight, starts, mode="sum", per_sample_weights=scales)


def _maxima(weight, indices, starts):
    return functional.embedding_bag(indices, weight, starts, mode="max")


def _added_in_place(grad, weight, indices):
    total = torch.zeros_like(weight)
    return planner.embedding_backward(grad, weight, indices, c=total, out=total)


def _added_for_winners(grad, weight, *bags):
    rows = planner.embedding_bag(weight, *bags, mode="max", return_rows=True)[1]
    return planner.embedding_bag_backward(grad, weight, *bags, mode="max", rows=rows, c=weight)


def _table_gradient(forward):
    def reference(grad, weight, *others):
        return torch.func.vjp(lambda weight: forward(weight, *others), weight)[1](grad)[0]

    return reference


def _cut_softmax(x, offsets):
    out = torch.zeros_like(x)
    for begin, end in pairwise(offsets.tolist()):
        out[begin : min(end, begin + 2)] = x[begin:end][:2].softmax(0)
    return out


def _jagged(name):
    function, marked = (jagged_functions.functions(3, rows, AREA, 4, 5, 6)[name] for rows in (ROWS, "T"))
    return Case(
        lambda *tensors: function.call(tensors[-1], *tensors[:-1]),
        lambda *tensors: function.reference(tensors[-1].numpy(), *tensors[:-1]),
        (*marked.shapes, "offsets"),
        casts=name.endswith(("bmm", "attention")) or name in ("block_products", "apply_blocks"),
    )


def _multi_head():
    function = jagged_functions.multi_head(2, "T", 8, 6, 3)
    return Case(
        lambda *tensors: function.call(tensors[-1], *tensors[:-1]),
        lambda *tensors: function.reference(tensors[-1].tolist(), *tensors[:-1]),
        (*function.shapes, "offsets"),
    )


def _rectangular(name):
    """Only y's rows vary."""
    function, marked = (jagged_functions.rectangular(name, 9, rows, AREA, 5) for rows in (ROWS, "T"))
    return Case(
        lambda left, y, *pair: function.call(pair, left, y),
        lambda left, y, *pair: function.reference([each.tolist() for each in pair], left, y),
        (*marked.shapes, "offsets", "y_offsets"),
    )


A, B, WEIGHTS, TABLE = ("T", 5), (5, 6), (3, 5, 6), (7, 5)
_LAYER = (A, (3, 5, 8), (3, 4, 5), "ids", ("T", 2), (3, 8), (3, 5))
_GROUPED = planner.grouped_matmul, reference_grouped
_PLAN = planner.plan(planner.Spec((ROWS, 5), "float32"), planner.Spec(B, "float32"), backend="host")
_FROZEN = torch.arange(30.0).reshape(B) / 8
_PREPARED = planner.prepare(_FROZEN, "b")
_CODES = (torch.arange(60) * 7 % 31 - 15).to(torch.int8)
_QUANTIZED = planner.Quantized(_CODES.reshape(3, 4, 5), torch.full((3, 2, 2), 0.125), block=(2, 3))
_EXPANDED = _CODES.reshape(3, 4, 5).double() / 8
_NO_GRADIENT = {"differentiable": False, "casts": False}

CASES = {
    "matmul": Case(
        lambda a, b, bias: planner.matmul(a, b, bias=bias), lambda a, b, bias: a @ b + bias, (A, B, (6,))
    ),
    "epilogue": _both(
        _epilogue, planner.matmul, reference_product, (2, *A), B, ("T", 6), (2, 6), (6,), ("T",), ()
    ),
    "triangle": Case(
        lambda a, b: planner.matmul(a, b, triangle="lower", conjugate="a"),
        lambda a, b: (a @ b).tril(),
        (A, B),
    ),
    "sizes": Case(
        lambda a, b, rows: planner.grouped_matmul(a, b, sizes=rows),
        lambda a, b, rows: a @ b * (torch.arange(a.shape[1])[:, None] < rows[:, None, None]),
        ((3, *A), WEIGHTS, "ends"),
    ),
    "traced activation": Case(
        lambda a, b, scale: planner.matmul(a, b, activation=_TRACED, extras=(scale, 0.5)),
        lambda a, b, scale: _traced_gate(a @ b[:, ::2], a @ b[:, 1::2], scale, 0.5),
        (A, B, ("T", 1)),
    ),
    "moe with a traced activation": Case(
        lambda *tensors: planner.moe(*tensors[:5], activation=_TRACED, extras=(tensors[5], 2)),
        _traced_layer,
        (*_LAYER[:5], (4,)),
    ),
    "einsum": _both(lambda f, a, b: f("tk,kn->nt", a, b), planner.einsum, torch.einsum, A, B),
    "tensordot": _both(lambda f, a, b: f(a, b, 1), planner.tensordot, torch.tensordot, A, (5, 2, 3)),
    "out": Case(_into_out, torch.mm, (A, B), **_NO_GRADIENT),
    "ragged rows": _both(_per_group, *_GROUPED, A, WEIGHTS, "offsets", (3, 6), (3, 6)),
    "ragged sum": Case(*_GROUPED, ((4, "T"), ("T", 6), "offsets")),
    "ragged columns": Case(*_GROUPED, (WEIGHTS, (6, "T"), "offsets")),
    "boundaries in a list": Case(
        lambda a, b: planner.grouped_matmul(a, b, OFFSETS[0]),
        lambda a, b: reference_grouped(a, b, torch.tensor(OFFSETS[0])),
        (A, WEIGHTS),
    ),
    "list": Case(
        lambda a, b, other: torch.cat(planner.grouped_matmul([a, other], [b, b], alpha=[2.0, 3.0])),
        lambda a, b, other: torch.cat([2 * a @ b, 3 * other @ b]),
        (A, B, (2, 5)),
    ),
    "grouped_mm": Case(
        lambda a, b, ends: planner.torch.grouped_mm(a, b, offs=ends),
        lambda a, b, ends: reference_grouped(a, b, functional.pad(ends, (1, 0))),
        (A, WEIGHTS, "ends"),
    ),
    "prepared operand": Case(lambda a: planner.matmul(a, _PREPARED), lambda a: a @ _FROZEN.double(), (A,)),
    "prepare": Case(
        lambda a, b: planner.matmul(a, planner.prepare(b, "b")), torch.mm, (A, B), differentiable=False
    ),
    "quantised operand": Case(
        lambda a: planner.matmul(a, _QUANTIZED[1].T), lambda a: a @ _EXPANDED[1].T, (A,)
    ),
    "moe with a quantised weight": Case(
        lambda x, w_in, *others: _moe("swiglu", planner.moe, x, w_in, _QUANTIZED, *others),
        lambda x, w_in, *others: _moe("swiglu", reference_moe, x, w_in, _EXPANDED, *others),
        _LAYER[:2] + _LAYER[3:],
    ),
    "quantize": Case(  # A block of one element loses nothing.
        lambda x: planner.quantize(x, "int4", block=(1, 1)).dequantize(x.dtype),
        torch.clone,
        (A,),
        **_NO_GRADIENT,
    ),
    "plan": Case(lambda a, b: planner.plan(a, b)(a, b), torch.mm, (A, B), **_NO_GRADIENT),
    "plan's call": Case(lambda a, b: _PLAN(a, b), torch.mm, (A, B), **_NO_GRADIENT),
    "grouped plan": Case(
        lambda *tensors: planner.plan_grouped(*tensors)(*tensors),
        reference_grouped,
        (A, WEIGHTS, "offsets"),
        **_NO_GRADIENT,
    ),
    "moe": _both(partial(_moe, "swiglu"), planner.moe, reference_moe, *_LAYER),
    "moe with a callable": _both(partial(_moe, _gate), planner.moe, reference_moe, *_LAYER),
    "embedding": Case(planner.embedding, lambda w, at: w[at], (TABLE, "indices"), casts=False),
    "embedding_backward": Case(
        planner.embedding_backward,
        _table_gradient(lambda w, at: w[at]),
        (A, TABLE, "indices"),
        **_NO_GRADIENT,
    ),
    "embedding_bag": Case(
        lambda *tensors: planner.embedding_bag(*tensors[:3], per_sample_weights=tensors[3]),
        _bags,
        (TABLE, "indices", "starts", ("T",)),
        casts=False,
    ),
    "embedding_bag_backward": Case(
        lambda *tensors: planner.embedding_bag_backward(*tensors[:4], per_sample_weights=tensors[4])[0],
        _table_gradient(_bags),
        ((4, 5), TABLE, "indices", "starts", ("T",)),
        **_NO_GRADIENT,
    ),
    "embedding_bag with rows": Case(
        lambda *tensors: planner.embedding_bag(*tensors, mode="max", return_rows=True)[0],
        _maxima,
        (TABLE, "indices", "starts"),
        casts=False,
    ),
    "a table's gradient in place": Case(
        _added_in_place,
        _table_gradient(lambda w, at: w[at]),
        (A, TABLE, "indices"),
        **_NO_GRADIENT,
    ),
    "a table's gradient from rows": Case(
        _added_for_winners,
        lambda grad, weight, *bags: weight + _table_gradient(_maxima)(grad, weight, *bags),
        ((4, 5), TABLE, "indices", "starts"),
        **_NO_GRADIENT,
    ),
    **{
        f"jagged {name}": _jagged(name)
        for name in jagged_functions.NAMES
        if name not in ("column_softmax", "attention")
    },
    **{f"jagged rectangular {name}": _rectangular(name) for name in jagged_functions.RECTANGULAR},
    "jagged multi-head attention": _multi_head(),
    "jagged softmax with a cut": Case(
        partial(planner.jagged.jagged_softmax, max_seq_len=2), _cut_softmax, (A, "offsets"), casts=False
    ),
    "jagged of unknown size": Case(
        planner.jagged.dense_to_jagged,
        lambda dense, offsets: _jagged("unpad").reference(dense, offsets)[: offsets[-1]],
        ((3, 4, 5), "offsets"),
        casts=False,
    ),
}


def gradient_for(out):
    return (
        torch.arange(out.numel(), device="cpu").reshape(out.shape).square().remainder(7).sub(2).to(out.dtype)
    )


def leaves_of(tensors):
    return [tensor for tensor in tensors if tensor.requires_grad]


@cache
def expected(name, variant=0, rows=ROWS):
    """The result in float64, then the gradients that `gradient_for` it gives."""
    tensors = tensors_of(name, variant, rows, torch.float64)
    out, leaves = CASES[name].reference(*tensors), leaves_of(tensors)
    return out.detach(), *(torch.autograd.grad(out, leaves, gradient_for(out)) if leaves else ())
