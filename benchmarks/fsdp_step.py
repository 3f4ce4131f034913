"""Bytes, time, memory and loss of training a bf16 transformer under FSDP or DeepSpeed's ZeRO.

Unless `--model` names a pretrained one, the model starts from random weights and predicts the words
of Python's standard library. AdamW keeps the weights in fp32. All methods of a task start alike,
see the same batches, and take turns step by step. "bits" is what all hosts together put on the
link, per weight and step. "rank_MB" is measured under FSDP2 only.
"""

import argparse
import contextlib
import dataclasses
import gc
import os
import statistics
from typing import Any

import torch
import torch.distributed as dist
from harness import language, launch, links, sharding, sockets, tasks, zero
from harness.report import Report, make_parser
from harness.sharding import Method

import cgx_py

_METHODS = {
    "stock": Method(),
    "exact": Method({"bits": 32}),
    "gradients": Method({}),
    "no-reshard": Method({}, reshards=False),
    "hsdp": Method({}, is_hybrid=True),
    "weights-8": Method({"weight_bits": 8}),
    "weights-6": Method({"weight_bits": 6}),
    "weights-4": Method({"weight_bits": 4}),
    "cache": Method({"weight_cache": True}),
    "no-traffic": Method(sends=False),
}
# Each task's learning rate, and its methods beside stock FSDP2.
_TASKS = {
    "finetune": (2e-5, "exact gradients no-reshard hsdp cache no-traffic"),
    "lora": (1e-3, "gradients no-reshard hsdp cache no-traffic"),
    "pretrain": (1e-3, "weights-8 cache"),
}
_OF_DEEPSPEED = "stock", "exact", "gradients", "cache", "no-traffic"
# Each library's methods.
_LIBRARIES = {"fsdp2": tuple(_METHODS), "fsdp1": _OF_DEEPSPEED[:-1]}
_LIBRARIES |= {f"zero{stage}": _OF_DEEPSPEED for stage in (1, 2, 3)}
_WARM_UP = 4


def _make_model(task: str, args: argparse.Namespace) -> Any:
    torch.manual_seed(args.seed)
    if args.model:
        return sharding.Bfloat16Pretrained(language.find_model(args.model), task == "lora")
    model = sharding.Bfloat16Transformer(args.vocabulary, args.width, args.layers)
    if task == "lora":
        model.add_lora()
    return model


class _Run:
    def __init__(
        self, name: str, method: Method, words: tasks.Task, args: argparse.Namespace
    ) -> None:
        self.model = model = _make_model(name, args).to(args.device)
        self.weights: int = sum(each.numel() for each in model.parameters())
        blocks = list(model.blocks)
        if args.library == "fsdp2":
            sharding.under_fsdp2(model, blocks, method, args.device, args.hosts or args.ranks)
        elif args.library == "fsdp1":
            self.model = zero.under_fsdp1(model, blocks, args.device)
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(trained, args.lr or _TASKS[name][0], fused=True)
        ]
        self.around_step: Any = contextlib.nullcontext
        if args.library.startswith("zero"):
            stage = int(args.library[-1])
            self.model = zero.under_deepspeed(model, self.optimizers[0], stage, args.device)
            self.around_step = self.around_step if method.sends else zero.without_traffic
        options: dict[str, Any] = {"bits": args.bits[0], **(method.options or {})}
        self.state = None if method.options is None else cgx_py.register(self.model, **options)
        task = dataclasses.replace(
            words, make_optimizers=lambda _: self.optimizers, warmup=max(1, args.steps // 30)
        )
        # Without --loss, the run ends before the learning rate decays.
        self._steps = task.steps(self.model, args.seed, args.steps * (1 if args.loss else 2))
        self.seconds: list[float] = []
        self.sent: list[float] = []

    def step(self, args: argparse.Namespace) -> None:
        ranks_per_host = args.ranks // (args.hosts or args.ranks)
        sent = links.bytes_on_the_link if args.link else sockets.bytes_written
        launch.now(args)
        dist.barrier()
        before, start = sent(), launch.now(args)
        with self.around_step():
            next(self._steps)
        self.seconds.append(launch.now(args) - start)
        dist.barrier()
        self.sent.append((sent() - before) / (ranks_per_host if args.link else 1))

    def bits(self) -> float:
        """Collective."""
        total = torch.tensor(statistics.mean(self.sent[_WARM_UP:]), dtype=torch.float64)
        dist.all_reduce(total)
        return 8 * total.item() / self.weights


def prepare(args: argparse.Namespace) -> None:
    if len(args.bits) > 1:
        raise SystemExit(f"--bits {args.bits}: expected one width, for the gradients")
    if unknown := set(args.methods or ()) - set(_LIBRARIES[args.library]):
        known = ", ".join(_LIBRARIES[args.library])
        raise SystemExit(f"--methods {unknown.pop()}: expected {known} for {args.library}")
    if args.model:
        language.find_model(args.model)
    if args.steps <= _WARM_UP:
        raise SystemExit(f"--steps {args.steps}: expected more than the {_WARM_UP} that warm up")
    if not args.link and "RANK" in os.environ and launch.is_self_started():
        os.environ.setdefault("CGX_HOST_ID", os.environ["RANK"])  # a cache is for other hosts


def main(args: argparse.Namespace) -> None:
    if args.model:
        folder, count = language.find_model(args.model), 64
        windows = language.token_windows(language.language_reference(), folder)
    else:
        windows, count = language.word_windows(language.standard_library(), args.vocabulary), 512
    data = (windows[count:],), (windows[:count],)
    words = tasks.Task(torch.nn.Module, lambda _: [], *data, args.batch).to(args.device)
    columns = {"task": "9", "method": "11", "bits": "6.2f", "step_ms": "8.1f", "speedup": "8.2f"}
    columns |= {"rank_MB": "8.1f", "cache_MB": "9.1f"} | ({"loss": "8.4f"} if args.loss else {})
    report = Report("fsdp_step", args, columns)
    for task in args.tasks:
        wanted = dict.fromkeys(["stock", *(args.methods or _TASKS[task][1].split())])
        names = filter(_LIBRARIES[args.library].__contains__, wanted)
        runs = {name: _Run(task, _METHODS[name], words, args) for name in names}
        for _ in range(args.steps):
            for run in runs.values():
                run.step(args)
        baseline = None
        for name, run in runs.items():
            seconds = statistics.median(launch.slowest(run.seconds[_WARM_UP:]))
            baseline = baseline or seconds
            held, batch = 0, words.training[0][:1]
            if args.library == "fsdp2":
                held = sharding.bytes_after_forward(run.model, run.optimizers, batch)
            cached = run.state.stats()["weight_cache_bytes"] if run.state else 0
            loss = [words.held_out_loss(run.model)] if args.loss else []
            timing = seconds * 1e3, baseline / seconds
            report.add(task, name, run.bits(), *timing, held / 1e6, cached / 1e6, *loss)
        del runs, run
        gc.collect()


def make_fsdp_parser() -> argparse.ArgumentParser:
    parser, default = make_parser(__doc__, bits=[4]), "default: %(default)s"
    parser.add_argument("--tasks", nargs="+", choices=_TASKS, default=list(_TASKS), help=default)
    parser.add_argument("--methods", nargs="+", choices=_METHODS, help="only these beside stock")
    parser.add_argument("--library", choices=_LIBRARIES, default="fsdp2", help=default)
    parser.add_argument("--model", help="a name or a folder, in place of the next three options")
    sizes = {"--vocabulary": 2048, "--width": 512, "--layers": 4, "--steps": 20}
    for flag, size in sizes.items():
        parser.add_argument(flag, type=launch.positive, default=size, help=default)
    windows = f"windows of {language.CONTEXT} tokens per rank and step"
    parser.add_argument("--batch", type=launch.positive, default=1, help=f"{windows}; {default}")
    parser.add_argument("--lr", type=float, help="default: the task's")
    parser.add_argument("--seed", type=int, default=0, help=default)
    parser.add_argument("--loss", action="store_true", help="let the rate decay, and evaluate")
    return parser


if __name__ == "__main__":
    launch.run(make_fsdp_parser(), main, prepare=prepare)
