"""Trains under DeepSpeed with both callbacks, stops, and resumes. For torchrun."""

import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader

from cgx_py.integrations import lightning as cgx_lightning
from cgx_py.integrations import transformers as cgx_transformers
from tests.support.deepspeed import import_deepspeed
from tests.support.ranks import raw

FOLDER = Path(sys.argv[1])
DATA = [{"x": x} for x in torch.randn(32, 256, generator=torch.Generator().manual_seed(0))]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().sum(1).mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def weights_of(model):
    return [raw(getattr(each, "ds_tensor", each)) for each in model.parameters()]


def check(callback):
    stats = callback.state.stats()
    assert stats["ratio"] > 7 and stats["weight_cache_bytes"] > 4 * 2 * 256 * 256


def with_trainer(stage):
    def train(name, checkpoint=None):
        config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": stage}}
        arguments = transformers.TrainingArguments(
            FOLDER / f"{name}{stage}",
            **{"per_device_train_batch_size": 4, "max_steps": 8, "save_steps": 4},
            **{"learning_rate": 1e-3, "optim": "adamw_torch", "deepspeed": config},
            **{"report_to": "none", "disable_tqdm": True, "ddp_backend": "gloo"},
        )
        callback = cgx_transformers.CGXCallback(weight_cache=True, layers={"layers.0.weight": 3})
        trainer = transformers.Trainer(Model(), arguments, train_dataset=DATA, callbacks=[callback])
        trainer.train(checkpoint and str(checkpoint))
        assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
        check(callback), dist.barrier()
        return weights_of(trainer.model)

    assert train("first") == train("second", FOLDER / f"first{stage}" / "checkpoint-4")


class OnCpus(lightning.pytorch.accelerators.CPUAccelerator):
    """Lightning gives DeepSpeed only CUDA devices."""

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("cpu", index) for index in range(devices)]


def with_lightning(stage):
    def fit(epochs, checkpoint=None):
        callback = cgx_lightning.CGXCallback(weight_cache=True)
        trainer = lightning.Trainer(
            **{"accelerator": OnCpus(), "devices": 2, "max_epochs": epochs},
            strategy=lightning.pytorch.strategies.DeepSpeedStrategy(stage=stage),
            **{"logger": False, "enable_checkpointing": False, "callbacks": [callback]},
            **{"enable_progress_bar": False, "enable_model_summary": False},
        )
        trainer.fit(model := Model(), DataLoader(DATA, 4), ckpt_path=checkpoint)
        check(callback)
        return trainer, weights_of(model)

    fit(1)[0].save_checkpoint(path := FOLDER / f"lightning{stage}")
    assert fit(2, path)[1] == fit(2)[1]


if __name__ == "__main__":
    os.environ["CGX_HOST_ID"] = os.environ["RANK"]
    dist.init_process_group("gloo")
    import_deepspeed()
    sys.modules["lightning.pytorch.strategies.deepspeed"].CUDAAccelerator = OnCpus
    for stage in (2, 3):
        with_lightning(stage)
    # Without a GPU, Accelerate would take each rank for a job of its own.
    accelerate.PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    accelerate.PartialState._prepare_backend = lambda *_: (
        "gloo",
        accelerate.DistributedType.MULTI_GPU,
    )
    for stage in (2, 3):
        with_trainer(stage)
    dist.barrier()
    dist.destroy_process_group()
