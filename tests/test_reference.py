"""The checks that the other tests lean on must be able to fail."""

from itertools import combinations

import numpy as np
import pytest

from tests.support import reference, scenarios
from tests.support.arrays import Layout
from tests.support.calls import Call
from tests.support.elements import Values, round_to, widen


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_the_formula_agrees_with_pytorch(activation):
    torch = pytest.importorskip("torch")
    functional, values = torch.nn.functional, Values()
    a, b, c, bias = (values.random(shape, "float64") for shape in ((5, 7), (7, 6), (5, 6), 6))
    x = torch.addmm(*map(torch.tensor, (c, a, b)), alpha=0.5, beta=-2) + torch.tensor(bias)
    result = (
        functional.gelu(x, approximate="tanh") if "tanh" in activation else getattr(functional, activation)(x)
    )
    expected = reference.matmul(a, b, c=c, bias=bias, alpha=0.5, beta=-2, activation=activation)
    reference.assert_matches(result.numpy(), expected)


def test_rounding_twice_or_dropping_a_term_is_caught():
    values = Values()
    a, b, bias = values.random((32, 64)), values.random((64, 32)), values.random(32)
    expected = reference.matmul(a, b, bias=bias)
    product = widen(a) @ widen(b)
    assert reference.mismatch(round_to(product + widen(bias), a.dtype), expected) is None
    for wrong in (widen(round_to(product, a.dtype)), widen(a[:, 1:]) @ widen(b[1:])):
        assert "wrong" in reference.mismatch(round_to(wrong + widen(bias), a.dtype), expected)


@pytest.mark.parametrize(
    ("name", "byte", "words"), [("out", -1, "stray"), ("out", 1, "1 of"), ("a", 0, "stray")]
)
def test_one_spoilt_byte_is_caught(name, byte, words):
    values = Values()
    a = values.random((8, 8), "float16")
    call = Call("numpy", a, a, layouts={"out": Layout(spacing="padded")})
    call.verify("host")
    guarded = call.guarded[name][0]
    guarded.buffer[guarded.array.ctypes.data - guarded.buffer.ctypes.data + byte] ^= 0x40
    with pytest.raises(AssertionError, match=words):
        call.check()


def test_the_scenarios_hold_every_pair_of_levels():
    factors = {
        name: scenarios.DENSE[name] for name in ("types", "orders", "size", "batch", "bias", "activation")
    }
    for one, other in combinations(factors, 2):
        met = {(getattr(each, one), getattr(each, other)) for each in scenarios.DENSE_SCENARIOS}
        assert len(met) == len(factors[one]) * len(factors[other]), (one, other)


def test_bad_boundaries_act_as_their_clipped_running_maximum():
    assert reference.boundaries(10, np.array([-3, 5, 2, 7, 99, 8])) == [0, 5, 5, 7, 10, 10]
