"""What XLA needs to be told, or spared, on a CPU."""

import re
from typing import Any

import jax

# XLA would leave half of an AVX-512 register unused. Narrower processors are not affected.
OPTIONS: dict[str, dict[str, Any]] = {"cpu": {"xla_cpu_prefer_vector_width": 512}}
# In a kernel's gradient, the batch and the features have changed places.
_KERNEL_GRADIENT = re.compile(r"stablehlo\.convolution\(.*dim_numbers = \[f, ")


def is_slow_in_a_loop(program: jax.stages.Lowered, platform: str) -> bool:
    """Within a loop, a CPU runs the gradient of a stock convolution several times slower."""
    return platform == "cpu" and _KERNEL_GRADIENT.search(program.as_text()) is not None
