"""`Quantized.from_checkpoint`, on tensors that are laid out here nibble by nibble."""

import copy

import numpy as np
import pytest

from planner import InvalidProblemError, Quantized, UnsupportedError
from tests.contracts.checkpoints import CHECKPOINTS, CheckpointContract
from tests.support.arrays import library_named


class TestOnTheHost(CheckpointContract):
    @pytest.fixture(params=["numpy", "torch-cpu"])
    def library(self, request):
        return library_named(request.param)


def read(kind, fields=(), **changes):
    """A tensor that is changed to None is left out."""
    config, tensors, _ = CHECKPOINTS[kind]
    named = {f"up{suffix}": array for suffix, array in tensors.items()}
    named |= {f"up.{name}": array for name, array in changes.items()}
    return Quantized.from_checkpoint(
        {key: x for key, x in named.items() if x is not None}, "up", config | dict(fields)
    )


def with_weights(kind, **fields):
    groups = copy.deepcopy(CHECKPOINTS[kind].config["config_groups"])
    groups["group_0"]["weights"] |= fields
    return {"config_groups": groups}


def test_known_words():
    """Written out, so that the readers and the packers of these tests cannot share a mistake."""
    word, scales = np.array([[0x76543210]], np.int32), np.ones((1, 8), np.float16)
    awq = {"qweight": word.repeat(2, 0), "qzeros": 0 * word, "scales": scales}
    q = Quantized.from_checkpoint(
        awq, "", {"quant_method": "awq", "bits": 4, "group_size": 2, "version": "GEMM"}
    )
    assert q.dequantize()[:, 0].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    tensors = {"qweight": word.repeat(8, 1), "qzeros": word, "scales": scales}
    q = Quantized.from_checkpoint(tensors, "", {"quant_method": "gptq", "bits": 4, "group_size": -1})
    assert q.dequantize()[2].tolist() == [-3, -2, -1, 0, 1, 2, 3, 4]
    tensors = {"w_blocks": np.full((1, 1, 16), 0xF1, np.uint8), "w_scales": np.array([[129]], np.uint8)}
    assert Quantized.from_checkpoint(tensors, "w", {"quant_method": "mxfp4"}).dequantize()[
        0, :2
    ].tolist() == [2, -24]


def test_a_gptq_zero_point_of_0_has_borrowed_from_its_neighbour():
    """GPTQModel stores the zero points 5, 0, 9, 0, 0, 3, 8, 15 so."""
    zeros = np.array([[0xE71EF7F4]], np.uint32).view(np.int32)
    tensors = {"qweight": np.zeros((1, 8), np.int32), "qzeros": zeros, "scales": -np.ones((1, 8), np.float16)}
    q = Quantized.from_checkpoint(tensors, "", {"quant_method": "gptq", "bits": 4, "group_size": -1})
    assert q.dequantize()[:, 0].tolist() == [5, 0, 9, 0, 0, 3, 8, 15]


def test_symmetric_awq_stores_its_zero_points_too():
    eights = np.full((2, 2), 0x88888888, np.uint32).view(np.int32)
    assert (read("awq", {"zero_point": False}, qzeros=eights).zero_points == 8).all()


@pytest.mark.parametrize(("kind", "form"), [("gptq", "gptq"), ("awq", "gemm")])
def test_the_fields_that_gptqmodel_writes(kind, form):
    fields = {
        "method": kind,
        "format": form,
        "checkpoint_format": form,
        "pack_dtype": "int32",
        "meta": {"a": 1},
    }
    np.testing.assert_array_equal(read(kind, fields).dequantize(), read(kind).dequantize())
    with pytest.raises(UnsupportedError, match="method is 'qqq'"):
        read(kind, fields | {"method": "qqq"})


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("awq", "AwqConfig", (4, 16)),
        ("gptq", "GPTQConfig", (4, None, None, 16, 0.1, False, True, False)),
        ("block fp8", "FineGrainedFP8Config", ()),
        ("gpt-oss", "Mxfp4Config", ()),
    ],
)
def test_the_configurations_of_transformers(kind, name, arguments):
    config = getattr(pytest.importorskip("transformers"), name)(*arguments)
    tensors = {f"up{suffix}": array for suffix, array in CHECKPOINTS[kind].tensors.items()}
    np.testing.assert_array_equal(
        Quantized.from_checkpoint(tensors, "up", config).dequantize(), read(kind).dequantize()
    )


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_each_tensor_is_needed_and_must_fit(kind):
    config, tensors, _ = CHECKPOINTS[kind]
    named = {f"up{suffix}": array for suffix, array in tensors.items()}
    for key, array in named.items():
        if not key.endswith("g_idx"):
            with pytest.raises(InvalidProblemError, match=f"have no .*{key}"):
                Quantized.from_checkpoint(
                    {other: x for other, x in named.items() if other != key}, "up", config
                )
        for bad in (np.resize(array, (3, 5, 7)), array.astype(np.complex64), array.tolist()):
            if not (kind.endswith("tensor") and key == "up.weight" and np.ndim(bad) == 3):
                with pytest.raises(InvalidProblemError, match="cannot read 'up'"):
                    Quantized.from_checkpoint(named | {key: bad}, "up", config)
    with pytest.raises(UnsupportedError, match=r"field rotation \('hadamard'\) is not understood"):
        read(kind, {"rotation": "hadamard"})
    assert read(kind, {"rotation": None, "modules_to_not_convert": ["lm_head"]}).shape == read(kind).shape


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        ("block fp8", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("block fp8", {"quant_method": None}, "quant_method is None"),
        ("block fp8", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("block fp8", {"weight_block_size": [128]}, "weight_block_size"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"zero_point": False}, "zero_point is False"),
        ("awq", {"backend": "llm-awq"}, "backend"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"group_size": "16"}, "group_size is '16'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"dynamic": {"+:.*up": {"bits": 8}}}, "field dynamic"),
        ("modelopt nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("compressed int4", {"transform_config": {"config_groups": {"u": {}}}}, "field transform_config"),
        ("compressed int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        ("compressed int4", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("compressed int4", with_weights("compressed int4", num_bits=3), "weights.num_bits is 3"),
        ("compressed int4", with_weights("compressed int4", codebook="nf4"), "field weights.codebook"),
        ("compressed nvfp4", with_weights("compressed nvfp4", group_size=32), "weights.group_size is 32"),
    ],
)
def test_a_field_that_is_not_understood_is_named(kind, fields, named):
    with pytest.raises(UnsupportedError, match=named):
        read(kind, fields)


def test_the_block_size_comes_from_the_configuration():
    with pytest.raises(InvalidProblemError, match=r"scales has shape \(2, 2\).*needs \(3, 3\)"):
        read("block fp8", {"weight_block_size": [64, 64]})


def test_reordered_groups_are_refused_and_static_ones_read():
    shuffled = np.arange(32, dtype=np.int32) % 2
    for fields in ({"desc_act": True}, {"desc_act": False}):
        with pytest.raises(UnsupportedError, match=r"up\.g_idx .* desc_act"):
            read("gptq", fields, g_idx=shuffled)
    with pytest.raises(InvalidProblemError, match=r"no up\.g_idx"):
        read("gptq", {"desc_act": True}, g_idx=None)
    with pytest.raises(UnsupportedError, match="actorder"):
        read(
            "compressed int4",
            with_weights("compressed int4", actorder="group"),
            weight_g_idx=np.resize(shuffled, 37),
        )
    static = read("gptq", {"desc_act": True, "static_groups": True})
    np.testing.assert_array_equal(static.dequantize(), read("gptq").dequantize())


def test_a_mislabelled_gptq_file_is_noticed_where_it_can_be():
    with pytest.raises(InvalidProblemError, match="checkpoint_format is 'gptq' where"):
        read("symmetric gptq", {"checkpoint_format": "gptq_v2"})
    with pytest.raises(InvalidProblemError, match="disagree"):
        read("gptq", {"format": "gptq_v2"})


def test_a_tensor_that_scales_the_input_is_refused():
    with pytest.raises(UnsupportedError, match=r"up\.pre_quant_scale"):
        read("modelopt nvfp4", pre_quant_scale=np.ones(32, np.float32))


def test_a_layer_takes_the_group_that_names_it():
    (own,), (other,) = (
        CHECKPOINTS[kind].config["config_groups"].values() for kind in ("compressed int4", "compressed nvfp4")
    )
    groups = {"a": other, "b": own | {"targets": ["re:.*up$"], "format": "pack-quantized"}}
    q = read("compressed int4", {"format": "mixed-precision", "config_groups": groups})
    np.testing.assert_array_equal(q.dequantize(), read("compressed int4").dequantize())
    with pytest.raises(InvalidProblemError, match="2 of the config_groups"):
        read("compressed int4", {"config_groups": {"a": other, "b": own}})
