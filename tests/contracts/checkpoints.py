"""A small weight in the layout of each kind of checkpoint. A subclass of the contract gives `library`."""

from typing import NamedTuple

import numpy as np
import pytest

from planner import Quantized
from tests.support.arrays import put
from tests.support.quantized import E8M0, Sample, packed, type_named

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"


class Checkpoint(NamedTuple):
    config: dict
    tensors: dict  # by the end of their names
    weight: Sample


def words(codes, order=range(8)):
    """Field j of word i holds the code in column i len(order) + order[j]."""
    count = len(order)
    out = np.zeros((len(codes), -(-codes.shape[1] // count)), np.uint32)
    for (row, column), code in np.ndenumerate(codes):
        out[row, column // count] |= int(code) << 32 // count * order.index(column % count)
    return out.view(np.int32)


def compressed(form, **weights):
    group = {"targets": ["Linear"], "input_activations": None, "weights": {"observer": "minmax", **weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def eight_bits(config, block, scales=".weight_scale", scale_shape=None, dtype=E4M3, **others):
    weight = Sample.drawn((192, 136), dtype, block, **others)
    tensors = {".weight": weight.codes.astype(np.uint8).view(type_named(dtype))}
    tensors[scales] = weight.scales if scale_shape is None else weight.scales.reshape(scale_shape)
    if weight.zero_points is not None:
        tensors[".weight_zero_point"] = weight.zero_points
    return Checkpoint(config, tensors, weight)


def gpt_oss(separator):
    weight = Sample.drawn((2, 64, 64), E2M1, (1, 32), E8M0)  # Square, so that only values tell a transpose.
    tensors = {"blocks": packed(weight.codes).reshape(2, 64, 2, 16), "scales": weight.scales.view(np.uint8)}
    return Checkpoint({"quant_method": "mxfp4"}, {separator + name: x for name, x in tensors.items()}, weight)


def nvfp4(config, values, factor, stored):
    weight = Sample.drawn((6, 32), E2M1, (1, 16), E4M3, factor=0.25)
    return Checkpoint(
        config, {values: packed(weight.codes), ".weight_scale": weight.scales, factor: stored}, weight
    )


def compressed_mxfp4():
    weight = Sample.drawn((6, 64), E2M1, (1, 32), E8M0)
    config = compressed("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32)
    return Checkpoint(
        config,
        {".weight_packed": packed(weight.codes), ".weight_scale": weight.scales.view(np.uint8)},
        weight,
    )


def compressed_words(symmetric, bits=4):
    zeros, order = 2 ** (bits - 1) if symmetric else "uint8", range(32 // bits)
    weight = Sample.drawn((11, 37), f"uint{bits}", (1, 16), "bfloat16", zeros)
    config = compressed(
        "pack-quantized", type="int", num_bits=bits, strategy="group", group_size=16, symmetric=symmetric
    )
    tensors = {
        ".weight_packed": words(weight.codes, order),
        ".weight_scale": weight.scales,
        ".weight_shape": np.array([11, 37]),
    }
    return Checkpoint(
        config,
        tensors | ({} if symmetric else {".weight_zero_point": words(weight.zero_points.T, order).T}),
        weight,
    )


def awq():
    weight, order = Sample.drawn((16, 32), "uint4", (1, 16), "float16", "uint8"), (0, 2, 4, 6, 1, 3, 5, 7)
    config = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm", "zero_point": True}
    tensors = {".qweight": words(weight.codes.T, order), ".qzeros": words(weight.zero_points.T, order)}
    return Checkpoint(config, tensors | {".scales": weight.scales.T}, weight)


def gptq(form, sym=False):
    weight = Sample.drawn((16, 32), "uint4", (1, 16), "float16", 8 if sym else "uint8")
    config = {"quant_method": "gptq", "bits": 4, "group_size": 16, "checkpoint_format": form, "sym": sym}
    zeros = words(np.broadcast_to(weight.zero_points, (16, 2)).T) - (0x11111111 if form == "gptq" else 0)
    tensors = {".qweight": words(weight.codes).T, ".qzeros": zeros, ".scales": weight.scales.T}
    return Checkpoint(config, tensors | {".g_idx": np.arange(32, dtype=np.int32) // 16}, weight)


_BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_FLOAT8 = {"type": "float", "num_bits": 8}
CHECKPOINTS = {
    "block fp8": eight_bits(_BLOCKS, (128, 128), ".weight_scale_inv"),
    "block fp8, bfloat16 scales": eight_bits(
        _BLOCKS, (128, 128), ".weight_scale_inv", scale_dtype="bfloat16"
    ),
    # Scales that are not powers of two stay as they are.
    "block fp8, ue8m0": eight_bits(_BLOCKS | {"scale_fmt": "ue8m0"}, (128, 128), ".weight_scale_inv"),
    "fp8 by tensor": eight_bits(
        {"quant_method": "fp8", "activation_scheme": "static"}, (None, None), scale_shape=()
    ),
    "fbgemm": eight_bits({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, None)),
    "modelopt fp8 by row": eight_bits(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, None), scale_shape=-1
    ),
    "compressed fp8 by tensor": eight_bits(
        compressed("float-quantized", **_FLOAT8, strategy="tensor"), (None, None), scale_shape=1
    ),
    "compressed block fp8": eight_bits(
        compressed("float-quantized", **_FLOAT8, strategy="block", block_structure=[128, 64]), (128, 64)
    ),
    "compressed int8": eight_bits(
        compressed("int-quantized", strategy="channel", symmetric=False),
        (1, None),
        dtype="int8",
        zeros="int8",
    ),
    "gpt-oss": gpt_oss("_"),
    "gpt-oss, OpenAI's names": gpt_oss("."),
    "modelopt nvfp4": nvfp4(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        ".weight",
        ".weight_scale_2",
        np.array(0.25, np.float32),
    ),
    "compressed nvfp4": nvfp4(
        compressed("nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16),
        ".weight_packed",
        ".weight_global_scale",
        np.array([4], np.float32),
    ),
    "compressed mxfp4": compressed_mxfp4(),
    "compressed int4": compressed_words(symmetric=True),
    "compressed int4 with zero points": compressed_words(symmetric=False),
    "compressed int8 in words": compressed_words(symmetric=True, bits=8),
    "compressed int8 in words, with zero points": compressed_words(symmetric=False, bits=8),
    "awq": awq(),
    "gptq": gptq("gptq"),
    "gptq_v2": gptq("gptq_v2"),
    "symmetric gptq": gptq("gptq", sym=True),
}


class CheckpointContract:
    @pytest.mark.parametrize("kind", CHECKPOINTS)
    def test_a_checkpoint_gives_its_weight(self, library, kind):
        config, tensors, weight = CHECKPOINTS[kind]
        if library.name == "cupy":  # which has no fp8
            tensors = {name: x.view(np.uint8) if x.dtype.name == E4M3 else x for name, x in tensors.items()}
        named = {f"mlp.up_proj{suffix}": put(library, array) for suffix, array in tensors.items()}
        q = Quantized.from_checkpoint(named, "mlp.up_proj", config)
        np.testing.assert_array_equal(library.read(q.dequantize()), weight.elements(np.float32), strict=True)
