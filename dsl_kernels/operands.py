"""The arrays of a product, a row for each. Does not import the DSL.

Checks, cache keys, the order of addresses, a list's records, the formula, the PyTorch schema and the
gradients all follow from this table.
"""

import struct
from collections import namedtuple
from collections.abc import Callable
from typing import Any, Final, Literal, NamedTuple

from dsl_kernels.elements import BYTE_INTEGERS, COMPLEX, ELEMENTS, FLOATS


class Row(NamedTuple):
    name: str
    axes: str  # Those of the product, among m, n and k, along which it varies.
    # Its place in the formula, which decides its gradient. A number may stand for a factor, beta
    # or an extra.
    role: Literal["matrix", "result", "factor", "addend", "beta", "index", "extra", "part", "training"]
    dtypes: Callable[[str], frozenset[str]]  # Those that it may have, given the type of a.
    takes_beta: bool = False
    stacks_when_ragged: bool = False  # It may have a group axis even if its own axis is the ragged one.


def _multiplied(_: str) -> frozenset[str]:
    return frozenset(name for name, element in ELEMENTS.items() if element.accumulator)


def _stored(a: str) -> frozenset[str]:
    return COMPLEX if a in COMPLEX else FLOATS | BYTE_INTEGERS | {"int32"}


def _added(a: str) -> frozenset[str]:
    return FLOATS | (COMPLEX if a in COMPLEX else {ELEMENTS[a].accumulator})


def _scaling(a: str) -> frozenset[str]:
    return frozenset(ELEMENTS) if a in COMPLEX else frozenset(ELEMENTS) - COMPLEX


def _real(_: str) -> frozenset[str]:
    return frozenset(ELEMENTS) - COMPLEX


def _only(dtype: str) -> Callable[[str], frozenset[str]]:
    return lambda _: frozenset({dtype})


EXTRAS: Final = ("extra0", "extra1", "extra2", "extra3")  # What a traced activation reads besides.

_USUAL: Final = (
    Row("a", "mk", "matrix", _multiplied),
    Row("b", "kn", "matrix", _multiplied),
    Row("out", "mn", "result", _stored),
    Row("c", "mn", "addend", _added, takes_beta=True),
    Row("bias", "n", "addend", _added),
    Row("alpha", "n", "factor", _scaling, stacks_when_ragged=True),
    Row("row_scale", "m", "factor", _scaling),
    Row("beta", "", "beta", _scaling),  # In place of the number, where the device holds it.
    # For layers: place t along a's ragged axis is the array's place index[t], which is not checked.
    Row("index", "m", "index", _only("int32")),
    *(Row(name, "mn", "extra", _real) for name in EXTRAS),
    # For layers too, which see to it that the results overlap nothing, except that `wide_out` may be `kept`.
    # The first two have the shape of an activation's input: see `formula.backward_of`.
    Row("kept", "mn", "training", _real),
    Row("wide_out", "mn", "training", _real),  # That input, or with `kept` its gradient.
    Row("dots", "mn", "training", _only("float32")),  # The last result, summed over each DOT_COLUMNS.
    # With these, the bytes of `out` are the result's codes in `quantized.specs.TOKEN_FORMAT`.
    Row("out_scales", "mn", "part", _only("float32")),
)
DOT_COLUMNS: Final = 64
WIDE: Final = ("kept", "wide_out")
FURTHER_RESULTS: Final = ("wide_out", "dots", "out_scales")
FOR_LAYERS: Final = frozenset({"index", *WIDE, *FURTHER_RESULTS})

OPERANDS: Final = tuple(row.name for row in _USUAL)  # In the order in which their addresses are passed.

# The arrays of a quantised a or b, besides its values. Only a call that has such an operand has their slots,
# which follow the others. A list never has.
PARTS: Final = ("scales", "zero_points", "tensor_scale")
_RARE: Final = tuple(
    Row(f"{matrix.name}_{part}", matrix.axes, "part", _scaling) for matrix in _USUAL[:2] for part in PARTS
)
RARE: Final = tuple(row.name for row in _RARE)
ARRAYS_OF: Final = {name: (name, *(f"{name}_{part}" for part in PARTS)) for name in "ab"}

ROWS: Final = (*_USUAL, *_RARE)
ROW: Final = {row.name: row for row in ROWS}
SLOT: Final = {name: slot for slot, name in enumerate(ROW)}
A, B, OUT, C, BETA, SLOTS = SLOT["a"], SLOT["b"], SLOT["out"], SLOT["c"], SLOT["beta"], len(OPERANDS)
FACTORS, ADDENDS = (tuple(row.name for row in ROWS if row.role == role) for role in ("factor", "addend"))
TERMS: Final = tuple(name for name in OPERANDS if name in FACTORS + ADDENDS)
SCALES: Final = (*FACTORS, "beta")  # Each is an array or a number.
MAY_BE_NUMBERS: Final = (*SCALES, *EXTRAS)
RESULT_SHAPED: Final = ("out", *EXTRAS)  # Behind a gate they have half of the product's columns.
IN_EPILOGUE: Final = (*TERMS, "beta", *EXTRAS)
IN_FORMULA: Final = frozenset({"a", "b", "out", *IN_EPILOGUE})  # What evaluating the formula serves.


def number_as_address(number: float) -> int:
    """An extra that is a number travels in place of its address, as the bits of a float64."""
    return struct.unpack("q", struct.pack("d", number))[0]


def address_as_number(address: int) -> float:
    return struct.unpack("d", struct.pack("q", address))[0]


def per_operand(name: str, default: Any, module: str) -> Any:
    """A named tuple with a field like `default` for each operand, which a kernel can take as an argument."""
    record = namedtuple(name, OPERANDS, defaults=[default] * SLOTS, module=module)  # type: ignore[misc]
    record.__annotations__ = dict.fromkeys(OPERANDS, type(default))
    return record


Addresses = per_operand("Addresses", 0, __name__)
