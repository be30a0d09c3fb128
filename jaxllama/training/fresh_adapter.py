"""The adapter that training starts from, where the model carries none."""

import zlib

import numpy as np

from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError
from jaxllama.lora.adapter import Adapter, LowRank, matrices, targeted
from jaxllama.training.options import RANK, TARGETS, TrainingOptions


def fresh(config: ModelConfig, options: TrainingOptions) -> Adapter:
    """An adapter that changes nothing yet, drawn as peft draws one. It is the same on any mesh."""
    sizes, axes, loras = config.axis_sizes(), matrices(config), {}
    rank = options.rank or min(RANK, config.dim)
    alpha = options.alpha or 2 * rank
    if rank > config.dim:
        raise SettingError(f"rank={rank} is more than the model's width. Use at most {config.dim}.")
    for module in targeted(config, TARGETS if options.targets is None else options.targets):
        rng = np.random.default_rng([options.seed, zlib.crc32(module.encode())])
        rows, columns = (sizes[axis] for axis in axes[module])
        a, b = np.zeros((rank, columns), np.float32), np.zeros((rows, rank), np.float32)
        if module == "embed":
            b[...] = rng.standard_normal(b.shape)
        else:
            a[...] = rng.uniform(-1, 1, a.shape) * columns**-0.5
        loras[module] = LowRank(a, b, alpha / rank)
    return Adapter(loras, dropout=options.dropout or 0.0)
