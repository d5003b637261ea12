"""`cljax sweep`."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cljax.errors import CljaxError, UserError
from cljax.reporting.tables import table
from cljax.sweeps.definition import Block, Sweep, load_sweep

if TYPE_CHECKING:
    from cljax.sweeps.plan import Job
    from cljax.sweeps.runner import Failure


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "sweep",
        help="train many configs, seeds and settings, or resume them",
        description="Trains each run that is not finished yet. The same command resumes a sweep.",
        epilog="Set a field for all runs with --config.FIELD=VALUE.",
    )
    add = parser.add_argument
    add("definition", nargs="?", metavar="NAME", help="a sweep from `cljax list`, or a .toml file")
    add(
        "--config",
        action="append",
        metavar="METHOD[:BENCHMARK]",
        help="in place of NAME, a config as for `cljax train`; may be repeated",
    )
    add("--seeds", type=_seeds, help="such as 0,1,2 or 0-4")
    add(
        "--grid",
        action="append",
        type=_axis,
        default=[],
        metavar="FIELD=A,B",
        help="values to try, such as method.buffer_size=200,500; may be repeated",
    )
    add("--tune", action="store_true", help="score on validation data, and rank the settings")
    add("--workdir", help="the folder for the runs (default: runs/NAME, or runs/sweep)")
    add("--only", metavar="TEXT", help="only the runs with TEXT in their name")
    add("--shard", type=_shard, metavar="I/N", help="only share I of N, with I from 0")
    add("--together", action="store_true", help="train each setting's seeds as one program")
    add("--dry-run", action="store_true", help="check and list the runs, and train none")
    parser.set_defaults(command=_sweep)


def _sweep(arguments: argparse.Namespace) -> None:
    from cljax.sweeps.plan import matching, plan
    from cljax.sweeps.runner import one_by_one, run_jobs, shard, together

    sweep = _definition(arguments)
    workdir = arguments.workdir or f"runs/{Path(arguments.definition or 'sweep').stem}"
    jobs = plan(sweep, workdir)
    jobs = matching(jobs, arguments.only) if arguments.only else jobs
    jobs = shard(jobs, *arguments.shard) if arguments.shard else jobs
    if arguments.dry_run:
        rows = [[job.name, _state(job)] for job in jobs]
        cost = sweep.cost and f"Estimated cost of the whole definition: {sweep.cost}"
        parts = [table(rows, text_columns=2), f"{len(jobs)} runs in {workdir}. {cost}".strip()]
        print("\n\n".join(filter(None, parts)))
        return
    failures = run_jobs(jobs, together if arguments.together else one_by_one)
    if finished := [job for job in jobs if job.is_finished]:
        print(f"{_summary(finished)}\n\nFor tables and figures: cljax report {workdir}")
    if failures:
        raise _failed(failures, len(jobs))


def _definition(arguments: argparse.Namespace) -> Sweep:
    if bool(arguments.definition) == bool(arguments.config):
        raise UserError(
            "Give either a sweep's name or --config, such as: cljax sweep --config er "
            "--config tarc --seeds 0,1,2. `cljax list` has the names."
        )
    paths = [path for path, _ in arguments.grid] + list(arguments.overrides)
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"{twice[0]} is given twice. Put all its values into one --grid.")
    if arguments.config:
        sweep = Sweep((Block(tuple(arguments.config)),))
    else:
        sweep = load_sweep(arguments.definition)
    return dataclasses.replace(
        sweep,
        seeds=arguments.seeds or sweep.seeds,
        tune=arguments.tune or sweep.tune,
        fixed=arguments.overrides,
        grid=dict(arguments.grid),
    )


def _state(job: "Job") -> str:
    return "finished" if job.is_finished else "begun" if job.folder.config.exists() else "to do"


def _summary(jobs: Sequence["Job"]) -> str:
    from cljax.io.storage import read_json
    from cljax.reporting.groups import make_sections
    from cljax.reporting.runs import make_run
    from cljax.reporting.summaries import short_summary

    runs = [make_run(job.name, job.folder.path, read_json(job.folder.results)) for job in jobs]
    return "\n\n".join(map(short_summary, make_sections(runs)[0]))


def _failed(failures: Sequence["Failure"], total: int) -> CljaxError:
    from cljax.reporting.groups import bucket

    lines = [f"{len(failures)} of {total} runs did not finish. The same command tries them again."]
    for alike in bucket(failures, lambda failure: failure.reason):
        lines.append(f"  {', '.join(failure.job.name for failure in alike)}: {alike[0].reason}")
    are_mistakes = all(failure.is_users_mistake for failure in failures)
    return (UserError if are_mistakes else CljaxError)("\n".join(lines))


def _seeds(typed: str) -> tuple[int, ...]:
    seeds: list[int] = []
    for part in typed.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span.stop - span.start > 10_000:
            raise argparse.ArgumentTypeError(f"{typed!r} is not like 0,1,2 or 0-4")
        seeds += span
    return tuple(seeds)


def _axis(typed: str) -> tuple[str, tuple[str, ...]]:
    path, _, listed = typed.partition("=")
    values = re.split(r",(?![^(\[]*[)\]])", listed)  # a comma inside brackets is a tuple's
    if not all(values):
        raise argparse.ArgumentTypeError(f"{typed!r} is not like method.buffer_size=200,500")
    return path.removeprefix("config."), tuple(value.strip() for value in values)


def _shard(typed: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", typed)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{typed!r} is not I/N with I from 0 to N - 1, like 0/4")
    return int(match[1]), int(match[2])
