"""Expert parallelism: each rank holds some of the experts, and tokens travel to them and back.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL where there is a GPU for each rank, and otherwise gloo on the CPU.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import planner


class Exchange(torch.autograd.Function):
    """An all-to-all of rows. Gradients travel the other way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.counts = received, sent
        out = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(out, rows.contiguous(), received, sent)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Exchange.apply(grad, *ctx.counts), None, None


def expert_parallel_moe(
    x: Tensor, w_in: Tensor, w_out: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    """`planner.moe` for this rank's tokens. Ids are global; rank r's experts start at r * len(w_in)."""
    ranks, local_experts = dist.get_world_size(), len(w_in)

    # A token goes once to each rank that holds any of its experts. The counts are read back to the host.
    holders = expert_ids // local_experts
    goes = (holders == torch.arange(ranks, device=x.device)[:, None, None]).any(dim=2)
    tokens = goes.nonzero()[:, 1]
    sent = goes.sum(dim=1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    counts = sent.tolist(), received.tolist()

    # The weights travel beside the rows, so that the backward pass has one exchange each way, in one order.
    packed = planner.embedding(torch.cat([x, expert_weights.to(x.dtype)], dim=1), tokens)
    rows, weights = Exchange.apply(packed, *counts).split([x.shape[1], expert_ids.shape[1]], dim=1)
    ids = Exchange.apply(expert_ids[tokens], *counts)

    # Slots that belong to other ranks fall outside 0..local_experts-1, and moe drops them.
    partial = planner.moe(rows, w_in, w_out, ids - dist.get_rank() * local_experts, weights)
    returned = Exchange.apply(partial, *reversed(counts))

    # Each token sums what came back for it.
    copies = goes.sum(dim=0)
    return planner.embedding_bag(returned, tokens.argsort(stable=True), copies.cumsum(0) - copies)


def compare_with_one_process(device: str, dtype: torch.dtype = torch.float32) -> float:
    """The largest relative difference of this rank's results and gradients from those of one process."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens, hidden, intermediate, experts, top_k = 64 * ranks, 32, 48, 4 * ranks, 2
    torch.manual_seed(0)  # every rank makes the whole problem
    shapes = (tokens, hidden), (experts, hidden, 2 * intermediate), (experts, intermediate, hidden)
    x, w_in, w_out = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    weights, ids = torch.randn(tokens, experts, dtype=dtype, device=device).softmax(1).topk(top_k)
    grad = torch.randn_like(x)

    def run(layer: Any, share: Any) -> list[Tensor]:
        leaves = [share(tensor).clone().requires_grad_() for tensor in (x, w_in, w_out, weights)]
        out = layer(*leaves[:3], share(ids), leaves[3])
        return [out.detach(), *torch.autograd.grad(out, leaves, share(grad))]

    def own(tensor: Tensor) -> Tensor:
        return tensor.chunk(ranks)[rank]

    pairs = zip(run(expert_parallel_moe, own), run(planner.moe, lambda tensor: tensor), strict=True)
    return max(float((part - own(whole)).abs().max() / whole.abs().max()) for part, whole in pairs)


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    difference = compare_with_one_process("cuda" if on_gpus else "cpu")
    print(f"rank {dist.get_rank()}: results and gradients are within {difference:.1e} of one process's")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
