"""How quack, SonicMoE and FlashAttention-4 are called. Each is imported by its first call, which may fail."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

import numpy as np

from planner.bench.toolkit import default_library, open_toolkit
from planner.bench.workloads import Arrays, Product, Ragged, Workload
from planner.model.integers import ceil_div, round_up
from planner.model.versions import installed_versions

PACKAGES = {
    "quack": "quack-kernels",
    "SonicMoE": "sonic-moe",
    "FlashAttention-4": "flash-attn-4",
    "transformers": "transformers",
}


@functools.cache
def is_usable(peer: str) -> bool:
    return bool(installed_versions([PACKAGES[peer]])) and default_library() == "torch"


class Tiles(NamedTuple):
    """Fields of quack's GemmConfig. With `swap_ab`, `tile_n` counts the result's rows."""

    tile_m: int
    tile_n: int
    pingpong: bool = False
    cluster_m: int = 1
    swap_ab: bool = False
    split_k: int = 1

    def __str__(self) -> str:
        flags = "p" * self.pingpong + "c" * (self.cluster_m > 1) + "s" * self.swap_ab
        return f"{self.tile_m}x{self.tile_n}{flags}" + f"/{self.split_k}" * (self.split_k > 1)

    def blocks(self, product: Product) -> int:
        """The thread blocks' tiles before splitting, in whole clusters."""
        down, across = (product.n, product.m) if self.swap_ab else (product.m, product.n)
        return round_up(ceil_div(down, self.tile_m), self.cluster_m) * ceil_div(across, self.tile_n)


_DEFAULT, _WIDE = Tiles(128, 192, pingpong=True, cluster_m=2), Tiles(128, 256, cluster_m=2)
_ALONE = Tiles(128, 256), Tiles(128, 128, pingpong=True)
# Each shape of tile that quack's own tuner tries on Hopper.
_TUNED = [
    Tiles(*sides, pingpong, cluster_m=2, swap_ab=swap_ab)
    for swap_ab in (False, True)
    for pingpong, menu in [
        (False, [(128, 256), (128, 224), (256, 208), (256, 192), (256, 160)]),
        (True, [(128, 208), (128, 192), (128, 160), (128, 128)]),
    ]
    for sides in menu
]
_SMS = 132  # of the Hopper GPUs that these tiles are for
_MANY_ROWS = 2048
_SHORTEST_SPLIT = 512


def quack_tiles(workload: Workload) -> list[Tiles]:
    """Four large tiles, and others where those would leave SMs idle."""
    large = [_DEFAULT, _WIDE, *_ALONE]
    if not isinstance(workload, Product) or workload.batch:
        return large
    few_rows = _for_few_rows(workload) if workload.m < _MANY_ROWS else []
    return [*large, *_filling_waves(workload, large), *few_rows]


def _filling_waves(product: Product, others: list[Tiles]) -> list[Tiles]:
    """The tuner's tile that gives an SM the least to compute, if the others give it a tenth more."""

    def load(tiles: Tiles) -> int:
        return ceil_div(tiles.blocks(product), _SMS) * tiles.tile_m * tiles.tile_n

    best = min(_TUNED, key=load)
    return [best] if 1.1 * load(best) <= min(map(load, others)) else []


def _for_few_rows(product: Product) -> list[Tiles]:
    """Swapped tiles that fit the rows, and splits of K that fill the GPU."""
    rows = round_up(ceil_div(product.m, ceil_div(product.m, 256)), 16)
    swapped = [Tiles(columns, rows, swap_ab=True) for columns in (64, 128)]
    split = []
    for tiles in (*swapped, _WIDE, *_ALONE):
        most = min(_SMS // tiles.blocks(product), product.k // _SHORTEST_SPLIT)
        if most > 1 and (tiles.swap_ab or product.m >= tiles.tile_m * tiles.cluster_m):
            split.append(tiles._replace(split_k=max(parts for parts in (2, 4, 8, 16) if parts <= most)))
    return [Tiles(128, 64), *swapped, *split]


@functools.cache  # quack keys some plans by id(config), so none may be freed
def _config(tiles: Tiles) -> Any:
    from quack.gemm_config import GemmConfig

    # A static scheduler is what quack's own tuner tries on Hopper.
    return GemmConfig(**tiles._asdict(), is_dynamic_persistent=False)


def quack_product(workload: Workload, tiles: Tiles, arrays: Arrays) -> Any:
    from quack.gemm_interface import gemm_tuned

    options = {"config": _config(tiles), "split_k": tiles.split_k, "add_to_output": "c" in arrays}
    if isinstance(workload, Ragged):
        options["cu_seqlens_k" if workload.sums else "cu_seqlens_m"] = arrays["offsets"]
    gemm_tuned.fn(arrays["a"], arrays["b"], arrays["out"], **options)
    return arrays["out"]


@functools.cache
def _sonic() -> Any:
    """With a tile fixed for each product, as its tuner would compile for minutes."""
    from quack import gemm_interface as quack
    from sonicmoe import functional as sonic

    for module, name, product, tiles in [
        (sonic.forward, "gemm_gated", quack.gemm_gated, _WIDE),
        (sonic.forward, "gemm", quack.gemm_tuned.fn, _DEFAULT),
        (sonic.backward, "gemm_dgated", quack.gemm_dgated, _DEFAULT._replace(tile_n=128)),
        (sonic.backward, "gemm", quack.gemm_tuned.fn, _WIDE),
    ]:
        setattr(module, name, functools.partial(product, config=_config(tiles)))
    return sonic


def sonic_layer(x: Any, weights: Any, w_in: Any, w_out: Any, ids: Any, training: bool) -> Any:
    """The steps of its top-k layer that follow the router, which no public function of it leaves out."""
    sonic, (tokens, top_k), experts, slots = _sonic(), ids.shape, len(w_in), ids.numel()
    counts, offsets = ids.new_empty(experts), ids.new_empty(experts + 1)
    orders = [ids.new_empty(slots) for _ in range(3)]
    sonic.TC_topk_router_metadata_triton(ids, experts, counts, offsets, *orders)
    routing = (*orders, None, False, sonic.ActivationType.SWIGLU)  # every token has top_k experts
    up, down, scores = w_in.permute(1, 2, 0), w_out.permute(1, 2, 0), weights.float()
    in_halves = True  # and not with gate and up interleaved
    hidden = sonic._UpProjection.apply(x, up, None, offsets, slots, top_k, *routing, not training, in_halves)
    return sonic._DownProjection.apply(*hidden, down, None, scores, offsets, tokens, top_k, *routing)


def compile_sonic_sum(tokens: int, top_k: int, hidden: int, weighted: bool) -> None:
    """A compile job for its sum of each token's slots, of which Triton's tuner compiles dozens in turn."""
    toolkit, slots = open_toolkit("torch"), tokens * top_k
    rows, sums = (toolkit.empty((count, hidden), "bfloat16") for count in (slots, tokens))
    weights = toolkit.empty((slots,), "float32") if weighted else None
    places = toolkit.upload(np.arange(slots, dtype=np.int32))
    add = _sonic().forward.token_gather_and_sum_varlen_K_triton
    add(rows, weights, sums, places, None, tokens, top_k, hidden, False)


def flash_attention(edges: Any, longest: int, *qkv: Any) -> Any:
    """One head, with unscaled scores."""
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # so that it can compile ahead
    from flash_attn.cute import flash_attn_varlen_func

    sizes = {"cu_seqlens_q": edges, "cu_seqlens_k": edges, "max_seqlen_q": longest, "max_seqlen_k": longest}
    out, _ = flash_attn_varlen_func(*(x[:, None] for x in qkv), softmax_scale=1.0, **sizes)
    return out[:, 0]
