"""`Trainer`: the trained weights and AdamW's moments on the mesh, and the steps on them."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.model import Transformer
from jaxllama.model.own_modules import is_variable
from jaxllama.planner.training_memory import count_passes
from jaxllama.training import memory, optimizer, shards, step
from jaxllama.training.examples import Batch
from jaxllama.training.options import TrainingOptions
from jaxllama.training.passes import Pass
from jaxllama.training.shards import Layout, Trained
from jaxllama.utils.heap import trim_heap

Kind = Literal["weights", "means", "variances"]


class Trainer:
    """Trains the model's adapter, or with `method="full"` every float `nnx.Param`.

    The model itself stays as it is. Every process must make the same calls.
    """

    def __init__(
        self,
        model: Transformer,
        options: TrainingOptions,
        rows: int,
        width: int,
        shared: Mapping[str, str] | None = None,
        pairs: bool = False,
    ) -> None:
        """One replica takes at most `rows` rows of `width` tokens at a time.

        If `model` is a copy, `shared` is the original's `shared_paths`.
        """
        check_dtype(model.backend.dtype, options.method)
        self._options, self.step = options, 0  # the updates so far
        self._model, variables = _without_trained(model, options.method, shared)
        self.paths = list(variables)
        self._layouts = tuple(shards.layouts_in(self._model).values())
        # The optimizer's programs take a block at a time, so all blocks share them.
        parts = itertools.groupby(range(len(self.paths)), lambda i: _part_of(self.paths[i]))
        self._parts = [slice(own[0], own[-1] + 1) for own in (list(own) for _, own in parts)]

        # Left to itself, JAX may spell an output's sharding in another way, and compile again.
        placed = NamedSharding(model.backend.mesh, sharding.BY_DEVICE)
        jit = functools.partial(jax.jit, out_shardings=placed)
        self._to_shards = jit(shards.split, static_argnums=0)
        self._to_zeros = jit(shards.zeros, static_argnums=0, donate_argnums=1, keep_unused=True)
        self._adamw = jit(optimizer.adamw, donate_argnums=(0, 1, 2))
        self._pass = Pass(self._model, options.method)
        self._compiled: set[tuple[int, ...]] = set()  # the shapes of the batches so far

        arrays = [variable.get_value() for variable in variables.values()]
        weights = [x for part in self._parts for x in self._split(part, arrays[part])]
        self._state = {"weights": weights}
        self._gradient: list[jax.Array] = []
        self._gain: float | None = None  # from `_gradient` to the mean's, until `update` uses it
        self.checkpointing = (
            memory.needs_checkpointing(model, rows, width, options.method, pairs)
            if options.checkpointing is None
            else options.checkpointing
        )

    def accumulate(
        self, batches: Iterable[Batch], key: jax.Array | None, count: int
    ) -> tuple[float, float]:
        """The summed loss over `count`, and the norm of its gradient, which is kept."""
        if self._pass.is_one_program:  # segments use the heap's free pages again
            trim_heap(self._model.config.n_params)
        gradient, beta = self._zeros(self._gradient), self._options.dpo_beta
        total, scale, self._gradient, self._gain = 0.0, 1.0, [], None
        for batch, own_key in self._passes(batches, key):
            weights, scale = self._state["weights"], step.gradient_scale(self._model, batch, beta)
            inputs = step.Inputs(
                self._model, weights, self._placed(batch), np.float32(beta), own_key
            )
            if batch.tokens.shape not in self._compiled:
                # The compiler's memory comes and goes before the pass takes its own.
                self._pass.compile(inputs, self.checkpointing)
                self._compiled.add(batch.tokens.shape)
                trim_heap(self._model.config.n_params)
            total += float(self._pass.add_gradient(inputs, gradient, self.checkpointing))
        self._gradient, self._gain = gradient, 1 / (count * scale)
        squares = sum(float(optimizer.sum_of_squares(gradient[part])) for part in self._parts)
        return total / count, math.sqrt(squares) * self._gain

    def update(self, gain: float, rate: float) -> None:
        """A step of AdamW with `gain` times that gradient. It overwrites the state's buffers."""
        assert self._gain is not None, "accumulate comes first"
        self.step, decay = self.step + 1, self._options.weight_decay
        scalars = optimizer.scalars(self.step, gain * self._gain, rate, decay)
        (weights, means, variances), self._gain = map(self._held, get_args(Kind)), None
        for part in self._parts:
            weights[part], means[part], variances[part] = self._adamw(
                weights[part], means[part], variances[part], self._gradient[part], scalars
            )

    def total_loss(self, batch: Batch) -> float:
        return float(self._evaluate(batch)[0])

    def row_logprobs(self, batch: Batch) -> np.ndarray:
        """For each row, the sum over its targets."""
        return np.asarray(self._evaluate(batch)[1])

    def get(self, kind: Kind, path: str) -> jax.Array:
        """In float32, and shaped like the model's variable. It may not outlive an `update`."""
        i = self.paths.index(path)
        return self._whole(i, self._held(kind)[i])

    def gradient(self, path: str) -> jax.Array:
        """The one that `accumulate` has kept, in the same form."""
        assert self._gain is not None, "accumulate comes first"
        i = self.paths.index(path)
        return self._whole(i, self._gradient[i]) * self._gain

    def set(self, kind: Kind, path: str, array: jax.Array | np.ndarray) -> None:
        i = self.paths.index(path)
        (self._held(kind)[i],) = self._split(slice(i, i + 1), [array])

    def trained_model(self) -> Transformer:
        """A copy with the present weights, in the model's dtypes and shardings."""
        self._drop_used_gradient()
        weights, arrays = self._state["weights"], []
        for part in self._parts:
            arrays += _join(self._layouts[part], weights[part])
        return shards.filled(self._model, dict(enumerate(arrays)))

    def _held(self, kind: Kind) -> list[jax.Array]:
        """The moments are made late, so that the compiler has finished with their memory."""
        if kind not in self._state:
            trim_heap(self._model.config.n_params)
            self._state[kind] = self._zeros([])
        return self._state[kind]

    def _drop_used_gradient(self) -> None:
        """Makes room for other work between two steps."""
        if self._gain is None and self._gradient:
            jax.block_until_ready(self._state)
            self._gradient = []
            trim_heap(self._model.config.n_params)

    def _whole(self, i: int, shard: jax.Array) -> jax.Array:
        layout = dataclasses.replace(self._layouts[i], dtype=np.dtype(np.float32))
        is_whole = layout.mesh.size == 1 and shard.shape == layout.shape
        return shard if is_whole else _join((layout,), [shard])[0]

    def _split(self, part: slice, arrays: list[Any]) -> list[jax.Array]:
        layouts = self._layouts[part]
        placed = [
            sharding.from_host(x, own.whole)
            if isinstance(x, np.ndarray)
            else jax.device_put(x, own.whole)
            for x, own in zip(arrays, layouts, strict=True)
        ]
        return jax.block_until_ready(self._to_shards(layouts, placed))

    def _zeros(self, reused: list[jax.Array]) -> list[jax.Array]:
        parts = (self._to_zeros(self._layouts[part], reused[part]) for part in self._parts)
        return [x for part in parts for x in part]

    def _evaluate(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        self._drop_used_gradient()
        beta = np.float32(self._options.dpo_beta)
        return step.evaluate(self._model, self._state["weights"], self._placed(batch), beta)

    def _placed(self, batch: Batch) -> Batch:
        by_replica = sharding.placed(self._model.backend.mesh, "batch")
        return jax.tree.map(lambda x: sharding.from_host(x, by_replica), batch)

    def _passes(self, batches: Iterable[Batch], key: jax.Array | None) -> Iterator[Any]:
        """The batches in pieces of the back end's `training_tokens`, each with its key."""
        backend = self._model.backend
        for i, batch in enumerate(batches):
            (rows, width), unit = batch.tokens.shape, 1 if batch.reference is None else 2
            count = count_passes(
                rows // backend.replicas // unit, unit * width, backend.training_tokens
            )
            keys = None if key is None else jax.random.split(jax.random.fold_in(key, i), count)
            places = np.arange(len(batch.tokens)).reshape(backend.replicas, count, -1)
            for n in range(count):
                piece = jax.tree.map(operator.itemgetter(places[:, n].ravel()), batch)
                if (piece.targets >= 0).any():
                    yield piece, None if keys is None else keys[n]


def check_dtype(dtype: np.dtype, method: str) -> None:
    if method == "full" and dtype == np.float16:
        raise SettingError(
            "method='full' cannot train a float16 model, since the gradients of its weights would "
            "overflow or vanish in that type. Load it with dtype='bfloat16' or 'float32'."
        )


def shared_paths(model: Transformer) -> dict[str, str]:
    """For a variable that the model has in several places, the first path by each later one."""
    first: dict[int, str] = {}
    found = {path: first.setdefault(id(leaf), path) for path, leaf in _leaves(model).items()}
    return {path: other for path, other in found.items() if other != path}


def lower_gradient(
    model: Transformer, method: str, rows: int, width: int, checkpointing: bool, pairs: bool = False
) -> jax.stages.Lowered:
    """The pass of `Trainer.accumulate` as one program, however deep the model is.

    Its arguments include the master weights and the gradient. AdamW's moments, and the model's own
    arrays of the trained weights, lie beside those.
    """
    inputs = describe_inputs(model, method, rows, width, pairs)
    return step.programs(model.backend.mesh)[1].lower(None, inputs, inputs.weights, checkpointing)


def describe_inputs(
    model: Transformer, method: str, rows: int, width: int, pairs: bool = False
) -> step.Inputs:
    """The shapes of a pass over `rows` rows on each replica."""
    mesh, (model, _) = model.backend.mesh, _without_trained(model, method, None)
    weights: Any = [layout.shards for layout in shards.layouts_in(model).values()]
    rows, by_replica = rows * model.backend.replicas, sharding.placed(mesh, "batch")
    ids: Any = jax.ShapeDtypeStruct((rows, width), jnp.int32, sharding=by_replica)
    reference: Any = jax.ShapeDtypeStruct((rows,), jnp.float32, sharding=by_replica)
    batch, beta = (
        Batch(ids, ids, reference if pairs else None),
        jax.ShapeDtypeStruct((), jnp.float32),
    )
    return step.Inputs(model, weights, batch, beta)


def _join(layouts: tuple[Layout, ...], arrays: list[jax.Array]) -> list[jax.Array]:
    program = jax.jit(shards.join, static_argnums=0, out_shardings=[own.whole for own in layouts])
    # XLA's CPU devices deadlock when dozens of programs with collectives are queued.
    return jax.block_until_ready(program(layouts, arrays))


def _leaves(model: Transformer) -> dict[str, Any]:
    """Its variables, and any bare arrays, by their paths."""
    found = jax.tree.leaves_with_path(model, is_leaf=is_variable)
    return {jax.tree_util.keystr(keys, simple=True, separator="."): leaf for keys, leaf in found}


def _part_of(path: str) -> list[str]:
    """Its block. All the other weights are one part."""
    return path.split(".")[:2] if path.startswith("blocks.") else []


def _without_trained(
    model: Transformer, method: str, shared: Mapping[str, str] | None
) -> tuple[Transformer, dict[str, nnx.Variable]]:
    """A copy with a `Trained` for each trained weight, and their variables in that order."""
    leaves, shared = _leaves(model), shared_paths(model) if shared is None else shared
    variables: dict[str, nnx.Variable]
    if method == "full":
        variables = {
            path: leaf
            for path, leaf in leaves.items()
            if isinstance(leaf, nnx.Param)
            and jnp.issubdtype(leaf.get_value().dtype, jnp.floating)
            and path not in shared
        }
    else:
        loras = {path: lora for path, lora in model.lora_weights().items() if lora.a is not None}
        variables = {f"{path}.{n}": getattr(loras[path], n) for path in loras for n in "ab"}
    trained = {id(v): Trained(i, Layout.of(v, model)) for i, v in enumerate(variables.values())}

    def emptied(path: str) -> Any:
        own = trained.get(id(leaves[shared.get(path, path)]))
        return jax.tree.map(lambda value: own or value, leaves[path])

    structure = jax.tree.structure(model, is_leaf=is_variable)
    return jax.tree.unflatten(structure, map(emptied, leaves)), variables
