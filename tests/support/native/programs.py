"""Builds the programs in this folder, and feeds run_cases."""

import dataclasses
import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cgx_py import _C
from cgx_py._native.build import BuildError, find_tool
from cgx_py._native.nvrtc import find_nvrtc
from tests.support.codec import kernels, reference
from tests.support.codec.corners import corners
from tests.support.codec.samples import (
    KINDS,
    PATTERNS,
    sample,
    some_feedback,
    some_history,
    with_pattern,
)
from tests.support.ranks import raw, run_command

SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def _lacks(what):
    """CI installs all that the tests need, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            _lacks(program)


def nvrtc():
    try:
        return find_nvrtc()
    except BuildError:
        _lacks("a torch for CUDA, or pip install nvidia-cuda-nvrtc")


def cuda_include():
    """The folder of cuda.h."""
    for site in sys.path:
        for header in Path(site).glob("nvidia/*/include/cuda.h"):
            return header.parent
    _lacks("a torch for CUDA, or pip install nvidia-cuda-runtime")


def build(folder, *targets, **options):
    cmake = find_tool("cmake")
    options = {"CMAKE_MAKE_PROGRAM": find_tool("ninja"), "CMAKE_BUILD_TYPE": "Release", **options}
    flags = [f"-D{name}={value}" for name, value in options.items()]
    run_command(cmake, "-G", "Ninja", "-S", Path(__file__).parent, "-B", folder, *flags)
    run_command(cmake, "--build", folder, "--target", *targets, timeout=600)
    return folder


@dataclasses.dataclass
class Case:
    layer: reference.Layer
    inputs: list = dataclasses.field(repr=False)
    divisor: int
    owner: int
    misalignment: int
    feedback: reference.Feedback | None = dataclasses.field(default=None, repr=False)
    gather: bool = True
    first_weight: int = 0
    history: reference.History | None = dataclasses.field(default=None, repr=False)
    is_sent_exact: bool = False  # in the layer's segments, as within a host

    def request(self):
        layer, first = self.layer, self.inputs[0]
        header = struct.pack(
            "<6q3Q10q2d",
            *(int(getattr(_C.Codec, layer.codec)), layer.bits, layer.bucket_size, layer.stochastic),
            *(layer.exact_tail, layer.row_width, layer.seed, layer.number, layer.uses),
            *(kernels.DTYPES.index(first.dtype), len(first), len(self.inputs), self.owner),
            *(self.divisor, self.misalignment, layer.contracts, self.gather, self.first_weight),
            self.is_sent_exact,
            self.feedback.loss_scale if self.feedback else 0,
            self.history.loss_scale if self.history else 0,
        )
        residuals = self.feedback.residuals if self.feedback else []
        squares = [self.history.squares] if self.history else []
        return header + b"".join(map(raw, [*self.inputs, *residuals, *squares]))

    def answer(self):
        """From the compiled module, which tests/csrc/codec holds to the reference."""
        if self.is_sent_exact:
            return self.exact_answer()
        variant = {
            "feedback": self.feedback,
            "gather": self.gather,
            "first_weight": self.first_weight,
            "history": self.history,
        }
        trace = kernels.all_reduce(self.layer, self.inputs, self.divisor, self.owner, **variant)
        results = [trace.result, trace.squares] * self.ranks_with_result()
        return b"".join([*trace.scattered, trace.gathered, *map(raw, results + trace.residuals)])

    def ranks_with_result(self):
        return len(self.inputs) if self.gather or self.owner == len(self.inputs) else 1

    def exact_answer(self):
        segments = reference.segments(self.layer, len(self.inputs[0]), 1)

        def message(values):
            parts = [raw(values[indices]) for _, indices, _ in segments]
            return b"".join(part + bytes(-len(part) % 16) for part in parts)

        result = kernels.all_reduce(reference.Layer(), self.inputs, self.divisor).result
        sent = [values for rank, values in enumerate(self.inputs) if rank != self.owner]
        messages = map(message, sent + [result] * self.gather)
        return b"".join(messages) + raw(result) * self.ranks_with_result()


def cases(repeats):
    """Every codec, width, dtype and kind of value, each with random other choices."""
    choose = random.Random(0)
    codings = [(codec, bits) for codec in kernels.CODECS for bits in range(1, 9)] + [("exact", 32)]
    for codec, bits in codings * repeats:
        for dtype in kernels.DTYPES:
            for kind in KINDS:
                maxmin = codec == "maxmin"
                buckets = [8, 64, 100, 128, 512, 512, 512, 1024, 5000, 8192]
                layer = reference.Layer(
                    codec,
                    bits,
                    bucket_size=choose.choice(buckets) if maxmin else 128,
                    stochastic=maxmin and choose.random() < 0.4,
                    exact_tail=choose.random() < 0.2,
                    row_width=choose.choice([0, 1, 7, 16, 48, 48, 1000, 2**40]),
                    seed=choose.getrandbits(64),
                    number=choose.randrange(100),
                    uses=choose.getrandbits(64),
                    contracts=codec == "hadamard" and choose.random() < 0.3,
                )
                length = choose.choice([0, 1024, 8192]) + choose.choice(
                    [128, choose.randint(1, 700)]
                )
                kinds = [kind, *choose.choices([kind, kind, "uneven"], k=choose.choice([1, 1, 2]))]
                inputs = [sample(each, length, dtype, choose.randrange(999)) for each in kinds]
                world = len(inputs)
                misalignment = choose.choice([0, choose.randrange(8)])
                place = choose.choice([1, world]), choose.randrange(world), misalignment
                feedback = {"feedback": some_feedback(inputs, choose.randrange(999))}
                variant = choose.choice([{}, {}, feedback, {"gather": False}])
                yield Case(layer, inputs, *place, **variant)
                if dtype == torch.float16 and choose.random() < 0.3:
                    yield Case(layer, inputs, 4, 1, misalignment, gather=False, first_weight=2)


# Rows and columns, which give tiles of every kind.
SHAPES = [
    (64, 128),  # consecutive rows of one block
    (37, 256),  # rows of one block with gaps, which end within a warp
    (33, 293),  # the same at every alignment, and an edge with an exact tail
    (40, 141),  # an edge that has joined its strip
    (17, 801),  # few rows, each of several blocks
    (2, 4200),  # the widest tile with more than one row
    (1, 8000),
    (5000, 1),
    (700, 7),
    (90, 48),
    (5, 9),
]


def matrix_cases(repeats):
    """Every shape and pattern, each with random other choices."""
    choose = random.Random(0)
    for rows, columns in SHAPES * repeats:
        for pattern in PATTERNS:
            length, world, seed = rows * columns, choose.choice([2, 2, 3]), choose.randrange(999)
            layer = reference.Layer(
                "hadamard",
                choose.choice([1, 2, 2, 3, 4, 8]),
                exact_tail=choose.random() < 0.3,
                # Rows that do not divide the length leave the segments consecutive.
                row_width=choose.choice([columns] * 10 + [0, length + 1]),
                seed=seed,
            )
            dtype, kind = choose.choice(kernels.DTYPES), choose.choice(["normal"] * 12 + KINDS)
            inputs = [sample(kind, length, dtype, seed + rank) for rank in range(world)]
            inputs = [with_pattern(values, pattern, columns, seed) for values in inputs]
            owner = choose.randrange(world + 1)
            place = choose.choice([1, world]), owner, choose.choice([0, choose.randrange(8)])
            gather = owner < world and choose.random() < 0.8
            feedback = some_feedback(inputs, seed) if choose.random() < 0.3 else None
            history = some_history(length, seed) if choose.random() < 0.3 else None
            yield Case(layer, inputs, *place, feedback, gather, history=history)
            if pattern == "even":
                yield Case(layer, inputs, *place, gather=gather, is_sent_exact=True)


def check_cases(command, repeats=2):
    chosen = [*cases(repeats), *matrix_cases(repeats)]
    chosen += [Case(layer, inputs, 1, len(inputs) - 1, 0) for layer, inputs in corners()]
    check(command, chosen)


def check(command, chosen):
    """Returns what the program printed beside its bytes."""
    requests = b"".join(case.request() for case in chosen)
    result = subprocess.run(
        command,
        input=requests,
        capture_output=True,
        timeout=900,
        env={**os.environ, "ASAN_OPTIONS": "detect_stack_use_after_return=0", "LD_PRELOAD": ""},
    )
    assert result.returncode == 0, result.stderr.decode()
    at = 0
    for case in chosen:
        expected = case.answer()
        same = result.stdout[at : at + len(expected)] == expected
        assert same, f"{case}, {len(case.inputs)} x {len(case.inputs[0])} {case.inputs[0].dtype}"
        at += len(expected)
    assert at == len(result.stdout)
    return result.stderr.decode()
