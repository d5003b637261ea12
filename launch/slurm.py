"""Submits a Slurm job that saves before its time limit and then requeues itself.

python launch/slurm.py --nodes 2 --gpus-per-node 4 -- --config tarc:cifar10 --workdir runs/a
"""

import argparse
import shlex
import sys

import commands


def sbatch_command(arguments: argparse.Namespace) -> list[str]:
    # One task for each GPU, and each sees all of its node's: --gpus-per-task=1 breaks JAX.
    gpus = [f"--gpus-per-node={arguments.gpus_per_node}"] if arguments.gpus_per_node else []
    return [
        "sbatch",
        f"--job-name={arguments.name}",
        f"--nodes={arguments.nodes}",
        f"--ntasks-per-node={arguments.gpus_per_node or 1}",
        f"--cpus-per-task={arguments.cpus_per_task}",
        *gpus,
        f"--time={arguments.time}",
        f"--signal=TERM@{arguments.notice_seconds}",  # reaches the tasks, and not the script
        "--requeue",
        "--open-mode=append",
        *arguments.sbatch_flag,
    ]


def batch_script(arguments: argparse.Namespace) -> str:
    srun = [
        "srun",
        f"--cpus-per-task={arguments.cpus_per_task}",  # Slurm 22.05 does not pass on sbatch's
        "--kill-on-bad-exit=0",  # the tasks exit by themselves, with the code that tells why
        *commands.train_command(arguments.python, arguments.train, "--distributed"),
    ]
    return f"""\
#!/bin/bash
{shlex.join(srun)}
code=$?
# 130 is Ctrl-C and 253 is out of memory; other codes above 128 are a signal or a lost host.
if ((code > 128 && code != 130 && code != 253)); then
  if ((${{SLURM_RESTART_COUNT:-0}} < {arguments.max_restarts})); then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$code"
"""


def main() -> int:
    parser = commands.new_parser(__doc__)
    parser.add_argument("--name", default="cljax")
    parser.add_argument("--nodes", type=commands.at_least(1), default=1)
    parser.add_argument("--gpus-per-node", type=commands.at_least(0), default=1)
    parser.add_argument("--cpus-per-task", type=commands.at_least(1), default=4)
    parser.add_argument("--time", default="04:00:00", help="of one attempt (default: %(default)s)")
    parser.add_argument("--notice-seconds", type=commands.at_least(1), default=120)
    parser.add_argument("--max-restarts", type=commands.at_least(0), default=20)
    parser.add_argument("--python", default=sys.executable, help="one that has cljax, on the nodes")
    parser.add_argument(
        "--sbatch-flag", action="append", default=[], help="such as --sbatch-flag=--partition=gpu"
    )
    arguments = commands.parse(parser)
    commands.require_training(parser, arguments.train)

    command, script = sbatch_command(arguments), batch_script(arguments)
    if arguments.dry_run:
        print(f"{shlex.join(command)} <<'END_OF_JOB'\n{script}END_OF_JOB")
        return 0
    return commands.call(command, dry_run=False, script=script).returncode


if __name__ == "__main__":
    sys.exit(main())
