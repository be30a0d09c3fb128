"""Matches the tensors of a PEFT adapter with a model and with what its config says of them."""

import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxllama.checkpoint.config_file import ConfigFile
from jaxllama.checkpoint.families import FAMILIES
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError, error_context
from jaxllama.lora.adapter import LowRank, matrices, param_specs
from jaxllama.lora.folder import CONFIG
from jaxllama.lora.peft_layout import (
    MATRICES,
    PREFIX,
    Fused,
    Names,
    expert_modules,
    factor_keys,
    stack_experts,
    unfuse,
    unpack,
    wrapper_paths,
)


class TensorReader:
    """Takes out an adapter's tensors, and checks each against the model and adapter_config.json."""

    def __init__(
        self, folder: Path, file: ConfigFile, config: ModelConfig, tensors: dict[str, np.ndarray]
    ) -> None:
        self.folder, self.file, self.config = folder, file, config
        outer = FAMILIES[config.family].part_of
        skipped = tuple(PREFIX + name for name in outer.skipped) if outer else ()
        self.tensors = {key: x for key, x in tensors.items() if not key.startswith(skipped)}
        self.names = Names.of(config, self.tensors)
        self._unwrap()
        self.sizes = config.axis_sizes() | {"vocab": self._vocab_size() or config.vocab_size}

    def read(self, gate_ranks: Mapping[str, int]) -> tuple[dict[str, LowRank], dict[str, Any]]:
        """The LoRAs, and the tensors that replace the base's."""
        self._refuse_saved_experts()
        found = {}
        for module, axes in matrices(self.config).items():
            if len(axes) == 2:
                found[module] = self._of_matrix(module, axes)
            elif self.names.layout and self.names.layout.is_per_expert:
                experts = range(self.sizes["experts"])
                found[module] = stack_experts([self._of_matrix(module, axes, e) for e in experts])
        if self.names.layout and not self.names.layout.is_per_expert:
            for gate, up, down in expert_modules(self.config):
                stacks = self._of_stacks(gate, down)
                found[down] = stacks.get(down)
                if gate in stacks:
                    found[gate], found[up] = unfuse(Fused(stacks[gate], gate_ranks.get(gate)))
        loras, saved = {module: lora for module, lora in found.items() if lora}, {}
        for name, spec in param_specs(self.config).items():
            key = self.names.saved_key(name, name.rpartition(".")[0] in loras)
            if key in self.tensors:
                saved[name] = self._take(key, tuple(self.sizes[axis] for axis in spec.axes))
        if self.tensors:
            raise self._misfit(f"this model has no place for {next(iter(self.tensors))}")
        if not (loras or saved):
            raise self._misfit("it holds no tensor for a text model")
        return loras, self._with_whole_vocabulary(saved)

    def _of_matrix(self, module: str, axes: tuple[str, ...], expert: int = 0) -> LowRank | None:
        path, parameter = self.names.path(module, expert), self.names.parameter(module, expert)
        keys = factor_keys(path, module == "embed")
        with self._in_config():
            by_parameter = _is_listed(self.file, "target_parameters", parameter)
            is_stored = by_parameter or any(key in self.tensors for key in keys)
            if not (is_stored or (module.startswith("blocks.") and _is_target(self.file, path))):
                return None
            rank, scale = _rank_and_scale(self.file, parameter if by_parameter else path)
        return LowRank(*self._factors(keys, rank, *(self.sizes[x] for x in axes[-2:])), scale)

    def _of_stacks(self, gate: str, down: str) -> dict[str, LowRank]:
        """A layer's experts, where `gate` stands for the parameter that it shares with up."""
        count, width, dim = (self.sizes[axis] for axis in ("experts", "expert_ffn", "embed"))
        shapes, found = {gate: (2 * width, dim), down: (dim, width)}, {}
        with self._in_config():
            names = {module: self.names.parameter(module) for module in shapes}
            names = {
                m: x for m, x in names.items() if _is_listed(self.file, "target_parameters", x)
            }
            sizes = {module: _rank_and_scale(self.file, name) for module, name in names.items()}
        keys = dict(zip(names, map(factor_keys, wrapper_paths([*names.values()])), strict=True))
        transposed = self._is_transposed({keys[module][0]: shapes[module] for module in keys})
        for module, (rank, scale) in sizes.items():
            shape = shapes[module][::-1] if transposed else shapes[module]
            a, b = self._factors(keys[module], count * rank, *shape)
            found[module] = unpack(a, b, scale, rank, transposed)
        return found

    def _is_transposed(self, shapes: Mapping[str, tuple[int, int]]) -> bool:
        """Whether A is on the side of the output, given the (out, in) of each A's parameter.

        peft puts it along a parameter's last axis, and before 0.19.1 put it along the one before.
        """
        for key, (outputs, inputs) in shapes.items():
            width = self.tensors[key].shape[-1:] if key in self.tensors else ()
            if outputs != inputs and width in ((outputs,), (inputs,)):
                return width == (outputs,)
        version = [*map(int, re.findall(r"\d+", str(self.file.values.get("peft_version", ""))))]
        assert self.names.layout
        return self.names.layout.input_major != (bool(version) and version < [0, 19, 1])

    def _factors(
        self, keys: tuple[str, str], rank: int, rows: int, columns: int
    ) -> tuple[np.ndarray, np.ndarray]:
        a, b = self._take(keys[0], (rank, columns)), self._take(keys[1], (rows, rank))
        return a.astype(np.float32), b.astype(np.float32)

    def _take(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key not in self.tensors:
            raise self._misfit(f"it lacks {key}")
        if (tensor := self.tensors.pop(key)).shape != shape:
            raise self._misfit(
                f"{key} is {tensor.shape}, where this model and its config need {shape}"
            )
        if "float" not in tensor.dtype.name or not np.isfinite(tensor).all():
            raise CheckpointError(f"{self.folder}: {key} must hold finite floats. Train it again.")
        return tensor

    def _refuse_saved_experts(self) -> None:
        layouts = FAMILIES[self.config.family].layouts
        holders = {getattr(layout, m).partition(".")[0] for layout in layouts for m in MATRICES}
        for key in self.tensors:
            if ".lora_" not in key and holders & set(key.split(".")):
                raise CheckpointError(
                    f"{self.folder} replaces {key}, but modules_to_save is not supported on "
                    "routed experts. Merge the adapter with peft, and load the merged model."
                )

    def _with_whole_vocabulary(self, saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        config, rows = self.config, self.sizes["vocab"]
        with self._in_config():
            own_copies = tuple(_names(self.file, "modules_to_save"))
            stays_tied = config.tied and self.file.flag("ensure_weight_tying")
        # Only `modules_to_save` makes a copy. peft loads anything else into the shared matrix.
        for one, other in (("unembed", "embed"), ("embed", "unembed")) if config.tied else ():
            copied = self.names.path(one).endswith(own_copies)
            if f"{one}.weight" in saved and (stays_tied or not copied):
                saved.setdefault(f"{other}.weight", saved[f"{one}.weight"])
        over_vocab = [name for name, spec in param_specs(config).items() if "vocab" in spec.axes]
        if rows != config.vocab_size and (lost := [x for x in over_vocab if x not in saved]):
            # peft fills the gap with random rows, and so never gives the trained model back.
            raise CheckpointError(
                f"{self.folder} has a vocabulary of {rows} where the model has "
                f"{config.vocab_size}, but lacks {self.names.saved_key(lost[0], has_lora=False)} "
                "of that size. Load the model that it was trained on, or save it again with both "
                "embed_tokens and lm_head in modules_to_save."
            )
        return saved

    def _unwrap(self) -> None:
        """peft stores a resized matrix of `modules_to_save` again under its wrapper's name, and the
        untrained one beside it."""
        for path in (PREFIX + self.names.path(module) for module in ("embed", "unembed")):
            if (trained := self.tensors.pop(f"{path}.modules_to_save.weight", None)) is not None:
                self.tensors.setdefault(f"{path}.weight", trained)
                self.tensors.pop(f"{path}.original_module.weight", None)

    def _vocab_size(self) -> int | None:
        """By the first tensor that has a row or a column for each token."""
        names, tensors, tables = self.names, self.tensors, ("embed.weight", "unembed.weight")
        axes = {names.saved_key(x, has_lora): 0 for x in tables for has_lora in (False, True)}
        axes[factor_keys(names.path("embed"), is_embedding=True)[0]] = 1
        axes[factor_keys(names.path("unembed"))[1]] = 0
        found = (key for key in axes if key in tensors and tensors[key].ndim == 2)
        return next((tensors[key].shape[axes[key]] for key in found), None)

    def _in_config(self) -> contextlib.AbstractContextManager[None]:
        return error_context(str(self.folder / CONFIG))

    def _misfit(self, problem: str) -> CheckpointError:
        base = self.file.values.get("base_model_name_or_path")
        return CheckpointError(
            f"{self.folder} is for another base, or is damaged: {problem}. Load the model that it "
            f"was trained on{f' ({base})' if base else ''}."
        )


def _rank_and_scale(config_file: ConfigFile, path: str) -> tuple[int, float]:
    def file_for(key: str, patterns: str) -> ConfigFile:
        for pattern, value in config_file.section(patterns).values.items():
            if _matches(rf"(.*\.)?({pattern})", path, patterns):
                return ConfigFile({key: value})
        return config_file

    rank = file_for("r", "rank_pattern").size("r", 8)
    alpha = file_for("lora_alpha", "alpha_pattern").number("lora_alpha", 8)
    return rank, alpha / (math.sqrt(rank) if config_file.flag("use_rslora") else rank)


def _is_target(config_file: ConfigFile, path: str) -> bool:
    """Whether the config promises a block's module a LoRA. A shallower base's adapter lacks it."""

    def named(key: str) -> bool:
        if isinstance(pattern := config_file.values.get(key), str):
            return _matches(pattern, path, key)
        return _is_listed(config_file, key, path)

    return (
        "layers_to_transform" not in config_file
        and named("target_modules")
        and not named("exclude_modules")
        and not any(f".{n}." in f".{path}." for n in _names(config_file, "modules_to_save"))
    )


def _is_listed(config_file: ConfigFile, key: str, path: str) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in _names(config_file, key))


def _matches(pattern: str, path: str, key: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, path))
    except re.error as e:
        raise CheckpointError(f"{key} holds a broken regular expression ({e}). Mend it.") from None


def _names(config_file: ConfigFile, key: str) -> list[str]:
    names = config_file.values.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"{key} must be a list of names, got {names!r:.60}.")
    return names
