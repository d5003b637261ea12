"""The device that a program is being traced for."""

import jax


def is_cpu() -> bool:
    """For a choice of shapes, or between forms too large for `platform_dependent` to trace both."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"
