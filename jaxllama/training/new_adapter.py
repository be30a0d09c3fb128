"""The adapter that a LoRA run or `add_adapter` starts from."""

import zlib

import numpy as np

from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError
from jaxllama.lora.adapter import Adapter, LowRank, matrices, target_modules
from jaxllama.training.options import RANK, TARGETS, TrainingOptions


def new_ranks(config: ModelConfig, options: TrainingOptions) -> dict[str, int]:
    """Those of a new adapter, by module."""
    rank = options.rank or min(RANK, config.dim)
    if rank > config.dim:
        raise SettingError(f"rank={rank} is more than the model's width. Use at most {config.dim}.")
    targets = TARGETS if options.targets is None else options.targets
    return dict.fromkeys(target_modules(config, targets), rank)


def initial_adapter(config: ModelConfig, options: TrainingOptions) -> Adapter:
    """An adapter that changes nothing yet, drawn as peft draws one. It is the same on any mesh."""
    sizes, axes, loras = config.axis_sizes(), matrices(config), {}
    for module, rank in new_ranks(config, options).items():
        rng = np.random.default_rng([options.seed, zlib.crc32(module.encode())])
        *stack, rows, columns = (sizes[axis] for axis in axes[module])
        a, b = (np.zeros((*stack, *shape), np.float32) for shape in ((rank, columns), (rows, rank)))
        if module == "embed":
            b[...] = rng.standard_normal(b.shape)
        else:
            a[...] = rng.uniform(-1, 1, a.shape) * columns**-0.5
        loras[module] = LowRank(a, b, (options.alpha or 2 * rank) / rank)
    return Adapter(loras, dropout=options.dropout or 0.0)
