"""A traced function gives what the code would at other sizes, or declines them."""

from itertools import product
from math import gcd

import pytest

from planner.model.integers import round_up
from planner.model.symbols import Trace, example


def sizes_of(rows, groups):
    passes = len(range(0, groups.bit_length(), 2))
    blocks = max(-(-rows // 4), 3) if rows % 3 and rows != groups else (-2) ** groups
    return (passes, round_up(rows * groups, 8) - 1, (blocks, 7 - rows, 1 / (groups + 1)))


@pytest.mark.parametrize("traced", [(4, 1), (20, 3), (6, 5), (5, 2)])
def test_other_sizes(traced):
    trace = Trace()
    result = sizes_of(*map(trace.parameter, traced))
    assert example(result) == sizes_of(*traced)
    function = trace.function(trace.text(result))
    found = {sizes: function(*sizes) for sizes in product(range(30), range(9))}
    assert all(result in (None, sizes_of(*sizes)) for sizes, result in found.items())
    assert found[traced] and 1 < sum(map(bool, found.values())) < len(found)


def test_a_value_that_is_taken_is_guarded():
    trace = Trace()
    function = trace.function(trace.text(gcd(trace.parameter(12), 8)))
    assert (function(12), function(20)) == (4, None)


def test_no_cache_can_keep_a_symbol():
    with pytest.raises(TypeError, match="unhashable"):
        hash(Trace().parameter(1))
