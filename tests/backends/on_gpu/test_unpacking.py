"""The Hopper kernel with 4-bit weights."""

import numpy as np
import pytest

import planner
from tests.contracts.quantized import assert_product, mxfp4, normal, same
from tests.support.arrays import Unguarded, library_named, put
from tests.support.four_bits import E2M1, E4M3, UNPACKED, every_code, placed
from tests.support.quantized import E8M0, Sample, type_named

pytestmark = pytest.mark.gpu
FEW_ROWS = planner.Candidate(
    "cutlass", "128x64 cooperative narrowing 16 depth 256 unpacking swapped pieces 1", "cutlass"
)


@pytest.mark.parametrize("case", UNPACKED, ids=str)
def test_each_kind_of_tile(case):
    case.check(library_named("torch"))
    if not any("cluster-k" in config for config in case.configs):  # With many tiles for each block.
        case.check(library_named("torch"), max_sms=2)


@pytest.mark.sanitize
def test_a_small_call():
    UNPACKED[3].check(Unguarded())


def test_arrays_that_end_at_the_edge_of_mapped_memory():
    from tests.support.edge import EdgeCuPy

    with EdgeCuPy() as library:
        for case in UNPACKED[3:5]:
            case.check(library)


@pytest.mark.parametrize(
    ("dtype", "arguments"),
    [
        ("bfloat16", (E2M1, E8M0)),
        ("bfloat16", (E2M1, E4M3)),
        ("float16", (E2M1, E8M0)),
        ("float16", (E2M1, E4M3)),
        ("bfloat16", ("uint4", "bfloat16", True)),
    ],
    ids=str,
)
def test_every_code_against_every_byte_is_exact(dtype, arguments):
    library, sample = library_named("torch"), every_code(*arguments)
    mean = put(library, np.full((1, 32), 1 / 32, type_named(dtype)))
    found = planner.matmul(mean, placed(sample, library, True).T, out_dtype="float32", backend=FEW_ROWS)
    same(library.read(found)[0], sample.elements(np.float32)[:, 0])


def test_repeats_give_the_same_bits():
    library, case = library_named("torch"), UNPACKED[0]
    for config in case.configs:
        out = put(library, np.zeros(case.expected()[0].shape, type_named(case.out)))
        plan, arguments, terms = case.plan(library, config, out)
        first = plan(*arguments, **terms).clone()
        assert all(library.xp.equal(plan(*arguments, **terms), first) for _ in range(100))


def test_a_row_has_the_same_bits_in_any_batch():
    library = library_named("torch")
    w = placed(Sample.drawn((584, 2880), "uint4", (1, 128), "bfloat16", 8), library, True).T
    x = put(library, normal((700, 2880), "bfloat16"))
    few, many = (planner.matmul(rows, w, batch_invariant=True) for rows in (x[:5], x))
    assert library.xp.equal(few, many[:5])


@pytest.mark.parametrize("name", ["cupy", "torch"])
@pytest.mark.parametrize("tokens", [3, 600])
def test_a_layer_with_prepared_weights(name, tokens):
    library, (w_in, w_out) = (
        library_named(name),
        (mxfp4(shape, size=0.1) for shape in ((4, 192, 352), (4, 352, 96))),
    )
    x, ids = normal((tokens, 352), "bfloat16"), np.arange(2 * tokens).reshape(tokens, 2) * 7 // 5 % 4
    weights = [planner.prepare(w.on(library).mT, "b") for w in (w_in, w_out)]
    shares = np.full(ids.shape, 0.5, np.float32)
    found = planner.moe(put(library, x), *weights, put(library, ids), put(library, shares))
    gate, up = np.split(x.astype(np.float64) @ w_in.elements().mT, 2, -1)
    hidden, chosen = gate / (1 + np.exp(-gate)) * up, (ids.T, np.arange(tokens))
    expected, sizes = ((f(hidden) @ f(w_out.elements().mT))[chosen].mean(0) for f in (np.positive, np.abs))
    assert (abs(library.read(found).astype(np.float64) - expected) <= 2**-6 * sizes).all()


def test_tuning_checks_prepared_weights(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("planner.routing.records.directory", lambda: tmp_path)
    monkeypatch.setattr("planner.tuning.trials._SHORTLIST", 1)
    library, weight, x = library_named("torch"), mxfp4((72, 96)), normal((5, 96), "bfloat16")
    operands = put(library, x), placed(weight, library, True).T
    tuned = planner.plan(*operands, out_dtype="float32").tune()
    assert "unpacking" in tuned.candidate.config and "wrong result" not in caplog.text
    assert_product(library.read(tuned(*operands)), x, weight.elements().T)
