"""Training steps under several kinds of parallelism."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support.deepspeed import BF16, initialize
from tests.support.two_hosts import bytes_on_link

WIDTH = int(os.getenv("JOB_WIDTH", "512"))


def block(depth=2):
    torch.manual_seed(0)
    return nn.Sequential(
        *(each for _ in range(depth) for each in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    )


def stepper(models, backward, optimizer=torch.optim.AdamW):
    optimizers = [optimizer(each.parameters(), lr=2e-5) for each in models]
    generator = torch.Generator().manual_seed(dist.get_rank())

    def step():
        backward(torch.randn(16, WIDTH, generator=generator))
        for each in optimizers:
            each.step()
            each.zero_grad()

    return step


def in_turn(*models):
    return stepper(models, lambda x: nn.Sequential(*models)(x).float().square().mean().backward())


def sharded(model, mesh):
    return fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))


def mesh_of(outer, inner):
    """The first dimension crosses the hosts."""
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=(outer, inner))


def pipeline(names=("dp", "pp"), wrap=None):
    """The second stage is three times as large as the first."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    mesh = mesh_of(*names)
    index = mesh["pp"].get_local_rank()
    model = block(1 + 2 * index)
    if wrap:
        model = wrap(model, mesh["dp"])
    else:
        model = DistributedDataParallel(model, process_group=mesh["dp"].get_group())
    # Stock DDP fails after the passes that would find these shapes.
    like = torch.empty(8, WIDTH, dtype=torch.bfloat16 if wrap else torch.float32)
    given, made = like.clone().requires_grad_() if index else like.float(), like.requires_grad_()
    group = mesh["pp"].get_group()
    stage = PipelineStage(model, index, 2, torch.device("cpu"), given, made, group=group)
    schedule = ScheduleGPipe(stage, 2, lambda y, x: (y.float() - x).square().mean())
    return stepper([model], lambda x: schedule.step(target=x) if index else schedule.step(x))


def by_hand(reduce):
    model = block()

    def backward(x):
        model(x).square().mean().backward()
        for each in model.parameters():
            reduce(each.grad)

    return stepper([model], backward)


def under_deepspeed(stage):
    """It steps its optimizer once for each of the two groups."""
    model = block()
    optimizer = torch.optim.AdamW([{"params": each.parameters()} for each in model[::2]], lr=2e-5)
    buckets = {"reduce_bucket_size": 10**6}
    engine = initialize(stage, buckets, model, optimizer, **BF16)

    def step():
        engine.backward(engine(torch.randn(16, WIDTH).bfloat16()).float().square().mean())
        engine.step()

    return step


def averaged():
    """In bf16, which torch's averager sends as it is."""
    model = block().bfloat16()
    is_run = os.getenv("_CGX_RUN")
    averager = (sys.modules["cgx_py"].ModelAverager if is_run else PeriodicModelAverager)(period=2)

    def backward(x):
        model(x.bfloat16()).square().mean().backward()
        averager.average_parameters(model.parameters())

    return stepper([model], backward)


JOBS = {
    "averaged": averaged,
    "zero 2": lambda: under_deepspeed(2),
    "fsdp1": lambda: in_turn(FullyShardedDataParallel(block(), device_id=torch.device("cpu"))),
    # Under `cgx run`, it has taken the advice.
    "by hand": lambda: by_hand(
        (sys.modules["cgx_py"] if os.getenv("_CGX_RUN") else dist).all_reduce
    ),
    "ddp": lambda: in_turn(DistributedDataParallel(block()), DistributedDataParallel(block(1))),
    "fsdp": lambda: in_turn(sharded(block(4), init_device_mesh("cpu", (dist.get_world_size(),)))),
    "hsdp": lambda: in_turn(sharded(block(4), mesh_of("replicate", "shard"))),
    "pipeline": pipeline,
    "pipeline across": lambda: pipeline(("pp", "dp")),
    "sharded pipeline": lambda: pipeline(wrap=sharded),
}


def bytes_per_step(job, count, steps=10):
    """By `count`, from the third step on."""
    step, counts = JOBS[job](), []
    for _ in range(steps):
        step()
        dist.barrier()
        counts.append(count())
        dist.barrier()
    return (counts[-1] - counts[1]) / (steps - 2)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    sent = bytes_per_step(sys.argv[1], bytes_on_link)
    if dist.get_rank() == 0:
        print(sent)
    dist.destroy_process_group()
