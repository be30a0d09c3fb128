"""Reads Meta's releases: params.json and one consolidated.NN.pth per model-parallel shard."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxllama.checkpoint import matching
from jaxllama.checkpoint.base import Checkpoint, Formats, LazyTensor
from jaxllama.checkpoint.config_file import read_config_file
from jaxllama.checkpoint.lazy import concatenated, identical, rope_deinterleaved, transposed
from jaxllama.checkpoint.readers import meta_params
from jaxllama.checkpoint.readers.base import Reader
from jaxllama.checkpoint.readers.pth import read_pth
from jaxllama.config import ModelConfig, ParamSpec, Role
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
# The tensors of a block that Llama 4 names otherwise. Those that share a name are its rows.
_LLAMA_4_NAMES = {
    "attention_norm": ["attention.wqkv.layer_norm_weight"],
    "attention.q": ["attention.wqkv.weight"],
    "attention.k": ["attention.wqkv.weight"],
    "attention.v": ["attention.wqkv.weight"],
    "mlp_norm": ["feed_forward.norm.weight", "feed_forward.mlp.layer_norm_weight"],
    "mlp.gate": ["feed_forward.mlp.fc1_weight"],
    "mlp.up": ["feed_forward.mlp.fc1_weight"],
    "mlp.down": ["feed_forward.mlp.fc2_weight"],
    "mlp.router": ["feed_forward.router_DE"],
    "mlp.experts.gate": ["feed_forward.experts.moe_w_in_eD_F"],
    "mlp.experts.up": ["feed_forward.experts.moe_w_swiglu_eD_F"],
    "mlp.experts.down": ["feed_forward.experts.moe_w_out_eF_D"],
    "mlp.shared.gate": ["feed_forward.w_in_shared_FD.weight"],
    "mlp.shared.up": ["feed_forward.w_swiglu_FD.weight"],
    "mlp.shared.down": ["feed_forward.w_out_shared_DF.weight"],
}
# Llama 4's vision tower, and what is left of its routers' training.
_UNUSED = re.compile(r"vision_.*|.*\.(\w+_gate_stats_3E|expert_activation_DE)")
_BLOCK = re.compile(r"blocks\.(\d+)\.(.*)\.weight")
_INPUT_MAJOR = (Role.ROUTER, Role.EXPERTS)

_Shard = Mapping[str, np.ndarray]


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

        specs = {name: _as_stored(spec) for name, spec in config.param_specs().items()}
        split_axes = {name: _split_axis(spec) for name, spec in specs.items()}
        split_axes["embed.weight"] = embedding_axis
        parts = _checked_parts(config, shards, specs, split_axes)
        config = _drop_repeated_kv_heads(config, parts)

        tensors: dict[str, LazyTensor] = {}
        for name, axis in split_axes.items():
            tensors[name] = parts[name][0] if axis is None else concatenated(parts[name], axis)
            if name.endswith((".q.weight", ".k.weight")):
                tensors[name] = rope_deinterleaved(tensors[name], config.head_dim)
            elif specs[name].role in _INPUT_MAJOR:
                tensors[name] = transposed(tensors[name])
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
            return meta_params.parse(params, default_vocab_size, is_llama_2)


def shard_paths(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if SHARD.fullmatch(path.name))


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
    shards = {path: _read_shard(path, config) for path in paths}
    # Nothing lists the shards, but each holds an equal share of the query heads.
    out = shards[paths[0]].get("layers.0.attention.wo.weight")
    if out is not None and out.shape[:-1] == (config.dim,) and out.size:
        count, remainder = divmod(config.dim, out.shape[1])
        if not remainder:
            require(count)
            if count < len(paths):
                raise CheckpointError(
                    f"{paths[0]} is from a model of {count} shard(s), so {paths[count].name} "
                    "belongs to another. Give each model its own folder."
                )
    return shards


def _read_shard(path: Path, config: ModelConfig) -> _Shard:
    tensors = matching.without_rope_tables(read_pth(path))
    if config.family != meta_params.LLAMA_4:
        return tensors
    return {name: tensor for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}


def _embedding_shape(path: Path, shard: _Shard) -> tuple[int, ...]:
    embedding = shard.get("tok_embeddings.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise CheckpointError(
            f"{path} is missing the tensor tok_embeddings.weight, or it is not a matrix. "
            "Use a shard of one of Meta's Llama text models."
        )
    return embedding.shape


def _as_stored(spec: ParamSpec) -> ParamSpec:
    """With the axes in Meta's order: a router and an expert are (in, out)."""
    if spec.role not in _INPUT_MAJOR:
        return spec
    (*stack, out_axis, in_axis), (*experts, rows, columns) = spec.axes, spec.shape
    return spec._replace(axes=(*stack, in_axis, out_axis), shape=(*experts, columns, rows))


def _split_axis(spec: ParamSpec) -> int | None:
    """Meta splits the axis that is not the model's width, and repeats the norms and the routers."""
    whole = ("embed", "experts", "all_experts")
    return next((i for i, axis in enumerate(spec.axes) if axis not in whole), None)


def _stored_name(name: str, config: ModelConfig, shard: _Shard) -> str:
    """Like Meta's code, this takes a tensor of Llama 4 under its older name too."""
    block, names = _BLOCK.fullmatch(name), []
    if block and config.family == meta_params.LLAMA_4:
        names = [f"layers.{block[1]}.{own}" for own in _LLAMA_4_NAMES.get(block[2], ())]
    if not block or f"blocks.{{}}.{block[2]}" in MODULES:
        names.append(matching.stored_name(name, MODULES))
    return next((each for each in names if each in shard), names[0])


def _checked_parts(
    config: ModelConfig,
    shards: Mapping[Path, _Shard],
    specs: Mapping[str, ParamSpec],
    split_axes: Mapping[str, int | None],
) -> dict[str, list[np.ndarray]]:
    """Each tensor's parts, once it is certain that the shards fit the config and one another."""
    first, *others = shards
    places, stored_shapes = {}, dict[str, tuple[int, ...]]()
    for name, spec in specs.items():
        stored, axis = _stored_name(name, config, shards[first]), split_axes[name]
        if axis is not None and spec.shape[axis] % len(shards):
            raise CheckpointError(
                f"{first.parent} has {len(shards)} shards, which cannot share {stored} of "
                f"shape {spec.shape}. Check that params.json and the shards come from one model."
            )
        shape = [n // len(shards) if a == axis else n for a, n in enumerate(spec.shape)]
        # A stack is stored as one matrix, with each expert's rows after the last one's.
        rows, *columns = (shape[0] * shape[1], shape[2]) if spec.role is Role.EXPERTS else shape
        start = stored_shapes.get(stored, (0,))[0]
        stored_shapes[stored] = (start + rows, *columns)
        places[name] = stored, slice(start, start + rows), shape
    for path, shard in shards.items():
        _check_expert_counts(path, shard, config, stored_shapes)
        matching.check_tensors(path, shard, stored_shapes)
    for path in others:
        for name, (stored, _, _) in places.items():
            a, b = shards[first][stored], shards[path][stored]
            # Two models of one size differ in the norms, which every shard holds whole.
            if a.dtype != b.dtype or (split_axes[name] is None and not identical(a, b)):
                raise CheckpointError(
                    f"{first} and {path.name} are shards of two different models: they disagree "
                    f"on {stored}. Download them again into an empty folder."
                )
    return {
        name: [shard[stored][span].reshape(shape) for shard in shards.values()]
        for name, (stored, span, shape) in places.items()
    }


def _check_expert_counts(
    path: Path, shard: _Shard, config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Says so if whole experts explain a tensor's wrong shape, which alone would not show it."""
    stated = config.moe.n_experts if config.moe else 0
    for name, shape in shapes.items():
        if name not in shard or shard[name].shape == shape:
            continue
        axis = 1 if name.endswith("router_DE") else 0 if ".experts." in name else None
        if axis is not None and shard[name].ndim == 2:
            count, remainder = divmod(shard[name].shape[axis], shape[axis] // stated)
            if not remainder and shard[name].shape[1 - axis] == shape[1 - axis]:
                raise CheckpointError(
                    f"{path} has {count} experts in {name}, but num_experts in params.json is "
                    f"{stated}. {matching.ADVICE}"
                )
        return


def _drop_repeated_kv_heads(config: ModelConfig, parts: dict[str, list[np.ndarray]]) -> ModelConfig:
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
