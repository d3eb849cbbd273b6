"""Products of 16-bit tokens and 4-bit weights, for each kind of tile that unpacks them."""

from dataclasses import dataclass

import numpy as np

import planner
from tests.support.arrays import ROWS, Layout, put
from tests.support.quantized import E8M0, Sample, type_named
from tests.support.scaled import HALVES, PAIRS, Case

E2M1, E4M3 = "float4_e2m1fn", "float8_e4m3fn"
_PADDED_ROWS, _PADDED_COLUMNS = Layout("rows", "padded"), Layout("columns", "padded")


def placed(sample, library, prepared):
    """As (N, K). Prepared arrays lie among bytes of 0xFF too."""
    if not prepared:
        return sample.on(library)
    q = planner.prepare(sample.on("numpy").mT, "b").mT
    layouts = _PADDED_ROWS, _PADDED_COLUMNS, _PADDED_COLUMNS, ROWS
    arrays = (
        None if x is None else put(library, x, layout) for x, layout in zip(q.arrays, layouts, strict=True)
    )
    return q._of(tuple(arrays), q.format)


@dataclass
class _Weights:
    sample: Sample
    prepared: bool

    def elements(self):
        return self.sample.elements()

    def on(self, library, *_):
        return placed(self.sample, library, self.prepared)


@dataclass
class Unpacked(Case):
    """`w` has the arguments of `Sample.drawn`. Scales keep four digits, so that no weight is rounded."""

    prepared: bool = True

    def samples(self):
        sample = Sample.drawn(*self.w, size=4)
        fraction, exponent = np.frexp(sample.scales.astype(np.float64))
        sample.scales = np.ldexp(np.rint(16 * fraction) / 16, exponent).astype(sample.scales.dtype)
        tokens = Case(self.configs, self.x, ((1, 1), (1, 1))).samples()[0]
        return tokens, _Weights(sample, self.prepared)


def _fitted(tile, depth, *cuts):
    return tuple(
        f"{tile} cooperative narrowing 16 depth {depth} unpacking swapped pieces {cut}" for cut in cuts
    )


def _ragged(tile, depth, schedule=""):
    return (f"{tile} cooperative narrowing 16{schedule} depth {depth} unpacking swapped",)


SPLITS = "1", "1 cluster-k 3", "1 stream-k 4"
UNPACKED = [
    Unpacked(
        _fitted("256x64", 256, *SPLITS),
        ((37, 2880), "bfloat16"),
        ((584, 2880), "uint4", (1, 128), "bfloat16", 8),
        has_bias=True,
    ),
    Unpacked(
        _ragged("256x32", 256),
        ((433, 1504), "bfloat16"),
        ((5, 2 * 200, 1504), E2M1, (1, 32), E8M0),
        options={"activation": PAIRS},
    ),
    Unpacked(
        _fitted("256x160", 128, "2", "2 cluster-k 2", "3 stream-k 2"),
        ((301, 1504), "bfloat16"),
        ((2 * 208, 1504), E2M1, (1, 16), E4M3, None, 1),
        options={"activation": HALVES},
    ),
    Unpacked(
        _fitted("128x64", 256, *SPLITS),
        ((2, 3, 1101), "float16"),
        ((2, 203, 1101), "int4", (1, 64), "float16", "uint8", 0.3),
        "float32",
        prepared=False,
    ),
    Unpacked(
        _ragged("256x96", 128),
        ((433, 608), "float16"),
        ((5, 2 * 168, 608), E2M1, (1, 32), E8M0, None, 1),
        options={"activation": PAIRS},
        prepared=False,
    ),
    Unpacked(
        _fitted("128x128", 128, "2", "2 cluster-k 2"),
        ((150, 1152), "bfloat16"),
        ((264, 1152), "uint4", (1, None), "float32", "uint8", 2),
    ),
    Unpacked(
        tuple(
            f"128x256 cooperative cluster 2x1 narrowing 32 depth 64 unpacking swapped pieces {cut}"
            for cut in ("2", "2 cluster-k 2", "2 stream-k 3")
        ),
        ((470, 1504), "bfloat16"),
        ((328, 1504), E2M1, (1, 32), E8M0, None, 1),
        prepared=False,
    ),
]


def every_code(dtype, scale_dtype, zero_points=False):
    """A row for each code and each byte, which is its scale or else its zero point."""
    codes, items = np.arange(4096) % 16, (np.arange(4096) // 16).astype(np.uint8)[:, None]
    scales = (
        np.ones((4096, 1), type_named(scale_dtype)) if zero_points else items.view(type_named(scale_dtype))
    )
    return Sample(
        np.tile(codes[:, None], 32), dtype, scales, scale_dtype, (1, 32), items if zero_points else None
    )
