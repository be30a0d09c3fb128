"""How each family's config.json says which layers have a window, and which have RoPE."""

from collections.abc import Sequence

from jaxllama.checkpoint.config_file import ConfigFile
from jaxllama.checkpoint.families import rope
from jaxllama.checkpoint.families.family import Setting, Values
from jaxllama.config import Layer, ModelConfig, Rope
from jaxllama.errors import CheckpointError

FULL, SLIDING = "full_attention", "sliding_attention"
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


def _read_smollm3(file: ConfigFile, config: ModelConfig) -> Values:
    interval, is_on = file.size("no_rope_layer_interval", 4), file.flag("use_sliding_window")
    usual = [(i + 1) % interval > 0 for i in range(config.n_layers)]
    has_rope = file.per_layer("no_rope_layers", usual, 0, 1)  # despite its name, 1 is RoPE
    windows = _windows(
        file, [is_on and "sliding_window" in file and not x for x in has_rope], is_on
    )
    pairs = zip(windows, has_rope, strict=True)
    return _pattern([Layer(window=window, rope="model" if x else "none") for window, x in pairs])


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


def _write_switched(config: ModelConfig) -> Values:
    window = _window(config)
    return _write_types(config) | {"use_sliding_window": bool(window), "sliding_window": window}


def _write_qwen(config: ModelConfig) -> Values:
    """With the older key too, for programs that do not read `layer_types`."""
    first = next((i for i, layer in enumerate(config.layers) if layer.window), config.n_layers)
    return _write_switched(config) | {"max_window_layers": first}


def _write_smollm3(config: ModelConfig) -> Values:
    has_rope = [int(layer.rope != "none") for layer in config.layers]
    return _write_switched(config) | {"no_rope_layers": has_rope}


def _write_olmo3(config: ModelConfig) -> Values:
    full = Rope(theta=config.rope_theta, scaling=config.rope_scaling)
    sliding = next((layer.rope for layer in config.layers if isinstance(layer.rope, Rope)), full)
    by_type = {FULL: rope.v5_parameters(full), SLIDING: rope.v5_parameters(sliding)}
    return _write_types(config) | rope.v4_keys(config) | {"rope_parameters": by_type}


_SWITCHED_KEYS = (*_TYPE_KEYS, "use_sliding_window")
MISTRAL = Setting(("sliding_window",), _read_mistral, lambda c: {"sliding_window": _window(c)})
MINISTRAL = Setting(_TYPE_KEYS, _read_mistral, _write_types)
QWEN = Setting((*_SWITCHED_KEYS, "max_window_layers"), _read_qwen, _write_qwen)
LLAMA = Setting(QWEN.keys, _read_llama, lambda c: _write_types(c) if _window(c) else {})
SMOLLM3 = Setting(
    (*_SWITCHED_KEYS, "no_rope_layers", "no_rope_layer_interval"), _read_smollm3, _write_smollm3
)
OLMO3 = Setting((*_TYPE_KEYS, *rope.KEYS), _read_olmo3, _write_olmo3)
