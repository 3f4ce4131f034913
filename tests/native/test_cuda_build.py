"""Choosing architectures, keeping compiled kernels, and what happens where there are none."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cgx_py import _C
from cgx_py._native import architectures, cuda, kernel_cache, nvrtc
from cgx_py._native.build import BuildError

KNOWN = [70, 75, 80, 86, 87, 89, 90, 100, 103, 120, 121]


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("8.0;8.6+PTX", ["sm_80", "sm_86", "compute_86"]),
        ('"7.5 9.0a 7.5"\r', ["sm_75", "sm_90a"]),
        ("Ampere, 12.0+ptx", ["sm_80", "sm_86", "compute_86", "sm_120", "compute_120"]),
    ],
)
def test_a_list_of_architectures(text, targets):
    assert architectures.parse_list(text, KNOWN) == targets


@pytest.mark.parametrize("entry", ["sm_80", "80", "6.1"])
def test_a_bad_architecture_is_named(entry):
    with pytest.raises(ValueError, match=f"TORCH_CUDA_ARCH_LIST has '{entry}': .* 7.5 8.0 8.6"):
        architectures.parse_list(f"8.0 {entry}", KNOWN)


@pytest.mark.parametrize(
    ("target", "runs", "does_not"),
    [
        ("sm_80", [80, 86, 89], [75, 87, 90]),
        ("compute_86", [86, 87, 89, 90, 120], [75, 80]),
        ("compute_90a", [90], [89, 100]),
        ("sm_100a", [100], [103]),
        ("sm_100f", [100, 103], [90, 120]),
        ("junk", [], [80]),
    ],
)
def test_where_an_architecture_runs(target, runs, does_not):
    assert [gpu for gpu in runs + does_not if architectures.running_on(gpu, [target])] == runs


class Cluster:
    """Hosts with one home folder. It is also their compiler, whose output names its target."""

    path, version, known_gpus = "libnvrtc.so.13", "13.0", KNOWN

    def __init__(self, folder, monkeypatch):
        self.monkeypatch, self.compiled, self.has_nvrtc = monkeypatch, [], True
        monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(folder / "home [shared]"))
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        for module in (cuda, kernel_cache):
            monkeypatch.setattr(module, "find_nvrtc", self.find)

    def find(self):
        if not self.has_nvrtc:
            raise BuildError("install NVRTC")
        return self

    def compile(self, source, headers, options, target):
        self.compiled.append(target)
        return target.encode(), ""

    def build_ahead(self, requested="", gpus=(), force=False):
        self.monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
        self.monkeypatch.setattr(cuda, "present_gpus", lambda: gpus)
        return cuda.build_ahead(force)

    def train(self, gpu):
        return kernel_cache.images_for(gpu, ["sum_any"])[0].decode()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path, monkeypatch)


def test_hosts_with_different_gpus_and_one_home_folder_get_their_own_kernels(cluster):
    found = [cluster.train(gpu) for gpu in (90, 80, 86, 130, 90)]
    assert found == ["sm_90", "sm_80", "sm_80", "compute_121", "sm_90"]
    assert cluster.compiled == ["sm_90", "sm_80", "compute_121"]
    assert cuda.describe().startswith("1 of 16 for compute_121, 1 of 16 for sm_80, 1 of 16 for")
    with pytest.raises(ValueError, match=r"capability 6.1, .* 7.0 and newer: use a newer GPU"):
        cluster.train(61)


def test_of_ranks_that_start_at_once_one_compiles(cluster):
    compile_ = cluster.compile
    cluster.compile = lambda *arguments: (time.sleep(0.1), compile_(*arguments))[1]
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(cluster.train, [90] * 4)) == ["sm_90"] * 4
    assert cluster.compiled == ["sm_90"]


def test_other_sources_another_compiler_or_damage_make_it_compile_again(cluster, monkeypatch):
    cluster.train(90)
    [file] = kernel_cache.files_of("sum_any").values()
    for damaged in (b"", file.read_bytes()[:-1], b"x" + file.read_bytes()[1:]):
        file.write_bytes(damaged)
        assert cluster.train(90) == "sm_90"
    cluster.version = "13.1"
    cluster.train(90)
    monkeypatch.setitem(kernel_cache.headers(), "codec/format.h", "changed")
    cluster.train(90)
    assert len(cluster.compiled) == 6


def test_kernels_built_ahead_need_no_compiler_where_they_run(cluster):
    assert cluster.build_ahead("8.0 9.0", [75]).endswith("all CUDA kernels for sm_80, sm_90")
    cluster.has_nvrtc = False
    assert [cluster.train(gpu) for gpu in (80, 89, 90)] == ["sm_80", "sm_80", "sm_90"]
    with pytest.raises(ImportError, match=r"12.0 \(it has files for sm_80, sm_90\). install NVRTC"):
        cluster.train(120)
    assert cuda.describe().endswith("install NVRTC")


def test_ptx_serves_only_where_machine_code_cannot_be_made(cluster):
    cluster.build_ahead("8.0+PTX")
    assert cluster.train(90) == "sm_90"
    cluster.has_nvrtc = False
    assert [cluster.train(gpu) for gpu in (86, 120)] == ["sm_80", "compute_80"]


def test_building_ahead_follows_the_hosts_gpus_and_repeats_only_by_force(cluster):
    assert "shows no GPU" in cluster.build_ahead() and not cluster.compiled
    for force, builds in ((False, 1), (False, 1), (True, 2)):
        cluster.build_ahead(gpus=[86, 86], force=force)
        assert cluster.compiled == ["sm_86"] * len(_C.kernels) * builds


def test_a_cache_that_cannot_be_written_stops_a_build_but_no_job(cluster, tmp_path, capsys):
    (tmp_path / "home [shared]").write_text("not a folder")
    assert cluster.train(90) == "sm_90" and "every start compiles" in capsys.readouterr().err
    with pytest.raises(ImportError, match="set TORCH_EXTENSIONS_DIR to a writable folder"):
        cluster.build_ahead("9.0")


@pytest.mark.parametrize(("version", "package"), [("12.6", "-cu12==12.6"), ("13.0", "==13.0")])
def test_a_missing_nvrtc_names_the_package_that_suits_torch(version, package, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(nvrtc, "_places", lambda name: [f"/nowhere/{name}"])
    with pytest.raises(ImportError, match=f'pip install "nvidia-cuda-nvrtc{package}'):
        nvrtc.find_nvrtc.__wrapped__()


def test_other_accelerators_are_refused():
    with pytest.raises(ValueError, match="a tensor on xpu:0: use the CPU or an NVIDIA GPU"):
        cuda.load_kernels(torch.device("xpu", 0), ["sum_any"])
