"""A method's pure functions, compiled for a mesh. Each is traced once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from cljax.backends.keys import addressed_key
from cljax.backends.threads import one_blas_thread
from cljax.core import Hook, Method, Metrics, PyTree, Stage, State
from cljax.data.examples import Examples
from cljax.steps.sharding import shard_rows
from cljax.training.devices import replicated, to_devices, to_host
from cljax.training.feed import Window
from cljax.training.stopwatch import Stopwatch

# XLA would leave half of an AVX-512 register unused. Narrower processors are not affected.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}


def run_chunk(
    stage: Stage, state: State, window: Window, seed: jax.Array, start: jax.Array, stop: jax.Array
) -> tuple[State, Metrics, Metrics]:
    """Takes the window's steps from `start` to before `stop`.

    The bounds are traced, so one program serves chunks of every length.

    Returns:
      The state, each metric at every step of the window [K], and the stage's diagnostics.
    """
    stage_key = addressed_key(seed, state.task, stage.name)

    @jax.jit  # so that asking for the metrics' shapes and the loop share one trace
    def step(state: State, index: jax.Array) -> tuple[State, Metrics]:
        key = jax.random.fold_in(stage_key, window.steps[index])
        return stage.step(state, window.batch(index), key)

    def body(index: jax.Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, metrics = step(carry[0], index)
        return state, {name: carry[1][name].at[index].set(metrics[name]) for name in metrics}

    history = {name: jnp.zeros(len(window.steps)) for name in step.eval_shape(state, start)[1]}
    state, history = jax.lax.fori_loop(start, stop, body, (state, history))
    return state, history, stage.diagnostics(state) if stage.diagnostics else {}


class Pretraining(NamedTuple):
    """Weights enter `init` as an argument: as constants they would be copied into its program.

    Attributes:
      read: `() -> weights`, called only for a new state.
      method_from: `weights -> the method that starts from them`.
    """

    read: Callable[[], PyTree]
    method_from: Callable[[PyTree], Method]


class Programs:
    """Every call that takes a state and returns one donates it."""

    def __init__(
        self,
        method: Method,
        mesh: Mesh,
        seed: int,
        stopwatch: Stopwatch | None = None,
        pretraining: Pretraining | None = None,
    ) -> None:
        self.method, self.mesh = method, mesh
        self.stopwatch = stopwatch or Stopwatch()
        self.compiled: dict[str, jax.stages.Compiled] = {}
        self._seed, self._pretraining = to_devices(np.uint32(seed), mesh), pretraining

    def _init(self, seed: jax.Array, weights: PyTree = None) -> State:
        method = self.method
        if self._pretraining and weights is not None:
            method = self._pretraining.method_from(weights)
        state = method.init(addressed_key(seed, "init"))
        # A weakly typed leaf would change its type in the first step.
        return jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), state)

    def abstract_state(self) -> State:
        """The state's shapes, types and shardings, without any memory being taken."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=replicated(self.mesh)
            ),
            self._shapes,
        )

    @functools.cached_property
    def _shapes(self) -> State:
        return jax.eval_shape(self._init, self._seed)

    def check_pretraining(self) -> None:
        """Raises what `init` would, if the starting weights are missing or do not fit."""
        if self._pretraining:
            jax.eval_shape(self._init, self._seed, self._pretraining.read())

    def init(self) -> State:
        weights = to_devices(self._pretraining.read(), self.mesh) if self._pretraining else None
        return self._call("init", self._init, self._seed, weights, donate=False)

    def chunk(
        self, stage: Stage, state: State, window: Window, start: int, stop: int
    ) -> tuple[State, PyTree, PyTree]:
        """Runs `run_chunk`, and fetches the metrics of its steps and the diagnostics."""
        bounds = to_devices((np.int32(start), np.int32(stop)), self.mesh)
        program = functools.partial(run_chunk, stage)
        with one_blas_thread():
            state, *reports = self._call(stage.name, program, state, window, self._seed, *bounds)
            history, diagnostics = to_host(reports)
        metrics = {name: values[..., start:stop] for name, values in history.items()}
        return state, metrics, diagnostics

    def hook(self, name: str, hook: Hook, state: State) -> State:
        def apply(state: State, seed: jax.Array) -> State:
            return hook(state, addressed_key(seed, state.task, name))

        return self._call(name, apply, state, self._seed)

    def end_task(self, state: State) -> State:
        return self._call("end_task", self.method.end_task, state)

    def logits(self, state: State, examples: Examples, batch_size: int) -> np.ndarray:
        """Returns [N, classes]. The last batch is padded, so any N takes the same program."""

        def predict(state: State, images: jax.Array) -> jax.Array:
            return self.method.predict(state, shard_rows(images))

        parts: list[jax.Array] = []
        for start in range(0, len(examples), batch_size):
            rows = np.minimum(np.arange(start, start + batch_size), len(examples) - 1)
            images = to_devices(examples.read(rows), self.mesh)
            jax.block_until_ready(parts[-1:])  # read one batch ahead, and no further
            parts.append(self._call(f"predict {batch_size}", predict, state, images, donate=False))
        return np.concatenate(to_host(parts))[: len(examples)]

    def _call(
        self, name: str, function: Callable[..., Any], *inputs: Any, donate: bool = True
    ) -> Any:
        with jax.set_mesh(self.mesh):
            if name not in self.compiled:
                jitted = jax.jit(
                    function, out_shardings=replicated(self.mesh), donate_argnums=(0,) * donate
                )
                with self.stopwatch.timing("compile"):
                    options = _CPU_OPTIONS if jax.default_backend() == "cpu" else None
                    self.compiled[name] = jitted.lower(*inputs).compile(options)
            return self.compiled[name](*inputs)
