"""Times how long one of two local hosts takes to exit after the other is lost.

    python benchmarks/lose_a_host.py

SIGKILL stands for a crash, which closes the host's connections. SIGSTOP stands for a machine that
vanishes without a word.
"""

import argparse
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cljax.reporting.tables import table
from cljax.training.hosts import Cluster


def lose(victim: int, how: signal.Signals, timeout: int, workdir: Path) -> tuple[float, int]:
    """Returns the survivor's seconds until its exit, and its exit code as a shell gives it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "cljax.main", "--config=sgd", f"--workdir={workdir}"),
        *("--config.train.epochs=10000", "--config.scenario.num_tasks=1"),
        *(f"--coordinator=127.0.0.1:{port}", "--num-processes=2", f"--host-timeout={timeout}"),
    ]
    hosts = [subprocess.Popen([*command, f"--process-id={i}"], stdout=sys.stderr) for i in (0, 1)]
    try:
        while not (workdir / "metrics.jsonl").exists():  # until they train
            if any(host.poll() is not None for host in hosts):
                sys.exit("A host ended before it trained.")
            time.sleep(0.1)
        hosts[victim].send_signal(how)
        lost_at = time.monotonic()
        code = hosts[1 - victim].wait(timeout=10 * timeout)
        return time.monotonic() - lost_at, 128 - code if code < 0 else code
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host-timeout", type=int, default=Cluster.timeout_seconds)
    timeout = parser.parse_args().host_timeout
    rows = [["Signal", "Lost host", "Seconds", "Exit code"]]
    for how in (signal.SIGKILL, signal.SIGSTOP):
        for victim in (0, 1):
            with tempfile.TemporaryDirectory() as folder:
                seconds, code = lose(victim, how, timeout, Path(folder))
            rows.append([how.name, str(victim), f"{seconds:.1f}", str(code)])
    print(table(rows))


if __name__ == "__main__":
    main()
