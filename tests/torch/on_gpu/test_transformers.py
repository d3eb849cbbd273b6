"""transformers' experts, on our kernels."""

import pytest

from tests.contracts.fp8_checkpoints import Fp8Contract
from tests.contracts.huggingface import TransformersContract
from tests.contracts.mxfp4 import Mxfp4Contract

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return "cuda"


class TestTransformers(TransformersContract, Fp8Contract, Mxfp4Contract):
    pass
