"""The Hopper kernel with block scales."""

import pytest

from tests.support.arrays import library_named
from tests.support.scaled import CASES, WIDENED

pytestmark = pytest.mark.gpu
# The others differ only in which scale meets which sum, which is tested without a GPU.
CHOSEN = [CASES[0], CASES[3], *CASES[5:], *WIDENED]


@pytest.mark.parametrize("case", CHOSEN, ids=str)
def test_each_kind_of_tile(case):
    case.check(library_named("torch"))
    if not any("cluster-k" in config for config in case.configs):  # With many tiles for each block.
        case.check(library_named("torch"), max_sms=2)


@pytest.mark.sanitize
def test_scales_that_end_at_the_edge_of_mapped_memory():
    from tests.support.edge import EdgeCuPy

    with EdgeCuPy() as library:
        for case in CHOSEN:
            case.check(library)
