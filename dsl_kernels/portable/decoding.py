"""The mainloop's parts for quantised operands: see `dsl_kernels.portable.coded`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cutlass import Int32

from dsl_kernels.arguments import Group
from dsl_kernels.portable.coded import STEP, multiplied
from dsl_kernels.portable.codes import CodeReader
from dsl_kernels.portable.layout import CodeLayout, TileLayout
from dsl_kernels.portable.mainloop import Fragments, Mainloop
from dsl_kernels.portable.mma import multiply
from dsl_kernels.portable.reader import Fragment
from dsl_kernels.portable.scales import ScaleLoader, ScaleReader, promoted
from schedulers.tile import Tile


class DecodingMainloop(Mainloop):
    def __init__(self, spec: Any, group: Group, tile: Tile, shared: Int32) -> None:
        config = spec.config
        self.dtype = multiplied(spec.a.dtype, spec.b.dtype)
        super().__init__(spec, group, tile, shared)
        self.steps, self.span_steps = config.k // STEP, config.span // STEP
        _, self.b_start, *starts, _ = config.starts()
        self.load_scales, self.read_scales = [], {}
        for at, (name, layout, reader) in enumerate((("a", self.a, self.read_a), ("b", self.b, self.read_b))):
            if (coding := getattr(config, name)) and coding.scale_dtype:
                own, given = starts[2 * at : 2 * at + 2], group.arguments.scales[at]
                self.load_scales.append(
                    ScaleLoader(config, coding, self.dtype, layout, given, tile, self.places[name], own)
                )
                self.read_scales[name] = ScaleReader(layout.extent, self.firsts[name], reader.places, own)
        self.zero_points: dict[str, Any] = {}

    def _layout(self, name: str, extent: int, halves: int) -> TileLayout:
        plain = super()._layout(name, extent, halves)
        if coding := getattr(self.spec.config, name):
            return CodeLayout(1, plain.k_major, extent, plain.depth * coding.bits // 8, halves)
        return plain

    def _reader(self, name: str, layout: TileLayout, order: Sequence[tuple[int, int]], count: int) -> Any:
        if coding := getattr(self.spec.config, name):
            return CodeReader(layout, order, self.firsts[name], count, coding, self.dtype)
        return super()._reader(name, layout, order, count)

    def fetch_scales(self, number: Int32) -> list[Any]:
        return [loader.fetch(number) for loader in self.load_scales]

    def _store_scales(self, number: Int32, stage: Int32, fetched: list[Any]) -> None:
        for loader, bits in zip(self.load_scales, fetched, strict=True):
            loader.store(number, stage, bits)

    def _read(self, stage: Int32, step: int) -> Fragments:
        span, within = divmod(step, self.span_steps)
        if within == 0 or step == 1:  # Step 0 was read in the loop's turn before.
            self.zero_points = {
                name: {"zeros": reader.zeros(stage, span)}
                for name, reader in self.read_scales.items()
                if getattr(self.spec.config, name).zero_dtype
            }
        a = self.read_a.read(stage, step, **self.zero_points.get("a", {}))
        return a, self.read_b.read(stage + self.b_start, step, **self.zero_points.get("b", {}))

    def _adder(self, stage: Int32, step: int) -> Callable[[Any, Fragments], Any]:
        """Within a span, the state is the sums and the span's own."""
        span, within = divmod(step, self.span_steps)
        is_last, a, b = within == self.span_steps - 1, *map(self.read_scales.get, "ab")
        rows = a.of_rows(stage, span) if a and is_last else [None] * len(self.read_a.places)
        columns = b.of_columns(stage, span) if b and is_last else [None] * 2 * len(self.read_b.places)
        wide = replace(self.spec, a=replace(self.spec.a, dtype=self.dtype))

        def add(state: Any, fragments: Fragments) -> list[Fragment] | tuple[Any, Any]:
            sums, parts = state if within else (state, self.zeros())
            parts = multiply(wide, parts, *fragments)
            return promoted(sums, parts, rows, columns) if is_last else (sums, parts)

        return add
