"""How each family's config.json says which layers have a window or chunks, and which have RoPE."""

from collections.abc import Sequence

from jaxllama.checkpoint.config_file import ConfigFile
from jaxllama.checkpoint.families import rope
from jaxllama.checkpoint.families.family import Setting, Values
from jaxllama.config import Layer, ModelConfig, QueryScaling, Rope
from jaxllama.errors import CheckpointError

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_TYPE_KEYS = ("sliding_window", "layer_types")
_OLMO3_ROPE = Rope(theta=5e5)


def _read_mistral(file: ConfigFile, config: ModelConfig) -> Values:
    windows = _windows(file, ["sliding_window" in file] * config.n_layers)
    return _pattern([Layer(window=window) for window in windows])


def _read_qwen(file: ConfigFile, config: ModelConfig) -> Values:
    is_on = file.flag("use_sliding_window")
    first = config.n_layers
    if is_on and "sliding_window" in file:
        first = file.size("max_window_layers", 28, smallest=0)
    windows = _windows(file, [i >= first for i in range(config.n_layers)], is_on)
    return _pattern([Layer(window=window) for window in windows])


def _read_llama(file: ConfigFile, config: ModelConfig) -> Values:
    """Llama has no window. One that was made from a Mistral or a Qwen keeps that family's keys."""
    if file.values.get("sliding_window") in (0, -1):  # which some write for none
        file = ConfigFile(file.values | {"sliding_window": None})
    return (_read_qwen if "use_sliding_window" in file else _read_mistral)(file, config)


def _read_mixtral(file: ConfigFile, config: ModelConfig, is_on: bool = True) -> Values:
    """All layers have the window, or none. transformers would ignore other `layer_types`."""
    window = file.size("sliding_window") if is_on and "sliding_window" in file else None
    kind = SLIDING if window else FULL
    file.per_layer("layer_types", [kind] * config.n_layers, kind)
    return {"layer_pattern": (Layer(window=window),)}


def _read_qwen3_moe(file: ConfigFile, config: ModelConfig) -> Values:
    return _read_mixtral(file, config, file.flag("use_sliding_window"))


def _read_smollm3(file: ConfigFile, config: ModelConfig) -> Values:
    has_rope, is_on = _has_rope(file, config), file.flag("use_sliding_window")
    windows = _windows(
        file, [is_on and "sliding_window" in file and not x for x in has_rope], is_on
    )
    return _rope_pattern(windows, has_rope)


def _read_llama4(file: ConfigFile, config: ModelConfig) -> Values:
    # The published list is empty, for the usual layers. It may also be longer than the model.
    if isinstance(listed := file.values.get("no_rope_layers"), list):
        file = ConfigFile(file.values | {"no_rope_layers": listed[: config.n_layers] or None})
    has_rope, has_chunks = _has_rope(file, config), "attention_chunk_size" in file
    usual = [CHUNKED if has_chunks and x else FULL for x in has_rope]
    types = file.per_layer("layer_types", usual, FULL, CHUNKED)
    if CHUNKED in types and not has_chunks:
        raise CheckpointError(
            f'Some layers are "{CHUNKED}", but attention_chunk_size is null. Give it a size, or '
            f'list only "{FULL}" in layer_types.'
        )
    chunks = [file.size("attention_chunk_size") if kind == CHUNKED else None for kind in types]
    return _rope_pattern(chunks, has_rope) | {
        "chunked_attention": has_chunks,
        "qk_norm": "rope_layers" if file.flag("use_qk_norm") else None,
        "query_scaling": _query_scaling(file),
    }


def _query_scaling(file: ConfigFile) -> QueryScaling | None:
    # transformers 4.51 wrote 4 for true.
    is_on = file.values.get("attn_temperature_tuning") == 4 or file.flag("attn_temperature_tuning")
    if not is_on or file.values.get("attn_scale") == 0:
        return None
    factor, interval = file.number("attn_scale", 0.1), file.size("floor_scale", 8192)
    return QueryScaling(factor=factor, interval=interval)


def _read_olmo3(file: ConfigFile, config: ModelConfig) -> Values:
    by_type = file.section("rope_parameters")
    # Releases of transformers give such settings to all the layers, or to none.
    flat = ConfigFile({k: v for k, v in by_type.values.items() if k not in (FULL, SLIDING)})
    if rope.parse(flat, file, config, _OLMO3_ROPE.theta) != _OLMO3_ROPE:
        raise CheckpointError(
            f'rope_parameters does not say which layers it is for. Put it under "{FULL}", '
            f'"{SLIDING}" or both.'
        )
    # rope_scaling applies only to the layers without a window.
    section = ConfigFile(by_type.section(FULL).values | file.section("rope_scaling").values)
    full = rope.parse(section, file, config, file.number("rope_theta", _OLMO3_ROPE.theta))
    sliding = rope.parse(by_type.section(SLIDING), file, config, _OLMO3_ROPE.theta)
    windows = _windows(file, [(i + 1) % 4 > 0 for i in range(config.n_layers)])
    layers = [Layer(window=w, rope=sliding if w and sliding != full else "model") for w in windows]
    return _pattern(layers) | {"rope_theta": full.theta, "rope_scaling": full.scaling}


def _windows(
    file: ConfigFile, usually_slides: Sequence[bool], is_on: bool = True
) -> list[int | None]:
    """Each layer's sliding window. `layer_types` overrides the family's usual pattern."""
    usual = [SLIDING if slides else FULL for slides in usually_slides]
    types = file.per_layer("layer_types", usual, FULL, SLIDING)
    if SLIDING in types and not (is_on and "sliding_window" in file):
        cause = "sliding_window is null" if is_on else "use_sliding_window is false"
        raise CheckpointError(
            f'Some layers are "{SLIDING}", but {cause}. Turn the window on, or list only '
            f'"{FULL}" in layer_types.'
        )
    if SLIDING in types and "sliding_window_pattern" in file and "layer_types" not in file:
        raise CheckpointError(
            "sliding_window_pattern is not supported. Say which layers have the window in "
            f'layer_types, as "{SLIDING}" or "{FULL}" for each.'
        )
    return [file.size("sliding_window") if kind == SLIDING else None for kind in types]


def _has_rope(file: ConfigFile, config: ModelConfig) -> Sequence[int]:
    interval = file.size("no_rope_layer_interval", 4)
    usual = [(i + 1) % interval > 0 for i in range(config.n_layers)]
    return file.per_layer("no_rope_layers", usual, 0, 1)  # despite its name, 1 is RoPE


def _rope_pattern(windows: Sequence[int | None], has_rope: Sequence[int]) -> Values:
    pairs = zip(windows, has_rope, strict=True)
    return _pattern([Layer(window=window, rope="model" if x else "none") for window, x in pairs])


def _pattern(layers: Sequence[Layer]) -> Values:
    """The shortest `layer_pattern` that repeats to give these layers."""
    count = len(layers)
    period = next(n for n in range(1, count + 1) if layers[n:] == layers[: count - n])
    return {"layer_pattern": tuple(layers[:period])}


def _window(config: ModelConfig) -> int | None:
    return next((layer.window for layer in config.layers if layer.window), None)


def _write_types(config: ModelConfig) -> Values:
    return {
        # Some of transformers' models need a size even if no layer slides.
        "sliding_window": _window(config) or config.context_length,
        "layer_types": [SLIDING if layer.window else FULL for layer in config.layers],
    }


def _write_window(config: ModelConfig) -> Values:
    return {"sliding_window": _window(config)}


def _write_switch(config: ModelConfig) -> Values:
    return _write_window(config) | {"use_sliding_window": bool(_window(config))}


def _write_switched(config: ModelConfig) -> Values:
    return _write_types(config) | _write_switch(config)


def _write_has_rope(config: ModelConfig) -> Values:
    return {"no_rope_layers": [int(layer.rope != "none") for layer in config.layers]}


def _write_qwen(config: ModelConfig) -> Values:
    """With the older key too, for programs that do not read `layer_types`."""
    first = next((i for i, layer in enumerate(config.layers) if layer.window), config.n_layers)
    return _write_switched(config) | {"max_window_layers": first}


def _write_smollm3(config: ModelConfig) -> Values:
    return _write_switched(config) | _write_has_rope(config)


def _write_llama4(config: ModelConfig) -> Values:
    size, scaling = _window(config) or config.context_length, config.query_scaling or QueryScaling()
    has_chunks = config.chunked_attention
    return _write_has_rope(config) | {
        "attention_chunk_size": size if has_chunks else None,
        "layer_types": [CHUNKED if has_chunks and x.window else FULL for x in config.layers],
        "use_qk_norm": config.qk_norm == "rope_layers",
        "attn_temperature_tuning": config.query_scaling is not None,
        "attn_scale": float(scaling.factor),
        "floor_scale": scaling.interval,
    }


def _write_olmo3(config: ModelConfig) -> Values:
    full = Rope(theta=config.rope_theta, scaling=config.rope_scaling)
    sliding = next((layer.rope for layer in config.layers if isinstance(layer.rope, Rope)), full)
    by_type = {FULL: rope.v5_parameters(full), SLIDING: rope.v5_parameters(sliding)}
    return _write_types(config) | rope.v4_keys(config) | {"rope_parameters": by_type}


_SWITCHED_KEYS = (*_TYPE_KEYS, "use_sliding_window")
_NO_ROPE_KEYS = ("no_rope_layers", "no_rope_layer_interval")
_SCALING_KEYS = ("attn_temperature_tuning", "attn_scale", "floor_scale")
MISTRAL = Setting(("sliding_window",), _read_mistral, _write_window)
MIXTRAL = Setting(_TYPE_KEYS, _read_mixtral, _write_window)
QWEN3_MOE = Setting(_SWITCHED_KEYS, _read_qwen3_moe, _write_switch)
MINISTRAL = Setting(_TYPE_KEYS, _read_mistral, _write_types)
QWEN = Setting((*_SWITCHED_KEYS, "max_window_layers"), _read_qwen, _write_qwen)
LLAMA = Setting(QWEN.keys, _read_llama, lambda c: _write_types(c) if _window(c) else {})
SMOLLM3 = Setting((*_SWITCHED_KEYS, *_NO_ROPE_KEYS), _read_smollm3, _write_smollm3)
LLAMA4 = Setting(
    ("attention_chunk_size", "layer_types", "use_qk_norm", *_NO_ROPE_KEYS, *_SCALING_KEYS),
    _read_llama4,
    _write_llama4,
)
OLMO3 = Setting((*_TYPE_KEYS, *rope.KEYS), _read_olmo3, _write_olmo3)
