"""The shell scripts that `tpu.py` runs on each worker.

gcloud runs a script again when its connection drops, so each is safe to repeat. The trainer belongs
to no connection. It holds `cljax.lock` while it lives, and keeps its files in `cljax-job/`.
"""

import shlex
from collections.abc import Sequence

ALREADY_TRAINING = 75  # no exit code of cljax, gcloud or ssh

_IS_IDLE = "flock --shared --nonblock cljax.lock true"
_AWAIT_IDLE = "flock --shared cljax.lock true"

INSTALL = f"""\
set -e
exec 8>cljax-install.lock
flock 8
{_IS_IDLE} || {{ echo "A run is training. Stop it first: tpu.py stop" >&2; exit 2; }}
rm -rf cljax-source
mkdir cljax-source
tar -xzf cljax-source.tar.gz -C cljax-source
cd cljax-source
# The workers' own Python may be older than cljax needs, and uv fetches a newer one.
python3 -m pip install --quiet --target .uv uv
.uv/bin/uv venv --python 3.12 .venv
.uv/bin/uv pip install --quiet --python .venv/bin/python --editable '.[tpu]'
"""

# A trainer that left no exit code was lost with its host, which is 129 to cljax too.
FOLLOW = f"""\
[ -e cljax-job/log ] || {{ echo "No run was started on this worker." >&2; exit 129; }}
{_AWAIT_IDLE} &
tail --pid=$! --follow --sleep-interval=0.1 --lines=100 cljax-job/log
code=$(cat cljax-job/exit-code 2>/dev/null)
[ "$code" != 0 ] && [ -e cljax-job/stopped ] && exit 130
exit "${{code:-129}}"
"""

# The folder also keeps a start that is still on its way from taking effect.
STOP = f"""\
mkdir -p cljax-job
touch cljax-job/stopped
{_IS_IDLE} || kill -TERM "$(cat cljax-job/pid)"
{_AWAIT_IDLE}
"""


def clear(command: Sequence[str]) -> str:
    """Makes way for one `start`, unless a run is training."""
    return f"""\
{_IS_IDLE} && exec rm -rf cljax-job
[ "$(cat cljax-job/command)" = {shlex.quote(shlex.join(command))} ] && exit {ALREADY_TRAINING}
echo "Another run is training. Wait for it with tpu.py follow, or end it with tpu.py stop." >&2
exit 2
"""


def start(command: Sequence[str]) -> str:
    """Only the first start after a `clear` can make the folder, and so only it trains."""
    job = f"""\
{{
(cd cljax-source && exec {shlex.join(command)}) &
echo $! >cljax-job/pid
[ -e cljax-job/stopped ] && kill -TERM $!
wait $!
echo $? >cljax-job/exit-code
}} &
"""
    # With --fork alone the script could end, and be hung up on, before the job is detached from it.
    return f"""\
[ -d cljax-source ] || {{ echo "cljax is not installed. Run tpu.py install." >&2; exit 2; }}
mkdir cljax-job 2>/dev/null || exit 0
printf %s {shlex.quote(shlex.join(command))} >cljax-job/command
exec 9>cljax.lock >cljax-job/log 2>&1 </dev/null
flock 9
PYTHONUNBUFFERED=1 setsid --wait bash -c {shlex.quote(job)}
"""
