"""What quantised operands mean, for every array library. A subclass gives the fixture `library`."""

import numpy as np
import pytest

import planner
from planner import Quantized
from tests.support.arrays import COLUMNS, ROWS, Guarded, Layout, put
from tests.support.quantized import E8M0, TYPES, Sample, is_packed, spread, type_named
from tests.support.scaled import small

SHIFTED, STRIDED = Layout("rows", "shifted"), Layout("columns", "strided")
BFLOAT16 = type_named("bfloat16")
# The share of |A||B| by which the general route may miss, by the type of the operand that is not quantised.
ROUNDING = {"bfloat16": 2**-8 + 2**-21, "float16": 2**-9 + 2**-20, "float32": 2**-21, "float64": 2**-50}


def normal(shape, dtype, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(type_named(dtype))


def same(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.astype(np.float64), expected.astype(np.float64), strict=True)


def assert_product(found, a, b, dtype="bfloat16"):
    """For a result of at least 32 bits."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    unit = 2**-53 if dtype == "float64" else 2**-23
    bound = (ROUNDING[dtype] + (a.shape[-1] + 2) * unit) * (np.abs(a) @ np.abs(b))
    assert found.shape == bound.shape and (np.abs(found - a @ b) <= bound).all()


def fp8_blocks(shape, **others):
    return Sample.drawn(shape, "float8_e4m3fn", (128, 128), **others)


def held_by_fp8(shape, dtype):
    """Small integers times a power of two for each block of 1 x 128, whose peak is 448 times another."""
    rng = np.random.default_rng(3)
    x = rng.integers(-7, 8, shape).astype(np.float64)
    x[:, ::128], x[0, :128] = 7, 0
    factors = 2.0 ** rng.integers(-3, 3, (shape[0], -(-shape[1] // 128)))
    return (x * spread(factors, (1, 128), shape)).astype(type_named(dtype))


def mxfp4(shape, **others):
    return Sample.drawn(shape, "float4_e2m1fn", (1, 32), E8M0, **others)


class QuantizedContract:
    @pytest.mark.parametrize(
        ("dtype", "scale_dtype", "out"),
        [(dtype, E8M0, "float32") for dtype in TYPES]
        + [("float4_e2m1fn", scales, "bfloat16") for scales in (E8M0, "float8_e4m3fn")],
    )
    def test_every_code_against_every_scale_byte(self, library, dtype, scale_dtype, out):
        codes = np.tile(np.arange(16 if is_packed(dtype) else 256), (256, 1))
        scales = np.arange(256, dtype=np.uint8).view(type_named(scale_dtype))[:, None]
        sample = Sample(codes, dtype, scales, scale_dtype, (1, None))
        found, exact = library.read(sample.on(library).dequantize(out)), sample.elements()
        with np.errstate(over="ignore"):
            same(found, exact.astype(type_named(out)))
        in_range = np.abs(exact) < 2.0**128
        same(found.astype(np.float64)[in_range], exact[in_range])

    @pytest.mark.parametrize(
        ("sample", "layouts", "out"),
        [
            (fp8_blocks((192, 136), scale_dtype="bfloat16"), (ROWS, COLUMNS), "bfloat16"),
            (fp8_blocks((576, 130), scale_dtype="float16"), (COLUMNS, STRIDED), "float16"),
            (Sample.drawn((2, 3, 7, 37), "int4", (3, 5), factor=1), (SHIFTED, ROWS), "float32"),
            (
                Sample.drawn((3, 33, 264), "uint4", (1, 128), "float16", "uint8", 2),
                (ROWS, SHIFTED),
                "float16",
            ),
            (Sample.drawn((2, 2, 9, 16), "int8", (None, None), "float64", 3, 0.3), (ROWS, ROWS), "float64"),
            (Sample.drawn((40, 9), "uint8", (8, 1), "float32", "int32", 1), (COLUMNS, ROWS), "float32"),
        ],
    )
    def test_any_block_and_layout(self, library, sample, layouts, out):
        q = sample.on(library, *layouts)
        expected = sample.elements(np.float64 if out == "float64" else np.float32).astype(type_named(out))
        same(library.read(q.dequantize(out)), expected)
        same(library.read(q.mT.dequantize(out)), expected.mT)
        assert (q.mT.shape, q.mT.block) == (expected.mT.shape, sample.block[::-1])
        if q.ndim > 2:
            same(library.read(q[-1].dequantize(out)), expected[-1])

    @pytest.mark.parametrize(
        ("dtype", "block", "x_dtype", "layout"),
        [
            ("float8_e4m3fn", (128, 128), "bfloat16", ROWS),
            ("float8_e5m2", (None, 1), "float32", COLUMNS),
            ("int8", (None, None), "float16", SHIFTED),
            ("float4_e2m1fn", (1, 16), "bfloat16", ROWS),
            ("int4", (2, 3), "float64", STRIDED),
            ("uint4", (1, 32), "float32", ROWS),
        ],
    )
    def test_quantize_rounds_to_nearest(self, library, dtype, block, x_dtype, layout):
        x = normal((2, 131, 261), x_dtype)
        x[1] = np.round(2 * x[1].astype(np.float32))  # with ties
        q = planner.quantize(put(library, x, layout), dtype, block=block)
        x, middle = x.astype(np.float32), 8 * (dtype == "uint4")
        largest = {"float8_e4m3fn": 448, "float8_e5m2": 57344, "int8": 127, "float4_e2m1fn": 6}.get(dtype, 7)
        peaks = np.abs(x)
        for axis, step in zip((1, 2), block, strict=True):
            peaks = np.stack(
                [
                    each.max(axis)
                    for each in np.split(peaks, range(step or 999, x.shape[axis], step or 999), axis)
                ],
                axis,
            )
        scales = np.maximum(peaks / np.float32(largest), np.float32(2**-126))
        same(library.read(q.scales), scales)
        ratios = x / spread(scales, block, x.shape)
        values = np.rint(ratios) if "int" in dtype else ratios.astype(type_named(dtype)).astype(np.float32)
        same(library.read(q.dequantize("float32")), values * spread(scales, block, x.shape))
        assert (q.shape, q.dtype, q.block, q.zero_points) == (x.shape, dtype, block, middle)

    def test_dead_blocks_stay_finite_and_a_nan_stays_in_its_block(self, library):
        x = normal((5, 256), "bfloat16")
        x[0], x[1], x[2, 3], x[3, 200] = 0, x[1].astype(np.float32) * 1e-23, np.nan, np.inf
        q = planner.quantize(put(library, x), "float8_e4m3fn", block=(1, 128))
        found, x = library.read(q.dequantize("float32")), x.astype(np.float32)
        spoilt = np.zeros(x.shape, bool)
        spoilt[2, :128] = spoilt[3, 128:] = True
        np.testing.assert_array_equal(np.isnan(found), spoilt)
        least_step = spread(library.read(q.scales), (1, 128), x.shape)[~spoilt] * 2**-9
        assert (np.abs(found[~spoilt] - x[~spoilt]) <= np.abs(x[~spoilt]) / 16 + least_step).all()
        assert found[1].any()

    def test_joined_weights_keep_their_own_scales(self, library):
        nvfp4 = [
            Sample.drawn((rows, 32), "float4_e2m1fn", (1, 16), "float8_e4m3fn", factor=factor)
            for rows, factor in ((4, 0.25), (4, 2), (3, 1))
        ]
        short_first = [fp8_blocks((rows, 136), seed=rows) for rows in (192, 130)]
        by_tensor = [Sample.drawn((rows, 8), "int8", (None, None), zeros=rows, seed=rows) for rows in (6, 4)]
        for samples, layout in ((nvfp4, ROWS), (short_first, COLUMNS), (by_tensor, ROWS)):
            joined = Quantized.concatenate([sample.on(library, layout) for sample in samples])
            same(
                library.read(joined.dequantize()),
                np.concatenate([sample.elements(np.float32) for sample in samples]),
            )
        stacked = Quantized.stack([sample.on(library).T for sample in nvfp4[:2]])
        same(
            library.read(stacked.dequantize()),
            np.stack([sample.elements(np.float32).T for sample in nvfp4[:2]]),
        )

    @pytest.mark.parametrize("depth", [32, 1504, 2880])
    def test_nothing_past_the_last_scale_is_read(self, library, depth):
        weight, x = mxfp4((72, depth)), normal((5, depth), "bfloat16")
        out = Guarded(library, (5, 72), np.float32)
        planner.matmul(put(library, x), weight.on(library).T, out=out.array)
        assert_product(out.read(), x, weight.elements().T)
        assert not out.stray_bytes(writable=True).size

    @pytest.mark.parametrize("dtype", ROUNDING)
    def test_the_other_operand_gives_the_type(self, library, dtype):
        weight, x = Sample.drawn((72, 136), "uint4", (1, 128), "float16", "uint8"), normal((2, 5, 136), dtype)
        q, wide = weight.on(library), "float64" if dtype == "float64" else "float32"
        assert_product(
            library.read(planner.matmul(put(library, x), q.T, out_dtype=wide)), x, weight.elements().T, dtype
        )
        assert planner.plan(put(library, x), q.T).problem.out.dtype == dtype

    @pytest.mark.parametrize(
        ("size", "factor", "x_size"), [(2.0**-30, None, 1e4), (1e3, 1e3, 1e-4), (1e-23, None, 1)]
    )
    def test_float16_does_not_limit_the_weights_range(self, library, size, factor, x_size):
        weight = fp8_blocks((72, 136), size=size, factor=factor)
        x = (normal((5, 136), "float32") * x_size).astype(np.float16)
        found = planner.matmul(put(library, x), weight.on(library).T, out_dtype="float32")
        assert_product(library.read(found), x, weight.elements().T, "float16")

    def test_a_tensor_scale_comes_before_the_rounding_to_float16(self, library):
        weight = Sample.drawn((72, 96), "float4_e2m1fn", (1, 16), "float8_e4m3fn", factor=2.0**-16, size=1e3)
        x = (normal((5, 96), "float32") * 1e3).astype(np.float16)
        found = library.read(planner.matmul(put(library, x), weight.on(library).T)).astype(np.float64)
        x, w = x.astype(np.float64), weight.elements().T
        assert (np.abs(found - x @ w) <= 2**-8 * (np.abs(x) @ np.abs(w))).all()

    def test_both_operands_in_batches_that_broadcast(self, library):
        a, b = small((3, 5, 136), (2, 128)), small((2, 1, 72, 136), (128, 128), seed=1)
        found = planner.matmul(a.on(library), b.on(library).mT, out_dtype="float32")
        assert_product(library.read(found), a.elements(), b.elements().mT, "float16")

    @pytest.mark.parametrize("form", ["offsets", "ends", "host"])
    def test_ragged_rows_with_an_epilogue(self, library, form):
        weights, bounds = mxfp4((4, 72, 96)), np.array([0 if form == "ends" else 1, 9, 9, 10, 20], np.int32)
        weights.scales[1] = np.nan  # of a group with no rows
        x, bias = normal((23, 96), "bfloat16"), normal((4, 72), "float32")
        x[20:] = np.nan
        groups = (
            {"ends": put(library, bounds[1:].astype(np.int64))}
            if form == "ends"
            else {"offsets": bounds.tolist() if form == "host" else put(library, bounds)}
        )
        found = planner.grouped_matmul(
            put(library, x),
            weights.on(library).mT,
            **groups,
            bias=put(library, bias),
            activation="relu",
            out_dtype="float32",
        )
        expected = np.zeros((23, 72))
        for group, rows in enumerate(map(slice, bounds, bounds[1:])):
            expected[rows] = np.maximum(
                x[rows].astype(np.float64) @ weights.elements()[group].T + bias[group], 0
            )
        np.testing.assert_allclose(
            library.read(found), expected, rtol=0, atol=1e-4
        )  # MXFP4 is exact in bfloat16.

    def test_a_plan_from_specs_takes_any_number_of_quantised_rows(self, library):
        weights = small((2, 72, 136), (128, 128), seed=1)
        specs = [planner.Spec(shape, dtype) for shape, dtype in (((300, 136), "uint8"), ((3, 2), "float32"))]
        a, b = Quantized(*specs, block=(128, 128), dtype="float8_e4m3fn"), weights.on(library).mT
        plan = planner.plan_grouped(a, b, put(library, np.zeros(3, np.int32)), out_dtype="float32")
        for count in (300, 7):
            x, bounds = small((count, 136), (128, 128)), put(library, np.array([0, 3, count], np.int32))
            for found in (plan(x.on(library), b, bounds), plan.bind(x.on(library), b, bounds)()):
                for group, rows in enumerate((slice(3), slice(3, None))):
                    assert_product(
                        library.read(found)[rows], x.elements()[rows], weights.elements()[group].T, "float16"
                    )

    @pytest.mark.parametrize("side", "ab")
    def test_prepare_takes_a_snapshot(self, library, side):
        for sample in (
            fp8_blocks((2, 72, 136)),
            Sample.drawn((7, 37), "int4", (3, 5), zeros="uint8", factor=1),
        ):
            q = sample.on(library)
            prepared = planner.prepare(q, side)
            q.values[...], q.scales[...] = 0, 0
            same(library.read(prepared.dequantize()), sample.elements(np.float32))
            assert prepared.is_column_major == (side == "b" and not is_packed(sample.dtype))

    @pytest.mark.parametrize(
        "sample", [mxfp4((2, 72, 96)), Sample.drawn((2, 8, 64), "int4", (1, 32), zeros="uint8")]
    )
    def test_woven_weights_keep_their_meaning(self, library, sample):
        q, elements = sample.on(library).mT, sample.elements(np.float32).mT
        prepared, x = planner.prepare(q, "b"), normal((5, len(elements[0])), "float32")
        assert prepared.format.woven and prepared.shape == q.shape
        for each in (
            prepared,
            planner.prepare(prepared, "b"),
            planner.Quantized.stack([prepared[0], prepared[1]]),
        ):
            same(library.read(each.dequantize()), elements)
        assert_product(library.read(planner.matmul(put(library, x), prepared[1])), x, elements[1], "float32")
        with pytest.raises(planner.InvalidProblemError, match="must agree"):
            planner.Quantized.stack([q, prepared])

    def test_out_may_lie_over_the_scales(self, library):
        weight, x = Sample.drawn((8, 64), "int8", (1, 8)), normal((8, 64), "bfloat16")
        q = weight.on(library)
        assert_product(
            library.read(planner.matmul(put(library, x), q.T, out=q.scales)), x, weight.elements().T
        )

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_moe(self, library, dtype):
        w_in, w_out = mxfp4((4, 128, 64), size=0.2), mxfp4((4, 64, 64), size=0.2, seed=1)
        x, ids = normal((3, 64), dtype), np.array([[0, 3], [3, -1], [1, 0]], np.int32)
        shares = np.array([[0.5, 0.5], [1, np.nan], [0.25, 0.75]], np.float32)
        found = planner.moe(
            put(library, x),
            w_in.on(library).mT,
            w_out.on(library).mT,
            put(library, ids),
            put(library, shares),
        )
        gate, up = np.split(np.einsum("th,tjih->tji", x.astype(np.float64), w_in.elements()[ids]), 2, -1)
        terms = np.einsum(
            "tj,tji,tjhi->thji", np.nan_to_num(shares), gate / (1 + np.exp(-gate)) * up, w_out.elements()[ids]
        )
        found = library.read(found)
        assert found.dtype == x.dtype
        assert (
            np.abs(found.astype(np.float64) - terms.sum((2, 3))) <= 2**-6 * np.abs(terms).sum((2, 3))
        ).all()

    @pytest.mark.parametrize(
        ("dtype", "depth", "layout"), [("bfloat16", 400, ROWS), ("float16", 391, COLUMNS)]
    )
    def test_precision_fp8_keeps_rows_that_it_can_hold(self, library, dtype, depth, layout):
        weight, x = small((72, depth), (128, 128)), held_by_fp8((7, depth), dtype)
        x[5, 200] = np.inf
        q = weight.on(library).T
        for rows in (7, 6, 5):  # The last is resized.
            found = planner.matmul(
                put(library, x, layout)[:rows], q, out_dtype="float32", precision="fp8", batch_invariant=True
            )
            found, is_finite = library.read(found), np.arange(rows) != 5
            assert_product(found[is_finite], x[:rows][is_finite], weight.elements().T, "float32")
            assert not np.isfinite(found[~is_finite]).any()

    @pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
    def test_quantised_tokens_at_new_row_counts(self, library, dtype):
        weight = small((72, 400), (128, 128))
        for rows in (31, 30, 17):
            x = small((rows, 400), (1, 128), dtype=dtype, seed=rows)
            found = planner.matmul(x.on(library), weight.on(library).T, out_dtype="float32")
            assert_product(library.read(found), x.elements(), weight.elements().T)

    def test_moe_with_precision_fp8(self, library):
        w_in, w_out = small((4, 512, 256), (128, 128)), small((4, 256, 256), (128, 128), seed=1)
        x, ids = held_by_fp8((3, 256), "bfloat16"), np.array([[0, 3], [3, -1], [1, 0]], np.int32)
        x, shares = x / BFLOAT16.type(16), np.array([[0.5, 0.5], [1, np.nan], [0.25, 0.75]], np.float32)
        weights, slots = (
            (w_in.on(library).mT, w_out.on(library).mT),
            (put(library, ids), put(library, shares)),
        )
        found = planner.moe(put(library, x), *weights, *slots, precision="fp8", batch_invariant=True)
        gate, up = np.split(np.einsum("th,tjih->tji", x.astype(np.float64), w_in.elements()[ids]), 2, -1)
        hidden = gate / (1 + np.exp(-gate)) * up
        terms = np.einsum("tj,tji,tjhi->thji", np.nan_to_num(shares), hidden, w_out.elements()[ids])
        errors = np.abs(library.read(found).astype(np.float64) - terms.sum((2, 3)))
        assert (errors <= 2**-2 * np.sqrt((terms**2).sum((2, 3)))).all()  # Each term is off by under 2^-4.

    @pytest.mark.parametrize("precision", ["strict", "fp8"])
    def test_moe_with_a_dead_expert_a_bad_token_and_a_long_prompt(self, library, precision):
        w_in, w_out = small((4, 512, 256), (128, 128)), small((4, 256, 256), (128, 128), seed=1)
        w_in.scales[2] = w_out.scales[2] = 1e-23
        weights = w_in.on(library).mT, w_out.on(library).mT

        def layer(x, ids):
            arrays = [put(library, each) for each in (x, ids, np.ones(ids.shape, np.float32))]
            found = planner.moe(arrays[0], *weights, *arrays[1:], precision=precision, batch_invariant=True)
            return library.read(found).astype(np.float32)

        x, ids = normal((3, 256), "bfloat16"), np.array([[0, 3], [2, -1], [1, 2]], np.int32)
        for _ in range(3):  # The last may be a replay, whose scratch is for three tokens.
            short = layer(x, ids)
        assert np.isfinite(short).all() and short[0].any() and not short[1].any()
        x, ids, expected = (np.tile(each, (100, 1)) for each in (x, ids, short))
        x[150] = expected[150] = np.nan  # among the rows of the same experts
        np.testing.assert_array_equal(layer(x, ids), expected)

    @pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 8, 8)])
    def test_empty_matrices(self, library, shape):
        q = planner.quantize(put(library, np.zeros(shape, BFLOAT16)), "int4", block=(1, 4))
        same(library.read(q.dequantize()), np.zeros(shape, np.float32))
        found = planner.matmul(put(library, np.ones((3, shape[-1]), BFLOAT16)), q.mT, out_dtype="float32")
        same(library.read(found), np.zeros((*shape[:-2], 3, shape[-2]), np.float32))


class QuantizedGradientContract:
    """For PyTorch's tensors. MXFP4 is exact in bfloat16, so a dequantised twin has the same gradients."""

    def compare(self, library, function, samples, arrays):
        torch, found = library.xp, []
        weights = [sample.on(library) for sample in samples]
        for operands in (weights, [q.dequantize("bfloat16") for q in weights]):
            leaves, saved = [put(library, array).requires_grad_() for array in arrays], []
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x, saved=saved: saved.append(x) or x, lambda x: x
            ):
                y = function(*operands, *leaves)
            if operands is weights:
                assert max(x.nbytes for x in saved) == max(q.values.nbytes for q in weights)
            grad = put(library, normal(y.shape, "bfloat16", seed=2))
            found.append(
                [library.read(x).astype(np.float64) for x in (y, *torch.autograd.grad(y, leaves, grad))]
            )
        for own, twin in zip(*found, strict=True):
            np.testing.assert_allclose(own, twin, rtol=2**-6, atol=2**-7 * np.abs(twin).max())
            assert twin.any()

    def test_a_product_with_an_epilogue(self, library):
        def product(w, x, bias):
            return planner.matmul(x, w.T, bias=bias, activation="gelu", alpha=0.5)

        self.compare(
            library, product, [mxfp4((72, 96))], [normal((5, 96), "bfloat16"), normal((72,), "float32")]
        )

    def test_precision_fp8_leaves_the_gradients_as_they_are(self, library):
        torch, w = library.xp, small((72, 400), (128, 128)).on(library)
        x, grad = (put(library, normal(shape, "bfloat16")) for shape in ((7, 400), (7, 72)))
        x.requires_grad_()
        y = planner.matmul(x, w.T, out_dtype="float32", precision="fp8", batch_invariant=True)
        found, expected = torch.autograd.grad(y, x, grad.float())[0], grad.double() @ w.dequantize("float64")
        assert (found - expected).abs().max() <= 2**-6 * expected.abs().max()

    def test_a_quantised_a(self, library):
        self.compare(library, planner.matmul, [mxfp4((72, 96))], [normal((96, 8), "bfloat16")])

    def test_moe(self, library):
        ids = put(library, np.array([[0, 3], [3, -1], [1, 0]], np.int32))

        def layer(w_in, w_out, x, shares):
            return planner.moe(x, w_in.mT, w_out.mT, ids, shares)

        samples = [mxfp4((4, 128, 64), size=0.2), mxfp4((4, 64, 64), size=0.2, seed=1)]
        self.compare(library, layer, samples, [normal((3, 64), "bfloat16"), normal((3, 2), "float32")])
