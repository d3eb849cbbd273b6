"""Calls of `grouped_matmul` with `sizes=`, whose arrays hold NaN wherever they must not be read."""

import numpy as np

import planner
from tests.support import reference
from tests.support.arrays import ROWS, Guarded, library_named, put
from tests.support.elements import Values, is_integer
from tests.support.triangles import bytes_of


class Sized:
    """`shape` is (G, M, N, K). If `packed`, a has M rows in all. `terms` names the epilogue's arrays."""

    def __init__(
        self,
        library,
        shape,
        sizes,
        dtype="bfloat16",
        *,
        packed=False,
        on_host=False,
        terms=(),
        layouts=None,
        **keywords,
    ):
        self.library, self.keywords, self._layouts = library_named(library), keywords, layouts or {}
        self._shape, self._dtype, self._packed, self._terms = shape, dtype, packed, terms
        self.guarded = {}
        self.redraw(sizes)
        self.sizes = np.array(sizes) if on_host else put(self.library, np.array(sizes, "int32"))

    def redraw(self, sizes):
        """New values, at the same addresses, for these sizes."""
        (groups, m, n, k), draw = self._shape, Values().random
        rows = (m,) if self._packed else (groups, m)
        shapes = {
            "a": (*rows, k),
            "b": (groups, k, n),
            "c": (*rows, n),
            "bias": (groups, n),
            "row_scale": rows,
        }
        whole = {name: draw(shapes[name], self._dtype) for name in ("a", "b", *self._terms)}
        given = {
            name: x.copy() if is_integer(x.dtype) else np.full_like(x, np.nan) for name, x in whole.items()
        }
        self._parts, first = [], 0
        for group, size in enumerate(sizes):
            m, n, k = (size, *self._shape[2:]) if np.ndim(size) == 0 else size
            own, first = (slice(first, first + m),) if self._packed else (group, slice(m)), first + m
            cuts = {"a": (*own, slice(k)), "b": (group, slice(k), slice(n)), "c": (*own, slice(n))}
            cuts |= {"bias": (group, slice(n)), "row_scale": own}
            for name in whole:
                given[name][cuts[name]] = whole[name][cuts[name]]
            expected = reference.matmul(**{name: whole[name][cuts[name]] for name in whole}, **self.keywords)
            self._parts.append(((*own, slice(expected.values.shape[1])), expected))
        columns = self._shape[2] // (2 if self.keywords.get("activation") in reference.GATES else 1)
        noise = np.random.default_rng(1).integers(0, 256, (*rows, columns, expected.dtype.itemsize), np.uint8)
        given["out"] = self._before = noise.view(expected.dtype)[..., 0]
        for name, x in given.items():
            if name not in self.guarded:
                self.guarded[name] = Guarded(self.library, x.shape, x.dtype, self._layouts.get(name, ROWS))
            self.guarded[name].fill(x)

    @property
    def arrays(self):
        return {name: each.array for name, each in self.guarded.items()} | {"sizes": self.sizes}

    def plan(self, backend, **options):
        return planner.plan_grouped(**self.arrays, backend=backend, **self.keywords, **options)

    def verify(self, route):
        plan = route if hasattr(route, "explain") else self.plan(route)
        self.guarded["out"].fill(self._before)
        plan(**self.arrays)
        self.check(route=plan)

    def verify_new(self, backend):
        result = planner.grouped_matmul(**self.arrays | {"out": None}, backend=backend, **self.keywords)
        self.check(self.library.read(result), backend)

    def check(self, new=None, route=""):
        found, before = (
            (self.guarded["out"].read(), self._before) if new is None else (new, np.zeros_like(new))
        )
        changed = (bytes_of(found) != bytes_of(before)).any(-1)
        for group, (place, expected) in enumerate(self._parts):
            problem = reference.mismatch(found[place], expected)
            assert not problem, f"{route}, group {group}: {problem}"
            changed[place] = False
        assert not changed.any(), (
            f"{route}: {changed.sum()} others were written, as {np.argwhere(changed)[:9]}"
        )
        assert not any(each.stray_bytes(name == "out").size for name, each in self.guarded.items())
