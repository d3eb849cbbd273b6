"""The suites of dense and batched products."""

from __future__ import annotations

from planner.bench.cases import Case, Settings, Suite
from planner.bench.products import product_case
from planner.bench.workloads import Product, table

_TYPES = [
    ("int8", None),
    ("float8_e4m3fn", None),
    ("float32", "tf32"),
    ("float32", "strict"),
    ("float64", None),
]


def _name(*sides: int) -> str:
    return " x ".join(map(str, sides))


def _has_few_tiles(m: int, n: int, _: int) -> bool:
    return m * n <= 1024 * 1024


def _dense(settings: Settings) -> list[Case]:
    shapes = [shape for shape in table()["dense_mnk"] if not _has_few_tiles(*shape)]
    return [product_case(_name(*shape), Product(*shape), settings) for shape in shapes]


def _skinny(settings: Settings) -> list[Case]:
    shapes = table()["skinny_mnk"] + [shape for shape in table()["dense_mnk"] if _has_few_tiles(*shape)]
    return [product_case(_name(*shape), Product(*shape), settings) for shape in shapes]


def _batched(settings: Settings) -> list[Case]:
    return [
        product_case(f"{batch} of {_name(m, n, k)}", Product(m, n, k, batch), settings)
        for batch, m, n, k in table()["batched_lmnk"]
    ]


def _bias(settings: Settings) -> list[Case]:
    return [
        product_case(f"{_name(*shape)} {activation}", Product(*shape, activation=activation), settings)
        for activation in ("gelu_tanh", "silu")
        for shape in table()["bias_activation_mnk"]
    ]


def _types(settings: Settings) -> list[Case]:
    return [
        product_case(
            f"{dtype} {precision}" if precision else dtype,
            Product(8192, 8192, 8192, dtype=dtype, precision=precision),
            settings,
            groups=(),
        )
        for dtype, precision in _TYPES
    ]


def _unaligned(settings: Settings) -> list[Case]:
    return [product_case(_name(4095, 4097, 4099), Product(4095, 4097, 4099), settings, groups=())]


DENSE = Suite("Dense bfloat16 products, M x N x K", _dense)
SKINNY = Suite("Skinny, small and deep bfloat16 products, M x N x K", _skinny)
BATCHED = Suite("Batched bfloat16 products, M x N x K", _batched)
BIAS = Suite("Bias and activation in bfloat16, M x N x K", _bias)
TYPES = Suite("Element types at 8192 x 8192 x 8192", _types)
UNALIGNED = Suite("Odd sides in bfloat16, copies included", _unaligned)
