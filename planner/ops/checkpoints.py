"""Reads a layer's quantised weight from a checkpoint's tensors. Each `quant_method` is a row of METHODS."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple, NoReturn

import numpy as np

from dsl_kernels.quantized.formats import E2M1, POWER_OF_TWO
from planner import arrays
from planner.arrays.coded import retyped
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.ops.adoption import rows_of
from planner.ops.checks import ROW_TYPES, dtype_of, expect, is_integer
from planner.ops.rows import Array

_E4M3: Final = "float8_e4m3fn"
_Keywords = dict[str, Any]  # of `Quantized`


class _Fields:
    """Part of a configuration. A field that is null, or is not there, has its default."""

    def __init__(self, fields: Any, path: str = "") -> None:
        if not isinstance(fields := fields.to_dict() if hasattr(fields, "to_dict") else fields, Mapping):
            raise InvalidProblemError(f"{path[:-1] or 'config'} is {fields!r}; it must be a dict")
        self._unread, self._path = dict(fields), path

    def take(self, name: str, default: Any = None) -> Any:
        value = self._unread.pop(name, None)
        return default if value is None else getattr(value, "value", value)  # which an enum has

    def refuse(self, name: str, value: Any, understood: str) -> NoReturn:
        raise UnsupportedError(
            f"the configuration's {self._path}{name} is {value!r}; understood: {understood}"
        )

    def choice(self, name: str, *understood: Any, default: Any = None) -> Any:
        value = self.take(name, default)
        if (folded := value.lower() if isinstance(value, str) else value) not in understood:
            self.refuse(name, value, ", ".join(map(repr, understood)))
        return folded

    def synonyms(self, names: tuple[str, ...], *understood: Any) -> Any:
        """One choice that has gone by several names. The first that is understood is the default."""
        given = {name: self.choice(name, *understood) for name in names if self._unread.get(name) is not None}
        if len(set(given.values())) > 1:
            raise InvalidProblemError(f"the configuration's {' and '.join(given)} disagree: {given}")
        return next(iter(given.values()), understood[0])

    def group(self, default: int | None = None) -> tuple[int, int | None]:
        if not is_integer(size := self.take("group_size", default)) or (size < 1 and size != -1):
            self.refuse("group_size", size, "a positive integer, or -1 for a whole row")
        return 1, None if size == -1 else size

    def block(self, name: str) -> Any:
        """None if there is none."""
        block = self.take(name)
        is_pair = isinstance(block, list | tuple) and len(block) == 2
        if block is not None and not (is_pair and all(is_integer(n) and n > 0 for n in block)):
            self.refuse(name, block, "two positive integers")
        return block

    def finish(self, harmless: str) -> None:
        """Any other field might change what the tensors mean."""
        for name, value in self._unread.items():
            if name not in harmless.split() and value not in (None, {}, []):
                raise UnsupportedError(
                    f"the configuration's field {self._path}{name} ({value!r}) is not understood; if it does "
                    "not change what the weights mean, leave it out"
                )


class _Layer(NamedTuple):
    tensors: Mapping[str, Array]
    name: str

    def key(self, suffix: str) -> str:
        return self.name + suffix if self.name else suffix.lstrip(".")

    def has(self, suffix: str) -> bool:
        return self.key(suffix) in self.tensors

    def get(self, suffixes: str, dtypes: tuple[str, ...] = (), shape: Any = None) -> Array:
        """The one tensor that ends in any of the suffixes."""
        keys = [self.key(suffix) for suffix in suffixes.split()]
        if len(found := [key for key in keys if key in self.tensors]) != 1:
            fault = f"both {' and '.join(found)}; give one" if found else f"no {' or '.join(keys)}"
            raise InvalidProblemError(f"the tensors have {fault}")
        array = arrays.adopt(self.tensors[found[0]], found[0])
        arrays.library_of(array, found[0])
        expect(found[0], array, dtypes or (dtype_of(array),), shape)
        return array

    def one(self, suffixes: str, dtypes: tuple[str, ...] = ROW_TYPES) -> Array:
        """A number that is stored with any number of axes."""
        array = self.get(suffixes, dtypes)
        if any(size != 1 for size in array.shape):
            raise InvalidProblemError(
                f"{self.key(suffixes.split()[0])} has shape {tuple(array.shape)}; it must be ()"
            )
        return array.reshape(())

    def require_groups_in_order(
        self, suffix: str, depth: int, group: int | None, field: str, is_set: bool
    ) -> None:
        if is_set or self.has(suffix):
            groups = self.get(suffix, ("int32", "int64"), (depth,))
            groups = rows_of(groups).library.to_numpy(groups)
            is_unset = not is_set and (groups == -1).all()
            if not (is_unset or np.array_equal(groups, np.arange(depth) // (group or depth))):
                raise UnsupportedError(
                    f"{self.key(suffix)} puts the columns' groups out of order, as {field} does; give a "
                    f"checkpoint that was made without {field}, or with static groups"
                )


def _bytes(words: Array) -> Array:
    """Those of int32 words, along the last axis. Nibble j of a word is then element j."""
    return retyped(rows_of(words).flat(words), "uint8").reshape(*words.shape[:-1], 4 * words.shape[-1])


def _nibbles(words: Array) -> Array:
    pairs = _bytes(words)
    codes = rows_of(words).empty((*pairs.shape[:-1], 2 * pairs.shape[-1]), "uint8")
    codes[..., ::2], codes[..., 1::2] = pairs & 15, pairs >> 4
    return codes


def _eight_bits(layer: _Layer, block: Any, scales: str = ".weight_scale", dtype: str = _E4M3) -> _Keywords:
    """With no block, there is one scale."""
    values = layer.get(".weight", (dtype, "uint8"))
    found = layer.get(scales) if block else layer.one(scales)
    found = found[..., None] if block == (1, None) and found.ndim < values.ndim else found
    return {"values": values, "scales": found, "block": block or (None, None), "dtype": dtype}


def _e2m1(values: Array, scales: Array, group: int, tensor_scale: Array = None) -> _Keywords:
    """Groups of 32 are MXFP4's, and those of 16 NVFP4's."""
    types = {"dtype": E2M1, "scale_dtype": POWER_OF_TWO if group == 32 else _E4M3}
    return {"values": values, "scales": scales, "block": (1, group), "tensor_scale": tensor_scale, **types}


def _fp8_fields(config: _Fields) -> tuple[Any, bool]:
    """The block, and whether scales are powers of two."""
    config.choice("expert_dtype", None, "fp8")
    config.choice("fmt", None, "e4m3")
    return config.block("weight_block_size"), config.choice("scale_fmt", None, "float", "ue8m0") == "ue8m0"


def _fp8(config: _Fields, layer: _Layer) -> _Keywords:
    block, are_powers = _fp8_fields(config)
    read = _eight_bits(layer, block, ".weight_scale_inv .weight_scale")
    return (
        read | {"scale_dtype": POWER_OF_TWO} if are_powers and dtype_of(read["scales"]) == "uint8" else read
    )


def _mxfp4(_: _Fields, layer: _Layer) -> _Keywords:
    scales = layer.get("_scales .scales", ("uint8", POWER_OF_TWO))
    blocks = layer.get("_blocks .blocks", ("uint8",), (*scales.shape, 16))
    return _e2m1(blocks.reshape(*scales.shape[:-1], 16 * (0, *scales.shape)[-1]), scales, 32)


def _modelopt(config: _Fields, layer: _Layer) -> _Keywords:
    algorithm = config.choice("quant_algo", "nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")
    config.choice("has_zero_point", None, False)
    config.choice("pre_quant_scale", None, False)
    if layer.has(".pre_quant_scale"):
        raise UnsupportedError(
            f"{layer.key('.pre_quant_scale')} scales the layer's input; give a checkpoint without it"
        )
    if algorithm.startswith("fp8"):
        config.take("group_size")
        return _eight_bits(layer, None if algorithm == "fp8" else (1, None))
    group, values = config.choice("group_size", 16, default=16), layer.get(".weight", ("uint8",))
    return _e2m1(values, layer.get(".weight_scale"), group, layer.one(".weight_scale_2"))


def _awq(config: _Fields, layer: _Layer) -> _Keywords:
    config.choice("bits", 4)
    config.choice("method", None, "awq")
    config.choice("pack_dtype", None, "int32")
    config.choice("desc_act", None, False)
    config.synonyms(("version", "format", "checkpoint_format"), "gemm")
    if config.take("backend") == "llm-awq":
        config.refuse("backend", "llm-awq", "those that read the 'gemm' layout")

    def in_order(words: Array) -> Array:
        """A word holds four even columns and then four odd ones. The result has a row for each column."""
        rows, across = words.shape
        return _nibbles(words).reshape(rows, across, 2, 4).swapaxes(2, 3).reshape(rows, 8 * across).T

    words = layer.get(".qweight", ("int32",), ("K", "N / 8"))
    if (depth := words.shape[0]) % 2:
        raise InvalidProblemError(f"{layer.key('.qweight')} has {depth} rows; K must be even")
    codes, scales = in_order(words), layer.get(".scales", ROW_TYPES, ("groups", 8 * words.shape[1]))
    zeros = in_order(layer.get(".qzeros", ("int32",), (scales.shape[0], words.shape[1])))
    if not (config.choice("zero_point", True, False, default=True) or (zeros == 8).all()):
        config.refuse("zero_point", False, f"True, unless {layer.key('.qzeros')} holds only 8")
    values = rows_of(words).contiguous(codes[:, ::2] | codes[:, 1::2] << 4)
    return {
        "values": values,
        "scales": scales.T,
        "block": config.group(),
        "dtype": "uint4",
        "zero_points": zeros,
    }


def _gptq(config: _Fields, layer: _Layer) -> _Keywords:
    config.choice("bits", 4)
    config.choice("method", None, "gptq")
    config.choice("pack_dtype", None, "int32")
    config.choice("is_marlin_format", None, False)
    form, block = config.synonyms(("checkpoint_format", "format"), "gptq", "gptq_v2"), config.group()
    words = layer.get(".qweight", ("int32",), ("K / 8", "N"))
    reorders = config.choice("desc_act", None, False, True)
    layer.require_groups_in_order(".g_idx", 8 * words.shape[0], block[1], "desc_act", bool(reorders))
    scales = layer.get(".scales", ROW_TYPES, ("groups", words.shape[1]))
    stored = layer.get(".qzeros", ("int32",), (scales.shape[0], -(-words.shape[1] // 8)))
    # The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
    zeros: Any = _nibbles(stored + 0x11111111 if form == "gptq" else stored)[:, : words.shape[1]].T
    if config.choice("sym", None, False, True):
        if not (zeros == 8).all():
            raise InvalidProblemError(
                f"sym is true, so every zero point must be 8, and {layer.key('.qzeros')} read as {form!r} "
                "has others; checkpoint_format is 'gptq' where they are stored less 1, and else 'gptq_v2'"
            )
        zeros = 8
    return {
        "values": _bytes(words.T),
        "scales": scales.T,
        "block": block,
        "dtype": "uint4",
        "zero_points": zeros,
    }


# For each format of compressed-tensors, the types and bits of its weights.
_COMPRESSED: Final = {
    "float-quantized": (("float",), (8,)),
    "int-quantized": (("int",), (8,)),
    "naive-quantized": (("float", "int"), (8,)),
    "pack-quantized": (("int",), (4, 8)),
    "nvfp4-pack-quantized": (("float",), (4,)),
    "mxfp4-pack-quantized": (("float",), (4,)),
}


def _scheme(config: _Fields, name: str) -> _Fields:
    """The group that names the layer, or else the one for every linear layer."""
    groups = config.take("config_groups")
    if not (isinstance(groups, Mapping) and groups):
        config.refuse("config_groups", groups, "a dict of one or more groups")
    schemes = {key: _Fields(group, f"config_groups.{key}.") for key, group in groups.items()}
    targets = {key: scheme.take("targets", []) for key, scheme in schemes.items()}

    def names_it(target: Any) -> bool:
        return target == name or (str(target).startswith("re:") and bool(re.match(target[3:], name)))

    found = [key for key in groups if any(map(names_it, targets[key]))]
    found = found or [key for key in groups if "Linear" in targets[key] or len(groups) == 1]
    if len(found) != 1:
        raise InvalidProblemError(f"{len(found)} of the config_groups have it among their targets; one must")
    return schemes[found[0]]


def _compressed(config: _Fields, layer: _Layer) -> _Keywords:
    _Fields(config.take("sparsity_config", {}), "sparsity_config.").choice("format", None, "dense")
    scheme = _scheme(config, layer.name)
    form = scheme.choice("format", *_COMPRESSED, default=config.take("format"))
    weights, (kinds, sizes) = _Fields(scheme.take("weights"), "weights."), _COMPRESSED[form]
    scheme.finish("input_activations output_activations")
    kind, bits = weights.choice("type", *kinds, default="int"), weights.choice("num_bits", *sizes, default=8)
    is_symmetric = weights.choice("symmetric", True, *[False] * (kind == "int"), default=True)
    reorders = weights.choice("actorder", None, False, "weight", "static", True, "group", "dynamic")
    weights.choice("dynamic", None, False)
    strategy = weights.choice("strategy", "tensor", "channel", "group", "tensor_group", "block")
    block = weights.group() if "group" in strategy else (1, None) if strategy == "channel" else None
    if strategy == "block" and not (block := weights.block("block_structure")):
        weights.refuse("block_structure", None, "two positive integers")
    weights.finish("group_size scale_dtype zp_dtype observer observer_kwargs")

    if form == "pack-quantized":
        read = _packed_integers(layer, block, bits, is_symmetric)
    elif bits == 8:
        read = _eight_bits(layer, block, dtype=_E4M3 if kind == "float" else "int8")
        if not is_symmetric:
            read["zero_points"] = (layer.get if block else layer.one)(".weight_zero_point", ("int8",))
    else:
        if block != (1, group := 16 if form.startswith("nv") else 32):
            weights.refuse("group_size", block and block[1], f"{group} for {form}")
        divisor = layer.one(".weight_global_scale") if group == 16 else None
        factor = None if divisor is None else 1 / rows_of(divisor).cast(divisor, "float32")[None]
        read = _e2m1(layer.get(".weight_packed", ("uint8",)), layer.get(".weight_scale"), group, factor)
    depth = read["shape"][-1] if "shape" in read else (0, *read["values"].shape)[-1] * 8 // bits
    is_set = reorders in (True, "group", "dynamic")
    layer.require_groups_in_order(".weight_g_idx", depth, read["block"][1], "actorder", is_set)
    return read


def _packed_integers(layer: _Layer, block: Any, bits: int, is_symmetric: bool) -> _Keywords:
    count, depth = shape = layer.get(".weight_shape", ("int32", "int64"), (2,)).tolist()
    words = layer.get(".weight_packed", ("int32",), (count, -(-depth * bits // 32)))
    scales = layer.get(".weight_scale", ROW_TYPES, ("N", "groups")) if block else layer.one(".weight_scale")
    zeros: Any = 2 ** (bits - 1)
    if not is_symmetric:
        stored = layer.get(".weight_zero_point", ("int32",), (-(-count * bits // 32), "groups"))
        zeros = (_nibbles if bits == 4 else _bytes)(stored.T)[:, :count].T
    block = block or (None, None)
    return {
        "values": _bytes(words)[:, : -(-depth * bits // 8)],
        "scales": scales,
        "block": block,
        "dtype": f"uint{bits}",
        "zero_points": zeros,
        "shape": shape,
    }


class _Method(NamedTuple):
    read: Callable[[_Fields, _Layer], _Keywords]
    harmless: str  # Fields that say how it was made, what else is quantised, or how another library runs it.


_SELECTING: Final = """
    modules_to_not_convert modules_to_convert modules_in_block_to_quantize ignore ignored_layers
    exclude_modules dequantize kv_cache_scheme kv_cache_quant_algo
"""
_CALIBRATING: Final = """
    tokenizer dataset damp_percent damp_auto_increment true_sequential static_groups act_group_aware meta
    backend model_seqlen block_name_to_quantize module_name_preceding_first_block batch_size pad_token_id
    lm_head max_input_length cache_block_outputs model_name_or_path model_file_base_name use_cuda_fp16
    use_exllama disable_exllama exllama_config
"""
METHODS: Final = {
    "fp8": _Method(_fp8, "activation_scheme act_per_tensor weight_per_tensor"),
    "fbgemm_fp8": _Method(lambda _, layer: _eight_bits(layer, (1, None)), "activation_scale_ub"),
    "mxfp4": _Method(_mxfp4, ""),
    "modelopt": _Method(_modelopt, "config_groups producer"),
    "compressed-tensors": _Method(
        _compressed,
        "version quantization_status global_compression_ratio run_compressed use_optimized_inference",
    ),
    "awq": _Method(_awq, f"{_CALIBRATING} sym do_fuse fuse_max_seq_len modules_to_fuse"),
    "gptq": _Method(_gptq, _CALIBRATING),
}


def check_fields(config: Any) -> None:
    """For a checkpoint whose tensors another library reads, as MXFP4 or else as fp8."""
    fields = _Fields(config)
    if (method := "mxfp4" if fields.take("quant_method") == "mxfp4" else "fp8") == "fp8":
        _fp8_fields(fields)
    fields.finish(f"{METHODS[method].harmless} {_SELECTING}")


def read(tensors: Any, name: Any, config: Any) -> _Keywords:
    if not (isinstance(tensors, Mapping) and isinstance(name, str)):
        raise InvalidProblemError("give a dict of tensors, and the layer's name as a string")
    fields = _Fields(config)
    method = METHODS[fields.choice("quant_method", *METHODS)]
    keywords = method.read(fields, _Layer(tensors, name))
    fields.finish(f"{method.harmless} {_SELECTING}")
    return keywords
