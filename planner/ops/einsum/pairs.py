"""How two labelled arrays become the operands of one matrix product, if possible as views."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final, NamedTuple

from planner.arrays.operations import permuted
from planner.ops.einsum.labels import Labels, typical

# Batch axes that do not merge take a launch for each index. Past this many, a copy is cheaper.
_FREE_LAUNCHES, _ELEMENTS_WORTH_A_LAUNCH = 8, 2**21
_LEAST_SIDE: Final = 64  # Matrices with a shorter one fill tiles so badly that a copy is cheaper.


class Axes(NamedTuple):
    """Of one array."""

    labels: Labels
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def outermost_first(self, labels: Sequence[Any]) -> Labels:
        return tuple(sorted(labels, key=lambda label: -abs(self.strides[self.labels.index(label)])))

    def follows(self, outer: Any, inner: Any) -> bool:
        """Whether one stride walks both. An array that has neither is broadcast along both."""
        if outer not in self.labels or inner not in self.labels:
            return outer not in self.labels and inner not in self.labels
        first, second = self.labels.index(outer), self.labels.index(inner)
        return self.strides[first] == self.strides[second] * typical(self.shape[second])


class Regrouping(NamedTuple):
    """A permutation and then a new shape. Each is None where it would change nothing."""

    order: tuple[int, ...] | None
    shape: tuple[int, ...] | None

    def of(self, array: Any) -> Any:
        array = array if self.order is None else permuted(array, self.order)
        return array if self.shape is None else array.reshape(self.shape)


class Pairing(NamedTuple):
    swaps: bool
    left: Regrouping
    right: Regrouping
    out: Regrouping | None  # None unless the product can be written straight into it
    labels: Labels  # of the product, once it has this shape
    shape: tuple[int, ...] | None  # None if it has it already


def regrouping(labels: Labels, shape: Sequence[int], groups: Sequence[Labels]) -> Regrouping:
    """One axis for each group. Labels that the array lacks count as size 1."""
    places = [[labels.index(label) for label in group if label in labels] for group in groups]
    order = tuple(axis for group in places for axis in group)
    return Regrouping(
        None if order == tuple(range(len(order))) else order,
        None
        if all(len(group) == 1 for group in places)
        else tuple(prod(shape[axis] for axis in group) for group in places),
    )


def _runs(labels: Labels, *arrays: Axes) -> list[Labels]:
    """The longest stretches that every array can walk as one axis."""
    runs: list[Labels] = []
    for label in labels:
        if runs and all(array.follows(runs[-1][-1], label) for array in arrays):
            runs[-1] += (label,)
        else:
            runs.append((label,))
    return runs


def pairing(x: Axes, y: Axes, kept: Labels, out: Axes | None) -> Pairing:
    """No axis has size 1, and a label that is not `kept` is in both. `kept` is in the order wanted."""
    own = [label for label in kept if (label in x.labels) != (label in y.labels)]
    own = list(out.outermost_first(own)) if out else own
    if swaps := bool(own) and own[-1] in x.labels and own[0] in y.labels:
        x, y = y, x
    sizes = dict(zip(x.labels + y.labels, x.shape + y.shape, strict=True))

    def size(group: Labels) -> int:
        return prod(typical(sizes[label]) for label in group)

    large, small = (x, y) if size(x.labels) >= size(y.labels) else (y, x)
    depth = large.outermost_first([label for label in x.labels if label not in kept])
    if len(_runs(depth, large)) > 1:  # It is copied anyway, so the other one may as well not be.
        depth = small.outermost_first(depth)
    shared = large.outermost_first([label for label in kept if label in x.labels and label in y.labels])
    rows, columns = (each.outermost_first([n for n in own if n in each.labels]) for each in (x, y))
    most_launches = max(_FREE_LAUNCHES, size(large.labels) // _ELEMENTS_WORTH_A_LAUNCH)

    def is_cheap(batch: list[Labels]) -> bool:
        return prod(sorted(map(size, batch))[:-1]) <= most_launches

    batch = _runs(shared, x, y)
    batch = batch if is_cheap(batch) else [shared]
    sides = []
    for array, side in ((x, rows), (y, columns)):
        *outer, inner = _runs(side, array) or [()]
        is_wide = size(inner) >= _LEAST_SIDE or size(side) <= _FREE_LAUNCHES * size(inner)
        if outer and is_wide and len(_runs(depth, array)) == 1 and is_cheap(batch + outer):
            batch, side = batch + outer, inner  # The other operand is broadcast along these.
        sides.append(side)
    rows, columns = sides
    groups = [*batch, rows, columns]
    labels = tuple(label for group in groups for label in group)
    into = None
    if out and all(len(_runs(group, out)) <= 1 for group in groups):
        into = regrouping(out.labels, out.shape, groups)
    return Pairing(
        swaps,
        regrouping(x.labels, x.shape, [*batch, rows, depth]),
        regrouping(y.labels, y.shape, [*batch, depth, columns]),
        into,
        labels,
        None if all(len(group) == 1 for group in groups) else tuple(sizes[label] for label in labels),
    )
