"""A method's pure functions, compiled for a mesh. Each is traced once for each shape."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from cljax.backends import compiler
from cljax.backends.keys import addressed_key, fast_key, standard_key
from cljax.backends.threads import one_blas_thread
from cljax.core import Hook, Method, Metrics, PyTree, Stage, State, path_name
from cljax.data.examples import Examples
from cljax.steps.features import features_of
from cljax.steps.known_features import asks_for_features, knowing
from cljax.steps.setup import starting_with
from cljax.steps.sharding import shard_rows
from cljax.training.arithmetic import count_flops
from cljax.training.devices import replicated, to_devices, to_host
from cljax.training.encoding import Encoder
from cljax.training.feed import Window
from cljax.training.stopwatch import Stopwatch


def run_chunk(
    stage: Stage,
    state: State,
    window: Window,
    seed: jax.Array,
    start: jax.Array,
    stop: jax.Array | None,
    frozen: frozenset[str] = frozenset(),
) -> tuple[State, Metrics, Metrics]:
    """Takes the window's steps from `start` to before `stop`; without one, a step in no loop.

    The bounds are traced, so one program serves chunks of every length.

    Returns:
      The state, each metric at every step of the window [K], and the stage's diagnostics.
    """
    stage_key = fast_key(addressed_key(seed, state.task, stage.name))

    @jax.jit  # so that asking for the metrics' shapes and the loop share one trace
    def step(state: State, index: jax.Array) -> tuple[State, Metrics]:
        key = standard_key(jax.random.fold_in(stage_key, window.steps[index]))
        batch, features = window.batch(index), window.features
        with knowing(batch.images, None if features is None else shard_rows(features[index])):
            after, metrics = stage.step(state, batch, key)
        return _keeping(frozen, state, after), metrics

    def body(index: jax.Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, metrics = step(carry[0], index)
        return state, {name: carry[1][name].at[index].set(metrics[name]) for name in metrics}

    history = {name: jnp.zeros(len(window.steps)) for name in step.eval_shape(state, start)[1]}
    if stop is None:
        state, history = body(start, (state, history))
    else:
        state, history = jax.lax.fori_loop(start, stop, body, (state, history))
    return state, history, stage.diagnostics(state) if stage.diagnostics else {}


def _keeping(frozen: frozenset[str], before: State, after: State) -> State:
    """Frozen arrays are saved only once, so no function of a method's may move them."""
    old = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(before)}
    return jax.tree.map_with_path(
        lambda path, leaf: old[path_name(path)] if path_name(path) in frozen else leaf, after
    )


def _strongly_typed(state: State) -> State:
    """A weakly typed leaf would change its type in the first step."""
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), state)


class _SlowLoop(Exception):
    """The stage runs faster if the host calls each step."""


class Programs:
    """Every call that takes a state and returns one donates it.

    Args:
      read_weights: `() -> the backbone's starting weights`, called only for a new state. They
        enter `init` as an argument, because as constants they would be copied into its program.

    Attributes:
      encoder: may be set if the whole backbone is frozen, and the states given are the method's.
      flops: of one call of each program, by its name; for a stage, of one step.
    """

    def __init__(
        self,
        method: Method,
        mesh: Mesh,
        seed: int,
        stopwatch: Stopwatch | None = None,
        read_weights: Callable[[], PyTree] | None = None,
    ) -> None:
        self.method, self.mesh = method, mesh
        self.stopwatch = stopwatch or Stopwatch()
        self.encoder: Encoder | None = None
        self.compiled: dict[str, jax.stages.Compiled] = {}
        self.flops: dict[str, int] = {}
        self._sources: dict[str, Hashable] = {}  # what each was compiled from
        self._asking: dict[Hashable, bool] = {}
        self._stepwise: set[str] = set()
        self._shapes: list[State] = []
        self._seed, self._read_weights = to_devices(np.uint32(seed), mesh), read_weights

    def _init(self, seed: jax.Array, weights: PyTree = None) -> State:
        with starting_with(weights):
            return _strongly_typed(self.method.init(addressed_key(seed, "init")))

    def _grow(self, task: int, state: State, seed: jax.Array) -> State:
        if self.method.grow is None:
            return state
        grown = self.method.grow(state, task, addressed_key(seed, task, "grow"))
        return _strongly_typed(_keeping(self.frozen, state, grown))

    def abstract_state(self, task: int = 0) -> State:
        """The state's shapes, types and shardings during a task, without any memory being taken."""
        task, seed = task if self.method.grow else 0, np.uint32(0)
        self._shapes = self._shapes or [jax.eval_shape(self._init, seed)]
        for index in range(len(self._shapes), task + 1):
            grow = functools.partial(self._grow, index)
            self._shapes.append(jax.eval_shape(grow, self._shapes[-1], seed))
        sharding = replicated(self.mesh)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), self._shapes[task]
        )

    @functools.cached_property
    def frozen(self) -> frozenset[str]:
        """The names of the first state's arrays that never change."""
        if self.method.setup is None or not self.method.setup.network.frozen:
            return frozenset()
        paths = jax.tree.leaves_with_path(self.abstract_state().params)
        names = filter(self.method.setup.network.is_frozen, (path_name(path) for path, _ in paths))
        return frozenset(f"params.{name}" for name in names)

    def check_pretraining(self) -> None:
        """Raises what `init` would, as when the starting weights are missing or do not fit."""
        if self._read_weights:
            jax.eval_shape(self._init, self._seed, self._read_weights())
        self.abstract_state()

    def init(self) -> State:
        weights = to_devices(self._read_weights(), self.mesh) if self._read_weights else None
        return self._call("init", None, self._init, self._seed, weights, donate=False)

    def grow(self, state: State, task: int) -> State:
        if self.method.grow is None:
            return state
        grow = functools.partial(self._grow, task)
        return self._call("grow", task, grow, state, self._seed, donate=False)

    def chunk(
        self, stage: Stage, state: State, window: Window, start: int, stop: int
    ) -> tuple[State, PyTree, PyTree]:
        """Runs `run_chunk`, and fetches the metrics of its steps and the diagnostics."""
        program = functools.partial(run_chunk, stage, frozen=self.frozen)
        spans: list[Any] = [(np.int32(start), np.int32(stop))]
        if stage.name in self._stepwise:
            spans = [(np.int32(step), None) for step in range(start, stop)]
        source, histories = (stage.step, stage.diagnostics), []
        with one_blas_thread():
            for span in spans:
                inputs = state, window, self._seed, *to_devices(span, self.mesh)
                try:
                    state, history, diagnostics = self._call(
                        stage.name, source, program, *inputs, is_loop=span[1] is not None
                    )
                except _SlowLoop:
                    self._stepwise.add(stage.name)
                    return self.chunk(stage, state, window, start, stop)
                histories.append(history)
            histories, diagnostics = to_host((histories, diagnostics))
        metrics = jax.tree.map(lambda *parts: np.sum(parts, 0)[..., start:stop], *histories)
        return state, metrics, diagnostics

    def hook(self, name: str, hook: Hook, state: State) -> State:
        def apply(state: State, seed: jax.Array) -> State:
            return _keeping(self.frozen, state, hook(state, addressed_key(seed, state.task, name)))

        return self._call(name, hook, apply, state, self._seed)

    def end_task(self, state: State) -> State:
        def apply(state: State) -> State:
            return _keeping(self.frozen, state, self.method.end_task(state))

        return self._call("end_task", None, apply, state)

    def logits(
        self, state: State, examples: Examples, batch_size: int, task: int | None = None
    ) -> np.ndarray:
        """Returns [N, classes]."""
        given = state.task if task is None else to_devices(np.int32(task), self.mesh)
        return self.over("predict", self.method.logits, state, examples, batch_size, given)

    def over(
        self,
        name: str,
        function: Callable[..., jax.Array],
        state: State,
        examples: Examples,
        batch_size: int,
        *further: jax.Array,
    ) -> np.ndarray:
        """Returns `function(state, images, *further)` [N, ...], whose program is kept by `name`.

        The last batch is padded, so any N takes the same program.
        """

        def apply(state: State, images: jax.Array, features: Any, *further: jax.Array) -> jax.Array:
            images, features = shard_rows((images, features))
            with knowing(images, features):
                return function(state, images, *further)

        parts: list[jax.Array] = []
        for start in range(0, len(examples), batch_size):
            rows = np.minimum(np.arange(start, start + batch_size), len(examples) - 1)
            images = examples.read(rows)
            is_cached = self._asks(name, apply, state, images, None, *further)
            features = self.features(state, images) if is_cached else None
            inputs = state, *to_devices((images, features), self.mesh), *further
            jax.block_until_ready(parts[-1:])  # read one batch ahead, and no further
            parts.append(self._call(f"{name} {batch_size}", None, apply, *inputs, donate=False))
        return np.concatenate(to_host(parts))[: len(examples)]

    def reads_features(self, stage: Stage, state: State, window: Window) -> bool:
        """Whether the stage would use a window's `features`, and the encoder can give them."""
        inputs = state, window, self._seed, np.int32(0), None
        return self._asks(stage.step, functools.partial(run_chunk, stage), *inputs)

    def _asks(self, source: Hashable, function: Callable[..., Any], *inputs: Any) -> bool:
        if self.encoder and source not in self._asking:
            with jax.set_mesh(self.mesh), self.stopwatch.timing("compile"):
                self._asking[source] = asks_for_features(function, *inputs)
        return self._asking.get(source, False)

    def features(self, state: State, images: np.ndarray) -> np.ndarray:
        """Maps uint8 images to the frozen backbone's features [N, D], through the encoder."""

        def apply(state: State, images: jax.Array) -> jax.Array:
            return features_of(self.method.setup, state, shard_rows(images))

        def backbone(images: np.ndarray) -> np.ndarray:
            inputs = state, to_devices(images, self.mesh)
            return to_host(self._call("backbone", None, apply, *inputs, donate=False))

        assert self.encoder
        return self.encoder.features(state, images, backbone)

    def backbone_flops(self, state: State) -> int:
        """For one image, as if no cache had its features."""
        if "backbone, one image" not in self.flops:
            assert self.method.setup
            image = jax.ShapeDtypeStruct((1, *self.method.setup.image_shape), np.uint8)
            with jax.set_mesh(self.mesh), self.stopwatch.timing("compile"):
                trace = jax.make_jaxpr(functools.partial(features_of, self.method.setup))
                self.flops["backbone, one image"] = count_flops(trace(state, image).jaxpr)
        return self.flops["backbone, one image"]

    def _call(
        self,
        name: str,
        source: Hashable,
        function: Callable[..., Any],
        *inputs: Any,
        donate: bool = True,
        is_loop: bool = False,
    ) -> Any:
        """Compiles anew if `source`, which `function` is made from, or a shape has changed."""
        leaves, structure = jax.tree.flatten(inputs)
        source = source, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        with jax.set_mesh(self.mesh):
            if self._sources.get(name) != source:
                platform = self.mesh.devices.flat[0].platform
                jitted = jax.jit(
                    function, out_shardings=replicated(self.mesh), donate_argnums=(0,) * donate
                )
                with self.stopwatch.timing("compile"):
                    traced = jitted.trace(*inputs)
                    self.flops[name], lowered = count_flops(traced.jaxpr.jaxpr), traced.lower()
                    if is_loop and compiler.is_slow_in_a_loop(lowered, platform):
                        raise _SlowLoop
                    self.compiled[name] = lowered.compile(compiler.OPTIONS.get(platform))
                self._sources[name] = source
            return self.compiled[name](*inputs)
