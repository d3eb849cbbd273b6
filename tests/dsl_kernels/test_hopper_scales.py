"""The device code that carries scales, run on NumPy arrays with an entry for each thread."""

import re
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("cutlass")

from dsl_kernels.hopper import block as blocks
from dsl_kernels.hopper import scales
from dsl_kernels.hopper.config import SharedLayout, folds
from dsl_kernels.hopper.scaling import BATCH, BATCHES
from schedulers.tile import Tile
from tests.backends.test_scaled import plan_of
from tests.support.quantized import spread
from tests.support.scaled import CASES


class Machine:
    """Global memory is a table of the scales that exist, so any other address fails."""

    def __init__(self, memory, size):
        self.memory, self.shared, self.threads = memory, np.full(size // 4, np.nan), np.arange(64)
        self.arch = SimpleNamespace(
            lane_idx=lambda: self.threads & 31,
            thread_idx=lambda: [self.threads],
            shuffle_sync=lambda own, _: own,
        )

    def compute(self, instruction, kind, *inputs):
        return np.minimum(*inputs) if instruction.startswith("min") else inputs[0] * inputs[1] + inputs[2]

    def asm(self, text, results=(), inputs=(), tied=()):
        if text.startswith(("mul", "fma")):
            return [inputs[0] * inputs[1] + sum(tied)]
        if "ld.global" in text:
            return [np.array([self.memory[at] if inputs[1] else 0 for at in inputs[0]])]
        words = (inputs[0] + int(re.search(r"\+(\d+)\]", text)[1])) // 4
        if results:
            assert not np.any(words % len(results))
            return [self.shared[words + step] + 0 * self.threads for step in range(len(results))]
        stores = np.broadcast_to(inputs[2], words.shape)
        self.shared[words[stores]] = inputs[1][stores]
        return []


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_sum_of_the_last_tile_meets_its_own_scales(case):
    route = plan_of(case, case.configs[0]).candidate.detail
    spec, geometry, config, layout = route.spec, route.geometry, route.spec.config, SharedLayout(route.spec)
    memory, factors, starts, group = {}, [], (1 << 20, 1 << 30), geometry.batches - 1
    for sample, start, steps in zip(
        case.samples()[:: -1 if spec.swapped else 1], starts, route.scales, strict=True
    ):
        own = sample.scales.reshape(-1, *sample.scales.shape[-2:])[group * bool(steps.batch)]
        for (line, term), scale in np.ndenumerate(own.astype(np.float64)):
            memory[start + own.itemsize * (group * steps.batch + line * steps.line + term * steps.term)] = (
                scale
            )
        factors.append(spread(own.astype(np.float64), sample.block, sample.codes.shape)[:, ::128])
    row = (geometry.m - 1) // layout.rows * layout.rows
    col = geometry.n - 93 if spec.form == "ragged_n" else (geometry.n - 1) // layout.columns * layout.columns
    tile = SimpleNamespace(group=group, row=row, row_end=geometry.m, col=col, col_end=geometry.n, k=0)
    stages, machine = -(-geometry.k // 128), Machine(memory, BATCH * BATCHES * layout.scales_pitch)
    block = SimpleNamespace(
        layout=layout,
        scales=mock.MagicMock(end=0),
        arguments=SimpleNamespace(scales=list(zip(starts, route.scales, strict=True))),
        count_stages=lambda tile: stages,
        group=lambda tile: SimpleNamespace(extent=lambda axis: getattr(geometry, axis)),
    )

    def owner(side, first, end, places):
        """The operand's line for each of a stage's, and whether it is inside the tile."""
        half, offset = divmod(places, side.extent // side.halves)
        return first * (1 + side.paired) + half * end + offset, offset < (end - first) * (1 + side.paired)

    same = dict.fromkeys(("Int32", "Int64", "Boolean"), lambda x: x)
    same["cutlass"] = SimpleNamespace(min=np.minimum)
    with mock.patch.multiple(
        scales, ptx=machine, cute=machine, arrive=mock.Mock(), decode=lambda *a: a[1], **same
    ):
        for stage in range(stages):
            if stage % BATCH == 0:
                machine.threads = np.arange(64)
                scales.ScaleWarp(block, machine.threads >> 5)._fill(tile, stage, 12 + stage)
            machine.threads = threads = np.arange(128, 256)
            first, sums = config.group_rows // layout.a.halves, config.n // 2
            lines = [half * layout.rows + at for half in range(layout.a.halves) for at in range(0, first, 64)]
            skipped = config.narrowing if folds(spec) else 0
            sums -= skipped // 2
            promotion = scales.Promotion(block, first, lines, sums, skipped or None)
            factor = promotion.factors(promotion.read(12 + stage))
            for line in lines:
                found, at = (
                    np.array(promotion.add(line, factor, [0] * sums, [1] * sums)),
                    np.arange(sums)[:, None],
                )
                rows = first + line + threads % 128 // 32 * 16 + threads % 32 // 4 + at % 4 // 2 * 8
                rows, has_row = owner(layout.a, row, geometry.m, rows)
                columns = skipped + at // 4 * 8 + threads % 4 * 2 + at % 2
                columns, has_column = owner(layout.b, col, geometry.n, columns)
                inside = has_row & has_column
                expected = factors[0][rows[inside], stage] * factors[1][columns[inside], stage]
                np.testing.assert_array_equal(found[inside], expected)


@pytest.mark.parametrize(("columns", "step"), [(256, 128), (192, 64)])
def test_the_warpgroups_cover_a_folded_tile_once_from_what_was_loaded(columns, step):
    owner = SimpleNamespace(config=SimpleNamespace(narrowing=step), layout=SimpleNamespace(columns=columns))
    numbers = SimpleNamespace(min=min, max=max, select=lambda test, one, other: one if test else other)
    with mock.patch.multiple(
        blocks, ptx=numbers, cutlass=numbers, count_blocks=lambda size, unit: -(-size // unit)
    ):
        for rows, width in product((1, 64, 65, 128), range(1, columns + 1)):
            tile, covered = Tile(0, 7, 7 + rows, 768, 768 + width, 0, 128, 0), np.zeros((rows, width))
            for group in (0, 1):
                own, share = blocks.ThreadBlock.fold(owner, tile, group)
                covered[share.row : share.row + 64, own.col - 768 : own.col_end - 768] += 1
                assert own.col - 768 == share.column and share.column % step == 0
                assert share.column + max(own.col_end - own.col, step) <= columns
            assert (covered == 1).all()
