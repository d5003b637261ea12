"""The one sharding rule: a batch's rows are split among the devices, and all else is copied."""

import jax
from jax.sharding import PartitionSpec

from cljax.core import PyTree

DATA_AXIS = "data"


def shard_rows(arrays: PyTree) -> PyTree:
    """Splits the first axis of each array over the current mesh. Without a mesh it does nothing.

    Where the rows do not divide evenly, the compiler pads and masks them.
    """
    mesh = jax.sharding.get_abstract_mesh()
    # Under a user's `pmap` or `shard_map` the axis is manual, and the rows are split already.
    if mesh.shape.get(DATA_AXIS, 1) == 1 or DATA_AXIS in mesh.manual_axes:
        return arrays
    return jax.lax.with_sharding_constraint(arrays, PartitionSpec(DATA_AXIS))
