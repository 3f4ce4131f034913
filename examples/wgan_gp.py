"""Trains a WGAN-GP with extra-gradient steps: two DDP models, a gradient penalty and no_sync.

    pip install ".[examples]"
    torchrun --standalone --nproc-per-node 2 examples/wgan_gp.py

The generator learns a ring of eight blobs. A picture shows its samples as training goes on.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import cgx_py

NOISE, WIDTH, BATCH, CRITIC_BATCHES = 2, 128, 128, 2
BLOBS = torch.view_as_real(torch.exp(2j * math.pi * torch.arange(8) / 8)) * 2


def network(inputs: int, outputs: int) -> DistributedDataParallel:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    layers = nn.Linear(inputs, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, outputs)
    return DistributedDataParallel(nn.Sequential(*layers))


class GAN:
    """An ordinary loop, which knows nothing of CGX."""

    def __init__(self, learning_rate: float = 3e-3) -> None:
        self.generator, self.critic = network(NOISE, 2), network(2, 1)
        self.parameters = [*self.generator.parameters(), *self.critic.parameters()]
        groups: list[dict[str, object]] = [
            {"params": self.generator.parameters(), "lr": learning_rate / 4},
            {"params": self.critic.parameters()},
        ]
        self.optimizer = torch.optim.Adam(groups, learning_rate, betas=(0.0, 0.9))

    def critic_loss(self) -> Tensor:
        real = BLOBS[torch.randint(8, (BATCH,))] + 0.1 * torch.randn(BATCH, 2)
        with torch.no_grad():
            fake = self.generator(torch.randn(BATCH, NOISE))
        between = torch.lerp(real, fake, torch.rand(BATCH, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).relu().square().mean()
        loss: Tensor = self.critic(fake).mean() - self.critic(real).mean() + penalty
        return loss / CRITIC_BATCHES

    def compute_gradients(self) -> None:
        self.generator.zero_grad()
        with self.critic.no_sync():
            (-self.critic(self.generator(torch.randn(BATCH, NOISE))).mean()).backward()
            self.critic.zero_grad()
            for _ in range(CRITIC_BATCHES - 1):
                self.critic_loss().backward()
        self.critic_loss().backward()

    def step(self) -> None:
        """Looks one step ahead, and applies the gradient from there."""
        start = [parameter.detach().clone() for parameter in self.parameters]
        self.compute_gradients()
        self.optimizer.step()
        self.compute_gradients()
        for parameter, value in zip(self.parameters, start, strict=True):
            parameter.detach().copy_(value)
        self.optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a WGAN-GP on a ring of eight blobs.")
    parser.add_argument("--bits", type=int, help="1 to 8, or 32 for exact")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--picture", type=Path, default="wgan_gp.png", help="default: %(default)s")
    args = parser.parse_args()
    if not args.picture.parent.is_dir():
        parser.error(f"--picture {args.picture}: name a file in a folder that exists")

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    gan = GAN()
    states = [cgx_py.register(model, bits=args.bits) for model in (gan.generator, gan.critic)]

    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(gan.optimizer, args.steps)
    shown = sorted({args.steps * tenths // 10 for tenths in (0, 1, 3, 10)})
    figure = Figure(figsize=(3 * len(shown), 3.2), layout="constrained")
    for step in range(args.steps + 1):
        if step > 0:
            gan.step()
            schedule.step()
        if dist.get_rank() == 0 and step in shown:
            samples = gan.generator.module(torch.randn(2000, NOISE)).detach()
            distances, blobs = torch.cdist(samples, BLOBS).min(1)
            hits = blobs[distances < 0.3].bincount(minlength=8) / len(samples)
            title = f"step {step}: {hits.sum():.0%} on {(hits > 0.01).sum()} blobs"
            print(title, flush=True)
            axes = figure.add_subplot(1, len(shown), shown.index(step) + 1)
            axes.scatter(BLOBS[:, 0], BLOBS[:, 1], s=700, color="0.88")
            axes.scatter(samples[:, 0], samples[:, 1], s=2)
            axes.set(title=title, xlim=(-3, 3), ylim=(-3, 3), xticks=[], yticks=[], aspect=1)

    if dist.get_rank() == 0:
        figure.savefig(args.picture, dpi=80)
        ratios = " and ".join(f"{state.stats()['ratio']:.1f}x" for state in states)
        print(f"{ratios} fewer bytes\nsaved {args.picture}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
