"""cljax beside its peers and the arithmetic floor. See `python -m benchmarks.speed --help`."""
