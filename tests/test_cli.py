import os
import re
import subprocess
import sys
import time

import pytest
import tensorflow as tf

import tf_accum
from tests.support import ENVIRONMENT, run_python
from tf_accum.cli.main import main


def demo(folder, *options):
    return ["-m", "tf_accum", "demo", "--data-dir", str(folder / "my data"), *map(str, options)]


def figure(label, output):
    return float(re.search(rf"{label}: ([\d.e+-]+)", output)[1])


@pytest.mark.parametrize(
    ("options", "accuracy"), [(["--epochs", 3], 30), pytest.param([], 95, marks=pytest.mark.slow)]
)
def test_the_demo(tmp_path, options, accuracy):
    output = run_python(*demo(tmp_path, *options), cwd=tmp_path).stdout
    assert "batches of 4,096 that are split into micro-batches of 32" in output
    assert figure("test accuracy", output) >= accuracy
    assert figure("  tf_accum", output) < 1e-5 < figure("gradient_accumulation_steps", output)
    assert "NativeAccumulator + FusedAdam" in output
    assert (tmp_path / "tf_accum_demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "epochs"), [("mirrored", 12), ("multiworker", 5), ("ps", 5)])
def test_the_demo_on_a_strategy(tmp_path, strategy, epochs):
    command = demo(tmp_path, "--strategy", strategy, "--epochs", epochs)
    output = run_python(*command, cwd=tmp_path).stdout
    assert figure("test accuracy", output) >= 85


@pytest.mark.slow
def test_the_demo_resumes(tmp_path):
    whole = run_python(*demo(tmp_path, "--checkpoint-dir", "whole"), cwd=tmp_path).stdout
    command = demo(tmp_path, "--checkpoint-dir", "killed")
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path, env=ENVIRONMENT) as process:
        while process.poll() is None and not (tmp_path / "killed" / "ckpt-3.index").exists():
            time.sleep(0.01)
        process.kill()
    resumed = run_python(*command, cwd=tmp_path).stdout
    assert "resuming after update" in resumed
    assert re.search(r"sha256 \w+", whole)[0] in resumed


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
