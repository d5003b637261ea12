"""The device mesh, and moving values between it and the hosts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from cljax.core import PyTree
from cljax.errors import CljaxError, UserError
from cljax.sharding import DATA_AXIS


def make_mesh(count: int = 0) -> Mesh:
    """Returns a one-axis mesh over `count` devices, or over all of them."""
    devices = jax.devices()
    if count > len(devices) or (jax.process_count() > 1 and count not in (0, len(devices))):
        raise UserError(
            f"run.devices is {count}, but there are {len(devices)}. Set it to 0 for all."
        )
    # Under explicit axes, indexing the replay buffer would need a sharding spelt out.
    return Mesh(np.array(devices[: count or None]), (DATA_AXIS,), axis_types=(AxisType.Auto,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def to_devices(tree: PyTree, mesh: Mesh) -> PyTree:
    """Copies arrays, which every host holds alike, to every device, with no traffic between hosts."""

    def place(leaf: Any) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, replicated(mesh), lambda _: array)

    return jax.tree.map(place, tree)


def to_host(tree: PyTree) -> PyTree:
    """Fetches replicated arrays. They are copied, because the originals will be donated."""
    return jax.tree.map(lambda leaf: np.array(jax.device_get(leaf.addressable_data(0))), tree)


def largest_over_hosts(values: Sequence[int]) -> list[int]:
    """Returns each value's maximum over the hosts, so that all act alike. Every host must call it."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def describe_mesh(mesh: Mesh) -> dict[str, Any]:
    device = mesh.devices.flat[0]
    return {
        "platform": device.platform,
        "device_kind": device.device_kind,
        "mesh": dict(mesh.shape),
        "processes": jax.process_count(),
    }


def from_first_host(decide: Callable[[], int]) -> int:
    """Runs `decide` on host 0 alone. All hosts get its answer, or fail if it fails."""
    answer, failure = 0, None
    if jax.process_index() == 0:
        try:
            answer = decide()
        except CljaxError as error:
            failure = error
    answer, has_failed = largest_over_hosts([answer, failure is not None])
    if has_failed:
        raise failure or UserError("Host 0 refused the run. Its log names the cause.")
    return answer
