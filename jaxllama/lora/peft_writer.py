"""Turns an adapter's LoRAs into the tensors and the config that peft expects."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxllama.lora.adapter import Adapter, LowRank, matrices
from jaxllama.lora.peft_layout import (
    Names,
    expert_modules,
    factor_keys,
    fuse,
    pack,
    wrapper_paths,
)


class Target(NamedTuple):
    """One LoRA as peft sees it."""

    module: str  # ours; a gate stands for the parameter that it shares with up
    name: str  # in the config
    lora: LowRank
    tensors: dict[str, np.ndarray]
    is_parameter: bool


def peft_targets(adapter: Adapter, names: Names) -> tuple[list[Target], dict[str, int]]:
    """With the `Fused.gate_rank` of each gate that has one."""
    loras, targets, gate_ranks = adapter.loras, [], dict[str, int]()
    for module, lora in loras.items():
        if lora.a.ndim == 2:
            keys, is_router = factor_keys(names.path(module), module == "embed"), _is_router(module)
            name = names.parameter(module) if is_router else names.path(module)
            tensors = dict(zip(keys, (lora.a, lora.b), strict=True))
            targets.append(Target(module, name, lora, tensors, is_router))
    for gate, up, down in expert_modules(names.config):
        stacks = {}
        if gate in loras or up in loras:
            stacks[gate], gate_rank = fuse(loras.get(gate), loras.get(up))
            gate_ranks |= {} if gate_rank is None else {gate: gate_rank}
        stacks |= {down: loras[down]} if down in loras else {}
        paths = wrapper_paths([names.parameter(module) for module in stacks])
        for (module, lora), path in zip(stacks.items(), paths, strict=True):
            assert names.layout
            factors = pack(lora, transposed=names.layout.input_major)
            tensors = dict(zip(factor_keys(path), factors, strict=True))
            targets.append(Target(module, names.parameter(module), lora, tensors, True))
    return targets, gate_ranks


def _is_router(module: str) -> bool:
    """A router's module gives more than its logits, so peft can adapt only its parameter."""
    return module.endswith(".router")


def describe(
    adapter: Adapter, names: Names, targets: list[Target], base: str | None
) -> dict[str, Any]:
    config, loras = names.config, adapter.loras.values()
    rank, alpha = _most_common(x.rank for x in loras), _most_common(map(_alpha, loras))
    covered = {target.module for target in targets}

    def last_names(module: str, name: str) -> str:
        # In a mixture, peft would take a bare "gate_proj" to mean the experts too.
        return ".".join(name.split(".")[-2 if config.moe and ".mlp." in module else -1 :])

    def listed(is_parameter: bool) -> list[str]:
        """A short name where it means nothing that lacks a LoRA, and else the whole one."""
        name_of = names.parameter if is_parameter else names.path
        others = (m for m in matrices(config) if m not in covered and not m.endswith("experts.up"))
        left_out = {last_names(module, name_of(module)) for module in others}
        own = [(x.name, last_names(*x[:2])) for x in targets if x.is_parameter == is_parameter]
        return list(dict.fromkeys(name if short in left_out else short for name, short in own))

    replaced = [name.removesuffix(".weight") for name in adapter.saved if name.endswith(".weight")]
    parameters = listed(is_parameter=True)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        # peft refuses dropout once it adapts a parameter.
        "lora_dropout": 0.0 if parameters else float(f"{adapter.dropout:.7g}"),
        "rank_pattern": {x.name: x.lora.rank for x in targets if x.lora.rank != rank},
        "alpha_pattern": {x.name: _alpha(x.lora) for x in targets if _alpha(x.lora) != alpha},
        "target_modules": listed(is_parameter=False),
        **({"target_parameters": parameters} if parameters else {}),  # which peft 0.17 added
        "modules_to_save": [names.path(m) for m in replaced if m not in adapter.loras] or None,
        "bias": "all" if any(name.endswith(".bias") for name in adapter.saved) else "none",
        "inference_mode": True,
    }


def _alpha(lora: LowRank) -> float:
    """Scales are held in float32, whose noise would turn an alpha of 10 into 9.9999998."""
    alpha = float(f"{lora.scale * lora.rank:.7g}")
    return int(alpha) if alpha.is_integer() else alpha


def _most_common(values: Iterable[float]) -> float:
    return collections.Counter([*values] or [8]).most_common(1)[0][0]
