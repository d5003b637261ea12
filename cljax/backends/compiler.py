"""What XLA needs to be told, or spared, on each platform."""

import re
from typing import Any

import jax

# XLA would leave half of an AVX-512 register unused. Narrower processors are not affected.
OPTIONS: dict[str, dict[str, Any]] = {"cpu": {"xla_cpu_prefer_vector_width": 512}}
# YNNPACK keeps the products. Its convolutions take up to twice as long as Eigen's, and so does a
# ResNet's last sum, into which it draws the shortcuts. Training does need its sums.
_FORWARD = {"cpu": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}}
# No atomic additions, and no kernels chosen by timing them. A CPU and a TPU have neither anyway.
_DETERMINISTIC = {"gpu": {"xla_gpu_deterministic_ops": True}}
# In a kernel's gradient, the batch and the features have changed places.
_KERNEL_GRADIENT = re.compile(r"stablehlo\.convolution\(.*dim_numbers = \[f, ")


def options(platform: str, deterministic: bool = False) -> dict[str, Any]:
    return OPTIONS.get(platform, {}) | (_DETERMINISTIC.get(platform, {}) if deterministic else {})


def forward_options(platform: str) -> dict[str, Any]:
    """Further options for a program that only applies a network."""
    return _FORWARD.get(platform, {})


def loops_on_device(platform: str) -> bool:
    """A GPU's loops run on its host, which would wait at each turn to read the condition."""
    return platform != "gpu"


def is_slow_in_a_loop(program: jax.stages.Lowered, platform: str) -> bool:
    """Within a loop, a CPU runs the gradient of a stock convolution several times slower."""
    return platform == "cpu" and _KERNEL_GRADIENT.search(program.as_text()) is not None
