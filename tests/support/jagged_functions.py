"""Each jagged function with its shapes and its reference, a float64 loop over the sequences."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from planner import jagged

# Lengths around the tiles' sizes, with odd areas so that blocks start at every alignment. The first three
# rows and the last two belong to no sequence.
LENGTHS = (0, 5, 131, 0, 1, 64, 2, 67, 3, 0)
SPARE_ELEMENTS = 9


def edges_of(lengths, first=3):
    return first + np.cumsum([0, *lengths])


def _rows(like, edges, pieces, *width):
    out = like.new_zeros((len(like), *width))
    for (begin, end), piece in zip(pairwise(edges), pieces, strict=True):
        out[begin:end] = piece
    return out


def sequences_of(x, edges):
    return [x[begin:end] for begin, end in pairwise(edges)]


def _unflatten(blocks, edges):
    sides = np.diff(edges).tolist()
    return [
        flat.reshape(n, n)
        for n, flat in zip(sides, sequences_of(blocks, edges_of(np.square(sides), 0)), strict=True)
    ]


def _flatten(matrices, total):
    flat = torch.cat([matrix.reshape(-1) for matrix in matrices])
    return torch.nn.functional.pad(flat, (0, total - len(flat)))


def _padded(matrices, shape, value):
    out = torch.full((len(matrices), *shape), value, dtype=torch.float64)
    for place, matrix in enumerate(matrices):
        corner = matrix[: shape[0], : shape[1]]
        out[place, : corner.shape[0], : corner.shape[1]] = corner
    return out


class Function(NamedTuple):
    shapes: list
    call: object  # (offsets, *arrays)
    reference: object  # (edges, *float64 tensors)
    exact: bool = True  # on small integers
    scales: tuple = ()


def functions(count, rows, area, longest, d, n, cut=None, **keywords):
    """Every function, for `count` sequences in `rows` rows whose blocks lie in `area` elements.

    A `cut` goes to the calls that take one. The references know nothing of it: see `with_cut`.
    `keywords` go to the products and attention.
    """
    options, divisor = (keywords, 7) if cut is None else ({"max_seq_len": cut, **keywords}, cut)
    x, y, blocks, short = (rows, d), (rows, n), (area,), max(longest - 4, 1)

    def pairs(edges, *arrays):
        return zip(*(sequences_of(array, edges) for array in arrays), strict=True)

    def attention(masked):
        def reference(edges, q, k, v):
            shares = [(q @ k.T).softmax(1) / divisor for q, k in pairs(edges, q, k)]
            kept = [share.triu() if masked else share for share in shares]
            return _rows(
                q, edges, [share @ v for share, v in zip(kept, sequences_of(v, edges), strict=True)], n
            )

        def call(o, *qkv):
            return jagged.jagged_flash_attention_basic(
                *qkv, o, divisor, masked, **({"cut": True} if cut else {}), **keywords
            )

        return Function([x, x, y], call, reference, False, (2 * max(d, 1) ** -0.5,))

    def dense_attention(edges, q, k, v, bias):
        each = enumerate(pairs(edges, q, v))
        return torch.stack([(q @ k[i] + bias[i, : len(q)]).softmax(0).T @ v for i, (q, v) in each])

    def block_softmax(axis):
        return Function(
            [blocks],
            lambda o, b: jagged.jagged2_softmax(b, o, transpose=axis == 0, **options),
            lambda e, b: _flatten([block.softmax(axis) for block in _unflatten(b, e)], area),
            False,
        )

    def prepended(edges, a, b):
        joined = [torch.cat([a[i : i + 1], piece]) for i, piece in enumerate(sequences_of(b, edges))]
        return _rows(torch.cat([a, b]), edges + np.arange(count + 1), joined)

    return {
        "dense_bmm": Function(
            [x, (count, d, n)],
            lambda o, x, y: jagged.jagged_dense_bmm(x, y, o, **options),
            lambda e, x, y: _rows(x, e, [piece @ y[i] for i, piece in enumerate(sequences_of(x, e))], n),
        ),
        "jagged_bmm": Function(
            [x, y],
            lambda o, x, y: jagged.jagged_jagged_bmm(x, y, o, **options),
            lambda e, x, y: torch.stack([x.T @ y for x, y in pairs(e, x, y)]),
        ),
        "block_products": Function(
            [x, x],
            lambda o, x, y: jagged.jagged_jagged_bmm_jagged_out(x, y, o, total=area, **options),
            lambda e, x, y: _flatten([x @ y.T for x, y in pairs(e, x, y)], area),
        ),
        "apply_blocks": Function(
            [blocks, y],
            lambda o, b, y: jagged.array_jagged_bmm_jagged_out(b, y, o, **options),
            lambda e, b, y: _rows(y, e, map(torch.mm, _unflatten(b, e), sequences_of(y, e)), n),
        ),
        "softmax": Function(
            [x],
            lambda o, x: jagged.jagged_softmax(x, o, **options),
            lambda e, x: _rows(x, e, [piece.softmax(0) for piece in sequences_of(x, e)], d),
            False,
        ),
        "row_softmax": block_softmax(1),
        "column_softmax": block_softmax(0),
        "pad": Function(
            [x],
            lambda o, x: jagged.jagged_to_padded_dense(x, o, short, -2.5),
            lambda e, x: _padded(sequences_of(x, e), (short, d), -2.5),
        ),
        "unpad": Function(
            [(count, longest + 1, d)],
            lambda o, dense: jagged.dense_to_jagged(dense, o, total=rows),
            lambda e, dense: _rows(
                dense.new_zeros(rows), e, [dense[i, :size] for i, size in enumerate(np.diff(e))], d
            ),
        ),
        "pad_blocks": Function(
            [blocks],
            lambda o, b: jagged.jagged2_to_padded_dense(b, o, short, padding_value=3),
            lambda e, b: _padded(_unflatten(b, e), (short, short), 3),
        ),
        "add": Function(
            [x, (count, longest, d)],
            lambda o, x, y: jagged.jagged_dense_elementwise_add(x, o, y),
            lambda e, x, y: _rows(x, e, [p + y[i, : len(p)] for i, p in enumerate(sequences_of(x, e))], d),
        ),
        "multiply": Function(
            [blocks, (longest, longest + 2)],
            lambda o, b, y: jagged.jagged_dense_elementwise_mul_jagged_out(b, y, o, **options),
            lambda e, b, y: _flatten([m * y[: len(m), : len(m)] for m in _unflatten(b, e)], area),
        ),
        "prepend": Function(
            [(count,), (rows,)], lambda o, a, b: jagged.dense_jagged_cat_jagged_out(a, b, o)[0], prepended
        ),
        "differences": Function(
            [(rows,)],
            lambda o, a: jagged.jagged_self_substraction_jagged_out(a, o, total=area),
            lambda e, a: _flatten([p[:-1, None] - p[None, 1:] for p in sequences_of(a, e)], area),
        ),
        "attention": attention(False),
        "masked_attention": attention(True),
        "dense_attention": Function(
            [x, (count, d, n + 30), y, (count, longest + 3, n + 30)],
            lambda o, *arrays: jagged.jagged_dense_flash_attention(*arrays, o, **options),
            dense_attention,
            False,
            (2 * max(d, 1) ** -0.5,),
        ),
    }


NAMES = list(functions(1, 1, 1, 1, 1, 1))
ON_GROUPED_MATMUL = ["dense_bmm", "jagged_bmm"]
TILED = ["block_products", "apply_blocks", "attention", "masked_attention", "dense_attention"]
ROW_WISE = [name for name in NAMES if name not in (*ON_GROUPED_MATMUL, *TILED)]


def function_for(name, edges, d=72, n=40, **keywords):
    sides = np.diff(edges)
    area = int(sides @ sides) + SPARE_ELEMENTS
    return functions(len(sides), int(edges[-1]) + 2, area, int(sides.max(initial=0)), d, n, **keywords)[name]


def multi_head(heads, rows, d, n, longest, **keywords):
    def reference(edges, q, k, v):
        out = v.new_zeros(v.shape)
        for begin, end in pairwise(edges):
            kept = slice(begin, min(end, begin + longest))
            out[:, kept] = (q[:, kept] @ k[:, kept].mT).softmax(2) @ v[:, kept] / longest
        return out

    return Function(
        [(heads, rows, d), (heads, rows, d), (heads, rows, n)],
        lambda o, *qkv: jagged.multi_head_jagged_flash_attention(*qkv, o, longest, **keywords),
        reference,
        False,
        (2 * max(d, 1) ** -0.5,),
    )


RECTANGULAR = ["block_products", "apply_blocks"]


def rectangular(name, rows, y_rows, area, d, **keywords):
    """A block product with `y_offsets`. Its call and its reference take both sets of offsets as a pair."""
    cut = keywords.get("max_seq_len")

    def spans(edges, y_edges):
        """The rows of x and y that count, and the places of their block's elements."""
        start = 0
        for own, inner in zip(pairwise(edges), pairwise(y_edges), strict=True):
            own, inner = torch.arange(*own), torch.arange(*inner)
            places = start + torch.arange(len(own) * len(inner)).reshape(len(own), len(inner))
            yield own[:cut], inner[:cut], places[:cut, :cut]
            start += places.numel()

    def products(pair, x, y):
        out = x.new_zeros(area)
        for own, inner, places in spans(*pair):
            out[places] = x[own] @ y[inner].T
        return out

    def applied(pair, blocks, y):
        out = y.new_zeros((rows, d))
        for own, inner, places in spans(*pair):
            out[own] = blocks[places] @ y[inner]
        return out

    function, shape, total, reference = {
        "block_products": (jagged.jagged_jagged_bmm_jagged_out, (rows, d), area, products),
        "apply_blocks": (jagged.array_jagged_bmm_jagged_out, (area,), rows, applied),
    }[name]
    return Function(
        [shape, (y_rows, d)],
        lambda pair, left, y: function(left, y, pair[0], y_offsets=pair[1], total=total, **keywords),
        reference,
    )


def rectangular_for(name, edges, y_edges, d=72, **keywords):
    area = int(np.diff(edges) @ np.diff(y_edges)) + SPARE_ELEMENTS
    return rectangular(name, int(edges[-1]) + 2, int(y_edges[-1]) + 1, area, d, **keywords)
