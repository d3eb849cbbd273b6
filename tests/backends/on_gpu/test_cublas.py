"""What the cublas route keeps true whatever cuBLAS and CuPy would do by default."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import planner
from planner.backends.cublas import bucketed
from planner.gpu import driver
from planner.ops.adoption import rows_of
from tests.support.arrays import COLUMNS, ROWS, NumPy, library_named, put
from tests.support.elements import Values, dtype_of

pytestmark = pytest.mark.gpu

LOSSY_SETTINGS = {
    "NVIDIA_TF32_OVERRIDE": "1",
    "CUBLAS_EMULATE_SINGLE_PRECISION": "1",
    "CUBLAS_EMULATE_DOUBLE_PRECISION": "1",
    "CUBLAS_EMULATION_STRATEGY": "eager",
    "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT": "23",
}
EXACT_SUMS = """
import cupy, numpy as np, planner
for dtype, bit in (("float32", 12), ("complex64", 12), ("float64", 40), ("complex128", 40)):
    for a, b in (((8192, 64), (64, 1024)), ((2, 512, 64), (2, 64, 512))):
        a, b = cupy.asarray(np.full(a, 1 + 2.0**-bit, dtype)), cupy.asarray(np.ones(b, dtype))
        found = planner.matmul(a, b, backend="cublas").get()
        if not (found == 64 + 2.0 ** (6 - bit)).all():
            print(dtype, a.shape, found.flat[0])
"""


@pytest.fixture
def cupy():
    return library_named("cupy").xp


def test_the_environment_does_not_change_the_arithmetic():
    command, root = [sys.executable, "-c", EXACT_SUMS], Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, env=os.environ | LOSSY_SETTINGS, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_cupys_handle_neither_changes_a_call_nor_is_changed(cupy):
    from nvmath.bindings import cublas

    a, b = put("cupy", np.full((256, 64), 1 + 2**-12, "float32")), put("cupy", np.ones((64, 256), "float32"))
    handle = cupy.cuda.device.get_cublas_handle()
    settings = {"pointer_mode": 1, "atomics_mode": 1, "math_mode": 3, "sm_count_target": 4}  # 3 is tf32
    before = {name: int(getattr(cublas, f"get_{name}")(handle)) for name in settings}
    try:
        for name, value in settings.items():
            getattr(cublas, f"set_{name}")(handle, value)
        found = planner.plan(a, b, alpha=2.0, backend="cublas", max_sms=8)(a, b).get()
        assert {name: int(getattr(cublas, f"get_{name}")(handle)) for name in settings} == settings
    finally:
        for name, value in before.items():
            getattr(cublas, f"set_{name}")(handle, value)
    np.testing.assert_array_equal(found, 128.03125)


@pytest.mark.parametrize("out_dtype", ["float32", "float64", "bfloat16"])
def test_copies_and_the_epilogue_keep_subnormals(out_dtype):
    a, bias = np.full((8, 16), 2.0**-130, "float32"), np.full(8, 2.0**-131, "float32")
    a, b, bias = put("cupy", a)[:, ::2], put("cupy", np.eye(8, dtype="float32")), put("cupy", bias)
    found = planner.matmul(a, b, bias=bias, activation="relu", out_dtype=out_dtype, backend="cublas")
    np.testing.assert_array_equal(found.get().astype("float64"), 3 * 2.0**-131)


@pytest.mark.parametrize(
    ("source", "dtype"), [("float32", "float64"), ("float64", "float32"), ("float32", "bfloat16")]
)
def test_the_layers_casts_keep_subnormals(source, dtype):
    values = np.arange(-6, 6).reshape(3, 4) * 2.0**-133
    array = put("cupy", values.astype(source), COLUMNS)
    np.testing.assert_array_equal(rows_of(array).cast(array, dtype).get().astype("float64"), values)


@pytest.mark.parametrize(("dtype", "rows"), [("float16", 64), ("float16", 67), ("float32", 64)])
def test_the_bits_are_the_same_on_many_busy_streams_and_in_graphs(cupy, dtype, rows):
    library, values = library_named("cupy"), Values()
    a, b = put("cupy", values.random((rows, 32768), dtype)), put("cupy", values.random((32768, 64), dtype))
    plan = planner.plan(a, b, out_dtype="float32", backend="cublas")
    first, pause = library.read(plan(a, b)), library.allocate(32)
    streams = [library.new_stream() for _ in range(8)]
    graphs = [library.capture(lambda: plan(a, b)) for _ in streams]
    results = [result for _, result in graphs]
    for stream, (replay, _) in zip(streams, graphs, strict=True):
        with stream:
            library.copy_late(pause[:16], pause[16:])
            replay()
            results += [plan(a, b) for _ in range(3)]
    for result in results:
        np.testing.assert_array_equal(library.read(result), first)


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_a_graph_has_no_allocation_in_it(cupy, is_asynchronous, activation):
    a, b = put("cupy", np.ones((64, 32768), "float16")), put("cupy", np.ones((32768, 64), "float16"))
    allocator, cuda = cupy.cuda.malloc_async if is_asynchronous else cupy.cuda.get_allocator(), driver.api()
    with cupy.cuda.using_allocator(allocator), cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            result = planner.matmul(a, b, activation=activation, backend="cublas")
        finally:
            graph = stream.end_capture()
    nodes = cuda.cuGraphGetNodes(graph.graph, cuda.cuGraphGetNodes(graph.graph, 0)[2])[1]
    kinds = [driver.checked(cuda.cuGraphNodeGetType(node)).name for node in nodes]
    assert kinds and not [kind for kind in kinds if "MEM_ALLOC" in kind]
    for _ in range(3):
        result.data.memset_async(0xFF, result.nbytes, stream)
        graph.launch(stream)
        np.testing.assert_array_equal(library_named("cupy").read(result), 32768)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("layouts", [(ROWS, ROWS), (ROWS, COLUMNS), (COLUMNS, ROWS)], ids=["nn", "nt", "tn"])
def test_no_term_is_lost_where_the_splits_do_not_divide_k(dtype, layouts):
    """cuBLAS 12.8 and 13.1 are known to lose the last 8 terms at the first three."""
    depths, random = (8648, 11528, 57608, 3841, 7682, 23044, 46096), np.random.default_rng(0)
    a, b = (random.integers(1, 3, shape).astype("float32") for shape in ((128, 57608), (57608, 128)))
    left, right = (
        put("cupy", x.astype(dtype_of(dtype)), layout) for x, layout in zip((a, b), layouts, strict=True)
    )
    for k in depths:
        expected = a[:, :k].astype("float64") @ b[:k]
        for m, n in ((1, 1), (1, 8), (8, 1), (32, 32), (64, 64), (67, 64), (128, 128)):
            found = planner.matmul(left[:m, :k], right[:k, :n], out_dtype="float32", backend="cublas")
            np.testing.assert_array_equal(found.get(), expected[:m, :n], f"{m} x {n} x {k}")


BUCKETS = [*range(63, 82), *range(505, 530), 1025, 1055]


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "n", "k", "layout"),
    [
        ("bfloat16", "bfloat16", 768, 512, COLUMNS),
        ("bfloat16", "float32", 131, 77, ROWS),
        ("float16", "float16", 64, 8192, ROWS),  # Few tiles and a long sum, which cuBLAS splits.
    ],
)
def test_a_buckets_algorithm_serves_each_of_its_row_counts(monkeypatch, dtype, out_dtype, n, k, layout):
    random, served, run = np.random.default_rng(0), [], bucketed.Matmul.run
    monkeypatch.setattr(bucketed.Matmul, "run", lambda *call: served.append(run(*call)) or served[-1])
    # The sums are exact in float32, and parts of them are not in 16 bits.
    a, b = (random.integers(0, 5, shape).astype("float64") for shape in ((1056, k), (k, n)))
    left, right = put("cupy", a.astype(dtype_of(dtype))), put("cupy", b.astype(dtype_of(dtype)), layout)
    expected = (a @ b).astype(dtype_of(out_dtype)).astype("float32")
    for rows in BUCKETS:
        out = put("cupy", np.full((rows + 1, n), np.nan, dtype_of(out_dtype)))
        planner.matmul(left[:rows], right, out=out[:rows], backend="cublas")
        found = out.get().astype("float32")
        np.testing.assert_array_equal(found[:rows], expected[:rows], f"{rows} rows")
        assert np.isnan(found[rows]).all()
    assert any(served)


def test_the_bits_in_a_bucket_depend_on_no_order_of_calls(cupy):
    values = Values()
    a, b = (put("cupy", values.random(shape, "float16")) for shape in ((1056, 4096), (4096, 128)))
    keywords = {"out_dtype": "float32", "backend": "cublas"}

    def results(counts):
        return {rows: planner.matmul(a[:rows], b, **keywords).get() for rows in counts}

    rising = results(BUCKETS)
    with ThreadPoolExecutor(1) as thread:  # which has a handle and choices of its own
        falling = thread.submit(results, BUCKETS[::-1]).result()
    for rows in BUCKETS:
        np.testing.assert_array_equal(falling[rows], rising[rows], f"{rows} rows")
    for rows in (67, 513):
        np.testing.assert_array_equal(planner.plan(a[:rows], b, **keywords)(a[:rows], b).get(), rising[rows])


# Of a (8, 32, 110) stack: windows along rows and down columns, and entries that lie between one another.
OVERLAPPING = [(1, 118, 1), (118, 118, 1), (3, 1, 40), (1, 8, 256)]
INTERLEAVED = [(110, 880, 1), (111, 896, 1), (33, 1, 272), (3777, 118, 1)]


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "float32", "float64", "float16"])
def test_batches_may_overlap_or_interleave(dtype):
    library, values, element = library_named("cupy"), Values(), dtype_of(dtype)
    memory, square = values.small_integers((31000,), dtype), values.small_integers((8, 110, 110), dtype)
    source, target, b = library.allocate(memory.nbytes), library.allocate(memory.nbytes), put("cupy", square)
    library.write(source, memory.view("uint8"))
    for strides in OVERLAPPING + INTERLEAVED:
        layout = 0, (8, 32, 110), element, strides
        a, out = (
            library.view(source, *layout),
            library.view(target, *layout) if strides in INTERLEAVED else None,
        )
        expected = NumPy().view(memory.view("uint8"), *layout).astype(complex) @ square.astype(complex)
        library.write(target, np.full(memory.nbytes, 0xFF, "uint8"))
        found = planner.matmul(a, b, out=out, backend="cublas")
        found = found.get() if out is None else NumPy().view(library.read(target), *layout)
        np.testing.assert_array_equal(found, expected, str(strides))
        turned = planner.matmul(b.swapaxes(1, 2), a.swapaxes(1, 2), backend="cublas")
        np.testing.assert_array_equal(turned.get(), expected.mT, str(strides))
