"""`cljax train`."""

import argparse
import contextlib
from typing import Any

from cljax.api import train
from cljax.config import load_config, resolve
from cljax.experiment.run_folder import default_workdir
from cljax.reporting.tables import results_table
from cljax.training.hosts import Cluster, joined


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a method on a benchmark, or resume its run",
        description="Trains a method on a benchmark. The same command resumes an unfinished run.",
        epilog="Set any field with --config.FIELD=VALUE, such as --config.method.buffer_size=500.",
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="METHOD[:BENCHMARK]",
        help="a method from `cljax list` or a config file, such as tarc:cifar10 or configs/er.py",
    )
    parser.add_argument("--workdir", help="the run's folder (default: one under runs/)")
    parser.add_argument(
        "--profile", action="store_true", help="write a JAX trace of each stage to WORKDIR/profile"
    )
    hosts = parser.add_argument_group("many hosts", "Run the same command on each host.")
    hosts.add_argument(
        "--distributed",
        action="store_true",
        help="join the other hosts of this TPU pod, GKE workload, Slurm step or Open MPI job",
    )
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: process 0's address")
    hosts.add_argument("--num-processes", type=int, metavar="N", help="with --coordinator")
    hosts.add_argument("--process-id", type=int, metavar="I", help="with --coordinator; from 0")
    hosts.add_argument(
        "--host-timeout",
        type=int,
        default=Cluster.timeout_seconds,
        metavar="SECONDS",
        help="exit when another host has been silent for this long (default: %(default)s)",
    )
    parser.set_defaults(command=_train)


def _train(arguments: argparse.Namespace) -> None:
    overrides = arguments.overrides | ({"run.profile": True} if arguments.profile else {})
    config = resolve(load_config(arguments.config, overrides))
    workdir = arguments.workdir or default_workdir(config)
    with _hosts(arguments) as host:
        results = train(config, workdir)
    if host == 0:
        print(f"{results_table(results)}\n\nRun folder: {workdir}")


def _hosts(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[int]:
    place = arguments.coordinator, arguments.num_processes, arguments.process_id
    if not arguments.distributed and place == (None, None, None):
        return contextlib.nullcontext(0)
    return joined(Cluster(*place, arguments.host_timeout))
