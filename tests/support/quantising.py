"""Products that quantise their result as they store it, for each way in which a tile holds a block."""

from dataclasses import dataclass

import numpy as np

import planner
from planner.checking.calls import Arguments, Options
from planner.model.tracing.activation import expression_of
from planner.routing import placement
from planner.running.dispatch import Dispatcher
from tests.support.arrays import ROWS, Guarded, put
from tests.support.quantized import decoded, spread
from tests.support.scaled import BOUNDS, HALVES, PAIRS, TOKENS, WEIGHTS, Case

SPOILED, ZERO, TINY = 7, 9, 305  # Tokens, each among ordinary ones.


@dataclass
class QuantisingCase(Case):
    def samples(self):
        x, w = super().samples()
        array = x.array if hasattr(x, "array") else x.scales
        array[SPOILED, -1], array[ZERO] = np.inf, 0
        array[TINY] *= 2.0**-40
        return x, w

    def call(self, library, codes, scales):
        """The arguments and options."""
        x, w = (sample.on(library, ROWS, ROWS) for sample in self.samples())
        activation = expression_of(self.options.get("activation"))
        terms = {"out_scales": scales, "bias": put(library, self.bias()) if self.has_bias else None}
        pinned = planner.Candidate("cutlass", self.configs[0], "cutlass")
        arguments = Arguments(x, w.mT, codes, terms, offsets=put(library, BOUNDS))
        return arguments, Options(True, activation, backend=pinned)

    @np.errstate(invalid="ignore")
    def expected(self):
        is_owned = (BOUNDS[0] <= np.arange(433)) & (np.arange(433) < BOUNDS[-1])
        return [each * is_owned[:, None] for each in super().expected()]

    def check(self, library, max_sms=None):
        expected, bound = self.expected()
        blocks = range(0, expected.shape[1], 128)
        codes, scales = (
            Guarded(library, expected.shape, np.uint8),
            Guarded(library, (len(expected), len(blocks)), np.float32),
        )
        arguments, options = self.call(library, codes.array, scales.array)
        Dispatcher(options, lambda checked: placement.choices(checked, options, None, max_sms).winner).run(
            tuple(arguments), None, None
        )
        assert not (codes.stray_bytes(writable=True).size or scales.stray_bytes(writable=True).size)
        judge(codes.read(), scales.read(), expected, bound)


@np.errstate(invalid="ignore")
def judge(codes, scales, expected, bound):
    values, blocks = decoded(codes, "float8_e4m3fn"), range(0, expected.shape[1], 128)
    found, is_finite = values * spread(scales, TOKENS, codes.shape), np.arange(len(codes)) != SPOILED
    assert np.isnan(found[SPOILED]).all()
    peaks, slack = (np.maximum.reduceat(abs(each), blocks, axis=1) for each in (expected, bound))
    wrong = ~(abs(448.0 * scales - peaks) <= slack + 2.0**-117) & is_finite[:, None]
    assert not wrong.any(), f"scales at {np.argwhere(wrong)[:20].tolist()} of {wrong.sum()}"
    allowed = bound + 2**-4 * (abs(expected) + bound) + 2**-18 * spread(peaks + slack, TOKENS, codes.shape)
    wrong = ~(abs(found - expected) <= allowed) & is_finite[:, None]
    assert not wrong.any(), f"codes at {np.argwhere(wrong)[:20].tolist()} of {wrong.sum()}"


def _case(tile, width, x=((433, 384), TOKENS), has_bias=False, **options):
    return QuantisingCase(
        (f"{tile} scaled{' swapped' * ('narrowing' in tile)}",),
        x,
        ((5, width, x[0][1]), WEIGHTS),
        has_bias=has_bias,
        options=options,
    )


_PLAIN = ((433, 272), "bfloat16")
CASES = [
    _case("128x256 cooperative cluster 1x2 dynamic", 2 * 320, has_bias=True, activation=HALVES),
    _case("128x256 cooperative cluster 1x2 dynamic", 2 * 208, activation=PAIRS),
    _case("128x256 cooperative cluster 1x2 dynamic", 656),
    _case("256x112 cooperative cluster 1x2 narrowing 16 dynamic", 2 * 320, activation=HALVES),
    _case("256x112 cooperative narrowing 16", 336),
    _case("128x160 cooperative cluster 2x1 narrowing 16 dynamic", 336, has_bias=True),
    _case("128x32 ping-pong narrowing 16", 144),
    _case("256x32 cooperative narrowing 16 widened", 2 * 256, _PLAIN, activation=PAIRS),
    _case("256x96 cooperative narrowing 16 widened", 2 * 208, _PLAIN, True, activation=HALVES),
]
