"""Trains on the TPUs of a GKE cluster that xpk manages.

    python launch/gke.py image --image IMAGE
    python launch/gke.py run --image IMAGE --cluster C --project P --zone Z \\
        --tpu-type v5litepod-16 -- --config tarc:cifar10 --workdir gs://BUCKET/a
    python launch/gke.py delete --cluster C --project P --zone Z
"""

import argparse
import re
import shlex
import sys
from pathlib import Path

import commands

_ROOT = Path(__file__).resolve().parents[1]
_PLACE = ("cluster", "project", "zone")
_NEEDED = {"image": ("image",), "run": (*_PLACE, "image", "tpu_type"), "delete": _PLACE}


def image_commands(arguments: argparse.Namespace) -> list[list[str]]:
    build = ["docker", "build", "--platform=linux/amd64", "--build-arg=EXTRAS=tpu"]
    return [
        [*build, f"--file={_ROOT / 'launch/Dockerfile'}", f"--tag={arguments.image}", str(_ROOT)],
        ["docker", "push", arguments.image],
    ]


def workload_command(verb: str, arguments: argparse.Namespace) -> list[str]:
    place = [f"--{name}={getattr(arguments, name)}" for name in _PLACE]
    return ["xpk", "workload", verb, f"--workload={arguments.name}", *place]


def run_command(arguments: argparse.Namespace) -> list[str]:
    train = commands.train_command("python", arguments.train, "--distributed")
    return [
        *workload_command("create", arguments),
        f"--docker-image={arguments.image}",
        f"--tpu-type={arguments.tpu_type}",
        f"--num-slices={arguments.num_slices}",
        f"--max-restarts={arguments.max_restarts}",
        f"--termination-grace-period-seconds={arguments.notice_seconds}",
        *arguments.xpk_flag,
        # xpk signals the shell that it starts the command in, so cljax must take its place.
        f"--command=exec {shlex.join(train)}",
    ]


def main() -> int:
    parser = commands.new_parser(__doc__)
    parser.add_argument("action", choices=_NEEDED)
    parser.add_argument("--name", default="cljax", help="of the workload (default: %(default)s)")
    for flag in ("--cluster", "--project", "--zone", "--image", "--tpu-type"):
        parser.add_argument(flag)
    parser.add_argument("--num-slices", type=commands.at_least(1), default=1)
    parser.add_argument("--notice-seconds", type=commands.at_least(1), default=120)
    parser.add_argument("--max-restarts", type=commands.at_least(0), default=20)
    parser.add_argument(
        "--xpk-flag", action="append", default=[], help="such as --xpk-flag=--priority=high"
    )
    arguments = commands.parse(parser)
    for name in _NEEDED[arguments.action]:
        if not getattr(arguments, name):
            parser.error(f"{arguments.action} needs --{name.replace('_', '-')}")
    if not arguments.name:  # without one, xpk deletes all of the cluster's workloads
        parser.error("--name must not be empty")

    if arguments.action == "run":
        commands.require_training(parser, arguments.train, in_bucket=True)
        # xpk pastes the command into YAML, and Kubernetes expands these even within quotes.
        if any(re.search(r"[\r\n]|\$[($]", word) for word in arguments.train):
            parser.error("an argument for GKE cannot hold a line break, $( or $$")
        steps = [run_command(arguments)]
    elif arguments.action == "image":
        steps = image_commands(arguments)
    else:
        steps = [workload_command("delete", arguments)]
    for step in steps:
        if exit_code := commands.call(step, arguments.dry_run).returncode:
            return exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
