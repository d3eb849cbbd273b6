"""Subscripts, sublists and `axes`, read by NumPy's rules into one label for each axis."""

from collections import Counter
from collections.abc import Sequence
from string import ascii_letters
from typing import Any, Final, NamedTuple

import numpy as np

from planner.arrays.modes import agree, surely
from planner.model.errors import InvalidProblemError
from planner.ops.checks import is_integer

# A label is a letter or an integer from 0 on. The axes of an ellipsis are negative, and count from its end.
Labels = tuple[Any, ...]
ELLIPSIS: Final = "."


class Sublists(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels | None  # None if it is implicit


class Equation(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels
    sizes: dict[Any, int]


def split_arguments(first: Any, rest: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The subscripts, or the fields of Sublists, and the operands of a call in either form."""
    if isinstance(first, (str, bytes)):
        return first if isinstance(first, str) else first.decode(errors="replace"), rest
    if not rest:
        raise InvalidProblemError("give subscripts and then operands, or each operand and then its labels")
    output = None if len(rest) % 2 else _sublist(rest[-1])
    return (tuple([_sublist(each) for each in rest[::2]]), output), (first, *rest[1:-1:2])


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _sublist(given: Any) -> Labels:
    if not (_is_sequence(given) and all(each is ... or (is_integer(each) and each >= 0) for each in given)):
        raise InvalidProblemError(
            f"a list of labels is {given!r:.60}; give integers from 0 on, and at most one Ellipsis"
        )
    return tuple([ELLIPSIS if each is ... else int(each) for each in given])


def _sublists_of(text: str) -> Sublists:
    def term(part: str) -> Labels:
        if wrong := part.replace("...", "").strip(f"{ascii_letters} "):
            raise InvalidProblemError(
                f"the subscripts {text!r} have a stray {wrong[0]!r}; give letters and '...' for each "
                "operand, with commas between, and perhaps '->' and the result's"
            )
        return tuple(part.replace("...", ELLIPSIS).replace(" ", ""))

    inputs, arrow, output = text.partition("->")
    return Sublists(tuple(map(term, inputs.split(","))), term(output) if arrow else None)


def _expanded(term: Labels, hidden: int) -> Labels:
    if term.count(ELLIPSIS) > 1:
        raise InvalidProblemError(
            "one operand's labels, or the result's, have two ellipses; give at most one"
        )
    if ELLIPSIS not in term:
        return term
    at = term.index(ELLIPSIS)
    return (*term[:at], *range(-hidden, 0), *term[at + 1 :])


def _is_hidden(label: Any) -> bool:
    return isinstance(label, int) and label < 0


def equation_of(subscripts: str | Sublists, shapes: Sequence[Sequence[int]]) -> Equation:
    terms, output = _sublists_of(subscripts) if isinstance(subscripts, str) else subscripts
    if len(terms) != len(shapes):
        raise InvalidProblemError(
            f"the subscripts are for {len(terms)} operands, and {len(shapes)} were given"
        )
    inputs: list[Labels] = []
    sizes: dict[Any, int] = {}
    for number, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        inputs.append(labels := _expanded(term, len(shape) - len(term) + 1))
        if len(labels) != len(shape):
            raise InvalidProblemError(
                f"operand {number} has shape {tuple(shape)} and {len(labels)} labels; give one for each axis"
            )
        for label, size in zip(labels, shape, strict=True):
            name = "an axis of '...'" if _is_hidden(label) else f"label {label!r}"
            if not agree(size, shape[labels.index(label)]):
                raise InvalidProblemError(
                    f"operand {number} has shape {tuple(shape)} and repeats {name}; those axes must be equal"
                )
            if surely(sizes.setdefault(label, size) == 1):
                sizes[label] = size
            elif not (surely(size == 1) or agree(size, sizes[label])):
                raise InvalidProblemError(
                    f"{name} has size {size} in operand {number} and {sizes[label]} before it; they must "
                    "agree, or one be 1"
                )
    return Equation(tuple(inputs), _output(inputs, output), sizes)


def _output(inputs: list[Labels], given: Labels | None) -> Labels:
    counts = Counter(label for labels in inputs for label in labels)
    hidden = sum(map(_is_hidden, counts))
    if given is None:
        once = [label for label, count in counts.items() if count == 1 and not _is_hidden(label)]
        return (*range(-hidden, 0), *sorted(once))
    if hidden and ELLIPSIS not in given:
        raise InvalidProblemError("the operands' ellipsis stands for some axes; give the result one too")
    for label in (output := _expanded(given, hidden)):
        if label not in counts or output.count(label) > 1:
            raise InvalidProblemError(
                f"the result's label {label!r} must occur once there, and also in an operand"
            )
    return output


def typical(size: Any) -> int:
    """What to decide by, where a size may be a tracer's symbol."""
    return size if type(size) is int else 1021


def summed_axes(axes: Any) -> int | tuple[Labels, Labels]:
    """`tensordot`'s argument, in a form that can be hashed."""
    if is_integer(axes) and axes >= 0:
        return int(axes)
    if _is_sequence(axes) and len(axes) == 2:
        sides = [side if _is_sequence(side) else [side] for side in axes]
        if len(sides[0]) == len(sides[1]) and all(is_integer(axis) for side in sides for axis in side):
            return tuple([int(axis) for axis in sides[0]]), tuple([int(axis) for axis in sides[1]])
    raise InvalidProblemError(f"axes is {axes!r}; give a count from 0 on, or two equally long lists of axes")


def tensordot_equation(axes: int | tuple[Labels, Labels], shapes: Sequence[Sequence[int]]) -> Equation:
    a, b = map(tuple, shapes)
    pairs: Any = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    for name, shape, side in zip("ab", (a, b), pairs, strict=True):
        exist = all(-len(shape) <= axis < len(shape) for axis in side)
        if not exist or len({axis % len(shape) for axis in side}) < len(side):
            raise InvalidProblemError(
                f"axes is {axes!r} and {name} has shape {shape}; name axes that it has, and each only once"
            )
    left, right = list(range(len(a))), list(range(len(a), len(a) + len(b)))
    for of_a, of_b in zip(*pairs, strict=True):
        if not agree(a[of_a], b[of_b]):
            raise InvalidProblemError(
                f"axis {of_a} of a has size {a[of_a]} and axis {of_b} of b has {b[of_b]}; they must agree"
            )
        right[of_b] = left[of_a]
    return equation_of(Sublists((tuple(left), tuple(right)), None), shapes)
