"""Small random mixtures of experts as converted folders, and their logits from NumPy in float64."""

import dataclasses

import numpy as np
from small_models import random_tensor
from support import REFERENCE

from jaxllama.checkpoint import Checkpoint
from jaxllama.checkpoint.writers.folder import write_model
from jaxllama.config import Layer, ModelConfig, MoE, QueryScaling
from jaxllama.tokenizer import load_tokenizer

# Three devices split its experts by expert, with padding.
NARROW = ModelConfig(
    dim=64,
    n_layers=2,
    n_heads=4,
    n_kv_heads=2,
    head_dim=16,
    ffn_dim=96,
    vocab_size=512,
    context_length=256,
    moe=MoE(n_experts=5, top_k=2, ffn_dim=40, routing="softmax"),
)
# Like Llama 4. Three devices split its experts by width. With two stages, the first block has a
# dense layer with chunks beside a sparse one with no RoPE, and the second has padding.
MIXED = dataclasses.replace(
    NARROW,
    n_layers=3,
    layer_pattern=(Layer(window=12), Layer(window=12), Layer(rope="none")),
    chunked_attention=True,
    qk_norm="rope_layers",
    query_scaling=QueryScaling(factor=0.5, interval=7),
    moe=MoE(
        n_experts=4, top_k=1, ffn_dim=80, routing="sigmoid", shared_ffn_dim=56, dense_layers=(0,)
    ),
)


def random_tensors(config):
    return {name: random_tensor(name, shape) for name, shape in config.tensor_shapes().items()}


def write_converted(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    checkpoint = Checkpoint(config, tensors or random_tensors(config), folder)
    write_model(folder, checkpoint, load_tokenizer(REFERENCE / "olmo-tied"), {}, "orbax", "Writing")
    return folder


def numpy_logits(config, tensors, ids, found=None):
    """`found` is given each router's logits, by their site."""
    w = {name.removesuffix(".weight"): np.asarray(x, np.float64) for name, x in tensors.items()}
    found = {} if found is None else found
    x = w["embed"][ids]
    for i, layer in enumerate(config.layers):
        own = {k.split(".", 2)[2]: v for k, v in w.items() if k.startswith(f"blocks.{i}.")}
        x = x + _attention(config, layer, own, _norm(config, x) * own["attention_norm"])
        given = _norm(config, x) * own["mlp_norm"]
        if config.is_sparse(i):
            logits = found[f"blocks.{i}.mlp.router"] = given @ own["mlp.router"].T
            x = x + [_mixture(config.moe, own, *token) for token in zip(given, logits, strict=True)]
        else:
            x = x + _swiglu(given, own, "mlp")
    return _norm(config, x) * w["norm"] @ w["unembed"].T


def _norm(config, x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps)


def _swiglu(x, w, path, expert=...):
    gate, up, down = (w[f"{path}.{name}"][expert] for name in ("gate", "up", "down"))
    return x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T) @ down.T


def _mixture(moe, w, x, logits):
    total = _swiglu(x, w, "mlp.shared") if moe.shared_ffn_dim else 0
    chosen = np.argsort(-logits, kind="stable")[: moe.top_k]
    for e in chosen:
        if moe.routing == "sigmoid":
            total += _swiglu(x / (1 + np.exp(-logits[e])), w, "mlp.experts", e)
        else:
            among = logits if moe.routing == "softmax" else logits[chosen]
            total += _swiglu(x, w, "mlp.experts", e) / np.exp(among - logits[e]).sum()
    return total


def _attention(config, layer, w, x):
    position, dim = np.arange(len(x)), config.head_dim
    q, k, v = ((x @ w[f"attention.{name}"].T).reshape(len(x), -1, dim) for name in "qkv")
    if layer.rope != "none":
        turn = np.exp(1j * position[:, None, None] * config.rope_theta ** -np.arange(0, 1, 2 / dim))
        q, k = ((y[..., : dim // 2] + 1j * y[..., dim // 2 :]) * turn for y in (q, k))
        q, k = (np.concatenate([y.real, y.imag], -1) for y in (q, k))
        if config.qk_norm:
            q, k = _norm(config, q), _norm(config, k)
    elif scaling := config.query_scaling:
        q = q * (1 + scaling.factor * np.log1p((position + 1) // scaling.interval))[:, None, None]
    k, v = (y.repeat(config.n_heads // config.n_kv_heads, axis=1) for y in (k, v))
    chunk = position // (layer.window or len(x))
    visible = (position <= position[:, None]) & (chunk == chunk[:, None])
    weights = np.where(visible, np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(dim)), 0)
    mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    return mixed.reshape(len(x), -1) @ w["attention.out"].T
