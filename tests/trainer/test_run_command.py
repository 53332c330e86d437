"""`leantrainer run`, and the processes below it and below `patch()`."""

import dataclasses
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import leantrainer
from child_process import run_in_child
from leantrainer import LeanConfig
from process_memory import memory_cap

RUN = [sys.executable, "-m", "leantrainer", "run"]
NOTICE = "no transformers Trainer was built"
SELF_PORTRAIT = """
import os, signal, sys
print(__name__, __file__, sys.argv, sys.path, sys.stdin.read(), sys.flags)
print([signal.getsignal(x) in (0, 1) for x in signal.Signals], sorted(os.listdir("/proc/self/fd")))
print([name for name in ("torch", "transformers", "numpy", "sitecustomize") if name in sys.modules])
def fail():
    raise KeyError("the script's own")
fail()
"""
SETTINGS = """
import dataclasses, json
from leantrainer.launch.patching import settings_in_force
print(json.dumps(dataclasses.asdict(settings_in_force())))
"""
TRAINS = """
import os, sys
assert "torch" not in sys.modules and "transformers" not in sys.modules
os.environ["HF_HOME"] = "set by the script"
from quick_imports import quick_imports
with quick_imports():
    import huggingface_hub
    from transformers import Trainer
    assert "leantrainer.trainer" not in sys.modules
    from experiments import arguments, assert_all_fused, task

model, data = task("causal")
trainer = Trainer(model, arguments("out"), train_dataset=data)
trainer.train()
assert_all_fused(trainer)
print(huggingface_hub.constants.HF_HOME, trainer.predict(data).predictions.shape)
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    homes = [Path(leantrainer.__file__).parents[1], Path(__file__).parents[1]]
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *homes]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(os.path.abspath(x) for x in paths if x))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.glob("temporary/leantrainer-*"))


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    Path(name).chmod(0o755)
    return name


def run(*command):
    return subprocess.run(command, input="typed", capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("target", [["job/script.py"], ["-m", "job.script"], ["job"]])
def test_the_process_is_the_scripts_own(target):
    write("job/script.py", SELF_PORTRAIT)
    write("job/__main__.py", SELF_PORTRAIT)
    words = [*target, "--fuse", "--top-k", "x", "--", "-m", "-h", "two words", ""]
    found, expected = run(*RUN, *words), run(sys.executable, *words)
    assert "typed" in expected.stdout and "the script's own" in expected.stderr
    assert (found.stdout, found.returncode) == (expected.stdout, expected.returncode)
    *traceback, notice = found.stderr.splitlines()
    assert traceback == expected.stderr.splitlines() and NOTICE in notice


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["exits.py"], 7),
        (["--", "exits.py"], 7),
        (["console-script"], 7),
        (["leaves.py"], 9),
        (["sh", "-c", "yes | head -c1; exit 5"], 5),  # which complains if SIGPIPE is ignored
        ([sys.executable, "-I", "exits.py"], 7),
    ],
)
def test_any_end_keeps_its_status_and_has_one_notice(monkeypatch, words, status):
    write("exits.py", "raise SystemExit(7)")
    write("leaves.py", "import os; os._exit(9)")
    write("bin/console-script", f"#!{sys.executable}\nraise SystemExit(7)")
    Path("console-script").mkdir()  # as in a checkout of that program
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    done = run(*RUN, *words)
    assert done.returncode == status
    assert [NOTICE in line for line in done.stderr.splitlines()] == [True]


def test_the_notice_waits_for_the_command_and_not_for_a_child():
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', '']); sys.exit('last')"
    last, notice = run(*RUN, write("parent.py", script)).stderr.splitlines()
    assert last == "last" and NOTICE in notice


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 42), (signal.SIGKILL, -9)])
def test_a_signal_reaches_the_script(sent, status):
    script = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
print(os.getpid(), flush=True)
time.sleep(60)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*RUN, write("waits.py", script)], **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(sent)
        process.communicate()
    assert process.returncode == status


def test_the_users_sitecustomize_still_runs(monkeypatch):
    write("site/sitecustomize.py", "print('started'); mine = 1")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    done = run(*RUN, write("script.py", "import sitecustomize; print(sitecustomize.mine)"))
    assert done.stdout.split() == ["started", "started", "1"]  # once for the command itself


def test_every_setting_has_a_flag(tmp_path):
    flags = """--no-fuse-head --scratch 4096 --predictions topk --top-k=3 --host-memory 1GiB
        --spill-dir 12 --no-trim-padding --no-recover --split-custom-loss --offload-state false
        --memory-limit none --no-fuse-layers"""
    expected = LeanConfig(
        fuse_head=False,
        scratch=4096,
        predictions="topk",
        top_k=3,
        host_memory="1GiB",
        spill_dir=str(tmp_path / "12"),
        trim_padding=False,
        recover=False,
        split_custom_loss=True,
        offload_state=False,
        fuse_layers=False,
    )
    done = run(*RUN, *flags.split(), write("script.py", SETTINGS))
    assert LeanConfig(**json.loads(done.stdout)) == expected
    shown = run(*RUN, "--help").stdout
    assert all(f"--{x.name.replace('_', '-')}" in shown for x in dataclasses.fields(LeanConfig))


@pytest.mark.parametrize(
    ("launcher", "argument", "top_k"),
    [
        ([sys.executable], "leantrainer.LeanConfig(top_k=2)", 2),
        ([*RUN, "--top-k", "3"], "leantrainer.LeanConfig(top_k=2)", 2),
        ([*RUN, "--top-k", "3"], "", 3),
    ],
)
def test_patch_reaches_a_child_and_imports_no_library(launcher, argument, top_k):
    script = f"""
import subprocess, sys, leantrainer
leantrainer.patch({argument})
assert "torch" not in sys.modules
subprocess.run([sys.executable, "-c", {SETTINGS!r}])
"""
    assert json.loads(run(*launcher, write("script.py", script)).stdout)["top_k"] == top_k


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "no script or program called 'missing.py'"),
        (["--scratch", "much", "script.py"], "scratch='much' is not a size"),
        (["--top-k", "-1", "script.py"], "top_k must be a positive integer"),
        (["--recover", "false", "script.py"], "--no-recover"),
        (["--recovery", "script.py"], "unrecognized arguments: --recovery"),
        (["./no-interpreter"], "cannot run './no-interpreter'"),
    ],
)
def test_a_mistake_is_named_and_nothing_runs(words, message):
    write("script.py", "print('ran')")
    write("no-interpreter", "print('ran')")
    done = run(*RUN, *words)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.large
@pytest.mark.cpu_only("the virtual GPU has no NCCL")
def test_a_script_below_torchrun_is_lean():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = run(*RUN, "--predictions", "argmax", *torchrun, write("script.py", TRAINS))
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("set by the script (14, 9)\n") and NOTICE not in done.stderr


def check_trls_script_under_a_cap():
    from benchmarks.training import unedited

    job, folder = unedited.JOBS["sft"], Path.cwd()
    job.prepare(folder)

    def run_script(output):
        sys.argv[1:] = job.arguments(output)
        runpy.run_path(unedited.trl_script("sft"), run_name="__main__")

    run_script("uncapped")
    with memory_cap(200 * 2**20):
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            run_script("capped")
        leantrainer.patch()
        run_script("lean")
    found, expected = (unedited.losses(folder / name) for name in ("lean", "uncapped"))
    assert found == pytest.approx(expected, rel=1e-4)
    assert unedited.update_error(folder, "lean", "uncapped") < unedited.TOLERANCE


@pytest.mark.large
@pytest.mark.cpu_only("it caps the process's own memory")
def test_trls_own_script_finishes_under_a_cap_in_which_it_dies(tmp_path):
    pytest.importorskip("trl")
    from benchmarks.training.unedited import ENVIRONMENT

    with mock.patch.dict(os.environ, ENVIRONMENT, HF_HOME=str(tmp_path / "cache")):
        run_in_child(check_trls_script_under_a_cap)
