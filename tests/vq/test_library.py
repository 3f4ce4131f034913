"""What sync_codebooks does to the layers of vector-quantize-pytorch, in one process."""

import copy
import functools
import importlib.metadata
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cgx_py
from tests.support.ranks import random_values, raw, run_command
from tests.support.vq.models import (
    DIM,
    AutoEncoder,
    as_bytes,
    assert_close,
    batch,
    buffers,
    expiry,
    library,
    make_quantizer,
)

vq = library()
ADAM = functools.partial(torch.optim.Adam, lr=0.01)
LEARNABLE = {"learnable_codebook": True, "ema_update": False}


def vectors(seed, length=60):
    return random_values(2, length, DIM, seed=seed)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("beam_size", [None, 2])
def test_dropout_at_the_same_depths_matches_the_stock_layer(shared, beam_size):
    stock = make_quantizer("dropout", shared_codebook=shared, beam_size=beam_size)
    synced = copy.deepcopy(stock)
    sync_group = cgx_py.sync_codebooks(synced)
    for step in range(6):
        expected, got = (
            each(vectors(step), rand_quantize_dropout_fixed_seed=step) for each in (stock, synced)
        )
        sync_group.step()
        assert torch.equal(got[1], expected[1])
        assert_close(buffers(synced), buffers(stock))


SMALL = {"dim": 8, "codebook_size": 16}
STACK = {**SMALL, "num_quantizers": 3}
OTHER_LAYERS = {
    "hierarchical": lambda: vq.HierarchicalVQ(**SMALL, scales=(1, 2, 4), accept_image_fmap=True),
    "sim": lambda: vq.ResidualSimVQ(**STACK, quantize_dropout=True),
    "diveq": lambda: vq.ResidualVQ(**STACK, diveq=True, shared_codebook=True, **expiry()),
    "implicit": lambda: vq.ResidualVQ(**STACK, implicit_neural_codebook=True),
    "bridge": lambda: vq.VectorQuantize(**SMALL, vq_bridge=nn.Linear(8, 8)),
    "orthogonal": lambda: vq.VectorQuantize(**SMALL, orthogonal_reg_weight=1.0),
    "stochastic": lambda: vq.VectorQuantize(
        **SMALL, stochastic_sample_codes=True, straight_through=True, rotation_trick=False
    ),
}


@pytest.mark.parametrize("name", OTHER_LAYERS)
def test_other_layers_and_options_train_alike_under_checkpointing(name):
    def train(call):
        torch.manual_seed(0)
        layer, gradients = OTHER_LAYERS[name](), []
        sync_group = cgx_py.sync_codebooks(layer)
        shape = (3, 8, 4, 4) if name == "hierarchical" else (2, 20, 8)
        for step in range(3):
            x = random_values(*shape, seed=step).requires_grad_()
            values, _, loss = call(layer, x)
            (values.square().sum() + loss.sum()).backward()
            sync_group.step()
            gradients.append(x.grad)
        assert all(each.isfinite().all() and each.any() for each in gradients)
        return list(map(raw, gradients)), as_bytes(layer.state_dict())

    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    assert train(checkpointed) == train(lambda layer, x: layer(x))


def test_an_update_in_the_forward_of_one_process_has_the_stock_bits():
    results = []
    for synced in (False, True):
        torch.manual_seed(0)
        layer = make_quantizer("euclidean", sampled=True, kmeans_init=False)
        if synced:
            cgx_py.sync_codebooks(layer, when="forward")
        for step in range(3):
            layer(vectors(step, 2))  # fewer than the dead codes
        results.append(as_bytes(layer.state_dict()))
    assert results[0] == results[1]


def test_an_own_quantizer_beside_layers_that_update_in_the_forward_follows_the_optimizer():
    results = []
    for beside, when in (([], "step"), ([make_quantizer("euclidean")], "forward")):
        model = AutoEncoder("own")
        start, optimizer = as_bytes(buffers(model)), torch.optim.SGD(model.parameters(), 0.1)
        cgx_py.sync_codebooks(both := nn.ModuleList([model, *beside]), when=when)
        both[0](batch(0)).backward()
        optimizer.step()
        results.append(as_bytes(buffers(model)))
    assert results[0] == results[1] != start


def test_the_first_forward_leaves_residuals_for_the_next_layer_to_learn():
    layer = vq.ResidualVQ(dim=DIM, codebook_size=64, num_quantizers=2, kmeans_init=True)
    sync_group = cgx_py.sync_codebooks(layer)
    layer.eval()(100 + vectors(0))  # must not reach the k-means
    layer.train()(vectors(1, 32))
    sync_group.step()
    norms = layer.codebooks.norm(dim=-1)
    assert norms.median(1).values.min() > 1 and norms.max() < 10


def test_expiry_moves_dead_codes_to_the_data():
    layer = make_quantizer("euclidean", sampled=True, kmeans_init=False)
    sync_group = cgx_py.sync_codebooks(layer)
    for step in range(12):
        layer(20 + vectors(step, 200))
        sync_group.step()
    assert layer.codebook.mean(1).min() > 15


def test_a_learnable_codebook_gets_its_kmeans_and_its_gradient():
    layer = make_quantizer("euclidean", kmeans_init=True, **LEARNABLE)
    sync_group = cgx_py.sync_codebooks(layer)
    layer(5 + vectors(0))[2].backward()
    sync_group.step()
    assert layer._codebook.initted and layer._codebook.embed.grad.any()
    assert layer.codebook.mean().item() == pytest.approx(5, abs=0.2)


def test_fp16_autocast_survives_zero_vectors():
    layer = make_quantizer("euclidean")
    cgx_py.sync_codebooks(layer)
    x = torch.zeros(1, 4, DIM, dtype=torch.float16, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        assert layer(x)[0].isfinite().all()


def test_lfq_computes_its_entropy_in_fp32_under_autocast():
    layer = vq.LFQ(codebook_size=256)
    cgx_py.sync_codebooks(layer)
    x = random_values(2, 50, 8, seed=0) / 100
    with torch.autocast("cpu", torch.bfloat16):
        loss = layer(x)[2]
    assert torch.equal(loss, layer(x)[2])


def test_a_model_in_bf16_still_decodes():
    layer = make_quantizer("residual", codebook_dim=8).bfloat16()
    cgx_py.sync_codebooks(layer)
    _, indices, _ = layer(vectors(0).bfloat16())
    assert layer.get_output_from_indices(indices).dtype == torch.bfloat16
    assert layer.layers[0]._codebook.embed_avg.dtype == torch.float32


@pytest.mark.parametrize("when", ["step", "forward"])
def test_copies_pickles_and_keys_stay_as_they_were(when, tmp_path):
    model = nn.Sequential(make_quantizer("grouped"))
    keys, text, other = list(model.state_dict()), repr(model), make_quantizer("euclidean")
    modules = {name: dict(vars(each)) for name, each in sys.modules.items() if vq.__name__ in name}
    sync_group = cgx_py.sync_codebooks(model, when=when)
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert type(other) is vq.VectorQuantize
    assert all(vars(sys.modules[name]) == names for name, names in modules.items())

    before, twin = as_bytes(buffers(model)), copy.deepcopy(model)
    twins_sync_group = cgx_py.sync_codebooks(twin, when=when)
    twin(vectors(0))
    for each in (sync_group, twins_sync_group):
        each.step()
    assert as_bytes(buffers(model)) == before != as_bytes(buffers(twin))
    layers = twin[0].rvqs[0].layers
    assert layers[0]._codebook is layers[1]._codebook

    torch.save(twin, tmp_path / "model")
    assert b"cgx" not in (tmp_path / "model").read_bytes()
    loaded = torch.load(tmp_path / "model", weights_only=False)
    assert type(loaded[0]) is vq.GroupedResidualVQ
    assert torch.equal(loaded.eval()(vectors(1))[1], twin.eval()(vectors(1))[1])


class Doubling(vq.ResidualVQ):
    def forward(self, x):
        return super().forward(2 * x)


def test_a_users_subclass_keeps_its_methods():
    layer = Doubling(dim=DIM, codebook_size=8, num_quantizers=2, shared_codebook=True)
    stock = copy.deepcopy(layer)
    sync_group = cgx_py.sync_codebooks(layer)
    for each in (layer, stock):
        each(vectors(0))
    sync_group.step()
    assert isinstance(layer, Doubling)
    assert_close(buffers(layer), buffers(stock))


@pytest.mark.parametrize(
    ("options", "when", "message"),
    [
        ({"affine_param": True, "sync_affine_param": True}, "step", "1._codebook has affine_param"),
        ({"affine_param": True}, "forward", "set sync_affine_param=True"),
        ({"manual_ema_update": True}, "step", 'manual_ema_update.*when="forward"'),
        ({"in_place_codebook_optimizer": ADAM, **LEARNABLE}, "step", "1 has in_place_codebook_opt"),
        ({}, "backward", "when='backward': expected"),
    ],
)
def test_an_unsafe_option_is_named_and_nothing_changes(options, when, message):
    model = nn.Sequential(make_quantizer("euclidean"), make_quantizer("euclidean", **options))
    with pytest.raises(ValueError, match=message):
        cgx_py.sync_codebooks(model, when=when)
    assert type(model[0]) is vq.VectorQuantize


@pytest.mark.parametrize(
    "option", [{"ema_update_weight": 0.5}, {"accum_ema_update": True}, {"ema_update": False}]
)
def test_a_forward_argument_that_cannot_wait_is_named(option):
    layer = make_quantizer("euclidean")
    cgx_py.sync_codebooks(layer)
    with pytest.raises(ValueError, match=f"forward's {next(iter(option))} cannot wait"):
        layer(vectors(0), **option)
    with pytest.raises(ValueError, match="from this rank alone"):
        layer.expire_codes_(vectors(0))


def test_checkpointing_an_update_in_the_forward_is_refused():
    layer = make_quantizer("euclidean")
    cgx_py.sync_codebooks(layer, when="forward")
    x = vectors(0).requires_grad_()
    loss = torch.utils.checkpoint.checkpoint(lambda x: layer(x)[2], x, use_reentrant=False)
    with pytest.raises(RuntimeError, match=r'checkpointing would repeat.*use when="step"'):
        loss.backward()


def test_versions(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.22.3")
    with pytest.raises(ValueError, match=r"1\.22\.3: it is too old.*pip install"):
        cgx_py.sync_codebooks(make_quantizer("euclidean"))
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.0.0")
    with pytest.warns(UserWarning, match=r"not been tested with .* 2\.0\.0"):
        cgx_py.sync_codebooks(make_quantizer("euclidean"))


def test_a_version_with_a_new_collective_or_method_is_refused():
    def forward(self, x):
        return dist.all_reduce(x)

    def pretend(name, base, **methods):
        return type(name, (base,), {"__module__": vq.__name__, **methods})

    with pytest.raises(ValueError, match=r"NewVQ\.forward communicates in a way"):
        cgx_py.sync_codebooks(pretend("NewVQ", nn.Module, forward=forward)())
    codebook = pretend("Codebook", type(make_quantizer("euclidean")._codebook), replace=forward)
    with pytest.raises(ValueError, match=r"Codebook\.replace has changed"):
        cgx_py.sync_codebooks(codebook(DIM, 8))


def test_the_library_and_the_compiler_are_not_imported_with_cgx():
    names = "{'vector_quantize_pytorch', 'torch._dynamo'}"
    run_command(sys.executable, "-c", f"import sys, cgx_py; assert not {names} & set(sys.modules)")
