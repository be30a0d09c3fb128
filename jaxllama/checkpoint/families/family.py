"""`Family`: how one transformers architecture states its config and names its tensors.

A family is a list of `Setting`s, each of which reads some keys of config.json and writes them back.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxllama.checkpoint.config_file import ConfigFile
from jaxllama.checkpoint.matching import stored_name
from jaxllama.config import ModelConfig

Values = dict[str, Any]

_MODULES = {
    "embed": "model.embed_tokens",
    "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
    "blocks.{}.attention.q": "model.layers.{}.self_attn.q_proj",
    "blocks.{}.attention.k": "model.layers.{}.self_attn.k_proj",
    "blocks.{}.attention.v": "model.layers.{}.self_attn.v_proj",
    "blocks.{}.attention.q_norm": "model.layers.{}.self_attn.q_norm",
    "blocks.{}.attention.k_norm": "model.layers.{}.self_attn.k_norm",
    "blocks.{}.attention.out": "model.layers.{}.self_attn.o_proj",
    "blocks.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "blocks.{}.mlp.gate": "model.layers.{}.mlp.gate_proj",
    "blocks.{}.mlp.up": "model.layers.{}.mlp.up_proj",
    "blocks.{}.mlp.down": "model.layers.{}.mlp.down_proj",
    "norm": "model.norm",
    "unembed": "lm_head",
}


class Setting(NamedTuple):
    keys: tuple[str, ...]
    read: Callable[[ConfigFile, ModelConfig], Values]  # more fields for the config so far
    write: Callable[[ModelConfig], Values]


def flag(key: str) -> Setting:
    """For a field of the same name."""
    return Setting(
        (key,),
        read=lambda file, _: {key: file.flag(key)},
        write=lambda config: {key: getattr(config, key)},
    )


def number(key: str, field: str, default: float | None = None) -> Setting:
    return Setting(
        (key,),
        read=lambda file, _: {field: file.number(key) if key in file else default},
        write=lambda config: {key: getattr(config, field)},
    )


def divisor(key: str, field: str) -> Setting:
    """For a field that multiplies."""
    return Setting(
        (key,),
        read=lambda file, _: {field: 1 / file.number(key, 1)},
        write=lambda config: {key: 1 / getattr(config, field)},
    )


class ExpertLayout(NamedTuple):
    """The names of a sparse layer's tensors within `mlp`, and how its experts are arranged.

    With {} for an expert's number, each has matrices of its own. Otherwise a tensor stacks them
    all, and gate and up share one, gate first.
    """

    mlp: str
    router: str
    gate: str
    up: str
    down: str
    input_major: bool = False  # a stack is (experts, in, out)

    @property
    def is_per_expert(self) -> bool:
        return "{}" in self.gate

    @property
    def output_axis(self) -> int:
        """Of a stack. gate and up are joined along it."""
        return 2 if self.input_major else 1


class Multimodal(NamedTuple):
    """A model that holds one of the family's as its `text_config`, of which only that is read."""

    name: str  # the model_type
    architecture: str
    prefix: str  # of the text model's tensors
    skipped: tuple[str, ...]  # the prefixes of the others

    def text_tensors(self, found: Mapping[str, Any]) -> dict[str, Any]:
        """Without the prefix. One that is there both ways keeps it, and so is refused as extra."""
        short = {name: name.removeprefix(self.prefix) for name in found}
        return {
            name if short[name] in found else short[name]: tensor
            for name, tensor in found.items()
            if not name.startswith(self.skipped)
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # the model_type
    architectures: tuple[str, ...]  # an export names the first
    settings: tuple[Setting, ...]  # beside the sizes and tying, whose keys all families share
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # that no key states
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of absent keys
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)  # unlike Llama's modules
    # Other model_types that mean this family, each if config.json has all of these keys.
    aliases: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # Text models that were cut out of larger ones keep keys such as vision_config, to no effect.
    ignores_other_modalities: bool = False
    part_of: Multimodal | None = None
    # For a mixture of experts. The first is the published one, which an export follows. The second
    # is how transformers 5 holds them in memory, where peft finds them. Files may have any.
    layouts: tuple[ExpertLayout, ...] = ()
    adjacent_rope: bool = False  # RoPE pairs neighbouring rows of q and k

    @property
    def keys(self) -> set[str]:
        return {key for setting in self.settings for key in setting.keys}

    def stored_name(self, tensor: str, layout: ExpertLayout | None = None, expert: int = 0) -> str:
        """The tensor of a file that holds one of the model's, or holds one expert of a stack."""
        match tensor.split("."):
            case ["blocks", layer, "mlp", "router" as part, _] | [_, layer, _, "experts", part, _]:
                layout = layout or self.layouts[0]
                return f"model.layers.{layer}.{layout.mlp}.{getattr(layout, part).format(expert)}"
        return stored_name(tensor, _MODULES | dict(self.renamed))

    def read(self, file: ConfigFile) -> ModelConfig:
        file = file.with_defaults(self.defaults)
        dim, n_heads = file.size("hidden_size"), file.size("num_attention_heads")
        config = ModelConfig(
            family=self.name,
            dim=dim,
            n_layers=file.size("num_hidden_layers"),
            n_heads=n_heads,
            n_kv_heads=file.size("num_key_value_heads", n_heads),
            head_dim=file.size("head_dim", dim // n_heads),
            ffn_dim=file.size("intermediate_size"),
            vocab_size=file.size("vocab_size", self.defaults.get("vocab_size", 32000)),
            context_length=file.size("max_position_embeddings", 2048),
            tied=file.flag("tie_word_embeddings"),
            **self.fields,
        )
        for setting in self.settings:
            config = dataclasses.replace(config, **setting.read(file, config))
        return config

    def write(self, config: ModelConfig) -> Values:
        """Leaves out what the family has no key for. Reading it back shows that."""
        values = {
            "architectures": [self.architectures[0]],
            "model_type": self.name,
            "hidden_size": config.dim,
            "intermediate_size": config.ffn_dim,
            "num_hidden_layers": config.n_layers,
            "num_attention_heads": config.n_heads,
            "num_key_value_heads": config.n_kv_heads,
            "head_dim": config.head_dim,
            "vocab_size": config.vocab_size,
            "max_position_embeddings": config.context_length,
            "hidden_act": "silu",
            "tie_word_embeddings": config.tied,
            "pad_token_id": None,  # a family's default may lie outside this vocabulary
        }
        for setting in self.settings:
            values |= setting.write(config)
        return values
