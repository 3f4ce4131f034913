"""Trains a byte-level language model with DDP and compressed gradients.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py --bits 4
    mpirun -n 2 python examples/train_ddp.py --bits auto

Only the lines that use `cgx_py` or `state` differ from plain DDP.
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import cgx_py

CONTEXT, BATCH = 12, 256


def main() -> None:
    parser = argparse.ArgumentParser(description="Predicts each byte from the 12 before it.")
    parser.add_argument("--bits", help="1 to 8, 32 for exact, or auto")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    args = parser.parse_args()
    text = (
        args.text.read_bytes() if args.text else "".join(pydoc_data.topics.topics.values()).encode()
    )
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().unfold(0, CONTEXT + 1, 1)

    device = cgx_py.init_process_group()
    torch.manual_seed(dist.get_rank())  # each rank draws its own batches; DDP shares the weights
    model = DistributedDataParallel(
        nn.Sequential(
            nn.Embedding(256, 32),
            nn.Flatten(),
            nn.Linear(CONTEXT * 32, 512),
            nn.GELU(),
            nn.Linear(512, 256),
        ).to(device)
    )
    state = cgx_py.register(model, bits=args.bits)

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
        loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step % 50 == 0 or step in (1, args.steps)):
            ratio = state.stats()["ratio"]
            print(f"step {step:4}  loss {loss.item():.3f}  {ratio:.1f}x fewer bytes", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
