"""Training jobs on real data."""

import argparse
import dataclasses
import functools
import gzip
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._cli.demo import ByteTransformer, load_windows

from . import language
from .bfloat16 import products_in_float

# Where Debian's and Ubuntu's package dataset-fashion-mnist puts its files.
IMAGES = Path("/usr/share/datasets/fashion-mnist")
NAMES = ["gpt", "cnn"]
FROM_SCRATCH = ["words", "words-muon", "words-sgd"]
PRETRAINED = ["finetune", "lora"]

Data = tuple[Tensor, ...]


@dataclasses.dataclass
class Task:
    make_model: Callable[[], nn.Module]  # whose forward returns the loss
    make_optimizers: Callable[[nn.Module], list[torch.optim.Optimizer]]
    training: Data
    held_out: Data
    batch: int  # per rank
    warmup: int = 20  # steps

    def to(self, device: str) -> "Task":
        training, held_out = (
            tuple(each.to(device) for each in data) for data in (self.training, self.held_out)
        )
        return dataclasses.replace(self, training=training, held_out=held_out)

    def steps(self, ddp: nn.Module, seed: int, count: int) -> Iterator[int]:
        """Trains, and yields each step's number between its backward and its update."""

        def rate(step: int) -> float:
            return min((step + 1) / self.warmup, 1, 2 * (1 - step / count))

        optimizers = self.make_optimizers(ddp)
        engine: Any = ddp if hasattr(ddp, "backward") else None  # DeepSpeed's
        schedules = [torch.optim.lr_scheduler.LambdaLR(each, rate) for each in optimizers]
        batches = torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())
        for step in range(1, count + 1):
            picks = torch.randint(len(self.training[0]), (self.batch,), generator=batches)
            ddp.zero_grad()
            loss = ddp(*(each[picks] for each in self.training))
            engine.backward(loss) if engine else loss.backward()
            yield step
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                (engine or optimizer).step()
                schedule.step()

    def true_errors(self, steps: int, **options: object) -> tuple[torch.Tensor, int]:
        """Trains. Returns the relative errors by step and large layer, and all bytes sent."""
        torch.manual_seed(0)
        ddp = DistributedDataParallel(self.make_model())
        state = cgx_py.register(ddp, **options)  # type: ignore[arg-type]
        large = [each for each in ddp.parameters() if each.dim() > 1 and each.numel() >= 1024]
        truths: dict[torch.Tensor, torch.Tensor] = {}
        for each in large:
            each.register_hook(
                lambda grad, each=each: truths.update({each: grad / dist.get_world_size()})
            )
        errors = []
        for _ in self.steps(ddp, 0, steps):
            for each in large:
                dist.all_reduce(truth := truths[each].contiguous())
                assert each.grad is not None
                errors.append(float((each.grad - truth).norm() / truth.norm()))
        stats = state.stats()
        return torch.tensor(errors).view(steps, -1), stats["bytes_sent"] + stats["bytes_measuring"]

    @torch.no_grad()
    def held_out_loss(self, model: nn.Module, most: int | None = None) -> float:
        """Collective."""
        own = [each[:most][dist.get_rank() :: dist.get_world_size()] for each in self.held_out]
        total = torch.zeros(2)
        for batch in zip(*(each.split(8 * self.batch) for each in own), strict=True):
            total += torch.tensor([float(model(*batch)), 1]) * len(batch[0])
        dist.all_reduce(total)
        return float(total[0] / total[1])


class _Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * 7 * 7, 192), nn.ReLU(), nn.Linear(192, 10)),
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(images / 90 - 0.8), labels.long())


def _read_images(folder: Path, part: str) -> Data:
    def read(name: str, header: int) -> Tensor:
        try:
            data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        except OSError as error:
            raise SystemExit(
                f"cannot read Fashion-MNIST ({error}): apt install dataset-fashion-mnist, or name "
                "the folder of its four .gz files with --images"
            ) from None
        return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8)


def _adamw(lr: float, model: nn.Module) -> list[torch.optim.Optimizer]:
    trained = [each for each in model.parameters() if each.requires_grad]
    return [torch.optim.AdamW(trained, lr, fused=True)]


def _sgd(lr: float, model: nn.Module) -> list[torch.optim.Optimizer]:
    return [torch.optim.SGD(model.parameters(), lr, momentum=0.9)]


class _Muon(torch.optim.Muon):
    """It orthogonalizes in bf16, which many processors do very slowly."""

    def step(self, closure: Any = None) -> Any:
        with products_in_float(self.param_groups[0]["params"][0].device):
            return super().step(closure)


def _muon(lr: float, model: nn.Module) -> list[torch.optim.Optimizer]:
    """Muon takes the blocks' matrices, and AdamW the rest."""
    hidden: list[Tensor] = []
    rest: list[Tensor] = []
    for name, each in model.named_parameters():
        (hidden if "blocks." in name and each.dim() == 2 else rest).append(each)
    muon = _Muon(hidden, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    return [muon, torch.optim.AdamW(rest, lr, fused=True)]


def load(name: str, images: Path) -> Task:
    """One of NAMES."""
    if name == "gpt":
        training, held_out = load_windows()
        return Task(ByteTransformer, functools.partial(_adamw, 3e-3), (training,), (held_out,), 8)
    data = _read_images(images, "train"), _read_images(images, "t10k")
    return Task(_Classifier, functools.partial(_sgd, 0.05), *data, 48)


def load_language(name: str, args: argparse.Namespace) -> Task:
    """One of FROM_SCRATCH or PRETRAINED."""
    make_model: Callable[[], nn.Module]
    text = args.text and Path(args.text).read_text(errors="replace")
    if name in PRETRAINED:
        folder = language.find_model(args.model)
        windows = language.token_windows(text or language.language_reference(), folder)
        make_model = functools.partial(language.Pretrained, folder, lora=name == "lora")
        batch, warmup, held_out = 2, 3, 32
    else:
        windows = language.word_windows(text or language.standard_library(), args.vocabulary)
        sizes = args.vocabulary, args.width, args.layers
        make_model = functools.partial(language.WordTransformer, *sizes)
        batch, warmup, held_out = 8, 20, 512
    held_out = args.held_out or held_out
    if not args.ranks <= held_out <= len(windows) // 2:
        raise SystemExit(
            f"--held-out {held_out}: expected from {args.ranks}, one for each rank, to "
            f"{len(windows) // 2}, half of the text's windows of {language.CONTEXT} tokens"
        )
    make_optimizers, lr = {
        "words": (_adamw, 3e-3),
        "words-muon": (_muon, 3e-3),
        "words-sgd": (_sgd, 0.1),
        "finetune": (_adamw, 1e-4),
        "lora": (_adamw, 1e-3),
    }[name]
    optimizers = functools.partial(make_optimizers, args.lr or lr)
    data = (windows[held_out:],), (windows[:held_out],)
    return Task(make_model, optimizers, *data, args.batch or batch, warmup)
