"""`tpu.py` and a worker that is a folder here. The fake gcloud runs each script twice, as the real
one does when a connection drops, and then hangs up on whatever the script has left running."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
PYTHON = ["env", "--default-signal", sys.executable, "-S"]  # the suite may be ignoring some
TRAIN = ["--", "--config=tarc", "--workdir", 'gs://bucket/it\'s a "run"; echo $HOME `id` *']

_GCLOUD = """\
import contextlib, os, signal, subprocess, sys
script = next(word for word in sys.argv if word.startswith("--command=")).partition("=")[2]
for _ in range(2):
    shell = subprocess.Popen(["bash", "--norc", "-c", script], start_new_session=True)
    try:
        shell.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGHUP)
sys.exit(shell.returncode)
"""
_TRAINER = """\
import json, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with open("../starts", "a") as starts:
    print(json.dumps(sys.argv[1:]), file=starts)
if "--diverge" in sys.argv:
    sys.exit(3)
print("training", flush=True)
signal.sigtimedwait([signal.SIGTERM], 900)
open("../saved", "w").close()
sys.exit(143)
"""


class Worker:
    def __init__(self, folder):
        self.folder = folder
        for name, text in {
            "bin/gcloud": _GCLOUD,
            "cljax-source/.venv/bin/python": _TRAINER,
        }.items():
            (folder / name).parent.mkdir(parents=True)
            (folder / name).write_text(f"#!{sys.executable} -S\n{text}")
            (folder / name).chmod(0o755)

    def launch(self, action, *train):
        return subprocess.Popen(
            [*PYTHON, LAUNCH / "tpu.py", action, "--project=p", "--zone=z", *train],
            cwd=self.folder,
            env={"PATH": f"{self.folder / 'bin'}:{os.defpath}"},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def watch(self, action, *train):
        launcher = self.launch(action, *train)
        assert launcher.stdout.readline() == "training\n"
        return launcher

    def starts(self):
        return list(map(json.loads, (self.folder / "starts").read_text().splitlines()))


@pytest.fixture
def worker(tmp_path):
    worker = Worker(tmp_path)
    yield worker
    worker.launch("stop").wait()


def test_one_trainer_outlives_its_launcher_and_can_be_followed_and_stopped(worker):
    first = worker.watch("run", *TRAIN)
    os.killpg(first.pid, signal.SIGKILL)
    again, follower = worker.watch("run", *TRAIN), worker.watch("follow")
    assert worker.launch("run", *TRAIN, "--config.seed=1").wait() == 2
    os.killpg(follower.pid, signal.SIGINT)
    assert follower.wait() == 130 and not (worker.folder / "saved").exists()
    assert worker.launch("stop").wait() == 0 and (worker.folder / "saved").exists()
    assert again.wait() == 130
    assert worker.starts() == [["-m", "cljax.main", "train", "--distributed", *TRAIN[1:]]]


def test_ctrl_c_makes_the_trainer_save(worker):
    launcher = worker.watch("run", *TRAIN)
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait() == 130 and (worker.folder / "saved").exists()


def test_each_run_starts_once_and_gives_the_trainers_exit_code(worker):
    for count in (1, 2):
        assert worker.launch("run", *TRAIN, "--diverge").wait() == 3
        assert len(worker.starts()) == count


def test_a_closed_terminal_makes_local_processes_save(worker):
    (worker.folder / "cljax-source/cljax").mkdir()
    (worker.folder / "cljax-source/cljax/__init__.py").touch()
    (worker.folder / "cljax-source/cljax/main.py").write_text(_TRAINER)
    launcher = subprocess.Popen(
        [*PYTHON, LAUNCH / "local.py", "--processes=1", *TRAIN],
        cwd=worker.folder / "cljax-source",
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert launcher.stdout.readline() == b"training\n"
    os.killpg(launcher.pid, signal.SIGHUP)
    assert launcher.wait() == 143 and (worker.folder / "saved").exists()
