"""The suites of dense and batched products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from planner.bench.cases import Case, Settings, Suite
from planner.bench.products import product_case
from planner.bench.workloads import Packed, Product, Residual, TrailingUpdate, table


def _suite(
    title: str,
    products: list[Product],
    name: Callable[[Product], str] = Product.sides,
    flags: tuple[str, ...] = (),
) -> Suite:
    return Suite(
        title, lambda settings: [product_case(name(each), each, settings, flags=flags) for each in products]
    )


def _residual_cases(settings: Settings) -> list[Case]:
    added = [Residual(*mnk) for mnk in table()["residual_mnk"]]
    updates = [TrailingUpdate(*mnk, dtype="float64") for mnk in table()["trailing_update_mnk"]]
    auto = replace(settings, backend="auto")
    return [product_case(each.sides(), each, settings, ("bfloat16",)) for each in added] + [
        product_case(f"auto float64 {each.sides()}", each, auto, ("float64",)) for each in updates
    ]


_DENSE = [Product(*shape) for shape in table()["dense_mnk"]]
_FEW_TILES = [product for product in _DENSE if product.m * product.n <= 1024 * 1024]
_LAYERS = table()["linear_layers"]
_TYPES = ("int8", ""), ("float8_e4m3fn", ""), ("float32", "tf32"), ("float32", "strict"), ("float64", "")
_TINY_TYPES = "float64", "complex128", "float32", "complex64", "bfloat16"

DENSE = _suite("Dense bfloat16 products, M x N x K", [each for each in _DENSE if each not in _FEW_TILES])
SKINNY = _suite(
    "Skinny, small and deep bfloat16 products, M x N x K",
    [Product(*shape) for shape in table()["skinny_mnk"]] + _FEW_TILES,
)
LINEAR = _suite(
    "Linear layers of language models in bfloat16, M x N x K",
    [Product(m, n, k) for n, k in _LAYERS["weights_nk"] for m in _LAYERS["rows"]],
    flags=("batch_invariant",),
)
RESIDUAL = Suite("Updates in place, M x N x K", _residual_cases)
BATCHED = _suite(
    "Batched bfloat16 products, M x N x K",
    [Product(m, n, k, batch) for batch, m, n, k in table()["batched_lmnk"]],
)
TINY = _suite(
    "Many tiny products, M x N x K",
    [Packed(m, n, k, batch, dtype=dtype) for dtype in _TINY_TYPES for batch, m, n, k in table()["tiny_lmnk"]],
    lambda product: f"{product.sides()} {product.dtype}",
)
BIAS = _suite(
    "Bias and activation in bfloat16, M x N x K",
    [Product(*mnk, activation=f) for f in ("gelu_tanh", "silu") for mnk in table()["bias_activation_mnk"]],
    lambda product: f"{product.sides()} {product.activation}",
)
TYPES = _suite(
    "Element types at 8192 x 8192 x 8192",
    [Product(8192, 8192, 8192, dtype=dtype, precision=precision or None) for dtype, precision in _TYPES],
    lambda product: f"{product.dtype} {product.precision or ''}".strip(),
)
UNALIGNED = _suite("Odd sides in bfloat16, copies included", [Product(4095, 4097, 4099)])
