"""Traced activations on every GPU route. Each case has c or a bias, and each kind of extra."""

import pytest
import torch

import planner
from tests.contracts import activations
from tests.contracts.activations import GATES
from tests.support.arrays import COLUMNS, ROWS, library_named

pytestmark = pytest.mark.gpu


@pytest.fixture
def library():
    return library_named("torch")


@pytest.mark.parametrize(
    ("gate", "dtype", "sizes", "words", "without"),
    [
        (None, "bfloat16", (194, 136, 72), ["ping-pong"], "split"),
        ("interleaved", "bfloat16", (194, 136, 72), ["cooperative"], "swapped"),
        ("interleaved", "bfloat16", (194, 136, 2056), ["narrowing 8"], "portable"),
        ("interleaved", "float32", (70, 37, 24), ["portable"], "split"),
        ("halves", "float64", (70, 37, 24), ["portable"], "split"),
        ("interleaved", "bfloat16", (3, 136, 8200), ["split", "swapped"], "portable"),
    ],
)
def test_dense_in_our_kernels(library, gate, dtype, sizes, words, without):
    activations.verify_dense(library, "cutlass", gate, dtype, sizes, *words, batch=(2,), without=without)


def test_tiny_products(library):
    activations.verify_dense(library, "cutlass", None, "float32", (5, 7, 3), "tiny", batch=(70,))


@GATES
def test_after_cublas(library, gate):
    activations.verify_dense(library, "cublas", gate, "float16", (70, 37, 24), batch=(2,), layout=COLUMNS)


@pytest.mark.parametrize("gate", ["halves", "interleaved"])
def test_after_ozaki(library, gate):
    activations.verify_dense(library, planner.Ozaki(moduli=15), gate, "float64", (70, 137, 24), batch=(2,))


@pytest.mark.parametrize(("backend", "words"), [("cutlass", ["tiny 1x1"]), ("cublas", [])])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function(library, backend, words, dtype):
    activations.verify_every_function(library, backend, dtype, *words)


@pytest.mark.parametrize(("layout", "tile"), [(ROWS, "128x192 ping-pong"), (COLUMNS, "cooperative")], ids=str)
def test_ragged_rows(library, layout, tile):
    """They are swapped, so the gate's neighbours lie in different lanes. gpt-oss's weights are ROWS."""
    sizes = 900, 328, 72
    activations.verify_ragged_rows(library, "cutlass", "interleaved", "bfloat16", sizes, tile, layout=layout)


@pytest.mark.parametrize("backend", ["cutlass", "cublas"])
def test_lists(library, backend):
    activations.verify_list(library, backend, "halves", "bfloat16")


def test_numpy_arrays_are_uploaded():
    activations.verify_dense(library_named("numpy"), "cublas", "interleaved", "float16", (70, 37, 24))


def test_training_a_product():
    activations.verify_product_training("interleaved", torch.float32, "cuda", 1e-4)


@pytest.mark.parametrize(("gate", "tokens"), [("interleaved", 2), ("interleaved", 70)])
def test_a_layer(gate, tokens):
    """Two tokens take the kernels for a few."""
    activations.verify_layer(gate, tokens, torch.bfloat16, "cuda", 2e-2)
