"""What shapes alone decide: each operand's diagonals and sums, and the order of the products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from planner.arrays.modes import surely
from planner.model.errors import InvalidProblemError
from planner.ops.checks import is_integer
from planner.ops.einsum.labels import Equation, Labels, typical


class Opening(NamedTuple):
    """What is done to an operand by itself, in this order."""

    diagonals: tuple[tuple[int, int], ...]
    squeeze: tuple[Any, ...] | None  # An index that drops the axes of size 1, which is how they broadcast.
    is_emptied: bool  # It gains an empty axis.
    sums: tuple[int, ...]
    labels: Labels


class Step(NamedTuple):
    """Multiplies two arrays, and puts the product in the place of the first."""

    first: int
    second: int
    kept: Labels
    has_sum: bool


class Steps(NamedTuple):
    openings: tuple[Opening, ...]
    products: tuple[Step, ...]
    labels: Labels  # the result's, but for its axes of size 1
    shape: tuple[int, ...]
    # Indices that drop those axes, and that add them. None if there are none.
    squeeze: tuple[Any, ...] | None
    unsqueeze: tuple[Any, ...] | None


def hashable_order(optimize: Any) -> Any:
    """A truth value, a strategy, a strategy and a limit, or a path."""
    if isinstance(optimize, (bool, str)):
        return optimize
    if isinstance(optimize, (list, tuple)):
        if len(optimize) == 2 and isinstance(optimize[0], str) and isinstance(optimize[1], (int, float)):
            return tuple(optimize)
        path = optimize[1:] if optimize and optimize[0] == "einsum_path" else optimize
        if all(isinstance(step, (list, tuple)) and all(is_integer(at) for at in step) for step in path):
            return tuple([tuple([int(at) for at in step]) for step in path])
    raise InvalidProblemError(
        f"optimize is {optimize!r}; give True, False, a strategy such as 'greedy' or 'optimal', or a path"
    )


def steps_of(equation: Equation, shapes: Sequence[Sequence[int]], optimize: Any) -> Steps:
    inputs, output, sizes = equation
    present = [
        [label for label, size in zip(labels, shape, strict=True) if not surely(size == 1)]
        for labels, shape in zip(inputs, shapes, strict=True)
    ]
    # A sum with no terms is zero even beside a NaN, so every operand takes part in it.
    empty = [label for label, size in sizes.items() if surely(size == 0) and label not in output][:1]
    openings = []
    for at, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        needed = {*output, *(label for others in present[:at] + present[at + 1 :] for label in others)}
        openings.append(_opening(labels, shape, needed, empty if len(inputs) > 1 else []))
    output_labels = tuple(label for label in output if not surely(sizes[label] == 1))
    terms = [opening.labels for opening in openings]
    products = _products(terms, output_labels, _path(terms, output_labels, sizes, optimize))
    squeeze, unsqueeze = (_index(output, output_labels, single) for single in (0, None))
    shape = tuple(sizes[label] for label in output)
    return Steps(tuple(openings), products, output_labels, shape, squeeze, unsqueeze)


def _index(labels: Sequence[Any], kept: Sequence[Any], single: int | None) -> tuple[Any, ...] | None:
    index = (*(slice(None) if label in kept else single for label in labels), ...)
    return index if len(kept) < len(labels) else None


def _opening(labels: Labels, shape: Sequence[int], needed: set[Any], empty: list[Any]) -> Opening:
    own, is_single = (
        list(labels),
        {label: surely(size == 1) for label, size in zip(labels, shape, strict=True)},
    )
    diagonals = []
    for label in is_single:
        while own.count(label) > 1:
            first, second = own.index(label), own.index(label, own.index(label) + 1)
            diagonals.append((first, second))
            own.append(own.pop(second))
            del own[first]
    every, own = own, [label for label in own if not is_single[label]]
    index = _index(every, own, 0)
    gained = [label for label in empty if label not in own]
    own += gained
    sums = tuple(axis for axis, label in enumerate(own) if label not in needed and label not in empty)
    left = tuple(label for axis, label in enumerate(own) if axis not in sums)
    return Opening(tuple(diagonals), index, bool(gained), sums, left)


def _path(terms: list[Labels], output: Labels, sizes: dict[Any, int], optimize: Any) -> Sequence[Labels]:
    """Groups of places in the list of arrays, as `numpy.einsum_path` gives them."""
    if isinstance(optimize, tuple) and all(isinstance(step, tuple) for step in optimize):
        return optimize
    if optimize is False or (optimize is True and len(terms) <= 2):
        return [tuple(range(len(terms)))]
    import opt_einsum  # too slow for those who have two operands

    name, limit = optimize if isinstance(optimize, tuple) else (optimize, None)
    try:
        opt_einsum.paths.get_path_fn(name := "auto" if name is True else name)
    except KeyError:
        raise InvalidProblemError(
            f"optimize is {name!r}, which opt_einsum does not know; give one such as 'greedy' or 'optimal'"
        ) from None
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    letters = {label: opt_einsum.get_symbol(at) for at, label in enumerate(sizes)}
    *inputs, result = ("".join(map(letters.__getitem__, labels)) for labels in (*terms, output))
    shapes = [tuple(max(typical(sizes[label]), 1) for label in labels) for labels in terms]
    subscripts, limit = f"{','.join(inputs)}->{result}", limit and int(limit)
    path, _ = opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=name, memory_limit=limit)
    return path


def _products(terms: list[Labels], output: Labels, path: Sequence[Labels]) -> tuple[Step, ...]:
    """A group of more than two goes from left to right."""
    labels: dict[int, Labels] = dict(enumerate(terms))  # of the arrays that are not yet multiplied
    waiting, products = list(labels), list[Step]()
    for group in path:
        if not group or len({*group} & {*range(len(waiting))}) < len(group):
            raise InvalidProblemError(
                f"optimize has the step {group}; give distinct places among the {len(waiting)} arrays left"
            )
        first, *others = (waiting[at] for at in group)
        waiting = [number for number in waiting if number != first and number not in others]
        for second in others:
            both = {*labels.pop(first), *labels.pop(second)}
            kept = tuple(label for label in dict.fromkeys(sum(labels.values(), output)) if label in both)
            products.append(Step(first, second, kept, len(kept) < len(both)))
            labels[first] = kept
        waiting.append(first)
    if len(waiting) > 1:
        raise InvalidProblemError(f"optimize is a path that leaves {len(waiting)} arrays; it must leave one")
    return tuple(products)
