"""Traced activations and their extras on the host, and what a GPU is told of them."""

import numpy as np
import pytest

import planner
from dsl_kernels.operands import SLOT, address_as_number
from dsl_kernels.spec import ListRecord
from planner import Activation, InvalidProblemError, Spec
from tests.contracts import activations
from tests.contracts.activations import GATES
from tests.support.arrays import COLUMNS, library_named
from tests.support.pretended_gpu import Array, pretended_gpu, pretended_lists

NUMPY = library_named("numpy")
ONES = np.ones((2, 2), np.float32)
SCALED = Activation(lambda y, s: y * s)
GATED = Activation(lambda gate, up, s: gate * s - up, gate="interleaved")


@GATES
@pytest.mark.parametrize(("backend", "dtype"), [("host", "bfloat16"), (planner.Ozaki(), "float64")], ids=str)
def test_dense(gate, backend, dtype):
    activations.verify_dense(NUMPY, backend, gate, dtype, (9, 12, 16), batch=(2,), layout=COLUMNS)


@GATES
def test_groups(gate):
    activations.verify_ragged_rows(NUMPY, "host", gate, "float32", (40, 12, 16))
    activations.verify_list(NUMPY, "host", gate, "float16")


def test_the_host_works_in_pieces():
    activations.verify_dense(NUMPY, "host", "interleaved", "float32", (1500, 400, 8))
    activations.verify_dense(NUMPY, "host", None, "float32", (30, 30000, 8))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function(dtype):
    activations.verify_every_function(NUMPY, "host", dtype)


def test_an_extra_is_read_before_out_is_written():
    out = np.arange(4, dtype=np.float32).reshape(2, 2)
    planner.matmul(ONES, ONES, activation=SCALED, extras=(out.T,), out=out)
    assert out.tolist() == [[0, 4], [2, 6]]


def test_an_extra_follows_the_result_of_vectors():
    assert planner.matmul(ONES, ONES[0], activation=SCALED, extras=(np.array([1, 3]),)).tolist() == [2, 6]
    assert planner.matmul(ONES[0], ONES, activation=GATED, extras=[np.int8(3)]).tolist() == [4]


def test_a_function_need_not_read_the_product():
    assert planner.matmul(ONES, ONES, activation=Activation(lambda y: 7)).tolist() == [[7, 7], [7, 7]]
    assert (planner.matmul(ONES, ONES, activation=Activation(lambda y, s: s), extras=(3,)) == 3).all()


def test_an_integer_result_that_does_not_fit_is_reported():
    x = np.full((1, 1), 100, np.int8)
    with pytest.raises(InvalidProblemError, match="does not fit int32"):
        planner.matmul(x, x, activation=Activation(lambda y: y**3))


def test_plans_take_new_extras_and_keep_planned_numbers():
    plan, out = planner.plan(ONES, ONES, activation=SCALED, extras=(2,)), np.zeros_like(ONES)
    assert [plan(ONES, ONES, extras=given, out=out)[0, 0] for given in (None, (5.0,), None)] == [4, 10, 4]
    with pytest.raises(InvalidProblemError, match=r"extras\[0\] is an array, and the plan was made without"):
        plan.check(ONES, ONES, extras=(ONES,))
    plan, scales = (
        planner.plan(ONES, ONES, activation=SCALED, extras=(Spec((2,), "float32"),)),
        ONES[0].copy(),
    )
    run = plan.bind(ONES, ONES, extras=(scales,), out=out)
    scales[1] = 4
    assert run().tolist() == [[2, 8], [2, 8]]
    with pytest.raises(InvalidProblemError, match="extras has 0 entries"):
        plan(ONES, ONES)


@pytest.mark.parametrize(
    ("activation", "extras", "message"),
    [
        (SCALED, None, "extras has 0 entries.*takes 1"),
        (SCALED, (1,) * 5, "extras has 5 entries.*takes 1"),
        ("relu", (1,), "'relu', which takes 0"),
        (None, (1,), "None, which takes 0"),
        (SCALED, ONES, "give a tuple"),
        (SCALED, (None,), "holds None"),
        (SCALED, (1j,), r"extras\[0\] is 1j; give a real number"),
        (SCALED, (ONES.astype(np.complex64),), r"extras\[0\] is complex64"),
        (SCALED, (np.ones(3),), r"extras\[0\] has shape \(3,\).*\(2, 2\)"),
        (SCALED, (np.ones((2, 2, 2)),), "must broadcast to the result's"),
        (GATED, (ONES,), r"must broadcast to the result's, \(2, 1\)"),
        (np.tanh, None, r"planner.Activation\(function\)"),
    ],
)
def test_bad_extras_are_refused_with_nothing_written(activation, extras, message):
    out = np.full((2, 1 if activation is GATED else 2), np.nan, np.float32)
    with pytest.raises(InvalidProblemError, match=message):
        planner.matmul(ONES, ONES, activation=activation, extras=extras, out=out)
    assert np.isnan(out).all()


def test_a_lists_extra_is_all_numbers_or_all_arrays():
    with pytest.raises(InvalidProblemError, match=r"extras\[0\] mixes arrays and numbers"):
        planner.grouped_matmul([ONES] * 2, [ONES] * 2, activation=SCALED, extras=([ONES, 2.0],))


def test_a_layers_extras_broadcast_to_experts_by_columns():
    arrays = (
        ONES,
        np.ones((3, 2, 4), np.float32),
        np.ones((3, 4, 2), np.float32),
        np.array([[0], [2]]),
        ONES[:, :1],
    )
    by_expert = np.array([[1.0], [2.0], [3.0]])
    assert planner.moe(*arrays, activation=SCALED, extras=(by_expert,))[:, 0].tolist() == [8, 24]
    with pytest.raises(InvalidProblemError, match=r"extras\[0\] has shape \(3,\).*\(3, 4\)"):
        planner.moe(*arrays, activation=SCALED, extras=(by_expert[:, 0],))


def test_a_new_number_reaches_the_same_kernel():
    a, b, out, numbers = Array((512, 512)), Array((512, 512)), Array((512, 512)), [0.5, -3, 0.0, 1.0, 7.5]
    with pretended_gpu() as launched:
        plan = planner.plan(a, b, activation=SCALED, extras=(0.25,), backend="cutlass")
        for number in numbers:
            planner.matmul(a, b, activation=SCALED, extras=(number,), out=out, backend="cutlass")
        for _ in range(3):
            plan(a, b, out=out)
        plan.bind(a, b, extras=(9,), out=out)()
    assert len({launch.kernel for launch in launched}) == 1
    sent = [address_as_number(launch.arguments[1 + SLOT["extra0"]]) for launch in launched]
    assert sent == [*numbers, 0.25, 0.25, 0.25, 9]


def test_a_lists_table_holds_each_members_number():
    a, b = [Array((m, 64)) for m in (8, 200)], [Array((64, 64))] * 2
    with pretended_gpu(), pretended_lists() as tables:
        for numbers in ([0.5, -2], 3.0):
            planner.grouped_matmul(a, b, activation=SCALED, extras=(numbers,), backend="cutlass")
    first = ListRecord.MATRICES + 3 * SLOT["extra0"]
    assert [np.frombuffer(table)[first :: ListRecord.WORDS].tolist() for table in tables] == [
        [0.5, -2],
        [3, 3],
    ]


@pytest.mark.parametrize(("shape", "axes"), [((512, 256), "mn"), ((512, 1), "m"), ((256,), "n"), ((), "n")])
def test_an_extra_along_one_axis_is_read_as_a_vector(shape, axes):
    x, extras = Spec((512, 512), "bfloat16"), (Spec(shape, "float32"),)
    plan = planner.plan(x, x, activation=GATED, extras=extras, backend="cutlass", target="h100")
    assert plan.candidate.kernels[-1].spec.epilogue.axes_of("extra0") == axes


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_repeated_layer_follows_its_extras(tokens):
    weights = Array((8, 256, 512), strides=(2**17, 1, 256)), Array((8, 256, 256), strides=(2**16, 1, 256))
    arrays = Array((tokens, 256)), *weights, Array((tokens, 2), "int64"), Array((tokens, 2))
    with pretended_gpu() as launched:
        for extra in [Array((256,)) for _ in range(4)]:
            launched.clear()
            planner.moe(*arrays, activation=GATED, extras=(extra,))
            assert str(extra.address) in str([launch.arguments for launch in launched])


@pytest.mark.parametrize(
    ("dtype", "shape"), [("bfloat16", (4096, 512)), ("float32", (4096, 64)), ("float32", (10**6, 4, 4))]
)
def test_every_kernel_is_charged_for_an_activations_length(dtype, shape):
    def seconds(function):
        a, b = Spec(shape, dtype), Spec((*shape[:-2], *shape[:-3:-1]), dtype)
        plan = planner.plan(a, b, activation=Activation(function), backend="cutlass", target="h100")
        return {str(each.config): each.seconds for each in plan.estimates}

    short, long = seconds(np.tanh), seconds(lambda y: np.log1p(np.abs(y) ** 1.5) * np.sin(y))
    shared = short.keys() & long.keys()
    assert shared and all(long[name] > short[name] for name in shared)
