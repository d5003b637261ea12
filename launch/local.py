"""Trains with several processes on this machine, joined as the hosts of a cluster would be.

python launch/local.py --processes 2 -- --config tarc --workdir runs/a
"""

import argparse
import signal
import socket
import subprocess
import sys
import time

import commands


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def process_commands(arguments: argparse.Namespace) -> list[list[str]]:
    port, gpus, found = arguments.port or free_port(), arguments.gpus_per_process, []
    for index in range(arguments.processes):
        if gpus:
            own = range(index * gpus, (index + 1) * gpus)
            devices = [f"JAX_LOCAL_DEVICE_IDS={','.join(map(str, own))}"]
        else:
            devices = ["JAX_PLATFORMS=cpu", f"JAX_NUM_CPU_DEVICES={arguments.cpu_devices}"]
        train = commands.train_command(
            sys.executable,
            arguments.train,
            f"--coordinator=127.0.0.1:{port}",
            f"--num-processes={arguments.processes}",
            f"--process-id={index}",
        )
        found.append(["env", *devices, *train])
    return found


def ignore_hang_up() -> None:
    """A closed terminal would end a process without a save. `main` sends it SIGTERM instead."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def run_once(arguments: argparse.Namespace, signals: list[int]) -> int:
    """Passes on the `signals` that arrive meanwhile, and returns the first failure's exit code."""
    processes = []
    for command in process_commands(arguments):
        commands.show(command, arguments.dry_run)
        if not arguments.dry_run:
            processes.append(subprocess.Popen(command, preexec_fn=ignore_hang_up))
    exit_code = passed_on = 0
    while processes:
        time.sleep(0.1)
        for number in signals[passed_on:]:
            passed_on += 1
            for process in processes:
                process.send_signal(number)
        for process in [process for process in processes if process.poll() is not None]:
            processes.remove(process)
            code = process.returncode
            exit_code = exit_code or (128 - code if code < 0 else code)
            if code < 0:  # the others cannot save without it, and may still be waiting to join it
                for other in processes:
                    other.kill()
    return exit_code


def main() -> int:
    parser = commands.new_parser(__doc__)
    parser.add_argument("--processes", type=commands.at_least(1), default=2)
    devices = parser.add_mutually_exclusive_group()
    devices.add_argument("--gpus-per-process", type=commands.at_least(1), help="default: the CPU")
    devices.add_argument("--cpu-devices", type=commands.at_least(1), default=1, help="per process")
    parser.add_argument("--port", type=commands.at_least(1), help="default: a free one")
    parser.add_argument("--max-restarts", type=commands.at_least(0), default=0)
    arguments = commands.parse(parser)
    commands.require_training(parser, arguments.train)

    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, lambda number, frame: signals.append(signal.SIGTERM))
    for _ in range(arguments.max_restarts + 1):
        exit_code = run_once(arguments, signals)
        if signals or not commands.is_worth_restarting(exit_code):
            break
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
