"""What a resumed run's base must share with the one that it began on."""

import hashlib
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx

from jaxllama.checkpoint import placement
from jaxllama.checkpoint.base import Tensor
from jaxllama.checkpoint.fingerprint import fingerprint
from jaxllama.checkpoint.older_readings import ignored_window
from jaxllama.checkpoint.unsharding import unshard
from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.lora import attaching
from jaxllama.model import Transformer
from jaxllama.ops.quantized import Quantized


def base_identity(model: Transformer) -> dict[str, str | None]:
    """It is taken from the devices, so that an edit in memory counts."""
    weight, backend = model.blocks[0].attention.v.weight.get_value(), model.backend
    return {
        "dtype": backend.dtype.name,
        "quantize": f"int{weight.bits}" if isinstance(weight, Quantized) else "none",
        "cache_dtype": "int8" if backend.int8_cache else None,
        "model": fingerprint(model.config, _tensors(model), backend.dtype),
    }


def model_in_version_1(model: Transformer, longest: int) -> str:
    """Those runs knew their base by a sample of its embedding and one matrix."""
    if (window := ignored_window(model.config)) and longest > window:
        raise SettingError(
            f"This run began in a release that ignored the config's sliding_window of {window}, "
            f"and has an example of {longest} tokens. Remove that key to finish the run as it "
            "began, or choose another output."
        )
    hashed = hashlib.blake2b(attaching.sketch(model).tobytes(), digest_size=6)
    name, weight = "blocks.0.attention.v.weight", model.blocks[0].attention.v.weight.get_value()
    if not isinstance(weight, Quantized):
        parameter = sharding.parameters(model.config, model.backend.mesh)[name]
        hashed.update(placement.collect_arrays(parameter, weight)[0].tobytes())
    return f"#{hashed.hexdigest()}"


def _tensors(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """The base's tensors as they would be stored, one parameter's at a time."""
    base = model.copy()
    base.set_patches({}, None)
    parameters = sharding.parameters(model.config, model.backend.mesh)
    for path, variable in nnx.to_flat_state(nnx.state(base)):
        name = ".".join(map(str, path))
        value = variable.get_value() if isinstance(variable, nnx.Variable) else variable
        if stored := name in parameters and _as_stored(name, parameters[name], value, model):
            yield from stored
            continue
        # No stored model has a user's own module, or padding in use. These count as they lie.
        for i, leaf in enumerate(jax.tree.leaves(value)):
            if not jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key):
                yield f"{name}[{i}]", np.ravel(leaf)


def _as_stored(
    name: str, parameter: sharding.Parameter, value: jax.Array | Quantized, model: Transformer
) -> list[tuple[str, Tensor]]:
    shape = sharding.global_shape(parameter.local_shape, parameter.spec, model.backend.mesh)
    if not isinstance(value, Quantized) and value.shape != shape:
        return []
    try:
        tensors = unshard(name, parameter, placement.copy_to_host(value))
    except SettingError:
        return []
    return [(own, tensor) for own, tensor in zip(parameter.stored, tensors, strict=True) if own]
