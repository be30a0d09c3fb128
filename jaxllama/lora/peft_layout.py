"""Where peft keeps each of a model's LoRAs, and how it packs those of a stack of experts.

transformers 5 holds a layer's experts in two parameters, of which the first fuses gate and up.
peft gives each parameter one pair of 2-D factors, which has every expert's ranks. In
transformers 4, most families had a module for each expert's matrix, with a LoRA like any other.
"""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxllama.checkpoint.families import FAMILIES, ExpertLayout
from jaxllama.checkpoint.families.tensors import stored_rows
from jaxllama.config import ModelConfig
from jaxllama.lora.adapter import Adapter, LowRank, param_specs

PREFIX = "base_model.model."
MATRICES = "gate", "up", "down"


@dataclasses.dataclass(frozen=True)
class Names:
    """transformers' names for a model's modules, in the model that peft was given."""

    config: ModelConfig
    layout: ExpertLayout | None
    prefix: str = ""  # of the text model, within a multimodal one

    @classmethod
    def of(cls, config: ModelConfig, keys: Collection[str] = ()) -> "Names":
        """Those that an adapter's keys use. By default, those of transformers 5's text model."""
        family, prefix = FAMILIES[config.family], ""
        if family.part_of and any(key.startswith(PREFIX + family.part_of.prefix) for key in keys):
            prefix = family.part_of.prefix
        if config.moe is None:
            return cls(config, None, prefix)
        leaf = r"(\.base_layer)*(\.lora_[AB])?\.weight$"
        found = {re.sub(r"\.\d+\.", ".0.", re.sub(leaf, "", key)) for key in keys}
        modules = [f"blocks.0.mlp.{x}" for x in ("router", *(f"experts.{m}" for m in MATRICES))]
        choices = (cls(config, layout, prefix) for layout in (family.layouts[1], *family.layouts))
        return max(choices, key=lambda own: len(found & {PREFIX + own.path(m) for m in modules}))

    def parameter(self, module: str, expert: int = 0) -> str:
        name = FAMILIES[self.config.family].stored_name(f"{module}.weight", self.layout, expert)
        return self.prefix + name

    def path(self, module: str, expert: int = 0) -> str:
        """Of the module that holds the parameter."""
        return self.parameter(module, expert).rpartition(".")[0]

    def saved_key(self, name: str, has_lora: bool) -> str:
        module, _, leaf = name.rpartition(".")
        return f"{PREFIX}{self.path(module)}.{'base_layer.' * has_lora}{leaf}"


def factor_keys(path: str, is_embedding: bool = False) -> tuple[str, str]:
    if is_embedding:
        return f"{PREFIX}{path}.lora_embedding_A", f"{PREFIX}{path}.lora_embedding_B"
    return f"{PREFIX}{path}.lora_A.weight", f"{PREFIX}{path}.lora_B.weight"


def wrapper_paths(parameters: Sequence[str]) -> list[str]:
    """peft wraps a module once for each of its parameters that has a LoRA, the first innermost."""
    owners = [name.rpartition(".")[0] for name in parameters]
    return [owner + ".base_layer" * owners[i + 1 :].count(owner) for i, owner in enumerate(owners)]


def expert_modules(config: ModelConfig) -> list[list[str]]:
    """The gate, up and down of each sparse layer."""
    layers = filter(config.is_sparse, range(config.n_layers))
    return [[f"blocks.{i}.mlp.experts.{matrix}" for matrix in MATRICES] for i in layers]


def reorder_rows(adapter: Adapter, config: ModelConfig, to_peft: bool) -> Adapter:
    """Between the model's order of rows and transformers', which differ in Llama 4's q and k."""
    specs = param_specs(config)

    def moved(name: str, rows: np.ndarray) -> np.ndarray:
        if (order := stored_rows(config, specs[name])) is None:
            return rows
        return rows[np.argsort(order) if to_peft else order]

    loras = {m: LowRank(x.a, moved(f"{m}.weight", x.b), x.scale) for m, x in adapter.loras.items()}
    saved = {name: moved(name, tensor) for name, tensor in adapter.saved.items()}
    return dataclasses.replace(adapter, loras=loras, saved=saved)


def pack(lora: LowRank, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """A stack's factors as peft's A, whose rows go by expert and then rank, and its B, whose
    columns go by rank and then expert. If `transposed`, A is on the side of the output."""
    a, b = (lora.b.mT, lora.a.mT) if transposed else (lora.a, lora.b)
    return a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)


def unpack(a: np.ndarray, b: np.ndarray, scale: float, rank: int, transposed: bool) -> LowRank:
    a, b = a.reshape(-1, rank, a.shape[-1]), b.reshape(len(b), rank, -1).transpose(2, 0, 1)
    a, b = (b.mT, a.mT) if transposed else (a, b)
    return LowRank(np.ascontiguousarray(a), np.ascontiguousarray(b), scale)


class Fused(NamedTuple):
    """The LoRA of the parameter that holds gate and up."""

    lora: LowRank
    # If set, so many of its ranks are the gate's alone, and the others are up's alone.
    gate_rank: int | None


def fuse(gate: LowRank | None, up: LowRank | None) -> Fused:
    """Exactly their update. Unless they share `a`, their ranks add up, as in peft's conversion."""
    if gate and up and gate.scale == up.scale and np.array_equal(gate.a, up.a):
        return Fused(LowRank(gate.a, np.concatenate([gate.b, up.b], 1), gate.scale), None)
    first, split = gate or up, gate.rank if gate else 0
    assert first
    a = np.concatenate([x.a for x in (gate, up) if x], 1)
    n_experts, width, _ = first.b.shape
    b = np.zeros((n_experts, 2 * width, a.shape[1]), np.float32)
    if gate:
        b[:, :width, :split] = gate.b
    if up:
        b[:, width:, split:] = up.b * np.float32(up.scale / first.scale)
    return Fused(LowRank(a, b, first.scale), split)


def unfuse(fused: Fused) -> list[LowRank | None]:
    """The gate's and up's. Another program may have trained on since `gate_rank` was noted."""
    lora, split = fused
    gate, up = np.split(lora.b, 2, axis=1)
    if split is None or gate[..., split:].any() or up[..., :split].any():
        return [LowRank(lora.a, b, lora.scale) for b in (gate, up)]
    parts = zip(np.split(lora.a, [split], 1), (gate[..., :split], up[..., split:]), strict=True)
    return [LowRank(a, b, lora.scale) if a.size else None for a, b in parts]


def stack_experts(loras: Sequence[LowRank | None]) -> LowRank | None:
    """From each expert's own. Zeros fill a missing one and a low rank, and get no gradient."""
    if not (present := [lora for lora in loras if lora]):
        return None
    widest = max(present, key=lambda lora: lora.rank)
    a, b = (np.zeros((len(loras), *x.shape), np.float32) for x in (widest.a, widest.b))
    for i, lora in enumerate(loras):
        if lora:
            a[i, : lora.rank] = lora.a
            b[i, :, : lora.rank] = lora.b * np.float32(lora.scale / widest.scale)
    return LowRank(a, b, widest.scale)
