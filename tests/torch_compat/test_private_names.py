"""torch's private names are all in `_torch_compat`, and each has a trial."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from cgx_py import _torch_compat
from cgx_py._torch_compat.fsdp import fsdp_parameter_groups
from tests.support.ranks import python, run_ranks

SOURCE = Path(_torch_compat.__file__).parent


def names_defined_by(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif ast.unparse(node.value) == "self":
                yield node.attr


@pytest.mark.parametrize("path", sorted(SOURCE.glob("[a-z]*.py")), ids=lambda path: path.stem)
def test_every_name_has_a_trial(path):
    body = ast.parse(path.read_text()).body
    targets = [getattr(node, "targets", [getattr(node, "target", node)])[0] for node in body]
    public = {name for name in names_defined_by(targets) if not name.startswith("_")}
    trials = ast.walk(ast.parse(Path(__file__).with_name(f"test_{path.name}").read_text()))
    calls = (each for each in trials if isinstance(each, ast.Call))
    named = (call.args for call in calls if ast.unparse(call.func) == "tries")
    assert public == {name.value for names in named for name in names}


# Of named tuples, vector-quantize-pytorch the Transformers Trainer and DeepSpeed.
NOT_TORCHS = {"_fields", "_replace", "_codebook", "_get_output_dir", "_config"}
# A SyncGroup is no nn.Module, and has a name in common with one.
LOOKALIKES = {"sync_group.py: self._modules", "sync_group._modules"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) and not name.startswith("_cgx")


def private_uses(tree, own_names, file=""):
    """Private imports from torch, and private attributes that are not the package's own."""
    inherited = set(filter(is_private, dir(nn.Module()) + dir(torch.Tensor)))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch" and any(map(is_private, parts)):
                    yield ".".join(parts)
            continue
        if isinstance(node, ast.Attribute):
            name, text = node.attr, ast.unparse(node)
        elif isinstance(node, ast.FunctionDef) and ast.unparse(node.args).startswith("self"):
            name = text = node.name
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|has|set|del)attr", ast.unparse(node.func)
        ):
            name, text = str(getattr(node.args[1], "value", "")), ast.unparse(node)
        else:
            continue
        if not is_private(name) or {text, f"{file}: {text}"} & LOOKALIKES:
            continue
        if (
            name not in own_names
            or name in inherited
            or text.startswith(("torch.", "dist.", "nn."))
        ):
            yield text


def test_no_other_module_uses_a_private_name_of_torch():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.parent.rglob("*.py")}
    own = NOT_TORCHS.union(
        *(names_defined_by(ast.walk(tree)) for path, tree in trees.items() if path.parent != SOURCE)
    )
    uses = {path: list(private_uses(tree, own, path.name)) for path, tree in trees.items()}
    assert sum(len(uses.pop(path)) for path in SOURCE.glob("*.py")) > 25
    assert not {path: found for path, found in uses.items() if found}, "move these to _torch_compat"


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch._C import Graph",
        "from torch.utils import _pytree",
        "torch._own()",
        "ddp._comm_hooks",
        "ddp._has_rebuilt_buckets = True",
        "module._buffers",
        "getattr(options, '_timeout', None)",
        "def _apply(self): pass",
    ],
)
def test_the_scan_finds(code):
    assert list(private_uses(ast.parse(code), {"_own", "_buffers", "_apply"}))


def names_inside_fsdp(rank, world):
    """Those of several words on its private classes, which have no underscore in front."""
    model = fully_shard(nn.Linear(1, 1), mesh=init_device_mesh("cpu", (1,)))
    group = next(fsdp_parameter_groups(model))._group
    names = {*dir(group), *dir(group.fsdp_params[0]), *dir(group.mesh_info)}
    names |= set(inspect.signature(sys.modules[type(group).__module__].foreach_reduce).parameters)
    elsewhere = {*dir(model), "is_sharded", "reduce_dtype"}  # of the codebooks, and of FSDP1
    return {name for name in names if "_" in name[1:] and name[0] != "_"} - elsewhere


def words_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Constant):
            yield node.attr if isinstance(node, ast.Attribute) else node.value


def test_no_other_module_reaches_into_fsdp():
    [names] = run_ranks(names_inside_fsdp, 1, backend="gloo")
    uses = {
        path: names.intersection(words_in(ast.parse(path.read_text())))
        for path in SOURCE.parent.rglob("*.py")
    }
    assert uses.pop(SOURCE / "fsdp.py") >= {
        *("fsdp_params", "mesh_info", "shard_process_group", "mp_policy", "sharded_param"),
        *("wait_for_unshard", "reduce_scatter_comm"),
    }
    assert not {path: found for path, found in uses.items() if found}, "move these to _torch_compat"


UNTOUCHED = """
import sys, torch, torch.distributed as dist
from torch.nn.modules import module

def look():
    places = dist.distributed_c10d, torch.nn.parallel.DistributedDataParallel, module
    places += sys.modules["torch.optim.optimizer"],
    return {
        name: len(value) if name.startswith("_global") and hasattr(value, "keys") else id(value)
        for place in places for name, value in vars(place).items()
    }

before = look()
import cgx_py
changed = lambda: {name for name, value in look().items() if before.get(name) != value}
print(sorted(changed()))
dist.init_process_group("cgx", store=dist.HashStore(), rank=0, world_size=1)
print(changed() >= {"_get_split_source", "_get_default_timeout", "__init__"})
"""


def test_the_import_leaves_torch_as_it_is_until_a_cgx_group_is_made():
    assert python("-c", UNTOUCHED).stdout.split() == ["[]", "True"]
