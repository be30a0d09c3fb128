"""Writes PEFT folders by hand, and merges them in NumPy, with none of the code under test."""

import dataclasses
import json

import jax
import numpy as np
import safetensors.numpy
from quantization.quantized_files import dequantized as in_float64
from support import REFERENCE, ROOT, TINY, random_ids

from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.lazy import unstacked, whole
from jaxllama.checkpoint.quantizer import quantize_checkpoint
from jaxllama.distributed.mesh import make_mesh
from jaxllama.model import Transformer
from jaxllama.ops.backend import Backend

DATA = ROOT / "tests" / "data"
TIED = REFERENCE / "olmo-tied"
IDS = random_ids(24)
PATHS = {"embed": "model.embed_tokens", "unembed": "lm_head"} | {
    f"blocks.{i}.{ours}": f"model.layers.{i}.{theirs}_proj"
    for i in range(2)
    for ours, theirs in [
        *((f"attention.{name}", f"self_attn.{name[0]}") for name in ("q", "k", "v", "out")),
        *((f"mlp.{name}", f"mlp.{name}") for name in ("gate", "up", "down")),
    ]
}
EVERYTHING = ["attention", "mlp", "embed", "unembed"]


def write_peft(folder, base=TINY, ranks=None, seed=0, extra=None, **settings):
    """Random factors of the given rank for each module. Returns each module's `b @ a`."""
    rng, shapes = np.random.default_rng(seed), open_checkpoint(base).config.tensor_shapes()
    tensors, products = dict(extra or {}), {}
    for module, rank in (dict.fromkeys(PATHS, 4) if ranks is None else ranks).items():
        rows, columns = shapes.get(f"{module}.weight", shapes["embed.weight"])
        names = "lora_A.weight", "lora_B.weight"
        if module == "embed":
            rows, columns, names = columns, rows, ("lora_embedding_A", "lora_embedding_B")
        a, b = (rng.normal(0, 0.05, s).astype("f4") for s in ((rank, columns), (rows, rank)))
        tensors |= {
            f"base_model.model.{PATHS[module]}.{n}": x for n, x in zip(names, (a, b), strict=True)
        }
        product = b.astype("f8") @ a
        products[module] = product.T if module == "embed" else product
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return products


def dequantized(base, quantize):
    stored, stacks = quantize_checkpoint(open_checkpoint(base), quantize), {}
    for name in [name for name, tensor in stored.tensors.items() if len(tensor.shape) == 3]:
        experts = dataclasses.replace(
            stored, tensors=dict(enumerate(unstacked(stored.tensors[name])))
        )
        stacks[name] = np.stack(list(in_float64(experts).values()))
    others = {name: tensor for name, tensor in stored.tensors.items() if name not in stacks}
    return in_float64(dataclasses.replace(stored, tensors=others)) | stacks


def merged_logits(products, scale, base=TINY, replaced=None, ids=IDS):
    return np.asarray(merged_model(products, scale, base, replaced)(np.array([ids]))[0])


def merged_model(products, scale, base=TINY, replaced=None):
    """An untied model with no adapter, whose weights have `scale(module) * product` added."""
    stored = open_checkpoint(base)
    tensors = {name: whole(tensor).astype("f8") for name, tensor in stored.tensors.items()}
    tensors.setdefault("unembed.weight", tensors["embed.weight"])
    tensors |= replaced or {}
    for module, product in products.items():
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + scale(module) * product
    backend = Backend(mesh=make_mesh("tensor=1"), dtype=np.dtype("float32"))
    arrays = {name: jax.device_put(tensor.astype("f4")) for name, tensor in tensors.items()}
    return Transformer(dataclasses.replace(stored.config, tied=False), backend, arrays)


def read_tensors(folder):
    return safetensors.numpy.load_file(folder / "adapter_model.safetensors")


def to_record(folder):
    """peft's folder, without the copies of the base's tables and what differs between runs."""
    config = json.loads((folder / "adapter_config.json").read_text())
    sets = {key: sorted(x) for key, x in config.items() if key.startswith("target_") and x}
    config |= {"base_model_name_or_path": None, **sets}
    tensors = read_tensors(folder).items()
    return {"config": config} | {k: x for k, x in tensors if not k.endswith("base_layer.weight")}


def write_recorded(folder, answers):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(answers["config"]))
    tensors = {key: x for key, x in answers.items() if key.startswith("base_model.")}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def examples(count, seed=0):
    """Ragged prompts and completions. Any such set has the same padded width."""
    rows = [(random_ids(8 - i % 5, seed + i), random_ids(7 - i % 3, i)) for i in range(count)]
    return [{"prompt": prompt, "completion": completion} for prompt, completion in rows]
