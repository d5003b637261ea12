"""Builds the config of a method on a benchmark."""

from typing import Any

from ml_collections import ConfigDict

from cljax.config import analytic_protocol, owm_protocol, tarc_protocol
from cljax.config.benchmarks import BENCHMARKS
from cljax.config.catalog import method_fields
from cljax.config.schema import FIELDS, nest
from cljax.errors import unknown

_PROTOCOLS = {"owm": owm_protocol, "s2c2il": owm_protocol, "analytic": analytic_protocol}


def make_config(method: str, benchmark: str = "", **own_fields: Any) -> ConfigDict:
    """Returns the published settings of `method` on `benchmark`, ready to be changed.

    Args:
      method: a built-in method, or `file.py:function` for your own.
      benchmark: one of those in `cljax list`; the bundled sample if empty.
      **own_fields: further fields under `config.method`, with their values.
    """
    benchmark = benchmark or "sample"
    if benchmark not in BENCHMARKS:
        raise unknown("benchmark", benchmark, BENCHMARKS)
    flat = {path: field.default for path, field in (FIELDS | method_fields(method)).items()}
    protocol = _PROTOCOLS.get(method, tarc_protocol)
    preset = BENCHMARKS[benchmark].fields() | protocol.settings(method, benchmark)
    flat |= {path: value for path, value in preset.items() if path in flat}
    flat |= {"benchmark": benchmark, "method.name": method}
    flat |= {f"method.{name}": value for name, value in own_fields.items()}
    return ConfigDict(nest(flat))
