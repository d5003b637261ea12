"""Trains on a Cloud TPU pod, with one process on each of its workers.

    python launch/tpu.py resume --project P --zone Z --type v5litepod-16 \\
        --runtime v2-alpha-tpuv5-lite --spot -- --config tarc:cifar10 --workdir gs://BUCKET/a
    python launch/tpu.py delete --project P --zone Z

`create`, `install` and `run` take one step each. `resume` takes whichever are needed, again after
each pre-emption, until the run has ended. Training outlives the connection: `follow` shows it,
and `stop` or Ctrl-C makes it save and end. The pod costs money until `delete`.

With several workers gcloud needs its key in an agent: ssh-add ~/.ssh/google_compute_engine
"""

import argparse
import json
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import commands
import workers

_ROOT = Path(__file__).resolve().parents[1]
_SHIPPED = ("pyproject.toml", "README.md", "LICENSE", "cljax", "configs")
_ACTIONS = ("create", "install", "run", "resume", "follow", "stop", "delete")
_KEEP_ALIVE = "-oServerAliveInterval=30"  # a quiet connection is cut, and a dead one would hang
_CONNECTION_LOST = 255
_BEYOND_REPAIR = ("PREEMPTED", "TERMINATED")


class Pod:
    """Each action returns an exit code."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._name, self._dry_run = arguments.name, arguments.dry_run
        self._train = commands.train_command(".venv/bin/python", arguments.train, "--distributed")
        self.may_be_training = False

    def _command(self, *words: str) -> list[str]:
        place = [f"--project={self._arguments.project}", f"--zone={self._arguments.zone}"]
        return ["gcloud", "compute", "tpus", "tpu-vm", *words, *place, "--quiet"]

    def _gcloud(self, *words: str) -> int:
        return commands.call(self._command(*words), self._dry_run).returncode

    def _on_all_workers(self, script: str) -> int:
        flags = "--worker=all", f"--ssh-flag={_KEEP_ALIVE}", f"--command={script}"
        return self._gcloud("ssh", self._name, *flags)

    def _state(self) -> str:
        # `describe` fails alike for a pod that is gone and for a network that is down.
        listing = commands.call(self._command("list", "--format=json"), self._dry_run, capture=True)
        if listing.returncode:
            return "UNKNOWN"
        for pod in json.loads(listing.stdout or "[]"):
            if pod["name"].rpartition("/")[2] == self._name:
                return pod.get("state", "UNKNOWN")
        return "ABSENT"

    def create(self) -> int:
        arguments, self.may_be_training = self._arguments, False
        kind = [f"--accelerator-type={arguments.type}", f"--version={arguments.runtime}"]
        spot = ["--spot"] if arguments.spot else []
        return self._gcloud("create", self._name, *kind, *spot, *arguments.create_flag)

    def install(self) -> int:
        with tempfile.TemporaryDirectory() as folder:
            archive = Path(folder) / "cljax-source.tar.gz"
            with tarfile.open(archive, "w:gz") as tar:
                for name in _SHIPPED:
                    tar.add(_ROOT / name, name, filter=_without_bytecode)
            flags = "--worker=all", f"--scp-flag={_KEEP_ALIVE}"
            exit_code = self._gcloud("scp", str(archive), f"{self._name}:", *flags)
        return exit_code or self._on_all_workers(workers.INSTALL)

    def run(self, install: bool = False) -> int:
        """Starts the run and follows it. If it is training already, only follows it."""
        exit_code = self._on_all_workers(workers.clear(self._train))
        if exit_code == workers.ALREADY_TRAINING:
            self.may_be_training = True
            return self.follow()
        if exit_code := exit_code or (self.install() if install else 0):
            return exit_code
        self.may_be_training = True
        return self._on_all_workers(workers.start(self._train)) or self.follow()

    def follow(self) -> int:
        return self._on_all_workers(workers.FOLLOW)

    def stop(self) -> int:
        return self._on_all_workers(workers.STOP)

    def delete(self) -> int:
        return self._gcloud("delete", self._name)

    def resume(self) -> int:
        exit_code = 1
        for attempt in range(self._arguments.max_restarts + 1):
            time.sleep(self._arguments.pause_seconds if attempt else 0)
            if not self._make_ready():  # spot capacity comes and goes, so try again
                continue
            exit_code = self.follow() if self.may_be_training else self.run(install=True)
            if exit_code in (0, 130):  # finished, or stopped by the user
                return exit_code
            if commands.is_worth_restarting(exit_code):
                # Without a connection, how the run has fared is yet to be seen.
                self.may_be_training &= exit_code == _CONNECTION_LOST
            elif self._state() == "READY":
                return exit_code
        print("Gave up after --max-restarts. The same command carries on.", file=sys.stderr)
        return exit_code

    def _make_ready(self) -> bool:
        state = self._state()
        if state in _BEYOND_REPAIR:  # a pre-empted pod cannot be started again
            return self.delete() == 0 and self.create() == 0
        if state == "ABSENT":
            return self.create() == 0
        if state != "READY":
            print(f"The state of {self._name} is {state}.", file=sys.stderr)
        return state == "READY"


def _without_bytecode(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith("__pycache__") else member


def main() -> int:
    parser = commands.new_parser(__doc__)
    parser.add_argument("action", choices=_ACTIONS)
    parser.add_argument("--name", default="cljax", help="of the pod (default: %(default)s)")
    parser.add_argument("--project", required=True)
    parser.add_argument("--zone", required=True)
    parser.add_argument("--type", help="the accelerator type, such as v5litepod-16")
    parser.add_argument("--runtime", help="the type's runtime, such as v2-alpha-tpuv5-lite")
    parser.add_argument("--spot", action="store_true", help="cheaper, and may be pre-empted")
    parser.add_argument(
        "--create-flag", action="append", default=[], help="such as --create-flag=--network=NAME"
    )
    parser.add_argument("--max-restarts", type=commands.at_least(0), default=20)
    parser.add_argument(
        "--pause-seconds", type=commands.at_least(0), default=120, help="between attempts"
    )
    arguments = commands.parse(parser)
    if arguments.action in ("create", "resume") and not (arguments.type and arguments.runtime):
        parser.error(f"{arguments.action} needs --type and --runtime")
    if arguments.action in ("run", "resume"):
        commands.require_training(parser, arguments.train, in_bucket=True)
    pod = Pod(arguments)
    try:
        exit_code = getattr(pod, arguments.action)()
    except KeyboardInterrupt:
        if not pod.may_be_training:
            return 130
        print("Telling the workers to save and stop.", file=sys.stderr)
        exit_code = pod.stop() or 130
    if exit_code == _CONNECTION_LOST:
        print("No connection. A run that was started goes on: follow or stop it.", file=sys.stderr)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
