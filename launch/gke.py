"""Trains on the TPUs of a GKE cluster, through Cluster Toolkit's `gcluster`.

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
_EXIT_CODES = 128 + 32  # a signal ends a process with 128 plus its number
_PLACE = ("cluster", "project", "zone")
_NEEDED = {"image": ("image",), "run": (*_PLACE, "image", "tpu_type"), "delete": _PLACE}


def image_commands(arguments: argparse.Namespace) -> list[list[str]]:
    build = ["docker", "build", "--platform=linux/amd64", "--build-arg=EXTRAS=tpu"]
    return [
        [*build, f"--file={_ROOT / 'launch/Dockerfile'}", f"--tag={arguments.image}", str(_ROOT)],
        ["docker", "push", arguments.image],
    ]


def job_command(verb: str, arguments: argparse.Namespace) -> list[str]:
    place = f"--cluster={arguments.cluster}", f"--project={arguments.project}"
    return ["gcluster", "job", verb, *place, f"--location={arguments.zone}"]


def run_command(arguments: argparse.Namespace) -> list[str]:
    train = commands.train_command("python", arguments.train, "--distributed")
    exit_codes = filter(commands.is_worth_restarting, range(_EXIT_CODES))
    return [
        *job_command("submit", arguments),
        f"--name={arguments.name}",
        f"--image={arguments.image}",
        f"--compute-type={arguments.tpu_type}",
        f"--num-slices={arguments.num_slices}",
        f"--restarts={arguments.max_restarts}",
        f"--restart-on-exit-codes={','.join(map(str, exit_codes))}",
        f"--grace-period={arguments.notice_seconds}s",
        *arguments.gcluster_flag,
        # Kubernetes signals the shell that runs the command, so cljax must take its place.
        f"--command=exec {shlex.join(train)}",
    ]


def main() -> int:
    parser = commands.new_parser(__doc__)
    parser.add_argument("action", choices=_NEEDED)
    parser.add_argument("--name", default="cljax", help="of the workload (default: %(default)s)")
    parser.add_argument("--zone", help="the cluster's zone, or its region if it is regional")
    for flag in ("--cluster", "--project", "--image", "--tpu-type"):
        parser.add_argument(flag)
    parser.add_argument("--num-slices", type=commands.at_least(1), default=1)
    parser.add_argument("--notice-seconds", type=commands.at_least(1), default=120)
    parser.add_argument("--max-restarts", type=commands.at_least(0), default=20)
    parser.add_argument(
        "--gcluster-flag",
        action="append",
        default=[],
        help="such as --gcluster-flag=--topology=4x4",
    )
    arguments = commands.parse(parser)
    for name in _NEEDED[arguments.action]:
        if not getattr(arguments, name):
            parser.error(f"{arguments.action} needs --{name.replace('_', '-')}")
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,27}", arguments.name):
        parser.error("--name takes 1 to 28 lower-case letters, digits and hyphens")

    if arguments.action == "run":
        commands.require_training(parser, arguments.train, in_bucket=True)
        # Kubernetes expands these in a container's command, even within quotes.
        if any(re.search(r"\$[($]", word) for word in arguments.train):
            parser.error("an argument for GKE cannot hold $( or $$")
        steps = [run_command(arguments)]
    elif arguments.action == "image":
        steps = image_commands(arguments)
    else:
        steps = [[*job_command("cancel", arguments), arguments.name]]
    for step in steps:
        if exit_code := commands.call(step, arguments.dry_run).returncode:
            return exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
