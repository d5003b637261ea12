"""What the launchers share. They need only Python's standard library."""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="The arguments of `cljax train` follow a lone --.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and run none")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """What follows `--` becomes `train`, untouched."""
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    return parser.parse_args(words[:split], argparse.Namespace(train=words[split + 1 :]))


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count


def value_of(flag: str, words: Sequence[str]) -> str:
    """Returns the last value given as `FLAG VALUE` or `FLAG=VALUE`, or an empty string."""
    value = ""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == flag:
            value = following
        elif word.startswith(f"{flag}="):
            value = word.removeprefix(f"{flag}=")
    return value


def require_training(
    parser: argparse.ArgumentParser, words: Sequence[str], in_bucket: bool = False
) -> None:
    """Refuses here what would otherwise fail only after machines were paid for."""
    if not value_of("--config", words):
        parser.error("name what to train after a lone --, such as: -- --config tarc:cifar10")
    if in_bucket and not value_of("--workdir", words).startswith("gs://"):
        parser.error("the hosts share no disk, so add --workdir gs://BUCKET/FOLDER after the --")


def train_command(python: str, words: Sequence[str], *flags: str) -> list[str]:
    return [python, "-m", "cljax.main", "train", *flags, *words]


def is_worth_restarting(exit_code: int) -> bool:
    """True after a signal or a lost host. Mistakes, full disks and Ctrl-C would only repeat."""
    return exit_code > 128 and exit_code != 130


def show(command: Sequence[str], dry_run: bool) -> None:
    print(shlex.join(command), file=sys.stdout if dry_run else sys.stderr, flush=True)


def call(
    command: Sequence[str], dry_run: bool, *, capture: bool = False, script: str | None = None
) -> subprocess.CompletedProcess[str]:
    """Prints a command and, unless this is a dry run, runs it without a shell."""
    show(command, dry_run)
    if dry_run:
        return subprocess.CompletedProcess(command, 0, "")
    output = subprocess.PIPE if capture else None
    try:
        return subprocess.run(command, input=script, stdout=output, text=True, check=False)
    except FileNotFoundError:
        print(f"{command[0]} is not on PATH. Install it, or use --dry-run.", file=sys.stderr)
        sys.exit(2)
