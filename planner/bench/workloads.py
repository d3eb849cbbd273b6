"""Benchmark problems: their sizes, their data and the pieces of their results that get checked."""

from __future__ import annotations

import functools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

import planner
from dsl_kernels.elements import COMPLEX, ELEMENTS, ITEMSIZE
from planner.bench.cases import Model, Settings
from planner.bench.toolkit import Toolkit
from planner.model.errors import InvalidProblemError
from planner.model.layouts import contiguous_strides

Arrays = dict[str, Any]  # by the names of matmul's and grouped_matmul's arguments


@functools.cache
def table() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("workloads.json").read_text())


def models() -> tuple[Model, ...]:
    return tuple(Model(name, **sizes) for name, sizes in table()["moe"]["models"].items())


def models_named(text: str, otherwise: str) -> list[Model]:
    """Those that `--model` means."""
    if matches := [model for model in models() if text and text.lower() in model.name.lower()]:
        return matches
    names = ", ".join(model.name for model in models())
    raise InvalidProblemError(f"--model is {text!r}; give part of one of {names}, or {otherwise}")


def layers(settings: Settings, phase: str) -> Iterator[tuple[str, Model, tuple[int, ...]]]:
    """The expert layers that the settings ask for, each with its name and its experts' rows."""
    for model in settings.models or models():
        for tokens in settings.tokens or (table()["moe"]["tokens"][phase],):
            name = f"{model.name}, {tokens} tokens" if settings.tokens else model.name
            yield name, model, routed_rows(model, tokens, settings.concentration)


def routed_rows(model: Model, tokens: int, concentration: float = 2.0) -> tuple[int, ...]:
    """The rows that each expert gets. A smaller concentration makes the routing more uneven."""
    generator = np.random.default_rng(0)
    popularity = generator.dirichlet(np.full(model.experts, concentration))
    return tuple(generator.multinomial(tokens * model.top_k, popularity).tolist())


def jagged_lengths(groups: int, mean_length: float) -> tuple[int, ...]:
    return tuple(np.random.default_rng(0).geometric(1 / mean_length, groups).tolist())


class Stored(NamedTuple):
    """An array as a call sees it. A transposed one lies in memory with its last two axes swapped."""

    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def make(self, allocate: Callable[[tuple[int, ...], str], Any]) -> Any:
        if not self.transposed:
            return allocate(self.shape, self.dtype)
        *batch, rows, columns = self.shape
        return allocate((*batch, columns, rows), self.dtype).swapaxes(-1, -2)

    def spec(self) -> planner.Spec:
        strides = contiguous_strides(self.shape)
        swapped = (*strides[:-2], 1, self.shape[-2]) if self.transposed else strides
        return planner.Spec(self.shape, self.dtype, swapped)


def _each(function: Callable[[Stored], Any], stored: Stored | list[Stored]) -> Any:
    return [function(member) for member in stored] if isinstance(stored, list) else function(stored)


def _spread(count: int, most: int) -> list[int]:
    return sorted({round(place) for place in np.linspace(0, count - 1, most)})


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    dtype: str = "bfloat16"
    precision: str | None = None
    activation: str | None = None  # comes with a bias
    may_read_back: ClassVar = False  # as automatic Ozaki does, outside graphs

    @property
    def out_dtype(self) -> str:
        return ELEMENTS[self.dtype].result

    @property
    @abstractmethod
    def flops(self) -> float: ...

    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """The `Stored` arrays of a call, or lists of them."""

    @abstractmethod
    def blocks(self, arrays: Arrays, out: Any, most: int) -> Iterator[tuple[Any, Any, Any]]:
        """Some of the matrices a, b and result of the plain products that make up this problem."""

    def _stored_bytes(self) -> dict[str, int]:
        return {name: int(np.sum(_each(lambda x: x.nbytes, each))) for name, each in self.layout().items()}

    @property
    def input_bytes(self) -> int:
        return sum(self._stored_bytes().get(name, 0) for name in ("a", "b", "c"))

    @property
    def bytes(self) -> int:
        """The fewest bytes that must move: each input read once, and the result written once."""
        return self.input_bytes + self._stored_bytes()["out"]

    def allocate(self, toolkit: Toolkit) -> Arrays:
        def make(name: str, stored: Stored) -> Any:
            return stored.make(toolkit.empty if name in ("out", "offsets") else toolkit.random)

        return {name: _each(functools.partial(make, name), stored) for name, stored in self.layout().items()}

    def plan(self, backend: Any, arrays: Arrays | None = None, **options: Any) -> Any:
        """The plan for `arrays`, or with none, for arrays like those that `allocate` makes."""
        arrays = arrays or {name: _each(Stored.spec, stored) for name, stored in self.layout().items()}
        plan = planner.plan if isinstance(self, Product) else planner.plan_grouped
        options.update(activation=self.activation, precision=self.precision, backend=backend)
        return plan(**arrays, **options)

    def compile(self, backend: str, every_candidate: bool = False, **options: Any) -> None:
        plan = self.plan(backend, **options)
        for candidate in plan.estimates if every_candidate else [plan.candidate]:
            plan.with_candidate(candidate).compile()


@dataclass(frozen=True)
class Product(Workload):
    """A dense or batched product, with weights stored [N, K]."""

    m: int
    n: int
    k: int
    batch: int | None = None

    @property
    def flops(self) -> float:
        return (8.0 if self.dtype in COMPLEX else 2.0) * (self.batch or 1) * self.m * self.n * self.k

    def sides(self) -> str:
        return f"{self.batch} of " * bool(self.batch) + f"{self.m} x {self.n} x {self.k}"

    def layout(self) -> dict[str, Any]:
        batch = (self.batch,) if self.batch else ()
        bias = {"bias": Stored((self.n,), self.out_dtype)} if self.activation else {}
        return {
            "a": Stored((*batch, self.m, self.k), self.dtype),
            "b": Stored((*batch, self.k, self.n), self.dtype, transposed=True),
            "out": Stored((*batch, self.m, self.n), self.out_dtype),
            **bias,
        }

    def blocks(self, arrays: Arrays, out: Any, most: int) -> Iterator[tuple[Any, Any, Any]]:
        if self.batch:
            yield from ((arrays["a"][i], arrays["b"][i], out[i]) for i in _spread(self.batch, most))
        else:
            yield arrays["a"], arrays["b"], out


class Packed(Product):
    """A batch whose matrices all lie row by row."""

    def layout(self) -> dict[str, Any]:
        return {name: stored._replace(transposed=False) for name, stored in super().layout().items()}


class Residual(Product):
    """A product that is added to its result in place."""

    def layout(self) -> dict[str, Any]:
        stored = super().layout()
        return {**stored, "c": stored["out"]}

    def allocate(self, toolkit: Toolkit) -> Arrays:
        arrays = super().allocate(toolkit)
        return {**arrays, "out": arrays["c"]}


class TrailingUpdate(Residual):
    """out -= a @ b on blocks of one matrix, as in a blocked factorisation."""

    may_read_back = True

    def allocate(self, toolkit: Toolkit) -> Arrays:
        k, matrix = self.k, toolkit.random((self.k + self.m, self.k + self.n), self.dtype)
        return {"a": matrix[k:, :k], "b": matrix[:k, k:], "alpha": -1.0} | dict.fromkeys(
            ("c", "out"), matrix[k:, k:]
        )


@dataclass(frozen=True)
class Ragged(Workload):
    """One pass of a grouped layer from `k` to `n` features, with weights stored [G, N, K].

    With x (T, K) and dy (T, N): forward is x @ w.T, the input gradient dy @ w, the weight gradient dy.T @ x.
    """

    sizes: tuple[int, ...]
    n: int
    k: int
    step: Literal["forward", "input gradient", "weight gradient"] = "forward"

    @functools.cached_property
    def offsets(self) -> list[int]:
        return np.cumsum((0, *self.sizes)).tolist()

    @property
    def sums(self) -> bool:
        """Whether the ragged axis is the one summed over."""
        return self.step == "weight gradient"

    @property
    def flops(self) -> float:
        return 2.0 * self.offsets[-1] * self.n * self.k

    @property
    def input_bytes(self) -> int:
        unread_weights = 0 if self.sums else self.sizes.count(0) * self.n * self.k * ITEMSIZE[self.dtype]
        return super().input_bytes - unread_weights

    def layout(self) -> dict[str, Any]:
        groups, total, n, k, dtype = len(self.sizes), self.offsets[-1], self.n, self.k, self.dtype
        if self.sums:
            a, b = Stored((n, total), dtype, True), Stored((total, k), dtype)
        else:
            forward = self.step == "forward"
            depth, width = (k, n) if forward else (n, k)
            a, b = Stored((total, depth), dtype), Stored((groups, depth, width), dtype, transposed=forward)
        out = Stored((groups, n, k) if self.sums else (total, b.shape[-1]), self.out_dtype)
        return {"a": a, "b": b, "out": out, "offsets": Stored((groups + 1,), "int32")}

    def allocate(self, toolkit: Toolkit) -> Arrays:
        return {**super().allocate(toolkit), "offsets": toolkit.upload(np.array(self.offsets, "int32"))}

    def block(self, arrays: Arrays, out: Any, group: int) -> tuple[Any, Any, Any]:
        rows = slice(self.offsets[group], self.offsets[group + 1])
        if self.sums:
            return arrays["a"][:, rows], arrays["b"][rows], out[group]
        return arrays["a"][rows], arrays["b"][group], out[rows]

    def blocks(self, arrays: Arrays, out: Any, most: int) -> Iterator[tuple[Any, Any, Any]]:
        busy = np.flatnonzero(self.sizes)
        return (self.block(arrays, out, int(busy[place])) for place in _spread(len(busy), most))


@dataclass(frozen=True)
class Listed(Workload):
    """Products that each have their own M, N and K, with weights stored [N, K]."""

    shapes: tuple[tuple[int, int, int], ...]

    @property
    def flops(self) -> float:
        return 2.0 * sum(map(math.prod, self.shapes))

    def layout(self) -> dict[str, Any]:
        members = [Product(*shape, dtype=self.dtype).layout() for shape in self.shapes]
        return {name: [member[name] for member in members] for name in ("a", "b", "out")}

    def blocks(self, arrays: Arrays, out: Any, most: int) -> Iterator[tuple[Any, Any, Any]]:
        return ((arrays["a"][i], arrays["b"][i], out[i]) for i in _spread(len(self.shapes), most))
