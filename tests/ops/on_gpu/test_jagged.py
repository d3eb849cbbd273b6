"""The jagged functions on the GPU."""

import numpy as np
import pytest
import torch

from planner import InvalidProblemError, UnsupportedError, jagged
from tests.contracts.jagged import (
    JaggedContract,
    PoisonedMemory,
    assert_close,
    inputs_of,
    verify,
    verify_heads,
    verify_mixed_attention,
    verify_named,
    verify_rectangular,
)
from tests.support.arrays import Guarded, Layout, Unguarded, library_named, put
from tests.support.elements import widen
from tests.support.jagged_functions import (
    NAMES,
    RECTANGULAR,
    ROW_WISE,
    TILED,
    edges_of,
    function_for,
    functions,
    multi_head,
    rectangular,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def library(request):
    return Unguarded() if getattr(request, "param", "torch") == "cupy" else library_named("torch")


also_under_the_sanitizer = pytest.mark.parametrize(
    "library", ["torch", pytest.param("cupy", marks=pytest.mark.sanitize)], indirect=True
)


class TestContract(JaggedContract):
    pass


class TestOnTheDevice(PoisonedMemory):
    @pytest.mark.parametrize("name", NAMES)
    def test_cupy(self, name):
        verify_named(library_named("cupy"), name, "bfloat16")

    @pytest.mark.parametrize("name", ["block_products", "attention", "softmax", "add"])
    def test_negative_strides(self, name):
        verify_named(library_named("cupy"), name, "bfloat16", (9, 0, 20), Layout("rows", "reversed"))

    @pytest.mark.parametrize("name", ["block_products", "attention", "softmax", "multiply", "prepend"])
    @pytest.mark.parametrize("lengths", [(1100, 3, 257), [2, 0, 1, 5, 0] * 450], ids=["long", "many"])
    def test_long_and_many_sequences(self, library, name, lengths):
        verify_named(library, name, "bfloat16", lengths, d=128, n=128)

    @also_under_the_sanitizer
    @pytest.mark.parametrize("name", [name for name in (*TILED, *ROW_WISE) if "_softmax" not in name])
    @pytest.mark.bad_data
    def test_bad_offsets_act_as_their_running_maximum(self, library, name):
        if name in ("pad_blocks", "multiply"):  # these have no rows to clip to
            offsets, edges = [-7, 9, 4, 30, -(2**63), 40], [0, 9, 9, 30, 30, 40]
        else:
            offsets, edges = [-7, 9, 4, 30, -(2**63), 2**32 + 1], [0, 9, 9, 30, 30, 40]
        function = functions(5, 40, 700, 21, 72, 40)[name]
        verify(
            library,
            function,
            np.array(edges),
            inputs_of(function, "bfloat16"),
            put(library, np.array(offsets)),
        )

    @also_under_the_sanitizer
    @pytest.mark.parametrize(
        "name", ["block_products", "apply_blocks", "row_softmax", "pad_blocks", "multiply"]
    )
    @pytest.mark.bad_data
    def test_blocks_that_do_not_fit_are_empty(self, library, name):
        function = functions(4, 40, 200, 21, 72, 40)[name]
        offsets = put(library, np.array([0, 9, 12, 2**40, 2**41]))
        verify(library, function, np.array([0, 9, 12, 12, 12]), inputs_of(function, "bfloat16"), offsets)

    @pytest.mark.sanitize
    def test_heads_of_a_few_sequences(self, library):
        verify_heads(library, 2, (67, 0, 3), 66)

    @pytest.mark.sanitize
    def test_tf32_of_a_few_sequences(self, library):
        edges = edges_of((35, 0, 3))
        function = function_for("block_products", edges, precision="tf32")
        verify(library, function, edges, inputs_of(function, "float32"))

    def test_cupy_attention_of_different_types(self):
        verify_mixed_attention(library_named("cupy"), ("bfloat16", "float64", "float32"))

    def test_many_rectangular_blocks(self, library):
        verify_rectangular(library, "block_products", [2, 0, 1, 5, 3] * 250, [1, 4, 0, 3, 7] * 250)

    @also_under_the_sanitizer
    @pytest.mark.parametrize("name", RECTANGULAR)
    @pytest.mark.bad_data
    def test_bad_offsets_of_rectangular_blocks(self, library, name):
        """The last block does not fit."""
        function = rectangular(name, 40, 70, 600, 72)
        given = [-7, 9, 4, 30, 35, 2**40], [2, 5, 11, 30, -(2**63), 2**32 + 1]
        pair = [0, 9, 9, 30, 35, 35], [2, 5, 11, 30, 30, 30]
        offsets = [put(library, np.array(each)) for each in given]
        verify(library, function, pair, inputs_of(function, "bfloat16"), offsets)

    @pytest.mark.sanitize
    @pytest.mark.parametrize("name", ["masked_attention", "dense_attention", "softmax"])
    def test_gradients_of_a_few_sequences(self, library, name):
        verify_named(library, name, "bfloat16", (67, 0, 3))

    @pytest.mark.bad_data
    def test_dense_rows_that_are_missing_count_as_zero(self, library):
        offsets, ones = put(library, np.array([0, 3, 4])), put(library, np.ones((2, 2)))
        assert jagged.dense_to_jagged(ones, offsets).tolist() == [1, 1, 0, 1]
        assert jagged.jagged_dense_elementwise_add(ones.reshape(4), offsets, ones).tolist() == [2, 2, 1, 2]


@pytest.mark.parametrize("library_name", ["cupy", "torch"])
@pytest.mark.parametrize("name", NAMES)
def test_replay_follows_new_offsets(library_name, name):
    library, before, after = library_named(library_name), edges_of((40, 40, 0)), edges_of((0, 70, 3), first=1)
    function = functions(3, 85, 5000, 70, 72, 40)[name]
    values = inputs_of(function, "bfloat16")
    offsets, arrays = Guarded(library, (4,), np.int64, values=before), [put(library, v) for v in values]
    replay, result = library.capture(lambda: function.call(offsets.array, *arrays))
    offsets.fill(after)
    replay()
    expected = function.reference(after, *(torch.from_numpy(widen(v)) for v in values))
    assert_close(library.read(result), expected.numpy(), function.exact)


@pytest.mark.parametrize("name", RECTANGULAR)
def test_replay_follows_new_offsets_of_rectangular_blocks(library, name):
    function, after = rectangular(name, 85, 90, 5000, 72), (edges_of((0, 70, 3)), edges_of((9, 5, 66)))
    values = inputs_of(function, "bfloat16")
    pair = [Guarded(library, (4,), np.int64, values=edges_of((40, 40, 0))) for _ in after]
    arrays = [put(library, v) for v in values]
    replay, result = library.capture(lambda: function.call([each.array for each in pair], *arrays))
    for offsets, edges in zip(pair, after, strict=True):
        offsets.fill(edges)
    replay()
    expected = function.reference(after, *(torch.from_numpy(widen(v)) for v in values))
    assert_close(library.read(result), expected.numpy(), exact=True)


def test_replay_follows_new_offsets_of_heads(library):
    function, after = multi_head(2, 85, 72, 40, 66), edges_of((0, 70, 3))
    values = inputs_of(function, "bfloat16")
    offsets = Guarded(library, (4,), np.int64, values=edges_of((40, 40, 0)))
    arrays = [put(library, v) for v in values]
    replay, result = library.capture(lambda: function.call(offsets.array, *arrays))
    offsets.fill(after)
    replay()
    expected = function.reference(after, *(torch.from_numpy(widen(v)) for v in values))
    assert_close(library.read(result), expected.numpy(), exact=False)


def test_tf32_rounds_to_nearest_and_only_when_asked(library):
    factors = 1 + np.array([[2**-12], [3 * 2**-12]], np.float32)
    x, ones, offsets = (put(library, a) for a in (factors, np.ones_like(factors), np.array([0, 1, 2])))
    strict, rounded = (
        jagged.jagged_jagged_bmm_jagged_out(x, ones, offsets, precision=each) for each in (None, "tf32")
    )
    assert (strict.tolist(), rounded.tolist()) == (factors.ravel().tolist(), [1, 1 + 2**-10])


def test_a_capture_cannot_read_a_size_back():
    cupy = library_named("cupy")
    a, offsets = put(cupy, np.ones(4)), put(cupy, np.array([0, 4]))
    with pytest.raises(UnsupportedError, match="give total= or out="):
        cupy.capture(lambda: jagged.jagged_self_substraction_jagged_out(a, offsets))


def test_checked_device_offsets_raise(library, monkeypatch):
    monkeypatch.setenv("PLANNER_CHECK", "1")
    with pytest.raises(InvalidProblemError, match="offsets count rows"):
        jagged.jagged2_softmax(put(library, np.ones(13)), put(library, np.array([0, 4, 13])))


def test_attention_repeats_bit_for_bit_in_memory_that_grows_with_the_rows(library):
    edges = edges_of((6000, 700, 1))
    function = function_for("attention", edges, d=128, n=128)
    offsets, arrays = (
        put(library, edges),
        [put(library, v).requires_grad_() for v in inputs_of(function, "bfloat16")],
    )

    def step():
        out = function.call(offsets, *arrays)
        return [out, *torch.autograd.grad(out, arrays, arrays[2].detach())]

    torch.cuda.reset_peak_memory_stats()
    held, first = torch.cuda.memory_allocated(), step()
    assert torch.cuda.max_memory_allocated() - held < 6 * arrays[0].nbytes
    for _ in range(10):
        assert all(map(torch.equal, first, step()))


def test_blocks_past_two_billion_elements(library, large_memory):
    side = 46_401
    x = torch.zeros((side + 9, 72), dtype=torch.bfloat16, device="cuda")
    x[:, 0] = torch.arange(side + 9, device="cuda") % 3 - 1
    blocks = jagged.jagged_jagged_bmm_jagged_out(x, x, [0, side, side + 9])
    assert torch.equal(blocks[side * (side - 1) : side * side], x[side - 1, 0] * x[:side, 0])
    assert torch.equal(blocks[side * side :].reshape(9, 9), torch.outer(x[side:, 0], x[side:, 0]))
    rows = jagged.array_jagged_bmm_jagged_out(blocks, x, [0, side, side + 9])
    squares = torch.cat([part.float().square().sum().expand(len(part)) for part in x[:, 0].split([side, 9])])
    assert torch.equal(rows[:, 0], (x[:, 0] * squares).bfloat16())
