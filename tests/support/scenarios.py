"""Seeded calls for every pair of features: type, layout, alignment, size, batch, form and epilogue."""

import math
import random
import zlib
from itertools import combinations, product
from types import SimpleNamespace

import numpy as np

from tests.support import reference
from tests.support.arrays import Layout
from tests.support.calls import Call
from tests.support.elements import FP8, Values

# name: (a, b, precision)
TYPES = {
    "f16": ("float16", "float16", None),
    "bf16": ("bfloat16", "bfloat16", None),
    "f32": ("float32", "float32", None),
    "tf32": ("float32", "float32", "tf32"),
    "f64": ("float64", "float64", None),
    "s8": ("int8", "int8", None),
    "u8s8": ("uint8", "int8", None),
    "e4m3": ("float8_e4m3fn", "float8_e4m3fn", None),
    "e5m2e4m3": ("float8_e5m2", "float8_e4m3fn", None),
}

# name: (m, n, k). Sides are no multiples of a tile, and n is even for the sake of gates.
SIZES = {
    "tiny": (3, 6, 5),
    "row": (1, 272, 528),
    "odd": (131, 202, 69),
    "tiles": (400, 528, 208),
    "deep": (24, 48, 4112),
}

GROUP_SIZES = {
    "gaps": [0, 64, 0, 8, 17, 0],
    "uneven": [1, 63, 130, 257],
    "one": [200],
    "crowd": [(group * 7) % 5 for group in range(70)],
}

_SHARED = {
    "types": list(TYPES),
    "orders": ["rc", "rr", "cr", "cc"],
    "out_order": ["r", "c"],
    "spacing": ["compact", "padded", "shifted", "strided", "reversed"],
    "result": ["default", "float32", "half", "byte"],
    "c": ["none", "full", "row", "out"],
    "bias": ["none", "shared", "each"],
    "scale": ["none", "number", "vector", "each"],
    "library": ["cupy", "torch"],
}
DENSE = {
    **_SHARED,
    "size": list(SIZES),
    "batch": ["none", "both", "shared_b", "crossed"],
    "activation": [None, *reference.ACTIVATIONS, *reference.GATES],
}
GROUPED = {
    **_SHARED,
    "form": ["rows", "sum", "columns", "list"],
    "groups": list(GROUP_SIZES),
    "size": ["tiny", "odd", "tiles"],
    "boundaries": ["offsets32", "ends32", "offsets64", "ends64", "host"],
    "activation": [None, "relu", "gelu_tanh", *reference.GATES],
}


class Scenario(SimpleNamespace):
    def __str__(self):
        return "-".join(str(value) for value in vars(self).values())

    @property
    def seed(self):
        return zlib.crc32(str(self).encode())


def _possible(chosen):
    """Whether these levels, of some of the factors, can meet in one call."""
    get = chosen.get
    gated = get("activation") in reference.GATES
    needs_torch = get("types") in ("e4m3", "e5m2e4m3") or (
        get("result") == "byte" and get("types") not in (None, "s8", "u8s8")
    )
    return not (
        (gated and (get("form") == "columns" or get("c") == "out"))
        or (needs_torch and get("library") == "cupy")
        or (get("spacing") == "reversed" and (needs_torch or get("library") == "torch"))
    )


def all_pairs(factors, seed=0):
    """A greedy covering array: every possible pair of levels is in some scenario."""
    shuffler = random.Random(seed)
    levels = {name: [(name, level) for level in each] for name, each in factors.items()}
    pairs = (pair for one, other in combinations(levels.values(), 2) for pair in product(one, other))
    wanted = dict.fromkeys(frozenset(pair) for pair in pairs if _possible(dict(pair)))

    def complete(pair):
        chosen = dict(pair)
        for name in shuffler.sample(list(factors), len(factors)):
            options = [item for item in levels[name] if _possible(chosen | dict([item]))]
            if name in chosen or not options:
                continue
            shuffler.shuffle(options)
            gains = [sum(frozenset((item, held)) in wanted for held in chosen.items()) for item in options]
            chosen.update([options[gains.index(max(gains))]])
        return chosen, [pair for pair in map(frozenset, combinations(chosen.items(), 2)) if pair in wanted]

    scenarios = []
    while wanted:
        # Pairs of the factors with the most levels are the hardest to fit in, so they lead.
        first = max(wanted, key=lambda pair: math.prod(len(factors[name]) for name, _ in pair))
        tries = []
        while len(tries) < 3:
            chosen, covered = complete(first)
            tries += [(chosen, covered)] * (len(chosen) == len(factors))
        chosen, covered = max(tries, key=lambda attempt: len(attempt[1]))
        for pair in covered:
            del wanted[pair]
        scenarios.append(Scenario(**{name: chosen[name] for name in factors}))
    return scenarios


def _out_dtype(scenario, a_type):
    integers = a_type.endswith("int8")
    half = "float16" if a_type == "bfloat16" or a_type in FP8 else "bfloat16"
    byte = a_type if integers or a_type in FP8 else FP8[scenario.seed % 2]
    return {"default": None, "float32": "float32", "half": half, "byte": byte}[scenario.result]


def _epilogue(scenario, values, shape, depth, entries):
    """The keywords for a product of `shape`. `entries` is (G,) if bias and alpha can have a row for each."""
    a_type, _, precision = TYPES[scenario.types]
    integers = a_type.endswith("int8")
    *_, m, n = shape
    keywords = {
        "activation": scenario.activation,
        "precision": precision,
        "out_dtype": _out_dtype(scenario, a_type),
    }
    result = reference.result_dtype(values.random((), a_type), keywords["out_dtype"]).name
    addend = values.generator.choice(["int32" if integers else "float32", "bfloat16", "float16", "float64"])
    # Brings the product to where activations bend and bytes do not saturate.
    unit = (
        (30 if result.endswith(("int8", "int32")) else 2)
        / math.sqrt(max(depth, 1))
        / (8000 if integers else 1)
    )
    if scenario.scale == "number":
        keywords["alpha"] = -unit
    elif scenario.scale != "none":
        keywords["alpha"] = values.scales((*entries, n) if scenario.scale == "each" else (n,), unit)
        if getattr(scenario, "form", None) != "list":
            keywords["row_scale"] = values.scales((m,))
    if scenario.c != "none":
        c_type = result if scenario.c == "out" and not result.endswith("int8") else str(addend)
        keywords["c"] = values.random((n,) if scenario.c == "row" else shape, c_type)
        keywords["beta"] = 1.0 if scenario.scale == "none" else -0.75
    if scenario.bias != "none":
        keywords["bias"] = values.random((*entries, n) if scenario.bias == "each" else (n,), str(addend))
    return keywords


def _dense(scenario, values):
    (m, n, k), (a_type, b_type, _) = SIZES[scenario.size], TYPES[scenario.types]
    a_batch, b_batch = {
        "none": ((), ()),
        "both": ((3,), (3,)),
        "shared_b": ((2,), ()),
        "crossed": ((2, 1), (2,)),
    }[scenario.batch]
    batch = np.broadcast_shapes(a_batch, b_batch)
    operands = {"a": values.random((*a_batch, m, k), a_type), "b": values.random((*b_batch, k, n), b_type)}
    return operands | _epilogue(scenario, values, (*batch, m, n), k, batch if len(batch) == 1 else ())


def _listed(scenario, values):
    (_, n, k), (a_type, b_type, _) = SIZES[scenario.size], TYPES[scenario.types]
    members = []
    for index, m in enumerate(GROUP_SIZES[scenario.groups][:40]):
        own_n, own_k = n + 16 * (index % 3), 0 if index == 4 else k + 16 * (index % 2)
        operands = {"a": values.random((m, own_k), a_type), "b": values.random((own_k, own_n), b_type)}
        # The same seed gives every member the same type of addend.
        members.append(operands | _epilogue(scenario, Values(scenario.seed), (m, own_n), own_k, ()))
    shared = ("activation", "precision", "out_dtype")
    return {
        name: first if name in shared else [each[name] for each in members]
        for name, first in members[0].items()
    }


def _ragged(scenario, values):
    (m, n, k), (a_type, b_type, _) = SIZES[scenario.size], TYPES[scenario.types]
    sizes, kind = GROUP_SIZES[scenario.groups], scenario.boundaries
    # No group owns the last few places, nor with offsets the first few.
    edges = np.cumsum([0 if kind.startswith("ends") else 5, *sizes])
    groups, total = len(sizes), (int(edges[-1]) + 16) // 16 * 16
    if scenario.form == "sum" and groups > 8:
        m, n = min(m, 72), min(n, 80)
    a_shape, b_shape, shape, depth = {
        "rows": ((total, k), (groups, k, n), (total, n), k),
        "sum": ((m, total), (total, n), (groups, m, n), max(sizes)),
        "columns": ((groups, m, k), (k, total), (m, total), k),
    }[scenario.form]
    keywords = {"a": values.random(a_shape, a_type), "b": values.random(b_shape, b_type)}
    if kind == "host":
        keywords["offsets"] = edges.tolist()
    else:
        keywords[kind[:-2]] = edges[kind.startswith("ends") :].astype(f"int{kind[-2:]}")
    return keywords | _epilogue(
        scenario, values, shape, depth, () if scenario.form == "columns" else (groups,)
    )


def call_of(scenario, on_gpu):
    """Without a GPU, NumPy stands for CuPy and CPU tensors for CUDA ones."""
    form = getattr(scenario, "form", "dense")
    keywords = {"dense": _dense, "list": _listed}.get(form, _ragged)(scenario, Values(scenario.seed))
    orders = dict(zip(("a", "b", "out", "c"), scenario.orders + 2 * scenario.out_order, strict=True))
    layouts = {
        name: Layout({"r": "rows", "c": "columns"}[orders.get(name, "r")], scenario.spacing)
        for name in ("a", "b", "out", "c", "bias", "alpha", "row_scale")
    }
    library = scenario.library if on_gpu else {"cupy": "numpy", "torch": "torch-cpu"}[scenario.library]
    integer_bytes = scenario.result == "byte" and scenario.types in ("s8", "u8s8")
    return Call(library, layouts=layouts, in_place=scenario.c == "out" and not integer_bytes, **keywords)


DENSE_SCENARIOS = all_pairs(DENSE)
GROUPED_SCENARIOS = all_pairs(GROUPED)
