"""Trains a VQ-VAE on photographs, with compressed gradients and an exact codebook.

    pip install ".[examples]"
    torchrun --standalone --nproc-per-node 2 examples/vqvae.py --bits 4

It saves a picture of held-out patches, their reconstructions, and how often each code is used.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import cgx_py

PATCH, BATCH, CODES, DIM = 32, 16, 256, 16


class VQVAE(nn.Module):
    """One code for every 4 x 4 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(3, 32, 4, 2, 1), nn.GELU()),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.GELU()),
            nn.Conv2d(64, DIM, 3, 1, 1),
        )
        self.quantizer = cgx_py.VectorQuantizer(DIM, CODES, decay=0.95)
        self.decoder = nn.Sequential(
            *(nn.Conv2d(DIM, 64, 3, 1, 1), nn.GELU()),
            *(nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.GELU()),
            nn.ConvTranspose2d(32, 3, 4, 2, 1),
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, indices, commitment = self.quantizer(self.encoder(pixels - 0.5).movedim(1, -1))
        return self.decoder(codes.movedim(-1, 1)) + 0.5, indices, commitment


def load_patches(paths: list[Path] | None) -> tuple[Tensor, Tensor]:
    """Returns tiles to crop training patches from, and held-out patches from every fifth tile."""
    photos = [Image.open(path).convert("RGB") for path in paths or []]
    tiles = torch.cat(
        [
            cut(torch.tensor(np.array(photo)).movedim(-1, 0)[None] / 255, 2 * PATCH)
            for photo in photos or load_sample_images().images
        ]
    )
    held_out = torch.arange(len(tiles)) % 5 == 2
    return tiles[~held_out], cut(tiles[held_out], PATCH)


def cut(images: Tensor, size: int) -> Tensor:
    return images.unfold(2, size, size).unfold(3, size, size).movedim(1, 3).flatten(0, 2)


def draw_batch(tiles: Tensor) -> Tensor:
    corners = torch.randint(PATCH + 1, (BATCH, 2)).tolist()
    chosen = zip(tiles[torch.randint(len(tiles), (BATCH,))], corners, strict=True)
    return torch.stack([tile[:, y : y + PATCH, x : x + PATCH] for tile, (y, x) in chosen])


def save_picture(path: Path, title: str, patches: Tensor, decoded: Tensor, usage: Tensor) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    *rows, bars = figure.subplots(3, height_ratios=[1, 1, 1.6])
    shown = torch.linspace(0, len(patches) - 1, 10).long()
    for axes, images, label in zip(rows, (patches, decoded), ("held out", "decoded"), strict=True):
        padded = nn.functional.pad(images[shown].clamp(0, 1), (1, 1), value=1)
        axes.imshow(torch.cat(list(padded), 2).movedim(0, -1))
        axes.set(xticks=[], yticks=[], ylabel=label, frame_on=False)
    bars.bar(range(CODES), usage.sort(descending=True).values, width=1)
    bars.set(xlabel="codes, by use", ylabel="uses", yscale="log", xlim=(-1, CODES))
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a VQ-VAE on patches of photographs.")
    parser.add_argument("--bits", type=int, help="1 to 8, or 32 for exact")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--images", type=Path, nargs="+", help="default: scikit-learn's two")
    parser.add_argument("--picture", type=Path, default="vqvae.png", help="default: %(default)s")
    args = parser.parse_args()
    if not args.picture.parent.is_dir():
        parser.error(f"--picture {args.picture}: name a file in a folder that exists")
    tiles, held_out = load_patches(args.images)

    dist.init_process_group("gloo")
    torch.manual_seed(1000 * args.seed + dist.get_rank())
    model = DistributedDataParallel(VQVAE())
    state = cgx_py.register(model, bits=args.bits)  # finds the codebook

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for step in range(1, args.steps + 1):
        pixels = draw_batch(tiles)
        decoded, _, commitment = model(pixels)
        error = nn.functional.mse_loss(decoded, pixels)
        optimizer.zero_grad()
        (error + commitment).backward()
        optimizer.step()
        schedule.step()
        if dist.get_rank() == 0 and step % 100 == 0:
            print(f"step {step:5}  squared error {error.item():.5f}", flush=True)

    if dist.get_rank() == 0:  # the others need not take part
        with torch.no_grad():
            decoded, indices, _ = model.eval()(held_out)
        usage = indices.flatten().bincount(minlength=CODES)
        perplexity = torch.special.entr(usage / usage.sum()).sum().exp()
        summary = (
            f"held-out error {nn.functional.mse_loss(decoded, held_out):.6f}, "
            f"{usage.count_nonzero()} of {CODES} codes used, perplexity {perplexity:.1f}, "
            f"{state.stats()['ratio']:.1f}x fewer gradient bytes"
        )
        save_picture(args.picture, summary, held_out, decoded, usage)
        print(f"{summary}\nsaved {args.picture}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
