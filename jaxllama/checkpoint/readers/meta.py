"""Reads Meta's releases: params.json and one consolidated.NN.pth per model-parallel shard."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxllama.checkpoint import matching
from jaxllama.checkpoint.base import Checkpoint, Formats, LazyTensor
from jaxllama.checkpoint.config_file import ConfigFile, read_config_file
from jaxllama.checkpoint.lazy import concatenated, identical, rope_deinterleaved
from jaxllama.checkpoint.readers.base import Reader
from jaxllama.checkpoint.readers.pth import read_pth
from jaxllama.config import ModelConfig, RopeScaling
from jaxllama.errors import CheckpointError

SHARD = re.compile(r"consolidated\.(\d\d)\.pth")
CHECKLIST = "checklist.chk"
MODULES = {
    "embed": "tok_embeddings",
    "blocks.{}.attention_norm": "layers.{}.attention_norm",
    "blocks.{}.attention.q": "layers.{}.attention.wq",
    "blocks.{}.attention.k": "layers.{}.attention.wk",
    "blocks.{}.attention.v": "layers.{}.attention.wv",
    "blocks.{}.attention.out": "layers.{}.attention.wo",
    "blocks.{}.mlp_norm": "layers.{}.ffn_norm",
    "blocks.{}.mlp.gate": "layers.{}.feed_forward.w1",
    "blocks.{}.mlp.up": "layers.{}.feed_forward.w3",
    "blocks.{}.mlp.down": "layers.{}.feed_forward.w2",
    "norm": "norm",
    "unembed": "output",
}
_KEYS = {"dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "norm_eps"}
_KEYS |= {"ffn_dim_multiplier", "rope_theta", "use_scaled_rope", "max_seq_len", "max_batch_size"}

# params.json does not say which release it is from, so these are known by (dim, n_layers).
_LLAMA_32 = {(2048, 16), (3072, 28)}
_LLAMA_30B_AND_65B = {(6656, 60), (8192, 80)}

_Shard = Mapping[str, LazyTensor]


class MetaReader(Reader):
    config_pattern = "params.json"

    def matches(self) -> bool:
        """Mistral's releases have a params.json too."""
        has_shards = any(name.endswith(".pth") for name in self.names)
        return has_shards or "consolidated.safetensors" not in self.names

    def read_config(self) -> ModelConfig:
        config = self._parse_params()
        if self.peek("params.json").get("vocab_size") not in (None, -1):
            return config
        if shard_paths(self.folder):
            return self.open().config
        return self._parse_params(self.read_tokenizer().vocab_size)

    def open(self) -> Checkpoint:
        config = self._parse_params()
        shards = _read_shards(self.folder, config)
        rows, columns = _embedding_shape(*next(iter(shards.items())))
        embedding_axis = int(columns < config.dim)
        vocab_size = rows if embedding_axis else rows * len(shards)
        config = self._parse_params(vocab_size, _is_llama_2_7b(shards))
        tied = config.tied
        config = matching.as_stored(config, any("output.weight" in s for s in shards.values()))
        if len(shards) > config.n_kv_heads and config.n_heads % len(shards) == 0:
            # A shard cannot hold less than one head, so the heads must have been repeated.
            config = dataclasses.replace(config, n_kv_heads=len(shards))

        split_axes = {name: _split_axis(spec.axes) for name, spec in config.param_specs().items()}
        split_axes["embed.weight"] = embedding_axis
        parts = _checked_parts(config, shards, split_axes)
        config = _drop_repeated_kv_heads(config, parts)

        tensors: dict[str, LazyTensor] = {}
        for name, axis in split_axes.items():
            tensors[name] = parts[name][0] if axis is None else concatenated(parts[name], axis)
            if name.endswith((".q.weight", ".k.weight")):
                tensors[name] = rope_deinterleaved(tensors[name], config.head_dim)
        context_is_guessed = self.peek("params.json").get("max_seq_len") is None
        checkpoint = Checkpoint(config, tensors, self.folder, context_is_guessed)
        return matching.tie_if_equal(checkpoint, warn=False) if tied else checkpoint

    def stored_formats(self) -> Formats:
        return {}

    def weight_files(self) -> list[str]:
        self._parse_params()
        return [name for name in self.names if SHARD.fullmatch(name) or name == CHECKLIST]

    def _parse_params(self, default_vocab_size: int = 1, is_llama_2: bool = False) -> ModelConfig:
        with read_config_file(self.folder / "params.json") as params:
            return _parse(params, default_vocab_size, is_llama_2)


def shard_paths(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if SHARD.fullmatch(path.name))


def _parse(params: ConfigFile, default_vocab_size: int, is_llama_2: bool) -> ModelConfig:
    if unknown := sorted(params.values.keys() - _KEYS):
        raise CheckpointError(
            f"{', '.join(unknown)}: not supported. Only Meta's unquantised Llama text models are; "
            "remove a key if it has no effect on the model."
        )
    dim, n_heads = params.size("dim", 4096), params.size("n_heads", 32)
    n_layers, multiple = params.size("n_layers", 32), params.size("multiple_of", 256)
    if dim % n_heads:
        raise CheckpointError(f"dim ({dim}) must be a multiple of n_heads ({n_heads}).")
    ffn_dim = int(params.number("ffn_dim_multiplier", 1) * (8 * dim // 3))
    stated_vocab = params.values.get("vocab_size", -1) != -1
    scaled = params.flag("use_scaled_rope")
    is_llama_32 = scaled and (dim, n_layers) in _LLAMA_32
    scaling = RopeScaling(kind="llama3", factor=32.0 if is_llama_32 else 8.0)
    config = ModelConfig(
        dim=dim,
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=params.size("n_kv_heads", n_heads),
        head_dim=dim // n_heads,
        ffn_dim=ffn_dim + -ffn_dim % multiple,
        vocab_size=params.size("vocab_size") if stated_vocab else default_vocab_size,
        context_length=1,
        norm_eps=params.number("norm_eps", 1e-5),
        rope_theta=params.number("rope_theta", 10000),
        rope_scaling=scaling if scaled else None,
        tied=is_llama_32,
    )
    context_length = params.size("max_seq_len", _guess_context(config, is_llama_2))
    return dataclasses.replace(config, context_length=context_length)


def _guess_context(config: ModelConfig, is_llama_2: bool) -> int:
    if config.rope_scaling:
        return 131072
    if config.rope_theta in (5e5, 1e6):
        return 8192 if config.rope_theta == 5e5 else 16384
    # Llama 2 70B has the width and depth of LLaMA 65B, but fewer KV heads.
    ungrouped = config.n_kv_heads == config.n_heads
    is_large_llama_1 = ungrouped and (config.dim, config.n_layers) in _LLAMA_30B_AND_65B
    return 2048 if is_large_llama_1 or (config.norm_eps == 1e-6 and not is_llama_2) else 4096


def _is_llama_2_7b(shards: Mapping[Path, _Shard]) -> bool:
    """Early copies of Llama 2 7B chat have LLaMA 7B's params.json, but not its float16."""
    first, *others = shards.values()
    return not others and first["tok_embeddings.weight"].dtype.name == "bfloat16"


def _read_shards(folder: Path, config: ModelConfig) -> dict[Path, _Shard]:
    paths = shard_paths(folder)

    def require(count: int) -> None:
        for path in (folder / f"consolidated.{i:02}.pth" for i in range(count)):
            if path not in paths:
                raise CheckpointError(f"The shard {path} is missing. Download it again.")

    require(max(len(paths), 1))
    shards: dict[Path, _Shard] = {p: matching.without_rope_tables(read_pth(p)) for p in paths}
    # Nothing lists the shards, but each holds an equal share of the query heads.
    query = shards[paths[0]].get("layers.0.attention.wq.weight")
    if query is not None and query.shape[1:] == (config.dim,) and query.shape[0]:
        count, remainder = divmod(config.dim, query.shape[0])
        if not remainder:
            require(count)
            if count < len(paths):
                raise CheckpointError(
                    f"{paths[0]} is from a model of {count} shard(s), so {paths[count].name} "
                    "belongs to another. Give each model its own folder."
                )
    return shards


def _embedding_shape(path: Path, shard: _Shard) -> tuple[int, ...]:
    embedding = shard.get("tok_embeddings.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise CheckpointError(
            f"{path} is missing the tensor tok_embeddings.weight, or it is not a matrix. "
            "Use a shard of one of Meta's Llama text models."
        )
    return embedding.shape


def _split_axis(axes: Sequence[str]) -> int | None:
    """Meta splits the axis that is not the model's width, and repeats the norms."""
    return next((i for i, axis in enumerate(axes) if axis != "embed"), None)


def _checked_parts(
    config: ModelConfig, shards: Mapping[Path, _Shard], split_axes: Mapping[str, int | None]
) -> dict[str, list[LazyTensor]]:
    """Each tensor's parts, once it is certain that the shards fit the config and one another."""
    first, *others = shards
    names = {name: matching.stored_name(name, MODULES) for name in split_axes}
    shapes = {}
    for name, shape in config.tensor_shapes().items():
        axis = split_axes[name]
        shapes[names[name]] = tuple(
            n // len(shards) if a == axis else n for a, n in enumerate(shape)
        )
        if axis is not None and shape[axis] % len(shards):
            raise CheckpointError(
                f"{first.parent} has {len(shards)} shards, which cannot share {names[name]} of "
                f"shape {shape}. Check that params.json and the shards come from one model."
            )
    for path, shard in shards.items():
        matching.check_tensors(path, shard, shapes)
    for path in others:
        for name, stored in names.items():
            a, b = shards[first][stored], shards[path][stored]
            # Two models of one size differ in the norms, which every shard holds whole.
            if a.dtype != b.dtype or (split_axes[name] is None and not identical(a, b)):
                raise CheckpointError(
                    f"{first} and {path.name} are shards of two different models: they disagree "
                    f"on {stored}. Download them again into an empty folder."
                )
    return {name: [shard[stored] for shard in shards.values()] for name, stored in names.items()}


def _drop_repeated_kv_heads(config: ModelConfig, parts: dict[str, list[LazyTensor]]) -> ModelConfig:
    """Keeps one copy of each KV head where neighbouring shards repeat it, as 405B's 16 do."""
    names = [name for name in parts if name.endswith((".k.weight", ".v.weight"))]
    if config.n_kv_heads != len(parts[names[0]]) or config.n_kv_heads % 2:
        return config
    pairs = (pair for n in names for pair in zip(parts[n][::2], parts[n][1::2], strict=True))
    if not all(identical(a, b) for a, b in pairs):
        return config
    parts.update({name: parts[name][::2] for name in names})
    halved = dataclasses.replace(config, n_kv_heads=config.n_kv_heads // 2)
    return _drop_repeated_kv_heads(halved, parts)
