"""transformers' experts, on our kernels."""

import pytest

from tests.contracts.huggingface import TransformersContract
from tests.contracts.mxfp4 import Mxfp4Contract

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return "cuda"


class TestTransformers(TransformersContract, Mxfp4Contract):
    pass
