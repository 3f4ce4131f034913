"""Choosing codes: the nearest one, the first ones by k-means, and those to replace."""

import math
from typing import Any

import torch
from torch import Tensor

from .statistics import Totals

_MOST_DISTANCES = 1 << 25  # at a time


def pool_size(codebook_size: int) -> int:
    """Vectors for k-means, from all ranks together."""
    return max(4 * codebook_size, 4096)


def replacements_per_step(codebook_size: int) -> int:
    """Candidates travel with every step, whether or not a code is dead, so they are limited."""
    return min(codebook_size, max(codebook_size // 4, 256))


def nearest(vectors: Tensor, codes: Tensor) -> Tensor:
    energies = codes.square().sum(1)
    chunks = vectors.split(max(1, _MOST_DISTANCES // len(codes)))
    return torch.cat([energies.addmm(chunk, codes.T, alpha=-2).argmin(1) for chunk in chunks])


def kmeans(
    samples: Tensor, weights: Tensor, size: int, iterations: int, cosine: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `size` means and their weights, starting from the first samples.

    The samples are rounded to a grid of about 20 bits and held as whole numbers in fp64. Every sum
    is then exact, so ranks get the same bits whatever their hardware adds first.
    """
    weights = weights.double().round()
    bits = min((50 - samples.size(1).bit_length()) // 2, 52 - int(weights.sum()).bit_length())
    unit = 2.0 ** (math.frexp(float(samples.abs().max()))[1] - bits)
    points = (samples.double() / unit).round()
    weighted = points * weights[:, None]
    means = points[torch.arange(size, device=points.device) % len(points)]
    for _ in range(max(iterations, 1)):
        closest = nearest(points, means)
        counts = weights.new_zeros(size).index_add_(0, closest, weights)
        if iterations == 0:
            break
        moved = torch.zeros_like(means).index_add_(0, closest, weighted)
        moved = (moved / counts.clamp(min=1)[:, None]).round()
        if cosine:
            moved = (moved / moved.square().sum(1, keepdim=True).sqrt().clamp(min=1) / unit).round()
        means = torch.where(counts[:, None] > 0, moved, means)
    return (means * unit).float(), counts.float()


def kmeans_by_head(totals: Totals, found: int, *options: Any) -> tuple[Tensor, ...]:
    """`kmeans` on each head's first `found` samples."""
    heads = zip(totals.samples[:, :found], totals.weights[:, :found], strict=True)
    return tuple(map(torch.stack, zip(*(kmeans(*head, *options) for head in heads), strict=True)))


def replacement_ranks(dead: Tensor, usage: Tensor) -> Tensor:
    """Each dead code's place in the queue for a replacement, the least used first."""
    order = usage.masked_fill(~dead, math.inf).argsort(dim=-1, stable=True)
    return order.argsort(dim=-1)
