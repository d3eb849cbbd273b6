"""One small call for each kernel family and form: few enough for `make sanitize` to run them all."""

import numpy as np
import pytest

import planner
from planner.ops.adoption import rows_of
from tests.contracts.embedding_outputs import integers, verify_added, verify_winners
from tests.contracts.embeddings import draw, verify_bags, verify_lookup
from tests.contracts.grouped import RAGGED_FORMS, int32, listed, ragged
from tests.support.arrays import COLUMNS, Layout, Unguarded, put
from tests.support.calls import Call
from tests.support.elements import Values, widen
from tests.support.work import make_job

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]


@pytest.fixture
def library():
    return Unguarded()


def verify_on(call, *words, **options):
    """On the best candidate that is described by these words, whatever the chooser would take."""
    plan = call.plan("cutlass", **options)
    fitting = (c for c in plan.estimates if all(word in str((c.config, c.notes)) for word in words))
    call.verify(plan.with_candidate(next(fitting)))


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "spacing", "word"),
    [
        ("bfloat16", 194, 72, 72, "compact", "ping-pong"),
        ("bfloat16", 194, 67, 67, "compact", "portable"),
        ("bfloat16", 194, 72, 72, "strided", "copies a"),
        ("bfloat16", 3, 264, 8200, "compact", "split"),
        ("float32", 194, 72, 72, "compact", "portable"),
        ("int8", 194, 80, 80, "compact", "cooperative"),
    ],
)
def test_dense(library, dtype, m, n, k, spacing, word):
    values, addend = Values(), "int32" if dtype == "int8" else dtype
    a, b = values.small_integers((m, k), dtype), values.small_integers((k, n), dtype)
    addends = {"c": values.small_integers((m, n), addend), "bias": values.small_integers(n, addend)}
    layouts = {"a": Layout(spacing=spacing), "b": COLUMNS}
    verify_on(Call(library, a, b, **addends, layouts=layouts, exact=True), word)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "form", [*(pytest.param(form, marks=pytest.mark.bad_data) for form in RAGGED_FORMS), "list"]
)
def test_grouped(library, form, dtype):
    if form == "list":
        operands = listed([(size, 72, 72) for size in (1, 63, 130)], dtype)
    else:
        operands = ragged(form, 4, 194, side=72, dtype=dtype) | {"offsets": int32([2, 3, -7, 64, 500])}
    Call(library, **operands, exact=True).verify("cutlass")


def test_gate(library):
    values = Values()
    a, b, bias = values.random((300, 64)), values.random((3, 64, 400)), values.random((3, 400))
    epilogue = {"bias": bias, "alpha": 0.25, "activation": "swiglu"}
    Call(library, a, b, ends=int32([1, 170, 300]), **epilogue, layouts={"b": COLUMNS}).verify("cutlass")


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("dense", ["cooperative", "cluster"]),
        ("dense", ["ping-pong", "cluster"]),
        ("rows", ["ping-pong", "cluster", "narrowing", "dynamic"]),
        ("sum", ["cooperative", "cluster", "dynamic"]),
    ],
    ids=str,
)
def test_clusters_that_take_several_tiles(library, form, words):
    if form == "dense":
        a, b = (Values().small_integers(shape) for shape in ((520, 72), (72, 264)))
        call = Call(library, a, b, layouts={"b": COLUMNS}, exact=True)
    else:
        call = Call(library, **ragged(form, 3, 300, side=264), ends=int32([1, 1, 290]), exact=True)
    verify_on(call, *words, max_sms=4)


def test_fp8(library):
    a, b = (Values().small_integers(shape, "float8_e4m3fn") for shape in ((194, 144), (144, 72)))
    Call("numpy", a, b, layouts={"b": COLUMNS}, exact=True).verify("cutlass")


def test_the_kernel_around_cublas(library):
    a, b, bias = (Values().small_integers(shape) for shape in ((67, 33), (33, 70), 70))
    layouts = {"a": Layout(spacing="strided")}
    Call(library, a, b, bias=bias, activation="relu", layouts=layouts, exact=True).verify("cublas")


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [("float64", "ozaki"), ("complex128", "ozaki"), ("float64", planner.Ozaki(slices=9))],
    ids=str,
)
def test_ozaki(library, dtype, backend):
    """Zeros that the row statistics cannot place call for the magnitude product."""
    a, b = Values().random((131, 69), dtype), Values(1).random((69, 70), dtype)
    call = Call(library, np.tril(a), np.triu(b))
    plan = call.plan(backend)
    call.verify(plan)
    assert backend != "ozaki" or plan.last_run["chosen_by"] == "magnitude product"


@pytest.mark.bad_data
def test_embeddings(library):
    """The table takes two passes of the sort, and one row is named often enough to be summed in chunks."""
    weight, indices = Values().small_integers((600, 136)), draw(602, 700) - 1
    indices[100:500] = 7
    verify_lookup(library, weight, indices)
    offsets, edges = np.array([-5, 9, 4, 650, 9000]), [0, 9, 9, 650, 700, 700]
    verify_bags(library, weight, indices, offsets, edges=edges, mode="max")
    verify_bags(library, weight, indices, offsets, edges=edges, weights=Values(2).small_integers(700))


def test_embedding_gradients_added_in_place(library):
    """The last row's run ends the sorted entries, and is long enough to be summed in chunks."""
    indices = draw(600, 700, "int32")
    indices[100:500] = 599
    verify_added(library, indices, 600, 20)
    verify_winners(library, integers((20, 20)), draw(20, 150, "int32"))


def test_moe(library):
    job = make_job(library, "moe")
    job.check(job.run())


def test_the_activations_of_training(library):
    values, incoming = (Values(seed).small_integers((67, 24)) for seed in range(2))
    z, grad, z_grad = (put(library, each) for each in (values, incoming, values))
    rows = rows_of(z)
    hidden = rows.activate(z, "relu", "bfloat16")
    rows.activate_backward(z, grad, "relu", z_grad)
    np.testing.assert_array_equal(widen(library.read(hidden)), np.maximum(widen(values), 0))
    np.testing.assert_array_equal(widen(library.read(z_grad)), widen(incoming) * (widen(values) > 0))
