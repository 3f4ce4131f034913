"""Trains a byte-level language model with a sharded Muon optimizer, and without DDP.

    torchrun --standalone --nproc-per-node 2 examples/sharded_muon.py --pretend-hosts

Each rank owns a share of the matrices. It gets their gradients from `cgx_py.reduce_scatter`,
updates them, and hands them out with `cgx_py.all_gather`. CGX_LOG_LEVEL=INFO shows the saving.
"""

import argparse
import os
import pydoc_data.topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import cgx_py

CONTEXT, BATCH, WIDTH = 12, 256, 192


def orthogonalize(matrices: Tensor) -> Tensor:
    """Brings the singular values of each near 1, by Muon's Newton-Schulz iteration."""
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class ShardedMuon(torch.optim.Optimizer):
    """The matrices of a parameter group must have one shape. Only their owner keeps momentum."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, bits: int) -> None:
        super().__init__(groups, {"lr": lr, "bits": bits})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        world, rank = dist.get_world_size(), dist.get_rank()

        def stacked(matrices: list[Tensor]) -> Tensor:
            """Each rank's share in turn, padded with zeros."""
            padding = [torch.zeros_like(matrices[0])] * (-len(matrices) % world)
            return torch.stack(matrices + padding).view(world, -1, *matrices[0].shape)

        reductions: list[tuple[Any, Tensor]] = []
        gathers: list[tuple[Any, Tensor]] = []
        for group in self.param_groups:
            gradients = stacked([each.grad for each in group["params"]])
            own = torch.empty_like(gradients[rank])
            work = cgx_py.reduce_scatter(own, gradients, bits=group["bits"], async_op=True)
            reductions.append((work, own))
        # One group is updated while the others travel.
        for key, (group, (work, own)) in enumerate(zip(self.param_groups, reductions, strict=True)):
            work.wait()
            momentum = self.state[group["params"][0]].setdefault("momentum", torch.zeros_like(own))
            update = orthogonalize(own.lerp_(momentum.lerp_(own, 0.05), 0.95))
            weights = stacked(group["params"])
            weights[rank].sub_(update, alpha=group["lr"])
            gathers.append((cgx_py.all_gather(weights, weights[rank], key, async_op=True), weights))
        for group, (work, weights) in zip(self.param_groups, gathers, strict=True):
            work.wait()
            for parameter, new in zip(group["params"], weights.flatten(0, 1), strict=False):
                parameter.copy_(new)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, WIDTH // CONTEXT), nn.Linear(WIDTH, 256)
        self.ups = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(4))
        self.downs = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, text: Tensor) -> Tensor:
        x = self.embed(text).flatten(1)
        for up, down in zip(self.ups, self.downs, strict=True):
            x = x + down(up(nn.functional.rms_norm(x, [WIDTH])).relu())
        logits: Tensor = self.head(nn.functional.rms_norm(x, [WIDTH]))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description="Predicts each byte from the 12 before it.")
    parser.add_argument("--bits", type=int, default=6, help="1 to 8, or 32 for exact")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--pretend-hosts", action="store_true", help="each rank poses as a host")
    args = parser.parse_args()
    if args.pretend_hosts:  # within one host, nothing is cached
        os.environ["CGX_HOST_ID"] = os.environ["RANK"]
    text = "".join(pydoc_data.topics.topics.values()).encode()
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().unfold(0, CONTEXT + 1, 1)

    device = cgx_py.init_process_group()
    torch.manual_seed(0)  # there is no DDP to share the first weights
    model = Model().to(device)
    groups = [{"params": each.parameters()} for each in (model.ups, model.downs)]
    others = [*model.embed.parameters(), *model.head.parameters()]
    optimizers = ShardedMuon(groups, 0.02, args.bits), torch.optim.Adam(others, 3e-3)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(args.steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
        loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
        model.zero_grad()
        loss.backward()
        for each in others:
            assert each.grad is not None
            cgx_py.all_reduce(each.grad, args.bits)
        for optimizer in optimizers:
            optimizer.step()
        if dist.get_rank() == 0 and (step % 50 == 0 or step == args.steps):
            print(f"step {step:4}  loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
