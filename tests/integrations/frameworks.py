"""Trains with each framework, stops, and resumes. For torchrun."""

import contextlib
import csv
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.utils.data import DataLoader

import cgx_py
from cgx_py.integrations import lightning as cgx_lightning
from cgx_py.integrations import transformers as cgx_transformers
from tests.support import sockets
from tests.support.ranks import raw
from tests.support.vq.models import DIM, make_quantizer

FOLDER = Path(sys.argv[1])
DATA = [{"x": x} for x in torch.randn(32, 256, generator=torch.Generator().manual_seed(0))]
# With error feedback, each rank has a state of its own.
FOR_DDP, FOR_FSDP = {"error_feedback": True}, {"weight_bits": 2}
FOR_FSDP1 = {"weight_cache": True, "layers": {"layers.0.weight": 3}}


class Model(lightning.LightningModule):
    def __init__(self, is_sharded=False, teacher=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
        if teacher:
            self.teacher, self.strict_loading = teacher.requires_grad_(False), False
        self.written, self.is_sharded = [], is_sharded

    def configure_model(self):
        if self.is_sharded:
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        self.written.append(sockets.bytes_written())
        return {"loss": (self.layers(x) - x).square().sum(1).mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.layers.parameters(), lr=1e-3)


def weights_of(model):
    return [raw(getattr(each, "to_local", each.detach)()) for each in model.parameters()]


def check_bytes(model):
    assert 0 < model.written[2] - model.written[1] < 4 * 2 * 256 * 257 / 6


def with_lightning(is_sharded):
    def fit(epochs, checkpoint=None, with_callback=True, teacher=None):
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1) if is_sharded else "ddp"
        callback = cgx_lightning.CGXCallback(**(FOR_FSDP if is_sharded else FOR_DDP))
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            max_epochs=epochs,
            callbacks=[callback] * with_callback,
            logger=lightning.pytorch.loggers.CSVLogger(FOLDER, version=int(is_sharded)),
            log_every_n_steps=2,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model := Model(is_sharded, teacher), DataLoader(DATA, 4), ckpt_path=checkpoint)
        return trainer, model

    trainer, model = fit(1)
    trainer.save_checkpoint(path := FOLDER / f"lightning{is_sharded}.ckpt")
    check_bytes(model)
    trainer, unbroken = fit(2)
    if trainer.is_global_zero:
        with Path(trainer.log_dir, "metrics.csv").open() as file:
            rows = list(csv.DictReader(file))
        assert [row["step"] for row in rows] == ["1", "3", "5", "7"]
        assert float(rows[-1]["cgx/ratio"]) > 7 and 0 < float(rows[-1]["cgx/worst_error"]) < 1
    else:
        trainer.log_dir  # noqa: B018, since it is collective
    assert weights_of(fit(2, path)[1]) == weights_of(unbroken)
    if not is_sharded:
        trainer, model = fit(2, path, teacher=nn.Linear(64, 64))
        assert weights_of(model.layers) == weights_of(unbroken)
        fit(1, teacher=nn.Linear(64, 64))[0].save_checkpoint(path)
        assert weights_of(fit(2, path, teacher=nn.Identity())[1]) == weights_of(unbroken)
        fit(1, with_callback=False)[0].save_checkpoint(path)
        with pytest.warns(UserWarning, match="has no CGX state"):
            fit(2, path)


def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model = fabric.setup(module := Model())
    state = cgx_py.register(model, layers={"layers.0.weight": 3})
    for batch in DATA[fabric.global_rank : 6 : 2]:
        fabric.backward(model(batch["x"][None])["loss"])
    check_bytes(module)
    assert state.stats()["layers"]["layers.0.weight"]["bits"] == 3


def with_accelerate():
    accelerator, module = accelerate.Accelerator(cpu=True), Model()
    parts = module, module.configure_optimizers(), DataLoader(DATA, 4)
    model, optimizer, batches = accelerator.prepare(*parts)
    accelerator.register_for_checkpointing(cgx_py.register(model))
    for batch in batches:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    check_bytes(module)
    accelerator.save_state(FOLDER / "accelerate")
    accelerator.wait_for_everyone()
    accelerator.load_state(FOLDER / "accelerate")


class Logger(transformers.TrainerCallback):
    def on_log(self, *args, logs, **kwargs):
        if "loss" in logs:
            self.last = dict(logs)


def with_trainer(is_sharded):
    folder = FOLDER / f"trainer{is_sharded}"
    sharding = {
        "version": 2,
        "auto_wrap_policy": "NO_WRAP",
        "state_dict_type": "SHARDED_STATE_DICT",
    }
    options = {"fsdp": True, "fsdp_config": sharding, "optim": "adamw_torch"} if is_sharded else {}

    def train(name, checkpoint=None):
        arguments = transformers.TrainingArguments(
            folder / name,
            per_device_train_batch_size=4,
            max_steps=8,
            save_steps=4,
            logging_steps=4,
            learning_rate=1e-3,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        if is_sharded:  # Accelerate shards only on GPUs
            accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        callbacks = [
            logger := Logger(),
            cgx_transformers.CGXCallback(**(FOR_FSDP if is_sharded else FOR_DDP)),
        ]
        trainer = transformers.Trainer(Model(), arguments, train_dataset=DATA, callbacks=callbacks)
        trainer.train(checkpoint and str(checkpoint))
        assert logger.last["cgx/ratio"] == trainer.state.log_history[-2]["cgx/ratio"] > 7
        dist.barrier()
        return trainer.model

    check_bytes(unbroken := train("first"))
    checkpoint = folder / "first" / "checkpoint-4"
    assert weights_of(train("second", checkpoint)) == weights_of(unbroken)
    if is_sharded:
        return
    first, second = (checkpoint / f"cgx_state_{rank}.pt" for rank in range(2))
    whole, later = second.read_bytes(), checkpoint.with_name("checkpoint-8") / first.name
    results = []
    for harm, problem in [
        (first.unlink, "rank 0 got FileNotFoundError"),
        (lambda: first.write_bytes(later.read_bytes()), "of different steps"),
        (lambda: second.write_bytes(whole[: len(whole) // 2]), "rank 1 got"),
    ]:
        if dist.get_rank() == 0:
            harm()
        dist.barrier()
        with pytest.warns(UserWarning, match=f"CGX starts anew.*{problem}"):
            results.append(weights_of(train("third", checkpoint)))
    assert results[0] == results[1] == results[2] != weights_of(unbroken)


class Quantizing(Model):
    def __init__(self):
        super().__init__()
        self.layers[1] = make_quantizer("euclidean", sync_codebook=False)
        self.layers[0], self.layers[2] = nn.Linear(256, DIM), nn.Linear(DIM, 256)

    def forward(self, x):
        codes, _, loss = self.layers[1](self.layers[0](x)[None])
        return {"loss": (self.layers[2](codes[0]) - x).square().mean() + loss.sum()}


def with_codebooks():
    first, second = Quantizing(), Quantizing()
    start = raw(first.layers[1].codebook)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    trainer = lightning.Trainer(max_epochs=1, callbacks=[cgx_lightning.CGXCallback()], **options)
    trainer.fit(first, DataLoader(DATA, 4))
    options = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(FOLDER / "codebooks", max_steps=2, **options)
    callbacks = [cgx_transformers.CGXCallback()]
    transformers.Trainer(second, arguments, train_dataset=DATA, callbacks=callbacks).train()
    for model in (first, second):
        dist.all_gather_object(codes := [None, None], raw(model.layers[1].codebook))
        assert codes[0] == codes[1] != start


def pose_as_gpus():
    """FSDP1 needs to be told of the CPU, and cannot offload from it before torch 2.14."""
    stock = FullyShardedDataParallel.__init__
    FullyShardedDataParallel.__init__ = lambda *args, **options: stock(
        *args, **options | {"device_id": torch.device("cpu")}
    )
    FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()


class OnTheCpu(lightning.pytorch.strategies.FSDPStrategy):
    """Lightning refuses the CPU for the class itself."""


class Forgetful(Model):
    def configure_optimizers(self):
        """On the CPU, FSDP1 does not restore the moments."""
        return torch.optim.AdamW(self.layers.parameters(), lr=1e-3, betas=(0.0, 0.0))


def check_fsdp1(state):
    stats = state.stats()
    assert (
        stats["ratio"] > 6 and 0 < stats["weight_bytes_sent"] < stats["weight_bytes_uncompressed"]
    )
    assert [stats["layers"][f"layers.{at}.weight"]["bits"] for at in (0, 2)] == [3, 4]


def with_lightning_and_fsdp1():
    def fit(epochs, checkpoint=None):
        callback = cgx_lightning.CGXCallback(**FOR_FSDP1)
        strategy = OnTheCpu(auto_wrap_policy={nn.Linear})
        options = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "logger": False}
        options |= {f"enable_{each}": False for each in ("checkpointing", "progress_bar")}
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], **options)
        trainer.fit(model := Forgetful(), DataLoader(DATA, 4), ckpt_path=checkpoint)
        check_fsdp1(callback.state)
        return trainer, weights_of(model)

    fit(1)[0].save_checkpoint(path := FOLDER / "fsdp1.ckpt")
    assert fit(2, path)[1] == fit(2)[1]


def with_trainer_and_fsdp1():
    def train(name, checkpoint=None):
        sharding = {"version": 1, "min_num_params": 1000, "state_dict_type": "SHARDED_STATE_DICT"}
        sharding |= {"sync_module_states": False, "auto_wrap_policy": "SIZE_BASED_WRAP"}
        options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "max_steps": 4}
        options |= {"fsdp": True, "fsdp_config": sharding, "optim": "sgd", "save_steps": 2}
        arguments = transformers.TrainingArguments(FOLDER / name, **options)
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        callbacks = [callback := cgx_transformers.CGXCallback(**FOR_FSDP1)]
        trainer = transformers.Trainer(Model(), arguments, train_dataset=DATA, callbacks=callbacks)
        trainer.train(checkpoint)
        assert "FSDP1" in repr(callback.state)
        check_fsdp1(callback.state)
        dist.barrier()
        return weights_of(trainer.model)

    assert train("fsdp1") == train("resumed", str(FOLDER / "fsdp1" / "checkpoint-2"))


if __name__ == "__main__" and sys.argv[2:] == ["fsdp1"]:
    pose_as_gpus()
    with_lightning_and_fsdp1()
    with_trainer_and_fsdp1()
    dist.destroy_process_group()
elif __name__ == "__main__":
    for make in (cgx_lightning.CGXCallback, cgx_transformers.CGXCallback):
        with pytest.raises(ValueError, match='unknown compression setting "bit"'):
            make(bit=4)
    with_lightning(is_sharded=False)
    with_lightning(is_sharded=True)
    with_fabric()
    with_accelerate()
    with_trainer(is_sharded=False)
    with_codebooks()
    with_trainer(is_sharded=True)
    dist.barrier()
    dist.destroy_process_group()
