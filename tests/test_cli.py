import argparse
import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tensorflow as tf

import tf_accum
from tests.forks import run_forked
from tests.support import ENVIRONMENT, run, run_python
from tf_accum.cli import private_network
from tf_accum.cli.demo import cluster
from tf_accum.cli.demo import run as demo_run
from tf_accum.cli.demo.recipes import Windows
from tf_accum.cli.demo.task import LOSS, Task
from tf_accum.cli.main import main

# A socket's state in /proc/net/tcp.
LISTENING = "0A"
needs_namespaces = pytest.mark.skipif(
    "private_network.why_impossible()", reason="no network namespace can be made here"
)


def demo(folder, *options):
    return ["-m", "tf_accum", "demo", "--data-dir", str(folder / "my data"), *map(str, options)]


def figure(label, output):
    return float(re.search(rf"{label}: ([\d.e+-]+)", output)[1])


@pytest.mark.parametrize(
    ("options", "accuracy"), [(["--epochs", 3], 30), pytest.param([], 95, marks=pytest.mark.slow)]
)
def test_the_demo(tmp_path, options, accuracy):
    output = run_forked(*demo(tmp_path, *options), cwd=tmp_path)
    assert "batches of 4,096 that are split to fit in 16MiB" in output
    assert "of the 16.0 MiB allowed" in output and "step agrees with plain Keras's" in output
    assert figure("test accuracy", output) >= accuracy
    assert figure("  tf_accum", output) < 1e-5 < figure("gradient_accumulation_steps", output)
    assert "NativeAccumulator + FusedAdam" in output
    assert (tmp_path / "tf_accum_demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "epochs"),
    [
        ("mirrored", 12),
        *(pytest.param(x, 5, marks=needs_namespaces) for x in ("multiworker", "ps")),
    ],
)
def test_the_demo_on_a_strategy(tmp_path, strategy, epochs):
    command = demo(tmp_path, "--strategy", strategy, "--epochs", epochs)
    output = run_python(*command, cwd=tmp_path).stdout
    assert figure("test accuracy", output) >= 85


def listeners(process):
    """For each socket that its descendants listen on: their network, and its interfaces."""
    found = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(OSError):  # It has just ended.
            proc = Path(f"/proc/{child.pid}")
            own = {os.readlink(each) for each in (proc / "fd").iterdir()}
            lines = [x for name in ("tcp", "tcp6") for x in rows_of(proc / "net" / name)]
            interfaces = [line[0] for line in rows_of(proc / "net/dev")[1:] if int(line[2])]
            for line in lines:
                if line[3] == LISTENING and f"socket:[{line[9]}]" in own:
                    found[line[1]] = os.readlink(proc / "ns/net"), *interfaces
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def rows_of(table):
    return [line.split() for line in table.read_text().splitlines()[1:]] if table.exists() else []


@pytest.mark.slow
@needs_namespaces
@pytest.mark.parametrize(("strategy", "ports"), [("multiworker", 2), ("ps", 4)])
def test_the_demos_cluster_listens_only_in_a_network_of_its_own(tmp_path, strategy, ports):
    command, output = demo(tmp_path, "--strategy", strategy), tmp_path / "output"
    with output.open("w") as file:
        options = {"cwd": tmp_path, "env": ENVIRONMENT, "stdout": file, "stderr": file}
        with subprocess.Popen([sys.executable, *command], **options) as process:
            # The chief speaks once it has reached the others.
            while process.poll() is None and "micro-batches of 16" not in output.read_text():
                time.sleep(0.5)
            assert process.poll() is None, output.read_text()
            found, others = listeners(process), psutil.Process(process.pid).children(True)
            process.kill()
    said = output.read_text()
    assert len(found) >= ports
    assert os.readlink("/proc/self/ns/net") not in {network for network, *_ in found.values()}
    assert {name for _, *interfaces in found.values() for name in interfaces} == {"lo:"}
    assert said.count("Whoever reaches that port") == (ports if strategy == "ps" else 0)
    while any(map(is_alive, others)):  # They end with the demo.
        time.sleep(0.1)


@needs_namespaces
@pytest.mark.parametrize("is_privileged", [True, False])
def test_a_private_network_has_a_working_loopback_and_no_route_out(is_privileged):
    drop = [] if is_privileged or os.geteuid() else ["setpriv", "--bounding-set=-sys_admin"]
    script = (
        "import os, socket\n"
        "server = socket.create_server(('127.0.0.1', 0))\n"
        "socket.create_connection(server.getsockname())\n"
        "print(os.readlink('/proc/self/ns/net'), os.geteuid())\n"
        "print(len(open('/proc/net/route').readlines()[1:]))"
    )
    network, user, routes = run(
        *drop, *private_network.PREFIX, sys.executable, "-c", script
    ).stdout.split()
    assert network != os.readlink("/proc/self/ns/net")
    assert (int(user), int(routes)) == (os.geteuid(), 0)


@pytest.mark.parametrize("strategy", ["multiworker", "ps"])
def test_without_a_namespace_the_demo_opens_ports_only_if_told_to(strategy, monkeypatch, capsys):
    started = []
    monkeypatch.setattr(private_network, "PREFIX", (sys.executable, "-c", "exit('not here')"))
    monkeypatch.setattr(demo_run, "Task", lambda options: None)
    monkeypatch.setattr(cluster, "run", lambda kind, argv: started.append(kind))
    assert (main(["demo", "--strategy", strategy]), started) == (1, [])
    assert re.search(r"run code as you.*not here.*--open-ports-to-anyone", capsys.readouterr().err)
    assert main(["demo", "--strategy", strategy, "--open-ports-to-anyone"]) == 0
    assert started == [strategy] and "run code as you" in capsys.readouterr().err


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_another_system_is_named_at_import(system):
    script = f"import sys; sys.platform = {system!r}; import tf_accum"
    done = subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True)
    assert f"ImportError: tf_accum runs only on Linux, and this is {system}" in done.stderr.decode()


@pytest.mark.slow
def test_the_demo_resumes(tmp_path):
    whole = run_python(*demo(tmp_path, "--checkpoint-dir", "whole"), cwd=tmp_path).stdout
    command = demo(tmp_path, "--checkpoint-dir", "killed")
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path, env=ENVIRONMENT) as process:
        while process.poll() is None and not (tmp_path / "killed" / "ckpt-3.index").exists():
            time.sleep(0.01)
        process.kill()
    resumed = run_python(*command, cwd=tmp_path).stdout
    assert "batches of 4,096" in resumed and "resuming after update" in resumed
    assert re.search(r"sha256 \w+", whole)[0] in resumed


@pytest.mark.slow
def test_a_folder_of_an_earlier_demo_resumes(tmp_path):
    """Those used a Trainer, with this recipe."""
    data_dir = str(tmp_path / "my data")
    task = Task(argparse.Namespace(idx_folder=None, dataset="uci_digits", data_dir=data_dir))
    recipe = Windows(task, 1)
    parts = task.model(), recipe.optimizer(), LOSS, recipe.data, recipe.steps
    tf_accum.Trainer(*parts, checkpoint_dir=tmp_path / "old", progress=False).train(updates=3)
    output = run_forked(*demo(tmp_path, "--checkpoint-dir", "old", "--epochs", 1), cwd=tmp_path)
    assert "micro-batches of 16" in output and "resuming after update 3" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dataset", "no_such_set"], "no_such_set"),
        (["--idx-folder", "missing"], "missing"),
        (["--plot", "missing/plot.png"], "--plot"),
    ],
)
def test_the_demo_names_bad_input(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--data-dir", str(tmp_path), *options]) == 1
    assert message in capsys.readouterr().err


def test_build_and_info(capsys, monkeypatch, tmp_path):
    assert (main(["build"]), main(["info"])) == (0, 0)
    path, *info = capsys.readouterr().out.splitlines()
    assert path == tf_accum.library_path()
    for fact in (tf.__version__, path, "AdamW: NativeAccumulator + FusedAdam", "XLA: Portable"):
        assert fact in "\n".join(info)
    monkeypatch.setenv("TF_ACCUM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TF_ACCUM_LIBRARY", raising=False)
    assert main(["info"]) == 0
    assert "not built yet" in capsys.readouterr().out
    assert not os.listdir(tmp_path)


def test_info_names_a_prebuilt_library_that_is_missing():
    output = run_python("-m", "tf_accum", "info", TF_ACCUM_LIBRARY="/no/such.so").stdout
    assert "/no/such.so is not a file" in output


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.strip() == tf_accum.__version__
