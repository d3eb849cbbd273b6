"""Batch invariance on the GPU's kernels."""

import pytest

from tests.contracts.invariance import InvarianceContract
from tests.support.arrays import library_named

pytestmark = pytest.mark.gpu


class TestInvariance(InvarianceContract):
    @pytest.fixture
    def library(self):
        return library_named("torch")

    @pytest.fixture
    def counts(self):
        return [8192, 1500, 520, 200, 33, 7, 2, 1]

    @pytest.fixture
    def depth(self):
        """Enough that few rows would otherwise split it."""
        return 2056

    @pytest.fixture
    def dtype(self):
        return "bfloat16"
