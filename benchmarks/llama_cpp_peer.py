"""llama.cpp as a peer: the same weights, threads and measures, with flash attention."""

import ctypes
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as lib
import ml_dtypes
import numpy as np

from jaxllama.cli.bench import random_prompts
from jaxllama.config import ModelConfig
from jaxllama.llm import LLM
from jaxllama.utils.arithmetic import round_up

_NAMES = {
    "embed": "token_embd",
    "norm": "output_norm",
    "unembed": "output",
    "attention_norm": "attn_norm",
    "attention.q": "attn_q",
    "attention.k": "attn_k",
    "attention.v": "attn_v",
    "attention.out": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.gate": "ffn_gate",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate": "ffn_gate_exps",
    "mlp.experts.up": "ffn_up_exps",
    "mlp.experts.down": "ffn_down_exps",
}
_FAMILIES = "llama", "granite", "granitemoe"
_SILENCE = lib.llama_log_callback(lambda *_: None)
lib.llama_log_set(_SILENCE, ctypes.c_void_p())


def write_gguf(llm: LLM, path: Path) -> None:
    """The bfloat16 weights, from one device, without the tokenizer or any RoPE scaling."""
    config = llm.config
    if config.family not in _FAMILIES:
        known = ", ".join(_FAMILIES)
        raise SystemExit(f"{config.family} cannot be written for llama.cpp. Use one of {known}.")
    # ERNIE 4.5 is a Llama with Granite's routing. In a Llama's or a Granite's own mixture,
    # ik_llama.cpp adds the experts to the norm's output, and so computes another model.
    writer = gguf.GGUFWriter(path, "ernie4_5-moe" if config.moe else "llama")
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.ffn_dim)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_eps / config.branch_scale**2)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    if config.moe:
        writer.add_expert_count(config.moe.n_experts)
        writer.add_expert_used_count(config.moe.top_k)
        writer.add_expert_feed_forward_length(config.moe.ffn_dim)
        writer.add_interleave_moe_layer_step(1)
        writer.add_leading_dense_block_count(0)
    for name in config.tensor_shapes():
        node: Any = llm.model
        for part in name.split("."):
            node = node[int(part)] if part.isdigit() else getattr(node, part)
        tensor, module, prefix = np.asarray(node[...]), name.removesuffix(".weight"), ""
        if module.startswith("blocks."):
            _, layer, module = module.split(".", 2)
            prefix = f"blk.{layer}."
        if module in ("attention.q", "attention.k"):  # llama.cpp turns neighbouring features
            halves = tensor.reshape(-1, 2, config.head_dim // 2, config.dim)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if (factor := _folded_scales(config).get(module, 1)) != 1:
            tensor = (tensor.astype(np.float32) * factor).astype(tensor.dtype)
        if module == "mlp.router":  # as llama.cpp's own converter stores it
            tensor = tensor.astype(np.float32)
        kind = gguf.GGMLQuantizationType.BF16 if tensor.dtype == ml_dtypes.bfloat16 else None
        data = tensor.view(np.uint8) if kind else tensor
        writer.add_tensor(f"{prefix}{_NAMES[module]}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _folded_scales(config: ModelConfig) -> dict[str, float]:
    """Granite's multipliers as factors of weights, in a stream that is divided by `branch_scale`.

    Of the architectures that `write_gguf` names, neither has settings for them.
    """
    embed = config.embed_scale / config.branch_scale
    query = config.attention_scale * config.head_dim**0.5 if config.attention_scale else 1
    norm = config.logit_scale / (embed if config.tied else 1)
    return {"embed": embed, "attention.q": query, "norm": norm}


def quantize_gguf(source: Path, target: Path, kind: str) -> None:
    """To llama.cpp's own recipe, such as "Q8_0" or "Q4_0"."""
    params = lib.llama_model_quantize_default_params()
    params.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if lib.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not make {kind}")


class LlamaCpp:
    """Each row has a KV cache of its own. A unified one, or a smaller n_ubatch, is no faster."""

    def __init__(self, path: Path, threads: int, rows: int = 1, context: int = 2304) -> None:
        lib.llama_backend_init()
        self._model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
        params = lib.llama_context_default_params()
        context = round_up(context, 256)  # as llama.cpp pads each row's cache
        params.n_ctx, params.n_batch, params.n_seq_max = rows * context, context, rows
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = lib.llama_init_from_model(self._model, params)
        self._batch = lib.llama_batch_init(context, 0, 1)
        self._vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self._model))

    def close(self) -> None:
        lib.llama_free(self._context)
        lib.llama_model_free(self._model)

    def encode(self, text: str) -> list[int]:
        """With no BOS, and with special tokens as plain text."""
        data, vocab = text.encode(), lib.llama_model_get_vocab(self._model)
        ids = (lib.llama_token * (len(data) + 1))()
        return ids[: lib.llama_tokenize(vocab, data, len(data), ids, len(ids), False, False)]

    def feed(self, tokens: list[tuple[int, int, int]], wanted: range) -> list[np.ndarray]:
        """Runs (row, position, id) triples, and gives the logits of those in `wanted`."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, (row, position, token) in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, i in wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
        if status := lib.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (lib.llama_get_logits_ith(self._context, i) for i in wanted)
        return [np.ctypeslib.as_array(row, (self._vocab,)) for row in rows]

    def start(self, prompts: list[list[int]]) -> list[np.ndarray]:
        """Forgets everything, and gives the logits that follow each prompt."""
        lib.llama_memory_clear(lib.llama_get_memory(self._context), False)
        return [
            self.feed([(row, *at) for at in enumerate(ids)], range(len(ids))[-1:])[0].copy()
            for row, ids in enumerate(prompts)
        ]

    def prefill_rate(self, length: int) -> float:
        prompts = random_prompts(self._vocab, 1, length)
        began = time.perf_counter()
        self.start(prompts)
        return length / (time.perf_counter() - began)

    def first_tokens(self, rows: int, context: int) -> list[int]:
        """Starts each row on a random prompt of its own."""
        return [int(x.argmax()) for x in self.start(random_prompts(self._vocab, rows, context))]

    def decode_rate(self, rows: int, context: int, tokens: int) -> float:
        return self.decode_from(self.first_tokens(rows, context), context, tokens)

    def decode_from(self, firsts: list[int], context: int, tokens: int) -> float:
        """The rate of greedy decoding after the first `context` tokens in the cache."""
        for row in range(len(firsts)):
            lib.llama_memory_seq_rm(lib.llama_get_memory(self._context), row, context, -1)
        latest, began = firsts, time.perf_counter()
        for position in range(context, context + tokens - 1):
            step = [(row, position, token) for row, token in enumerate(latest)]
            latest = [int(x.argmax()) for x in self.feed(step, range(len(firsts)))]
        return len(firsts) * (tokens - 1) / (time.perf_counter() - began)
