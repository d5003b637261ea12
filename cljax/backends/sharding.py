"""The one sharding rule: a batch's rows are split among the devices, and all else is copied."""

from typing import TypeVar

import jax
from jax.sharding import PartitionSpec

DATA_AXIS = "data"
Arrays = TypeVar("Arrays")


def is_split() -> bool:
    """Whether the current mesh has several devices, among which the compiler divides the work."""
    mesh = jax.sharding.get_abstract_mesh()
    # Under a user's `pmap` or `shard_map` the axis is manual, and the rows are split already.
    return mesh.shape.get(DATA_AXIS, 1) > 1 and DATA_AXIS not in mesh.manual_axes


def shard_rows(arrays: Arrays) -> Arrays:
    """Splits the first axis of each array over the current mesh. Without a mesh it does nothing.

    Where the rows do not divide evenly, the compiler pads and masks them.
    """
    return _laid_out(arrays, PartitionSpec(DATA_AXIS))


def whole(arrays: Arrays) -> Arrays:
    """Gives every device all of each array.

    Joining, slicing or indexing split rows costs several exchanges each time. This costs one.
    """
    return _laid_out(arrays, PartitionSpec())


def _laid_out(arrays: Arrays, layout: PartitionSpec) -> Arrays:
    return jax.lax.with_sharding_constraint(arrays, layout) if is_split() else arrays
