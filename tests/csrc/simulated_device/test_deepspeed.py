"""DeepSpeed on the simulated device, with its own streams."""

import pytest
import torch

import cgx_py
from cgx_py._compression.weights import host_memory
from tests.support.deepspeed import import_deepspeed, initialize, needs_deepspeed
from tests.support.native.simulation import STOCK_NCCL, upload
from tests.support.native.training import make_model
from tests.support.ranks import random_values, raw, squared_error

pytestmark = [pytest.mark.slow, needs_deepspeed]


def use_the_simulated_device():
    """DeepSpeed's own class for the CPU, with CUDA's answers."""
    accelerator = import_deepspeed().get_accelerator()
    device = torch.get_device_module("fake")
    default = device.current_stream()
    vars(accelerator).update(
        device_name=lambda index=None: "fake" if index is None else "fake:0",
        current_device_name=lambda: "fake:0",
        current_device=lambda: 0,
        on_accelerator=lambda tensor: tensor.device.type == "fake",
        is_synchronized_device=lambda: False,
        resolves_data_dependency=lambda: False,
        handles_memory_backpressure=lambda: False,
        default_stream=lambda index=None: default,
        **{name: getattr(device, name) for name in ("stream", "current_stream", "synchronize")},
    )
    type(accelerator).Stream, type(accelerator).Event = map(
        staticmethod, (device.Stream, device.Event)
    )
    type(accelerator).ByteTensor = staticmethod(lambda values: upload(torch.ByteTensor(values)))


def training(fake, rank, world):
    host_memory.pin = lambda memory, device: fake.pin(memory)
    use_the_simulated_device()
    zero = {"overlap_comm": True, "reduce_bucket_size": 40_000}
    zero |= {"stage3_prefetch_bucket_size": 10**5, "stage3_param_persistence_threshold": 200}
    for stage in (2, 3):
        outputs = []
        for options in (None, {"bits": 32, "weight_cache": True}, {"bits": 8}):
            model = make_model().to("fake")
            engine = initialize(stage, zero, model, torch.optim.SGD(model.parameters(), 1e-3))
            state = options and cgx_py.register(engine, **options)
            for step in range(4):
                output = engine(upload(random_values(16, 128, seed=100 * step + rank)))
                engine.backward(output.square().sum())
                engine.step()
            outputs.append(output.detach().cpu())
            if options:
                stats, caches = state.stats(), "weight_cache" in options
                assert stats["weight_cache_bytes"] > 0 if caches else stats["ratio"] > 3
        assert squared_error(outputs[1], outputs[0]) < 1e-12
        assert world > 2 or raw(outputs[1]) == raw(outputs[0])
        assert 1e-9 < squared_error(outputs[2], outputs[0]) < 1e-3


@pytest.mark.parametrize("hosts", ["ab", pytest.param("aabb", marks=pytest.mark.long)])
def test_zero_trains_as_without_cgx(run, hosts):
    run(training, world=len(hosts), hosts=hosts, backend=STOCK_NCCL, timeout=400)
