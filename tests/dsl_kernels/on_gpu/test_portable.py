"""The portable kernel, launched directly. Operands lie among NaN, so a read outside them shows."""

from dataclasses import dataclass

import numpy as np
import pytest

from dsl_kernels import gemm
from dsl_kernels.formula import gate_of
from dsl_kernels.operands import Addresses
from dsl_kernels.portable.config import accumulator, configs
from dsl_kernels.spec import (
    EpilogueSpec,
    GemmSpec,
    Geometry,
    ListRecord,
    OperandSpec,
    OperandStrides,
    Strides,
)
from tests.support import reference
from tests.support.arena import Arena, strides_of
from tests.support.elements import FP8, Values, dtype_of, widen

pytestmark = pytest.mark.gpu

E4M3, E5M2 = FP8


@dataclass(frozen=True)
class Variant:
    """`layout` has A's and B's contiguous axis, in capitals if aligned."""

    a: str
    b: str
    layout: str
    large: bool = False
    tf32: bool = False

    def __str__(self):
        return "-".join([self.a, self.b, self.layout, *["large"] * self.large, *["tf32"] * self.tf32])

    @property
    def out(self):
        return "float32" if self.a == "float32" else accumulator(self.a, self.tf32)

    def spec(self, form="dense", **epilogue):
        a, b = (
            OperandSpec(t, x.lower(), x.isupper()) for t, x in zip((self.a, self.b), self.layout, strict=True)
        )
        exact = self.out == "int32" and not epilogue
        epilogue = EpilogueSpec(accumulator(self.a, self.tf32), self.out, exact=exact, **epilogue)
        config = configs(self.a, self.tf32)[0 if self.large else -1]
        return GemmSpec(config, a, b, OperandSpec(self.out, "n", False), epilogue, form, self.tf32)

    def place(self, arena, a, b, shape):
        """A, B, and a result of this shape."""
        first, second = self.layout
        return (
            arena.put_matrices(a, -1 if first in "kK" else -2, first.isupper()),
            arena.put_matrices(b, -2 if second in "kK" else -1, second.isupper()),
            arena.put_matrices(np.full(shape, -77, dtype_of(self.out)), -1, aligned=False),
        )

    def values(self, a_shape, b_shape, kind="random"):
        draw = getattr(Values(), kind)
        return draw(a_shape, self.a), draw(b_shape, self.b)

    @property
    def keywords(self):
        return {"out_dtype": self.out, "precision": "tf32" if self.tf32 else None}


def multiply(variant, a, b, shape, form="dense", ends=None, splits=1, bias=None, activation=None):
    arena = Arena()
    a, b, out = variant.place(arena, a, b, shape)
    bias, ends = (None if x is None else arena.put(x) for x in (bias, ends))
    spec = variant.spec(
        form, **({} if bias is None else {"terms": (("bias", bias.dtype.name),), "activation": activation})
    )
    entries = shape[0] // splits if ends is None else len(ends)
    strides = OperandStrides(*map(strides_of, (a, b, out)), bias=Strides(col=1))
    geometry = Geometry(*shape[-2:], a.shape[-1], entries, 3, strides, band=2, splits=splits)
    launch = gemm.launcher(gemm.kernel(spec, arena.arch), geometry)
    arena.run(launch, *Addresses(a, b, out, bias=bias), ends, None, 1.0, 1.0, writes=[out])
    return out


VARIANTS = [
    Variant("bfloat16", "bfloat16", "KK", large=True),
    Variant("float16", "float16", "MN"),
    Variant("bfloat16", "bfloat16", "kn"),
    Variant("int8", "uint8", "KN", large=True),
    Variant("uint8", "int8", "Mk"),
    Variant(E4M3, E5M2, "KK"),
    Variant(E5M2, E4M3, "mN"),
    Variant("float32", "float32", "KN", large=True, tf32=True),
    Variant("float32", "float32", "mk", tf32=True),
    Variant("float32", "float32", "MK", large=True),
    Variant("float64", "float64", "KN", large=True),
    Variant("float64", "float64", "mk"),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_batches(variant):
    for batches, m, n, k in [(2, 131, 77, 203), (1, 1, 1, 1), (1, 9, 140, 0), (1, 64, 64, 640)]:
        a, b = variant.values((batches, m, k), (batches, k, n))
        out = multiply(variant, a, b, (batches, m, n))
        reference.assert_matches(out, reference.matmul(a, b, **variant.keywords))


@pytest.mark.parametrize("variant", VARIANTS[1:4], ids=str)
def test_splits_add_up(variant):
    for k in (70, 700):
        a, b = variant.values((2, 70, k), (2, k, 30), "small_integers")
        parts = multiply(variant, a, b, (3 * 2, 70, 30), splits=3)
        np.testing.assert_array_equal(parts.reshape(3, 2, 70, 30).sum(0), widen(a) @ widen(b))


def test_every_fp8_value_is_widened_exactly():
    variant = Variant(E4M3, E5M2, "KK")
    codes = np.arange(256, dtype=np.uint8)
    a, b = codes.view(dtype_of(E4M3)).reshape(1, 256, 1), codes.view(dtype_of(E5M2)).reshape(1, 1, 256)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(multiply(variant, a, b, (1, 256, 256)), widen(a) * widen(b))


def test_tf32_rounds_to_nearest():
    a = np.float32([1 + 3 * 2**-12, 1 + 2**-12]).reshape(1, 2, 1)
    out = multiply(
        Variant("float32", "float32", "mk", tf32=True), a, np.ones((1, 1, 1), "float32"), (1, 2, 1)
    )
    assert out.ravel().tolist() == [1 + 2**-10, 1]


@pytest.mark.parametrize(
    ("form", "variant", "activation"),
    [
        ("ragged_m", Variant("bfloat16", "bfloat16", "KK"), "swiglu"),
        ("ragged_m", Variant("float64", "float64", "Mn", large=True), "geglu"),
        ("ragged_n", Variant("float16", "float16", "KN"), "relu"),
        ("ragged_k", Variant("int8", "int8", "MN"), None),
        ("ragged_k", Variant("float32", "float32", "KN"), None),
    ],
    ids=str,
)
def test_groups(form, variant, activation):
    ends, total, (m, n, k) = np.int32([0, 67, 67, 70, 201]), 215, (70, 90, 75)
    width = n // 2 if gate_of(activation) else n
    a_shape, b_shape, shape = {
        "ragged_m": ((total, k), (5, k, n), (total, width)),
        "ragged_n": ((5, m, k), (k, total), (m, total)),
        "ragged_k": ((m, total), (total, n), (5, m, n)),
    }[form]
    a, b = variant.values(a_shape, b_shape)
    bias = Values(1).random(b_shape[-1:], "float32")
    expected = reference.grouped_matmul(a, b, ends=ends, bias=bias, activation=activation, **variant.keywords)
    reference.assert_matches(multiply(variant, a, b, shape, form, ends, 1, bias, activation), expected)


def test_a_gate_along_m():
    variant, arena = Variant("bfloat16", "bfloat16", "Mk"), Arena()
    a, b, out = variant.place(arena, *variant.values((80, 50), (50, 9)), (40, 9))
    spec = variant.spec(activation="swiglu", transposed=True)
    launch = gemm.launcher(
        gemm.kernel(spec, arena.arch),
        Geometry(40, 9, 50, 1, 2, OperandStrides(*map(strides_of, (a, b, out)))),
    )
    arena.run(launch, *Addresses(a, b, out), None, None, 1.0, 1.0, writes=[out])
    reference.assert_matches(out.T, reference.matmul(b.T, a.T, activation="swiglu", **variant.keywords))


def test_lists():
    variant, arena = Variant("float16", "float16", "Kn"), Arena()
    sizes = [(70, 5, 100), (1, 130, 7), (8, 8, 0), (65, 65, 65)]
    members = [variant.place(arena, *variant.values((m, k), (k, n)), (m, n)) for m, n, k in sizes]
    table = arena.put(np.zeros((len(sizes), ListRecord.WORDS), np.int64))
    for number, (record, size, arrays) in enumerate(zip(table, sizes, members, strict=True)):
        record[ListRecord.SIZES :][:3] = size
        record[ListRecord.SCALARS :].view(np.float64)[:2] = number + 1, 0
        record[ListRecord.MATRICES :][:9] = [
            v for x in arrays for v in (arena.address(x), *strides_of(x)[1:])
        ]
    geometry = Geometry(0, 0, 0, len(sizes), 3)
    launch = gemm.launcher(gemm.kernel(variant.spec("list"), arena.arch), geometry)
    arena.run(launch, *Addresses(), table, None, 1.0, 1.0, writes=[out for _, _, out in members])
    for number, (a, b, out) in enumerate(members):
        reference.assert_matches(out, reference.matmul(a, b, alpha=number + 1, **variant.keywords))
