"""Small random Hugging Face folders, written without torch. torch_models.py has the same models."""

import json
import shutil
import zlib

import numpy as np
import safetensors.numpy
from support import REFERENCE

from jaxllama.checkpoint import read_config
from jaxllama.checkpoint.families.tensors import find_layout, stored_specs

IDS = np.random.default_rng(0).integers(512, size=60).tolist()
# Recordings keep these columns of the logits, from the first to the last, so as to stay small.
COLUMNS = np.s_[..., ::7]


def write_config(folder, options):
    values = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
        "max_position_embeddings": 128,
        "eos_token_id": 2,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values | options))
    shutil.copy(REFERENCE / "olmo-tied" / "tokenizer.json", folder)


def noise(name, shape):
    # Unlike `default_rng`, this gives the same numbers in every release of NumPy.
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype("f4")


def random_tensor(name, shape):
    """transformers would start with zero biases and nearly flat attention, which hide mistakes."""
    return ("norm" in name) + 0.15 * noise(name, shape)


def write_model(folder, options):
    """Experts are in the layout that their family is published in."""
    write_config(folder, options)
    config = read_config(folder)
    specs = stored_specs(config, find_layout(config, ()))
    tensors = {name: random_tensor(name, spec.shape) for name, spec in specs.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
