"""What a run's folder records of the model that the run began with."""

from collections.abc import Iterable, Iterator

import jax
from flax import nnx

from jaxllama.checkpoint import legacy, placement
from jaxllama.checkpoint.base import Tensor
from jaxllama.checkpoint.fingerprint import fingerprint
from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.lora import attaching
from jaxllama.model import Transformer
from jaxllama.model.gathering import stored_tensors
from jaxllama.ops.quantized import Quantized


def base_identity(
    model: Transformer, tensors: Iterable[tuple[str, Tensor]] | None = None
) -> dict[str, str | None]:
    """What a resumed run's base must match. It is read from the devices, so an edit counts."""
    # By its path, since a user's own module may have taken its place.
    variables, backend = dict(nnx.to_flat_state(nnx.state(model))), model.backend
    first = variables.get(("blocks", 0, "attention", "v", "weight"))
    weight = first.get_value() if isinstance(first, nnx.Variable) else None
    return {
        "dtype": backend.dtype.name,
        "quantize": weight.format if isinstance(weight, Quantized) else "none",
        "cache_dtype": "int8" if backend.int8_cache else None,
        "model": fingerprint(model.config, tensors or _tensors(model), backend.dtype),
    }


def model_in_version_1(model: Transformer, longest: int) -> str:
    samples = [attaching.embedding_sample(model)]
    if not isinstance(weight := model.blocks[0].attention.v.weight.get_value(), Quantized):
        parameters = sharding.parameters(model.config, model.backend.mesh)
        samples += placement.collect_arrays(parameters["blocks.0.attention.v.weight"], weight)[:1]
    return legacy.run_base_digest(model.config, longest, samples)


def _tensors(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """The base's tensors as they would be stored, one parameter or expert at a time."""
    base = model.copy()
    base.set_lora_weights({}, None)
    parameters = sharding.parameters(model.config, model.backend.mesh)
    for path, variable in nnx.to_flat_state(nnx.state(base)):
        name = ".".join(map(str, path))
        value = variable.get_value() if isinstance(variable, nnx.Variable) else variable
        if stored := name in parameters and _as_stored(name, parameters[name], value, model):
            yield from stored
            continue
        # No stored model has a user's own module, or padding in use. These are hashed as they are.
        for i, leaf in enumerate(jax.tree.leaves(value)):
            if not jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key):
                yield f"{name}[{i}]", placement.to_host(leaf).ravel()


def _as_stored(
    name: str, parameter: sharding.Parameter, value: jax.Array | Quantized, model: Transformer
) -> list[tuple[str, Tensor]]:
    shape = sharding.global_shape(parameter.local_shape, parameter.spec, model.backend.mesh)
    if not isinstance(value, Quantized) and value.shape != shape:
        return []
    try:
        return list(stored_tensors(name, parameter, value, model.backend.mesh).items())
    except SettingError:
        return []
