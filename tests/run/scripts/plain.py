import os
import sys

import torch
import torch.distributed as dist
from counting import DATA, Counter, Net


def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(Net())
    counter = Counter(model)
    for batch in DATA[rank:40:2]:
        model(**batch)["loss"].backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad
            each.grad = None
    counter.report()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] in ("spawn", "fork"):
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[1])
    else:
        assert ("launch" in sys.argv) == (sys.argv[1] == f"--local-rank={os.getenv('RANK')}")
        train(int(os.getenv("RANK") or os.getenv("PMI_RANK") or os.environ["SLURM_PROCID"]))
