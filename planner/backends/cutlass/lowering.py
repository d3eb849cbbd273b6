"""From a problem and a choice to kernels, which types and layouts decide, and the numbers that sizes do."""

from dataclasses import replace
from functools import lru_cache

from dsl_kernels.elements import COMPLEX, ITEMSIZE
from dsl_kernels.spec import (
    EpilogueSpec,
    GemmSpec,
    Geometry,
    OperandSpec,
    OperandStrides,
    Strides,
    TileConfig,
)
from dsl_kernels.split_sum import SplitSumSpec
from planner.backends.cutlass.fitting import fitted
from planner.backends.cutlass.orientation import (
    common_spec,
    kernel_form,
    lined_up,
    stacks_of,
    stacks_of_member,
    strides_of,
)
from planner.backends.cutlass.routes import (
    BAND_ELEMENTS,
    Array,
    Choice,
    Family,
    Finish,
    IllegalChoiceError,
    Route,
    count_tiles,
    most_tiles,
    stairs_of,
)
from planner.model.devices import Device
from planner.model.integers import ceil_div
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import Form, Problem
from schedulers.stairs import OPPOSITE


def lower(problem: Problem, device: Device, choice: Choice) -> Route:
    """For a problem with one batch axis. Raises IllegalChoiceError."""
    family, config = choice.family, choice.config
    if problem.triangle and not stairs_of(problem, choice):
        raise IllegalChoiceError("a triangle takes tiles whose height is a multiple of their width")
    tiles = count_tiles(problem, choice) * choice.splits
    if tiles > most_tiles(device):
        raise IllegalChoiceError("there are too many tiles to count in int32")
    blocks = family.clusters(problem, device, config, tiles) * config.cluster
    kind, geometry, (a, b) = _oriented(problem, family, choice.swapped)
    geometry = geometry._replace(blocks=blocks, band=_band(problem, choice), splits=choice.splits)
    finish = None
    if choice.splits > 1 and not choice.pieces:
        finish, geometry = _split(geometry, replace(kind.epilogue, triangle=kind.triangle), device.sm_limit)
    spec = _specialised(kind, family, config, finish and finish.spec.parts, device.sm_limit > 0)
    if isinstance(spec, str):
        raise IllegalChoiceError(spec)
    if choice.pieces:
        geometry = fitted(geometry, spec, choice, device)
    return Route(choice, (a[2], b[2]), spec, geometry, finish, device.sm_limit)


def kind_of(problem: Problem, family: Family, swapped: bool) -> GemmSpec:
    """The spec that no tile has been chosen for yet."""
    return _oriented(problem, family, swapped)[0]


@lru_cache(maxsize=4096)
def _specialised(
    kind: GemmSpec, family: Family, config: TileConfig, parts: OperandSpec | None, limited: bool
) -> GemmSpec | str:
    """No size enters here. With `parts`, the kernel only writes its accumulators."""
    if parts:
        bare = EpilogueSpec(parts.dtype, parts.dtype, exact=parts.dtype == "int32")
        kind = replace(kind, out=parts, epilogue=bare, lined_up=())
    return family.finished(replace(kind, config=config, limited=limited, short=kind.form != "list"))


@lru_cache(maxsize=4)  # A problem's many choices share these.
def _oriented(problem: Problem, family: Family, swapped: bool) -> tuple[GemmSpec, Geometry, list[Array]]:
    """The spec and geometry that no tile has been chosen for yet, and the kernel's a and b."""
    form, gather = kernel_form(problem, swapped), problem["index"] is not None
    ragged = form[-1] if form.startswith("ragged") else None
    members = sorted(problem.members, key=lambda member: member.k == 0)  # The first stands for all.
    *inputs, outs = zip(
        *(map(stacks_of_member, members) if members else [stacks_of(problem, swapped)]), strict=True
    )
    may_copy = (not members, not (members or gather))  # A copy could not know how many rows an index names.
    a, b = (family.operand(stacks, ragged, may) for stacks, may in zip(inputs, may_copy, strict=True))
    out = common_spec(outs, [axis for axis in ("mn" if swapped else "nm") if axis != ragged])
    triangle = OPPOSITE[problem.triangle] if swapped else problem.triangle
    masked = None if problem.may_spill else triangle
    out = replace(out, aligned=False) if masked else out  # TMA stores whole boxes.
    exact = problem.epilogue_dtype == "int64"
    epilogue = EpilogueSpec(
        family.accumulator(problem),
        out.dtype,
        problem.terms,
        problem.activation,
        exact,
        swapped,
        must_fit=problem.must_fit,
        vectors=problem.vectors,
        written=problem.written,
        triangle=masked,
    )
    wide_offsets = problem.offsets is not None and problem.offsets.dtype == "int64"
    flags = problem.precision == "tf32", wide_offsets, gather, swapped
    kind = GemmSpec(TileConfig(0, 0), a[1], b[1], out, epilogue, form, *flags)
    if triangle or problem.a.dtype in COMPLEX:
        symmetric = problem.symmetric and problem.a.dtype in COMPLEX
        kind = replace(kind, triangle=triangle, conjugated=problem.conjugated, symmetric=symmetric)
    if problem.offsets and problem.offsets.sizes:
        kind = replace(kind, sizes="padded" if problem.offsets.is_padded else "packed")
    if family.loads_terms and epilogue.terms and not members:
        kind = replace(kind, lined_up=lined_up(problem, epilogue, out))

    names = () if members else (*dict(problem.terms), *problem.written)
    terms = {name: strides_of(problem[name], swapped) for name in names}
    strides = OperandStrides(a[0].strides, b[0].strides, outs[0].strides, **terms)
    batches = len(members) or problem.batch_count * problem.groups
    has_start = int(problem.offsets is not None and not (problem.offsets.ends or problem.offsets.sizes))
    _, m, n = outs[0].shape
    return kind, Geometry(m, n, problem.k, batches, 0, strides, has_start=has_start), [a, b]


def _split(geometry: Geometry, epilogue: EpilogueSpec, sm_limit: int) -> tuple[Finish, Geometry]:
    """The second kernel, and the geometry of a first that writes its accumulators."""
    m, n, dtype = geometry.m * epilogue.halves_m, geometry.n * epilogue.halves_n, epilogue.accumulator
    # Lines run along the caller's columns, as those of the result most often do.
    lines, length, half = (n, m, geometry.m) if epilogue.transposed else (m, n, geometry.n)
    chunk = FULL_ALIGNMENT // ITEMSIZE[dtype]
    pitch = length + -length % chunk
    steps = Strides(lines * pitch, 1, pitch) if epilogue.transposed else Strides(lines * pitch, pitch, 1)
    is_aligned = not epilogue.gated or (half % chunk == 0 and not epilogue.interleaved)
    parts = OperandSpec(dtype, "m" if epilogue.transposed else "n", is_aligned)
    finish = Finish(
        SplitSumSpec(
            parts, replace(epilogue, accumulator="int64" if dtype == "int32" else dtype), sm_limit > 0
        ),
        geometry._replace(blocks=sm_limit, strides=geometry.strides._replace(a=steps)),
        geometry.splits * geometry.batches * steps.batch * ITEMSIZE[dtype],
    )
    return finish, geometry._replace(m=m, n=n, strides=geometry.strides._replace(out=steps))


def _band(problem: Problem, choice: Choice) -> int:
    """The raster's band: across the ragged or the shorter side, whose operand then stays in L2."""
    ragged = problem.form in (Form.RAGGED_ROWS, Form.RAGGED_COLUMNS)
    # The band decides which tiles come last, and so which are split. It must then not follow the exact rows.
    rows = choice.count_pieces(problem.m) * choice.tile()[0] if choice.streams else problem.m
    across_rows = problem.form is Form.RAGGED_ROWS if ragged else rows <= problem.n
    extent, size = (rows, problem.n)[not across_rows], choice.tile()[not across_rows]
    if choice.pieces and across_rows == choice.swapped:
        pieces = choice.count_pieces(extent)
        extent = pieces * (size := ceil_div(extent, pieces))
    # A ragged sum's groups are short, so L2 holds more of their operand.
    band = max(1, round(BAND_ELEMENTS * (2 if problem.form is Form.RAGGED_SUM else 1) / size))
    if not ragged:  # Equal bands, so that the last is not a thin one.
        blocks = ceil_div(extent, size)
        band = ceil_div(blocks, max(1, round(blocks / band)))
    return band if across_rows != choice.swapped else -band
