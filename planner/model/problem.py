"""The canonical description of a product: all that a backend needs to know, less addresses and scalars."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from itertools import compress
from math import prod
from typing import Any, Final

from dsl_kernels.elements import COMPLEX, ELEMENTS, ITEMSIZE, exact_integer_depth
from dsl_kernels.formula import ACTIVATIONS, wide_gate
from dsl_kernels.operands import (
    ADDENDS,
    DOT_COLUMNS,
    EXTRAS,
    FACTORS,
    FURTHER_RESULTS,
    IN_EPILOGUE,
    OPERANDS,
    OUT,
    RARE,
    RESULT_SHAPED,
    ROW,
    SLOT,
    SLOTS,
    WIDE,
)
from dsl_kernels.quantized.formats import WHOLE, Format
from dsl_kernels.quantized.specs import TOKEN_BLOCK
from planner.model.layouts import FULL_ALIGNMENT, Layout

MAX_EXTENT: Final = 2**31 - 1
MAX_GROUPS: Final = 2**20
_READ: Final = frozenset({*IN_EPILOGUE, "kept"})


class Form(Enum):
    DENSE = "dense"
    RAGGED_ROWS = "ragged rows"
    RAGGED_SUM = "ragged sum"
    RAGGED_COLUMNS = "ragged columns"
    LIST = "list"
    PADDED = "padded"  # Stacks of matrices, of each of which `sizes` names a corner.

    __hash__ = object.__hash__  # An enum's own is written in Python.


RAGGED_AXES: Final = {Form.RAGGED_ROWS: "m", Form.RAGGED_SUM: "k", Form.RAGGED_COLUMNS: "n"}


@cache
def matrix_axes(name: str) -> str:
    """Those of an operand's rows and columns."""
    return ROW[name].axes if ROW[name].role in ("matrix", "part") else "mn"


def training_columns(name: str, out_n: int, activation: str | None) -> int:
    """Those of an array whose role is "training"."""
    return out_n * (2 if wide_gate(activation) else 1) if name in WIDE else -(-out_n // DOT_COLUMNS)


def multiplied_type(a: Any, b: Any, formats: Sequence[Any]) -> Any:
    """What a quantised operand stands for: the other's type, or bfloat16 if that is quantised too."""
    return "bfloat16" if all(formats) else b if formats[0] else a


@dataclass(frozen=True, slots=True)
class Operand:
    """One array, seen as a stack of matrices.

    `strides` counts elements over (*batch axes or the group axis, row, column). A stride is 0 on an axis that
    is broadcast or has size 1, and throughout an empty array; it may be negative. `alignment` is the largest
    power of two, up to 16, that divides the address of the first element.
    """

    dtype: str
    strides: tuple[int, ...]
    alignment: int = FULL_ALIGNMENT

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def batch_stride(self) -> int:
        """The step between groups, or along the innermost batch axis."""
        return self.strides[-3]

    @property
    def row_stride(self) -> int:
        return self.strides[-2]

    @property
    def column_stride(self) -> int:
        return self.strides[-1]

    def transposed(self) -> Operand:
        return replace(self, strides=(*self.strides[:-2], self.column_stride, self.row_stride))


@dataclass(frozen=True, slots=True)
class Offsets:
    """Contiguous group boundaries: G running totals if `ends`, else G + 1 boundaries.

    Those that the caller holds on the host are checked by the plan and become G + 1 int32 values.
    With `sizes` it is that many numbers for each group instead: its rows, or its m, n and k.
    """

    dtype: str
    ends: bool
    on_host: bool
    sizes: int = 0
    is_padded: bool = False  # of ragged rows: each group starts its own equal share of them
    depth: int = 0  # of the padded form: the most that a k may be, even where a zero alpha leaves no terms


@dataclass(frozen=True, slots=True)
class Problem:
    """A product and its formula.

    `a` is m x k, `b` k x n and `out` and the extras m x out_n. The others are m x n, by way of zero strides.
    `batch` has at least one axis, and more only where axes do not merge; grouped forms have (1,), and their
    operands' first stride steps between groups.

    A list holds its products, dense, unbatched and not empty, in `members`. Its own m, n and k are the
    largest of theirs, and each of its operands is the first that a member has, for the sake of its type:
    members agree in types, though some may lack an operand that others have.
    """

    form: Form
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    out: Operand
    others: tuple[Operand | None, ...]  # the rest of OPERANDS; c is also None when beta is 0
    batch: tuple[int, ...] = (1,)
    groups: int = 1
    offsets: Offsets | None = None
    activation: str | None = None  # its extras that are no operands are numbers
    precision: str = "strict"  # "tf32" only with float32 operands, "normwise" with no narrower ones
    unit_alpha: bool = True  # the scalar alpha is 1
    zero_alpha: bool = False
    unit_beta: bool = True  # beta is the number 1, or there is no c
    may_be_in_place: bool = False  # `out` was given, and c has its layout: most likely they are one
    must_fit: bool = False  # a value may pass the result's int32, which nobody named: that is an error
    members: tuple[Problem, ...] = ()
    # Both are empty unless a or b is quantised. Its own record is then that of its stored values.
    formats: tuple[Format | None, ...] = ()  # of a and b
    rare: tuple[Operand | None, ...] = ()  # in the order of RARE
    batch_invariant: bool = False  # a row's bits may depend on no other row, nor on their number
    # The rest are for dense products.
    triangle: str | None = None  # "lower" or "upper": no other element of `out` is wanted
    may_spill: bool = False  # those others may be overwritten, with anything
    conjugated: str = ""  # which of a complex a and b: "a", "b" or "ab"
    symmetric: bool = False  # b is a's transpose, in the same memory or a copy of it

    @property
    def is_hermitian(self) -> bool:
        return self.symmetric and len(self.conjugated) == 1

    @property
    def is_padded(self) -> bool:
        return self.form is Form.PADDED or bool(self.offsets and self.offsets.is_padded)

    @property
    def structure(self) -> list[str]:
        """In words."""
        words = [f"{self.triangle} triangle"] * bool(self.triangle)
        if self.offsets and self.offsets.sizes:
            words.append(
                "sizes" + " of m, n and k" * (self.offsets.sizes > 1) + " in padding" * self.offsets.is_padded
            )
        words += [f"{name} conjugated" for name in self.conjugated]
        return words + ["Hermitian" if self.is_hermitian else "symmetric"] * self.symmetric

    @property
    def wanted_share(self) -> float:
        """Of the result's elements."""
        if not self.triangle:
            return 1
        side, longer = min(self.m, self.n), self.m if self.triangle == "lower" else self.n
        return side * (longer - (side - 1) / 2) / (self.m * self.n)

    @property
    def gate(self) -> str | None:
        return ACTIVATIONS[self.activation].gate

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation].gate is not None

    @property
    def out_n(self) -> int:
        return self.n // 2 if self.gated else self.n

    @property
    def batch_count(self) -> int:
        return prod(self.batch)

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """In the order of their slots."""
        return (self.a, self.b, self.out, *self.others, *self.rare)

    def __getitem__(self, name: str) -> Any:
        if (slot := SLOT[name]) <= OUT:
            return getattr(self, name)
        if slot < SLOTS:
            return self.others[slot - OUT - 1]
        return self.rare[slot - SLOTS] if self.rare else None

    @property
    def present(self) -> dict[str, Operand]:
        return {name: operand for name, operand in zip(ROW, self.operands, strict=False) if operand}

    @property
    def terms(self) -> tuple[tuple[str, str], ...]:
        """The name and type of each array that the epilogue reads."""
        if not any(self.others):
            return ()
        return tuple((name, operand.dtype) for name, operand in self.present.items() if name in _READ)

    @property
    def written(self) -> tuple[str, ...]:
        """The results besides `out`."""
        return tuple(name for name in FURTHER_RESULTS if self[name])

    @property
    def vectors(self) -> tuple[tuple[str, str], ...]:
        """Each extra that is the same along the rows or the columns, with the other of m and n."""
        found = []
        for name in filter(self.__getitem__, EXTRAS if any(self.others) else ()):
            strides = [member[name].strides for member in self.members or (self,)]
            down, across = (any(each[axis] for each in strides) for axis in (-2, -1))
            found += [] if down and across else [(name, "m" if down else "n")]
        return tuple(found)

    def with_operands(self, operands: Mapping[str, Operand | None], **changes: Any) -> Problem:
        """With these operands and no others."""
        a, b, out, *others = map(operands.get, OPERANDS)
        if self.rare:
            changes = {"rare": tuple(map(operands.get, RARE)), **changes}
        return replace(self, **{"a": a, "b": b, "out": out, "others": tuple(others), **changes})

    def mapped(self, change: Callable[[Operand], Operand], **changes: Any) -> Problem:
        return self.with_operands(
            {name: change(operand) for name, operand in self.present.items()}, **changes
        )

    @property
    def scaled(self) -> bool:
        """Whether the product or c is multiplied by anything but 1."""
        return not (self.unit_alpha and self.unit_beta) or any(self[name] for name in FACTORS)

    @property
    def accumulator(self) -> str:
        """The narrowest type in which a route may sum."""
        return ELEMENTS[self.multiplied].accumulator

    @property
    def multiplied(self) -> str:
        """The type of a, or the one that a quantised a stands for."""
        return multiplied_type(self.a.dtype, self.b.dtype, self.formats) if self.formats else self.a.dtype

    def block_of(self, name: str) -> tuple[int, int]:
        """A quantised a's or b's extent along m or n, and along k."""
        format = self.format_of(name)
        assert format
        lines, terms = format.block if name == "a" else format.block[::-1]
        return lines, WHOLE if terms >= self.k else terms

    def format_of(self, name: str) -> Format | None:
        """That of the quantised operand which this one is, or is a part of."""
        is_part = name in ("a", "b") or name in RARE
        return self.formats[SLOT[name[0]]] if self.formats and is_part else None

    @property
    def is_too_deep(self) -> bool:
        """Whether an int32 sum of its terms could overflow."""
        return self.accumulator == "int32" and self.k > exact_integer_depth(self.a.dtype, self.b.dtype)

    @property
    def epilogue_dtype(self) -> str:
        """The type of the epilogue's arithmetic, the same on every route."""
        addends = {dtype for name, dtype in self.terms if name in ADDENDS}
        if self.accumulator in COMPLEX:
            return "complex128" if "complex128" in (self.accumulator, self.out.dtype) else "complex64"
        if self.out.dtype == "int32":
            linear = not self.scaled and ACTIVATIONS[self.activation].selects
            return "int64" if linear and self.accumulator == "int32" and addends <= {"int32"} else "float64"
        return "float64" if "float64" in (self.accumulator, self.out.dtype) else "float32"

    @property
    def flops(self) -> int:
        """Real operations, were every row, column or term of a ragged axis owned by a group."""
        if self.form is Form.LIST:
            return sum(member.flops for member in self.members)
        count = self.groups if self.form is Form.PADDED else self.batch_count
        return (8 if self.a.dtype in COMPLEX else 2) * count * self.m * self.n * self.k

    @property
    def ragged_extent(self) -> int:
        """T, of a form that has one, or else M."""
        return getattr(self, RAGGED_AXES.get(self.form, "m"))

    @property
    def gathered_rows(self) -> tuple[int, int, Operand]:
        """With an index: how many it names, their length, and the array whose rows they are."""
        if self.form is Form.RAGGED_SUM:
            return self.k, self.m, self.a.transposed()
        return self.m, self.k, self.a

    def with_ragged_extent(self, extent: int) -> Problem:
        change: dict[str, Any] = {RAGGED_AXES.get(self.form, "m"): extent}
        return replace(self, **change)

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The extents that go with the strides of the operand called `name`."""
        sizes = {"m": self.m, "k": self.k, "n": self.out_n if name in RESULT_SHAPED else self.n}
        if ROW[name].role == "training":
            sizes["n"] = training_columns(name, self.out_n, self.activation)
        if name == "out_scales":
            sizes["n"] = -(-self.out_n // TOKEN_BLOCK)
        stack = self.batch if self.form is Form.DENSE else (self.groups if self[name].batch_stride else 1,)
        rows, columns = map(sizes.__getitem__, matrix_axes(name))
        if self.formats and (format := self.format_of(name)):
            return (*stack, *format.extents(name[2:] or "values", rows, columns))
        return (*stack, rows, columns)

    def layout_of(self, name: str) -> Layout:
        return Layout(self[name].dtype, self.shape_of(name), self[name].strides, self[name].alignment)

    def bytes_of(self, name: str) -> int:
        """The size of the distinct elements of the operand called `name`; 0 if there is none."""
        if self.form is Form.LIST:
            return sum(member.bytes_of(name) for member in self.members)
        operand: Operand | None = self[name]
        if operand is None:
            return 0
        shape = self.shape_of(name)
        return 0 if 0 in shape else operand.itemsize * prod(compress(shape, operand.strides))


def list_of(members: Sequence[Problem]) -> Problem:
    columns = zip(*(member.operands for member in members), strict=True)
    return members[0].with_operands(
        {name: next(filter(None, column), None) for name, column in zip(OPERANDS, columns, strict=True)},
        form=Form.LIST,
        m=max(member.m for member in members),
        n=max(member.n for member in members),
        k=max(member.k for member in members),
        groups=len(members),
        unit_alpha=all(member.unit_alpha for member in members),
        unit_beta=all(member.unit_beta for member in members),
        must_fit=any(member.must_fit for member in members),
        members=tuple(members),
    )
