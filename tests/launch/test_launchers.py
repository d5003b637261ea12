"""The launchers against fake tools. PATH holds nothing else, so no real one can be reached."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import processes
import pytest
from support import tiny_config

LAUNCH = Path(__file__).parents[2] / "launch"
BASH = shutil.which("bash")

AWKWARD = 'gs://bucket/it\'s a "run"; echo $HOME `id` *'
TRAIN = ["--config", "tarc:cifar10", "--workdir", AWKWARD]
CLJAX = ["-m", "cljax.main", "train", "--distributed", *TRAIN]
PLACE = ["--project=p", "--zone=z"]
POD = [*PLACE, "--type=v5litepod-16", "--runtime=r", "--spot", "--pause-seconds=0"]
GKE = [*PLACE, "--cluster=c", "--image=i", "--tpu-type=v5litepod-16"]

# Records its call, and gives the first unused reply whose word is among its name and arguments.
_FAKE = """\
#!{python} -S
import json, os, sys
from pathlib import Path

folder, words = Path({folder!r}), [os.path.basename(sys.argv[0]), *sys.argv[1:]]
with open(folder / "calls", "a") as calls:
    print(json.dumps(words), file=calls)
if words[0] == "sbatch":
    (folder / "job").write_text(sys.stdin.read())
replies = json.loads((folder / "replies").read_text())
for reply in replies:
    if reply[0] in words:
        replies.remove(reply)
        (folder / "replies").write_text(json.dumps(replies))
        print(reply[2])
        sys.exit(reply[1])
"""


class Tools:
    def __init__(self, folder):
        self.folder = folder
        names = ("gcloud", "gcluster", "docker", "sbatch", "srun", "scontrol", "python")
        for name in (f"bin/{name}" for name in names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(_FAKE.format(python=sys.executable, folder=str(folder)))
            (folder / name).chmod(0o755)

    def run(self, command, replies=(), **environment):
        """Returns the finished process, and the calls that it made."""
        (self.folder / "replies").write_text(json.dumps(replies))
        (self.folder / "calls").write_text("")
        environment["PATH"] = str(self.folder / "bin")
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        return done, list(map(json.loads, (self.folder / "calls").read_text().splitlines()))

    def launch(self, script, *words, replies=()):
        return self.run([sys.executable, "-S", LAUNCH / script, *words], replies)

    def shell(self, script, replies=(), **environment):
        return self.run([BASH, "--norc", "-c", script], replies, **environment)


@pytest.fixture
def tools(tmp_path):
    return Tools(tmp_path)


def remote_command(call):
    return next(word for word in call if word.startswith("--command=")).partition("=")[2]


def pod(state):
    pods = [{"name": "projects/p/locations/z/nodes/not-cljax", "state": "READY"}]
    if state:
        pods.append({"name": "projects/p/locations/z/nodes/cljax", "state": state})
    return ["list", 0, json.dumps(pods)]


def training_ends_with(exit_code):
    return [*[["ssh", 0, ""]] * 3, ["ssh", exit_code, ""]]  # clear, install, start and follow


def verbs(calls):
    return " ".join(call[4] for call in calls)


@pytest.mark.parametrize(
    "words",
    [
        ["tpu.py", "create", *POD],
        ["tpu.py", "run", *POD],
        ["tpu.py", "stop", *PLACE],
        ["tpu.py", "delete", *PLACE],
        ["gke.py", "image", "--image=i"],
        ["gke.py", "run", *GKE],
        ["gke.py", "delete", *GKE],
        ["slurm.py", "--name=a b"],
    ],
    ids=lambda words: " ".join(words[:2]),
)
def test_a_dry_run_calls_nothing_and_prints_what_the_real_one_calls(tools, words):
    dry, calls = tools.launch(*words, "--dry-run", "--", *TRAIN)
    assert (dry.returncode, calls) == (0, [])
    _, real_calls = tools.launch(*words, "--", *TRAIN)
    assert real_calls and tools.shell(dry.stdout)[1] == real_calls


def test_values_pass_through_the_remote_shell_unchanged(tools):
    _, (call,) = tools.launch("gke.py", "run", *GKE, "--", *TRAIN)
    assert tools.shell(remote_command(call))[1] == [["python", *CLJAX]]


def test_gke_restarts_after_a_signal_but_not_after_a_mistake(tools):
    _, (call,) = tools.launch("gke.py", "run", *GKE, "--", *TRAIN)
    flags = dict(word.split("=", 1) for word in call[3:])
    assert call[:3] == ["gcluster", "job", "submit"] and flags["--location"] == "z"
    exit_codes = set(flags["--restart-on-exit-codes"].split(","))
    assert {"129", "137", "143"} <= exit_codes and not {"0", "1", "2", "130"} & exit_codes


def test_a_preempted_pod_is_made_anew_and_the_run_resumed(tools):
    no_capacity = ["create", 1, ""]
    replies = [pod(None), no_capacity, pod(None), *training_ends_with(255), pod("PREEMPTED")]
    done, calls = tools.launch("tpu.py", "resume", *POD, "--", *TRAIN, replies=replies)
    assert done.returncode == 0
    training = "ssh scp ssh ssh ssh"
    assert verbs(calls) == f"list create list create {training} list delete create {training}"
    for call in calls:
        assert (f"--{call[4]}-flag=-oServerAliveInterval=30" in call) == (call[4] in training)
    assert all("--worker=all" in call for call in calls if call[4] in ("scp", "ssh"))
    assert all("--spot" in call for call in calls if call[4] == "create")


def test_a_mistake_does_not_restart_the_pod(tools):
    replies = [pod("READY"), *training_ends_with(2), pod("READY")]
    done, calls = tools.launch("tpu.py", "resume", *POD, "--", *TRAIN, replies=replies)
    assert (done.returncode, verbs(calls)) == (2, "list ssh scp ssh ssh ssh list")


@pytest.mark.parametrize(
    ("replies", "exit_code", "after"),
    [
        ([*training_ends_with(255), pod("READY"), ["ssh", 130, ""]], 130, "list ssh"),
        ([*training_ends_with(1), ["list", 1, ""], pod("READY")], 0, "list list ssh"),
        ([*training_ends_with(129), pod("READY")], 0, "list ssh scp ssh ssh ssh"),
    ],
    ids=["connection dropped", "offline", "host lost"],
)
def test_only_a_run_that_has_ended_is_started_again(tools, replies, exit_code, after):
    replies = [pod("READY"), *replies]
    done, calls = tools.launch("tpu.py", "resume", *POD, "--", *TRAIN, replies=replies)
    assert (done.returncode, verbs(calls)) == (exit_code, f"list ssh scp ssh ssh ssh {after}")


def test_a_pod_in_an_unknown_state_is_left_alone(tools):
    replies = [["list", 1, ""], pod("REPAIRING")]
    words = "resume", *POD, "--max-restarts=1", "--", *TRAIN
    done, calls = tools.launch("tpu.py", *words, replies=replies)
    assert (done.returncode, verbs(calls)) == (1, "list list")


@pytest.mark.parametrize(
    ("exit_code", "restarts", "requeues"),
    [(143, 0, True), (129, 2, True), (143, 3, False), (0, 0, False), (2, 0, False)],
)
def test_the_slurm_job_requeues_only_when_stopped_from_outside(
    tools, exit_code, restarts, requeues
):
    words = "--nodes=2", "--gpus-per-node=4", "--max-restarts=3", "--", *TRAIN
    _, (sbatch,) = tools.launch("slurm.py", *words)
    assert {"--requeue", "--ntasks-per-node=4", "--gpus-per-node=4"} <= set(sbatch)
    done, (srun, *rest) = tools.shell(
        (tools.folder / "job").read_text(),
        [["srun", exit_code, ""]],
        SLURM_JOB_ID="7",
        SLURM_RESTART_COUNT=str(restarts),
    )
    assert done.returncode == exit_code and srun[-len(CLJAX) :] == CLJAX
    assert rest == [["scontrol", "requeue", "7"]] * requeues


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tpu.py", "run", *POD, "--", "--config=tarc", "--workdir=runs/a"], "gs://BUCKET"),
        (["tpu.py", "create", *PLACE], "needs --type"),
        (["gke.py", "run", *GKE, "--", *TRAIN, "--config.data.source=$(X)"], "cannot hold"),
        (["gke.py", "delete", *GKE, "--name="], "1 to 28"),
        (["slurm.py"], "name what to train"),
        (["local.py", "--processes=0", "--", *TRAIN], "at least 1"),
    ],
)
def test_mistakes_are_refused_before_any_call(tools, words, message):
    done, calls = tools.launch(*words)
    assert (done.returncode, calls) == (2, []) and message in done.stderr


def test_local_processes_get_their_own_gpus(tools):
    done, _ = tools.launch("local.py", "--dry-run", "--gpus-per-process=2", "--", *TRAIN)
    first, second = map(shlex.split, done.stdout.splitlines())
    assert {"JAX_LOCAL_DEVICE_IDS=0,1", "--process-id=0", AWKWARD} <= set(first)
    assert {"JAX_LOCAL_DEVICE_IDS=2,3", "--process-id=1", AWKWARD} <= set(second)


def test_the_local_launcher_restarts_a_killed_run_to_its_end(digits, tmp_path):
    config = tiny_config("sgd", digits, {"train.max_steps": 2})
    words = processes.train_words(config, tmp_path, tmp_path / "run")
    with open(words[1], "a") as config_file:  # process 1 dies once, as it reads the config
        config_file.write(
            "import os, sys\n"
            "if '--process-id=1' in sys.argv and not os.path.exists('died'):\n"
            f"    os.mkdir('died'); os.kill(os.getpid(), {signal.SIGKILL})\n"
        )
    done = subprocess.run(
        [sys.executable, LAUNCH / "local.py", "--max-restarts=1", "--", *words],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=processes.PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "died").exists() and done.stdout.count("Final accuracy") == 1
    assert json.loads((tmp_path / "run/results.json").read_text())["environment"]["processes"] == 2
