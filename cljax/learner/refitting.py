"""Solves a closed-form head anew from a ledger, so that it depends on nothing that came before."""

import jax
import jax.numpy as jnp
import numpy as np

from cljax.core import Method, State
from cljax.learner.ledger import Ledger
from cljax.steps.closed_form import HEAD, ClosedForm, add_rows
from cljax.training.devices import to_devices, to_host
from cljax.training.programs import Programs

_ROWS_AT_ONCE = 256
_add_rows = jax.jit(add_rows, donate_argnums=0)


def has_fixed_features(programs: Programs) -> bool:
    """Whether no label has a say in the features, so that keeping them makes corrections exact."""
    method, params = programs.method, programs.abstract_state().params
    return isinstance(method, ClosedForm) and not jax.tree.leaves(method.setup.trained(params))


def summed(like: State, ledger: Ledger) -> State:
    """Returns a state of a head alone, in the shapes of `like`, that holds the ledger's sums."""
    memory = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), {k: like.memory[k] for k in HEAD})
    seen = np.isin(np.arange(len(like.seen_classes)), ledger.labels)
    head = State({}, {}, {}, memory, jnp.int32(0), jnp.array(seen), jnp.array(seen))
    order = np.argsort(ledger.digests.view("S16"), kind="stable")  # rounding too is then the same
    for start in range(0, len(order), _ROWS_AT_ONCE):
        places = np.arange(start, start + _ROWS_AT_ONCE)
        rows = order[places.clip(max=len(order) - 1)]
        columns = ledger.features[rows], ledger.labels[rows], places < len(order)
        head = _add_rows(head, *columns, ledger.priorities[rows])
    return head


def solved(method: Method, head: State) -> State:
    return jax.jit(method.end_task)(head)


def with_head(programs: Programs, state: State, head: State) -> State:
    """Solves `head`, and puts it into `state`, which may have had other classes."""
    head = to_devices(jax.device_get(solved(programs.method, head)), programs.mesh)
    classes = {"seen_classes": head.seen_classes, "task_classes": head.task_classes}
    return state.replace(**classes).with_memory(**head.memory)


def refitted(programs: Programs, state: State, ledger: Ledger) -> State:
    return with_head(programs, state, summed(programs.abstract_state(), ledger))


def resized(state: State, programs: Programs) -> State:
    """Pads each array that has an axis over classes with zeros, and cuts a class's share of a room.

    A new output then starts at zero on old images, where random weights would compete with old
    classes in ways that methods without replay cannot correct.
    """

    def pad(old: jax.Array, new: jax.ShapeDtypeStruct) -> jax.Array:
        if old.shape == new.shape:
            return old
        kept = to_host(old)[tuple(map(slice, new.shape))]
        widths = [(0, after - before) for before, after in zip(kept.shape, new.shape, strict=True)]
        return to_devices(np.pad(kept, widths), programs.mesh)

    return jax.tree.map(pad, state, programs.abstract_state(int(to_host(state.task))))


def with_joined_sums(programs: Programs, state: State, old: int, new: int) -> State:
    """Returns the state of a head that has only sums, with the class `old` made part of `new`."""
    statistics = state.memory["statistics"].with_joined(old, new)
    held_out = state.memory["held_out"].with_joined(old, new)
    joined = state.with_memory(statistics=statistics, held_out=held_out)
    joined = resized(joined.replace(seen_classes=jnp.delete(state.seen_classes, old)), programs)
    head = joined.replace(params={}, batch_stats={}, memory={k: joined.memory[k] for k in HEAD})
    return with_head(programs, joined, head)
