"""`cgx run` as a command, on scripts that know nothing of CGX."""

import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from cgx_py._cli.main import main
from cgx_py._run.measure import clock, report
from tests.support.ranks import ROOT, mpirun, run_command, torchrun
from tests.support.routes import OVER_GLOO

SCRIPTS = Path(__file__).parent / "scripts"
RUN = ["-m", "cgx_py", "run"]
ENV = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", **OVER_GLOO}
FIRST = (
    r"cgx: \w+ \(DDP, [\d.]+M parameters\): gradients at 4 bits; 2 ranks on \d hosts? over gloo\n"
)
LAST = r"cgx: .* instead of .* \((\d\.\d)x fewer\), .* error, 0\.\d+ in .*, is normal for 4 bits"

REPORTER = """
import signal, sys
print(sys.argv, __name__, sys.path, sys.flags.optimize, "torch" in sys.modules, sys.own)
print([signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)], flush=True)
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    "program",
    [
        ["report.py", "1 / 0", "--bits", "8", "-m", "--", "-h"],
        pytest.param(
            ["-m", "report", "sys.exit(7)", "--measure", "--", "x"], marks=pytest.mark.long
        ),
        pytest.param(["report.py", "signal.raise_signal(signal.SIGTERM)"], marks=pytest.mark.long),
    ],
    ids=["traceback", "module", "signal"],
)
def test_a_script_runs_as_python_would_run_it(program, tmp_path):
    (tmp_path / "report.py").write_text(REPORTER)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.own = 'sitecustomize'")
    options = {"env": {"PYTHONPATH": f"{ROOT}:{tmp_path}"}, "cwd": tmp_path, "check": False}
    plain = run_command(sys.executable, "-u", *program, **options)
    ours = run_command(sys.executable, "-um", *RUN[1:], "--bits", "2", *program, **options)
    assert plain.returncode in (1, 7, -signal.SIGTERM) and "sitecustomize" in plain.stdout
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The variables with which the command would have started, and that as "command"."""
    found = {}
    monkeypatch.setattr(os, "execvp", lambda _, command: found.update(os.environ, command=command))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    before = dict(os.environ)

    def start(*arguments, first=(), name="cgx"):
        monkeypatch.setattr(sys, "argv", [name, *first, "run", *arguments])
        monkeypatch.setattr(sys, "orig_argv", ["python", *sys.argv])
        main()
        return found

    yield start
    os.environ.clear(), os.environ.update(before)


def test_options_set_the_variables(started, monkeypatch):
    monkeypatch.setenv("CGX_COMPRESSION_MAX_ERROR", "0.1")
    found = started("--bits", " 2", "--precondition", "--no-check-collectives", "train.py")
    assert {name: value for name, value in found.items() if name.startswith("CGX_")} == {
        "CGX_COMPRESSION_QUANTIZATION_BITS": " 2",
        "CGX_COMPRESSION_MAX_ERROR": "",
        "CGX_COMPRESSION_PRECONDITION": "True",
        "CGX_CHECK_COLLECTIVES": "False",
    }


def test_the_help_has_four_options_first_and_the_rest_apart(started, capsys):
    with pytest.raises(SystemExit):
        started("--help")
    sections = capsys.readouterr().out.split("\n\n")
    options = (re.findall(r"^  (--[\w-]+)", each, re.MULTILINE) for each in sections)
    first, measuring, others = filter(None, options)
    assert first == ["--measure", "--bits", "--precondition", "--weight-cache"]
    assert measuring == ["--rounds", "--json"] and {"--codec", "--weight-bits"} < set(others)


def test_disabled_it_starts_the_script_alone():
    program = "--", "-c", "import sys, torch; print('cgx_py' in sys.modules)"
    done = run_command(sys.executable, *RUN, *program, env=ENV | {"CGX_DISABLE": "1"})
    assert done.stdout == "False\n" and "stays exact" in done.stderr


@pytest.mark.parametrize(
    ("typed", "command"),
    [
        ("train.py a", "PYTHON train.py RANK a"),
        ("-- train.py -- a", "PYTHON train.py RANK -- a"),
        ("-m train a", "PYTHON -m train RANK a"),
        ("-- -X dev train.py a", "PYTHON -X dev train.py RANK a"),
        ("python -u train.py --bits 2", "BIN/python -u train.py RANK --bits 2"),
        ("python -m train a", "BIN/python -m train RANK a"),
        ("-- trl sft", "BIN/trl RANK sft"),  # and not the folder
        ("package a", "PYTHON package RANK a"),
        ("bare a", "PYTHON bare RANK a"),
        ("plain.sh a", "bash plain.sh RANK a"),
        ("marked a", "/usr/bin/env zsh marked RANK a"),
        ("executable a", "./executable RANK a"),
        ("torchrun a", "SCRIPTS/torchrun RANK a"),
    ],
)
@pytest.mark.parametrize("rank", ["", "--local-rank=1", "--local_rank 1"])
def test_what_it_starts(started, typed, command, rank, tmp_path, monkeypatch):
    texts = {"bare": "pass", "plain.sh": "true", "marked": "#!/usr/bin/env zsh\n"}
    programs = dict.fromkeys(("bin/python", "bin/trl", "executable"), "#!/bin/sh\n")
    for name, text in (texts | programs | {"package/__main__.py": "", "trl/x": ""}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755 if name in programs else 0o644)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    places = {"PYTHON": sys.executable, "BIN": tmp_path / "bin", "RANK": rank.replace(" ", "=")}
    for name, value in (places | {"SCRIPTS": sysconfig.get_path("scripts")}).items():
        command = command.replace(name, str(value))
    assert started(*typed.split(), first=rank.split())["command"] == command.split()
    assert started(*rank.split(), *typed.split())["command"] == command.split()


@pytest.mark.parametrize(
    ("name", "variables", "typed", "advice"),
    [
        ("cgx", "", "-- bash a.sh", "Start the job with:\n  cgx run --bits 4 -- bash a.sh"),
        ("__main__.py", "", "train.py", "with:\n  python -m cgx_py run --bits 4 train.py"),
        ("__main__.py", "RANK", "-m a", "launcher, use:\n  -m cgx_py run --bits 4 -m a"),
        ("__main__.py", "RANK CROSS_RANK", "train.py", "use:\n  --module cgx_py run --bits 4"),
        ("cgx", "PMI_RANK", "train.py", "launcher, use:\n  cgx run --bits 4 train.py"),
    ],
)
def test_the_advice_fits_how_the_job_was_started(started, name, variables, typed, advice):
    os.environ |= {"WORLD_SIZE": "2", "PMI_SIZE": "2"} | dict.fromkeys(variables.split(), "0")
    request = json.loads(started("--measure", *typed.split(), name=name)["_CGX_RUN"])
    seconds = {clock.STOCK: 1.0, clock.WITHOUT_TRAFFIC: 0.2, clock.COMPRESSED[1]: 0.3}
    found = report.make_report(seconds, None, 0, request["command"], {})
    assert advice in report.as_text(found, False, "", request["start"])


SHELL_SCRIPT = """
yes | head -1
PYTHONPATH=$PWD "$1" -c "import torch; print('imported', flush=True)" 2>&1
"$1" -c "import torch; torch.nn.modules.module.make_parameters()" 2>&1
PYTHONPATH=$PWD "$1" -c "import sys; print('cgx_after_import' in sys.modules)"
PYTHONPATH=$PWD "$1" -E -c "import sys; print('cgx_after_import' in sys.modules)"
exit 7
"""
# It has what a Python without cgx_py needs of torch, and imports in no time.
SMALL_TORCH = """
import sys, types
hooks, nn = [], types.SimpleNamespace(modules=types.SimpleNamespace())
nn.modules.module = sys.modules["torch.nn.modules.module"] = types.SimpleNamespace(
    register_module_parameter_registration_hook=hooks.append,
    make_parameters=lambda: [hook(None, "weight", None) for hook in hooks * 2],
)
"""


def test_a_shell_script_and_a_python_without_cgx(tmp_path):
    venv.create(tmp_path / "env")
    [site], python = tmp_path.glob("env/lib/*/site-packages"), tmp_path / "env/bin/python"
    shutil.copy(ROOT / "cgx_py/_run/startup/cgx_run.pth", site)
    (site / "torch.py").write_text(SMALL_TORCH)
    (tmp_path / "job.sh").write_text(SHELL_SCRIPT)
    start = f"import sys; sys.path.append({str(ROOT)!r}); import cgx_py.__main__ as m; m.main()"
    (tmp_path / "cgx").write_text(start)
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": ""}, "check": False}
    done = run_command(sys.executable, "cgx", "run", "job.sh", python, **options)
    missing = f"cgx: nothing is compressed or measured, since {python} has no cgx_py"
    lines = [line.partition(": install")[0] for line in done.stdout.splitlines()]
    assert (lines, done.stderr) == (["y", "imported", missing, "True", "False"], "")
    assert done.returncode == 7


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([], "needs a script"),
        (["--", "torchrnu", "train.py"], "cannot run 'torchrnu', which is neither a script in"),
        (["--bits", "four", "train.py"], '--bits "four": expected 1 to 8'),
        (["--weight-cache", "true", "train.py"], "'true' stands where the command belongs"),
        (["--precondition", "False", "--", "train.py"], "a switch takes no value"),
        (["--", "A=1", "train.py"], "NAME=value goes before cgx"),
        (["--json", "out", "train.py"], "applies only to --measure"),
        (["--measure", "--bits", "2", "train.py"], "leave --bits out"),
        (["--codec", "hadamard", "--stochastic", "train.py"], "is for the maxmin codec"),
    ],
)
def test_a_bad_command_line_starts_nothing(started, arguments, problem):
    with pytest.raises(SystemExit, match=problem):
        started(*arguments)


def check(done):
    """That the script's own count at its sockets agrees with the last line."""
    assert len(re.findall(FIRST, done.stderr)) == 1, done.stderr
    *_, ratio = map(float, re.findall(LAST, done.stderr))
    sent, exact = map(int, re.search(r"sent (\d+) of (\d+)", done.stdout).groups())
    assert exact > 7 * sent and ratio >= 7, done.stdout
    assert done.stderr.count("cgx: ") == len(re.findall(f"{FIRST}|{LAST}", done.stderr))


@pytest.fixture
def master():
    """A port that the job can listen on, and that no other test is given meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1])}


def test_it_reaches_the_ranks_that_a_script_starts(master):
    check(run_command(sys.executable, *RUN, SCRIPTS / "plain.py", "spawn", env=ENV | master))


@pytest.mark.long
@pytest.mark.parametrize(
    "launcher", ["torchrun", "mpirun", "srun", "fork", "command", "around", "launch"]
)
def test_under_each_launcher(launcher, master):
    command, env = [sys.executable, *RUN, SCRIPTS / "plain.py", launcher], ENV | master
    if launcher == "torchrun":
        check(torchrun(*command[1:], env=OVER_GLOO))
    elif launcher == "mpirun":
        check(run_command(mpirun(), "-n", 2, *command, env=env))
    elif launcher == "srun":  # by its variables alone
        tasks = 'for i in 0 1; do SLURM_PROCID=$i SLURM_LOCALID=$i "$@" & done; wait'
        check(
            run_command("bash", "-c", tasks, "-", *command, env=env | {"SLURM_STEP_NUM_TASKS": "2"})
        )
    elif launcher == "around":
        ranks = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        check(run_command(*command[:4], "--", *ranks.split(), *command[4:], env=ENV))
    elif launcher == "launch":  # which puts --local-rank first
        ranks = f"-m torch.distributed.launch --nproc-per-node 2 --master-port {env['MASTER_PORT']}"
        check(run_command(sys.executable, *ranks.split(), *command[1:], env=ENV))
    elif launcher == "fork":
        check(run_command(*command, env=env))
    else:
        if not (script := Path(sysconfig.get_path("scripts"), "cgx")).exists():
            pytest.skip("needs pip install .")
        check(torchrun("--no-python", script, *command[3:], env=OVER_GLOO))


@pytest.mark.long
@pytest.mark.parametrize("script", ["trainer", "trl_lora", "accelerate", "lightning"])
def test_framework_scripts_send_7_times_fewer_bytes(script, tmp_path, master):
    pytest.importorskip("trl" if script == "trl_lora" else "lightning")
    program = [*RUN, SCRIPTS / f"with_{script}.py", tmp_path]
    if script == "accelerate":
        config = {"distributed_type": "MULTI_CPU", "num_processes": 2, "use_cpu": True}
        (tmp_path / "config.json").write_text(
            json.dumps({"compute_environment": "LOCAL_MACHINE", **config})
        )
        launch = [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            "--config_file",
            tmp_path / "config.json",
        ]
        check(run_command(mpirun(), "-n", 2, *launch, *program, env=ENV | master))
    elif script == "lightning":  # which starts its second rank itself
        check(run_command(sys.executable, *program, env=ENV))
    else:
        check(torchrun(*program, env=OVER_GLOO))


@pytest.mark.long
def test_measuring_from_the_command_line(tmp_path):
    options = ["--measure", "--rounds", 1, "--json", tmp_path / "out", "--seed", 3]
    done = torchrun(*RUN, *options, SCRIPTS / "plain.py", "torchrun", env=OVER_GLOO)
    assert "A step takes" in done.stderr and "nothing has been" not in done.stderr
    command = json.loads((tmp_path / "out").read_text())["command"]
    assert command is None or command[:6] == [*RUN, "--seed", "3", "--bits"]


# Starts each host's command here, with no variables but those that a login would have.
PDSH = """#!/bin/bash
hosts=$5; shift 5; rank=0
[[ $1 == pkill* ]] && exit  # which would search this whole machine
for host in ${hosts//,/ }; do
  command="$*"
  env -i PATH="$PATH" HOME="$HOME" TORCH_EXTENSIONS_DIR="$TORCH_EXTENSIONS_DIR" CGX_HOST_ID=$host \\
    GLOO_SOCKET_IFNAME=lo DS_ACCELERATOR=cpu bash -c "${command//%n/$rank}" &
  jobs+=($!); rank=$((rank + 1))
done
for job in "${jobs[@]}"; do wait $job || exit; done
"""


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["deepspeed", "accelerate"])
def test_deepspeeds_launcher_takes_it_to_other_hosts(launcher, tmp_path, master):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs pip install deepspeed")
    own = f'MINE=kept\r\nexport PYTHONPATH="{ROOT}:{SCRIPTS}" \r\nCGX_CHECK_COLLECTIVES = On\r\n'
    own += "CGX_COMPRESSION_QUANTIZATION_BITS=8\nCGX_COMPRESSION_MAX_ERROR=0.1\n"
    files = {".deepspeed_env": own, "hosts": "a slots=1\nb slots=1\n", "pdsh": PDSH}
    files["ssh"] = "#!/bin/sh\necho 127.0.0.1\n"
    files["job.py"] = "import os, plain; plain.train(int(os.environ['RANK'])); os.environ['MINE']"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    port = master["MASTER_PORT"]
    command = f"deepspeed --hostfile hosts --master_port {port}"
    if launcher == "accelerate":
        command = (
            "accelerate launch --use_deepspeed --deepspeed_multinode_launcher pdsh "
            "--deepspeed_hostfile hosts --num_machines 2 --num_processes 2 --machine_rank 0 "
            f"--main_process_ip 127.0.0.1 --main_process_port {port}"
        )
    path = f"{tmp_path}:{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    env = ENV | {"PATH": path, "DS_ACCELERATOR": "cpu", "CGX_HOST_ID": "the launcher's"}
    env["PYTHONPATH"] += f":{SCRIPTS}" * (launcher == "accelerate")  # which overrides the file's
    command = [sys.executable, *RUN, "--bits", 4, "--", *command.split(), "job.py"]
    done = run_command(*command, env=env, cwd=tmp_path, timeout=400)
    assert "2 ranks on 2 hosts" in done.stderr
    check(done)
    added = (tmp_path / ".deepspeed_env").read_bytes().decode().removeprefix(own)
    assert bool(added) == (launcher == "accelerate") and not re.search("CGX_|_run/startup", added)
