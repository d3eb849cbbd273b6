"""Products for the portable kernel's decoding, which pair its types, blocks, layouts, tiles and forms."""

from dataclasses import dataclass

import numpy as np

import planner
from tests.support.arrays import COLUMNS, ROWS, Layout, put
from tests.support.quantized import E8M0, Sample, is_packed, type_named
from tests.support.scaled import HALVES, PAIRS, Case, Plain

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
SHIFTED = Layout("rows", "shifted")
SMALL, MIDDLE, LARGE = (f"portable {tile} decoding" for tile in ("16x128x128", "32x128x128", "64x128x64"))


@dataclass
class Decoded(Case):
    """`x` and `w` are the arguments of `Sample.drawn`, or a shape and a float type."""

    layouts: tuple = (ROWS, ROWS)

    def __str__(self):
        return f"{self.x[1]} x {self.w[1]}, {self.configs[0]}"

    def samples(self):
        return [
            Plain(*own) if len(own) == 2 else Sample.drawn(*own, seed=seed)
            for seed, own in enumerate((self.x, self.w))
        ]

    def operands(self, library):
        pairs = zip(self.samples(), self.layouts, strict=True)
        return [sample.on(library, layout, self.scale_layout) for sample, layout in pairs]


CASES = [
    Decoded((SMALL,), ((21, 2880), "bfloat16"), ((200, 2880), E2M1, (1, 32), E8M0), "float32"),
    Decoded(
        (SMALL, f"{SMALL} split 4"),
        ((5, 1504), "float16"),
        ((2 * 136, 1504), E2M1, (1, 16), E4M3, None, 1),
        "float16",
        has_bias=True,
        options={"activation": HALVES},
    ),
    Decoded(
        (LARGE,),
        ((433, 1152), "bfloat16"),
        ((5, 2 * 200, 1152), "uint4", (1, 128), "float16", "uint8", 2),
        scale_layout=COLUMNS,
        options={"activation": PAIRS},
    ),
    Decoded(
        (MIDDLE,),
        ((433, 400), "bfloat16"),
        ((5, 2 * 96, 400), E4M3, (128, 128), "bfloat16"),
        "float32",
        options={"activation": HALVES},
    ),
    Decoded(
        (LARGE,),
        ((2, 3, 70, 336), "float8_e5m2", (2, 96), "float16", None, 0.5),
        ((3, 144, 336), "int8", (5, None), "float32", "int8"),
        "float32",
        layouts=(ROWS, COLUMNS),
    ),
    Decoded(
        (SMALL,),
        ((24, 137), "float16"),
        ((131, 137), "int4", (3, 48), "float32", -3),
        "float32",
        layouts=(SHIFTED, SHIFTED),
    ),
    Decoded(
        (MIDDLE,),
        ((48, 320), "uint4", (1, 32), "bfloat16", "int8", 1),
        ((136, 320), "bfloat16"),
        "float32",
        layouts=(COLUMNS, COLUMNS),
    ),
    Decoded(
        (SMALL,),
        ((24, 272), "bfloat16"),
        ((130, 272), "uint8", (1, None), "float32", 128),
        "float32",
        layouts=(COLUMNS, ROWS),
    ),
]


def check_every_code(library, dtype, scale_dtype, x_dtype):
    """A row of the weight has one code and one scale byte, in a place of its own, and zeros besides."""
    count, depth = 16 if is_packed(dtype) else 256, 32
    scales = np.arange(256, dtype=np.uint8) if is_packed(dtype) else np.array([120, 127, 134], np.uint8)
    rows = np.arange(count * len(scales))
    codes = np.zeros((len(rows), depth), int)
    codes[rows, rows % (depth - 1)] = rows % count
    sample = Sample(
        codes, dtype, scales.repeat(count).view(type_named(scale_dtype))[:, None], scale_dtype, (1, 32)
    )
    x, pinned = np.ones((2, depth), type_named(x_dtype)), planner.Candidate("cutlass", SMALL, "cutlass")
    found = planner.matmul(put(library, x), sample.on(library).T, out_dtype="float32", backend=pinned)
    with np.errstate(all="ignore"):
        expected = sample.elements().sum(1).astype(np.float32)
    np.testing.assert_array_equal(library.read(found), np.stack([expected] * 2))


EVERY_CODE = [
    (E2M1, E8M0, "bfloat16"),
    (E2M1, E4M3, "float16"),
    (E4M3, E8M0, "bfloat16"),
    ("float8_e5m2", E8M0, "bfloat16"),
    ("int4", E8M0, "bfloat16"),
]
