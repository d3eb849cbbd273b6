"""Calls with `triangle=` or `conjugate=`, or whose b is a's own transpose."""

import numpy as np

import planner
from tests.support import reference
from tests.support.arrays import ROWS, Guarded, library_named
from tests.support.elements import widen

_ARRAYS = ("c", "bias", "row_scale")


class Structured:
    """With no b, it is a view of a. `out` starts as random bytes, unless it is `c`."""

    def __init__(self, library, a, b=None, *, layouts=None, in_place=False, **keywords):
        self.library, self.is_own, self.keywords = library_named(library), b is None, keywords
        self._layouts, self._inputs = layouts or {}, []
        self.a = self._place("a", a)
        self.b = self.a.swapaxes(-1, -2) if b is None else self._place("b", b)
        b = a.mT if b is None else b
        a, b = (x.conj() if keywords.get("conjugate") == name else x for name, x in (("a", a), ("b", b)))
        formula = {name: x for name, x in keywords.items() if name not in ("triangle", "conjugate")}
        self.expected = reference.matmul(a, b, **formula)
        shape, dtype = self.expected.values.shape, self.expected.dtype
        cut = {"lower": np.tril, "upper": np.triu, None: np.asarray}[keywords.get("triangle")]
        self.wanted = cut(np.ones(shape, bool))

        noise = np.random.default_rng(1).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
        self.before = keywords["c"] if in_place else noise.view(dtype)[..., 0]
        self.out = Guarded(self.library, shape, dtype, self._layouts.get("out", ROWS), self.before)
        self.terms = {name: self._place(name, keywords[name]) for name in _ARRAYS if name in keywords}
        self.terms |= {"c": self.out.array} if in_place else {}

    def _place(self, name, values):
        layout = self._layouts.get(name, ROWS)
        self._inputs.append(Guarded(self.library, values.shape, values.dtype, layout, values))
        return self._inputs[-1].array

    def plan(self, backend, **options):
        keywords = self.keywords | self.terms | options
        return planner.plan(self.a, self.b, out=self.out.array, backend=backend, **keywords)

    def verify(self, route, **options):
        """Into `out`, by a plan or a backend."""
        plan = route if hasattr(route, "explain") else self.plan(route)
        self.out.fill(self.before)
        plan(self.a, self.b, out=self.out.array, **self.terms, **options)
        self.check(self.out.read(), self.before, f"{plan} {plan.candidate.notes}")
        assert not self.out.stray_bytes(writable=True).size
        assert not any(each.stray_bytes(writable=False).size for each in self._inputs)

    def verify_new(self, backend):
        result = planner.matmul(self.a, self.b, backend=backend, **self.keywords | self.terms)
        self.check(self.library.read(result), np.zeros_like(self.before), backend)

    def check(self, found, before, route):
        changed = (bytes_of(found) != bytes_of(before)).any(-1) & ~self.wanted
        assert not changed.any(), (
            f"{route}: {changed.sum()} were written, as {np.argwhere(changed)[:9].tolist()}"
        )
        found, (values, bound, dtype) = np.where(self.wanted, found, np.zeros_like(found)), self.expected
        wanted = reference.Expected(np.where(self.wanted, values, 0), np.where(self.wanted, bound, 0), dtype)
        problem = reference.mismatch(found, wanted)
        assert not problem, f"{route}: {problem}"
        if self.is_own and not self.terms and not isinstance(self.keywords.get("alpha"), complex):
            mirrored = widen(found).mT.conj() if self.keywords.get("conjugate") else widen(found).mT
            differs = (widen(found) != mirrored) & self.wanted & self.wanted.mT
            assert not differs.any(), f"{route}: not symmetric at {np.argwhere(differs)[:9].tolist()}"


def bytes_of(array):
    return np.ascontiguousarray(array).view(np.uint8).reshape(*array.shape, array.itemsize)
