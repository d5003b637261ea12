"""`python -m cljax.main --config configs/tarc.py`, the same as `cljax train`."""

import sys

from cljax.cli import main

if __name__ == "__main__":
    sys.exit(main())
