"""Fitted tiles: the Hopper kernel's columns, and the sums of its last wave, cut to fit the GPU."""

from typing import Any, Final

from dsl_kernels.hopper.config import MOST_IN_A_CLUSTER, layout_of
from dsl_kernels.spec import Fit, GemmSpec, Geometry
from planner.backends.cutlass.routes import Choice, IllegalChoiceError
from planner.model.devices import Device
from planner.model.integers import ceil_div
from planner.model.problem import MAX_EXTENT

# Weights to fetch early, for at most so many rows. The first is about what the memory delivers between two
# kernels. With more rows the memory is not the limit, and they only delay the first stages.
_EARLY_BYTES: Final = ((128, 7 << 20), (320, 3 << 20), (MAX_EXTENT, 0))
GROUP_SMS: Final = 16


def count_slots(sms: int, cluster: Any) -> Any:
    """The clusters that run at once. One lies within a group of SMs, and about a tenth are in no whole group.

    The driver could tell, but the count decides a sum's order, which should not differ between equal GPUs.
    """
    grouped = sms * 10 // 11 * (GROUP_SMS // cluster) // GROUP_SMS
    return grouped + (cluster <= 2) * (sms // cluster - grouped)


def fitted(geometry: Geometry, spec: GemmSpec, choice: Choice, device: Device) -> Geometry:
    """It also serves fewer rows of the caller's. Raises IllegalChoiceError.

    A choice that was made for other sizes gets the pieces that it needs, and the parts that fit in a wave.
    """
    config, layout, splits = spec.config, layout_of(spec), choice.splits
    teams = splits if choice.in_cluster else 1
    slots = count_slots(device.sms, teams * config.cluster)
    if teams * config.cluster > MOST_IN_A_CLUSTER or not slots:
        raise IllegalChoiceError("the cluster is too large")
    if geometry.n == MAX_EXTENT:
        raise IllegalChoiceError("a bounded tensor map cannot name the end of an axis this long")
    if splits > ceil_div(geometry.k, layout.a.depth):
        raise IllegalChoiceError("a part of K would be empty")
    if choice.streams and not choice.swapped:
        raise IllegalChoiceError("the last wave would change with the rows")

    pieces = choice.count_pieces(geometry.n)
    steps = ceil_div(geometry.n, config.narrowing * pieces * config.cluster_n)
    row_tiles = ceil_div(geometry.m, layout.rows * config.cluster_m)
    tiles, whole = geometry.batches * row_tiles * pieces, 0
    if choice.streams:
        last_wave = (tiles - 1) % slots + 1
        whole, splits = tiles - last_wave, min(splits, slots // last_wave)
    if splits > 1 and teams * ceil_div(steps, teams) * config.narrowing * config.m * 4 > layout.buffers_start:
        raise IllegalChoiceError("the parts of K do not fit in shared memory")
    if (
        choice.in_cluster
        and tiles > slots
        and (device.sm_limit or tiles * teams * config.cluster > MAX_EXTENT // 2)
    ):
        raise IllegalChoiceError("there are too many tiles for a cluster each")
    clusters = tiles * teams if choice.in_cluster else min(whole + (tiles - whole) * splits, slots)

    readers, lines = row_tiles, steps * config.narrowing * config.cluster_n
    if choice.swapped:
        readers, lines = pieces, config.m * config.cluster_m
    rows = geometry.n if choice.swapped else geometry.m
    early = next(size for most, size in _EARLY_BYTES if rows <= most)
    early //= ceil_div(clusters, readers) * max(lines, 1) * layout.a.line
    fit = Fit(pieces, whole, teams, *layout.fitted_stages(steps * config.narrowing), early, int(readers == 1))
    return geometry._replace(blocks=clusters * config.cluster, splits=splits, fit=fit)
