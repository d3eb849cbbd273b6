"""Products of block-scaled fp8 for each kind of scaled tile. Their values' sums are exact in 14 bits."""

from dataclasses import dataclass, field

import numpy as np

import planner
from tests.support.arrays import COLUMNS, ROWS, Guarded, put
from tests.support.quantized import E8M0, Sample, type_named

BOUNDS = np.array([2, 300, 300, 301, 420, 430], np.int32)
PAIRS = planner.Activation(lambda gate, up: gate * up, gate="interleaved")
HALVES = planner.Activation(lambda gate, up: gate * up, gate="halves")


def small(shape, block, scale_dtype="float32", dtype="float8_e4m3fn", seed=0):
    sample = Sample.drawn(shape, dtype, block, scale_dtype, seed=seed, size=16)
    values = np.random.default_rng(seed + 100).integers(-3, 4, shape).astype(np.float32)
    sample.codes = values.astype(type_named(dtype)).view(np.uint8)
    return sample


class Plain:
    def __init__(self, shape, dtype):
        self.array = np.random.default_rng(1).standard_normal(shape).astype(type_named(dtype))

    def elements(self):
        return self.array.astype(np.float64)

    def on(self, library, layout, _):
        return put(library, self.array, layout)


@dataclass
class Case:
    configs: tuple  # They share one kernel.
    x: tuple  # The arguments of `small`, for (M, K), or a shape and a 16-bit type;
    w: tuple  # and those for (N, K).
    out: str = "bfloat16"
    scale_layout: object = ROWS
    has_bias: bool = False
    has_c: bool = False
    options: dict = field(default_factory=dict)

    @property
    def is_ragged(self):
        return self.x[0][-2] == 433

    def __str__(self):
        return self.configs[0]

    def samples(self):
        if isinstance(self.x[1], str):  # With every finite code, as these sums keep 24 bits.
            return Plain(*self.x), Sample.drawn(self.w[0], "float8_e4m3fn", *self.w[1:], size=4)
        return small(*self.x, seed=1), small(*self.w, seed=2)

    def operands(self, library):
        return [sample.on(library, ROWS, self.scale_layout) for sample in self.samples()]

    def bias(self):
        return np.linspace(-1, 1, self.w[0][-2], dtype=np.float32) if self.has_bias else None

    def c(self):
        values = np.random.default_rng(3).integers(-9, 10, (self.x[0][-2], self.w[0][-2]))
        return values.astype(type_named(self.out))

    def expected(self):
        """The result, and how far from it a right one may be."""
        x, w = (sample.elements() for sample in self.samples())
        sums, sizes = (np.matmul(f(x), f(w).mT) for f in (np.positive, np.abs))
        sums = sums + (self.bias() if self.has_bias else 0)
        sums = sums + (self.c().astype(np.float64) if self.has_c else 0)
        if self.is_ragged:
            owners = np.searchsorted(BOUNDS, np.arange(len(x)), "right") - 1
            is_owned = ((owners >= 0) & (owners < len(w)))[:, None]
            sums, sizes = (
                each[owners.clip(0, len(w) - 1), np.arange(len(x))] * is_owned for each in (sums, sizes)
            )
        errors = 2**-18 * (sizes + self.has_bias + self.has_c)
        if gate := self.options.get("activation"):
            half = sums.shape[-1] // 2
            g, u = (
                (np.s_[..., ::2], np.s_[..., 1::2])
                if gate is PAIRS
                else (np.s_[..., :half], np.s_[..., half:])
            )
            sums, errors = (
                sums[g] * sums[u],
                2 * (abs(sums[g]) * errors[u] + (abs(sums[u]) + errors[u]) * errors[g]),
            )
        return sums, errors + abs(sums) * {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-23}[self.out]

    def plan(self, library, config, out, backend="cutlass", **where):
        """With its arguments."""
        x, w = self.operands(library)
        arguments = (x, w.mT, put(library, BOUNDS)) if self.is_ragged else (x, w.mT)
        terms = {"out": out, "bias": put(library, self.bias()) if self.has_bias else None}
        terms |= {"c": put(library, self.c())} if self.has_c else {}
        pinned = planner.Candidate(backend, config, backend) if backend == "cutlass" else backend
        make = planner.plan_grouped if self.is_ragged else planner.plan
        return make(*arguments, **terms, **self.options, **where, backend=pinned), arguments, terms

    def check(self, library, **how):
        expected, bound = self.expected()
        for config in self.configs:
            out = Guarded(library, expected.shape, type_named(self.out))
            plan, arguments, terms = self.plan(library, config, out.array, **how)
            plan(*arguments, **terms)
            assert (abs(out.read().astype(np.float64) - expected) <= bound).all(), config
            assert not out.stray_bytes(writable=True).size


def _fitted(kernel, *cuts, how="scaled"):
    return tuple(f"{kernel} narrowing 8 {how} swapped pieces {cut}" for cut in cuts)


TOKENS, WEIGHTS = (1, 128), (128, 128)
CASES = [
    Case(("128x256 cooperative cluster 2x1 scaled",), ((600, 2320), TOKENS), ((576, 2320), WEIGHTS)),
    Case(
        ("128x192 cooperative cluster 2x1 scaled",),
        ((2, 3, 130, 1152), (1, None), "float16", "float8_e5m2"),
        ((3, 400, 1152), WEIGHTS, E8M0),
        "float32",
        COLUMNS,
    ),
    Case(
        ("128x128 cooperative scaled",),
        ((131, 700), (2, 256)),
        ((2 * 100, 700), TOKENS, "bfloat16"),
        "float32",
        options={"activation": HALVES},
    ),
    Case(
        _fitted("256x112 cooperative cluster 1x2", "2", "2 cluster-k 2"),
        ((261, 1152), TOKENS),
        ((2 * 384, 1152), WEIGHTS),
        options={"activation": HALVES},
    ),
    Case(
        _fitted("128x160 cooperative", "1", "1 cluster-k 3", "1 stream-k 4"),
        ((150, 2880), TOKENS),
        ((576, 2880), WEIGHTS, "bfloat16"),
        has_bias=True,
    ),
    Case(
        ("256x112 cooperative cluster 1x2 narrowing 16 dynamic scaled swapped",),
        ((433, 1152), TOKENS),
        ((5, 2 * 200, 1152), WEIGHTS),
        options={"activation": PAIRS},
    ),
    Case(
        ("128x192 cooperative narrowing 64 dynamic scaled",),
        ((433, 1152), TOKENS),
        ((5, 584, 1152), WEIGHTS),
        has_bias=True,
    ),
    Case(
        ("128x192 cooperative narrowing 64 scaled",),
        ((433, 640), TOKENS),
        ((5, 296, 640), WEIGHTS),
        "float32",
    ),
    Case(
        ("128x256 cooperative narrowing 128 dynamic scaled",),
        ((433, 400), TOKENS),
        ((5, 712, 400), WEIGHTS),
        has_bias=True,
    ),
    Case(
        ("128x256 cooperative narrowing 128 dynamic scaled",),
        ((433, 640), TOKENS),
        ((5, 584, 640), WEIGHTS),
        has_c=True,
    ),
    Case(
        ("128x192 cooperative cluster 1x2 dynamic scaled",),
        ((433, 1152), TOKENS),
        ((5, 2 * 256, 1152), WEIGHTS),
        options={"activation": HALVES},
    ),
    Case(
        ("128x256 cooperative cluster 1x2 dynamic scaled",),
        ((433, 1152), TOKENS),
        ((5, 2 * 320, 1152), WEIGHTS),
        options={"activation": HALVES},
    ),
]
WIDENED = [
    Case(
        _fitted("128x160 cooperative", "2", "2 cluster-k 3", "2 stream-k 4", how="widened scaled"),
        ((170, 2864), "float16"),
        ((576, 2864), WEIGHTS, "bfloat16"),
        "float16",
        has_bias=True,
    ),
    Case(
        ("256x32 cooperative narrowing 16 widened scaled swapped",),
        ((433, 1152), "bfloat16"),
        ((5, 2 * 256, 1152), WEIGHTS),
        options={"activation": HALVES},
    ),
]
