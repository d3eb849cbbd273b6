"""A call of the public API, given in NumPy values, placed in guarded arrays and held to the reference."""

from typing import NamedTuple

import numpy as np

import planner
from tests.support import reference
from tests.support.arrays import ROWS, Guarded, library_named, put
from tests.support.elements import FP8

# What a plan's call takes; the other keywords belong to planning.
RUN_TIME = ("a", "b", "offsets", "ends", "c", "bias", "alpha", "beta", "row_scale", "out")


def _each(function, value):
    return [function(member) for member in value] if isinstance(value, list) else function(value)


def _members(value):
    return value if isinstance(value, list) else [value]


class Call:
    """`keywords` are those of matmul or grouped_matmul, less `out`. Besides:

    layouts: a Layout by argument name. exact: the data leaves no room for error. in_place: `c` is `out`.
    allocates: the call gets no `out`. Boundaries given as a list stay on the host.
    """

    def __init__(
        self, library, a, b, *, layouts=None, exact=False, in_place=False, allocates=False, **keywords
    ):
        self.library, self.exact, self.in_place = library_named(library), exact, in_place
        self.values = {"a": a, "b": b, **{name: each for name, each in keywords.items() if each is not None}}
        self.grouped = isinstance(a, list) or "offsets" in self.values or "ends" in self.values
        self._layouts, self._expected, self._route = layouts or {}, None, None
        self.guarded, self.arguments = {}, {}
        for name, value in self.values.items():
            if name in ("offsets", "ends") and isinstance(value, list):
                self.arguments[name] = np.array(value)
            elif not (in_place and name == "c"):
                self.arguments[name] = _each(lambda each, name=name: self._place(name, each), value)
        if not allocates:
            self.arguments["out"] = _each(self._place_output, self.expected())
            self.arguments.pop("out_dtype", None)
        if in_place:
            self.arguments["c"] = self.arguments["out"]
            self.reset()

    def _guard(self, name, shape, dtype, values=None):
        guarded = Guarded(self.library, shape, dtype, self._layouts.get(name, ROWS), values)
        self.guarded.setdefault(name, []).append(guarded)
        return guarded.array

    def _place(self, name, value):
        return self._guard(name, value.shape, value.dtype, value) if isinstance(value, np.ndarray) else value

    def _place_output(self, expected):
        return self._guard("out", expected.values.shape, expected.dtype)

    def expected(self):
        if self._expected is None:
            expected = (reference.grouped_matmul if self.grouped else reference.matmul)(**self.values)
            self._expected = _each(reference.Expected.exactly, expected) if self.exact else expected
        return self._expected

    def reset(self):
        """Put back in `out` what it held at first."""
        outputs = self.guarded.get("out", [])
        first = _members(self.values["c"]) if self.in_place else [None] * len(outputs)
        for guarded, values in zip(outputs, first, strict=True):
            guarded.fill(values)

    def overwrite(self, **values):
        """New values at the same addresses."""
        for name, value in values.items():
            for guarded, member in zip(self.guarded[name], _members(value), strict=True):
                guarded.fill(member)
        self.values.update(values)
        self._expected = None

    def plan(self, backend="auto", **options):
        plan = planner.plan_grouped if self.grouped else planner.plan
        return plan(**self.arguments, backend=backend, **options)

    def run(self, route="auto", **options):
        """`route` is a backend, for the one-call functions, or a plan."""
        self._route = route
        if hasattr(route, "explain"):
            return route(
                **{name: each for name, each in self.arguments.items() if name in RUN_TIME}, **options
            )
        function = planner.grouped_matmul if self.grouped else planner.matmul
        return function(**self.arguments, backend=route, **options)

    def verify(self, route="auto", **options):
        """Run and check. Returns the result in NumPy."""
        __tracebackhide__ = True
        result = self.run(route, **options)
        if "out" in self.arguments:
            given = _members(self.arguments["out"])
            assert all(x is y for x, y in zip(_members(result), given, strict=True)), (
                "the result is not `out`"
            )
        return self.check(result)

    def check(self, result=None):
        """Hold `out`, or else `result`, to the reference, and every other byte to what it was."""
        __tracebackhide__ = True
        if "out" in self.guarded:
            actual = [guarded.read() for guarded in self.guarded["out"]]
        else:
            actual = [self.library.read(member) for member in _members(result)]
        expected = _members(self.expected())
        problems = [
            f"member {index}: {problem}" if len(actual) > 1 else problem
            for index, pair in enumerate(zip(actual, expected, strict=True))
            if (problem := reference.mismatch(*pair))
        ]
        problems += [
            f"{stray.size} stray bytes in the buffer of {name}, at {stray[0]}..{stray[-1]} from its start"
            for name, members in self.guarded.items()
            for guarded in members
            if (stray := guarded.stray_bytes(writable=name == "out")).size
        ]
        if problems:
            raise AssertionError("\n".join([*problems[:4], self._account()]))
        return actual if isinstance(self.values["a"], list) else actual[0]

    def _account(self):
        plan = self._route if hasattr(self._route, "explain") else self.plan(self._route)
        arrays = ", ".join(
            f"{name} {first.array.dtype} {tuple(first.array.shape)}:{first.strides}"
            for name, (first, *_) in self.guarded.items()
        )
        winner = plan.candidate
        return f"{plan.backend} [{winner.config}] {'; '.join(winner.notes)}\n{self.library.name}: {arrays}"


class Route(NamedTuple):
    """An array library and a backend."""

    library: str
    backend: str

    def __str__(self):
        return f"{self.library}-{self.backend}"

    def call(self, a, b, **keywords):
        """CuPy has no fp8 arrays, so PyTorch's stand in."""
        types = {_members(a)[0].dtype.name, keywords.get("out_dtype")}
        return Call(
            "torch" if self.library == "cupy" and types & set(FP8) else self.library, a, b, **keywords
        )

    def verify(self, a, b, **keywords):
        __tracebackhide__ = True
        return self.call(a, b, **keywords).verify(self.backend)

    def put(self, values, layout=ROWS):
        return put(self.library, values, layout)

    def read(self, array):
        return library_named(self.library).read(array)
