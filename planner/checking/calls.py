"""A call's arguments, and their description: all that planning needs, with no array left in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from numbers import Complex, Real
from typing import Any, Final, NamedTuple

import numpy as np

from dsl_kernels.operands import (
    ARRAYS_OF,
    BETA,
    EXTRAS,
    FACTORS,
    MAY_BE_NUMBERS,
    OPERANDS,
    OUT,
    RARE,
    ROW,
    SLOT,
    SLOTS,
    number_as_address,
)
from dsl_kernels.quantized.formats import Format
from planner import arrays
from planner.arrays import HOST_INDEX, Library
from planner.arrays.coded import Coded
from planner.arrays.modes import is_compiling
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.layouts import Layout, Spec, turned
from planner.model.problem import MAX_GROUPS

FORMATS = "formats"  # It is the first term, so that reading an unpacked call as a plain one fails at once.
BY_SIZES: Final = "sizes"  # As `Options.grouped`: `Arguments.offsets` holds the sizes of the groups.
# As the caller writes them.
NAMES: Final = tuple(f"extras[{EXTRAS.index(name)}]" if name in EXTRAS else name for name in ROW)


class Arguments(NamedTuple):
    """What may change from one call of a plan to the next."""

    a: Any
    b: Any
    out: Any
    terms: dict[str, Any]  # the other operands but beta, by name: arrays, None, or for some a number
    beta: Any = 1.0
    offsets: Any = None
    ends: Any = None

    def named(self) -> dict[str, Any]:
        return {
            "a": self.a,
            "b": self.b,
            "out": self.out,
            **self.terms,
            "beta": self.beta,
            "offsets": self.offsets,
            "ends": self.ends,
        }

    def mapped(self, change: Callable[[str, Any], Any]) -> Arguments:
        """With `change(name, value)` for each argument."""
        terms = {name: change(name, value) for name, value in self.terms.items()}
        return Arguments(
            *[
                terms if name == "terms" else change(name, value)
                for name, value in zip(self._fields, self, strict=True)
            ]
        )

    @property
    def operands(self) -> list[Any]:
        values = [*self[: OUT + 1], *map(self.terms.get, OPERANDS[OUT + 1 :])]
        values[BETA] = self.beta
        return [*values, *map(self.terms.get, RARE)] if FORMATS in self.terms else values

    def unpacked(self) -> Arguments:
        """With a quantised a or b as its values, and its other arrays and the FORMATS among the terms."""
        a, b, out, own, *others = self
        formats = a.format if isinstance(a, Coded) else None, b.format if isinstance(b, Coded) else None
        if formats == (None, None):
            return self
        terms: dict[str, Any] = {FORMATS: formats}
        for name, operand, format in (("a", a, formats[0]), ("b", b, formats[1])):
            if format:
                terms.update(zip(ARRAYS_OF[name], operand.arrays, strict=True))
        return Arguments(terms.pop("a", a), terms.pop("b", b), out, terms | own, *others)


class Options(NamedTuple):
    """What a plan fixes besides its arrays."""

    grouped: Any = False
    activation: Any = None
    out_dtype: Any = None
    precision: Any = None
    backend: Any = "auto"
    batch_invariant: Any = False
    triangle: Any = None
    conjugate: Any = None

    @property
    def writes_in_part(self) -> bool:
        """Whether some elements of `out` keep their values, and are zero in a new result."""
        return bool(self.triangle) or self.grouped == BY_SIZES


class Scalars(NamedTuple):
    """What matters to a plan about one product's numbers."""

    unit_alpha: bool
    unit_beta: bool
    zero_beta: bool
    is_complex: bool
    zero_alpha: bool
    extras: int = 0  # arrays and numbers alike


@dataclass(frozen=True)
class Call:
    layouts: tuple[Layout | None, ...]  # `width` for each product, one product after another
    scalars: tuple[Scalars, ...]
    is_list: bool
    offsets: Layout | None
    ends: bool
    offsets_on_host: bool
    library: Library | None  # None when every array is a Spec
    device: int | None
    has_lazy: bool  # some array is conjugated or negated without its memory showing it, and is copied
    formats: tuple[Format | None, ...] = ()  # of a and b, if either is quantised
    lazily_conjugated: str = ""  # those of a and b which are not copied for that
    own_transpose: bool = False  # b is a's memory, transposed

    @property
    def width(self) -> int:
        """The number of slots of each product."""
        return len(ROW) if self.formats else SLOTS

    def name(self, slot: int) -> str:
        return slot_name(slot, self.is_list)


def slot_name(slot: int, is_list: bool) -> str:
    member, operand = divmod(slot, SLOTS)
    return f"{NAMES[operand]}[{member}]" if is_list else NAMES[slot]


def is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple))  # torch.compile in PyTorch 2.9 cannot trace a union


def as_number(value: Any) -> float | complex | None:
    """A scalar argument as a float or a complex; None if it is no number."""
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Complex):
        return complex(value)
    if isinstance(value, np.generic) and "float" in value.dtype.name:  # ml_dtypes' scalars
        return float(value.item())
    return None


def with_host_scales_as_numbers(arguments: Arguments, is_list: bool) -> Arguments:
    """A scale of shape () on the host is a number if `a` is of another device or library."""

    def convert(name: str, value: Any) -> Any:
        # A function that called itself would be a cycle, and hold the arrays until a collection.
        return [one(name, entry) for entry in value] if is_list and is_sequence(value) else one(name, value)

    def one(name: str, value: Any) -> Any:
        if getattr(value, "ndim", None) != 0 or not (library := arrays.find_library(value)):
            return value
        a = next(flattened([arguments.a], is_list), None)
        if not (of_a := arrays.find_library(a)) or library.describe(value, name).device != HOST_INDEX:
            return value
        is_beside_a = library is of_a and of_a.describe(a, "a").device == HOST_INDEX
        return value if is_beside_a or getattr(value, "requires_grad", False) else value.item()

    scales = {name: convert(name, x) for name, x in arguments.terms.items() if name in MAY_BE_NUMBERS}
    return arguments._replace(terms=arguments.terms | scales, beta=convert("beta", arguments.beta))


def _scalars_of(member: Arguments) -> Scalars:
    """The scalar alpha takes in every factor that is a number."""
    numbers = [as_number(member.terms.get(name)) for name in FACTORS]
    alpha, beta = prod(number for number in numbers if number is not None), as_number(member.beta)
    beta = 1.0 if beta is None else beta  # an array, or left out
    is_complex, extras = complex in (type(alpha), type(beta)), len(member.terms.keys() & EXTRAS)
    return Scalars(alpha == 1, beta == 1, beta == 0, is_complex, alpha == 0, extras)


def extra_address(name: str, value: Any) -> int:
    """For an extra that is no array."""
    if (number := as_number(value)) is None:
        raise InvalidProblemError(f"{NAMES[SLOT[name]]} mixes arrays and numbers; give a list of one kind")
    if type(number) is not float:
        raise InvalidProblemError(f"{NAMES[SLOT[name]]} is {value!r}; give a real number or an array")
    return number_as_address(number)


def check_groups(groups: int) -> None:
    if groups > MAX_GROUPS:
        raise UnsupportedError(
            f"the number of groups is {groups}, past the limit of {MAX_GROUPS}; split the call"
        )


def is_list_call(arguments: Arguments, options: Options) -> bool:
    """A list that is too long is refused here, before any of its members is looked at."""
    if is_list := options.grouped and is_sequence(arguments.a):
        check_groups(len(arguments.a))
    return is_list


def columns_of(arguments: Arguments) -> dict[str, Any]:
    """Each operand's values in a list call. One that is no list goes to all; beta, to all that have a c."""
    count = len(arguments.a)
    if arguments.offsets is not None or arguments.ends is not None:
        raise InvalidProblemError("a is a list, whose entries are the groups; leave out offsets and ends")
    named = arguments.named()
    for name, value in named.items():
        if is_sequence(value) and len(value) != count:
            raise InvalidProblemError(f"{name} has {len(value)} entries and a has {count}; they must agree")
        if not is_sequence(value) and (name == "b" or (name == "out" and value is not None)):
            raise InvalidProblemError(
                f"{name} is a {type(value).__name__}; as a is a list, it must be one too"
            )
    del named["offsets"], named["ends"]
    columns = {name: value if is_sequence(value) else [value] * count for name, value in named.items()}
    has_c = [c is not None for c in named["c"]] if is_sequence(named.get("c")) else []
    if any(has_c) and not is_sequence(arguments.beta):
        columns["beta"] = [arguments.beta if has else 1.0 for has in has_c]
    return columns


def members_of(arguments: Arguments) -> list[Arguments]:
    """The products of a list call."""
    a, b, out, *terms, beta = columns_of(arguments).values()
    by_name = [dict(zip(arguments.terms, each, strict=True)) for each in zip(*terms, strict=True)]
    return list(map(Arguments, a, b, out, by_name, beta))


def values_of(arguments: Arguments, is_list: bool) -> list[Any]:
    """SLOTS for each product, and then the group boundaries."""
    if not is_list:
        return [*arguments.operands, arguments.offsets if arguments.ends is None else arguments.ends]
    values: list[Any] = [None] * (SLOTS * len(arguments.a) + 1)
    for name, column in columns_of(arguments).items():
        values[SLOT[name] : -1 : SLOTS] = column
    return values


def adopt(arguments: Arguments, is_list: bool, stream: int | None, offsets_dtype: str = "int64") -> Arguments:
    """The arguments with DLPack producers, prepared operands and Python boundaries turned into arrays."""
    arguments = arguments if is_list else arguments.unpacked()
    libraries = (arrays.find_library(value) for value in flattened(arguments.operands, is_list))
    into = next(filter(None, libraries), None)

    def convert(name: str, value: Any) -> Any:
        if name in ("offsets", "ends") and isinstance(value, list | tuple | range):
            value = boundaries_array(name, value, offsets_dtype)
        if is_list and is_sequence(value):
            return [convert(name, entry) for entry in value]
        if name == "out" and arrays.find_library(value) is None and not isinstance(value, Spec | None):
            raise InvalidProblemError(f"out is a {type(value).__name__}; give a CuPy, PyTorch or NumPy array")
        if name == "out" and value is not None and not _is_writable(value):
            raise InvalidProblemError("out is read-only; give an array that can be written")
        require_side(name, value)
        refuse_quantized(name, value)
        return arrays.adopt(value, name, into, stream)

    return with_host_scales_as_numbers(arguments.mapped(convert), is_list)


def require_side(name: str, value: Any) -> None:
    if hasattr(value, "__planner_array__") and value.side != name:
        raise InvalidProblemError(f"{name} was prepared with side={value.side!r}; it serves only as that")


def refuse_quantized(name: str, value: Any) -> None:
    if isinstance(value, Coded):
        raise UnsupportedError(
            f"{name} is or holds a Quantized, which may be a or b of a product that is no list, or a weight "
            "of moe; join a list's matrices by Quantized.stack, or pass its .dequantize(dtype)"
        )


def flattened(values: Iterable[Any], is_list: bool) -> Iterator[Any]:
    for value in values:
        yield from value if is_list and is_sequence(value) else (value,)


def _is_writable(array: Any) -> bool:
    return isinstance(array, Spec) or arrays.library_of(array).is_writable(array)


def sizes_as_offsets(a: Any, offsets: Any, ends: Any, sizes: Any) -> Any:
    """What `Arguments.offsets` holds in a call that was given sizes."""
    if offsets is not None or ends is not None:
        raise InvalidProblemError("sizes was given with offsets or ends; give only one of the three")
    if is_sequence(a):
        raise InvalidProblemError("a is a list, whose entries have sizes of their own; leave out sizes")
    if isinstance(sizes, (list, tuple, range)) and not is_compiling():
        return boundaries_array(BY_SIZES, sizes, "int64")
    return sizes


def boundaries_array(name: str, values: Any, dtype: str) -> np.ndarray:
    check_groups(len(values) - name.endswith("offsets"))
    try:
        array = np.array(values) if len(values) else np.empty(0, dtype)
    except (TypeError, ValueError):
        array = np.empty(0, object)
    if array.dtype.kind not in "iu":
        kind = "list of integers, or of triples" if name == BY_SIZES else "flat list of integers"
        raise InvalidProblemError(f"{name} holds values that are not integers; give a {kind}")
    narrowed = array.astype(dtype)
    return narrowed if np.array_equal(narrowed, array) else array


class _Describer:
    """Describes arrays one by one, and checks that they agree in device and library."""

    def __init__(self, allow_specs: bool) -> None:
        self._allow_specs = allow_specs
        self._first = ""
        self.library: Library | None = None
        self.device: int | None = None
        self.lazy: set[str] = set()

    def locate(self, name: str, array: Any) -> tuple[Layout, int | None]:
        if isinstance(array, Spec):
            if not self._allow_specs:
                raise InvalidProblemError(f"{name} is a Spec, which serves only for planning; give an array")
            return Layout.of(array.dtype, array.shape, array.strides), None
        library = arrays.library_of(array, name)
        description = library.describe(array, name)
        if library.is_lazy(array):
            self.lazy.add(name)
        return description.layout, description.device

    def operand(self, name: str, array: Any) -> Layout:
        layout, device = self.locate(name, array)
        if device is None:
            return layout
        library = arrays.library_of(array)
        if self.library is None:
            self._first, self.library, self.device = name, library, device
        self.require_device(name, device)
        if library is not self.library:
            raise InvalidProblemError(
                f"{name} is a {library.name} array and {self._first} a {self.library.name} one; convert "
                "one of them, so that all come from one library"
            )
        return layout

    def require_device(self, name: str, device: int) -> None:
        if self.device is not None and device != self.device:
            raise InvalidProblemError(
                f"{name} is on {place(device)} and {self._first} on {place(self.device)}; use one device"
            )


def place(device: int) -> str:
    return "the host" if device == HOST_INDEX else f"GPU {device}"


def describe(arguments: Arguments, options: Options, allow_specs: bool = False) -> Call:
    """Describe arguments that have been through `adopt`."""
    is_list = is_list_call(arguments, options)
    describer = _Describer(allow_specs)
    layouts: list[Layout | None] = []
    scalars = []
    for member in members_of(arguments) if is_list else [arguments]:
        for operand, value in zip(ROW, member.operands, strict=False):
            if value is None and operand not in ("a", "b"):
                layouts.append(None)
                continue
            absent = operand in MAY_BE_NUMBERS and as_number(value) is not None
            if absent and operand in EXTRAS:
                extra_address(operand, value)
            layouts.append(None if absent else describer.operand(slot_name(len(layouts), is_list), value))
        if member.out is not None and not _is_writable(member.out):
            raise InvalidProblemError("out is read-only; give an array that can be written")
        scalars.append(_scalars_of(member))

    offsets, offsets_device = None, None
    ends = arguments.ends is not None
    if options.grouped and not is_list:
        if ends == (arguments.offsets is not None):
            given = "both were" if ends else "neither was"
            raise InvalidProblemError(
                f"give offsets (G + 1 boundaries) or ends (G running totals); {given} given"
            )
        name = "ends" if ends else "offsets"
        name, given = BY_SIZES if options.grouped == BY_SIZES else name, getattr(arguments, name)
        offsets, offsets_device = describer.locate(name, given)
        if offsets_device not in (None, HOST_INDEX):
            describer.require_device(name, offsets_device)
    elif not options.grouped and (ends or arguments.offsets is not None):
        raise InvalidProblemError("offsets or ends were given to a dense plan; plan_grouped takes them")

    formats = arguments.terms.get(FORMATS, ())
    is_dense = not (options.grouped or formats)
    conjugated = [name for name in "ab" if name in describer.lazy and is_dense]
    conjugated = [name for name in conjugated if _is_conjugated(getattr(arguments, name))]
    copied = describer.lazy.difference(conjugated)
    return Call(
        layouts=tuple(layouts),
        scalars=tuple(scalars),
        is_list=is_list,
        offsets=offsets,
        ends=ends,
        offsets_on_host=HOST_INDEX in (offsets_device, describer.device),
        library=describer.library,
        device=describer.device,
        has_lazy=bool(copied),
        formats=formats,
        lazily_conjugated="".join(conjugated),
        own_transpose=is_dense and copied.isdisjoint("ab") and _is_own_transpose(arguments, *layouts[:2]),
    )


def _is_conjugated(array: Any) -> bool:
    return arrays.library_of(array).is_conjugated(array)


def _is_own_transpose(arguments: Arguments, a: Any, b: Any) -> bool:
    if a != b._replace(shape=turned(b.shape), strides=turned(b.strides)):
        return False
    first, second = (of and of.address(x) for x in arguments[:2] for of in [arrays.find_library(x)])
    return first is not None and first == second
