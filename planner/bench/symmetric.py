"""A^T A and A^H A, beside cuBLAS's triangular products and its whole ones."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import planner
from dsl_kernels.elements import COMPLEX, ITEMSIZE
from planner import arrays
from planner.backends.cublas.handles import nvmath
from planner.bench.cases import Case, Contender, Settings, Suite, Trial
from planner.bench.toolkit import Toolkit, on_host
from planner.tuning.judging import WrongResultError, of_product

_SAMPLED = 32  # rows and columns
_ROUTINES = {"float32": "ssyrk", "float64": "dsyrk", "complex64": "cherk", "complex128": "zherk"}


class Gram(NamedTuple):
    """`a` has k rows and n columns."""

    dtype: str
    n: int
    k: int


GRAMS = (
    *(Gram("float64", n, n) for n in (200, 1000, 2000, 4000, 10_000)),
    Gram("float64", 100, 100_000),
    Gram("float64", 8000, 250),
    Gram("complex128", 4000, 4000),
    Gram("float32", 6000, 6000),
    Gram("complex64", 4000, 4000),
    *(Gram("bfloat16", n, n) for n in (1000, 4000, 8000)),
)


def _cublas_triangle(toolkit: Toolkit, gram: Gram, a: Any, out: Any, fill: str) -> Any:
    """To cuBLAS, which is column-major, `a` is its transpose already."""
    cublas, address = nvmath().bindings.cublas, arrays.library_of(a).address
    handle = cublas.create()
    toolkit.callback(cublas.destroy, handle)
    cublas.set_stream(handle, toolkit.stream)
    routine, scalars = getattr(cublas, _ROUTINES[gram.dtype]), np.array([1, 0], np.finfo(gram.dtype).dtype)
    head, n = (handle, cublas.FillMode[fill.upper()], cublas.Operation.N, gram.n, gram.k), gram.n
    return lambda: routine(
        *head, scalars.ctypes.data, address(a), n, scalars[1:].ctypes.data, address(out), n
    )


def _trial(gram: Gram, toolkit: Toolkit) -> Trial:
    a, out = toolkit.random((gram.k, gram.n), gram.dtype), toolkit.empty((gram.n, gram.n), gram.dtype)
    is_complex, step = gram.dtype in COMPLEX, max(gram.n // _SAMPLED, 1)
    plan = planner.plan(a.T, a, out=out, conjugate="a")
    ours = partial(plan, a.T, a, out=out)

    def check(call: Any, cut: Any = np.asarray) -> None:
        out[...] = math.nan
        call()
        columns, found = (
            on_host(toolkit.cast(x, "complex128" if is_complex else "float64"))
            for x in (a[:, ::step], out[::step, ::step])
        )
        sums, sizes = columns.T.conj() @ columns, abs(columns.T) @ abs(columns)
        # The diagonal's terms have one sign, so its errors grow faster than those of random sums.
        sizes += np.diag(sizes.diagonal()) * math.sqrt(gram.k)
        of_product(plan.problem, gram.k, cut(sums), sizes, {}, None, None).check(cut(found))

    def check_ours() -> None:
        check(ours)
        if not bool((out == out.T.conj()).all()):
            raise WrongResultError("the result is not exactly symmetric")

    whole = partial(toolkit.xp.matmul, a.T.conj(), a, out=out)
    contenders = [
        Contender("ours", [ours], check_ours, graph=False),
        Contender("whole", [whole], partial(check, whole), graph=False),
    ]
    for fill, cut in (("lower", np.triu), ("upper", np.tril)) if gram.dtype in _ROUTINES else ():
        call = _cublas_triangle(toolkit, gram, a, out, fill)
        contenders.append(Contender("syrk or herk", [call], partial(check, call, cut), fill, graph=False))
    return Trial(contenders, {"route": plan.backend + ", mirrored" * plan.candidate.mirrors})


def _cases(_: Settings) -> list[Case]:
    return [
        Case(
            f"{gram.dtype} {gram.n} x {gram.n} x {gram.k}",
            partial(_trial, gram),
            (4 if gram.dtype in COMPLEX else 1) * gram.n**2 * gram.k,
            gram.n * (gram.n + gram.k) * ITEMSIZE[gram.dtype],
            gram.dtype,
        )
        for gram in GRAMS
    ]


SYMMETRIC = Suite(
    "A^T A and A^H A under auto. Only ours is checked to be whole and exactly symmetric", _cases
)
